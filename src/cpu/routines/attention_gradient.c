// The gradients of attention, a head to each task. The weights of a few queries at a time are computed anew.
#include "cpu/routines/scores.h"

#include <string.h>

enum { QUERIES = 96 };

typedef struct {
    const fw_simd *simd;
    const fw_routine *routine;
    const fw_array *query, *key, *value, *given, *mask;
    fw_array gradients[3];
    char *memories; // Each is a packing, and then the weights and their gradients.
    size_t bench_bytes;
} attention;

// Of any number of rows.
static void multiply(const attention *t, fw_product whole, fw_packing *packing) {
    whole.whole_rows = whole.rows;
    for (int64_t row = 0; row < whole.rows; row += FW_BLOCK_ROWS) {
        fw_product part = whole;
        part.rows = FW_MIN(FW_BLOCK_ROWS, whole.rows - row);
        part.a.data = (const float *)whole.a.data + row * whole.a.row_stride;
        part.out += row * whole.out_stride;
        part.initial = whole.initial ? part.out : NULL;
        fw_multiply_block(t->simd, &part, packing);
    }
}

static void add_product(const attention *t, fw_product product, const fw_array *gradient, float *out,
                        fw_packing *packing) {
    product.columns = gradient->sizes[3];
    product.initial = product.out = out;
    product.initial_stride = product.out_stride = gradient->strides[2];
    multiply(t, product, packing);
}

static void softmax(const fw_simd *simd, float *scores, int64_t visible, int64_t keys) {
    float peak = simd->peak(scores, visible, -INFINITY);
    float total = simd->exponentiate(scores, visible, peak == -INFINITY ? 0 : peak);
    simd->scale(scores, scores, visible, total == 0 ? 0 : 1 / total);
    memset(scores + visible, 0, (size_t)(keys - visible) * sizeof *scores);
}

static void run_head(void *state, int64_t task, int worker) {
    const attention *t = state;
    const int64_t *sizes = t->query->sizes;
    int64_t batch = task / sizes[1];
    int64_t head = task % sizes[1];
    int64_t group = head / (sizes[1] / t->key->sizes[1]);
    bool is_causal = t->routine->flags & FW_ATTENTION_CAUSAL;
    float scale = (float)t->routine->scale;
    fw_packing *packing = (void *)(t->memories + (size_t)worker * t->bench_bytes);
    float *weights = (float *)(packing + 1);
    float *of_scores = weights + QUERIES * t->key->sizes[2];
    for (const fw_array *gradient = t->gradients; gradient < t->gradients + 3; gradient++) {
        for (int64_t row = 0; row < gradient->sizes[2]; row++) {
            memset(row_at(gradient, batch, head, row), 0, (size_t)gradient->sizes[3] * sizeof(float));
        }
    }
    int64_t step = fw_ceil_div(sizes[2], FW_MAX(fw_ceil_div(sizes[2], QUERIES), 1));
    for (int64_t first = 0; first < sizes[2] && t->key->sizes[2]; first += step) {
        int64_t rows = FW_MIN(step, sizes[2] - first);
        int64_t keys = is_causal ? FW_MIN(t->key->sizes[2], first + rows) : t->key->sizes[2];
        fw_matrix query = head_at(t->query, batch, head, first);
        fw_matrix given = head_at(t->given, batch, head, first);
        fw_matrix key = head_at(t->key, batch, group, 0);
        multiply(t,
                 (fw_product){.a = query,
                              .b = transposed(key),
                              .rows = rows,
                              .depth = sizes[3],
                              .columns = keys,
                              .out = weights,
                              .out_stride = keys},
                 packing);
        multiply(t,
                 (fw_product){.a = given,
                              .b = transposed(head_at(t->value, batch, group, 0)),
                              .rows = rows,
                              .depth = t->value->sizes[3],
                              .columns = keys,
                              .out = of_scores,
                              .out_stride = keys},
                 packing);
        for (int64_t i = 0; i < rows; i++) {
            int64_t visible = is_causal ? FW_MIN(keys, first + i + 1) : keys;
            float *row = weights + i * keys;
            t->simd->scale(row, row, visible, scale);
            if (t->mask) {
                apply_mask(t->mask, NULL, row_at(t->mask, batch, head, first + i), 0, row, visible);
            }
            softmax(t->simd, row, visible, keys);
            t->simd->through_softmax(of_scores + i * keys, row, keys, scale);
        }
        const fw_array *of = t->gradients;
        add_product(t, (fw_product){.a = floats(of_scores, keys), .b = key, .rows = rows, .depth = keys},
                    &of[0], row_at(&of[0], batch, head, first), packing);
        add_product(
            t,
            (fw_product){.a = transposed(floats(of_scores, keys)), .b = query, .rows = keys, .depth = rows},
            &of[1], row_at(&of[1], batch, head, 0), packing);
        add_product(
            t, (fw_product){.a = transposed(floats(weights, keys)), .b = given, .rows = keys, .depth = rows},
            &of[2], row_at(&of[2], batch, head, 0), packing);
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)hook;
    attention t = {.simd = simd,
                   .routine = routine,
                   .query = &arrays[1],
                   .key = &arrays[2],
                   .value = &arrays[3],
                   .given = &arrays[4],
                   .mask = routine->array_count > 5 ? &arrays[5] : NULL};
    const int64_t *sizes = t.query->sizes;
    float *start = arrays[0].data;
    for (int n = 0; n < 3; n++) {
        int64_t length = arrays[1 + n].sizes[2];
        int64_t width = arrays[1 + n].sizes[3];
        t.gradients[n] = (fw_array){start,
                                    FW_F32,
                                    4,
                                    {sizes[0], sizes[1], length, width},
                                    {length * sizes[1] * width, width, sizes[1] * width, 1}};
        start += sizes[0] * length * sizes[1] * width;
    }
    int64_t heads = sizes[0] * sizes[1];
    int workers = (int)FW_MIN(
        heads, fw_workers_for(queue, 5 * (double)(heads * sizes[2]) * (double)(sizes[3] * t.key->sizes[2])));
    t.bench_bytes = sizeof(fw_packing) + 2 * sizeof(float) * QUERIES * (size_t)t.key->sizes[2];
    t.memories = queue->scratch(queue, (size_t)workers * t.bench_bytes);
    if (t.memories) {
        fw_parallel_for_some(queue->pool, workers, heads, run_head, &t);
    }
    return t.memories;
}

const fw_cpu_implementation fw_attention_gradient_on_cpu = {.perform = perform};
