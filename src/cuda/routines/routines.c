#include "cuda/routines/routines.h"

#include "cuda/routines/kernels.h"
#include "cuda/routines/matmul.h"
#include "cuda/source.h"

#include <stdlib.h>

static const struct {
    const char *name, *source;
    const char *(*define)(fw_context *context, const fw_cuda_kernel *kernel);
    bool (*launch)(const fw_cuda_kernel *kernel, const fw_array *arrays, fw_queue *queue);
} kernels[FW_OP_COUNT] = {
#define X(op, name) [FW_OP_##op] = {"fw_" #name, fw_##name##_source, fw_define_##name, fw_launch_##name},
    FW_CUDA_KERNELS(X)
#undef X
};

struct fw_cuda_routines {
    const fw_cuda_device *device;
    fw_cuda_matmuls *matmuls;
};

struct fw_cuda_routine {
    fw_cuda_routines *shared;
    fw_cuda_kernel kernel;
};

fw_cuda_routines *fw_cuda_routines_new(const fw_cuda_device *device, const fw_cuda_compiler *compiler) {
    fw_cuda_matmuls *matmuls = fw_cuda_matmuls_new(device, compiler);
    fw_cuda_routines *routines = matmuls ? malloc(sizeof *routines) : NULL;
    if (routines) {
        *routines = (fw_cuda_routines){device, matmuls};
    } else {
        fw_cuda_matmuls_free(matmuls);
    }
    return routines;
}

void fw_cuda_routines_free(fw_cuda_routines *routines) {
    if (routines) {
        fw_cuda_matmuls_free(routines->matmuls);
    }
    free(routines);
}

const fw_cuda_routine *fw_cuda_routine_prepare(fw_cuda_routines *routines, fw_context *context,
                                               fw_cuda_batch *batch, const fw_routine *routine, bool tunes) {
    fw_cuda_routine *prepared = FW_NEW(context, fw_cuda_routine, 1);
    *prepared = (fw_cuda_routine){routines, {routines->device, routine, NULL}};
    if (tunes && routine->op == FW_OP_MATMUL) {
        fw_routine *marked = fw_duplicate(context, routine, 1, sizeof *routine);
        marked->flags |= FW_CUDA_TUNES;
        prepared->kernel.routine = marked;
    }
    if (routine->op != FW_OP_MATMUL) {
        const char *source =
            fw_format(context, "%s%s%s", fw_prelude_source,
                      kernels[routine->op].define(context, &prepared->kernel), kernels[routine->op].source);
        prepared->kernel.function = fw_cuda_submit(batch, source, kernels[routine->op].name);
    }
    return prepared;
}

bool fw_cuda_routine_calls_library(const fw_cuda_routine *routine) {
    return !routine->kernel.function;
}

bool fw_cuda_routine_perform(const fw_cuda_routine *routine, const fw_routine_launch *launch,
                             fw_queue *queue) {
    const fw_cuda_kernel *kernel = &routine->kernel;
    if (!kernel->function) {
        return fw_cuda_matmul(routine->shared->matmuls, kernel->routine, launch, queue);
    }
    return launch->count > 1 ? fw_launch_quantized_siblings(kernel, launch->arrays, launch->count, queue)
                             : kernels[kernel->routine->op].launch(kernel, launch->arrays[0], queue);
}
