// A CUDA device as a target. Loading a plan maps each kernel to threads (mapping.c), prints it (source.c),
// and compiles all the sources as one batch.
//
// A kernel has two variants. The quick one assumes 32-bit addresses and aligned buffers, and with tuning it
// has several candidate mappings, which are timed at the first launch. The general one assumes neither, and
// is compiled only when a launch needs it.
#include "cuda/choose.h"
#include "cuda/launch.h"
#include "cuda/routines/routines.h"
#include "cuda/source.h"
#include "cuda/streams.h"
#include "cuda/tuning.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    fw_target target;
    fw_cuda_device device;
    fw_cuda_compiler *compiler;
    fw_cuda_routines *routines;
    fw_cuda_streams *streams;
} cuda_target;

typedef struct {
    const fw_kernel *kernel;
    // Of the quick variant: the heuristic's choice, and any others to time.
    fw_mapping mappings[FW_MOST_MAPPINGS];
    const fw_cuda_function *quick[FW_MOST_MAPPINGS];
    int mapping_count;
    atomic_int chosen; // Or -1, until they have been timed.
    const char *tuning_name;
    uint8_t *alignments; // The bytes that the quick variant needs of each buffer.
    fw_mapping general_mapping;
    _Atomic(fw_cu_function) general; // Compiled when a launch first needs it.
} cuda_kernel;

typedef struct {
    cuda_target *cuda;
    cuda_kernel *kernels;
    const fw_cuda_routine **routines;
} cuda_code;

static fw_cuda_function *submit(fw_cuda_batch *batch, const cuda_kernel *kernel, fw_mapping mapping) {
    return fw_cuda_submit(batch, fw_cuda_source(batch->context, kernel->kernel, mapping),
                          kernel->kernel->name);
}

static void prepare_kernel(const cuda_target *cuda, fw_cuda_batch *batch, const fw_kernel *kernel, bool tunes,
                           cuda_kernel *out) {
    out->kernel = kernel;
    out->general_mapping = fw_map_kernel(kernel, true, &cuda->device);
    out->mappings[0] = fw_map_kernel(kernel, false, &cuda->device);
    out->mapping_count = tunes ? fw_vary_mapping(kernel, out->mappings) : 1;
    out->chosen = out->mapping_count > 1 ? -1 : 0;
    for (int n = 0; n < out->mapping_count; n++) {
        fw_cuda_function *function = submit(batch, out, out->mappings[n]);
        function->is_optional = !cuda->device.is_offline;
        out->quick[n] = function;
    }
    fw_text name = {.context = batch->context};
    for (uint32_t n = 0; tunes && n < kernel->loop_count; n++) {
        fw_print(&name, "%lld %s", (long long)kernel->loops[n].hint, n ? "" : out->quick[0]->source);
    }
    out->tuning_name = name.at;
    out->alignments = fw_alignments(batch->context, kernel, out->mappings[0].width);
    if (cuda->device.is_offline) {
        submit(batch, out, out->general_mapping);
    }
}

// A kernel whose quick variant has failed takes the plainest mapping, which asks the least of the compiler.
static void replace_failed(const cuda_code *code, fw_context *context, uint32_t count) {
    fw_cuda_batch batch = {.context = context};
    for (cuda_kernel *kernel = code->kernels; kernel < code->kernels + count; kernel++) {
        if (!kernel->quick[0]->handle) {
            kernel->mappings[0] = kernel->general_mapping = fw_plainest_mapping(kernel->kernel);
            kernel->quick[0] = submit(&batch, kernel, kernel->mappings[0]);
            kernel->alignments = fw_alignments(context, kernel->kernel, 1);
        }
        for (int n = 1; n < kernel->mapping_count; n++) {
            if (kernel->mappings[0].is_general || !kernel->quick[n]->handle) {
                kernel->mapping_count = 1;
                kernel->chosen = 0;
            }
        }
    }
    fw_cuda_compile(code->cuda->compiler, &batch);
}

static bool launch_kernel(void *loaded, const fw_launch *launch, fw_queue *queue);

