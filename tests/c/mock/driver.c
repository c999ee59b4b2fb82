#include "work.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STREAMS = 8, MOST_NODES = 256, FAILED = 1 };

struct CUctx_st {
    int device;
};

struct CUstream_st {
    int device;
    bool is_private;
    fw_cu_graph capture;
    bool is_stalled;
};

struct CUfunc_st {
    int device;
    const char *parameters; // And then the body.
    bool fills;
};

struct CUmod_st {
    struct CUfunc_st function;
    char source[];
};

struct CUgraphNode_st {
    work launch;
    int position;
    bool is_ordered; // After the node before it.
    fw_cu_graph graph;
};

struct CUgraph_st {
    int count;
    fw_cu_node last;
    fw_cu_node gap; // Where a node has been destroyed. The next new one takes its place.
    struct CUgraphNode_st nodes[MOST_NODES];
};

struct CUgraphExec_st {
    struct CUgraph_st graph;
};

typedef struct block {
    struct block *next;
    int device;
    size_t bytes;
    char *data;
} block;

static mock_state state;
static struct CUctx_st contexts[MOCK_DEVICES] = {{0}, {1}};
static struct CUstream_st streams[MOCK_DEVICES][STREAMS];
static block *blocks;
static fw_mutex lock = FW_MUTEX_INITIALIZER;
static _Thread_local int lock_depth;
static _Thread_local fw_cu_context current;
static _Thread_local fw_cu_enum capture_mode;

static fw_mutex *take_lock(void) {
    if (lock_depth++ == 0) {
        fw_mutex_lock(&lock);
    }
    return &lock;
}

static void unlock(fw_mutex **held) {
    if (--lock_depth == 0) {
        fw_mutex_unlock(*held);
    }
}

#define LOCKED __attribute__((cleanup(unlock), unused)) fw_mutex *held = take_lock()

mock_state *mock(void) {
    return &state;
}

void expect(bool holds, const char *complaint) {
    LOCKED;
    if (!holds && !*state.complaint) {
        (void)snprintf(state.complaint, sizeof state.complaint, "%s", complaint);
    }
}

int current_device(void) {
    return current ? current->device : -1;
}

void *mock_current_context(void) {
    return current;
}

uint64_t mix(uint64_t hash, const void *bytes, size_t count) {
    for (size_t n = 0; n < count; n++) {
        hash = (hash ^ ((const uint8_t *)bytes)[n]) * 0x100000001b3U;
    }
    return hash;
}

void *mock_stream(int device, int number) {
    LOCKED;
    streams[device][number].device = device;
    return &streams[device][number];
}

void *mock_allocate(int device, size_t bytes) {
    LOCKED;
    block *made = malloc(sizeof *made);
    bytes = (bytes + 255) / 256 * 256;
    *made = (block){blocks, device, bytes, memset(fw_allocate_aligned(256, bytes), 0xff, bytes)};
    blocks = made;
    state.allocations++;
    return made->data;
}

void mock_free(void *memory) {
    LOCKED;
    block **link = &blocks;
    while ((*link)->data != memory) {
        link = &(*link)->next;
    }
    block *freed = *link;
    *link = freed->next;
    fw_free_aligned(freed->data);
    free(freed);
    state.allocations--;
}

// Or -1, for memory of the host or memory that has been freed.
static int device_of(const void *pointer) {
    for (const block *known = blocks; known; known = known->next) {
        if ((uintptr_t)pointer - (uintptr_t)known->data < known->bytes) {
            return known->device;
        }
    }
    return -1;
}

static bool owns(const work *launch, const void *pointer) {
    expect(device_of(pointer) == launch->device, "a launch used memory that its device does not have");
    return device_of(pointer) == launch->device;
}

