// Attention that is written out by hand, as two matmuls around a softmax, becomes the routine. It matches
// backward from the second matmul, through the softmax, any mask and any constant scale, to the first.
// Nothing else may read the values in between.
#include "graph/routines/attention.h"
#include "passes/rewrite.h"

#include <math.h>

enum { LONGEST_CHAIN = 8 };

// From the scores that go into the softmax, back to the matmul of the queries and the keys.
typedef struct {
    fw_value matmul, mask, fill;
    bool is_inverted; // The mask is true where it hides.
    double scale;
} scoring;

static const fw_node *node_at(const fw_rewriter *at, fw_value value) {
    return fw_node_of(at->source, value);
}

// The operand of a node that only has so many users, or FW_NONE.
static fw_value inside(const fw_rewriter *at, fw_value value, fw_op op, uint32_t users, uint32_t position) {
    bool fits = value != FW_NONE && node_at(at, value)->op == op && at->users[value] == users;
    return fits ? node_at(at, value)->operands[position] : FW_NONE;
}

static fw_value unreshaped(const fw_rewriter *at, fw_value value) {
    return at->users[value] == 1 ? fw_before_reshape(at->source, value) : value;
}

// What a value repeats along each row, or FW_NONE.
static fw_value of_each_row(const fw_rewriter *at, fw_value value) {
    fw_value base = inside(at, value, FW_OP_VIEW, 1, 0);
    if (base == FW_NONE) {
        return FW_NONE;
    }
    const fw_node *view = node_at(at, value);
    fw_dims map = fw_dims_with(fw_dims_index(at->graph->algebra, view->shape), view->shape.rank - 1, FW_ZERO);
    return fw_dims_equal(view->map, map) ? base : FW_NONE;
}

static bool reduces_rows(const fw_rewriter *at, fw_value value, fw_op combine, fw_value x) {
    return inside(at, value, FW_OP_REDUCE, 1, 0) == x && node_at(at, value)->combine == combine &&
           node_at(at, value)->reduced_dims == 1U << (node_at(at, x)->shape.rank - 1);
}

static bool is_constant(const fw_rewriter *at, fw_value value) {
    return value != FW_NONE && node_at(at, value)->op == FW_OP_CONSTANT;
}

// The x of which a value is the softmax, if nothing else reads what lies between.
static fw_value softmax_operand(const fw_rewriter *at, fw_value value) {
    fw_value weights = inside(at, value, FW_OP_MUL, 1, 0);
    fw_value inverse = of_each_row(at, inside(at, value, FW_OP_MUL, 1, 1));
    fw_value one = inside(at, inverse, FW_OP_DIV, 1, 0);
    fw_value shifted = inside(at, weights, FW_OP_EXP, 2, 0);
    fw_value x = inside(at, shifted, FW_OP_SUB, 1, 0);
    bool fits = x != FW_NONE && at->users[x] == 2 && is_constant(at, one) &&
                node_at(at, one)->scalar.real == 1 &&
                reduces_rows(at, inside(at, inverse, FW_OP_DIV, 1, 1), FW_OP_ADD, weights) &&
                reduces_rows(at, of_each_row(at, inside(at, shifted, FW_OP_SUB, 1, 1)), FW_OP_MAX, x);
    return fits ? x : FW_NONE;
}

// Follows constant factors back to a plain matmul.
static bool find_matmul(const fw_rewriter *at, fw_value value, uint32_t users, scoring *found) {
    found->scale = 1;
    for (int n = 0; n < LONGEST_CHAIN && at->users[value] == users; n++, users = 1) {
        const fw_node *node = node_at(at, value);
        if (node->op == FW_OP_MATMUL) {
            found->matmul = value;
            return node->operand_count == 2 && !node->flags && isfinite((float)found->scale);
        }
        bool is_left = node->op == FW_OP_MUL && is_constant(at, node->operands[0]);
        if ((node->op == FW_OP_MUL || node->op == FW_OP_DIV) && is_constant(at, node->operands[!is_left])) {
            double factor = node_at(at, node->operands[!is_left])->scalar.real;
            found->scale *= node->op == FW_OP_MUL ? factor : 1 / factor;
            value = node->operands[is_left];
        } else {
            value = fw_before_reshape(at->source, value);
        }
    }
    return false;
}

