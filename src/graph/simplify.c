// The rewrites that apply as each node is built: constants fold, identities such as `x * 1` vanish, a view of
// a view becomes one view, and work moves in front of a broadcast. Its operands are already simplified, so
// each rewrite looks only a node or two deep.
//
// None changes a value, not even the sign of a zero.
#include "graph/build.h"

#include <math.h>

// Composing views can double an index expression each time, so a costlier one stays as two views.
enum { MAX_COMPOSED_COST = 48 };

static const fw_node *operand(const fw_graph *graph, const fw_node *node, uint32_t position) {
    return fw_node_of(graph, node->operands[position]);
}

static fw_value filled(fw_graph *graph, const fw_node *like, fw_scalar scalar) {
    return fw_constant(graph, like->dtype, like->device, like->shape, scalar);
}

// Whether the node is this constant, where the two zeros of a float differ.
static bool is_number(const fw_node *node, double value) {
    if (node->op != FW_OP_CONSTANT) {
        return false;
    }
    if (!fw_is_float(node->dtype)) {
        return node->scalar.integer == (int64_t)value;
    }
    return node->scalar.real == value && !signbit(node->scalar.real) == !signbit(value);
}

// The index expression that an i64 node holds, or FW_NONE. Large constants could wrap, and spoil a proof.
static fw_expr as_expr(fw_graph *graph, const fw_node *node) {
    if (node->op == FW_OP_CONSTANT && node->dtype == FW_I64 && node->scalar.integer < 1 << 20 &&
        node->scalar.integer > -(1 << 20)) {
        return fw_expr_int(graph->algebra, node->scalar.integer);
    }
    return node->op == FW_OP_IOTA ? node->map.at[0] : FW_NONE;
}

// Keeps arithmetic on positions in the algebra, where a lookup by them can become a plain view.
static fw_value fold_positions(fw_graph *graph, const fw_node *node) {
    fw_algebra *algebra = graph->algebra;
    fw_expr a = as_expr(graph, operand(graph, node, 0));
    fw_expr b = as_expr(graph, operand(graph, node, 1));
    if (a == FW_NONE || b == FW_NONE) {
        return FW_NONE;
    }
    if (node->op == FW_OP_ADD || node->op == FW_OP_SUB) {
        fw_expr sum = (node->op == FW_OP_ADD ? fw_expr_add : fw_expr_sub)(algebra, a, b);
        return fw_iota(graph, node->device, node->shape, sum);
    }
    if (!fw_is_comparison(node->op)) {
        return FW_NONE;
    }
    bool is_below = fw_expr_proves_le(algebra, fw_expr_offset(algebra, a, 1), b);
    bool is_above = fw_expr_proves_le(algebra, fw_expr_offset(algebra, b, 1), a);
    bool holds = false;
    bool fails = false;
    if (node->op == FW_OP_LT || node->op == FW_OP_LE) {
        holds = node->op == FW_OP_LT ? is_below : fw_expr_proves_le(algebra, a, b);
        fails = node->op == FW_OP_LE ? is_above : fw_expr_proves_le(algebra, b, a);
    } else {
        holds = node->op == FW_OP_EQ ? a == b : is_below || is_above;
        fails = node->op == FW_OP_NE ? a == b : is_below || is_above;
    }
    return holds || fails ? filled(graph, node, (fw_scalar){.integer = holds}) : FW_NONE;
}

