// A linear scan, in which each row is one worker's.
#include "cpu/routines/rows.h"

static void scan_row(const fw_row_work *work, int64_t row, int worker) {
    (void)worker;
    int64_t lanes = work->arrays[0].sizes[2];
    int64_t count = work->arrays[0].sizes[1] * lanes;
    float *states = (float *)work->arrays[0].data + row * count;
    const float *factors = (const float *)work->arrays[1].data + row * count;
    const float *terms = (const float *)work->arrays[2].data + row * count;
    for (int64_t n = 0; n < FW_MIN(lanes, count); n++) {
        states[n] = terms[n];
    }
    for (int64_t n = lanes; n < count; n++) {
        states[n] = factors[n] * states[n - lanes] + terms[n];
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)hook;
    fw_for_each_row((fw_row_work){.routine = routine, .arrays = arrays, .run = scan_row}, queue);
    return true;
}

const fw_cpu_implementation fw_linear_scan_on_cpu = {.perform = perform};
