// Runs a matmul group with Fatwood's own kernel, which is tiled.c, or with cuBLASLt and then the epilogue's
// kernel by itself. The library can run any group, so it also takes the launches that the kernel refuses.
#include "cuda/mapping.h"
#include "cuda/routines/groups.h"
#include "cuda/routines/kernels.h"
#include "cuda/routines/tiled.h"
#include "cuda/tuning.h"

#include <stdatomic.h>

enum { TUNED_TILINGS = 4 };

// The ways to run one group, from the one that the rule prefers. NULL stands for the library.
typedef struct {
    const fw_tiled *ways[1 + TUNED_TILINGS];
    int count;
    atomic_int chosen; // Or -1, until they have been timed.
    const char *tuning_name;
    bool tunes;
} matmul;

// With no epilogue's kernel, the two are level on large matmuls, and the library needs no compiling. Hopper's
// own kernel wins where the launch or the stores take the time, and where it can run beside another.
static bool library_is_quicker(const fw_traits *traits, const fw_routine *routine,
                               const fw_tiled_problem *problem) {
    enum {
        MOST_SMALL = 1 << 19,
        MOST_SMALL_WEIGHTS = 1 << 22,
        DEEPEST_SHALLOW = 256,
        DEEPEST_WITH_WORK = 1024
    };
    if (routine->kernel || routine->epilogue.low_rank || traits->avoids_libraries ||
        routine->joins_previous || routine->is_joined || problem->is_in_thirds) {
        return false;
    }
    double columns = (double)problem->batches * (double)problem->columns[0];
    bool is_small = columns * (double)problem->rows <= MOST_SMALL &&
                    columns * (double)problem->depth <= MOST_SMALL_WEIGHTS;
    bool is_shallow =
        problem->depth <= (problem->epilogue_instructions ? DEEPEST_WITH_WORK : DEEPEST_SHALLOW);
    return traits->tensor_cores != FW_WARPGROUP_CORES || !problem->has_fixed_rows ||
           !(is_small || is_shallow);
}

static const char *tuning_name(fw_context *context, const matmul *own, const fw_routine *routine) {
    fw_text name = {.context = context};
    fw_print(&name, "%lld %lld %lld", (long long)routine->hints.batches, (long long)routine->hints.rows,
             (long long)routine->hints.depth);
    for (uint32_t n = 0; n < routine->siblings; n++) {
        fw_print(&name, " %lld", (long long)routine->hints.columns[n]);
    }
    for (int n = 0; n < own->count; n++) {
        fw_print(&name, "\n%s", own->ways[n] ? fw_tiled_function(own->ways[n])->source : "library");
    }
    return fw_text_string(&name);
}

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    const fw_routine *routine = kernel->routine;
    matmul *own = FW_NEW(batch->context, matmul, 1);
    fw_tiled_problem problem;
    fw_tiling tilings[FW_MOST_TILINGS];
    int count = fw_cuda_tiles(workload->traits, routine->arrays[1].dtype, routine->flags, &routine->epilogue,
                              &routine->hints) &&
                        fw_describe_tiled(kernel->device, routine, &problem)
                    ? fw_rank_tilings(kernel->device, &problem, tilings)
                    : 0;
    bool prefers_library = !count || library_is_quicker(workload->traits, routine, &problem);
    bool is_timed = workload->tunes && (!routine->kernel || fw_may_be_repeated(routine->kernel));
    own->count = prefers_library;
    for (int n = 0; n < FW_MIN(count, is_timed ? TUNED_TILINGS : !prefers_library); n++) {
        own->ways[own->count++] = fw_tiled_prepare(batch, kernel->device, routine, tilings[n]);
    }
    own->count += is_timed && !prefers_library && !workload->traits->avoids_libraries;
    own->tunes = workload->tunes;
    own->chosen = own->count > 1 ? -1 : 0;
    own->tuning_name = own->count > 1 ? tuning_name(batch->context, own, routine) : NULL;
    kernel->state = own;
    // While the library may still be chosen, graphs must capture the step.
    kernel->function = own->count == 1 && own->ways[0] ? fw_tiled_function(own->ways[0]) : NULL;
}

typedef struct {
    const fw_cuda_kernel *kernel;
    const fw_routine_launch *launch;
} call;

static bool run_way(void *state, int way, fw_queue *queue) {
    const fw_cuda_kernel *kernel = ((const call *)state)->kernel;
    const fw_routine_launch *launch = ((const call *)state)->launch;
    const matmul *own = kernel->state;
    if (own->ways[way] && fw_tiled_takes(own->ways[way], launch, queue)) {
        return fw_tiled_launch(own->ways[way], launch, queue);
    }
    if (queue->graph && kernel->function && kernel->function->handle) {
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for a library's matmul");
    }
    queue->target_state[JOINING_ROUTINE] = 0;
    return fw_cuda_library_matmul(kernel->matmuls, kernel->routine, launch, own->tunes, queue) &&
           (!launch->epilogue || kernel->launch_alone(kernel->code, launch->epilogue, queue));
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    matmul *own = kernel->state;
    call c = {kernel, launch};
    int way = queue->settings & FW_RUN_DETERMINISTIC ? 0 : own->chosen; // Timings differ between runs.
    if (way < 0) {
        fw_cuda_candidates candidates = {own->tuning_name, own->count, run_way, &c};
        own->chosen = way = fw_cuda_quickest(kernel->compiler, kernel->device, &candidates, queue);
    }
    return run_way(&c, FW_MAX(way, 0), queue);
}

const fw_cuda_implementation fw_matmul_on_cuda = {.prepare = prepare, .perform = perform};
