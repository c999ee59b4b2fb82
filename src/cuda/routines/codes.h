// The routine `quantized` as a tiled matmul, which decodes its weight on the way to the tensor cores.
#ifndef FW_CUDA_ROUTINES_CODES_H
#define FW_CUDA_ROUTINES_CODES_H

#include "cuda/routines/tiled_variant.h"

// Whether it can run this node, and is quicker than expanding the weight.
bool fw_cuda_decodes(const fw_traits *traits, const fw_graph *graph, const fw_node *node);

extern const fw_tiled_variant fw_codes_variant;

#endif
