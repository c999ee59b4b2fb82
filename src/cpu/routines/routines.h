// The CPU's hand-written routines: matmul, convolution, attention and sorting, among others.
//
// No result depends on the number of threads.
#ifndef FW_CPU_ROUTINES_ROUTINES_H
#define FW_CPU_ROUTINES_ROUTINES_H

#include "plan/target.h"

// Work on a matmul's result while it is still in cache. Workers call `run` once on each finished tile,
// several at a time. The tiles cover the result, and rows are counted through the whole batch.
typedef struct {
    void (*run)(void *state, int64_t row, int64_t rows, int64_t column, int64_t columns);
    void *state;

    // For a routine with inlined operands, this computes them at `count` points of one row. `rows` says, for
    // each of their arrays, where the element of the first point lies.
    void (*run_inlined)(void *state, void *const *rows, int64_t point, int64_t count);
} fw_tile_hook;

// Up to so many rows, a matmul or attention mostly waits for memory, and reads its matrix where it lies.
enum { FW_THIN_ROWS = 16 };

// The inner loops of the routines, for one instruction set.
typedef struct fw_simd fw_simd;

// Performs a routine on these arrays. `hook` is NULL unless the routine has a generated kernel.
// Returns false after setting the queue's error.
typedef bool fw_cpu_function(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                             const fw_tile_hook *hook, fw_queue *queue);

// NAME.c in this folder defines `fw_NAME_on_cpu`, for each routine that the op table gives a kernel here.
typedef struct {
    fw_cpu_function *perform;
    bool (*covers)(const fw_graph *graph, const fw_node *node); // NULL if it takes every node.
} fw_cpu_implementation;

#define X(id, name, properties, cpu, cuda) FW_IF_##cpu(extern const fw_cpu_implementation fw_##name##_on_cpu;)
FW_ROUTINES(X)
#undef X

// These pass a node, or a routine, to its implementation.
bool fw_cpu_covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node);
fw_cpu_function fw_cpu_perform;

#endif
