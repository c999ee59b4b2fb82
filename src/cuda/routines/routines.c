// Finds a routine's implementation, through CUDA's column of the op table, and has its kernel compiled with
// the rest of the plan.
#include "cuda/routines/routines.h"

#include "cuda/source.h"

#include <stdlib.h>

static const fw_cuda_implementation *const implementations[FW_OP_COUNT] = {
#define X(id, name, properties, cpu, cuda) FW_IF_##cuda([FW_OP_##id] = &fw_##name##_on_cuda, )
    FW_ROUTINES(X)
#undef X
};

bool fw_cuda_covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    const fw_cuda_implementation *own = implementations[node->op];
    return own && (!own->covers || own->covers(traits, graph, node));
}

struct fw_cuda_routines {
    const fw_cuda_device *device;
    fw_cuda_compiler *compiler;
    fw_cuda_matmuls *matmuls;
};

struct fw_cuda_routine {
    const fw_cuda_implementation *implementation;
    fw_cuda_kernel kernel;
};

fw_cuda_routines *fw_cuda_routines_new(const fw_cuda_device *device, fw_cuda_compiler *compiler) {
    fw_cuda_matmuls *matmuls = fw_cuda_matmuls_new(device, compiler);
    fw_cuda_routines *routines = matmuls ? malloc(sizeof *routines) : NULL;
    if (routines) {
        *routines = (fw_cuda_routines){device, compiler, matmuls};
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

const fw_cuda_routine *fw_cuda_routine_prepare(fw_cuda_routines *routines, fw_cuda_batch *batch,
                                               const fw_workload *workload, fw_cuda_kernel start) {
    fw_context *context = batch->context;
    const fw_routine *routine = start.routine;
    fw_cuda_routine *prepared = FW_NEW(context, fw_cuda_routine, 1);
    const fw_cuda_implementation *own = implementations[routine->op];
    start.device = routines->device;
    start.compiler = routines->compiler;
    start.matmuls = routines->matmuls;
    *prepared = (fw_cuda_routine){own, start};
    if (own->prepare) {
        own->prepare(batch, &prepared->kernel, workload);
    } else {
        const char *source = fw_format(context, "%s%s%s", fw_prelude_source,
                                       own->define(context, &prepared->kernel), own->source);
        prepared->kernel.function =
            fw_cuda_submit(batch, source, fw_format(context, "fw_%s", fw_op_describe(routine->op)->name));
        if (own->has_join) {
            prepared->kernel.join =
                fw_cuda_submit(batch, source, fw_format(context, "%s_join", prepared->kernel.function->name));
        }
    }
    return prepared;
}

bool fw_cuda_routine_calls_library(const fw_cuda_routine *routine) {
    return !routine->kernel.function || !routine->kernel.function->handle;
}

bool fw_cuda_routine_perform(const fw_cuda_routine *routine, const fw_routine_launch *launch,
                             fw_queue *queue) {
    return routine->implementation->perform(&routine->kernel, launch, queue);
}

bool fw_cuda_launch_late(const fw_cuda_kernel *kernel, fw_cuda_late_work *launch_bare, void *state,
                         const fw_launch *epilogue, fw_queue *queue) {
    if (queue->graph && kernel->function && kernel->function->handle) { // Otherwise the step is captured.
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for this launch");
    }
    return fw_cuda_compile_late(launch_bare, state, queue->error) &&
           (!epilogue || kernel->launch_alone(kernel->code, epilogue, queue));
}
