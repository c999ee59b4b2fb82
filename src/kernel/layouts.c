// The first stage of scheduling: gives a place (a buffer, strides and an offset) to each value whose layout
// something dictates. The host dictates those of inputs, results and pins, a scatter writes over its base,
// and a routine reads only certain strides.
//
// Each demand is passed back through views to the value that is computed, so that no copy is needed. Where it
// cannot be met, jobs.c adds the copy.
#include "graph/build.h"
#include "graph/orders.h"
#include "graph/routine.h"
#include "kernel/stages.h"

uint32_t fw_add_buffer(fw_schedule *schedule, fw_buffer_kind kind, const fw_node *node, fw_dims shape,
                       fw_dims strides) {
    fw_order order;
    fw_expr elements = fw_is_dense(schedule->algebra, shape, strides, &order)
                           ? fw_dims_product(schedule->algebra, shape)
                           : fw_span(schedule->algebra, shape, strides);
    FW_PUSH(schedule->context, schedule->buffers,
            (fw_buffer){.kind = kind, .node = node, .elements = elements});
    return schedule->buffers.count - 1;
}

fw_place fw_add_temporary(fw_schedule *schedule, const fw_node *node, fw_dims strides) {
    return (fw_place){fw_add_buffer(schedule, FW_BUFFER_TEMPORARY, node, node->shape, strides), strides,
                      FW_ZERO};
}

fw_place fw_add_row(fw_schedule *schedule, const fw_node *node) {
    fw_dims strides = {.rank = node->shape.rank};
    strides.at[FW_MAX(strides.rank - 1, 0)] = FW_ONE;
    return (fw_place){fw_add_buffer(schedule, FW_BUFFER_ROW, node, node->shape, strides), strides, FW_ZERO};
}

// The place of a view whose base has these strides, if the view is strided too.
static fw_place view_place(fw_algebra *algebra, const fw_node *view, fw_place base) {
    fw_place place = {base.buffer, view->shape, fw_address(algebra, view->map, base.strides)};
    for (int dim = 0; dim < view->shape.rank; dim++) {
        if (!fw_expr_linear(algebra, place.offset, (uint32_t)dim, &place.strides.at[dim], &place.offset) ||
            fw_expr_variables(algebra, place.strides.at[dim]) ||
            !fw_expr_proves_le(algebra, FW_ZERO, place.strides.at[dim])) {
            return (fw_place){.buffer = FW_NONE};
        }
    }
    place.offset = fw_expr_add(algebra, place.offset, base.offset);
    return place;
}

fw_place fw_find_place(const fw_schedule *schedule, fw_value value) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    if (schedule->places[value].buffer != FW_NONE || !fw_is_plain_view(node)) {
        return schedule->places[value];
    }
    fw_place base = schedule->places[node->operands[0]];
    return base.buffer == FW_NONE ? base : view_place(schedule->algebra, node, base);
}

bool fw_suits_routine(const fw_schedule *schedule, const fw_node *node, uint32_t position,
                      const fw_place *place) {
    return place->buffer != FW_NONE && fw_allows_strides(schedule->graph, node, position, place->strides);
}

fw_dims fw_routine_strides(const fw_schedule *schedule, const fw_node *node) {
    const fw_order *order = fw_definition_of(node->op)->result_order;
    return fw_dense_strides(schedule->algebra, node->shape, order ? *order : fw_row_major());
}

// Finds the strides of a view's base under which the view has the given dense ones.
static bool strides_of_base(const fw_schedule *schedule, const fw_node *view, fw_dims *strides) {
    fw_algebra *algebra = schedule->algebra;
    fw_dims shape = fw_shape_of(schedule->graph, view->operands[0]);
    if (fw_dims_product(algebra, shape) != fw_dims_product(algebra, view->shape)) {
        return false;
    }
    int64_t keys[FW_MAX_RANK] = {0};
    for (int dim = 0; dim < shape.rank; dim++) {
        for (uint64_t used = fw_expr_variables(algebra, view->map.at[dim]); used; used &= used - 1) {
            keys[dim] = FW_MAX(keys[dim], fw_expr_hint(algebra, strides->at[__builtin_ctzll(used)]));
        }
    }
    fw_expr wanted = fw_address(algebra, fw_dims_index(algebra, view->shape), *strides);
    *strides = fw_dense_strides(algebra, shape, fw_order_by(keys, shape.rank));
    return fw_address(algebra, view->map, *strides) == wanted;
}

