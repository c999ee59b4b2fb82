// A merge sort of each row, on keys that compare as unsigned integers.
#include "graph/routines/argsort.h"
#include "cpu/routines/rows.h"

#include <math.h>

typedef struct {
    uint64_t key;
    int64_t position;
} ranked;

// An unsigned number in the same order, in which the two zeros tie and NaN is greatest.
static uint64_t sort_key(fw_dtype dtype, fw_scalar x) {
    if (fw_is_float(dtype)) {
        x.real = isnan(x.real) ? copysign(NAN, 1) : x.real + 0.0;
        x.integer ^= x.integer >> 63 & INT64_MAX;
    }
    return (uint64_t)x.integer ^ UINT64_C(1) << 63;
}

static void merge(ranked *to, const ranked *from, int64_t begin, int64_t middle, int64_t end) {
    for (int64_t n = begin, left = begin, right = middle; n < end; n++) {
        bool takes_right = left == middle || (right < end && from[right].key < from[left].key);
        to[n] = from[takes_right ? right : left];
        right += takes_right;
        left += !takes_right;
    }
}

static void sort_row(const fw_row_work *work, int64_t row, int worker) {
    const fw_array *x = &work->arrays[1];
    int64_t count = x->sizes[1];
    ranked *from = (ranked *)work->scratch + 2 * count * worker;
    ranked *to = from + count;
    uint64_t flip = work->routine->flags & FW_ARGSORT_DESCENDING ? UINT64_MAX : 0;
    for (int64_t n = 0; n < count; n++) {
        from[n] = (ranked){sort_key(x->dtype, fw_scalar_load(x->dtype, x->data, row * count + n)) ^ flip, n};
    }
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t begin = 0; begin < count; begin += 2 * width) {
            merge(to, from, begin, FW_MIN(begin + width, count), FW_MIN(begin + 2 * width, count));
        }
        ranked *merged = to;
        to = from;
        from = merged;
    }
    for (int64_t n = 0; n < count; n++) {
        ((int64_t *)work->arrays[0].data)[row * count + n] = from[n].position;
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)hook;
    int64_t workers = FW_MIN(fw_workers(queue), arrays[0].sizes[0]);
    ranked *scratch = queue->scratch(queue, (size_t)(2 * workers * arrays[0].sizes[1]) * sizeof(ranked));
    if (scratch) {
        fw_for_each_row(
            (fw_row_work){.routine = routine, .arrays = arrays, .run = sort_row, .scratch = scratch}, queue);
    }
    return scratch;
}

const fw_cpu_implementation fw_argsort_on_cpu = {.perform = perform};
