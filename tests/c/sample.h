// Seeded inputs for a graph, and the comparison of results.
#ifndef FW_TESTS_SAMPLE_H
#define FW_TESTS_SAMPLE_H

#include "graph/interpret.h"
#include "runtime/program.h"

// Gives element `position` of the memory of an input. It is rounded to `dtype` afterwards.
typedef fw_scalar sample_draw(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position);

sample_draw draw_ordinary; // Floats between -2 and 2, and integers from -9 to 9.
sample_draw draw_extreme;  // Often NaN, an infinity, a signed zero or an integer type's limit.

typedef struct {
    int64_t *symbols;
    fw_layout *layouts;    // For each input that is a tensor,
    void **memories;       // its memory from its first element to its last,
    const void **elements; // and its elements in row-major order, for the interpreter.
} sample;

// `symbols` may be NULL for the graph's hints, and `draw` for `draw_ordinary`.
sample sample_inputs(const fw_graph *graph, const int64_t *symbols, uint64_t seed, sample_draw *draw);

fw_layout layout_of(const fw_graph *graph, fw_value value, fw_dims strides, const int64_t *symbols);
int64_t layout_count(const fw_layout *layout);
size_t layout_bytes(const fw_layout *layout); // From its first element to its last.

// The place in memory of the element that comes at `position` in row-major order.
int64_t layout_address(const fw_layout *layout, int64_t position);

fw_dense gather_dense(fw_context *context, const fw_layout *layout, const void *memory);

// A tolerance bounds |actual - expected| / max(1, |expected|) for floats. All else must match exactly.
#define TOLERANCE_OF_TYPE 0.0 // A few roundings of the tensor's type.
#define TOLERANCE_NONE (-1.0) // Even the sign of a zero must match.

// NULL if they match, and otherwise a description of the first difference.
const char *dense_difference(fw_context *context, const fw_dense *actual, const fw_dense *expected,
                             double tolerance);

#endif
