// x = scan COMBINE(a) {: TYPE}
//
// The running `combine` along each row of [R, N].
#include "graph/routines/scan.h"

#include "graph/routine.h"

fw_value fw_scan(fw_graph *graph, fw_op combine, fw_value x, int dim) {
    return fw_along_rows(
        graph, (fw_node){.op = FW_OP_SCAN, .combine = combine, .dtype = fw_dtype_of(graph, x)}, x, dim);
}

static void verify(const fw_verifier *check) {
    fw_require_rows(check);
    fw_require_dtype(check, fw_operand(check, 0), check->node->dtype);
    fw_require_combine(check);
}

static void interpret(const fw_evaluation *at) {
    fw_scalar total = {0};
    for (int64_t i = 0; i < at->result->count; i++) {
        bool starts_row = i % at->result->sizes[1] == 0;
        total =
            fw_combine(at->node, starts_row ? fw_scalar_identity(at->node->combine, at->node->dtype) : total,
                       fw_dense_load(fw_dense_operand(at, 0), i));
        fw_dense_store(at->result, i, total);
    }
}

const fw_definition fw_scan_definition = {
    .verify = verify,
    .interpret = interpret,
    .is_exportable = fw_is_always_exportable,
};
