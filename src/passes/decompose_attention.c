// Attention that the target's routine does not cover becomes two matmuls and a softmax.
#include "graph/attention.h"
#include "passes/rewrite.h"

static int64_t width_of(const fw_graph *graph, fw_value x) {
    int64_t width = 0;
    return fw_expr_is_int(graph->algebra, fw_shape_of(graph, x).at[3], &width) ? width : -1;
}

fw_value fw_decompose_attention(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    const fw_value *in = node->operands;
    if (node->op != FW_OP_ATTENTION ||
        (at->traits->has_attention &&
         at->traits->has_attention(node->dtype, fw_expr_hint(graph->algebra, node->shape.at[2]),
                                   width_of(graph, in[1]), width_of(graph, in[2])))) {
        return FW_NONE;
    }
    fw_value mask = node->operand_count > 3 ? in[3] : FW_NONE;
    fw_value scores = fw_attention_scores(graph, in[0], in[1], mask, node->scale, node->flags);
    fw_value weights = fw_narrow(graph, fw_attention_weights(graph, scores), node->dtype);
    return fw_matmul_heads(graph, weights, in[2]);
}
