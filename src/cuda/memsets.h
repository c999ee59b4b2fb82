// Replaces the small memsets of a CUDA graph by kernels.
#ifndef FW_CUDA_MEMSETS_H
#define FW_CUDA_MEMSETS_H

#include "cuda/compile.h"

// For a device that overlaps kernels. After a failure the graph can only be destroyed.
fw_cu_enum fw_cuda_replace_memsets(const fw_cuda_device *device, fw_cuda_compiler *compiler,
                                   fw_cu_graph graph);

#endif
