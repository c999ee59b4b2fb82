// Attention with a score function. The tiles are those of attention.c, and generated code turns each of their
// rows from products into scores while it is in the cache.
#include "cpu/routines/scores.h"

enum { PRODUCTS = 1 + FW_FLEX_PRODUCTS, SCORES, MASK, BLOCKS };

typedef struct {
    fw_scorer scorer;
    const fw_array *arrays;
    const fw_tile_hook *hook;
    bool has_mask;
} flex_scorer;

static bool covers(const fw_graph *graph, const fw_node *node) {
    const fw_node *value = fw_node_of(graph, node->operands[FW_FLEX_VALUE]);
    return fw_node_of(graph, node->operands[FW_FLEX_PRODUCTS])->op == FW_OP_PARAMETER &&
           fw_cpu_attends(graph->algebra, value->dtype, fw_shape_of(graph, node->operands[FW_FLEX_KEY]).at[3],
                          value->shape.at[3]);
}

static int32_t state_of(const flex_scorer *flex, int64_t batch, int64_t head, int64_t query, int64_t key) {
    if (!flex->scorer.has_blocks) {
        return flex->has_mask ? FW_BLOCK_PARTIAL : FW_BLOCK_FULL;
    }
    const fw_array *blocks = &flex->arrays[BLOCKS];
    const int32_t *row = row_at(blocks, batch, head, query / FW_FLEX_BLOCK);
    return row[key / FW_FLEX_BLOCK * blocks->strides[3]];
}

static bool hides(const fw_scorer *scorer, int64_t batch, int64_t head, int64_t query, int64_t key) {
    return state_of((const flex_scorer *)scorer, batch, head, query, key) == FW_BLOCK_HIDDEN;
}

static void score(const fw_scorer *scorer, int64_t batch, int64_t head, int64_t query, int64_t key,
                  float *row, int64_t count) {
    const flex_scorer *flex = (const flex_scorer *)scorer;
    const int64_t *sizes = flex->arrays[SCORES].sizes;
    int32_t state = state_of(flex, batch, head, query, key);
    union {
        uint8_t attends[FW_TILE_KEYS];
        float biases[FW_TILE_KEYS];
    } mask;
    if (flex->hook) {
        void *rows[] = {[PRODUCTS] = row, [SCORES] = row, [MASK] = &mask, [BLOCKS] = NULL};
        int64_t point = ((batch * sizes[1] + head) * sizes[2] + query) * sizes[3] + key;
        flex->hook->run_inlined(flex->hook->state, rows, point, count);
    }
    if (state == FW_BLOCK_HIDDEN) { // The tile has other heads, which see these keys.
        for (int64_t n = 0; n < count; n++) {
            row[n] = -INFINITY;
        }
    } else if (state == FW_BLOCK_PARTIAL && flex->arrays[MASK].dtype == FW_BOOL) {
        for (int64_t n = 0; n < count; n++) {
            row[n] = mask.attends[n] ? row[n] : -INFINITY;
        }
    } else if (state == FW_BLOCK_PARTIAL) {
        for (int64_t n = 0; n < count; n++) {
            row[n] += mask.biases[n];
        }
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    flex_scorer flex = {{routine->array_count > BLOCKS, routine->flags & FW_FLEX_SUMS, hides, score},
                        arrays,
                        hook,
                        hook && routine->array_count > MASK};
    return fw_cpu_attend(simd, routine, arrays, &flex.scorer, queue);
}

const fw_cpu_implementation fw_flex_attention_on_cpu = {.perform = perform, .covers = covers};
