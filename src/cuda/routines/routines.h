// The hand-written routines of a CUDA device.
#ifndef FW_CUDA_ROUTINES_ROUTINES_H
#define FW_CUDA_ROUTINES_ROUTINES_H

#include "cuda/routines/groups.h"
#include "cuda/routines/kernels.h"

// What the routines of one device share. Any number of threads may use it at once.
typedef struct fw_cuda_routines fw_cuda_routines;

// Opens no library and calls no driver. NULL when memory is out.
fw_cuda_routines *fw_cuda_routines_new(const fw_cuda_device *device, fw_cuda_compiler *compiler);
void fw_cuda_routines_free(fw_cuda_routines *routines);

// One routine of a plan, owned by the context. It can be performed once the batch has been compiled.
typedef struct fw_cuda_routine fw_cuda_routine;

// `start` has the routine and how to launch the plan's kernels.
const fw_cuda_routine *fw_cuda_routine_prepare(fw_cuda_routines *routines, fw_cuda_batch *batch,
                                               const fw_workload *workload, fw_cuda_kernel start);

bool fw_cuda_routine_calls_library(const fw_cuda_routine *routine);

// The device's context must be current.
bool fw_cuda_routine_perform(const fw_cuda_routine *routine, const fw_routine_launch *launch,
                             fw_queue *queue);

// As in `fw_traits`.
bool fw_cuda_covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node);

#endif