static void perform(const work *launch) {
    uint64_t hash = launch->identity;
    if ((launch->scratch && !owns(launch, launch->scratch)) ||
        (launch->failed && !owns(launch, launch->failed))) {
        return;
    }
    state.memsets += launch->is_memset;
    if (launch->cleared && owns(launch, launch->cleared)) {
        *launch->cleared = 0;
    }
    expect(!launch->scratch || !*(uint32_t *)launch->scratch, "cuBLASLt's counter was not cleared");
    if (launch->scratch) {
        *(uint32_t *)launch->scratch = 1;
    }
    expect(!launch->heeds || launch->failed, "a kernel heeds a word that the run does not have");
    if (launch->heeds && launch->failed && *launch->failed) {
        return;
    }
    for (int n = 0; n < launch->read_count && owns(launch, launch->reads[n]); n++) {
        hash = mix(hash, launch->reads[n], sizeof hash);
        if (launch->checks && *(const uint64_t *)launch->reads[n] == MOCK_BAD_INDEX) {
            launch->faults[0] = 1;
            *(launch->failed ? launch->failed : launch->faults) = 1;
        }
    }
    for (int n = 0; n < launch->write_count && owns(launch, launch->writes[n]); n++, hash++) {
        memcpy(launch->writes[n], &hash, sizeof hash);
    }
}

static fw_cu_node add_node(fw_cu_graph graph, work launch, bool is_ordered) {
    if (graph->count == MOST_NODES) {
        abort();
    }
    graph->nodes[graph->count] = (struct CUgraphNode_st){launch, graph->count, is_ordered, graph};
    return graph->last = &graph->nodes[graph->count++];
}

static void check_stream(fw_cu_stream stream) {
    expect(stream->device == current_device(), "a stream was used outside its context");
}

fw_cu_enum submit(fw_cu_stream stream, work launch) {
    LOCKED;
    expect(launch.device == stream->device, "a function was launched on another device's stream");
    if (stream->capture) {
        add_node(stream->capture, launch, true);
    } else {
        state.launches++;
        perform(&launch);
    }
    return 0;
}

void mock_operator(void *stream, uint64_t identity, const void *operand, void *result) {
    submit(stream, (work){((fw_cu_stream)stream)->device, identity, 1, 1, {operand}, .writes = {result}});
}

// Devices and contexts.

fw_cu_enum cuInit(unsigned flags) {
    return flags;
}

fw_cu_enum cuDriverGetVersion(int *version) {
    *version = state.driver_version;
    return 0;
}

fw_cu_enum cuGetErrorString(fw_cu_enum result, const char **text) {
    *text = result ? "it was told to fail" : "no error";
    return 0;
}

fw_cu_enum cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal >= MOCK_DEVICES;
}

fw_cu_enum cuDeviceGetAttribute(int *value, fw_cu_enum attribute, int device) {
    *value = attribute == FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? state.architecture / 10
             : attribute == FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? state.architecture % 10
             : attribute == FW_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE            ? 50 << 20
             : attribute == FW_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
                 ? (state.architecture == 90 ? 227 : 99) << 10
                 : 132;
    return device >= MOCK_DEVICES;
}

fw_cu_enum cuDevicePrimaryCtxRetain(fw_cu_context *context, int device) {
    *context = &contexts[device];
    return 0;
}

fw_cu_enum cuDevicePrimaryCtxRelease_v2(int device) {
    return device >= MOCK_DEVICES;
}

fw_cu_enum cuCtxGetCurrent(fw_cu_context *context) {
    *context = current;
    return 0;
}

fw_cu_enum cuCtxSetCurrent(fw_cu_context context) {
    current = context;
    return 0;
}

// Memory.

fw_cu_enum cuMemAlloc_v2(fw_cu_address *address, size_t bytes) {
    expect(current, "memory was allocated with no context");
    *address = (uintptr_t)mock_allocate(current_device(), bytes);
    return 0;
}

fw_cu_enum cuMemFree_v2(fw_cu_address address) {
    mock_free((void *)(uintptr_t)address);
    return 0;
}

fw_cu_enum cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    expect(current && flags == FW_CU_MEMHOSTALLOC_DEVICEMAP, "memory was mapped with no context");
    *memory = malloc(bytes);
    return 0;
}

fw_cu_enum cuMemHostGetDevicePointer_v2(fw_cu_address *address, void *memory, unsigned flags) {
    *address = (uintptr_t)memory;
    return flags;
}

