// Scans and sorts. Each row is one worker's.
#include "cpu/routines/simd.h"

#include <math.h>

enum { TASK_ELEMENTS = 4096 };

typedef struct {
    uint64_t key;
    int64_t position;
} ranked;

typedef struct row_work {
    const fw_routine *routine;
    const fw_array *arrays;
    void (*run)(const struct row_work *work, int64_t row, int worker);
    ranked *scratch;
    int64_t share;
} row_work;

static void run_rows(void *state, int64_t task, int worker) {
    const row_work *work = state;
    for (int64_t row = task * work->share; row < FW_MIN((task + 1) * work->share, work->arrays[0].sizes[0]);
         row++) {
        work->run(work, row, worker);
    }
}

static void for_each_row(row_work work, const fw_queue *queue) {
    work.share = fw_ceil_div(TASK_ELEMENTS, work.arrays[0].sizes[1]);
    fw_parallel_for(queue->pool, fw_ceil_div(work.arrays[0].sizes[0], work.share), run_rows, &work);
}

// Floats accumulate in f64, as they do in ATen.
static void scan_row(const row_work *work, int64_t row, int worker) {
    (void)worker;
    const fw_array *out = &work->arrays[0];
    fw_op combine = work->routine->combine;
    fw_dtype wide = fw_is_float(out->dtype) ? FW_F64 : out->dtype;
    fw_scalar pair[2] = {fw_scalar_identity(combine, wide)};
    for (int64_t n = row * out->sizes[1]; n < (row + 1) * out->sizes[1]; n++) {
        if (combine == FW_OP_ADD && out->dtype == FW_F32) {
            pair[0].real += ((const float *)work->arrays[1].data)[n];
            ((float *)out->data)[n] = (float)pair[0].real;
        } else {
            pair[1] = fw_scalar_load(out->dtype, work->arrays[1].data, n);
            pair[0] = fw_scalar_apply(combine, wide, wide, pair);
            fw_scalar_store(out->dtype, out->data, n, pair[0]);
        }
    }
}

bool fw_cpu_scan(const fw_routine *routine, const fw_array *arrays, fw_queue *queue) {
    for_each_row((row_work){.routine = routine, .arrays = arrays, .run = scan_row}, queue);
    return true;
}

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

static void sort_row(const row_work *work, int64_t row, int worker) {
    const fw_array *x = &work->arrays[1];
    int64_t count = x->sizes[1];
    ranked *from = work->scratch + 2 * count * worker;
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

bool fw_cpu_argsort(const fw_routine *routine, const fw_array *arrays, fw_queue *queue) {
    int64_t workers = FW_MIN(fw_workers(queue), arrays[0].sizes[0]);
    ranked *scratch = queue->scratch(queue, (size_t)(2 * workers * arrays[0].sizes[1]) * sizeof(ranked));
    if (scratch) {
        for_each_row((row_work){.routine = routine, .arrays = arrays, .run = sort_row, .scratch = scratch},
                     queue);
    }
    return scratch;
}
