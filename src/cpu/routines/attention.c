// Attention in tiles, with a running softmax, so that the scores never leave the cache.
//
// A block is some queries of one head. In decoding there are few, so a block takes all the heads of a group,
// which share one read of its keys. Long keys are then split among several blocks, whose sums are joined.
#include "cpu/routines/scores.h"

#include <string.h>

enum { QUERIES = 96, MOST_QUERIES = FW_BLOCK_ROWS, KEYS = FW_TILE_KEYS, MAX_WIDTH = 512, PADDING = 8 };
enum { ENOUGH_BLOCKS = 64 }; // It is not the count of threads, on which no result may depend.

typedef struct {
    fw_packing packing;
    float scores[MOST_QUERIES * KEYS], queries[QUERIES * MAX_WIDTH];
    float sums[MOST_QUERIES * MAX_WIDTH], peaks[MOST_QUERIES], totals[MOST_QUERIES];
} worker_memory;

typedef struct {
    const fw_simd *simd;
    const fw_routine *routine;
    const fw_array *out, *query, *key, *value, *mask, *fill;
    const fw_scorer *scorer;
    worker_memory *memories;
    int64_t block_heads, block_queries, blocks_of_head;
    int64_t tile_keys, splits, split_keys;
    float *shares; // If the keys are split. For each task and each of its rows: the sums, the peak and the
                   // total.
} attention;

typedef struct {
    int64_t batch, head, first, queries,
        rows; // Row i is query `first + i % queries` of head `head + i / queries`.
} block;

static block find_block(const attention *t, int64_t number) {
    const int64_t *sizes = t->out->sizes;
    int64_t first = number % t->blocks_of_head * t->block_queries;
    int64_t head = number / t->blocks_of_head * t->block_heads;
    int64_t queries = FW_MIN(t->block_queries, sizes[2] - first);
    return (block){head / sizes[1], head % sizes[1], first, queries, queries * t->block_heads};
}

static void *row_of(const fw_array *array, const block *b, int64_t i) {
    return row_at(array, b->batch, b->head + i / b->queries, b->first + i % b->queries);
}

static float *share_of(const attention *t, int64_t task, int64_t i) {
    return t->shares + (task * t->block_heads * t->block_queries + i) * (t->value->sizes[3] + 2);
}

bool fw_cpu_attends(fw_algebra *algebra, fw_dtype dtype, fw_expr key_width, fw_expr width) {
    int64_t known = 0;
    return dtype != FW_F64 && key_width != FW_ZERO && fw_expr_is_int(algebra, width, &known) && known > 0 &&
           known <= MAX_WIDTH;
}

static bool covers(const fw_graph *graph, const fw_node *node) {
    return fw_cpu_attends(graph->algebra, node->dtype, fw_shape_of(graph, node->operands[1]).at[3],
                          node->shape.at[3]);
}

// A row of scores has room for that, and a partial vector would take longer than a short row's full ones.
static int64_t in_whole_vectors(int64_t count) {
    return fw_ceil_div(count, PADDING) * PADDING;
}

// Turns row `i` of the scores into weights, and rescales what earlier keys gave.
static void weigh(const attention *t, worker_memory *memory, int64_t i, int64_t visible, int64_t keys) {
    float *scores = memory->scores + i * KEYS;
    int64_t width = t->value->sizes[3];
    int64_t padded = in_whole_vectors(visible);
    for (int64_t n = visible; n < padded; n++) {
        scores[n] = -INFINITY;
    }
    float peak = t->simd->peak(scores, padded, memory->peaks[i]);
    float total = t->simd->exponentiate(scores, padded, peak == -INFINITY ? 0 : peak);
    if (padded < keys) {
        memset(scores + padded, 0, (size_t)(keys - padded) * sizeof *scores);
    }
    if (peak != memory->peaks[i] && memory->peaks[i] != -INFINITY) {
        float shrink = expf(memory->peaks[i] - peak);
        t->simd->scale(memory->sums + i * width, memory->sums + i * width, width, shrink);
        memory->totals[i] *= shrink;
    }
    memory->peaks[i] = peak;
    memory->totals[i] += total;
}

static void write_row(const attention *t, void *out, float *sums, float peak, float total) {
    int64_t width = t->value->sizes[3];
    bool is_direct = t->out->dtype == FW_F32;
    bool is_blind = total == 0 && !(t->routine->flags & FW_ATTENTION_BARE);
    t->simd->scale(is_direct ? out : sums, sums, width, is_blind ? 0 : 1 / total);
    if (!is_direct) {
        t->simd->narrow(out, t->out->dtype, sums, width);
    }
    if (t->scorer && t->scorer->has_sums) {
        ((float *)out)[width] = peak + logf(total);
        ((float *)out)[width + 1] = peak;
    }
}

