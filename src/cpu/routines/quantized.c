// A quantized matmul is an ordinary one whose right operand is decoded as its panels are packed, in tiles.c.
// Where it may instead multiply by the codes and scale the sums, cpu/formats does that.
#include "cpu/formats/product.h"

static bool covers(const fw_graph *graph, const fw_node *node) {
    if (fw_format_in(node->flags)) {
        return node->dtype != FW_F64 && fw_block_formats[fw_format_in(node->flags)].kind != FW_TILED_INTEGERS;
    }
    return node->dtype == FW_F32 && fw_has_regular_weight(graph, node) &&
           !(node->flags & FW_QUANTIZED_INTERLEAVED && node->flags & FW_QUANTIZED_UNTRANSPOSED);
}

static fw_codes codes_of(const fw_routine *routine, const fw_array *arrays) {
    const fw_array *parts = arrays + 1;
    bool is_untransposed = routine->flags & FW_QUANTIZED_UNTRANSPOSED;
    fw_codes codes = {.codes = parts[FW_QUANTIZED_CODES].data,
                      .scales = parts[FW_QUANTIZED_SCALES].data,
                      .rows = arrays[is_untransposed].sizes[2],
                      .columns = arrays[!is_untransposed].sizes[2],
                      .block = (int64_t)routine->scale,
                      .is_interleaved = routine->flags & FW_QUANTIZED_INTERLEAVED,
                      .format = routine->flags & FW_FORMAT_FLAGS,
                      .scale_dtype = parts[FW_QUANTIZED_SCALES].dtype,
                      .dtype = arrays[0].dtype};
    if (codes.format) {
        codes.zeros = parts[FW_QUANTIZED_ZEROS].data;
        return codes;
    }
    const float *offset = parts[FW_QUANTIZED_SCALE_OFFSET].data;
    codes.table = parts[FW_QUANTIZED_TABLE].data;
    codes.scale_table = parts[FW_QUANTIZED_SCALE_TABLE].data;
    codes.scale_factors = parts[FW_QUANTIZED_SCALE_FACTORS].data;
    codes.scale_offset = offset ? *offset : 0;
    return codes;
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    fw_codes codes = codes_of(routine, arrays);
    if (fw_scales_sums(routine->flags, &arrays[1], &codes)) {
        return fw_multiply_format(simd, routine->flags, arrays, &codes, hook, queue);
    }
    return fw_cpu_multiply(simd, routine, arrays, &codes, hook, queue);
}

const fw_cpu_implementation fw_quantized_on_cpu = {.perform = perform, .covers = covers};
