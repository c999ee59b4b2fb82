// Launches argsort.cu: once to sort short runs, and then once for each round of merging them.
//
// With few elements, as in routing tokens to experts, the wait matters more than the work. Each then has a
// warp in the first launch, which sorts longer runs.
#include "graph/routines/argsort.h"
#include "cuda/routines/kernels.h"

enum { THREADS = 256, WARP = 32, SHORT_RUN = 64, LONG_RUN = 256, FEW = 4096 };

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    fw_dtype dtype = kernel->routine->arrays[1].dtype;
    return fw_format(context, "typedef %s T;\ntypedef %s R;\nenum { DESCENDS = %u };\n", fw_dtype_name(dtype),
                     fw_dtype_name(fw_dtype_register(dtype)), kernel->routine->flags & FW_ARGSORT_DESCENDING);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    fw_array out = arrays[0];
    fw_array in = arrays[1];
    int64_t count = out.sizes[0] * out.sizes[1];
    int team = count <= FEW ? WARP : 1;
    int64_t run = count <= FEW ? LONG_RUN : SHORT_RUN;
    int rounds = 0;
    while (run << rounds < out.sizes[1]) {
        rounds++;
    }
    void *sides[] = {out.data, rounds ? queue->scratch(queue, (size_t)count * sizeof(int64_t)) : out.data};
    bool is_sound = sides[1];
    for (int64_t width = 0; rounds >= 0 && is_sound; rounds--, width = width ? 2 * width : run, team = 1) {
        fw_cuda_grid grid = {(count * team + THREADS - 1) / THREADS, THREADS, .overlaps = true};
        is_sound = fw_cuda_launch(kernel->device, kernel->function, grid,
                                  (void *[]){&sides[rounds % 2], &sides[1 - rounds % 2], &in.data, &count,
                                             &out.sizes[1], &width, &run, &team},
                                  queue);
    }
    return is_sound;
}

const fw_cuda_implementation fw_argsort_on_cuda = {
    .source = fw_argsort_source,
    .define = define,
    .perform = perform,
};