fw_cu_enum cuMemFreeHost(void *memory) {
    free(memory);
    return 0;
}

fw_cu_enum cuMemcpyAsync(fw_cu_address to, fw_cu_address from, size_t bytes, fw_cu_stream stream) {
    LOCKED;
    void *sides[] = {(void *)(uintptr_t)to, (void *)(uintptr_t)from};
    check_stream(stream);
    expect(FW_MAX(device_of(sides[0]), device_of(sides[1])) == stream->device, "a copy had the wrong stream");
    memcpy(sides[0], sides[1], bytes);
    return 0;
}

fw_cu_enum cuMemsetD8Async(fw_cu_address to, unsigned char value, size_t bytes, fw_cu_stream stream) {
    check_stream(stream);
    expect(!value && bytes >= sizeof(uint32_t), "only zeros are imitated");
    return submit(stream, (work){stream->device, .cleared = (uint32_t *)(uintptr_t)to, .is_memset = true});
}

// Kernels. NVRTC's stand-in gives the source as the code.

fw_cu_enum cuModuleLoadData(fw_cu_module *module, const void *code) {
    expect(current && capture_mode == FW_CU_STREAM_CAPTURE_MODE_RELAXED, "loading could spoil a capture");
    size_t bytes = strlen(code) + 1;
    *module = malloc(sizeof **module + bytes);
    memcpy((*module)->source, code, bytes);
    (*module)->function.device = current_device();
    return 0;
}

fw_cu_enum cuModuleUnload(fw_cu_module module) {
    expect(module->function.device == current_device(), "a module was unloaded outside its context");
    free(module);
    return 0;
}

fw_cu_enum cuModuleGetFunction(fw_cu_function *function, fw_cu_module module, const char *name) {
    const char *generated = strstr(module->source, "__launch_bounds__(TEAM * ROWS)");
    module->function.parameters = generated ? strchr(strstr(generated, name), '(') : NULL;
    module->function.fills = strcmp(name, "fw_fill") == 0;
    *function = &module->function;
    return 0;
}

fw_cu_enum cuFuncSetAttribute(fw_cu_function function, fw_cu_enum attribute, int value) {
    expect(function->device == current_device(), "a function was prepared outside its context");
    return attribute == FW_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value > 0 ? 0 : FAILED;
}

