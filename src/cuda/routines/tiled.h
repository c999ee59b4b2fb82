// Fatwood's own matmul on tensor cores, for a whole matmul group: tile.cu, with wgmma_matmul.cu on Hopper and
// mma_matmul.cu elsewhere.
#ifndef FW_CUDA_ROUTINES_TILED_H
#define FW_CUDA_ROUTINES_TILED_H

#include "cuda/compile.h"
#include "cuda/routines/tilings.h"

// Returns false if the kernels cannot run the group, whatever its symbolic sizes turn out to be.
bool fw_describe_tiled(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem *problem);

// A kernel for one group and one tiling. It is owned by the batch's context.
typedef struct fw_tiled fw_tiled;

const fw_tiled *fw_tiled_prepare(fw_cuda_batch *batch, const fw_cuda_device *device,
                                 const fw_routine *routine, fw_tiling tiling);

// The same for operands that are no matrices in memory. The loader is source that follows tile.cu, and takes
// the place of what the kernel has under `#ifndef HAS_OWN_LOADER`. It also renames the kernel after its
// routine.
const fw_tiled *fw_tiled_prepare_with(fw_cuda_batch *batch, const fw_cuda_device *device,
                                      const fw_routine *routine, fw_tiling tiling, const char *loader);

const fw_cuda_function *fw_tiled_function(const fw_tiled *tiled);

// It refuses tensors that are not aligned to 16 bytes, 2^30 rows, and TF32 once that has been turned off.
bool fw_tiled_takes(const fw_tiled *tiled, const fw_routine_launch *launch, const fw_queue *queue);

// Runs the epilogue too. Returns false after setting the queue's error.
bool fw_tiled_launch(const fw_tiled *tiled, const fw_routine_launch *launch, fw_queue *queue);

// For a kernel with a loader of its own, which gets `operands` as they are.
bool fw_tiled_launch_with(const fw_tiled *tiled, const fw_routine_launch *launch, void *operands,
                          fw_queue *queue);

#endif
