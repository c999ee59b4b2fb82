// Launches dequantize.cu.
#include "cuda/routines/formats.h"

enum { RUN = 8, TURNS = 4, THREADS = 256 };

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    (void)traits;
    (void)graph;
    return node->dtype != FW_F64;
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    const fw_array *arrays = routine->arrays;
    return fw_format(context, "typedef %s T;\nenum { RUN = %d, TURNS = %d, THREADS = %d };\n%s",
                     fw_dtype_name(arrays[0].dtype), RUN, TURNS, THREADS,
                     fw_cuda_format_source(context, routine->flags, arrays + 1, routine->array_count - 1,
                                           (int64_t)routine->scale, arrays[0].sizes[1]));
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    fw_array out = arrays[0];
    fw_array codes = arrays[1];
    if (!fw_cuda_align(kernel->device, &codes, 1, queue)) {
        return false;
    }
    void *parts[3] = {codes.data};
    for (uint32_t n = 2; n < kernel->routine->array_count; n++) {
        parts[n - 1] = arrays[n].data;
    }
    fw_cuda_grid grid = {(out.sizes[0] * out.sizes[1] - 1) / ((int64_t)RUN * TURNS * THREADS) + 1, THREADS,
                         .overlaps = true};
    return fw_cuda_launch(kernel->device, kernel->function, grid,
                          (void *[]){(void *)&out.data, (void *)parts, &(uint32_t){(uint32_t)out.sizes[0]}},
                          queue);
}

const fw_cuda_implementation fw_dequantize_on_cuda = {
    .covers = covers,
    .source = fw_dequantize_source,
    .define = define,
    .perform = perform,
};