// Has a value computed right into a place, unless it already has one or cannot go there.
static bool compute_into(fw_schedule *schedule, fw_value value, fw_place place) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    if (fw_is_plain_view(node)) {
        return strides_of_base(schedule, node, &place.strides) &&
               compute_into(schedule, node->operands[0], place);
    }
    bool is_leaf = fw_op_is(node->op, FW_GENERATED); // Better computed than loaded.
    bool is_fixed = fw_is_routine(node->op) || node->op == FW_OP_TRANSFER;
    if (is_leaf || schedule->places[value].buffer != FW_NONE ||
        (is_fixed && !fw_suits_routine(schedule, node, 0, &place))) {
        return false;
    }
    schedule->places[value] = place;
    return true;
}

// Whether a scatter ends a concatenation, all of whose pieces go straight into its place.
static bool is_concatenation(const fw_graph *graph, const fw_node *node, const uint32_t *users) {
    enum { MOST_PIECES = 8 };
    for (int n = 0; n <= MOST_PIECES && node->op == FW_OP_SCATTER && node->is_piece; n++) {
        fw_value below = node->operands[0];
        node = fw_node_of(graph, below);
        if (node->op == FW_OP_UNDEFINED || users[below] != 1) {
            return node->op == FW_OP_UNDEFINED;
        }
    }
    return false;
}

// Has a routine or another concatenation write its piece of a whole right there, if no copy of the earlier
// pieces will overwrite it.
static void place_piece(fw_schedule *schedule, fw_value value, const uint32_t *users) {
    const fw_graph *graph = schedule->graph;
    fw_algebra *algebra = schedule->algebra;
    const fw_node *node = fw_node_of(graph, value);
    const fw_node *piece = fw_node_of(graph, node->operands[1]);
    fw_value base = fw_is_plain_view(piece) ? piece->operands[0] : node->operands[1];
    const fw_node *writer = fw_node_of(graph, base);
    const fw_definition *routine = fw_definition_of(writer->op);
    bool writes_pieces = routine->writes_pieces ? routine->writes_pieces(graph, writer)
                                                : is_concatenation(graph, piece, users);
    fw_dims strides = fw_dense_strides(algebra, piece->shape, fw_row_major());
    if (!writes_pieces || !is_concatenation(graph, node, users) || users[base] != 1 ||
        users[node->operands[1]] != 1 || (piece != writer && !strides_of_base(schedule, piece, &strides))) {
        return;
    }
    fw_expr position = fw_address(algebra, fw_dims_index(algebra, writer->shape), strides);
    fw_dims index = fw_unflatten(algebra, position, piece->shape, fw_row_major());
    fw_node window = {.shape = writer->shape,
                      .map = fw_dims_substitute(algebra, node->map, index.at, (uint32_t)index.rank)};
    compute_into(schedule, base, view_place(algebra, &window, schedule->places[value]));
}

// A scatter writes over its base unless something else reads that too. If those are only earlier views of a
// small part, they are stored, so that a write costs what it writes and not a copy of the whole.
static void store_views_before_writes(fw_schedule *schedule, uint32_t *users) {
    enum { SMALL_PART = 4 };
    const fw_graph *graph = schedule->graph;
    uint32_t *views = FW_NEW(schedule->context, uint32_t, graph->nodes.count);
    double *viewed = FW_NEW(schedule->context, double, graph->nodes.count);
    bool *is_overwritten = FW_NEW(schedule->context, bool, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        fw_value base = node->operand_count ? node->operands[0] : FW_NONE;
        if (node->op == FW_OP_VIEW) {
            views[base]++;
            viewed[base] += (double)fw_count_of(graph, value);
        } else if (node->op == FW_OP_SCATTER &&
                   schedule->settings->traits[node->device]->stores_small_views && views[base] &&
                   views[base] + 1 == users[base] &&
                   viewed[base] * SMALL_PART <= (double)fw_count_of(graph, base)) {
            is_overwritten[base] = true;
            users[base] = 1;
        }
    }
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        if (node->op == FW_OP_VIEW && is_overwritten[node->operands[0]] &&
            schedule->places[value].buffer == FW_NONE) {
            schedule->places[value] = fw_add_temporary(
                schedule, node, fw_dense_strides(schedule->algebra, node->shape, fw_row_major()));
        }
    }
}

