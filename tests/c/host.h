// Runs compiled graphs without PyTorch, and compares them with the interpreter.
//
//     check_graph_text(context, "x = input 0 : f32[9]\n y = exp(x)\n p = pin(y)\n output p\n", (trial){0});
//
// Outputs, updates and faults must match. Inputs must be otherwise unchanged, all that the run took must be
// given back, and nothing may be written outside a tensor. On the CPU, even a read past one's end traps.
#ifndef FW_TESTS_HOST_H
#define FW_TESTS_HOST_H

#include "sample.h"

// The memory of a device. `read` first waits for the device to finish its work.
typedef struct test_memory {
    void *(*allocate)(const struct test_memory *memory, size_t bytes); // Aligned to 256 bytes, or NULL.
    void (*free)(const struct test_memory *memory, void *data, size_t bytes);
    void (*write)(const struct test_memory *memory, void *to, const void *from, size_t bytes);
    void (*read)(const struct test_memory *memory, void *to, const void *from, size_t bytes);
    void *stream, *state;
} test_memory;

// How to compile and run. Zero is a good default for every field.
typedef struct {
    fw_target *target; // NULL for a new CPU target.
    // If set, `target` is device 1, and a graph that is all on the CPU is moved there.
    const test_memory *gpu;
    const char *disabled; // As in `fw_settings`.
    fw_text *log;         // As in `fw_settings`.

    const int64_t *symbols; // NULL for the hints.
    uint64_t seed;
    sample_draw *draw; // NULL for `draw_ordinary`.
    double tolerance;  // See `dense_difference`.
    int threads;
    uint32_t failing_allocation; // If not 0, the host refuses the run's allocation with this number, from 1.
} trial;

// Dense tensors on the CPU. An output is row-major.
fw_value add_input(fw_graph *graph, fw_dtype dtype, fw_dims shape, fw_order order);
void add_output(fw_graph *graph, fw_value x);

// Verifies the graph, and each stage of its compilation.
fw_program *compile_graph(fw_graph *graph, trial how);

// NULL if the run matches the interpreter, and otherwise a description of the first difference. A run that
// ends cleanly with FW_ERROR_HOST after `failing_allocation` gives REFUSED_ALLOCATION.
const char *program_difference(const fw_graph *graph, const fw_program *program, trial how);
extern const char REFUSED_ALLOCATION[];

// These fail the test at a difference. One program may be checked with many symbols and seeds.
void check_program(const fw_graph *graph, const fw_program *program, trial how);
const fw_program *check_graph(fw_graph *graph, trial how);
const fw_program *check_graph_text(fw_context *context, const char *text, trial how);

#endif
