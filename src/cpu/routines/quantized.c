// A quantized matmul is an ordinary one whose right operand is decoded as its panels are packed, in block.c.
#include "cpu/routines/simd.h"

static bool covers(const fw_graph *graph, const fw_node *node) {
    return node->dtype == FW_F32 && fw_has_regular_weight(graph, node) &&
           !(node->flags & FW_QUANTIZED_INTERLEAVED && node->flags & FW_QUANTIZED_UNTRANSPOSED);
}

static fw_codes codes_of(const fw_routine *routine, const fw_array *arrays) {
    const fw_array *parts = arrays + 1;
    bool is_untransposed = routine->flags & FW_QUANTIZED_UNTRANSPOSED;
    const float *offset = parts[FW_QUANTIZED_SCALE_OFFSET].data;
    return (fw_codes){parts[FW_QUANTIZED_CODES].data,
                      parts[FW_QUANTIZED_SCALES].data,
                      parts[FW_QUANTIZED_TABLE].data,
                      parts[FW_QUANTIZED_SCALE_TABLE].data,
                      parts[FW_QUANTIZED_SCALE_FACTORS].data,
                      offset ? *offset : 0,
                      arrays[is_untransposed].sizes[2],
                      arrays[!is_untransposed].sizes[2],
                      (int64_t)routine->scale,
                      routine->flags & FW_QUANTIZED_INTERLEAVED};
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    fw_codes codes = codes_of(routine, arrays);
    return fw_cpu_multiply(simd, routine, arrays, &codes, hook, queue);
}

const fw_cpu_implementation fw_quantized_on_cpu = {.perform = perform, .covers = covers};
