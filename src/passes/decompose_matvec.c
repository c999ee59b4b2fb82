// A vector times a matrix is bound by memory, so a generated kernel does it as quickly as a library. It then
// takes in the bias and the activation after it, and the other matmuls of that vector.
#include "passes/rewrite.h"

enum { LONGEST = 1 << 15 }; // One team of threads walks the whole vector.

fw_value fw_decompose_matvec(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_MATMUL || !at->traits->decomposes_matvec || node->shape.at[0] != FW_ONE ||
        node->shape.at[1] != FW_ONE ||
        fw_expr_hint(graph->algebra, fw_shape_of(graph, node->operands[0]).at[2]) > LONGEST) {
        return FW_NONE;
    }
    fw_value matrix = fw_widen(graph, fw_transpose(graph, node->operands[1], 1, 2));
    fw_value vector = fw_widen(graph, fw_broadcast(graph, node->operands[0], fw_shape_of(graph, matrix)));
    fw_value sums =
        fw_reshape(graph, fw_reduce(graph, FW_OP_ADD, fw_binary(graph, FW_OP_MUL, matrix, vector), 1U << 2),
                   node->shape);
    sums = node->operand_count > 2 ? fw_binary(graph, FW_OP_ADD, sums, fw_widen(graph, node->operands[2]))
                                   : sums;
    return fw_narrow(graph, sums, node->dtype);
}