// The rows of several heads need not be evenly spaced, so they are copied.
static fw_matrix queries_of(const attention *t, const block *b, worker_memory *memory) {
    int64_t width = t->query->sizes[3];
    if (t->block_heads == 1) {
        return head_at(t->query, b->batch, b->head, b->first);
    }
    for (int64_t i = 0; i < b->rows; i++) {
        t->simd->widen(memory->queries + i * width, row_of(t->query, b, i), t->query->dtype, width);
    }
    return floats(memory->queries, width);
}

// Whether these keys are hidden from every row, as a mask of bools hides most of a cache that is nearly
// empty.
static bool hides(const attention *t, const block *b, int64_t key, int64_t keys) {
    if (t->scorer) {
        bool is_hidden = true;
        for (int64_t head = b->head; head < b->head + t->block_heads && is_hidden; head++) {
            is_hidden = t->scorer->hides(t->scorer, b->batch, head, b->first, key);
        }
        return is_hidden;
    }
    bool is_hidden = key > 0 && t->mask && t->mask->dtype == FW_BOOL && t->mask->strides[3] == 1 &&
                     !t->fill && t->out->sizes[2] <= FW_THIN_ROWS && !(t->routine->flags & FW_ATTENTION_BARE);
    for (int64_t i = 0; i < b->rows && is_hidden; i++) {
        is_hidden = !memchr((const char *)row_of(t->mask, b, i) + key, 1, (size_t)keys);
    }
    return is_hidden;
}

static void add_keys(const attention *t, const block *b, worker_memory *memory, fw_matrix queries,
                     int64_t key, int64_t keys) {
    int64_t group = b->head / (t->out->sizes[1] / t->key->sizes[1]);
    int64_t width = t->value->sizes[3];
    fw_product scores = {.a = queries,
                         .b = fw_transposed(head_at(t->key, b->batch, group, key)),
                         .tiling = fw_tiling_of(t->simd, t->key->dtype, t->out->sizes[2], t->key->sizes[3]),
                         .rows = b->rows,
                         .whole_rows = t->block_heads * t->out->sizes[2],
                         .depth = t->key->sizes[3],
                         .columns = keys,
                         .out = memory->scores,
                         .out_stride = KEYS};
    fw_multiply_block(t->simd, &scores, &memory->packing);
    for (int64_t i = 0; i < b->rows; i++) {
        int64_t visible = t->routine->flags & FW_ATTENTION_CAUSAL
                              ? FW_MAX(FW_MIN(keys, b->first + i % b->queries + 1 - key), 0)
                              : keys;
        float *row = memory->scores + i * KEYS;
        t->simd->scale(row, row, visible, (float)t->routine->scale);
        if (t->mask) {
            apply_mask(t->simd, t->mask, t->fill, row_of(t->mask, b, i), key, row, visible);
        } else if (t->scorer && visible) {
            t->scorer->score(t->scorer, b->batch, b->head + i / b->queries, b->first + i % b->queries, key,
                             row, visible);
        }
        weigh(t, memory, i, visible, keys);
    }
    // A micro-kernel for bfloat16 rounds the weights to that, as ATen's attention does.
    fw_product mixed = {.a = floats(memory->scores, KEYS),
                        .b = head_at(t->value, b->batch, group, key),
                        .tiling = fw_tiling_of(t->simd, t->value->dtype, t->out->sizes[2], keys),
                        .rows = b->rows,
                        .whole_rows = t->block_heads * t->out->sizes[2],
                        .depth = keys,
                        .columns = width,
                        .initial = memory->sums,
                        .out = memory->sums,
                        .initial_stride = width,
                        .out_stride = width};
    fw_multiply_block(t->simd, &mixed, &memory->packing);
}

static void run_block(void *state, int64_t task, int worker) {
    const attention *t = state;
    worker_memory *memory = &t->memories[worker];
    block b = find_block(t, task / t->splits);
    int64_t width = t->value->sizes[3];
    int64_t start = task % t->splits * t->split_keys;
    int64_t end = FW_MIN(t->key->sizes[2], start + t->split_keys);
    end = t->routine->flags & FW_ATTENTION_CAUSAL ? FW_MIN(end, b.first + b.queries) : end;
    fw_matrix queries = queries_of(t, &b, memory);
    memset(memory->sums, 0, (size_t)(b.rows * width) * sizeof(float));
    for (int64_t i = 0; i < b.rows; i++) {
        memory->peaks[i] = -INFINITY;
        memory->totals[i] = 0;
    }
    for (int64_t key = start; key < end; key += t->tile_keys) {
        if (!hides(t, &b, key, FW_MIN(t->tile_keys, end - key))) {
            add_keys(t, &b, memory, queries, key, FW_MIN(t->tile_keys, end - key));
        }
    }
    for (int64_t i = 0; i < b.rows; i++) {
        if (t->splits == 1) {
            write_row(t, row_of(t->out, &b, i), memory->sums + i * width, memory->peaks[i],
                      memory->totals[i]);
            continue;
        }
        float *share = memcpy(share_of(t, task, i), memory->sums + i * width, (size_t)width * sizeof(float));
        share[width] = memory->peaks[i];
        share[width + 1] = memory->totals[i];
    }
}

