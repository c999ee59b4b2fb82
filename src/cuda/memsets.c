// Many kernels of cuBLASLt and cuDNN come after a memset of a few counters. In a graph, the change from
// kernels to a memset and back leaves the device idle for about 5 microseconds. A kernel that does the same
// work starts while the one before it still runs.
#include "cuda/memsets.h"

#include "cuda/launch.h"

#include <stdlib.h>

enum { THREADS = 256, MOST_BYTES = 4096, MOST_NEIGHBOURS = 16 };

extern const char fw_fill_source[];

typedef struct {
    fw_cu_node nodes[MOST_NEIGHBOURS];
    fw_cu_edge edges[MOST_NEIGHBOURS];
    size_t count;
} neighbours;

static bool is_small_memset(const fw_cuda_device *device, fw_cu_node node, fw_cu_memset *fill) {
    fw_cu_enum type = 0;
    return !device->driver.cuGraphNodeGetType(node, &type) && type == FW_CU_GRAPH_NODE_TYPE_MEMSET &&
           !device->edges.cuGraphMemsetNodeGetParams(node, fill) && fill->height == 1 &&
           fill->width * fill->element_bytes <= MOST_BYTES;
}

static fw_cu_enum replace(const fw_cuda_device *device, fw_cu_graph graph, fw_cu_node node, fw_cu_memset fill,
                          fw_cu_function function) {
    const fw_driver_edges *edges = &device->edges;
    neighbours before = {.count = MOST_NEIGHBOURS};
    neighbours after = {.count = MOST_NEIGHBOURS};
    if (edges->cuGraphNodeGetDependencies_v2(node, before.nodes, before.edges, &before.count) ||
        edges->cuGraphNodeGetDependentNodes_v2(node, after.nodes, after.edges, &after.count) ||
        FW_MAX(before.count, after.count) >= MOST_NEIGHBOURS) { // A full list may have been cut short.
        return 0;
    }
    unsigned bytes = (unsigned)fill.width * fill.element_bytes;
    unsigned pattern = fill.element_bytes == 1   ? (fill.value & 0xff) * 0x01010101U
                       : fill.element_bytes == 2 ? (fill.value & 0xffff) * 0x00010001U
                                                 : fill.value;
    fw_cu_kernel_node kernel = {.function = function,
                                .grid = {{1, 1, 1}, {THREADS, 1, 1}, 0},
                                .arguments = (void *[]){&fill.address, &bytes, &pattern}};
    fw_cu_node made = NULL;
    fw_cu_enum result = edges->cuGraphDestroyNode(node);
    result =
        result ? result : fw_cuda_add_kernel(device, graph, before.nodes, before.count, &kernel, true, &made);
    for (size_t n = 0; !result && n < after.count; n++) {
        result = edges->cuGraphAddDependencies_v2(graph, &made, &after.nodes[n], NULL, 1);
    }
    return result;
}

fw_cu_enum fw_cuda_replace_memsets(const fw_cuda_device *device, fw_cuda_compiler *compiler,
                                   fw_cu_graph graph) {
    size_t count = 0;
    fw_cu_enum result = device->driver.cuGraphGetNodes(graph, NULL, &count);
    fw_cu_node *nodes = result || !count ? NULL : (fw_cu_node *)calloc(count, sizeof(fw_cu_node));
    result = nodes ? device->driver.cuGraphGetNodes(graph, nodes, &count) : result;
    fw_cu_function function = NULL;
    for (size_t n = 0; nodes && !result && n < count; n++) {
        fw_cu_memset fill;
        if (!is_small_memset(device, nodes[n], &fill)) {
            continue;
        }
        function = function ? function : fw_cuda_compile_one(compiler, fw_fill_source, "fw_fill");
        if (!function) { // The memsets are only slower.
            break;
        }
        result = replace(device, graph, nodes[n], fill, function);
    }
    free((void *)nodes);
    return result;
}
