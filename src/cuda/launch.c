// Each step of a graph is a chain, which starts at the ends of the steps that it waits for. Fatwood's kernels
// are added to it as nodes, whose handles are kept for updates. What a library launches can only be captured,
// and is captured one call at a time onto the end of the chain.
#include "cuda/launch.h"

#include "cuda/memsets.h"

#include <stdlib.h>
#include <string.h>

enum { WIDEST_GRID = 1 << 30, MOST_TAILS = 16 };

typedef struct {
    fw_cu_node handle;
    bool overlaps;
} kernel_node;

// What a next node would wait for. A library may end on several streams.
typedef struct {
    fw_cu_node nodes[MOST_TAILS];
    size_t count;
    int shared_bytes; // Of the last node, if that is one of Fatwood's kernels.
} tails;

struct fw_launch_graph {
    const fw_cuda_device *device;
    fw_cuda_compiler *compiler;
    fw_cu_graph graph;
    fw_cu_runnable runnable; // Once it is finished.
    kernel_node *kernels;
    uint32_t capacity;
    tails *ends; // Of each step, until the graph is finished.
    uint32_t steps, step_capacity;
    bool is_capturing; // Kernels then go to the stream, like those of a library.
};

fw_launch_graph *fw_cuda_graph_new(const fw_cuda_device *device, fw_cuda_compiler *compiler,
                                   fw_error *error) {
    fw_launch_graph *graph = calloc(1, sizeof *graph);
    if (!graph ||
        !fw_cuda_succeeded(device, device->driver.cuGraphCreate(&graph->graph, 0), "make a graph", error)) {
        free(graph);
        return NULL;
    }
    graph->device = device;
    graph->compiler = compiler;
    return graph;
}

void fw_cuda_graph_free(fw_launch_graph *graph) {
    const fw_driver *driver = &graph->device->driver;
    fw_cuda_caller caller;
    if (fw_cuda_enter(graph->device, &caller, &(fw_error){0})) {
        if (graph->runnable) { // The driver lets launches that are under way finish.
            driver->cuGraphExecDestroy(graph->runnable);
        }
        if (graph->graph) {
            driver->cuGraphDestroy(graph->graph);
        }
        fw_cuda_leave(graph->device, caller);
    }
    free(graph->kernels);
    free(graph->ends);
    free(graph);
}

static tails *tails_of(const fw_launch_graph *graph) {
    return &graph->ends[graph->steps - 1];
}

// False if there are too many. A step that launches nothing ends where it starts, so nodes may recur.
static bool include_tail(tails *all, fw_cu_node node) {
    size_t at = 0;
    while (at < all->count && all->nodes[at] != node) {
        at++;
    }
    if (at == all->count && at < MOST_TAILS) {
        all->nodes[all->count++] = node;
    }
    return at < MOST_TAILS;
}

bool fw_cuda_graph_begin_step(fw_queue *queue, const uint32_t *awaited, uint32_t count) {
    fw_launch_graph *graph = queue->graph;
    if (graph->steps == graph->step_capacity) {
        tails *grown = realloc(graph->ends, (2 * (size_t)graph->steps + 16) * sizeof *grown);
        if (!grown) {
            return fw_error_set(queue->error, FW_ERROR_MEMORY, "out of memory while making a graph");
        }
        graph->ends = grown;
        graph->step_capacity = 2 * graph->steps + 16;
    }
    tails *start = &graph->ends[graph->steps++];
    *start = (tails){.shared_bytes = count ? graph->ends[awaited[0]].shared_bytes : 0};
    bool fits = true;
    for (uint32_t n = 0; n < count; n++) {
        const tails *end = &graph->ends[awaited[n]];
        for (size_t i = 0; i < end->count; i++) {
            fits = fits && include_tail(start, end->nodes[i]);
        }
    }
    return fits || fw_error_set(queue->error, FW_ERROR_LIMIT, "a step of a graph waits for too many nodes");
}

