// The part of the CUDA driver's interface that Fatwood uses. It is the same in CUDA 12 and 13.
#ifndef FW_CUDA_DRIVER_H
#define FW_CUDA_DRIVER_H

#include "cuda/library.h"

#include <stddef.h>
#include <stdint.h>

// The tags are CUDA's own, so that a test can compare these declarations with the real ones.
typedef struct CUctx_st *fw_cu_context;
typedef struct CUmod_st *fw_cu_module;
typedef struct CUfunc_st *fw_cu_function;
typedef struct CUstream_st *fw_cu_stream;
typedef struct CUevent_st *fw_cu_event;
typedef struct CUgraph_st *fw_cu_graph;
typedef struct CUgraphNode_st *fw_cu_node;
typedef struct CUgraphExec_st *fw_cu_runnable;
typedef unsigned long long fw_cu_address;
typedef unsigned fw_cu_enum; // A result is one, and 0 is success.

typedef struct {
    fw_cu_enum id;
    union {
        int flag;
        unsigned long long words[8];
    } value;
} fw_cu_attribute;

typedef struct {
    unsigned blocks[3], threads[3], shared_bytes;
} fw_cu_grid;

typedef struct {
    fw_cu_grid grid;
    fw_cu_stream stream;
    const fw_cu_attribute *attributes;
    unsigned attribute_count;
} fw_cu_launch;

typedef struct {
    fw_cu_function function;
    fw_cu_grid grid;
    void **arguments, **extra;
    void *kernel;
    fw_cu_context context;
} fw_cu_kernel_node;

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} fw_cu_edge;

typedef struct {
    fw_cu_address address;
    size_t pitch;
    unsigned value, element_bytes;
    size_t width, height;
} fw_cu_memset;

typedef struct {
    _Alignas(64) uint64_t words[16];
} fw_cu_tensor_map;

#define FW_DRIVER_FUNCTIONS(X)                                                                             \
    X(fw_cu_enum, cuInit, (unsigned))                                                                      \
    X(fw_cu_enum, cuDriverGetVersion, (int *))                                                             \
    X(fw_cu_enum, cuGetErrorString, (fw_cu_enum, const char **))                                           \
    X(fw_cu_enum, cuDeviceGet, (int *, int))                                                               \
    X(fw_cu_enum, cuDeviceGetAttribute, (int *, fw_cu_enum, int))                                          \
    X(fw_cu_enum, cuDevicePrimaryCtxRetain, (fw_cu_context *, int))                                        \
    X(fw_cu_enum, cuDevicePrimaryCtxRelease_v2, (int))                                                     \
    X(fw_cu_enum, cuCtxGetCurrent, (fw_cu_context *))                                                      \
    X(fw_cu_enum, cuCtxSetCurrent, (fw_cu_context))                                                        \
    X(fw_cu_enum, cuModuleLoadData, (fw_cu_module *, const void *))                                        \
    X(fw_cu_enum, cuModuleUnload, (fw_cu_module))                                                          \
    X(fw_cu_enum, cuModuleGetFunction, (fw_cu_function *, fw_cu_module, const char *))                     \
    X(fw_cu_enum, cuFuncSetAttribute, (fw_cu_function, fw_cu_enum, int))                                   \
    X(fw_cu_enum, cuTensorMapEncodeTiled,                                                                  \
      (fw_cu_tensor_map *, fw_cu_enum, uint32_t, void *, const uint64_t *, const uint64_t *,               \
       const uint32_t *, const uint32_t *, fw_cu_enum, fw_cu_enum, fw_cu_enum, fw_cu_enum))                \
    X(fw_cu_enum, cuTensorMapEncodeIm2col,                                                                 \
      (fw_cu_tensor_map *, fw_cu_enum, uint32_t, void *, const uint64_t *, const uint64_t *, const int *,  \
       const int *, uint32_t, uint32_t, const uint32_t *, fw_cu_enum, fw_cu_enum, fw_cu_enum, fw_cu_enum)) \
    X(fw_cu_enum, cuLaunchKernelEx, (const fw_cu_launch *, fw_cu_function, void **, void **))              \
    X(fw_cu_enum, cuStreamSynchronize, (fw_cu_stream))                                                     \
    X(fw_cu_enum, cuStreamIsCapturing, (fw_cu_stream, fw_cu_enum *))                                       \
    X(fw_cu_enum, cuThreadExchangeStreamCaptureMode, (fw_cu_enum *))                                       \
    X(fw_cu_enum, cuStreamCreate, (fw_cu_stream *, unsigned))                                              \
    X(fw_cu_enum, cuStreamDestroy_v2, (fw_cu_stream))                                                      \
    X(fw_cu_enum, cuStreamBeginCapture_v2, (fw_cu_stream, fw_cu_enum))                                     \
    X(fw_cu_enum, cuStreamEndCapture, (fw_cu_stream, fw_cu_graph *))                                       \
    X(fw_cu_enum, cuEventCreate, (fw_cu_event *, unsigned))                                                \
    X(fw_cu_enum, cuEventRecord, (fw_cu_event, fw_cu_stream))                                              \
    X(fw_cu_enum, cuEventSynchronize, (fw_cu_event))                                                       \
    X(fw_cu_enum, cuEventDestroy_v2, (fw_cu_event))                                                        \
    X(fw_cu_enum, cuGraphCreate, (fw_cu_graph *, unsigned))                                                \
    X(fw_cu_enum, cuGraphAddKernelNode_v2,                                                                 \
      (fw_cu_node *, fw_cu_graph, const fw_cu_node *, size_t, const fw_cu_kernel_node *))                  \
    X(fw_cu_enum, cuGraphAddChildGraphNode,                                                                \
      (fw_cu_node *, fw_cu_graph, const fw_cu_node *, size_t, fw_cu_graph))                                \
    X(fw_cu_enum, cuGraphGetNodes, (fw_cu_graph, fw_cu_node *, size_t *))                                  \
    X(fw_cu_enum, cuGraphNodeGetType, (fw_cu_node, fw_cu_enum *))                                          \
    X(fw_cu_enum, cuGraphExecKernelNodeSetParams_v2,                                                       \
      (fw_cu_runnable, fw_cu_node, const fw_cu_kernel_node *))                                             \
    X(fw_cu_enum, cuGraphInstantiateWithFlags, (fw_cu_runnable *, fw_cu_graph, unsigned long long))        \
    X(fw_cu_enum, cuGraphLaunch, (fw_cu_runnable, fw_cu_stream))                                           \
    X(fw_cu_enum, cuGraphDestroy, (fw_cu_graph))                                                           \
    X(fw_cu_enum, cuGraphExecDestroy, (fw_cu_runnable))                                                    \
    X(fw_cu_enum, cuMemAlloc_v2, (fw_cu_address *, size_t))                                                \
    X(fw_cu_enum, cuMemFree_v2, (fw_cu_address))                                                           \
    X(fw_cu_enum, cuMemHostAlloc, (void **, size_t, unsigned))                                             \
    X(fw_cu_enum, cuMemHostGetDevicePointer_v2, (fw_cu_address *, void *, unsigned))                       \
    X(fw_cu_enum, cuMemFreeHost, (void *))                                                                 \
    X(fw_cu_enum, cuMemcpyAsync, (fw_cu_address, fw_cu_address, size_t, fw_cu_stream))                     \
    X(fw_cu_enum, cuMemsetD8Async, (fw_cu_address, unsigned char, size_t, fw_cu_stream))

