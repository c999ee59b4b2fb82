// Building a grouped matmul. grouped.c says what the node means.
#ifndef FW_GRAPH_ROUTINES_GROUPED_H
#define FW_GRAPH_ROUTINES_GROUPED_H

#include "graph/routines/matmul.h"

// The strides of its matrices are multiples of this many elements, unless they lie in row-major order.
enum { FW_GROUPED_ALIGNMENT = 8 };

// Its flags are FW_MATMUL_TF32 and FW_MATMUL_BACKWARD.
fw_value fw_grouped_matmul(fw_graph *graph, fw_value rows, fw_value matrices, fw_value ends, uint32_t flags);

#endif