static fw_value fold_binary(fw_graph *graph, const fw_node *node) {
    for (uint32_t side = 0; side < 2; side++) {
        const fw_node *fixed = operand(graph, node, side);
        bool is_bool = node->dtype == FW_BOOL;
        bool is_neutral = false;
        bool is_decisive = false;
        switch (node->op) {
        case FW_OP_ADD: is_neutral = is_number(fixed, -0.0); break;
        case FW_OP_SUB: is_neutral = side && is_number(fixed, 0); break;
        case FW_OP_MUL: is_neutral = is_number(fixed, 1); break;
        case FW_OP_DIV: is_neutral = side && is_number(fixed, 1); break;
        case FW_OP_AND:
        case FW_OP_OR:
            is_neutral = is_bool && is_number(fixed, node->op == FW_OP_AND);
            is_decisive = is_bool && is_number(fixed, node->op == FW_OP_OR);
            break;
        default: break;
        }
        if (is_neutral || is_decisive) {
            return node->operands[is_neutral ? 1 - side : side];
        }
    }
    const fw_node *divisor = operand(graph, node, 1);
    int exponent = 0;
    if (node->op == FW_OP_DIV && fw_is_float(node->dtype) && divisor->op == FW_OP_CONSTANT &&
        frexp(divisor->scalar.real, &exponent) == 0.5 && exponent > -100 && exponent < 100) {
        fw_value inverse = filled(graph, node, (fw_scalar){.real = 1 / divisor->scalar.real});
        return fw_binary(graph, FW_OP_MUL, node->operands[0], inverse);
    }
    return fold_positions(graph, node);
}

static fw_value fold_cast(fw_graph *graph, const fw_node *node) {
    const fw_node *x = operand(graph, node, 0);
    if (x->dtype == node->dtype) {
        return node->operands[0];
    }
    if (x->op != FW_OP_CAST || operand(graph, x, 0)->dtype != node->dtype) {
        return FW_NONE;
    }
    bool was_exact = node->dtype == FW_BOOL || (fw_is_float(x->dtype) == fw_is_float(node->dtype) &&
                                                fw_dtype_bytes(x->dtype) > fw_dtype_bytes(node->dtype));
    // A cast that the user wrote must round what a `narrow` may have left unrounded.
    bool must_round = node->op == FW_OP_CAST && fw_is_half(node->dtype);
    return was_exact && !must_round ? x->operands[0] : FW_NONE;
}

static fw_value fold_identity(fw_graph *graph, const fw_node *node) {
    const fw_node *x = operand(graph, node, 0);
    switch (node->op) {
    case FW_OP_CAST:
    case FW_OP_NARROW: return fold_cast(graph, node);
    case FW_OP_NEG:
    case FW_OP_NOT: return x->op == node->op ? x->operands[0] : FW_NONE;
    case FW_OP_CHECK: return is_number(x, 1) ? node->operands[1] : FW_NONE;
    case FW_OP_SELECT:
        if (x->op == FW_OP_CONSTANT || node->operands[1] == node->operands[2]) {
            return node->operands[is_number(x, 0) ? 2 : 1];
        }
        return FW_NONE;
    default: return node->operand_count == 2 ? fold_binary(graph, node) : FW_NONE;
    }
}

// Computes before broadcasting, along each dimension in which no operand varies.
static fw_value compute_then_broadcast(fw_graph *graph, const fw_node *node) {
    uint64_t varying = 0;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const fw_node *x = operand(graph, node, i);
        if (x->op != FW_OP_CONSTANT && x->op != FW_OP_IOTA && !fw_is_plain_view(x)) {
            return FW_NONE;
        }
        varying |= fw_dims_variables(graph->algebra, x->map);
    }
    fw_node small = *node;
    for (int dim = 0; dim < node->shape.rank; dim++) {
        if (!(varying >> dim & 1) && fw_expr_proves_le(graph->algebra, FW_ONE, node->shape.at[dim])) {
            small.shape.at[dim] = FW_ONE;
        }
    }
    if (fw_dims_equal(small.shape, node->shape)) {
        return FW_NONE;
    }
    fw_value operands[3];
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_node x = *operand(graph, node, i);
        x.shape = small.shape;
        operands[i] = fw_build(graph, x);
    }
    small.operands = operands;
    return fw_broadcast(graph, fw_build(graph, small), node->shape);
}

static fw_value simplify_pointwise(fw_graph *graph, const fw_node *node) {
    fw_scalar scalars[3];
    bool is_constant = node->op != FW_OP_CHECK;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        is_constant = is_constant && operand(graph, node, i)->op == FW_OP_CONSTANT;
        scalars[i] = operand(graph, node, i)->scalar;
    }
    if (is_constant) {
        fw_dtype from = operand(graph, node, node->operand_count - 1)->dtype;
        return filled(graph, node, fw_scalar_apply(node->op, node->dtype, from, scalars));
    }
    fw_value folded = fold_identity(graph, node);
    return folded != FW_NONE ? folded : compute_then_broadcast(graph, node);
}

