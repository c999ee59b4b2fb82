// A scatter that joins whole rows, as message passing does, sorts them by their destinations instead. Each
// destination then joins its own rows, in order and without atomics.
#include "passes/rewrite.h"

// A destination takes its rows up to the next multiple of this. Each later run of them is joined beforehand,
// so that a hub is not left to one thread.
enum { RUN = 128, MOST_DESTINATIONS_PER_ROW = 4, DEEPEST_KEY = 6, DEEPEST_ROW = 6, WIDE_ROW = 512 };

typedef struct {
    fw_order of_values, of_result; // Each puts the dimensions that the index concerns first.
    int row_rank;
} arrangement;

static bool arrange(const fw_graph *graph, const fw_node *node, arrangement *found) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *index = fw_node_of(graph, node->operands[2]);
    fw_dims own = fw_dims_index(algebra, index->shape);
    uint64_t of_rows = fw_dims_variables(algebra, fw_is_plain_view(index) ? index->map : own);
    uint64_t followed = 0;
    int columns[FW_MAX_RANK];
    int count = 0;
    bool has_index = false;
    for (int dim = 0; dim < node->shape.rank; dim++) {
        fw_expr place = node->map.at[dim];
        uint64_t used = fw_expr_variables(algebra, place);
        int source = used ? __builtin_ctzll(used) : -1;
        if (!has_index && place == fw_expr_variable(algebra, FW_FIRST_INDIRECT, node->shape.at[dim]) &&
            used) {
            has_index = true;
            found->of_result.at[0] = (uint8_t)dim;
            continue;
        }
        bool follows = source >= 0 && source < own.rank && place == own.at[source] &&
                       index->shape.at[source] == node->shape.at[dim] && !(used & (of_rows | followed));
        if (count + 1 == FW_MAX_RANK || (!follows && (used || node->shape.at[dim] != FW_ONE))) {
            return false;
        }
        followed |= used;
        columns[count++] = source;
        found->of_result.at[count] = (uint8_t)dim;
    }
    for (int dim = 0; dim < own.rank; dim++) {
        if (!(followed >> dim & 1)) {
            found->of_values.at[found->row_rank++] = (uint8_t)dim;
        }
    }
    for (int n = 0, next = found->row_rank; n < count; n++) {
        if (columns[n] >= 0) {
            found->of_values.at[next++] = (uint8_t)columns[n];
        }
    }
    return has_index;
}

// Indices that are checked in different shapes thus become one value, which is sorted once.
static fw_value with_views_first(fw_graph *graph, fw_value value, int depth) {
    const fw_node *view = fw_node_of(graph, value);
    fw_node node = *fw_node_of(graph, fw_is_plain_view(view) ? view->operands[0] : value);
    if (!depth || !fw_is_plain_view(view) || !fw_is_pointwise(node.op)) {
        return value;
    }
    fw_value operands[3];
    for (uint32_t i = 0; i < node.operand_count; i++) {
        operands[i] =
            with_views_first(graph, fw_view(graph, node.operands[i], view->shape, view->map), depth - 1);
    }
    node.operands = operands;
    node.shape = view->shape;
    return fw_build(graph, node);
}

static bool is_gather(const fw_node *node) {
    return node->op == FW_OP_VIEW && !fw_is_plain_view(node);
}

static bool reaches_gather(const fw_graph *graph, fw_value value, int depth) {
    const fw_node *node = fw_node_of(graph, value);
    bool is_open = depth && (fw_is_plain_view(node) || fw_is_pointwise(node->op));
    for (uint32_t i = 0; is_open && i < node->operand_count; i++) {
        if (reaches_gather(graph, node->operands[i], depth - 1)) {
            return true;
        }
    }
    return is_gather(node);
}

// The view of a value whose map takes the rows in `order`, which is [1, E, 1]. It is moved down to what each
// row has only one of, such as its source and its weight, so that those can be put in order beforehand.
static fw_value in_order(fw_graph *graph, fw_value value, fw_dims shape, fw_dims map, fw_value order,
                         int depth) {
    fw_algebra *algebra = graph->algebra;
    fw_node node = *fw_node_of(graph, value);
    uint64_t used = fw_dims_variables(algebra, map);
    if (!(used >> FW_FIRST_INDIRECT)) {
        return fw_view(graph, value, shape, map);
    }
    if (!(used >> 2 & 1)) {
        return fw_broadcast(graph, fw_gather(graph, value, fw_shape_of(graph, order), map, &order, 1), shape);
    }
    bool is_open = depth && (fw_is_plain_view(&node) || reaches_gather(graph, value, depth));
    for (int dim = 0; is_gather(&node) && dim < map.rank;
         dim++) { // Its map has indirect variables of its own.
        is_open = is_open && !(fw_dims_variables(algebra, node.map) >> dim & 1 &&
                               fw_expr_variables(algebra, map.at[dim]) >> FW_FIRST_INDIRECT);
    }
    if (!is_open) {
        return fw_gather(graph, value, shape, map, &order, 1);
    }
    if (node.op == FW_OP_VIEW) {
        node.map = fw_dims_substitute(algebra, node.map, map.at, (uint32_t)map.rank);
    }
    if (fw_is_plain_view(&node)) { // What several columns share, as a head's weight, is computed only once.
        bool is_shared = fw_count_of(graph, node.operands[0]) < fw_count_of(graph, value);
        return in_order(graph, node.operands[0], shape, node.map, order, is_shared ? 0 : depth - 1);
    }
    fw_value operands[1 + FW_MAX_RANK] = {node.operands[0]};
    for (uint32_t i = is_gather(&node); i < node.operand_count; i++) {
        operands[i] = in_order(graph, node.operands[i], shape, map, order, depth - 1);
    }
    node.operands = operands;
    node.shape = shape;
    return fw_build(graph, node);
}

