// A scan, in which each row is one worker's.
#include "cpu/routines/rows.h"

// Floats accumulate in f64, as they do in ATen.
static void scan_row(const fw_row_work *work, int64_t row, int worker) {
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

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)hook;
    fw_for_each_row((fw_row_work){.routine = routine, .arrays = arrays, .run = scan_row}, queue);
    return true;
}

const fw_cpu_implementation fw_scan_on_cpu = {.perform = perform};
