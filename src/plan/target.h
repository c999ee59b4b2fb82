// What a device must provide to run plans. A target lasts as long as the process uses the device, and any
// number of threads may use it at once.
#ifndef FW_PLAN_TARGET_H
#define FW_PLAN_TARGET_H

#include "base/parallel.h"
#include "graph/traits.h"
#include "kernel/ir.h"

enum { FW_ROUTINE_RANK = 4, FW_ROUTINE_ARRAYS = 9 };

// A strided tensor. Strides count elements, and are never negative.
typedef struct {
    void *data;
    fw_dtype dtype;
    int rank;
    int64_t sizes[FW_ROUTINE_RANK], strides[FW_ROUTINE_RANK];
} fw_array;

// A node that `fw_is_routine`, as its file in graph/routines defines it. Its arrays are the result and then
// the operands. Here they have no data, and -1 for each size or stride that only the run knows.
//
// The arrays are dense and row-major, unless that file's `allows_strides` says more. No result is empty, but
// an operand may be.
typedef struct {
    fw_op op, combine;
    uint32_t flags;
    double scale;
    uint32_t array_count;
    fw_array arrays[FW_ROUTINE_ARRAYS];
    int64_t window[FW_MAX_RANK];
    fw_epilogue epilogue; // Of a matmul group. If that has siblings, the rest describes the first.
    uint32_t siblings;    // How many it has, or else 1.
    fw_matmul_hints hints;

    // If the epilogue has one, its kernel, and which buffer of that each sibling's result is, or FW_NONE.
    const fw_kernel *kernel;
    uint32_t result_buffers[FW_MOST_SIBLINGS];
    uint32_t kept_results; // A bit for each sibling whose result is also read after that kernel.

    // A matmul that joins the routine before it may start as soon as that one may. Neither touches what the
    // other stores, so long as each runs its own epilogue and stores only its kept results.
    bool joins_previous, is_joined;

    // That kernel may instead compute inlined operands, whose arrays have no data. This says which buffer of
    // it each array is, or FW_NONE. Such a buffer is one row, which the routine must provide.
    uint32_t row_buffers[FW_ROUTINE_ARRAYS];
} fw_routine;

// One run of a kernel. No outer extent is 0, but an inner one may be.
typedef struct {
    uint32_t kernel;
    void *const *buffers;
    const int64_t *extents; // One for each loop.
    const int64_t *sizes;
    bool is_small; // Every buffer has fewer than 2^30 elements, and the loops as few points.
} fw_launch;

// One run of a routine. It has siblings or an epilogue's kernel only in a group that the target has accepted.
typedef struct {
    uint32_t routine;
    uint32_t count;                              // Of siblings, or else 1.
    const fw_array (*arrays)[FW_ROUTINE_ARRAYS]; // For each of them.
    const fw_launch *epilogue;                   // Of the routine's `kernel`, or NULL.
} fw_routine_launch;

// The host's settings that change numerics, as they are when a run starts. From `FW_RUN_FIRST_HOST_BIT` up,
// the bits are the host's own, for the settings that its operators read.
enum { FW_RUN_WITHOUT_TF32 = 1, FW_RUN_DETERMINISTIC = 2, FW_RUN_FIRST_HOST_BIT = 2 };

// Launches that a device starts as one: a CUDA graph. So many of its steps may run at once.
typedef struct fw_launch_graph fw_launch_graph;
enum { FW_MOST_BRANCHES = 4 };

// One run's use of one device.
typedef struct fw_queue {
    void *stream;
    const fw_pool *pool;
    uint32_t settings;
    bool is_captured; // Set by `begin`, if the caller is capturing the stream.

    // On a GPU, if any kernel `heeds_faults`: a word of the run's own memory that a failed check sets.
    uint32_t *failed;
    uint32_t faults; // The `fw_fault` bits that have come to light.
    fw_error *error;

    // Device memory, aligned to 256 bytes, for use until the next call. NULL after setting the error.
    void *(*scratch)(struct fw_queue *queue, size_t bytes);

    // If set, kernels are not launched. Each becomes node `next_node++` of this graph, or once the graph is
    // finished, replaces that node, which must be before `end_node`.
    fw_launch_graph *graph;
    uint32_t next_node, end_node;

    uintptr_t target_state[4]; // The target's own, from `begin` to `end`.
} fw_queue;

// What a plan needs compiled for one device.
typedef struct {
    FW_VECTOR(const fw_kernel *) kernels;
    FW_VECTOR(fw_routine) routines;
    const fw_traits *traits; // Those that the plan was made for.
    bool tunes;              // As in `fw_settings`.
    uint32_t cache_hits;     // Set by `load`: how many pieces of code came from the disk cache.
    const char *warning;     // Set by `load`, if a kernel had to be replaced by a slower one.
} fw_workload;

// A kernel's code, for people. Only machine code has an address.
typedef struct {
    const char *text;
    uintptr_t address;
    size_t bytes;
} fw_listing;

typedef struct fw_target fw_target;

// How a target makes graphs. Each returns false or NULL if it cannot, and the graph is then only freed.
typedef struct {
    // Whether a routine's launches are a library's, so that they can be captured but not updated.
    bool (*calls_library)(const void *code, uint32_t routine);

    // Also gives the private stream that the queue must have while the graph is built.
    fw_launch_graph *(*create)(fw_target *target, fw_queue *queue, void **capture_stream);

    // What is added to the queue's graph from now on is its next step, which starts after these earlier ones.
    bool (*begin_step)(fw_queue *queue, const uint32_t *awaited, uint32_t count);

    // What is launched on the queue's stream between these two is appended to that step.
    bool (*begin_capture)(fw_queue *queue);
    bool (*end_capture)(fw_queue *queue);

    bool (*finish)(fw_launch_graph *graph, fw_error *error);
    bool (*launch)(const fw_launch_graph *graph, fw_queue *queue);
    void (*destroy)(fw_launch_graph *graph);
} fw_graph_functions;

// Only `load` and `list` unwind. The others return false after setting the queue's error.
struct fw_target {
    fw_traits traits;

    // Returns code that the context owns.
    void *(*load)(fw_target *target, fw_context *context, fw_workload *workload);
    fw_listing (*list)(const void *code, uint32_t kernel, fw_context *context);

    // Around each run, and NULL for the CPU. Both report the faults of the queue's stream that have come to
    // light. `end` is called whenever `begin` succeeded, for several devices in the reverse order.
    bool (*begin)(fw_target *target, fw_queue *queue);
    bool (*end)(fw_target *target, fw_queue *queue);

    // Makes it the thread's current device, before its steps. NULL for the CPU.
    bool (*select)(fw_target *target, fw_queue *queue);

    bool (*launch)(void *code, const fw_launch *launch, fw_queue *queue);
    bool (*perform)(void *code, const fw_routine_launch *launch, fw_queue *queue);

    // Between the device and the host, either way. It has ended on return. NULL for the CPU.
    bool (*copy)(fw_target *target, void *to, const void *from, size_t bytes, fw_queue *queue);

    // Starts a copy to the host, and sets a mark that must be awaited once. Awaiting it also reports the
    // faults that have come to light. Both are NULL for the CPU.
    bool (*send)(fw_target *target, void *to, const void *from, size_t bytes, void **mark, fw_queue *queue);
    bool (*await)(fw_target *target, void *mark, fw_queue *queue);

    // Writes zeros, in the order of the queue. NULL for the CPU.
    bool (*clear)(fw_target *target, void *memory, size_t bytes, fw_queue *queue);

    const fw_graph_functions *graphs; // NULL for the CPU.

    void (*destroy)(fw_target *target);
};

#endif