static fw_value join(fw_graph *graph, const fw_node *scatter, fw_value rows, fw_value begin, fw_value end) {
    return fw_build(graph, (fw_node){.op = FW_OP_SEGMENTS,
                                     .combine = scatter->combine,
                                     .dtype = scatter->dtype,
                                     .device = scatter->device,
                                     .shape = FW_DIMS(fw_shape_of(graph, begin).at[0], FW_ONE,
                                                      fw_shape_of(graph, rows).at[2]),
                                     .operand_count = 3,
                                     .operands = (fw_value[]){rows, begin, end}});
}

static fw_value runs_before(fw_graph *graph, fw_value position) {
    fw_value rounded = fw_binary(graph, FW_OP_ADD, position, fw_integer(graph, position, RUN - 1));
    return fw_binary(graph, FW_OP_SHR, rounded, fw_integer(graph, position, __builtin_ctz(RUN)));
}

// `rows` is [1, E, F], and the result [count, 1, F].
static fw_value join_by_keys(fw_graph *graph, const fw_node *scatter, fw_value rows, fw_value keys,
                             fw_expr count) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_shape_of(graph, rows);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr length = shape.at[1];
    fw_value buckets = fw_build(
        graph, (fw_node){.op = FW_OP_BUCKETS,
                         .dtype = FW_I64,
                         .device = scatter->device,
                         .shape = FW_DIMS(fw_expr_offset(algebra, fw_expr_add(algebra, length, count), 1)),
                         .operand_count = 1,
                         .operands = &keys});
    fw_value begin = fw_slice(graph, buckets, 0, length, count);
    fw_value end = fw_slice(graph, buckets, 0, fw_expr_offset(algebra, length, 1), count);
    fw_value order = fw_view(graph, buckets, fw_dims_with(shape, 2, FW_ONE), FW_DIMS(index.at[1]));
    rows = in_order(graph, rows, shape, fw_dims_with(index, 1, fw_indirect(graph, 0, length)), order,
                    DEEPEST_ROW);

    fw_dims runs = FW_DIMS(fw_expr_ceil_div(algebra, length, fw_expr_int(algebra, RUN)));
    fw_expr start = fw_expr_scale(algebra, fw_dims_index(algebra, runs).at[0], RUN);
    fw_value owner = fw_look_up(graph, keys, fw_view(graph, buckets, runs, FW_DIMS(start)));
    fw_value limit = fw_iota(graph, scatter->device, runs, fw_expr_offset(algebra, start, RUN));
    fw_value leading = join(graph, scatter, rows, fw_iota(graph, scatter->device, runs, start),
                            fw_binary(graph, FW_OP_MIN, fw_look_up(graph, end, owner), limit));

    // With as many rows as the values, both parts of a destination fit one kernel.
    fw_expr run = fw_expr_min(algebra, index.at[1], fw_expr_offset(algebra, runs.at[0], -1));
    leading = fw_view(graph, leading, shape, FW_DIMS(run, FW_ZERO, index.at[2]));
    fw_value first_run = runs_before(graph, begin);
    fw_value cut = fw_binary(graph, FW_OP_MUL, first_run, fw_integer(graph, begin, RUN));
    return fw_binary(graph, scatter->combine,
                     join(graph, scatter, rows, begin, fw_binary(graph, FW_OP_MIN, end, cut)),
                     join(graph, scatter, leading, first_run, runs_before(graph, end)));
}

