// For deterministic mode. A GPU's threads reach an element that a scatter names twice in any order, so such a
// scatter is rewritten to one whose result that order cannot change.
#include "passes/rewrite.h"

// The row-major position of each element.
static fw_value positions(fw_graph *graph, const fw_node *like, fw_dims shape) {
    fw_dims strides = fw_dense_strides(graph->algebra, shape, fw_row_major());
    return fw_iota(graph, like->device, shape,
                   fw_address(graph->algebra, fw_dims_index(graph->algebra, shape), strides));
}

static fw_value flat(fw_graph *graph, fw_value x) {
    return fw_reshape(graph, x, FW_DIMS(fw_dims_product(graph->algebra, fw_shape_of(graph, x))));
}

// For each of the scatter's values, the element of x at its destination.
static fw_value at_destinations(fw_graph *graph, const fw_node *scatter, fw_value x) {
    return fw_gather(graph, x, fw_shape_of(graph, scatter->operands[1]), scatter->map, scatter->operands + 2,
                     scatter->operand_count - 2);
}

// Every value is replaced by the last one that has its destination, so they all write the same.
static fw_value let_last_win(fw_graph *graph, const fw_node *node) {
    const fw_value *indices = node->operands + 2;
    uint32_t count = node->operand_count - 2;
    fw_value zeros = fw_constant(graph, FW_I64, node->device, node->shape, (fw_scalar){0});
    fw_value own = positions(graph, node, fw_shape_of(graph, node->operands[1]));
    fw_value last = fw_scatter(graph, FW_OP_MAX, zeros, own, node->map, indices, count);
    fw_value values =
        fw_gather(graph, flat(graph, node->operands[1]), fw_shape_of(graph, own),
                  FW_DIMS(fw_indirect(graph, 0, fw_dims_product(graph->algebra, fw_shape_of(graph, own)))),
                  (fw_value[]){at_destinations(graph, node, last)}, 1);
    return fw_scatter(graph, FW_OP_NONE, node->operands[0], values, node->map, indices, count);
}

// Any scatter is one of rows with one element each.
static fw_value sort_elements(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_expr count = fw_dims_product(graph->algebra, node->shape);
    if (count == FW_ONE) {
        fw_value whole = fw_reduce(graph, node->combine, flat(graph, node->operands[1]), 1);
        return fw_binary(graph, node->combine, node->operands[0], fw_reshape(graph, whole, node->shape));
    }
    fw_value keys = at_destinations(graph, node, positions(graph, node, node->shape));
    fw_value operands[] = {flat(graph, node->operands[0]), flat(graph, node->operands[1]), flat(graph, keys)};
    fw_node by_element = *node;
    by_element.shape = FW_DIMS(count);
    by_element.map = FW_DIMS(fw_indirect(graph, 0, count));
    by_element.operands = operands;
    by_element.operand_count = FW_COUNT(operands);
    fw_value sorted = fw_sort_rows(at, &by_element);
    return sorted == FW_NONE ? FW_NONE : fw_reshape(graph, sorted, node->shape);
}

fw_value fw_order_scatter(const fw_rewriter *at, const fw_node *node) {
    if (node->op != FW_OP_SCATTER || node->device == FW_CPU || (node->combine && !fw_is_float(node->dtype)) ||
        fw_is_empty(fw_shape_of(at->graph, node->operands[1])) ||
        !fw_colliding_dims(at->graph->algebra, node,
                           fw_dims_index(at->graph->algebra, fw_shape_of(at->graph, node->operands[1])))) {
        return FW_NONE;
    }
    if (!node->combine) {
        return let_last_win(at->graph, node);
    }
    fw_value sorted = fw_sort_rows(at, node);
    return sorted == FW_NONE ? sort_elements(at, node) : sorted;
}
