// Recognizes an RMS norm before a matmul, however its products are ordered and rounded.
#include "passes/rewrite.h"

// Looks through roundings to this type, and widenings from it.
static const fw_node *unrounded(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = fw_node_of(graph, value);
    while ((node->op == FW_OP_CAST || node->op == FW_OP_NARROW) &&
           fw_dtype_of(graph, node->operands[0]) == (node->dtype == dtype ? FW_F32 : dtype) &&
           (node->dtype == dtype || node->dtype == FW_F32)) {
        node = fw_node_of(graph, node->operands[0]);
    }
    return node;
}

// What a value was before it was widened from this type, or FW_NONE.
static fw_value unwidened(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = fw_node_of(graph, value);
    return node->op == FW_OP_CAST && fw_dtype_of(graph, node->operands[0]) == dtype ? node->operands[0]
                                                                                    : FW_NONE;
}

// What a value only repeats, or else itself.
static fw_value before_broadcast(fw_graph *graph, fw_value value) {
    const fw_node *view = fw_node_of(graph, value);
    if (!fw_is_plain_view(view)) {
        return value;
    }
    fw_value base = view->operands[0];
    fw_dims shape = fw_shape_of(graph, base);
    fw_dims index = fw_dims_index(graph->algebra, view->shape);
    int added = view->shape.rank - shape.rank;
    for (int dim = 0; dim < shape.rank; dim++) {
        if (added < 0 || (shape.at[dim] != FW_ONE && (view->map.at[dim] != index.at[added + dim] ||
                                                      shape.at[dim] != view->shape.at[added + dim]))) {
            return value;
        }
    }
    return base;
}

// If a node applies the operator to a value and then a constant, gives the constant and the value's node.
static const fw_node *with_constant(const fw_graph *graph, const fw_node *node, fw_op op, double *constant) {
    if (!node || node->op != op || fw_node_of(graph, node->operands[1])->op != FW_OP_CONSTANT) {
        return NULL;
    }
    *constant = fw_node_of(graph, node->operands[1])->scalar.real;
    return fw_node_of(graph, node->operands[0]);
}

// Whether a value is `1 / sqrt(mean(x * x) + epsilon)` for each row of x, which is this long.
static bool is_inverse_rms(fw_graph *graph, fw_value value, fw_value x, int64_t length, double *epsilon) {
    const fw_node *inverse = fw_node_of(graph, before_broadcast(graph, value));
    if (inverse->op != FW_OP_DIV) {
        return false;
    }
    const fw_node *one = fw_node_of(graph, inverse->operands[0]);
    const fw_node *root = fw_node_of(graph, inverse->operands[1]);
    if (one->op != FW_OP_CONSTANT || one->scalar.real != 1 || root->op != FW_OP_SQRT) {
        return false;
    }
    const fw_node *mean = with_constant(graph, fw_node_of(graph, root->operands[0]), FW_OP_ADD, epsilon);
    bool divides = mean && mean->op == FW_OP_DIV;
    double factor = 0;
    const fw_node *sum = with_constant(graph, mean, divides ? FW_OP_DIV : FW_OP_MUL, &factor);
    if (!sum || (float)factor != (divides ? (float)length : 1 / (float)length) || sum->op != FW_OP_REDUCE ||
        sum->combine != FW_OP_ADD || sum->reduced_dims != 1U << (sum->shape.rank - 1)) {
        return false;
    }
    const fw_node *square = fw_node_of(graph, sum->operands[0]);
    return square->op == FW_OP_MUL && square->operands[0] == x && square->operands[1] == x;
}

bool fw_find_rms_norm(fw_graph *graph, fw_value operand, fw_rms_norm *found) {
    fw_dtype dtype = fw_dtype_of(graph, operand);
    fw_dims shape = fw_shape_of(graph, operand);
    const fw_node *outer = unrounded(graph, fw_before_reshape(graph, operand), dtype);
    int64_t length = 0;
    if (outer->op != FW_OP_MUL || !outer->shape.rank ||
        outer->shape.at[outer->shape.rank - 1] != shape.at[2] ||
        !fw_expr_is_int(graph->algebra, shape.at[2], &length)) {
        return false;
    }
    for (int sides = 0; sides < 4; sides++) { // Either product may have its operands in either order.
        fw_value gain = unwidened(graph, before_broadcast(graph, outer->operands[sides / 2]), dtype);
        const fw_node *inner = unrounded(graph, outer->operands[1 - sides / 2], dtype);
        if (gain == FW_NONE || inner->op != FW_OP_MUL) {
            continue;
        }
        gain = before_broadcast(graph, gain);
        fw_value x = inner->operands[sides % 2];
        fw_value rows = unwidened(graph, x, dtype);
        if (rows != FW_NONE && fw_dims_equal(fw_shape_of(graph, gain), FW_DIMS(shape.at[2])) &&
            is_inverse_rms(graph, inner->operands[1 - sides % 2], x, length, &found->epsilon)) {
            found->rows = fw_reshape(graph, rows, shape);
            found->gain = gain;
            return true;
        }
    }
    return false;
}