// It holds its arguments to the rules of the real one.
fw_cu_enum cuTensorMapEncodeTiled(fw_cu_tensor_map *map, fw_cu_enum type, uint32_t rank, void *data,
                                  const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                                  const uint32_t *steps, fw_cu_enum interleaving, fw_cu_enum swizzle,
                                  fw_cu_enum promotion, fw_cu_enum fill) {
    bool is_legal = (uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0;
    for (uint32_t dim = 0; dim < rank; dim++) {
        is_legal = is_legal && sizes[dim] && box[dim] && box[dim] <= 256 && steps[dim] &&
                   (dim == 0 || strides[dim - 1] % 16 == 0);
    }
    *map = (fw_cu_tensor_map){{type, interleaving, swizzle, promotion, fill}};
    return is_legal ? 0 : FAILED;
}

fw_cu_enum cuTensorMapEncodeIm2col(fw_cu_tensor_map *map, fw_cu_enum type, uint32_t rank, void *data,
                                   const uint64_t *sizes, const uint64_t *strides, const int *lower,
                                   const int *upper, uint32_t channels, uint32_t pixels,
                                   const uint32_t *steps, fw_cu_enum interleaving, fw_cu_enum swizzle,
                                   fw_cu_enum promotion, fw_cu_enum fill) {
    bool is_legal = rank == 4 && pixels <= 1024;
    for (int dim = 0; is_legal && dim < 2; dim++) {
        is_legal = lower[dim] == (int8_t)lower[dim] && upper[dim] == (int8_t)upper[dim] &&
                   steps[1 + dim] <= 8 && lower[dim] < (int64_t)sizes[1 + dim] + upper[dim];
    }
    return is_legal ? cuTensorMapEncodeTiled(map, type, rank, data, sizes, strides,
                                             (uint32_t[]){channels, 1, 1, 1}, steps, interleaving, swizzle,
                                             promotion, fill)
                    : FAILED;
}

static work describe(fw_cu_function function, fw_cu_grid grid, void **arguments) {
    const char *text = function->parameters;
    expect(function->device == current_device(), "a function was used outside its context");
    if (function->fills) {
        return (work){function->device, .cleared = *(uint32_t **)*arguments};
    }
    if (!text) { // The launch of a routine's own kernel is only counted.
        return (work){.device = function->device};
    }
    work launch = {function->device, mix(mix(0, text, strlen(text)), &grid, sizeof grid),
                   .checks = strstr(text, "fw_check("), .heeds = strstr(text, "!has_failed")};
    for (text++; strncmp(text, "volatile", 8) != 0; text = strchr(text, ',') + 2, arguments++) {
        if (!memchr(text, '*', strcspn(text, ","))) {
            launch.identity = mix(launch.identity, *arguments, sizeof(int64_t));
        } else if (strncmp(text, "const", 5) == 0) {
            launch.reads[launch.read_count++] = *(void **)*arguments;
        } else {
            launch.writes[launch.write_count++] = *(void **)*arguments;
        }
    }
    memcpy((void *)&launch.failed, arguments[0], sizeof launch.failed);
    memcpy((void *)&launch.faults, arguments[1], sizeof launch.faults);
    return launch;
}

fw_cu_enum cuLaunchKernelEx(const fw_cu_launch *launch, fw_cu_function function, void **arguments,
                            void **extra) {
    check_stream(launch->stream);
    return extra ? FAILED : submit(launch->stream, describe(function, launch->grid, arguments));
}

// Streams.

fw_cu_enum cuStreamCreate(fw_cu_stream *stream, unsigned flags) {
    expect(current && flags == FW_CU_STREAM_NON_BLOCKING, "a stream would block the default one");
    *stream = malloc(sizeof **stream);
    **stream = (struct CUstream_st){current_device(), true, NULL, false};
    return 0;
}

fw_cu_enum cuStreamDestroy_v2(fw_cu_stream stream) {
    check_stream(stream);
    free(stream);
    return 0;
}

fw_cu_enum cuStreamSynchronize(fw_cu_stream stream) {
    check_stream(stream);
    expect(!stream->capture, "a stream was waited for during its capture");
    return 0;
}

fw_cu_enum cuStreamIsCapturing(fw_cu_stream stream, fw_cu_enum *status) {
    check_stream(stream);
    *status = stream->capture && !stream->is_stalled ? FW_CU_STREAM_CAPTURE_STATUS_ACTIVE : 0;
    return 0;
}

fw_cu_enum cuThreadExchangeStreamCaptureMode(fw_cu_enum *mode) {
    fw_cu_enum before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

// Events.

struct CUevent_st {
    int device;
    int launches; // Of graphs and kernels, when it was recorded.
};

fw_cu_enum cuEventCreate(fw_cu_event *event, unsigned flags) {
    LOCKED;
    state.events++;
    expect(current && flags == FW_CU_EVENT_DISABLE_TIMING, "an event was made with no context");
    *event = malloc(sizeof **event);
    (*event)->device = current_device();
    return 0;
}

fw_cu_enum cuEventRecord(fw_cu_event event, fw_cu_stream stream) {
    LOCKED;
    check_stream(stream);
    expect(event->device == stream->device, "an event was recorded on another device");
    event->launches = state.graph_launches + state.launches;
    return 0;
}

fw_cu_enum cuEventSynchronize(fw_cu_event event) {
    LOCKED;
    state.idle_waits += event->launches == state.graph_launches + state.launches;
    return 0;
}

fw_cu_enum cuEventDestroy_v2(fw_cu_event event) {
    LOCKED;
    state.events--;
    free(event);
    return 0;
}

// Graphs.

static bool fails(void) {
    LOCKED;
    expect(current, "a graph was used with no context");
    bool is_due = state.failing_call == 1;
    state.failing_call -= state.failing_call > 0;
    return is_due;
}

static void *new_graph(void) {
    LOCKED;
    state.graphs++;
    return calloc(1, sizeof(struct CUgraphExec_st));
}

void mock_free_graph(void *graph) {
    LOCKED;
    state.graphs--;
    free(graph);
}

void mock_begin_capture(void *stream) {
    ((fw_cu_stream)stream)->capture = new_graph();
}

void mock_stall(void *stream) {
    mock_begin_capture(stream);
    ((fw_cu_stream)stream)->is_stalled = true;
}

void *mock_end_capture(void *stream) {
    ((fw_cu_stream)stream)->is_stalled = false;
    fw_cu_graph graph = ((fw_cu_stream)stream)->capture;
    ((fw_cu_stream)stream)->capture = NULL;
    return graph;
}

void mock_run_graph(void *graph) {
    LOCKED;
    for (int n = 0; n < ((fw_cu_graph)graph)->count; n++) {
        expect(((fw_cu_graph)graph)->nodes[n].is_ordered, "a node does not wait for the one before it");
        perform(&((fw_cu_graph)graph)->nodes[n].launch);
    }
}

static bool is_tail(fw_cu_graph graph, const fw_cu_node *nodes, size_t count) {
    return graph->count ? count == 1 && *nodes == graph->last : count == 0;
}

static bool may_capture(fw_cu_stream stream, fw_cu_enum mode) {
    check_stream(stream);
    expect(!state.forbids_capture, "a capture began while other threads could run");
    expect(stream->is_private && !stream->capture && mode == FW_CU_STREAM_CAPTURE_MODE_RELAXED,
           "a capture could meet the work of others");
    return !fails();
}

fw_cu_enum cuStreamBeginCapture_v2(fw_cu_stream stream, fw_cu_enum mode) {
    stream->capture = may_capture(stream, mode) ? new_graph() : NULL;
    return !stream->capture;
}

fw_cu_enum cuStreamBeginCaptureToGraph(fw_cu_stream stream, fw_cu_graph graph, const fw_cu_node *before,
                                       const fw_cu_edge *edges, size_t count, fw_cu_enum mode) {
    expect(state.driver_version >= 12030 && !edges, "this driver cannot capture into a graph");
    expect(is_tail(graph, before, count), "a capture does not wait for the node before it");
    stream->capture = may_capture(stream, mode) ? graph : NULL;
    return !stream->capture;
}

fw_cu_enum cuStreamGetCaptureInfo_v3(fw_cu_stream stream, fw_cu_enum *status, uint64_t *id,
                                     fw_cu_graph *graph, const fw_cu_node **tails, const fw_cu_edge **edges,
                                     size_t *count) {
    *status = FW_CU_STREAM_CAPTURE_STATUS_ACTIVE;
    *tails = &stream->capture->last;
    *edges = NULL;
    *count = stream->capture->count > 0;
    return id || graph || fails();
}

fw_cu_enum cuStreamEndCapture(fw_cu_stream stream, fw_cu_graph *graph) {
    *graph = mock_end_capture(stream);
    if (fails()) {
        mock_free_graph(*graph);
        *graph = NULL;
    }
    return !*graph;
}

fw_cu_enum cuGraphCreate(fw_cu_graph *graph, unsigned flags) {
    *graph = flags || fails() ? NULL : new_graph();
    return !*graph;
}

fw_cu_enum cuGraphAddKernelNode_v2(fw_cu_node *node, fw_cu_graph graph, const fw_cu_node *before,
                                   size_t count, const fw_cu_kernel_node *kernel) {
    work launch = describe(kernel->function, kernel->grid, kernel->arguments);
    if (graph->gap) {
        *node = graph->gap;
        (*node)->launch = launch;
        (*node)->is_ordered = count ? *before + 1 == *node : *node == graph->nodes;
        graph->gap = NULL;
    } else {
        *node = add_node(graph, launch, is_tail(graph, before, count));
    }
    return fails();
}

fw_cu_enum cuGraphAddDependencies_v2(fw_cu_graph graph, const fw_cu_node *from, const fw_cu_node *to,
                                     const fw_cu_edge *edges, size_t count) {
    LOCKED;
    expect(state.driver_version >= 12030 && count == 1 && (*to)->graph == graph, "this edge cannot be added");
    (*to)->is_ordered = *from + 1 == *to;
    state.early_edges += edges && edges->type == FW_CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    return fails();
}

fw_cu_enum cuGraphAddChildGraphNode(fw_cu_node *node, fw_cu_graph graph, const fw_cu_node *before,
                                    size_t count, fw_cu_graph child) {
    bool is_ordered = is_tail(graph, before, count);
    for (int n = 0; n < child->count; n++) {
        *node = add_node(graph, child->nodes[n].launch, is_ordered);
    }
    return fails();
}

fw_cu_enum cuGraphGetNodes(fw_cu_graph graph, fw_cu_node *nodes, size_t *count) {
    *count = (size_t)graph->count;
    for (int n = 0; nodes && n < graph->count; n++) {
        nodes[n] = &graph->nodes[n];
    }
    return fails();
}

fw_cu_enum cuGraphNodeGetDependencies_v2(fw_cu_node node, fw_cu_node *nodes, fw_cu_edge *edges,
                                         size_t *count) {
    *count = node->position > 0;
    *nodes = node - *count;
    return !edges || fails();
}

fw_cu_enum cuGraphNodeGetDependentNodes_v2(fw_cu_node node, fw_cu_node *nodes, fw_cu_edge *edges,
                                           size_t *count) {
    *count = node != node->graph->last;
    *nodes = node + *count;
    return !edges || fails();
}

fw_cu_enum cuGraphMemsetNodeGetParams(fw_cu_node node, fw_cu_memset *fill) {
    *fill = (fw_cu_memset){(uintptr_t)node->launch.cleared, .element_bytes = 1, .width = 4, .height = 1};
    return fails();
}

fw_cu_enum cuGraphDestroyNode(fw_cu_node node) {
    node->graph->gap = node;
    node->is_ordered = node[node != node->graph->last].is_ordered = false;
    return fails();
}

fw_cu_enum cuGraphNodeGetType(fw_cu_node node, fw_cu_enum *type) {
    *type = node->launch.is_memset ? FW_CU_GRAPH_NODE_TYPE_MEMSET : FW_CU_GRAPH_NODE_TYPE_KERNEL;
    return fails();
}

fw_cu_enum cuGraphInstantiateWithFlags(fw_cu_runnable *runnable, fw_cu_graph graph,
                                       unsigned long long flags) {
    LOCKED;
    if (flags || fails()) {
        return FAILED;
    }
    *runnable = memcpy(new_graph(), graph, sizeof *graph);
    state.builds++;
    return 0;
}

fw_cu_enum cuGraphExecKernelNodeSetParams_v2(fw_cu_runnable runnable, fw_cu_node node,
                                             const fw_cu_kernel_node *kernel) {
    LOCKED;
    if (fails()) {
        return FAILED;
    }
    runnable->graph.nodes[node->position].launch =
        describe(kernel->function, kernel->grid, kernel->arguments);
    state.updates++;
    return 0;
}

fw_cu_enum cuGraphLaunch(fw_cu_runnable runnable, fw_cu_stream stream) {
    LOCKED;
    check_stream(stream);
    expect(!stream->capture, "a graph was launched during a capture");
    expect(!runnable->graph.count || runnable->graph.nodes[0].launch.device == stream->device,
           "a graph was launched on another device");
    if (fails()) {
        return FAILED;
    }
    state.graph_launches++;
    mock_run_graph(&runnable->graph);
    return 0;
}

fw_cu_enum cuGraphDestroy(fw_cu_graph graph) {
    mock_free_graph(graph);
    return 0;
}

fw_cu_enum cuGraphExecDestroy(fw_cu_runnable runnable) {
    mock_free_graph(runnable);
    return 0;
}