// Single elements are joined where they lie sooner than they are sorted. So that threads can share them, each
// run of them has its own copy of the result. FW_NONE if there are too few for that.
static fw_value join_in_copies(fw_graph *graph, const fw_node *scatter, fw_value elements, fw_value keys,
                               fw_expr count) {
    enum { SHORTEST_RUN = 1 << 14, MOST_COPIES = 64, ELEMENTS_PER_DESTINATION = 2 };
    fw_algebra *algebra = graph->algebra;
    fw_expr length = fw_shape_of(graph, keys).at[0];
    int64_t shortest = FW_MAX(SHORTEST_RUN, ELEMENTS_PER_DESTINATION * fw_expr_hint(algebra, count));
    int64_t copies = FW_MIN(MOST_COPIES, fw_expr_hint(algebra, length) / shortest);
    if (copies < 2) {
        return FW_NONE;
    }
    fw_dims shape = FW_DIMS(fw_expr_int(algebra, copies), count);
    fw_value all = fw_constant(graph, scatter->dtype, scatter->device, shape,
                               fw_scalar_identity(scatter->combine, scatter->dtype));
    fw_expr run = fw_expr_div(algebra, length, shape.at[0]);
    fw_expr covered = fw_expr_mul(algebra, run, shape.at[0]);
    const fw_dims parts[] = {FW_DIMS(shape.at[0], run),
                             FW_DIMS(FW_ONE, fw_expr_mod(algebra, length, shape.at[0]))};
    for (size_t n = 0; n < FW_COUNT(parts); n++) {
        fw_dims index = fw_dims_index(algebra, parts[n]);
        fw_expr place =
            fw_expr_add(algebra, n ? covered : fw_expr_mul(algebra, index.at[0], run), index.at[1]);
        fw_value places = fw_view(graph, keys, parts[n], FW_DIMS(place));
        all = fw_scatter(graph, scatter->combine, all,
                         fw_view(graph, elements, parts[n], FW_DIMS(FW_ZERO, place, FW_ZERO)),
                         FW_DIMS(index.at[0], fw_indirect(graph, 0, count)), &places, 1);
    }
    return fw_reduce(graph, scatter->combine, all, 1);
}

static fw_value sort(const fw_rewriter *at, const fw_node *node, bool only_if_quicker) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    arrangement orders = {0};
    if (node->op != FW_OP_SCATTER || !at->traits->sorts_scatters || !node->combine ||
        node->operand_count != 3 || !fw_is_float(node->dtype) || !arrange(graph, node, &orders)) {
        return FW_NONE;
    }
    fw_value values = fw_permute(graph, node->operands[1], orders.of_values);
    fw_dims shape = fw_shape_of(graph, values);
    fw_dims row_shape = fw_dims_range(shape, 0, orders.row_rank);
    fw_expr length = fw_dims_product(algebra, row_shape);
    fw_expr count = node->shape.at[orders.of_result.at[0]];
    // A few rows of a large tensor are better changed where they lie, unless that would take atomics.
    bool is_new = fw_node_of(graph, node->operands[0])->op != FW_OP_INPUT && node->device != FW_CPU;
    bool is_sparse = fw_expr_hint(algebra, count) > MOST_DESTINATIONS_PER_ROW * fw_expr_hint(algebra, length);
    if (only_if_quicker && (fw_expr_hint(algebra, length) < 2 || (!is_new && is_sparse))) {
        return FW_NONE;
    }
    fw_dims first_column = fw_dims_index(algebra, row_shape);
    while (first_column.rank < shape.rank) {
        first_column = fw_dims_append(algebra, first_column, FW_ZERO);
    }
    fw_value keys =
        fw_view(graph, fw_permute(graph, node->operands[2], orders.of_values), row_shape, first_column);
    fw_expr width = fw_dims_product(algebra, fw_dims_range(shape, orders.row_rank, shape.rank));
    int64_t known = INT64_MAX;
    fw_expr_is_int(algebra, width, &known);
    if (!fw_expr_proves_le(algebra, FW_ONE, width) ||
        (at->traits->widest_segment && known > at->traits->widest_segment)) {
        return FW_NONE;
    }
    values = fw_reshape(graph, values, FW_DIMS(FW_ONE, length, width));
    keys = with_views_first(graph, fw_reshape(graph, keys, FW_DIMS(length)), DEEPEST_KEY);
    // Rows that lie across memory would be read an element at a time. Wide ones give the threads work as they
    // are, so sorting them pays only where several meet.
    bool lie_across =
        known > 1 && fw_source_order(at, at->value).at[node->shape.rank - 1] == orders.of_result.at[0];
    bool are_wide_and_few =
        known >= WIDE_ROW && fw_expr_hint(algebra, length) <= fw_expr_hint(algebra, count);
    if (only_if_quicker && at->traits->joins_scalars && (lie_across || are_wide_and_few)) {
        return FW_NONE;
    }
    bool is_unsorted = only_if_quicker && at->traits->joins_scalars && known == 1;
    fw_value joined = (is_unsorted ? join_in_copies : join_by_keys)(graph, node, values, keys, count);
    if (joined == FW_NONE) {
        return FW_NONE;
    }
    fw_dims turned = node->shape;
    fw_order back = {0};
    for (int dim = 0; dim < turned.rank; dim++) {
        turned.at[dim] = node->shape.at[orders.of_result.at[dim]];
        back.at[orders.of_result.at[dim]] = (uint8_t)dim;
    }
    return fw_binary(graph, node->combine, node->operands[0],
                     fw_permute(graph, fw_reshape(graph, joined, turned), back));
}

fw_value fw_sort_scatter(const fw_rewriter *at, const fw_node *node) {
    return sort(at, node, true);
}

fw_value fw_sort_rows(const fw_rewriter *at, const fw_node *node) {
    return sort(at, node, false);
}