// Writes the index operands that are known expressions into the map. The others stay even if the map ignores
// them, since they may hold a check.
static fw_value absorb_indices(fw_graph *graph, const fw_node *node, uint32_t first) {
    fw_node changed = *node;
    fw_value operands[2 + FW_MAX_RANK] = {node->operands[0], node->operands[first - 1]};
    fw_expr values[FW_MAX_VARIABLES];
    changed.operands = operands;
    changed.operand_count = first;
    for (uint32_t n = 0; n < FW_MAX_VARIABLES; n++) {
        values[n] = FW_NONE;
    }
    for (uint32_t k = 0; first + k < node->operand_count; k++) {
        fw_expr known = as_expr(graph, operand(graph, node, first + k));
        if (known == FW_NONE) {
            fw_expr extent = fw_variable_extent(graph->algebra, node->map, FW_FIRST_INDIRECT + k);
            known = fw_indirect(graph, changed.operand_count - first, extent);
            operands[changed.operand_count++] = node->operands[first + k];
        }
        values[FW_FIRST_INDIRECT + k] = known;
    }
    if (changed.operand_count == node->operand_count) {
        return FW_NONE;
    }
    changed.map = fw_dims_substitute(graph->algebra, node->map, values, FW_MAX_VARIABLES);
    return fw_build(graph, changed);
}

static bool is_identity(fw_graph *graph, fw_dims map, fw_dims from, fw_dims to) {
    return fw_dims_equal(from, to) && fw_dims_equal(map, fw_dims_index(graph->algebra, from));
}

static fw_value simplify_view(fw_graph *graph, const fw_node *node) {
    const fw_node *x = operand(graph, node, 0);
    bool is_gather = node->operand_count > 1;
    if (!is_gather && is_identity(graph, node->map, node->shape, x->shape)) {
        return node->operands[0];
    }
    if (!is_gather && x->op == FW_OP_SCATTER && !x->combine && x->operand_count == 2 &&
        fw_dims_equal(x->map, node->map) && fw_dims_equal(operand(graph, x, 1)->shape, node->shape)) {
        return x->operands[1]; // It reads back just what was written.
    }
    bool is_leaf = x->op == FW_OP_CONSTANT || x->op == FW_OP_UNDEFINED || x->op == FW_OP_IOTA;
    if ((is_leaf && !is_gather) || fw_is_plain_view(x)) {
        fw_node composed = is_leaf ? *x : *node;
        fw_value operands[1 + FW_MAX_RANK];
        for (uint32_t i = 0; !is_leaf && i < node->operand_count; i++) {
            operands[i] = i ? node->operands[i] : x->operands[0];
        }
        composed.operands = operands;
        composed.shape = node->shape;
        composed.map = fw_dims_substitute(graph->algebra, x->map, node->map.at, node->map.rank);
        uint32_t cost = 0;
        for (int dim = 0; dim < composed.map.rank; dim++) {
            cost += fw_expr_cost(graph->algebra, composed.map.at[dim]);
        }
        if (cost <= MAX_COMPOSED_COST) {
            return fw_build(graph, composed);
        }
    }
    return absorb_indices(graph, node, 1);
}

static fw_value simplify_scatter(fw_graph *graph, const fw_node *node) {
    const fw_node *values = operand(graph, node, 1);
    if (fw_is_empty(values->shape)) {
        return node->operands[0];
    }
    if (node->operand_count == 2 && is_identity(graph, node->map, values->shape, node->shape)) {
        return node->combine ? fw_binary(graph, node->combine, node->operands[0], node->operands[1])
                             : node->operands[1];
    }
    return absorb_indices(graph, node, 2);
}

// A view as it is along all but one dimension, or FW_NONE if it is no view or varies along that.
static fw_value shared_along(fw_graph *graph, fw_value value, const fw_node *reduce) {
    fw_node view = *fw_node_of(graph, value);
    view.shape = reduce->shape;
    bool is_shared = (fw_is_plain_view(&view) || view.op == FW_OP_CONSTANT) &&
                     !(fw_dims_variables(graph->algebra, view.map) & reduce->reduced_dims);
    return is_shared ? fw_build(graph, view) : FW_NONE;
}

