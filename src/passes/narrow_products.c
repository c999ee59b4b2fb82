// Multiplies large matrices in FP8, with a scale for each row of the left one and each column of the right
// one. The scales are applied afterwards, by whatever kernel reads the product.
#include "passes/rewrite.h"

enum { SHORTEST_SIDE = 512, MULTIPLE = 16 };

// For [1, R, K]. A row of zeros, or one too small for its scale to be normal, gets the least scale.
static fw_value encode_rows(fw_graph *graph, fw_value x, fw_value *scales) {
    x = fw_widen(graph, x);
    fw_value peak = fw_reduce(graph, FW_OP_MAX, fw_unary(graph, FW_OP_ABS, x), 1U << 2);
    *scales = fw_binary(graph, FW_OP_MAX, fw_binary(graph, FW_OP_MUL, peak, fw_real(graph, x, 1.0 / 448)),
                        fw_real(graph, x, 0x1p-126));
    fw_value inverse = fw_binary(graph, FW_OP_DIV, fw_real(graph, x, 1), *scales);
    return fw_cast(graph, fw_unary(graph, FW_OP_E4M3, fw_binary(graph, FW_OP_MUL, x, inverse)), FW_U8);
}

fw_value fw_narrow_product(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    if (node->op != FW_OP_MATMUL || !at->traits->has_fp8 ||
        !fw_is_half(fw_dtype_of(graph, node->operands[0])) || node->shape.at[0] != FW_ONE ||
        node->number & FW_MATMUL_BACKWARD) {
        return FW_NONE;
    }
    fw_expr sides[] = {node->shape.at[1], node->shape.at[2], fw_shape_of(graph, node->operands[0]).at[2]};
    for (int n = 0; n < 3; n++) {
        if (fw_expr_hint(algebra, sides[n]) < SHORTEST_SIDE ||
            (n && fw_expr_mod(algebra, sides[n], fw_expr_int(algebra, MULTIPLE)) != FW_ZERO)) {
            return FW_NONE;
        }
    }
    fw_value scales[2];
    fw_value factors[] = {encode_rows(graph, node->operands[0], &scales[0]),
                          encode_rows(graph, fw_transpose(graph, node->operands[1], 1, 2), &scales[1])};
    factors[1] = fw_transpose(graph, factors[1], 1, 2);
    fw_value sum = fw_widen(graph, fw_build(graph, (fw_node){.op = FW_OP_MATMUL,
                                                             .dtype = FW_BF16,
                                                             .device = node->device,
                                                             .shape = node->shape,
                                                             .operand_count = 2,
                                                             .operands = factors}));
    sum = fw_binary(graph, FW_OP_MUL, fw_binary(graph, FW_OP_MUL, sum, scales[0]),
                    fw_transpose(graph, scales[1], 1, 2));
    if (node->operand_count > 2) {
        sum = fw_binary(graph, FW_OP_ADD, sum, fw_widen(graph, node->operands[2]));
    }
    return fw_narrow(graph, sum, node->dtype);
}
