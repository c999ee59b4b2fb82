// Launches scan.cu, with one warp for each row.
#include "cuda/routines/kernels.h"
#include "cuda/values.h"

enum { THREADS = 256, WARP = 32 };

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    fw_dtype dtype = kernel->routine->arrays[1].dtype;
    fw_op combine = kernel->routine->combine;
    return fw_format(context, "typedef %s T;\n#define JOIN fw_%s<T>\n#define IDENTITY %s\n",
                     fw_dtype_name(dtype), fw_op_describe(combine)->name,
                     fw_cuda_literal(context, dtype, fw_scalar_identity(combine, dtype)));
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    fw_array out = arrays[0];
    fw_array in = arrays[1];
    fw_cuda_grid grid = {(out.sizes[0] * WARP + THREADS - 1) / THREADS, THREADS, .overlaps = true};
    return fw_cuda_launch(kernel->device, kernel->function, grid,
                          (void *[]){&out.data, &in.data, &out.sizes[0], &out.sizes[1]}, queue);
}

const fw_cuda_implementation fw_scan_on_cuda = {
    .source = fw_scan_source,
    .define = define,
    .perform = perform,
};
