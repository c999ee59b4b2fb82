// Launches cutoff.cu, with a block for each row. From sm_90, a long row has a cluster of blocks.
#include "graph/routines/cutoff.h"
#include "cuda/routines/kernels.h"

enum { CLUSTER = 8, LONGEST_FOR_ONE_BLOCK = 1 << 14 };

static int blocks_per_row(const fw_cuda_kernel *kernel) {
    int64_t length = kernel->routine->arrays[1].sizes[1];
    return kernel->device->architecture >= 90 && (length < 0 || length > LONGEST_FOR_ONE_BLOCK) ? CLUSTER : 1;
}

// Smaller blocks let the clusters of 32 rows run at once.
static int threads_per_block(const fw_cuda_kernel *kernel) {
    return blocks_per_row(kernel) > 1 ? 256 : 512;
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    return fw_format(context, "#define BLOCKS %d\nenum { THREADS = %d, WEIGHS = %d };\n",
                     blocks_per_row(kernel), threads_per_block(kernel), kernel->routine->scale > 0);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    fw_array out = launch->arrays[0][0];
    fw_array in = launch->arrays[0][1];
    fw_cuda_grid grid = {in.sizes[0] * blocks_per_row(kernel), threads_per_block(kernel), .overlaps = true};
    if (in.sizes[1] < 1 || FW_MAX(in.sizes[1], grid.blocks) > FW_LONGEST_CUTOFF) {
        return fw_error_set(queue->error, FW_ERROR_LIMIT,
                            "a cutoff needs at most 2^27 rows, of 1 to 2^30 elements");
    }
    uint32_t length = (uint32_t)in.sizes[1];
    uint32_t count = (uint32_t)FW_MIN(kernel->routine->window[0], length);
    int position_bits = fw_position_bits(length);
    float units = fw_cutoff_units(length);
    double spare = fw_cutoff_spare(kernel->routine->scale);
    const void *limit = kernel->routine->array_count > 2 ? launch->arrays[0][2].data : NULL;
    return fw_cuda_launch(
        kernel->device, kernel->function, grid,
        (void *[]){&out.data, &in.data, &length, &count, &position_bits, &units, &spare, (void *)&limit},
        queue);
}

const fw_cuda_implementation fw_cutoff_on_cuda = {
    .source = fw_cutoff_source,
    .define = define,
    .perform = perform,
};
