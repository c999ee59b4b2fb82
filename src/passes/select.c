// Asks the target of each device how it wants an operator computed. It keeps one operand of each `choice`,
// and turns short concatenations into selects where the target likes those better.
//
// An answer may rest on the hint of a symbolic size. The target then notes a condition on the sizes
// (`fw_decide_le`), and a run that breaks it gets another program (runtime/program.h).
#include "graph/orders.h"
#include "passes/rewrite.h"

// Gives each guarded choice that lacks them its `slow_elements`, from the nodes that come from the same call.
static const fw_choice *with_slow_paths(const fw_graph *graph, const bool *live,
                                        const fw_settings *settings) {
    fw_choice *choices =
        fw_duplicate(graph->context, graph->choices.at, graph->choices.count, sizeof *choices);
    uint32_t *of_origins = fw_ids_none(graph->context, graph->origins.count);
    const fw_order *orders = NULL;
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        if (!live[value] || node->origin == FW_NONE || fw_op_is(node->op, FW_FROM_HOST)) {
            continue;
        }
        uint32_t *number = &of_origins[node->origin];
        const fw_traits *traits = settings->traits[node->device];
        if (node->op == FW_OP_CHOICE && choices[node->choice].is_guarded) {
            *number = choices[node->choice].slow_elements == FW_ZERO ? node->choice : FW_NONE;
            orders = orders ? orders : fw_natural_orders(graph);
        } else if (*number != FW_NONE && traits->is_slow && traits->is_slow(traits, graph, node, orders)) {
            fw_value work = node->op == FW_OP_SCATTER ? node->operands[1] : value;
            fw_expr *total = &choices[*number].slow_elements;
            *total = fw_expr_add(graph->algebra, *total,
                                 fw_dims_product(graph->algebra, fw_shape_of(graph, work)));
        }
    }
    return choices;
}

// The operand that the target wants, or FW_NONE if that depends on a symbol and must stay open.
static uint32_t ask(const fw_graph *graph, const fw_choice *choice, const fw_settings *settings,
                    bool leaves_open) {
    const fw_traits *traits = settings->traits[choice->device];
    fw_ids *conditions = fw_size_conditions(graph->algebra);
    uint32_t earlier = conditions->count;
    uint32_t position = fw_form_position(choice, traits->choose(traits, graph->algebra, choice));
    if (leaves_open && conditions->count > earlier) {
        conditions->count = earlier;
        return FW_NONE;
    }
    return position == FW_NONE ? 0 : position;
}

// If the library makes the tensor that an output shows, the caller gets that very tensor, and no copy of it.
static void return_library_result(const fw_graph *graph, fw_output *output) {
    const fw_node *pin = fw_node_of(graph, output->value);
    const fw_node *source = fw_node_of(graph, pin->operands[0]);
    while (fw_is_plain_view(source)) {
        source = fw_node_of(graph, source->operands[0]);
    }
    if (source->op == FW_OP_CHOICE && source->operand_count > 1) {
        return;
    }
    output->shows_choice = false;
    const fw_node *result = source->op == FW_OP_CHOICE ? fw_node_of(graph, source->operands[0]) : NULL;
    if (!result || result->op != FW_OP_RESULT || result->origin != source->origin) {
        return; // Fatwood's own form, which may also have simplified to the result of an earlier operator.
    }
    if (!output->window.is_view) {
        bool is_whole =
            fw_dims_equal(pin->shape, result->shape) && fw_dims_equal(pin->strides, result->strides);
        output->window = (fw_window){!is_whole, pin->shape, pin->strides, FW_ZERO, 0};
    }
    output->value = source->operands[0];
}

// The same nodes, but each choice that has been made has only the operand that was chosen.
static fw_graph *with_answers(const fw_graph *graph, const fw_settings *settings, bool leaves_open) {
    const bool *live = fw_graph_live(graph);
    const fw_choice *choices = with_slow_paths(graph, live, settings);
    fw_graph *answered = fw_duplicate(graph->context, graph, 1, sizeof *graph);
    FW_MOVE(graph->context, answered->nodes);
    FW_MOVE(graph->context, answered->outputs);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        fw_node *node = &answered->nodes.at[value];
        uint32_t position = node->op == FW_OP_CHOICE && live[value]
                                ? ask(graph, &choices[node->choice], settings, leaves_open)
                                : FW_NONE;
        if (position != FW_NONE) {
            node->operands += position;
            node->operand_count = 1;
        }
    }
    for (uint32_t n = 0; n < answered->outputs.count; n++) {
        if (answered->outputs.at[n].shows_choice) {
            return_library_result(answered, &answered->outputs.at[n]);
        }
    }
    return answered;
}

// The pieces of the concatenation that ends with this scatter, if there are only a few. Returns how many.
static uint32_t find_pieces(fw_graph *graph, const fw_node *last, int dim, fw_value *pieces) {
    fw_algebra *algebra = graph->algebra;
    fw_expr end = last->shape.at[dim];
    uint32_t count = 0;
    const fw_node *node = last;
    for (; node->op == FW_OP_SCATTER; node = fw_node_of(graph, node->operands[0])) {
        fw_dims shape = fw_shape_of(graph, node->operands[1]);
        if (!node->is_piece || count == FW_MOST_SELECTED_PIECES || shape.rank != last->shape.rank ||
            !fw_dims_equal(shape, fw_dims_with(last->shape, dim, shape.at[dim])) ||
            !fw_expr_proves_le(algebra, FW_ONE, shape.at[dim])) {
            return 0;
        }
        fw_dims map = fw_dims_index(algebra, shape);
        end = fw_expr_sub(algebra, end, shape.at[dim]);
        if (!fw_dims_equal(node->map, fw_dims_with(map, dim, fw_expr_add(algebra, map.at[dim], end)))) {
            return 0;
        }
        for (uint32_t n = count++; n > 0; n--) {
            pieces[n] = pieces[n - 1];
        }
        pieces[0] = node->operands[1];
    }
    return node->op == FW_OP_UNDEFINED && end == FW_ZERO ? count : 0;
}

// Two halves of the last dimension, as in a rotary embedding, are selected whatever their size.
static fw_value select_pieces(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_SCATTER || !node->is_piece || !at->traits->selected_elements) {
        return FW_NONE;
    }
    fw_dims piece = fw_shape_of(graph, node->operands[1]);
    int dim = 0;
    while (dim < piece.rank && dim < node->shape.rank && piece.at[dim] == node->shape.at[dim]) {
        dim++;
    }
    fw_value pieces[FW_MOST_SELECTED_PIECES];
    uint32_t count = dim < node->shape.rank ? find_pieces(graph, node, dim, pieces) : 0;
    bool has_halves =
        count == 2 && dim == piece.rank - 1 && fw_shape_of(graph, pieces[0]).at[dim] == piece.at[dim];
    bool is_small = fw_dims_hint(graph->algebra, node->shape) <= at->traits->selected_elements;
    return count && (has_halves || is_small) ? fw_select_pieces(graph, pieces, count, node->shape, dim)
                                             : FW_NONE;
}

const fw_graph *fw_select_forms(const fw_graph *graph, const fw_settings *settings) {
    return fw_rewrite(with_answers(graph, settings, false), select_pieces, settings);
}

const fw_graph *fw_select_fixed_forms(const fw_graph *graph, const fw_settings *settings) {
    return fw_rewrite(with_answers(graph, settings, true), select_pieces, settings);
}
