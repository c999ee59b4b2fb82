// Copies weights into panels, one after another, so that tiles.c need not pack them at each matmul.
#include "cpu/routines/simd.h"

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)routine;
    (void)hook;
    (void)queue;
    fw_matrix whole = fw_packed_matrix(&arrays[0], 0, 0);
    for (int64_t column = 0; column < whole.pack.columns; column += simd->tile_columns) {
        fw_matrix panel = fw_matrix_corner(simd, whole, 0, column);
        simd->copy((float *)panel.data, panel.row_stride, (const float *)arrays[1].data + column,
                   whole.pack.columns, whole.pack.rows, panel.row_stride);
    }
    return true;
}

const fw_cpu_implementation fw_pack_on_cpu = {.perform = perform};
