#include "passes/rewrite.h"

fw_value fw_decompose_convolution(fw_graph *graph, const fw_node *node) {
    fw_algebra *algebra = graph->algebra;
    fw_value image = node->operands[0];
    fw_dims pixels = fw_shape_of(graph, image);
    fw_dims weights = fw_shape_of(graph, node->operands[1]);
    const fw_expr *out = node->shape.at;
    fw_expr groups = fw_expr_div(algebra, pixels.at[3], weights.at[2]);
    fw_expr filters = fw_expr_div(algebra, out[3], groups);
    fw_dims shape = FW_DIMS(groups, out[0], out[1], out[2], weights.at[0], weights.at[1], weights.at[2]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_dims map =
        FW_DIMS(index.at[1], 0, 0,
                fw_expr_add(algebra, fw_expr_mul(algebra, index.at[0], weights.at[2]), index.at[6]));
    fw_value is_inside = fw_constant(graph, FW_BOOL, node->device, shape, (fw_scalar){.integer = 1});
    for (int dim = 0; dim < 2; dim++) {
        const fw_expr *window = node->window.at + dim;
        fw_expr place =
            fw_expr_add(algebra, fw_expr_mul(algebra, index.at[2 + dim], window[FW_WINDOW_STRIDE]),
                        fw_expr_mul(algebra, index.at[4 + dim], window[FW_WINDOW_DILATION]));
        place = fw_expr_sub(algebra, place, window[FW_WINDOW_PADDING]);
        map.at[1 + dim] = fw_expr_min(algebra, fw_expr_max(algebra, place, FW_ZERO),
                                      fw_expr_offset(algebra, pixels.at[1 + dim], -1));
        is_inside = fw_binary(graph, FW_OP_AND, is_inside,
                              fw_binary(graph, FW_OP_EQ, fw_iota(graph, node->device, shape, place),
                                        fw_iota(graph, node->device, shape, map.at[1 + dim])));
    }
    fw_value windows =
        fw_select(graph, is_inside, fw_view(graph, image, shape, map), fw_real(graph, image, 0));
    fw_expr rows = fw_dims_product(algebra, fw_dims_range(shape, 1, 4));
    fw_expr depth = fw_dims_product(algebra, fw_dims_range(shape, 4, 7));
    fw_value matrices =
        fw_transpose(graph, fw_reshape(graph, node->operands[1], FW_DIMS(depth, groups, filters)), 0, 1);
    fw_value product =
        fw_matmul(graph, fw_reshape(graph, windows, FW_DIMS(groups, rows, depth)), matrices, FW_NONE, 0);
    product = fw_reshape(graph, fw_transpose(graph, product, 0, 1), node->shape);
    return node->operand_count > 2 ? fw_binary(graph, FW_OP_ADD, product, node->operands[2]) : product;
}
