// Launches buckets.cu, a radix sort: three launches for each digit of the keys, and a last one for the
// counts.
#include "cuda/routines/kernels.h"

enum { COUNT, ADD_UP, MOVE, FINISH };
enum { WARPS = 4, CHUNK = 512, MOST_BITS = 9 };

// As in buckets.cu.
typedef struct {
    const void *given, *from;
    void *to, *counts, *totals, *out;
    uint32_t length, key_count, shift, digits;
} pass;

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    (void)kernel;
    return fw_format(context,
                     "enum { COUNT = %d, ADD_UP = %d, MOVE = %d, FINISH = %d, WARPS = %d, CHUNK = %d, "
                     "MOST_DIGITS = %d };\n",
                     COUNT, ADD_UP, MOVE, FINISH, WARPS, CHUNK, 1 << MOST_BITS);
}

static bool launch_stage(const fw_cuda_kernel *kernel, pass *p, int stage, int64_t warps, fw_queue *queue) {
    fw_cuda_grid grid = {(warps + WARPS - 1) / WARPS, 32 * WARPS, .overlaps = false};
    return fw_cuda_launch(kernel->device, kernel->function, grid, (void *[]){p, &stage}, queue);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    int64_t length = arrays[1].sizes[0];
    int64_t key_count = arrays[0].sizes[0] - length - 1;
    if (FW_MAX(length, key_count) > INT32_MAX) {
        return fw_error_set(queue->error, FW_ERROR_LIMIT,
                            "a scatter has more than 2^31 rows or destinations");
    }
    int bits = 64 - __builtin_clzll((uint64_t)FW_MAX(key_count - 1, 1));
    int passes = (bits + MOST_BITS - 1) / MOST_BITS;
    int step = (bits + passes - 1) / passes;
    int64_t chunks = (length + CHUNK - 1) / CHUNK;
    uint64_t *entries = queue->scratch(queue, (size_t)(16 * length + (4 * (chunks + 1) << step)));
    if (!entries) {
        return false;
    }
    uint32_t *totals = (uint32_t *)(entries + 2 * length);
    pass p = {
        arrays[1].data,      NULL, NULL,      totals + (1 << step), totals, arrays[0].data, (uint32_t)length,
        (uint32_t)key_count, 0,    1U << step};
    bool is_sound = true;
    for (int n = 0; n < passes && length && is_sound; n++, p.shift += (uint32_t)step, p.from = p.to) {
        p.to = entries + n % 2 * length;
        is_sound = launch_stage(kernel, &p, COUNT, chunks, queue) &&
                   launch_stage(kernel, &p, ADD_UP, p.digits, queue) &&
                   launch_stage(kernel, &p, MOVE, chunks, queue);
    }
    return is_sound && launch_stage(kernel, &p, FINISH, FW_MAX(length, key_count) / 32 + 1, queue);
}

const fw_cuda_implementation fw_buckets_on_cuda = {
    .source = fw_buckets_source,
    .define = define,
    .perform = perform,
};
