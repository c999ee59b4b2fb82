// Propagates memory orders forward from the inputs. A view permutes the order of its base, and a pointwise
// operator or a reduction takes that of its first operand that has one. So the results of a channels-last
// input stay channels-last.
#include "graph/orders.h"

#include "graph/routine.h"

bool fw_order_of_address(fw_algebra *algebra, fw_expr address, fw_dims shape, fw_order *order) {
    fw_dims index = fw_dims_index(algebra, shape);
    if (fw_expr_variables(algebra, address) != fw_dims_variables(algebra, index)) {
        return false;
    }
    fw_dims middle = {.rank = shape.rank}; // At the edges an index may be clamped.
    for (int dim = 0; fw_expr_cost(algebra, address) && dim < shape.rank; dim++) {
        middle.at[dim] = fw_expr_int(algebra, FW_MAX(fw_expr_hint(algebra, shape.at[dim]) - 1, 0) / 2);
    }
    int64_t start =
        fw_expr_hint(algebra, fw_expr_substitute(algebra, address, middle.at, (uint32_t)shape.rank));
    int64_t steps[FW_MAX_RANK];
    for (int dim = 0; dim < shape.rank; dim++) {
        fw_dims next = fw_dims_with(middle, dim, fw_expr_offset(algebra, middle.at[dim], 1));
        steps[dim] =
            fw_expr_hint(algebra, fw_expr_substitute(algebra, address, next.at, (uint32_t)shape.rank)) -
            start;
        if (steps[dim] <= 0 && index.at[dim] != FW_ZERO) {
            return false;
        }
    }
    *order = fw_order_by(steps, shape.rank);
    return true;
}

fw_order *fw_natural_orders(const fw_graph *graph) {
    fw_algebra *algebra = graph->algebra;
    fw_order *orders = FW_NEW(graph->context, fw_order, graph->nodes.count);
    bool *is_known = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        orders[value] = fw_row_major();
        if (node->op == FW_OP_INPUT || node->op == FW_OP_RESULT || node->op == FW_OP_PIN) {
            is_known[value] = fw_is_dense(algebra, node->shape, node->strides, &orders[value]);
            orders[value] = is_known[value] ? orders[value] : fw_row_major();
        } else if (fw_is_plain_view(node) && is_known[node->operands[0]]) {
            fw_dims strides =
                fw_dense_strides(algebra, fw_shape_of(graph, node->operands[0]), orders[node->operands[0]]);
            is_known[value] = fw_order_of_address(algebra, fw_address(algebra, node->map, strides),
                                                  node->shape, &orders[value]);
        } else if (fw_is_pointwise(node->op) || node->op == FW_OP_REDUCE) {
            for (uint32_t i = 0; i < node->operand_count && !is_known[value]; i++) {
                is_known[value] = is_known[node->operands[i]];
                orders[value] = orders[node->operands[i]];
            }
        } else if (node->op == FW_OP_CHOICE) {
            // The last form is the library's, which has a layout of its own. A guard seldom picks that one.
            fw_value form =
                node->operands[graph->choices.at[node->choice].is_guarded ? 0 : node->operand_count - 1];
            is_known[value] = is_known[form];
            orders[value] = orders[form];
        } else if (fw_definition_of(node->op)->result_order) {
            is_known[value] = true;
            orders[value] = *fw_definition_of(node->op)->result_order;
        } else {
            // A whole that routines write piece by piece lies as they do.
            bool is_piece = node->op == FW_OP_SCATTER && node->is_piece;
            is_known[value] = fw_is_routine(is_piece ? fw_node_of(graph, node->operands[1])->op : node->op);
        }
    }
    return orders;
}
