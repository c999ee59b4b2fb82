// Scan and argsort, which work along the rows of a matrix.
#include "cuda/routines/kernels.h"
#include "cuda/source.h"

enum { THREADS = 256, WARP = 32, SORTED_RUN = 64 };

static bool launch(const fw_cuda_kernel *kernel, int64_t threads, void **arguments, fw_queue *queue) {
    fw_cuda_grid grid = {(threads + THREADS - 1) / THREADS, THREADS, .overlaps = false};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

const char *fw_define_scan(fw_context *context, const fw_cuda_kernel *kernel) {
    fw_dtype dtype = kernel->routine->arrays[1].dtype;
    fw_op combine = kernel->routine->combine;
    return fw_format(context, "typedef %s T;\n#define JOIN fw_%s<T>\n#define IDENTITY %s\n",
                     fw_dtype_name(dtype), fw_op_describe(combine)->name,
                     fw_cuda_literal(context, dtype, fw_scalar_identity(combine, dtype)));
}

bool fw_launch_scan(const fw_cuda_kernel *kernel, const fw_array *arrays, fw_queue *queue) {
    fw_array out = arrays[0];
    fw_array in = arrays[1];
    return launch(kernel, out.sizes[0] * WARP, (void *[]){&out.data, &in.data, &out.sizes[0], &out.sizes[1]},
                  queue);
}

const char *fw_define_argsort(fw_context *context, const fw_cuda_kernel *kernel) {
    fw_dtype dtype = kernel->routine->arrays[1].dtype;
    return fw_format(context, "typedef %s T;\ntypedef %s R;\nenum { DESCENDS = %u, RUN = %d };\n",
                     fw_dtype_name(dtype), fw_dtype_name(fw_dtype_register(dtype)),
                     kernel->routine->flags & FW_ARGSORT_DESCENDING, SORTED_RUN);
}

bool fw_launch_argsort(const fw_cuda_kernel *kernel, const fw_array *arrays, fw_queue *queue) {
    fw_array out = arrays[0];
    fw_array in = arrays[1];
    int64_t count = out.sizes[0] * out.sizes[1];
    int rounds = 0;
    while ((int64_t)SORTED_RUN << rounds < out.sizes[1]) {
        rounds++;
    }
    void *sides[] = {out.data, rounds ? queue->scratch(queue, (size_t)count * sizeof(int64_t)) : out.data};
    bool is_sound = sides[1];
    for (int64_t width = 0; rounds >= 0 && is_sound; rounds--, width = width ? 2 * width : SORTED_RUN) {
        is_sound = launch(
            kernel, count,
            (void *[]){&sides[rounds % 2], &sides[1 - rounds % 2], &in.data, &count, &out.sizes[1], &width},
            queue);
    }
    return is_sound;
}
