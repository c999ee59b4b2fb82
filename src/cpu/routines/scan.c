// A scan, in which each row is one worker's.
#include "cpu/routines/rows.h"

#include <math.h>

#define EACH_STEP(type, wide, start, next)                                                \
    {                                                                                     \
        const type *from = (const type *)work->arrays[1].data;                            \
        type *to = (type *)work->arrays[0].data; /* NOLINT(bugprone-macro-parentheses) */ \
        wide total = (wide)(start);                                                       \
        _Pragma("GCC unroll 4") for (int64_t n = begin; n < end; n++) {                   \
            wide x = (wide)from[n];                                                       \
            to[n] = (type)(total = (next));                                               \
        }                                                                                 \
    }

// Floats accumulate in f64, as they do in ATen.
#define SCAN_FLOATS(type)                                                                         \
    switch (combine) {                                                                            \
    case FW_OP_ADD: EACH_STEP(type, double, 0, total + x) break;                                  \
    case FW_OP_MUL: EACH_STEP(type, double, 1, total *x) break;                                   \
    case FW_OP_MIN: EACH_STEP(type, type, INFINITY, total < x || isnan(total) ? total : x) break; \
    default: EACH_STEP(type, type, -INFINITY, total > x || isnan(total) ? total : x) break;       \
    }

// Sums and products are unsigned, so that they wrap.
#define SCAN_INTEGERS(type)                                                      \
    switch (combine) {                                                           \
    case FW_OP_ADD: EACH_STEP(type, uint64_t, 0, total + x) break;               \
    case FW_OP_MUL: EACH_STEP(type, uint64_t, 1, total *x) break;                \
    case FW_OP_MIN: EACH_STEP(type, int64_t, INT64_MAX, FW_MIN(total, x)) break; \
    default: EACH_STEP(type, int64_t, INT64_MIN, FW_MAX(total, x)) break;        \
    }

#define DEFINE(name, scan, type)                                         \
    static void name(const fw_row_work *work, int64_t row, int worker) { \
        (void)worker;                                                    \
        fw_op combine = work->routine->combine;                          \
        int64_t begin = row * work->arrays[0].sizes[1];                  \
        int64_t end = begin + work->arrays[0].sizes[1];                  \
        scan(type)                                                       \
    }

DEFINE(scan_floats, SCAN_FLOATS, float)
DEFINE(scan_doubles, SCAN_FLOATS, double)
DEFINE(scan_bools, SCAN_INTEGERS, uint8_t)
DEFINE(scan_ints, SCAN_INTEGERS, int32_t)
DEFINE(scan_longs, SCAN_INTEGERS, int64_t)

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    static void (*const scans[FW_DTYPE_COUNT])(const fw_row_work *, int64_t, int) = {[FW_F32] = scan_floats,
                                                                                     [FW_F64] = scan_doubles,
                                                                                     [FW_BOOL] = scan_bools,
                                                                                     [FW_I32] = scan_ints,
                                                                                     [FW_I64] = scan_longs};
    (void)simd;
    (void)hook;
    fw_for_each_row((fw_row_work){.routine = routine, .arrays = arrays, .run = scans[arrays[0].dtype]},
                    queue);
    return true;
}

const fw_cpu_implementation fw_scan_on_cpu = {.perform = perform};
