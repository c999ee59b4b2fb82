#include "graph/attention.h"

#include <math.h>

static fw_value build_routine(fw_graph *graph, fw_op op, fw_dims shape, const fw_value *operands,
                              uint32_t count, double scale, uint32_t flags) {
    const fw_node *query = fw_node_of(graph, operands[0]);
    return fw_build(graph, (fw_node){.op = op,
                                     .dtype = query->dtype,
                                     .device = query->device,
                                     .flags = flags,
                                     .scale = scale,
                                     .shape = shape,
                                     .operand_count = count,
                                     .operands = operands});
}

// The first of each `count` heads, if those are the same memory, as where a model repeats grouped heads
// itself.
static fw_value without_repeats(fw_graph *graph, fw_value x, int64_t count) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *node = fw_node_of(graph, x);
    fw_expr step = fw_expr_int(algebra, count);
    fw_dims index = fw_dims_index(algebra, node->shape);
    index.at[1] = fw_expr_mul(algebra, fw_expr_div(algebra, index.at[1], step), step);
    if (!fw_is_plain_view(node) ||
        !fw_dims_equal(fw_dims_substitute(algebra, node->map, index.at, (uint32_t)index.rank), node->map)) {
        return FW_NONE;
    }
    fw_dims shape = fw_dims_with(node->shape, 1, fw_expr_div(algebra, node->shape.at[1], step));
    index = fw_dims_index(algebra, shape);
    return fw_view(graph, x, shape, fw_dims_with(index, 1, fw_expr_mul(algebra, index.at[1], step)));
}

fw_value fw_attention(fw_graph *graph, fw_value query, fw_value key, fw_value value, fw_value mask,
                      double scale, uint32_t flags) {
    int64_t heads = 0;
    fw_expr_is_int(graph->algebra, fw_shape_of(graph, key).at[1], &heads);
    for (int64_t count = heads; count > 1; count--) {
        fw_value keys = heads % count ? FW_NONE : without_repeats(graph, key, count);
        fw_value values = keys == FW_NONE ? FW_NONE : without_repeats(graph, value, count);
        if (values != FW_NONE) {
            return fw_attention(graph, query, keys, values, mask, scale, flags);
        }
    }
    fw_dims shape = fw_dims_with(fw_shape_of(graph, query), 3, fw_shape_of(graph, value).at[3]);
    fw_value operands[] = {query, key, value, mask};
    return build_routine(graph, FW_OP_ATTENTION, shape, operands, 3 + (mask != FW_NONE), scale, flags);
}

void fw_attention_gradients(fw_graph *graph, const fw_value operands[5], double scale, uint32_t flags,
                            fw_value gradients[3]) {
    fw_algebra *algebra = graph->algebra;
    fw_expr heads = fw_shape_of(graph, operands[0]).at[1];
    fw_expr starts[4] = {FW_ZERO};
    for (int n = 0; n < 3; n++) {
        starts[n + 1] =
            fw_expr_add(algebra, starts[n],
                        fw_dims_product(algebra, fw_dims_with(fw_shape_of(graph, operands[n]), 1, heads)));
    }
    fw_value flat = build_routine(graph, FW_OP_ATTENTION_GRADIENT, FW_DIMS(starts[3]), operands,
                                  4 + (operands[4] != FW_NONE), scale, flags);
    for (int n = 0; n < 3; n++) {
        fw_dims own = fw_shape_of(graph, operands[n]);
        fw_dims shape =
            FW_DIMS(own.at[0], own.at[1], fw_expr_div(algebra, heads, own.at[1]), own.at[2], own.at[3]);
        fw_expr address = fw_address(algebra, fw_dims_index(algebra, shape),
                                     fw_dense_strides(algebra, shape, (fw_order){{0, 3, 1, 2, 4}}));
        fw_value each = fw_view(graph, flat, shape, FW_DIMS(fw_expr_add(algebra, starts[n], address)));
        gradients[n] =
            fw_reshape(graph, shape.at[2] == FW_ONE ? each : fw_reduce(graph, FW_OP_ADD, each, 1U << 2), own);
    }
}

fw_value fw_matmul_heads(fw_graph *graph, fw_value a, fw_value b) {
    fw_algebra *algebra = graph->algebra;
    fw_dims left = fw_shape_of(graph, a);
    fw_dims right = fw_shape_of(graph, b);
    fw_expr batch = fw_expr_mul(algebra, right.at[0], right.at[1]);
    fw_expr rows = fw_expr_mul(algebra, fw_expr_div(algebra, left.at[1], right.at[1]), left.at[2]);
    a = fw_reshape(graph, a, FW_DIMS(batch, rows, left.at[3]));
    b = fw_reshape(graph, b, FW_DIMS(batch, right.at[2], right.at[3]));
    return fw_reshape(graph, fw_matmul(graph, a, b, FW_NONE, 0), fw_dims_with(left, 3, right.at[3]));
}

fw_value fw_attention_scores(fw_graph *graph, fw_value query, fw_value key, fw_value mask, double scale,
                             uint32_t flags) {
    fw_value scores =
        fw_matmul_heads(graph, fw_widen(graph, query), fw_transpose(graph, fw_widen(graph, key), 2, 3));
    scores = fw_binary(graph, FW_OP_MUL, scores, fw_real(graph, scores, scale));
    fw_value hidden = fw_real(graph, scores, -INFINITY);
    if (mask != FW_NONE) {
        scores = fw_dtype_of(graph, mask) == FW_BOOL
                     ? fw_select(graph, mask, scores, hidden)
                     : fw_binary(graph, FW_OP_ADD, scores, fw_widen(graph, mask));
    }
    if (flags & FW_ATTENTION_CAUSAL) {
        const fw_node *node = fw_node_of(graph, scores);
        fw_dims index = fw_dims_index(graph->algebra, node->shape);
        fw_value sees = fw_binary(graph, FW_OP_LE, fw_iota(graph, node->device, node->shape, index.at[3]),
                                  fw_iota(graph, node->device, node->shape, index.at[2]));
        scores = fw_select(graph, sees, scores, hidden);
    }
    return scores;
}

fw_value fw_attention_weights(fw_graph *graph, fw_value scores) {
    uint32_t keys = 1U << (fw_shape_of(graph, scores).rank - 1);
    fw_value zero = fw_real(graph, scores, 0);
    fw_value peak = fw_reduce(graph, FW_OP_MAX, scores, keys);
    fw_value is_blind = fw_binary(graph, FW_OP_EQ, peak, fw_real(graph, scores, -INFINITY));
    fw_value weights = fw_unary(graph, FW_OP_EXP, fw_binary(graph, FW_OP_SUB, scores, peak));
    weights = fw_binary(graph, FW_OP_DIV, weights, fw_reduce(graph, FW_OP_ADD, weights, keys));
    return fw_select(graph, is_blind, zero, weights);
}
