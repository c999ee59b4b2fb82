// Which matmul groups the CUDA target accepts, and which of them its own kernels may run.
#ifndef FW_CUDA_ROUTINES_GROUPS_H
#define FW_CUDA_ROUTINES_GROUPS_H

#include "graph/traits.h"

// As in `fw_traits`.
bool fw_cuda_accepts_group(const fw_traits *traits, const fw_matmul_group *group);

// Whether tiled.c is worth trying for a group of the routine `matmul`, whose operands have this type.
bool fw_cuda_tiles(const fw_traits *traits, fw_dtype dtype, uint32_t flags, const fw_epilogue *epilogue,
                   const fw_matmul_hints *hints);

// Whether a matmul in thirds has so few results for its depth that it runs as a batch of shallower ones.
bool fw_cuda_cuts_depth(const fw_epilogue *epilogue, const fw_matmul_hints *hints);

#endif
