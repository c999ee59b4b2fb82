// Launches linear_scan.cu, with one thread for each lane of each row.
#include "cuda/routines/kernels.h"

enum { THREADS = 128 };

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    (void)context;
    (void)kernel;
    return "";
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    fw_array out = arrays[0];
    fw_array factors = arrays[1];
    fw_array terms = arrays[2];
    fw_cuda_grid grid = {(out.sizes[0] * out.sizes[2] + THREADS - 1) / THREADS, THREADS, .overlaps = true};
    void *arguments[] = {&out.data, &factors.data, &terms.data, &out.sizes[0], &out.sizes[1], &out.sizes[2]};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

const fw_cuda_implementation fw_linear_scan_on_cuda = {
    .source = fw_linear_scan_source,
    .define = define,
    .perform = perform,
};
