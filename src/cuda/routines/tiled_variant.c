#include "cuda/routines/tiled_variant.h"

#include <string.h>

typedef struct {
    const fw_tiled_variant *variant;
    const fw_tiled *tiled;
    bool runs_epilogue;
} prepared;

// NULL if no tiling suits the epilogue.
static const fw_tiled *prepare(fw_cuda_batch *batch, const fw_cuda_device *device,
                               const fw_tiled_variant *variant, fw_routine given) {
    fw_routine *routine = fw_duplicate(batch->context, &given, 1, sizeof given);
    if (variant->as_matmul) {
        variant->as_matmul(routine, routine->arrays);
    }
    fw_tiled_problem problem;
    fw_tiling tiling;
    if (!fw_describe_tiled(device, routine, &problem) ||
        !variant->choose_tiling(device, routine, problem, &tiling)) {
        if (!routine->kernel) {
            fw_fail(batch->context, FW_ERROR_UNSUPPORTED, "the device has no kernel for this %s",
                    fw_op_describe(routine->op)->name);
        }
        return NULL;
    }
    const fw_tiled *tiled = fw_tiled_prepare_with(batch, device, routine, tiling,
                                                  variant->loader(batch->context, routine, &tiling));
    FW_LAST(batch->functions)->is_optional = false;
    return tiled;
}

static fw_routine without_kernel(fw_routine routine) {
    routine.kernel = NULL;
    routine.epilogue.has_kernel = false;
    return routine;
}

void fw_prepare_variant(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_tiled_variant *variant) {
    prepared *own = FW_NEW(batch->context, prepared, 1);
    *own = (prepared){variant, prepare(batch, kernel->device, variant, *kernel->routine), true};
    if (!own->tiled) {
        *own = (prepared){variant, prepare(batch, kernel->device, variant, without_kernel(*kernel->routine)),
                          false};
    }
    kernel->state = own;
    kernel->function = fw_tiled_function(own->tiled);
}

typedef struct {
    const fw_cuda_kernel *kernel;
    const fw_routine_launch *launch;
    fw_queue *queue;
} late_launch;

// Runs each sibling alone, in a kernel that is made for its very arrays. That is rare: a tensor of the
// epilogue must be misaligned or huge, or siblings must lie differently.
static bool launch_singly(fw_cuda_batch *batch, void *state) {
    const late_launch *late = state;
    const fw_cuda_kernel *kernel = late->kernel;
    const prepared *own = kernel->state;
    bool is_launched = true;
    for (uint32_t n = 0; is_launched && n < late->launch->count; n++) {
        fw_routine_launch alone = {.count = 1, .arrays = &late->launch->arrays[n]};
        fw_routine routine = without_kernel(*kernel->routine);
        routine.siblings = 1;
        memcpy(routine.arrays, alone.arrays[0], routine.array_count * sizeof(fw_array));
        const fw_tiled *tiled = prepare(batch, kernel->device, own->variant, routine);
        fw_cuda_compile(kernel->compiler, batch);
        if (!fw_tiled_takes(tiled, &alone, late->queue)) {
            fw_fail(batch->context, FW_ERROR_LIMIT, "a matmul has too many rows");
        }
        is_launched = fw_tiled_launch(tiled, &alone, late->queue);
    }
    return is_launched;
}

bool fw_perform_variant(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const prepared *own = kernel->state;
    fw_array operands[1 + FW_MOST_SIBLINGS] = {launch->arrays[0][1]};
    for (uint32_t n = 0; n < launch->count; n++) {
        operands[1 + n] = launch->arrays[n][2];
    }
    if (!fw_cuda_align(kernel->device, operands, 1 + launch->count, queue)) {
        return false;
    }
    fw_array arrays[FW_MOST_SIBLINGS][FW_ROUTINE_ARRAYS];
    for (uint32_t n = 0; n < launch->count; n++) {
        memcpy(arrays[n], launch->arrays[n], kernel->routine->array_count * sizeof(fw_array));
        arrays[n][1].data = operands[0].data;
        arrays[n][2].data = operands[1 + n].data;
        if (own->variant->as_matmul) {
            own->variant->as_matmul(kernel->routine, arrays[n]);
        }
    }
    fw_routine_launch aligned = *launch;
    aligned.arrays = (const fw_array(*)[FW_ROUTINE_ARRAYS])arrays;
    if (!fw_tiled_takes(own->tiled, &aligned, queue)) {
        return fw_cuda_launch_late(kernel, launch_singly, &(late_launch){kernel, &aligned, queue},
                                   launch->epilogue, queue);
    }
    return fw_tiled_launch(own->tiled, &aligned, queue) &&
           (!launch->epilogue || own->runs_epilogue ||
            kernel->launch_alone(kernel->code, launch->epilogue, queue));
}