fw_cu_enum fw_cuda_add_kernel(const fw_cuda_device *device, fw_cu_graph graph, const fw_cu_node *before,
                              size_t count, const fw_cu_kernel_node *kernel, bool overlaps,
                              fw_cu_node *node) {
    static const fw_cu_edge early = {.from_port = FW_CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                     .type = FW_CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    fw_cu_enum type = 0;
    // Only an edge between two kernels can let the second start early.
    bool starts_early = overlaps && count == 1 && device->driver.cuGraphNodeGetType(*before, &type) == 0 &&
                        type == FW_CU_GRAPH_NODE_TYPE_KERNEL;
    fw_cu_enum result =
        device->driver.cuGraphAddKernelNode_v2(node, graph, before, starts_early ? 0 : count, kernel);
    return result || !starts_early ? result
                                   : device->edges.cuGraphAddDependencies_v2(graph, before, node, &early, 1);
}

static fw_cu_enum add_kernel(fw_launch_graph *graph, uint32_t number, const fw_cu_kernel_node *kernel,
                             bool overlaps) {
    if (number == graph->capacity) {
        kernel_node *grown = realloc(graph->kernels, (2 * (size_t)number + 16) * sizeof *grown);
        if (!grown) {
            return FW_CUDA_ERROR_OUT_OF_MEMORY;
        }
        graph->kernels = grown;
        graph->capacity = 2 * number + 16;
    }
    fw_cu_node node = NULL;
    // Shared memory is taken from the L1 cache, and given back only when a multiprocessor is idle. A long
    // kernel that needs the cache would be without it to its end, if it started behind one that has taken it
    // all.
    int shared_bytes = (int)kernel->grid.shared_bytes;
    tails *last = tails_of(graph);
    bool would_lack_cache = !shared_bytes && last->shared_bytes > graph->device->shared_bytes / 2 &&
                            (int)kernel->grid.blocks[0] > 2 * graph->device->multiprocessors;
    fw_cu_enum result = fw_cuda_add_kernel(graph->device, graph->graph, last->nodes, last->count, kernel,
                                           overlaps && !would_lack_cache, &node);
    graph->kernels[number] = (kernel_node){node, overlaps};
    *last = (tails){{node}, 1, shared_bytes};
    return result;
}

static bool launch_in_graph(const fw_cu_kernel_node *kernel, bool overlaps, fw_queue *queue) {
    fw_launch_graph *graph = queue->graph;
    const fw_cuda_device *device = graph->device;
    uint32_t number = queue->next_node++;
    if (!graph->runnable) {
        return fw_cuda_succeeded(device, add_kernel(graph, number, kernel, overlaps), "add to a graph",
                                 queue->error);
    }
    if (number >= queue->end_node || graph->kernels[number].overlaps != overlaps) {
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for this launch");
    }
    fw_cu_enum result = device->driver.cuGraphExecKernelNodeSetParams_v2(
        graph->runnable, graph->kernels[number].handle, kernel);
    return fw_cuda_succeeded(device, result, "update a graph", queue->error);
}

bool fw_cuda_launch(const fw_cuda_device *device, const fw_cuda_function *function, fw_cuda_grid grid,
                    void **arguments, fw_queue *queue) {
    static const fw_cu_attribute overlap = {FW_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    bool overlaps = grid.overlaps && device->overlaps_kernels;
    queue->target_state[JOINING_ROUTINE] = 0;
    fw_cu_grid shape = {
        {(unsigned)FW_MIN(grid.blocks, WIDEST_GRID), (unsigned)((grid.blocks - 1) / WIDEST_GRID + 1), 1},
        {(unsigned)grid.threads, 1, 1},
        (unsigned)function->shared_bytes};
    if (queue->graph && !queue->graph->is_capturing) {
        fw_cu_kernel_node kernel = {.function = function->handle, .grid = shape, .arguments = arguments};
        return launch_in_graph(&kernel, overlaps, queue);
    }
    fw_cu_launch launch = {shape, queue->stream, &overlap, overlaps};
    fw_cu_enum result = device->driver.cuLaunchKernelEx(&launch, function->handle, arguments, NULL);
    return fw_cuda_succeeded(device, result, "launch a kernel", queue->error);
}

// A device that overlaps kernels captures straight into the graph, so that a library's kernels overlap ours.
// Any other nests what it captures, which drivers before 12.3 can do too.
bool fw_cuda_graph_begin_capture(fw_queue *queue) {
    fw_launch_graph *graph = queue->graph;
    const fw_cuda_device *device = graph->device;
    const tails *last = tails_of(graph);
    fw_cu_enum mode = FW_CU_STREAM_CAPTURE_MODE_RELAXED; // It forbids other threads the least.
    fw_cu_enum result = device->overlaps_kernels
                            ? device->edges.cuStreamBeginCaptureToGraph(queue->stream, graph->graph,
                                                                        last->nodes, NULL, last->count, mode)
                            : device->driver.cuStreamBeginCapture_v2(queue->stream, mode);
    graph->is_capturing = !result;
    return fw_cuda_succeeded(device, result, "begin a capture", queue->error);
}

static bool end_capture_in_place(fw_launch_graph *graph, fw_queue *queue) {
    const fw_cuda_device *device = graph->device;
    fw_cu_enum status = 0;
    const fw_cu_node *nodes = NULL;
    const fw_cu_edge *edges = NULL;
    size_t count = 0;
    bool has_tails = !device->edges.cuStreamGetCaptureInfo_v3(queue->stream, &status, NULL, NULL, &nodes,
                                                              &edges, &count) &&
                     status == FW_CU_STREAM_CAPTURE_STATUS_ACTIVE && count <= MOST_TAILS;
    if (has_tails && count) {
        memcpy((void *)tails_of(graph)->nodes, (const void *)nodes, count * sizeof(fw_cu_node));
        tails_of(graph)->count = count;
    }
    fw_cu_graph whole = NULL;
    fw_cu_enum result = device->driver.cuStreamEndCapture(queue->stream, &whole);
    graph->graph = whole; // The driver destroys the graph of a capture that has failed.
    return fw_cuda_succeeded(device, result, "capture a call", queue->error) &&
           (has_tails || fw_error_set(queue->error, FW_ERROR_DEVICE, "a captured call has no known end"));
}

static bool end_nested_capture(fw_launch_graph *graph, fw_queue *queue) {
    const fw_driver *driver = &graph->device->driver;
    fw_cu_graph part = NULL;
    size_t count = 0;
    fw_cu_enum result = driver->cuStreamEndCapture(queue->stream, &part);
    result = result ? result : driver->cuGraphGetNodes(part, NULL, &count);
    if (!result && count) {
        fw_cu_node node = NULL;
        tails *last = tails_of(graph);
        result = driver->cuGraphAddChildGraphNode(&node, graph->graph, last->nodes, last->count, part);
        *last = (tails){{node}, 1, 0};
    }
    if (part) {
        driver->cuGraphDestroy(part);
    }
    return fw_cuda_succeeded(graph->device, result, "capture a call", queue->error);
}

bool fw_cuda_graph_end_capture(fw_queue *queue) {
    fw_launch_graph *graph = queue->graph;
    graph->is_capturing = false;
    tails_of(graph)->shared_bytes = 0;
    return (graph->device->overlaps_kernels ? end_capture_in_place : end_nested_capture)(graph, queue);
}

bool fw_cuda_graph_finish(fw_launch_graph *graph, fw_error *error) {
    const fw_cuda_device *device = graph->device;
    free(graph->ends);
    graph->ends = NULL;
    fw_cu_enum result =
        device->overlaps_kernels ? fw_cuda_replace_memsets(device, graph->compiler, graph->graph) : 0;
    result = result ? result : device->driver.cuGraphInstantiateWithFlags(&graph->runnable, graph->graph, 0);
    return fw_cuda_succeeded(device, result, "finish a graph", error);
}

bool fw_cuda_graph_launch(const fw_launch_graph *graph, fw_queue *queue) {
    fw_cu_enum result = graph->device->driver.cuGraphLaunch(graph->runnable, queue->stream);
    return fw_cuda_succeeded(graph->device, result, "launch a graph", queue->error);
}