static bool find_scoring(const fw_rewriter *at, fw_value x, scoring *found) {
    const fw_node *node = node_at(at, x);
    for (int side = 0; side < 2; side++) {
        if (node->op == FW_OP_ADD && find_matmul(at, node->operands[side], 1, found)) {
            found->mask = node->operands[!side];
            return true;
        }
        if (node->op == FW_OP_SELECT && is_constant(at, node->operands[2 - side]) &&
            find_matmul(at, node->operands[1 + side], 1, found)) {
            *found =
                (scoring){found->matmul, node->operands[0], node->operands[2 - side], side, found->scale};
            return true;
        }
    }
    return find_matmul(at, x, 2, found);
}

// A broadcast mask is inverted before it is broadcast.
static fw_value inverted(fw_graph *graph, fw_value mask) {
    fw_node node = *fw_node_of(graph, mask);
    return fw_is_plain_view(&node)
               ? fw_view(graph, fw_unary(graph, FW_OP_NOT, node.operands[0]), node.shape, node.map)
               : fw_unary(graph, FW_OP_NOT, mask);
}

fw_value fw_find_attention(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_MATMUL || node->dtype != FW_F32 || node->operand_count != 2 || node->flags) {
        return FW_NONE;
    }
    fw_value left = node_at(at, at->value)->operands[0];
    fw_value x = softmax_operand(at, unreshaped(at, left));
    scoring found = {.mask = FW_NONE, .fill = FW_NONE};
    if (x == FW_NONE || !find_scoring(at, x, &found)) {
        return FW_NONE;
    }
    const fw_node *matmul = node_at(at, found.matmul);
    fw_dims scores = node_at(at, x)->shape;
    fw_dims plain = matmul->shape;
    fw_expr depth = node_at(at, matmul->operands[0])->shape.at[2];
    if (scores.rank < 2 || !fw_dims_equal(plain, node_at(at, left)->shape) ||
        !fw_dims_equal(fw_dims_range(scores, scores.rank - 2, scores.rank), fw_dims_range(plain, 1, 3)) ||
        !fw_expr_proves_le(graph->algebra, FW_ONE, depth) ||
        !fw_expr_proves_le(graph->algebra, FW_ONE, plain.at[2])) {
        return FW_NONE;
    }
    scores = scores.rank == 4 ? scores : fw_dims_insert(graph->algebra, plain, 0, FW_ONE);
    fw_value operands[5] = {at->copies[matmul->operands[0]],
                            fw_transpose(graph, at->copies[matmul->operands[1]], 1, 2), node->operands[1]};
    uint32_t count = 3;
    for (uint32_t n = 0; n < count; n++) {
        fw_dims own = fw_shape_of(graph, operands[n]);
        operands[n] =
            fw_reshape(graph, operands[n], FW_DIMS(scores.at[0], scores.at[1], own.at[1], own.at[2]));
    }
    if (found.mask != FW_NONE) {
        operands[count++] = fw_reshape(
            graph, found.is_inverted ? inverted(graph, at->copies[found.mask]) : at->copies[found.mask],
            scores);
    }
    if (found.fill != FW_NONE) {
        operands[count++] =
            fw_constant(graph, FW_F32, node->device, FW_DIMS(FW_ONE), node_at(at, found.fill)->scalar);
    }
    fw_node whole = {.op = FW_OP_ATTENTION,
                     .dtype = FW_F32,
                     .device = node->device,
                     .flags = FW_ATTENTION_BARE,
                     .scale = found.scale,
                     .shape = fw_dims_with(scores, 3, node->shape.at[2]),
                     .operand_count = count,
                     .operands = operands};
    return at->traits->covers(at->traits, graph, &whole)
               ? fw_reshape(graph, fw_build(graph, whole), node->shape)
               : FW_NONE;
}
