// Which grouped matmuls run on tensor cores.
#ifndef FW_CUDA_ROUTINES_GROUPED_H
#define FW_CUDA_ROUTINES_GROUPED_H

#include "graph/traits.h"

// With so few rows, it is quickest for each to read its own matrix.
bool fw_cuda_gathers_groups(fw_algebra *algebra, fw_expr rows, fw_expr groups);

// Whether the kernel takes a stack of matrices of this type and shape.
bool fw_cuda_tiles_groups(const fw_traits *traits, fw_algebra *algebra, fw_dtype dtype, fw_dims matrices);

#endif
