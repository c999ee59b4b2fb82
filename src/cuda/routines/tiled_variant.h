// A routine that is a variant of the tiled matmul, with another right operand: `quantized` or `grouped`. No
// library can stand in for it, so this takes every launch.
#ifndef FW_CUDA_ROUTINES_TILED_VARIANT_H
#define FW_CUDA_ROUTINES_TILED_VARIANT_H

#include "cuda/routines/kernels.h"
#include "cuda/routines/tiled.h"

typedef struct {
    // Makes one sibling's arrays start as a matmul's do. NULL if they do so already.
    void (*as_matmul)(const fw_routine *routine, fw_array *arrays);

    // Returns false if no tiling suits the problem, which only an epilogue may cause.
    bool (*choose_tiling)(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem problem,
                          fw_tiling *tiling);

    // As `fw_tiled_prepare_with` takes it.
    const char *(*loader)(fw_context *context, const fw_routine *routine, const fw_tiling *tiling);
} fw_tiled_variant;

// As in `fw_cuda_implementation`. The first two operands must have lines of whole chunks of 16 bytes.
void fw_prepare_variant(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_tiled_variant *variant);
bool fw_perform_variant(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue);

#endif