static void *load(fw_target *target, fw_context *context, fw_workload *workload) {
    cuda_target *cuda = (cuda_target *)target;
    fw_cuda_batch batch = {.context = context};
    cuda_code *code = FW_NEW(context, cuda_code, 1);
    *code = (cuda_code){cuda, FW_NEW(context, cuda_kernel, workload->kernels.count),
                        FW_NEW(context, const fw_cuda_routine *, workload->routines.count)};
    for (uint32_t n = 0; n < workload->kernels.count; n++) {
        prepare_kernel(cuda, &batch, workload->kernels.at[n], workload->tunes, &code->kernels[n]);
    }
    for (uint32_t n = 0; n < workload->routines.count; n++) {
        code->routines[n] = fw_cuda_routine_prepare(cuda->routines, &batch, workload,
                                                    (fw_cuda_kernel){.launch_alone = launch_kernel,
                                                                     .code = code,
                                                                     .routine = &workload->routines.at[n]});
    }
    workload->cache_hits = fw_cuda_compile(cuda->compiler, &batch);
    if (batch.failure.status) {
        replace_failed(code, context, workload->kernels.count);
        workload->warning = fw_format(context, "%s", batch.failure.message);
    }
    return code;
}

static fw_listing list(const void *code, uint32_t number, fw_context *context) {
    (void)context;
    const cuda_kernel *kernel = &((const cuda_code *)code)->kernels[number];
    int candidate = kernel->chosen;
    return (fw_listing){.text = kernel->quick[FW_MAX(candidate, 0)]->source + strlen(fw_prelude_source)};
}

typedef struct {
    const cuda_target *cuda;
    cuda_kernel *kernel;
} late_compilation;

static bool compile_general(fw_cuda_batch *batch, void *state) {
    const late_compilation *late = state;
    const fw_cuda_function *function = submit(batch, late->kernel, late->kernel->general_mapping);
    fw_cuda_compile(late->cuda->compiler, batch);
    late->kernel->general = function->handle;
    return function->handle;
}

static bool ensure_general(const cuda_target *cuda, cuda_kernel *kernel, fw_error *error) {
    return kernel->general || fw_cuda_compile_late(compile_general, &(late_compilation){cuda, kernel}, error);
}

typedef struct {
    const fw_cuda_device *device;
    const cuda_kernel *compiled;
    void **arguments;
    int64_t rows;
} prepared_launch;

// Candidate -1 is the general variant.
static bool launch_candidate(void *state, int candidate, fw_queue *queue) {
    const prepared_launch *launch = state;
    const cuda_kernel *compiled = launch->compiled;
    const fw_mapping *mapping = candidate < 0 ? &compiled->general_mapping : &compiled->mappings[candidate];
    int64_t rows =
        launch->rows / (compiled->kernel->vector_loop < compiled->kernel->outer_count ? mapping->width : 1);
    int64_t blocks = (rows - 1) / (mapping->rows * mapping->iterations) + 1;
    fw_cuda_grid grid = {blocks, mapping->team * mapping->rows, mapping->overlaps};
    fw_cuda_function function = {.handle =
                                     candidate < 0 ? compiled->general : compiled->quick[candidate]->handle};
    return fw_cuda_launch(launch->device, &function, grid, launch->arguments, queue);
}

static bool launch_kernel(void *loaded, const fw_launch *launch, fw_queue *queue) {
    const cuda_code *code = loaded;
    cuda_kernel *compiled = &code->kernels[launch->kernel];
    const fw_kernel *kernel = compiled->kernel;
    const void *arguments[kernel->buffers.count + kernel->loop_count + kernel->size_count + 2];
    const void **next = arguments;
    bool is_general = !launch->is_small;
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        is_general |= compiled->alignments[n] && (uintptr_t)launch->buffers[n] % compiled->alignments[n];
        *next++ = (const void *)&launch->buffers[n];
    }
    int64_t rows = 1;
    for (uint32_t n = 0; n < kernel->loop_count; n++) {
        rows *= n < kernel->outer_count ? launch->extents[n] : 1;
        *next++ = &launch->extents[n];
    }
    for (uint32_t n = 0; n < kernel->size_count; n++) {
        is_general |= launch->sizes[n] != (int32_t)launch->sizes[n];
        *next++ = &launch->sizes[n];
    }
    *next++ = (const void *)&queue->failed;
    *next = &queue->target_state[FAULT_WORDS];
    prepared_launch prepared = {&code->cuda->device, compiled, (void **)arguments, rows};
    if (is_general) {
        return ensure_general(code->cuda, compiled, queue->error) && launch_candidate(&prepared, -1, queue);
    }
    int candidate =
        queue->settings & FW_RUN_DETERMINISTIC ? 0 : compiled->chosen; // Timings differ between runs.
    if (candidate < 0) {
        fw_cuda_candidates candidates = {compiled->tuning_name, compiled->mapping_count, launch_candidate,
                                         &prepared};
        compiled->chosen = candidate =
            fw_cuda_quickest(code->cuda->compiler, prepared.device, &candidates, queue);
    }
    return launch_candidate(&prepared, FW_MAX(candidate, 0), queue);
}

