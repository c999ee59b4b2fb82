// Kernels as CUDA C.
#ifndef FW_CUDA_SOURCE_H
#define FW_CUDA_SOURCE_H

#include "cuda/mapping.h"

// The CUDA C of a function with the kernel's name. Its arguments are the buffers, the extents, the sizes, the
// queue's word `failed`, and the words for the faults of its stream.
const char *fw_cuda_source(fw_context *context, const fw_kernel *kernel, fw_mapping mapping);

extern const char fw_prelude_source[];

#endif
