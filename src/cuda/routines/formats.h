// The decoder of graph/formats.h's weights, for the kernels that read one.
#ifndef FW_CUDA_ROUTINES_FORMATS_H
#define FW_CUDA_ROUTINES_FORMATS_H

#include "cuda/routines/kernels.h"

// The source of formats.cu with its constants, or nothing if the flags hold no format. `parts` are the
// weight's `count` arrays, and `group` is the routine's size of block.
const char *fw_cuda_format_source(fw_context *context, uint32_t flags, const fw_array *parts, uint32_t count,
                                  int64_t group, int64_t columns);

#endif
