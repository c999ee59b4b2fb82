// Attention in tiles, with a running softmax, so that the scores never leave the cache.
#include "cpu/routines/scores.h"

#include <string.h>

enum { QUERIES = 96, KEYS = 384, MAX_WIDTH = 512 };

typedef struct {
    fw_packing packing;
    float scores[QUERIES * KEYS], sums[QUERIES * MAX_WIDTH], peaks[QUERIES], totals[QUERIES];
} worker_memory;

typedef struct {
    const fw_simd *simd;
    const fw_routine *routine;
    const fw_array *out, *query, *key, *value, *mask, *fill;
    worker_memory *memories;
    int64_t blocks, block_rows;
} attention;

static bool covers(const fw_graph *graph, const fw_node *node) {
    int64_t width = 0;
    return node->dtype != FW_F64 && fw_shape_of(graph, node->operands[1]).at[3] != FW_ZERO &&
           fw_expr_is_int(graph->algebra, node->shape.at[3], &width) && width > 0 && width <= MAX_WIDTH;
}

// Turns row `i` of the scores into weights, and rescales what earlier keys gave.
static void weigh(const attention *t, worker_memory *memory, int64_t i, int64_t visible, int64_t keys) {
    float *scores = memory->scores + i * KEYS;
    int64_t width = t->out->sizes[3];
    float peak = t->simd->peak(scores, visible, memory->peaks[i]);
    float total = t->simd->exponentiate(scores, visible, peak == -INFINITY ? 0 : peak);
    memset(scores + visible, 0, (size_t)(keys - visible) * sizeof *scores);
    if (peak != memory->peaks[i] && memory->peaks[i] != -INFINITY) {
        float shrink = expf(memory->peaks[i] - peak);
        t->simd->scale(memory->sums + i * width, memory->sums + i * width, width, shrink);
        memory->totals[i] *= shrink;
    }
    memory->peaks[i] = peak;
    memory->totals[i] += total;
}

static void write_row(const attention *t, void *out, float *sums, float total) {
    int64_t width = t->out->sizes[3];
    bool is_direct = t->out->dtype == FW_F32;
    bool is_blind = total == 0 && !(t->routine->flags & FW_ATTENTION_BARE);
    t->simd->scale(is_direct ? out : sums, sums, width, is_blind ? 0 : 1 / total);
    if (!is_direct) {
        t->simd->narrow(out, t->out->dtype, sums, width);
    }
}

static void run_block(void *state, int64_t task, int worker) {
    const attention *t = state;
    const int64_t *sizes = t->out->sizes;
    worker_memory *memory = &t->memories[worker];
    int64_t first = task % t->blocks * t->block_rows;
    int64_t head = task / t->blocks % sizes[1];
    int64_t batch = task / t->blocks / sizes[1];
    int64_t group = head / (sizes[1] / t->key->sizes[1]);
    int64_t rows = FW_MIN(t->block_rows, sizes[2] - first);
    bool is_causal = t->routine->flags & FW_ATTENTION_CAUSAL;
    int64_t end = is_causal ? FW_MIN(t->key->sizes[2], first + rows) : t->key->sizes[2];
    memset(memory->sums, 0, (size_t)(rows * sizes[3]) * sizeof(float));
    for (int64_t i = 0; i < rows; i++) {
        memory->peaks[i] = -INFINITY;
        memory->totals[i] = 0;
    }
    for (int64_t key = 0; key < end; key += KEYS) {
        int64_t keys = FW_MIN(KEYS, end - key);
        fw_product scores = {.a = head_at(t->query, batch, head, first),
                             .b = transposed(head_at(t->key, batch, group, key)),
                             .rows = rows,
                             .depth = t->key->sizes[3],
                             .columns = keys,
                             .out = memory->scores,
                             .out_stride = KEYS};
        fw_multiply_block(t->simd, &scores, &memory->packing);
        for (int64_t i = 0; i < rows; i++) {
            int64_t visible = is_causal ? FW_MAX(FW_MIN(keys, first + i + 1 - key), 0) : keys;
            float *row = memory->scores + i * KEYS;
            t->simd->scale(row, row, visible, (float)t->routine->scale);
            if (t->mask) {
                apply_mask(t->mask, t->fill, row_at(t->mask, batch, head, first + i), key, row, visible);
            }
            weigh(t, memory, i, visible, keys);
        }
        fw_product mixed = {.a = floats(memory->scores, KEYS),
                            .b = head_at(t->value, batch, group, key),
                            .rows = rows,
                            .depth = keys,
                            .columns = sizes[3],
                            .initial = memory->sums,
                            .out = memory->sums,
                            .initial_stride = sizes[3],
                            .out_stride = sizes[3]};
        fw_multiply_block(t->simd, &mixed, &memory->packing);
    }
    for (int64_t i = 0; i < rows; i++) {
        write_row(t, row_at(t->out, batch, head, first + i), memory->sums + i * sizes[3], memory->totals[i]);
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)hook;
    const int64_t *sizes = arrays[0].sizes;
    double flops = (double)(sizes[0] * sizes[1] * sizes[2]) * (double)(sizes[3] * arrays[2].sizes[2]);
    int workers = fw_workers_for(queue, 2 * flops);
    attention t = {.simd = simd,
                   .routine = routine,
                   .out = &arrays[0],
                   .query = &arrays[1],
                   .key = &arrays[2],
                   .value = &arrays[3],
                   .mask = routine->array_count > 4 ? &arrays[4] : NULL,
                   .fill = routine->array_count > 5 ? &arrays[5] : NULL,
                   .memories = queue->scratch(queue, (size_t)workers * sizeof(worker_memory)),
                   .blocks = fw_ceil_div(sizes[2], QUERIES)};
    t.block_rows = fw_ceil_div(sizes[2], t.blocks);
    t.blocks = fw_ceil_div(sizes[2], t.block_rows);
    if (t.memories) {
        fw_parallel_for_some(queue->pool, workers, sizes[0] * sizes[1] * t.blocks, run_block, &t);
    }
    return t.memories;
}

const fw_cpu_implementation fw_attention_on_cpu = {.perform = perform, .covers = covers};
