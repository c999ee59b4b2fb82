// Launches of kernels, on a stream or as the nodes of a CUDA graph.
#ifndef FW_CUDA_LAUNCH_H
#define FW_CUDA_LAUNCH_H

#include "cuda/compile.h"

// In a queue's `target_state`. The last points to the routine that may join the last launch, or is 0.
enum { CALLERS_CONTEXT, CALLERS_CAPTURE_MODE, FAULT_WORDS, JOINING_ROUTINE };

typedef struct {
    int64_t blocks; // At least 1. Past 2^30, they are rows of that many.
    int threads;
    bool overlaps; // It may start while earlier kernels run, since it calls the prelude's `await_earlier`.
} fw_cuda_grid;

// `arguments` points to each of the function's arguments. It goes to the queue's graph, or else its stream.
bool fw_cuda_launch(const fw_cuda_device *device, const fw_cuda_function *function, fw_cuda_grid grid,
                    void **arguments, fw_queue *queue);

// Adds a node that waits for those `before` it, or if it `overlaps`, starts while the last of them runs.
fw_cu_enum fw_cuda_add_kernel(const fw_cuda_device *device, fw_cu_graph graph, const fw_cu_node *before,
                              size_t count, const fw_cu_kernel_node *kernel, bool overlaps, fw_cu_node *node);

// As in `fw_graph_functions`.
fw_launch_graph *fw_cuda_graph_new(const fw_cuda_device *device, fw_cuda_compiler *compiler, fw_error *error);
bool fw_cuda_graph_begin_step(fw_queue *queue, const uint32_t *awaited, uint32_t count);
bool fw_cuda_graph_begin_capture(fw_queue *queue);
bool fw_cuda_graph_end_capture(fw_queue *queue);
bool fw_cuda_graph_finish(fw_launch_graph *graph, fw_error *error);
bool fw_cuda_graph_launch(const fw_launch_graph *graph, fw_queue *queue);
void fw_cuda_graph_free(fw_launch_graph *graph);

#endif
