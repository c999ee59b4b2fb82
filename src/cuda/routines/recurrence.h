// What the two loops over time share. Each step is a matmul by cuBLASLt into scratch memory, and then a
// kernel with a thread for each unit of each row. To a CUDA graph, the whole loop is a library's launches.
#ifndef FW_CUDA_ROUTINES_RECURRENCE_H
#define FW_CUDA_ROUTINES_RECURRENCE_H

#include "cuda/routines/kernels.h"
#include "cuda/source.h"

static inline void fw_prepare_recurrence(fw_cuda_batch *batch, fw_cuda_kernel *kernel,
                                         const char *definitions, const char *source, const char *name) {
    const char *whole = fw_format(batch->context, "%s%s%s", fw_prelude_source, definitions, source);
    kernel->state = (void *)fw_cuda_submit(batch, whole, name);
}

// `sizes` are those of the states.
static inline bool fw_launch_recurrence(const fw_cuda_kernel *kernel, const int64_t *sizes, void **arguments,
                                        fw_queue *queue) {
    enum { THREADS = 128 };
    fw_cuda_grid grid = {(sizes[1] * sizes[3] + THREADS - 1) / THREADS, THREADS, .overlaps = false};
    return fw_cuda_launch(kernel->device, kernel->state, grid, arguments, queue);
}

static inline fw_array fw_strided_matrix(void *data, int64_t rows, int64_t columns, int64_t row_stride,
                                         int64_t column_stride) {
    return (fw_array){data, FW_F32, 3, {1, rows, columns}, {0, row_stride, column_stride}};
}

#endif
