// The gradients of attention. The weights of a few queries at a time are computed anew, which gives the
// gradients of those queries, and then a term for each key and value.
//
// A task is a whole head, if there are enough of those. Otherwise all heads take each of the two stages
// together, in parts. The sums are the same either way.
#include "cpu/routines/scores.h"

#include <string.h>

enum { QUERIES = 96, FEWEST_ROWS = 2 * FW_TILE_ROWS };

typedef struct {
    const fw_simd *simd;
    const fw_routine *routine;
    const fw_array *query, *key, *value, *given, *mask;
    fw_array gradients[3];
    fw_packing *packings; // For each worker.
    float *scores;        // For each worker or else each head: the weights, and then their gradients.
    int64_t step;         // So many queries go together.
    int64_t first, parts; // Of the stage that all heads are in.
} attention;

// The queries of one head that go together, and the keys that they see.
typedef struct {
    int64_t batch, head, group, first, rows, keys;
    float *weights, *of_scores;
    fw_packing *packing;
} block;

typedef struct {
    int64_t begin, count;
} range;

// Of any number of rows.
static void multiply(const attention *t, fw_product whole, fw_packing *packing) {
    for (int64_t row = 0; row < whole.rows; row += FW_BLOCK_ROWS) {
        fw_product part = whole;
        part.rows = FW_MIN(FW_BLOCK_ROWS, whole.rows - row);
        part.a.data = (const float *)whole.a.data + row * whole.a.row_stride;
        part.out = (float *)whole.out + row * whole.out_stride;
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

static block find_block(const attention *t, int64_t number, int64_t first, int64_t place, int worker) {
    const int64_t *sizes = t->query->sizes;
    int64_t keys = t->key->sizes[2];
    int64_t rows = FW_MIN(t->step, sizes[2] - first);
    float *weights = t->scores + place * 2 * QUERIES * keys;
    return (block){.batch = number / sizes[1],
                   .head = number % sizes[1],
                   .group = number % sizes[1] / (sizes[1] / t->key->sizes[1]),
                   .first = first,
                   .rows = rows,
                   .keys = t->routine->flags & FW_ATTENTION_CAUSAL ? FW_MIN(keys, first + rows) : keys,
                   .weights = weights,
                   .of_scores = weights + QUERIES * keys,
                   .packing = &t->packings[worker]};
}

static void multiply_by_keys(const attention *t, const block *b, range part, const fw_array *left,
                             const fw_array *right, float *out) {
    multiply(t,
             (fw_product){.a = head_at(left, b->batch, b->head, b->first + part.begin),
                          .b = fw_transposed(head_at(right, b->batch, b->group, 0)),
                          .rows = part.count,
                          .depth = right->sizes[3],
                          .columns = b->keys,
                          .out = out + part.begin * b->keys,
                          .out_stride = b->keys,
                          .whole_rows = b->rows},
             b->packing);
}

static void serve_queries(const attention *t, const block *b, range part) {
    float scale = (float)t->routine->scale;
    multiply_by_keys(t, b, part, t->query, t->key, b->weights);
    multiply_by_keys(t, b, part, t->given, t->value, b->of_scores);
    for (int64_t i = part.begin; i < part.begin + part.count; i++) {
        int64_t visible =
            t->routine->flags & FW_ATTENTION_CAUSAL ? FW_MIN(b->keys, b->first + i + 1) : b->keys;
        float *row = b->weights + i * b->keys;
        t->simd->scale(row, row, visible, scale);
        if (t->mask) {
            apply_mask(t->simd, t->mask, NULL, row_at(t->mask, b->batch, b->head, b->first + i), 0, row,
                       visible);
        }
        softmax(t->simd, row, visible, b->keys);
        t->simd->through_softmax(b->of_scores + i * b->keys, row, b->keys, scale);
    }
    add_product(t,
                (fw_product){.a = floats(b->of_scores + part.begin * b->keys, b->keys),
                             .b = head_at(t->key, b->batch, b->group, 0),
                             .rows = part.count,
                             .depth = b->keys,
                             .whole_rows = b->rows},
                &t->gradients[0], row_at(&t->gradients[0], b->batch, b->head, b->first + part.begin),
                b->packing);
}

static void serve_keys(const attention *t, const block *b, range part) {
    for (int n = 1; n < 3; n++) {
        add_product(t,
                    (fw_product){.a = fw_transposed(
                                     floats((n == 1 ? b->of_scores : b->weights) + part.begin, b->keys)),
                                 .b = head_at(n == 1 ? t->query : t->given, b->batch, b->head, b->first),
                                 .rows = part.count,
                                 .depth = b->rows,
                                 .whole_rows = b->keys},
                    &t->gradients[n], row_at(&t->gradients[n], b->batch, b->head, part.begin), b->packing);
    }
}

static range part_of(int64_t count, int64_t number, int64_t parts) {
    int64_t share = fw_ceil_div(fw_ceil_div(count, parts), FW_TILE_ROWS) * FW_TILE_ROWS;
    int64_t begin = FW_MIN(number * share, count);
    return (range){begin, FW_MIN(share, count - begin)};
}

static void clear_part(void *state, int64_t task, int worker) {
    const attention *t = state;
    block b = find_block(t, task / t->parts, 0, 0, worker);
    for (const fw_array *gradient = t->gradients; gradient < t->gradients + 3; gradient++) {
        range part = part_of(gradient->sizes[2], task % t->parts, t->parts);
        for (int64_t row = part.begin; row < part.begin + part.count; row++) {
            memset(row_at(gradient, b.batch, b.head, row), 0, (size_t)gradient->sizes[3] * sizeof(float));
        }
    }
}

static void run_head(void *state, int64_t head, int worker) {
    const attention *t = state;
    clear_part(state, head, worker);
    for (int64_t first = 0; first < t->query->sizes[2] && t->key->sizes[2]; first += t->step) {
        block b = find_block(t, head, first, worker, worker);
        serve_queries(t, &b, (range){0, b.rows});
        serve_keys(t, &b, (range){0, b.keys});
    }
}

static void run_queries(void *state, int64_t task, int worker) {
    const attention *t = state;
    block b = find_block(t, task / t->parts, t->first, task / t->parts, worker);
    serve_queries(t, &b, part_of(b.rows, task % t->parts, t->parts));
}

static void run_keys(void *state, int64_t task, int worker) {
    const attention *t = state;
    block b = find_block(t, task / t->parts, t->first, task / t->parts, worker);
    serve_keys(t, &b, part_of(b.keys, task % t->parts, t->parts));
}

static void run_in_stages(attention *t, const fw_pool *pool, int workers, int64_t tasks) {
    fw_parallel_for_some(pool, workers, tasks, clear_part, t);
    for (; t->first < t->query->sizes[2] && t->key->sizes[2]; t->first += t->step) {
        fw_parallel_for_some(pool, workers, tasks, run_queries, t);
        fw_parallel_for_some(pool, workers, tasks, run_keys, t);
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
    int64_t keys = t.key->sizes[2];
    int workers = fw_workers_for(queue, 5 * (double)(heads * sizes[2]) * (double)(sizes[3] * keys));
    t.step = fw_ceil_div(sizes[2], FW_MAX(fw_ceil_div(sizes[2], QUERIES), 1));
    t.parts = FW_MAX(1, FW_MIN(workers / heads, t.step / FEWEST_ROWS));
    workers = (int)FW_MIN(workers, heads * t.parts);
    size_t score_bytes = 2 * sizeof(float) * QUERIES * (size_t)(keys * FW_MIN(workers, heads));
    t.packings = queue->scratch(queue, (size_t)workers * sizeof(fw_packing) + score_bytes);
    if (!t.packings) {
        return false;
    }
    t.scores = (float *)(t.packings + workers);
    if (t.parts == 1) {
        fw_parallel_for_some(queue->pool, workers, heads, run_head, &t);
    } else {
        run_in_stages(&t, queue->pool, workers, heads * t.parts);
    }
    return true;
}

const fw_cpu_implementation fw_attention_gradient_on_cpu = {.perform = perform};
