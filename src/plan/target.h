// What a device must provide to run plans. A target lasts as long as the process uses the device, and any
// number of threads may use it at once.
#ifndef FW_PLAN_TARGET_H
#define FW_PLAN_TARGET_H

#include "base/parallel.h"
#include "graph/traits.h"
#include "kernel/ir.h"

enum { FW_ROUTINE_RANK = 4, FW_ROUTINE_ARRAYS = 8 };

// A strided tensor. Strides count elements, and are never negative.
typedef struct {
    void *data;
    fw_dtype dtype;
    int rank;
    int64_t sizes[FW_ROUTINE_RANK], strides[FW_ROUTINE_RANK];
} fw_array;

// A node that `fw_is_routine`, as graph.h defines it. Its arrays are the result and then the operands. Here
// they have no data, and -1 for each size or stride that only the run knows.
//
// The last dimension of each array has stride 1 (or size 1), except that
//   - a factor of a matmul may have it in either of its last two dimensions, with the other stride at least
//     that dimension's size, and any stride for the batch;
//   - the other strides of attention's operands may be anything, and the last one of its mask may be 0.
//   - factors in FP8 both have it along the depth;
//   - the weights of a convolution may be dense as [F, C, KH, KW] or [F, KH, KW, C], if C is not 1.
// The arrays of the other routines are dense. No result is empty, but an operand may be.
typedef struct {
    fw_op op, combine;
    uint32_t flags;
    double scale;
    uint32_t array_count;
    fw_array arrays[FW_ROUTINE_ARRAYS];
    int64_t window[FW_WINDOW_FACTS];
} fw_routine;

// One run of a kernel. No outer extent is 0, but an inner one may be.
typedef struct {
    uint32_t kernel;
    void *const *buffers;
    const int64_t *extents; // One for each loop.
    const int64_t *sizes;
    bool is_small; // Every buffer has fewer than 2^30 elements, and the loops as few points.
} fw_launch;

// One run's use of one device.
typedef struct fw_queue {
    void *stream;
    const fw_pool *pool;
    uint32_t faults; // The `fw_fault` bits that have come to light.
    fw_error *error;

    // Device memory, aligned to 256 bytes, for use until the next call. NULL after setting the error.
    void *(*scratch)(struct fw_queue *queue, size_t bytes);

    void *target_state; // The target's own, from `begin` to `end`.
} fw_queue;

// What a plan needs compiled for one device.
typedef struct {
    FW_VECTOR(const fw_kernel *) kernels;
    FW_VECTOR(fw_routine) routines;
    bool tunes;          // As in `fw_settings`.
    uint32_t cache_hits; // Set by `load`: how many pieces of code came from the disk cache.
} fw_workload;

// A kernel's code, for people. Only machine code has an address.
typedef struct {
    const char *text;
    uintptr_t address;
    size_t bytes;
} fw_listing;

typedef struct fw_target fw_target;

// Only `load` and `list` unwind. The others return false after setting the queue's error.
struct fw_target {
    fw_traits traits;

    // Returns code that the context owns.
    void *(*load)(fw_target *target, fw_context *context, fw_workload *workload);
    fw_listing (*list)(const void *code, uint32_t kernel, fw_context *context);

    // Around each run; either may be NULL. `begin` reports faults that earlier runs left behind. `end` is
    // called whenever `begin` succeeded.
    bool (*begin)(fw_target *target, fw_queue *queue);
    bool (*end)(fw_target *target, fw_queue *queue);

    bool (*launch)(void *code, const fw_launch *launch, fw_queue *queue);

    // `epilogue` is NULL unless the target `takes_epilogues`. It is a kernel with no inner loop whose points,
    // in order, are the elements of a dense matmul result, each reading only its own.
    bool (*perform)(void *code, uint32_t routine, const fw_array *arrays, const fw_launch *epilogue,
                    fw_queue *queue);

    // Several products of one left factor, whose routines follow each other and are alike but for their
    // sizes. NULL unless the target `joins_products`.
    bool (*perform_siblings)(void *code, uint32_t routine, const fw_array (*arrays)[FW_ROUTINE_ARRAYS],
                             uint32_t count, fw_queue *queue);

    // Between the device and the host, either way. It has ended on return. NULL for the CPU.
    bool (*copy)(fw_target *target, void *to, const void *from, size_t bytes, fw_queue *queue);

    // Within the device, in the order of the queue. NULL for the CPU.
    bool (*start_copy)(fw_target *target, void *to, const void *from, size_t bytes, fw_queue *queue);

    void (*destroy)(fw_target *target);
};

#endif