// The gradient of a likelihood is zero in all classes but one, so its sum takes no pass over them.
static fw_value sum_of_one_hot(fw_graph *graph, const fw_node *node) {
    fw_node x = *operand(graph, node, 0);
    uint32_t dims = node->reduced_dims;
    if (node->combine != FW_OP_ADD || !fw_is_float(node->dtype) || x.op != FW_OP_SELECT ||
        dims & (dims - 1) || operand(graph, &x, 0)->op != FW_OP_EQ || !is_number(operand(graph, &x, 2), 0)) {
        return FW_NONE;
    }
    int dim = __builtin_ctz(dims);
    fw_node test = *operand(graph, &x, 0);
    if (as_expr(graph, operand(graph, &test, 0)) != fw_dims_index(graph->algebra, x.shape).at[dim]) {
        return FW_NONE;
    }
    fw_value chosen = shared_along(graph, test.operands[1], node);
    fw_value hot = chosen == FW_NONE ? FW_NONE : shared_along(graph, x.operands[1], node);
    if (hot == FW_NONE) {
        return FW_NONE;
    }
    fw_value is_inside =
        fw_binary(graph, FW_OP_AND, fw_binary(graph, FW_OP_LE, fw_integer(graph, chosen, 0), chosen),
                  fw_binary(graph, FW_OP_LT, chosen, fw_size(graph, chosen, x.shape.at[dim])));
    fw_value zero = fw_real(graph, hot, 0); // As in any sum, adding it makes a negative zero positive.
    return fw_select(graph, is_inside, fw_binary(graph, FW_OP_ADD, hot, zero), zero);
}

static fw_value simplify_reduce(fw_graph *graph, const fw_node *node) {
    const fw_node *x = operand(graph, node, 0);
    if (fw_is_empty(x->shape)) {
        return filled(graph, node, fw_scalar_identity(node->combine, node->dtype));
    }
    if (!fw_dims_equal(x->shape, node->shape)) {
        return sum_of_one_hot(graph, node);
    }
    // A sum starts at zero, so that of one negative zero is positive.
    bool is_float_sum = node->combine == FW_OP_ADD && fw_is_float(node->dtype);
    return is_float_sum ? fw_binary(graph, FW_OP_ADD, node->operands[0], filled(graph, node, (fw_scalar){0}))
                        : node->operands[0];
}

static fw_value simplify_transfer(fw_graph *graph, const fw_node *node) {
    fw_node x = *operand(graph, node, 0);
    if (x.device == node->device) {
        return node->operands[0];
    }
    x.device = node->device;
    return fw_op_is(x.op, FW_GENERATED) ? fw_build(graph, x) : FW_NONE;
}

static fw_value simplify(fw_graph *graph, const fw_node *node) {
    if (node->op == FW_OP_CHOICE) {
        return node->operand_count == 1 ? node->operands[0] : FW_NONE;
    }
    bool is_hosts = fw_op_is(node->op, FW_STRIDED | FW_FROM_HOST);
    if (!is_hosts && node->op != FW_OP_CONSTANT && fw_is_empty(node->shape)) {
        return filled(graph, node, (fw_scalar){0});
    }
    int64_t value = 0;
    switch (node->op) {
    case FW_OP_IOTA:
        return fw_expr_is_int(graph->algebra, node->map.at[0], &value)
                   ? filled(graph, node, (fw_scalar){.integer = value})
                   : FW_NONE;
    case FW_OP_VIEW: return simplify_view(graph, node);
    case FW_OP_SCATTER: return simplify_scatter(graph, node);
    case FW_OP_REDUCE: return simplify_reduce(graph, node);
    case FW_OP_TRANSFER: return simplify_transfer(graph, node);
    default: return fw_is_pointwise(node->op) ? simplify_pointwise(graph, node) : FW_NONE;
    }
}

fw_value fw_build(fw_graph *graph, fw_node node) {
    fw_value simpler = simplify(graph, &node);
    return simpler != FW_NONE ? simpler : fw_graph_add(graph, node);
}
