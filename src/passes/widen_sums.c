// A sum of f32 that may be long accumulates in f64, so that its error does not grow with its length.
#include "passes/rewrite.h"

enum { LONGEST_NARROW_SUM = 8192 };

fw_value fw_widen_sum(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_REDUCE || node->combine != FW_OP_ADD || node->dtype != FW_F32) {
        return FW_NONE;
    }
    fw_dims shape = fw_shape_of(graph, node->operands[0]);
    fw_expr length = FW_ONE;
    for (int dim = 0; dim < shape.rank; dim++) {
        length = fw_expr_mul(graph->algebra, length, node->reduced_dims >> dim & 1 ? shape.at[dim] : FW_ONE);
    }
    if (fw_expr_proves_le(graph->algebra, length, fw_expr_int(graph->algebra, LONGEST_NARROW_SUM))) {
        return FW_NONE;
    }
    fw_value wide = fw_loose_cast(graph, node->operands[0], FW_F64);
    return fw_cast(graph, fw_reduce(graph, FW_OP_ADD, wide, node->reduced_dims), FW_F32);
}
