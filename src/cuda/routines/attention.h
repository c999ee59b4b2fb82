// Which attention Fatwood's own kernels take.
#ifndef FW_CUDA_ROUTINES_ATTENTION_H
#define FW_CUDA_ROUTINES_ATTENTION_H

#include "base/dtype.h"
#include "graph/traits.h"
#include "shape/expr.h"

// The widths are those of a key and of a value. Any number of keys will do.
bool fw_cuda_attends(fw_algebra *algebra, fw_dtype dtype, fw_expr queries, const fw_expr widths[2]);

// The same for the kernel of `flex_attention`, which takes any number of queries too.
bool fw_cuda_attends_in_tiles(const fw_traits *traits, fw_algebra *algebra, fw_dtype dtype,
                              const fw_expr widths[2]);

#endif
