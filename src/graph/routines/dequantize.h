// Expanding a weight that is in one of the formats of graph/formats.h.
#ifndef FW_GRAPH_ROUTINES_DEQUANTIZE_H
#define FW_GRAPH_ROUTINES_DEQUANTIZE_H

#include "graph/routines/quantized.h"

// For the definition of a routine whose flags hold a format.
#define FW_FORMAT_ATTRIBUTES                                                                   \
    {"format", FW_TEXT_FORMAT, FW_FORMAT_MASK}, {"in_f16", FW_TEXT_FLAG, FW_DECODES_IN_F16}, { \
        "in_bf16", FW_TEXT_FLAG, FW_DECODES_IN_BF16                                            \
    }

// Whether the sizes and the parts of a weight are as its format needs them.
bool fw_suits_format(const fw_graph *graph, const fw_quantized *weight);

// The matrix, in f32, from simpler operators.
fw_value fw_decode_format(fw_graph *graph, const fw_quantized *weight);

// The matrix from the routine, as a value that no earlier use of the weight shares.
fw_value fw_expand_format(fw_graph *graph, const fw_quantized *weight, fw_dtype dtype);

#endif