// From CUDA 12.3, in which an edge of a graph can let a kernel start early.
#define FW_EDGE_FUNCTIONS(X)                                                                            \
    X(fw_cu_enum, cuGraphAddDependencies_v2,                                                            \
      (fw_cu_graph, const fw_cu_node *, const fw_cu_node *, const fw_cu_edge *, size_t))                \
    X(fw_cu_enum, cuGraphNodeGetDependencies_v2, (fw_cu_node, fw_cu_node *, fw_cu_edge *, size_t *))    \
    X(fw_cu_enum, cuGraphNodeGetDependentNodes_v2, (fw_cu_node, fw_cu_node *, fw_cu_edge *, size_t *))  \
    X(fw_cu_enum, cuGraphMemsetNodeGetParams, (fw_cu_node, fw_cu_memset *))                             \
    X(fw_cu_enum, cuGraphDestroyNode, (fw_cu_node))                                                     \
    X(fw_cu_enum, cuStreamBeginCaptureToGraph,                                                          \
      (fw_cu_stream, fw_cu_graph, const fw_cu_node *, const fw_cu_edge *, size_t, fw_cu_enum))          \
    X(fw_cu_enum, cuStreamGetCaptureInfo_v3,                                                            \
      (fw_cu_stream, fw_cu_enum *, uint64_t *, fw_cu_graph *, const fw_cu_node **, const fw_cu_edge **, \
       size_t *))

// X(CUDA's name, its value). Ours has the prefix FW_.
#define FW_DRIVER_CONSTANTS(X)                                   \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                               \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)              \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                     \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)          \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)          \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)        \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                          \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                         \
    X(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                      \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                          \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                             \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                     \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                      \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)  \
    X(CU_EVENT_DISABLE_TIMING, 2)                                \
    X(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)                  \
    X(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)                 \
    X(CU_GRAPH_NODE_TYPE_KERNEL, 0)                              \
    X(CU_GRAPH_NODE_TYPE_MEMSET, 2)                              \
    X(CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)                        \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                              \
    X(CU_STREAM_NON_BLOCKING, 1)                                 \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)

enum {
#define X(name, value) FW_##name = (value),
    FW_DRIVER_CONSTANTS(X)
#undef X
};

typedef struct {
    FW_DRIVER_FUNCTIONS(FW_LIBRARY_FIELD)
} fw_driver;

typedef struct {
    FW_EDGE_FUNCTIONS(FW_LIBRARY_FIELD)
} fw_driver_edges;

#endif
