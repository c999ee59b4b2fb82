// Matmul through cuBLASLt, which is opened at its first use.
#ifndef FW_CUDA_ROUTINES_MATMUL_H
#define FW_CUDA_ROUTINES_MATMUL_H

#include "cuda/compile.h"

enum { FW_CUDA_TUNES = 1 << 30 }; // Among the flags of a routine.

typedef struct fw_cuda_matmuls fw_cuda_matmuls;

fw_cuda_matmuls *fw_cuda_matmuls_new(const fw_cuda_device *device,
                                     const fw_cuda_compiler *compiler); // NULL when memory is out.
void fw_cuda_matmuls_free(fw_cuda_matmuls *matmuls);

#endif
