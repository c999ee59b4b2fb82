// How a routine runs on CUDA. NAME.c in this folder defines `fw_NAME_on_cuda`, for each routine that the op
// table gives a kernel here.
//
// A kernel of Fatwood's own is the function `fw_NAME` of NAME.cu, which the build embeds as `fw_NAME_source`.
// NVRTC compiles it after the prelude and a few definitions, which fix its types and constant sizes.
#ifndef FW_CUDA_ROUTINES_KERNELS_H
#define FW_CUDA_ROUTINES_KERNELS_H

#include "cuda/launch.h"
#include "cuda/routines/library_matmul.h"

// One routine of a plan.
typedef struct {
    const fw_cuda_device *device;
    fw_cuda_compiler *compiler;
    fw_cuda_matmuls *matmuls;

    // Launches one of the plan's generated kernels, as the target does.
    bool (*launch_alone)(void *code, const fw_launch *launch, fw_queue *queue);
    void *code;

    const fw_routine *routine;
    const fw_cuda_function *function; // NULL if a library may do the work.
    const fw_cuda_function *join;     // If the implementation has one.
    void *state;                      // The implementation's own, from `prepare`.
} fw_cuda_kernel;

typedef struct {
    bool (*covers)(const fw_traits *traits, const fw_graph *graph,
                   const fw_node *node); // NULL if it takes every node.

    // For a routine with one kernel. The second gives the definitions.
    const char *source;
    const char *(*define)(fw_context *context, const fw_cuda_kernel *kernel);
    bool has_join; // The source has a second kernel, `fw_NAME_join`, for the partial results of the first.

    // For any other, in their place. It submits what it needs, and sets the kernel's `function`.
    void (*prepare)(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload);

    // Returns false after setting the queue's error. The launch has several sets of arrays only for siblings.
    bool (*perform)(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue);
} fw_cuda_implementation;

// For a launch that a routine's prepared kernel refuses, and that no library can take. `launch_bare` compiles
// and launches a more general kernel without the epilogue, which then runs by itself. The compiler keeps that
// kernel, so only the first such launch waits for it. Returns false after setting the queue's error.
bool fw_cuda_launch_late(const fw_cuda_kernel *kernel, fw_cuda_late_work *launch_bare, void *state,
                         const fw_launch *epilogue, fw_queue *queue);

// How many elements lie from an array's first to its last.
int64_t fw_cuda_extent_of(const fw_array *array);

// For a kernel that reads 16 bytes at a time. Copies each array that starts elsewhere to scratch memory, gaps
// included, and points it there. Returns false after setting the queue's error.
bool fw_cuda_align(const fw_cuda_device *device, fw_array *arrays, uint32_t count, fw_queue *queue);

// The same for a caller that needs scratch memory of its own, of which a queue lends one piece at a time.
bool fw_cuda_align_with_scratch(const fw_cuda_device *device, fw_array *arrays, uint32_t count,
                                size_t scratch_bytes, char **scratch, fw_queue *queue);

#define X(id, name, properties, cpu, cuda)                                \
    FW_IF_##cuda(extern const fw_cuda_implementation fw_##name##_on_cuda; \
                 extern const char fw_##name##_source[];)
FW_ROUTINES(X)
#undef X

#endif