static bool perform(void *code, const fw_routine_launch *launch, fw_queue *queue) {
    return fw_cuda_routine_perform(((const cuda_code *)code)->routines[launch->routine], launch, queue);
}

static bool select_device(fw_target *target, fw_queue *queue) {
    const fw_cuda_device *device = &((cuda_target *)target)->device;
    fw_cu_context current = NULL;
    fw_cu_enum result = device->driver.cuCtxGetCurrent(&current);
    result = result || current == device->context ? result : device->driver.cuCtxSetCurrent(device->context);
    return fw_cuda_succeeded(device, result, "select the device", queue->error);
}

static bool begin(fw_target *target, fw_queue *queue) {
    const cuda_target *cuda = (cuda_target *)target;
    const fw_driver *driver = &cuda->device.driver;
    fw_cuda_caller caller;
    fw_cu_enum status = 0;
    if (!fw_cuda_enter(&cuda->device, &caller, queue->error)) {
        return false;
    }
    queue->is_captured = driver->cuStreamIsCapturing(queue->stream, &status) || status;
    if (queue->is_captured) { // The host's operators must meet the rules that the caller chose for it.
        driver->cuThreadExchangeStreamCaptureMode(&(fw_cu_enum){caller.capture_mode});
    }
    queue->target_state[CALLERS_CONTEXT] = (uintptr_t)caller.context;
    queue->target_state[CALLERS_CAPTURE_MODE] = caller.capture_mode;
    queue->target_state[FAULT_WORDS] = fw_cuda_fault_words(cuda->streams, queue);
    fw_cuda_collect_faults(cuda->streams, queue);
    return true;
}

static bool end(fw_target *target, fw_queue *queue) {
    const cuda_target *cuda = (cuda_target *)target;
    fw_cuda_caller caller = {.capture_mode = (fw_cu_enum)queue->target_state[CALLERS_CAPTURE_MODE]};
    memcpy((void *)&caller.context, &queue->target_state[CALLERS_CONTEXT], sizeof(fw_cu_context));
    fw_cuda_collect_faults(cuda->streams, queue);
    fw_cuda_leave(&cuda->device, caller);
    return true;
}

// Waits either way, since the source on the host may be pinned memory, which the driver does not stage.
static bool copy(fw_target *target, void *to, const void *from, size_t bytes, fw_queue *queue) {
    const fw_cuda_device *device = &((cuda_target *)target)->device;
    fw_cu_enum result = device->driver.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, queue->stream);
    result = result ? result : device->driver.cuStreamSynchronize(queue->stream);
    return fw_cuda_succeeded(device, result, "copy a tensor", queue->error);
}

static bool send(fw_target *target, void *to, const void *from, size_t bytes, void **mark, fw_queue *queue) {
    const fw_cuda_device *device = &((cuda_target *)target)->device;
    fw_cu_event event = NULL;
    fw_cu_enum result = device->driver.cuEventCreate(&event, FW_CU_EVENT_DISABLE_TIMING);
    *mark = result ? NULL : event;
    result =
        result ? result : device->driver.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, queue->stream);
    result = result ? result : device->driver.cuEventRecord(event, queue->stream);
    return fw_cuda_succeeded(device, result, "copy a tensor", queue->error);
}

