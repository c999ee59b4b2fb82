// A quantized product that the target's routine is not the quickest for expands its weight, into the
// workspace.
#include "graph/quantized.h"
#include "passes/rewrite.h"

fw_value fw_decompose_quantized(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_QUANTIZED) {
        return FW_NONE;
    }
    fw_quantized weight = fw_weight_of(graph, node);
    int64_t columns = 0;
    bool is_regular = fw_expr_is_int(graph->algebra, weight.rows, NULL) &&
                      fw_expr_is_int(graph->algebra, weight.columns, &columns) &&
                      columns % FW_CODE_RUN == 0 && columns > 0 && columns <= FW_LONGEST_CODE_ROW;
    int64_t rows = fw_expr_hint(graph->algebra, node->shape.at[1]);
    if (is_regular && at->traits->has_quantized &&
        at->traits->has_quantized(node->dtype, node->flags, rows)) {
        return FW_NONE;
    }
    if (is_regular && at->traits->has_quantized && fw_is_half(node->dtype) &&
        at->traits->has_quantized(FW_F32, node->flags, rows)) {
        fw_node wide = *node;
        fw_value *operands =
            fw_duplicate(graph->context, node->operands, node->operand_count, sizeof *operands);
        operands[0] = fw_widen(graph, operands[0]);
        wide.dtype = FW_F32;
        wide.operands = operands;
        return fw_narrow(graph, fw_build(graph, wide), node->dtype);
    }
    fw_value matrix = fw_narrow(graph, fw_dequantize(graph, &weight), node->dtype);
    matrix = fw_reshape(graph, matrix, FW_DIMS(FW_ONE, weight.rows, weight.columns));
    matrix = node->flags & FW_QUANTIZED_UNTRANSPOSED ? matrix : fw_transpose(graph, matrix, 1, 2);
    return fw_matmul(graph, node->operands[0], matrix, FW_NONE,
                     node->flags & (FW_MATMUL_TF32 | FW_MATMUL_BACKWARD));
}
