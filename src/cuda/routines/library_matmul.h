// Matmul through cuBLASLt, which is opened at its first use.
#ifndef FW_CUDA_ROUTINES_LIBRARY_MATMUL_H
#define FW_CUDA_ROUTINES_LIBRARY_MATMUL_H

#include "cuda/compile.h"

typedef struct fw_cuda_matmuls fw_cuda_matmuls;

fw_cuda_matmuls *fw_cuda_matmuls_new(const fw_cuda_device *device,
                                     const fw_cuda_compiler *compiler); // NULL when memory is out.
void fw_cuda_matmuls_free(fw_cuda_matmuls *matmuls);

// Runs a group, apart from its epilogue's kernel. If it `tunes`, the library's best few kernels are timed.
// Returns false after setting the queue's error.
bool fw_cuda_library_matmul(fw_cuda_matmuls *matmuls, const fw_routine *routine,
                            const fw_routine_launch *launch, bool tunes, fw_queue *queue);

// One plain matmul inside another routine, with that one's FW_MATMUL_TF32. The arrays are the result and the
// operands. It leaves the queue's scratch memory to the caller.
bool fw_cuda_inner_matmul(fw_cuda_matmuls *matmuls, const fw_array arrays[3], uint32_t flags,
                          fw_queue *queue);

#endif
