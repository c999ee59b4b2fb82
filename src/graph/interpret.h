// Runs a graph one element at a time. It is the oracle for passes and generated code, never a user's path.
#ifndef FW_GRAPH_INTERPRET_H
#define FW_GRAPH_INTERPRET_H

#include "graph/graph.h"

// Elements in row-major order, whatever strides the graph gives the tensor.
typedef struct {
    fw_dtype dtype;
    int rank;
    int64_t sizes[FW_MAX_RANK], count;
    void *data;
} fw_dense;

typedef struct {
    fw_dense *values;  // For each node. Those that are not live have no data.
    fw_dense *outputs; // For each output, through its window. An integer is an i64 with no dimensions.
    fw_dense *updates; // For each update.
    uint32_t faults;   // The `fw_fault` bits of the checks that failed.
} fw_outcome;

// `inputs[n]` holds the elements of input n in row-major order, and `symbols[n]` is the value of symbol n.
// The outcome lives in the graph's context. Sums of floats are taken in double, and `narrow` always rounds.
//
// Fails with FW_ERROR_INVALID if a map leaves its tensor, and with FW_ERROR_UNSUPPORTED at a live call.
fw_outcome fw_graph_interpret(const fw_graph *graph, const void *const *inputs, const int64_t *symbols);

// What follows is for the interpreters of routines.

// One node at work. Its operands are complete, and its result starts as zeros.
typedef struct {
    const fw_graph *graph;
    const fw_node *node;
    fw_dense *result;
    struct fw_interpreter *run;
} fw_evaluation;

const fw_dense *fw_dense_operand(const fw_evaluation *at, uint32_t position);

static inline fw_scalar fw_dense_load(const fw_dense *tensor, int64_t position) {
    return fw_scalar_load(tensor->dtype, tensor->data, position);
}

static inline void fw_dense_store(const fw_dense *tensor, int64_t position, fw_scalar value) {
    fw_scalar_store(tensor->dtype, tensor->data, position, value);
}

// Between a position in row-major order and an index. The second fails if the index leaves the tensor.
void fw_dense_index(const fw_dense *tensor, int64_t position, int64_t *index);
int64_t fw_dense_position(const fw_evaluation *at, const fw_dense *tensor, const int64_t *index);

// Joins a value to a total by the node's `combine`.
fw_scalar fw_combine(const fw_node *node, fw_scalar total, fw_scalar value);

#endif
