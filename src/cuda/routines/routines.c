#include "cuda/routines/routines.h"

#include "cuda/mapping.h"
#include "cuda/routines/matmul.h"

#include <stdlib.h>

enum { THREADS = 256, WARP = 32, SORTED_RUN = 64 };

extern const char fw_scan_source[], fw_argsort_source[];

struct fw_cuda_routines {
    const fw_cuda_device *device;
    fw_cuda_matmuls *matmuls;
};

struct fw_cuda_routine {
    fw_cuda_routines *shared;
    const fw_routine *routine;
    const fw_cuda_function *function;
};

fw_cuda_routines *fw_cuda_routines_new(const fw_cuda_device *device) {
    fw_cuda_matmuls *matmuls = fw_cuda_matmuls_new(device);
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
                                               fw_cuda_batch *batch, const fw_routine *routine) {
    fw_cuda_routine *prepared = FW_NEW(context, fw_cuda_routine, 1);
    fw_dtype dtype = routine->arrays[1].dtype;
    *prepared = (fw_cuda_routine){routines, routine, NULL};
    if (routine->op == FW_OP_SCAN) {
        const char *source = fw_format(
            context, "%stypedef %s T;\n#define JOIN fw_%s<T>\n#define IDENTITY %s\n%s", fw_prelude_source,
            fw_dtype_name(dtype), fw_op_describe(routine->combine)->name,
            fw_cuda_literal(context, dtype, fw_scalar_identity(routine->combine, dtype)), fw_scan_source);
        prepared->function = fw_cuda_submit(batch, source, "fw_scan", 0);
    } else if (routine->op == FW_OP_ARGSORT) {
        const char *source =
            fw_format(context, "%stypedef %s T;\ntypedef %s R;\nenum { DESCENDS = %u, RUN = %d };\n%s",
                      fw_prelude_source, fw_dtype_name(dtype), fw_dtype_name(fw_dtype_register(dtype)),
                      routine->flags & FW_ARGSORT_DESCENDING, SORTED_RUN, fw_argsort_source);
        prepared->function = fw_cuda_submit(batch, source, "fw_argsort", 0);
    }
    return prepared;
}

static bool launch(const fw_cuda_routine *routine, int64_t threads, void **arguments, fw_queue *queue) {
    fw_cuda_grid grid = {{(unsigned)((threads + THREADS - 1) / THREADS), 1, 1}, {THREADS, 1, 1}, 0};
    return fw_cuda_launch(routine->shared->device, routine->function, &grid, arguments, queue);
}

static bool argsort(const fw_cuda_routine *routine, fw_array out, fw_array in, fw_queue *queue) {
    int64_t count = out.sizes[0] * out.sizes[1];
    int rounds = 0;
    while ((int64_t)SORTED_RUN << rounds < out.sizes[1]) {
        rounds++;
    }
    void *sides[] = {out.data, rounds ? queue->scratch(queue, (size_t)count * sizeof(int64_t)) : out.data};
    bool is_sound = sides[1];
    for (int64_t width = 0; rounds >= 0 && is_sound; rounds--, width = width ? 2 * width : SORTED_RUN) {
        is_sound = launch(
            routine, count,
            (void *[]){&sides[rounds % 2], &sides[1 - rounds % 2], &in.data, &count, &out.sizes[1], &width},
            queue);
    }
    return is_sound;
}

bool fw_cuda_routine_perform(const fw_cuda_routine *routine, const fw_array *arrays, fw_queue *queue) {
    fw_array out = arrays[0];
    fw_array in = arrays[1];
    switch (routine->routine->op) {
    case FW_OP_MATMUL: return fw_cuda_matmul(routine->shared->matmuls, routine->routine, arrays, queue);
    case FW_OP_SCAN:
        return launch(routine, out.sizes[0] * WARP,
                      (void *[]){&out.data, &in.data, &out.sizes[0], &out.sizes[1]}, queue);
    default: return argsort(routine, out, in, queue);
    }
}
