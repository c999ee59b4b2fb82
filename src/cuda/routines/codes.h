// The routine `quantized` as a tiled matmul, which decodes its weight on the way to the tensor cores.
#ifndef FW_CUDA_ROUTINES_CODES_H
#define FW_CUDA_ROUTINES_CODES_H

#include "cuda/routines/tiled_variant.h"

// Whether it takes the weight of a node in a half type.
bool fw_cuda_can_decode(const fw_graph *graph, const fw_node *node);

// Whether that beats expanding the weight.
bool fw_cuda_decoding_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_node *node);

extern const fw_tiled_variant fw_codes_variant;

#endif
