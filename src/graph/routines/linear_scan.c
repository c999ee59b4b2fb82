// x = linear_scan(a, b) {: TYPE}
//
// All three are f32[R, T, L]. Along the middle dimension, x[0] is b[0], and x[t] is a[t] * x[t - 1] + b[t].
#include "graph/routines/linear_scan.h"

#include "graph/routine.h"

fw_value fw_linear_scan(fw_graph *graph, fw_value factors, fw_value terms, int dim) {
    fw_dims shape = fw_shape_of(graph, terms);
    fw_dims rows = FW_DIMS(fw_dims_product(graph->algebra, fw_dims_range(shape, 0, dim)), shape.at[dim],
                           fw_dims_product(graph->algebra, fw_dims_range(shape, dim + 1, shape.rank)));
    fw_value operands[] = {fw_reshape(graph, factors, rows), fw_reshape(graph, terms, rows)};
    fw_node node = {
        .op = FW_OP_LINEAR_SCAN,
        .dtype = FW_F32,
        .device = fw_node_of(graph, terms)->device,
        .shape = rows,
        .operand_count = FW_COUNT(operands),
        .operands = operands,
    };
    return fw_reshape(graph, fw_build(graph, node), shape);
}

static void verify(const fw_verifier *check) {
    fw_require_operands(check, 2, 2);
    fw_require(check, check->node->shape.rank == 3 && check->node->dtype == FW_F32,
               "it needs three dimensions of f32");
    for (uint32_t n = 0; n < 2; n++) {
        fw_require_shape(check, fw_operand(check, n), check->node->shape);
        fw_require_dtype(check, fw_operand(check, n), FW_F32);
    }
}

static void interpret(const fw_evaluation *at) {
    int64_t lanes = at->result->sizes[2];
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_scalar state = fw_dense_load(fw_dense_operand(at, 1), i);
        if (i / lanes % at->result->sizes[1]) {
            state.real +=
                fw_dense_load(fw_dense_operand(at, 0), i).real * fw_dense_load(at->result, i - lanes).real;
        }
        fw_dense_store(at->result, i, state);
    }
}

const fw_definition fw_linear_scan_definition = {.verify = verify, .interpret = interpret};
