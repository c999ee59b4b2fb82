// The routines that are kernels of Fatwood's own. Each is a source that is completed by a few definitions,
// and a way to launch it.
#ifndef FW_CUDA_ROUTINES_KERNELS_H
#define FW_CUDA_ROUTINES_KERNELS_H

#include "cuda/launch.h"

typedef struct {
    const fw_cuda_device *device;
    const fw_routine *routine;
    const fw_cuda_function *function;
} fw_cuda_kernel;

#define FW_CUDA_KERNELS(X) \
    X(QUANTIZED, quantized) X(ATTENTION, attention) X(SCAN, scan) X(BUCKETS, buckets) X(ARGSORT, argsort)

// The function `fw_NAME` is in `fw_NAME_source`, which comes after the prelude and the definitions.
#define X(op, name)                                                                  \
    extern const char fw_##name##_source[];                                          \
    const char *fw_define_##name(fw_context *context, const fw_cuda_kernel *kernel); \
    bool fw_launch_##name(const fw_cuda_kernel *kernel, const fw_array *arrays, fw_queue *queue);
FW_CUDA_KERNELS(X)
#undef X

bool fw_launch_quantized_siblings(const fw_cuda_kernel *kernel, const fw_array (*arrays)[FW_ROUTINE_ARRAYS],
                                  uint32_t count, fw_queue *queue);

#endif