static void join_splits(const attention *t, int64_t number) {
    block b = find_block(t, number);
    int64_t width = t->value->sizes[3];
    for (int64_t i = 0; i < b.rows; i++) {
        float sums[MAX_WIDTH] = {0};
        float peak = -INFINITY;
        float total = 0;
        for (int64_t split = 0; split < t->splits; split++) {
            peak = FW_MAX(peak, share_of(t, number * t->splits + split, i)[width]);
        }
        for (int64_t split = 0; split < t->splits; split++) {
            const float *share = share_of(t, number * t->splits + split, i);
            float weight = expf(share[width] - (peak == -INFINITY ? 0 : peak));
            for (int64_t j = 0; j < width; j++) {
                sums[j] += weight * share[j];
            }
            total += weight * share[width + 1];
        }
        write_row(t, row_of(t->out, &b, i), sums, peak, total);
    }
}

// Each block packs the keys and values for itself, so blocks are tall if that leaves enough of them. A causal
// one would waste more on the keys that only some of its queries see.
static int64_t most_queries(const attention *t, int workers) {
    enum { BLOCKS_PER_WORKER = 8 };
    const int64_t *sizes = t->out->sizes;
    bool has_enough = sizes[0] * sizes[1] * (sizes[2] / MOST_QUERIES) >= BLOCKS_PER_WORKER * workers;
    return has_enough && !(t->routine->flags & FW_ATTENTION_CAUSAL) ? MOST_QUERIES : QUERIES;
}

// Returns the count of blocks.
static int64_t cut_blocks(attention *t, int workers) {
    const int64_t *sizes = t->out->sizes;
    const int64_t *keys = t->key->sizes;
    bool is_thin = sizes[2] <= FW_THIN_ROWS;
    int64_t group_heads = sizes[1] / keys[1];
    t->block_heads = is_thin && keys[3] <= MAX_WIDTH ? FW_MIN(group_heads, QUERIES / sizes[2]) : 1;
    while (group_heads % t->block_heads) {
        t->block_heads--;
    }
    t->block_queries = fw_ceil_div(sizes[2], fw_ceil_div(sizes[2], most_queries(t, workers)));
    t->tile_keys = KEYS;
    if (t->scorer && t->scorer->has_blocks) { // Each tile must lie in one block of the mask.
        t->block_queries = FW_MIN(sizes[2], FW_FLEX_BLOCK / 2);
        t->tile_keys = FW_FLEX_BLOCK;
    }
    t->blocks_of_head = fw_ceil_div(sizes[2], t->block_queries);
    int64_t blocks = sizes[0] * sizes[1] / t->block_heads * t->blocks_of_head;
    int64_t tiles = FW_MAX(fw_ceil_div(keys[2], KEYS), 1);
    int64_t split_tiles = fw_ceil_div(tiles, is_thin ? fw_ceil_div(ENOUGH_BLOCKS, blocks) : 1);
    t->splits = fw_ceil_div(tiles, split_tiles);
    t->split_keys = split_tiles * KEYS;
    return blocks;
}

bool fw_cpu_attend(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                   const fw_scorer *scorer, fw_queue *queue) {
    const int64_t *sizes = arrays[0].sizes;
    double flops = (double)(sizes[0] * sizes[1] * sizes[2]) * (double)(sizes[3] * arrays[2].sizes[2]);
    // With a few queries, each multiply-add takes about three times as long.
    int workers = fw_workers_for(queue, (sizes[2] <= FW_THIN_ROWS ? 6 : 2) * flops);
    attention t = {.simd = simd,
                   .routine = routine,
                   .out = &arrays[0],
                   .query = &arrays[1],
                   .key = &arrays[2],
                   .value = &arrays[3],
                   .mask = !scorer && routine->array_count > 4 ? &arrays[4] : NULL,
                   .fill = !scorer && routine->array_count > 5 ? &arrays[5] : NULL,
                   .scorer = scorer};
    int64_t blocks = cut_blocks(&t, workers);
    int64_t shared_rows = t.splits > 1 ? blocks * t.splits * t.block_heads * t.block_queries : 0;
    t.memories = queue->scratch(queue, (size_t)workers * sizeof(worker_memory) +
                                           (size_t)(shared_rows * (sizes[3] + 2)) * sizeof(float));
    if (!t.memories) {
        return false;
    }
    t.shares = (float *)(t.memories + workers);
    fw_parallel_for_some(queue->pool, workers, blocks * t.splits, run_block, &t);
    for (int64_t number = 0; t.splits > 1 && number < blocks; number++) {
        join_splits(&t, number);
    }
    return true;
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)hook;
    return fw_cpu_attend(simd, routine, arrays, NULL, queue);
}

const fw_cpu_implementation fw_attention_on_cpu = {.perform = perform, .covers = covers};
