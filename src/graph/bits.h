// Small floats whose bits lie in integers, as the scales of a GGUF weight do.
#ifndef FW_GRAPH_BITS_H
#define FW_GRAPH_BITS_H

#include "graph/build.h"

// An operator on an integer and a constant.
fw_value fw_with_integer(fw_graph *graph, fw_op op, fw_value x, int64_t integer);

// Each gives the f32 with the value of the float in the low bits of an i32.
fw_value fw_from_f16_bits(fw_graph *graph, fw_value bits);
fw_value fw_from_e4m3_bits(fw_graph *graph, fw_value bits);

#endif