static bool await(fw_target *target, void *mark, fw_queue *queue) {
    const cuda_target *cuda = (cuda_target *)target;
    fw_cu_enum result = cuda->device.driver.cuEventSynchronize(mark);
    cuda->device.driver.cuEventDestroy_v2(mark);
    fw_cuda_collect_faults(cuda->streams, queue);
    return fw_cuda_succeeded(&cuda->device, result, "wait for a copy", queue->error);
}

static bool clear(fw_target *target, void *memory, size_t bytes, fw_queue *queue) {
    const fw_cuda_device *device = &((cuda_target *)target)->device;
    fw_cu_enum result = device->driver.cuMemsetD8Async((uintptr_t)memory, 0, bytes, queue->stream);
    return fw_cuda_succeeded(device, result, "clear memory", queue->error);
}

static bool calls_library(const void *code, uint32_t routine) {
    return fw_cuda_routine_calls_library(((const cuda_code *)code)->routines[routine]);
}

static fw_launch_graph *create_graph(fw_target *target, fw_queue *queue, void **capture_stream) {
    const cuda_target *cuda = (cuda_target *)target;
    *capture_stream = fw_cuda_capture_stream(cuda->streams, queue);
    return *capture_stream ? fw_cuda_graph_new(&cuda->device, cuda->compiler, queue->error) : NULL;
}

static const fw_graph_functions graph_functions = {calls_library,
                                                   create_graph,
                                                   fw_cuda_graph_begin_step,
                                                   fw_cuda_graph_begin_capture,
                                                   fw_cuda_graph_end_capture,
                                                   fw_cuda_graph_finish,
                                                   fw_cuda_graph_launch,
                                                   fw_cuda_graph_free};

static void destroy(fw_target *target) {
    cuda_target *cuda = (cuda_target *)target;
    fw_cuda_routines_free(cuda->routines);
    fw_cuda_compiler_free(cuda->compiler);
    fw_cuda_streams_free(cuda->streams);
    fw_cuda_device_close(&cuda->device);
    free(cuda);
}

fw_target *fw_cuda_target_new(const fw_cuda_options *options, fw_error *error) {
    cuda_target *cuda = calloc(1, sizeof *cuda);
    if (cuda && fw_cuda_device_open(&cuda->device, options, error)) {
        cuda->target = (fw_target){{.parallel_rows = 256,
                                    .parallel_elements = 1 << 15,
                                    .many_partials = 1 << 17,
                                    .lanes = 1,
                                    .kept_row_limit = 16384,
                                    .keeps_loads = true,
                                    .repeats_work = true,
                                    .small_kernel = 1 << 17,
                                    .selected_elements = 1 << 20,
                                    .choose = fw_cuda_choose,
                                    .narrowest_loop = 8,
                                    .tile_bytes = {32, 64},
                                    .gather_cache = (int64_t)cuda->device.cache_bytes * 5 / 8,
                                    .accepts_group = fw_cuda_accepts_group,
                                    .decomposes_matvec = true,
                                    .has_skinny = cuda->device.architecture >= 80,
                                    .tensor_cores = cuda->device.has_wgmma            ? FW_WARPGROUP_CORES
                                                    : cuda->device.architecture >= 80 ? FW_WARP_CORES
                                                                                      : FW_NO_TENSOR_CORES,
                                    .has_fp8 = cuda->device.architecture >= 89,
                                    .sorts_scatters = true,
                                    .covers = fw_cuda_covers},
                                   load,
                                   list,
                                   begin,
                                   end,
                                   select_device,
                                   launch_kernel,
                                   perform,
                                   copy,
                                   send,
                                   await,
                                   clear,
                                   &graph_functions,
                                   destroy};
        cuda->compiler = fw_cuda_compiler_new(&cuda->device, options, error);
        cuda->routines = fw_cuda_routines_new(&cuda->device, cuda->compiler);
        cuda->streams = options->offline ? NULL : fw_cuda_streams_new(&cuda->device, error);
        if (cuda->compiler && cuda->routines && (options->offline || cuda->streams)) {
            return &cuda->target;
        }
    }
    if (cuda) {
        destroy(&cuda->target);
    }
    fw_error_set(error, FW_ERROR_MEMORY, "out of memory while opening a CUDA device");
    return NULL;
}

const fw_cuda_device *fw_cuda_device_of(const fw_target *target) {
    return &((const cuda_target *)target)->device;
}