static void place_scatter(fw_schedule *schedule, fw_value value, const uint32_t *users) {
    const fw_graph *graph = schedule->graph;
    const fw_node *node = fw_node_of(graph, value);
    fw_value base = node->operands[0];
    if (schedule->places[value].buffer == FW_NONE) {
        fw_order order = fw_row_major();
        if (schedule->places[base].buffer != FW_NONE) {
            fw_is_dense(schedule->algebra, node->shape, schedule->places[base].strides, &order);
        }
        schedule->places[value] =
            fw_add_temporary(schedule, node, fw_dense_strides(schedule->algebra, node->shape, order));
    }
    bool is_private = users[base] == 1;
    for (fw_value below = base; fw_is_plain_view(fw_node_of(graph, below));) {
        below = fw_node_of(graph, below)->operands[0];
        is_private = is_private && users[below] == 1;
    }
    if (is_private) {
        compute_into(schedule, base, schedule->places[value]);
    }
    if (node->is_piece) {
        place_piece(schedule, value, users);
    }
}

// Stores what an operand of a routine is a view of, if the routine can then read it as it lies.
static void place_operand(fw_schedule *schedule, const fw_order *natural, const fw_node *routine,
                          uint32_t position) {
    fw_algebra *algebra = schedule->algebra;
    fw_value value = routine->operands[position];
    const fw_node *node = fw_node_of(schedule->graph, value);
    fw_value base = fw_is_plain_view(node) ? node->operands[0] : value;
    const fw_node *stored = fw_node_of(schedule->graph, base);
    bool is_adaptable_routine = fw_definition_of(stored->op)->result_order;
    if (schedule->places[base].buffer != FW_NONE || fw_inlines_operand(routine, position) ||
        !(fw_is_inlinable(stored) || stored->op == FW_OP_REDUCE || is_adaptable_routine)) {
        return;
    }
    fw_dims choices[] = {fw_dense_strides(algebra, stored->shape, natural[base]),
                         fw_dense_strides(algebra, node->shape, fw_operand_order(routine, position)),
                         fw_dense_strides(algebra, stored->shape, fw_row_major())};
    if (base != value && !strides_of_base(schedule, node, &choices[1])) {
        choices[1] = choices[2];
    }
    for (size_t n = 0; n < FW_COUNT(choices); n++) {
        fw_place place = {0, choices[n], FW_ZERO};
        fw_place seen = base == value ? place : view_place(algebra, node, place);
        if (fw_suits_routine(schedule, routine, position + 1, &seen) &&
            (!is_adaptable_routine || fw_suits_routine(schedule, stored, 0, &place))) {
            schedule->places[base] = fw_add_temporary(schedule, stored, place.strides);
            return;
        }
    }
}

static void place_host_tensors(fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        if (fw_op_is(node->op, FW_STRIDED)) {
            fw_buffer_kind kind = node->op == FW_OP_RESULT ? FW_BUFFER_RESULT : FW_BUFFER_PIN;
            kind = node->op == FW_OP_INPUT ? FW_BUFFER_INPUT : kind;
            kind = node->op == FW_OP_PIN && node->pin == FW_INNER_PIN ? FW_BUFFER_TEMPORARY : kind;
            schedule->places[value] = (fw_place){
                fw_add_buffer(schedule, kind, node, node->shape, node->strides), node->strides, FW_ZERO};
        }
        if (node->op == FW_OP_PARAMETER) {
            schedule->places[value] = fw_add_row(schedule, node);
        }
        if (node->op == FW_OP_INPUT) {
            schedule->input_buffers[node->input] = schedule->places[value].buffer;
        }
    }
}

void fw_assign_layouts(fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    uint32_t *users = FW_NEW(schedule->context, uint32_t, graph->nodes.count);
    const fw_order *natural = fw_natural_orders(graph);
    place_host_tensors(schedule);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        const fw_update *update = &graph->updates.at[n];
        const fw_node *node = fw_node_of(graph, update->value);
        fw_order order;
        users[update->value]++;
        if (fw_is_dense(schedule->algebra, node->shape, update->strides, &order)) {
            compute_into(schedule, update->value, fw_add_temporary(schedule, node, update->strides));
        }
    }
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            users[node->operands[i]]++;
        }
        if (node->op == FW_OP_PIN) {
            compute_into(schedule, node->operands[0], schedule->places[value]);
        }
    }
    store_views_before_writes(schedule, users);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        if (node->op == FW_OP_SCATTER) {
            place_scatter(schedule, value, users);
        }
        for (uint32_t i = 0;
             (fw_is_routine(node->op) || node->op == FW_OP_TRANSFER) && i < node->operand_count; i++) {
            place_operand(schedule, natural, node, i);
        }
    }
}
