// Proposes the named parts of an epilogue (see graph/matmul_group.h) to the target: a constant scale, a bias,
// an addend and GELU. What the target accepts moves into the matmul's node. That happens before layouts are
// chosen, since the matmul then writes the epilogue's result and its own is never stored.
//
// The pass visits each pointwise node after its operands, so an epilogue grows by one part at a time. A LoRA
// layer that merge_low_rank.c has left becomes a small matmul that is scaled, and a large one that has it as
// its addend.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

#include <math.h>

// A matmul of the new graph with one more part in its epilogue. It is built only if the target accepts.
typedef struct {
    fw_node node;
    fw_value operands[4];
} proposal;

static bool may_grow(const fw_node *node) {
    return node->op == FW_OP_MATMUL && !(node->flags & FW_MATMUL_LOW_RANK);
}

static void start_proposal(proposal *p, const fw_node *matmul) {
    p->node = *matmul;
    for (uint32_t i = 0; i < matmul->operand_count; i++) {
        p->operands[i] = matmul->operands[i];
    }
    p->node.operands = p->operands;
}

static fw_epilogue epilogue_of(const fw_rewriter *at, const proposal *p) {
    return fw_matmul_group_of(at->graph, &p->node).epilogue;
}

static bool is_accepted(const fw_rewriter *at, const fw_node *matmul) {
    fw_matmul_group group = fw_matmul_group_of(at->graph, matmul);
    return fw_propose_group(at->settings, &group);
}

static const fw_node *source_of(const fw_rewriter *at, fw_value value) {
    return fw_node_of(at->source, value);
}

static fw_expr depth_of(const fw_rewriter *at, const proposal *p) {
    return fw_shape_of(at->graph, p->operands[0]).at[2];
}

// What a value is in the given type, before it was widened. FW_NONE if it never was in that type.
static fw_value unwidened(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = fw_node_of(graph, value);
    value = node->op == FW_OP_CAST && node->dtype == FW_F32 && fw_is_half(dtype) ? node->operands[0] : value;
    return fw_dtype_of(graph, value) == dtype ? value : FW_NONE;
}

// Starts a proposal from the matmul that a value of the source has become, apart from a reshape and a
// widening. Nothing else may read what lies between, and no part can follow GELU.
static bool find_matmul(const fw_rewriter *at, fw_value value, fw_dtype dtype, proposal *p) {
    fw_value narrow = unwidened(at->source, value, dtype);
    if (narrow == FW_NONE || (narrow != value && at->users[narrow] != 1)) {
        return false;
    }
    fw_value base = fw_before_reshape(at->source, narrow);
    const fw_node *matmul = fw_node_of(at->graph, fw_before_reshape(at->graph, at->copies[base]));
    if ((base != narrow && at->users[base] != 1) || !may_grow(matmul)) {
        return false;
    }
    start_proposal(p, matmul);
    return !epilogue_of(at, p).has_gelu && fw_expr_proves_le(at->graph->algebra, FW_ONE, depth_of(at, p));
}

// Multiplies the proposal's scale by a node, if that is a constant and the target accepts.
static bool take_scale(const fw_rewriter *at, proposal *p, const fw_node *multiplier) {
    if (multiplier->op != FW_OP_CONSTANT || p->node.operand_count > 2) { // A bias is added after the scale.
        return false;
    }
    fw_node scaled = p->node;
    scaled.scale = epilogue_of(at, p).scale * multiplier->scalar.real;
    if (!isnormal(scaled.scale) || !is_accepted(at, &scaled)) {
        return false;
    }
    p->node = scaled;
    return true;
}

// An operand that is a constant multiple of x is replaced by x, so that the multiple need not be stored.
static void take_scale_of_operand(const fw_rewriter *at, proposal *p, int position) {
    fw_graph *graph = at->graph;
    const fw_node *view = fw_node_of(graph, p->operands[position]);
    const fw_node *node = fw_is_plain_view(view) ? fw_node_of(graph, view->operands[0]) : view;
    node = node->op == FW_OP_NARROW ? fw_node_of(graph, node->operands[0]) : node;
    fw_value x = node->op == FW_OP_MUL ? unwidened(graph, node->operands[0], view->dtype) : FW_NONE;
    if (x != FW_NONE && take_scale(at, p, fw_node_of(graph, node->operands[1]))) {
        p->operands[position] = fw_is_plain_view(view) ? fw_view(graph, x, view->shape, view->map) : x;
    }
}

// A vector that a value only repeats along the last dimension, in the matmul's type.
static fw_value bias_of(const fw_rewriter *at, fw_value value, const fw_node *matmul) {
    fw_graph *graph = at->graph;
    const fw_node *view = fw_node_of(graph, at->copies[value]);
    int last = view->shape.rank - 1;
    if (!fw_is_plain_view(view) || last < 0 || view->shape.at[last] != matmul->shape.at[2] ||
        fw_dims_variables(graph->algebra, view->map) != UINT64_C(1) << last) {
        return FW_NONE;
    }
    fw_value vector = unwidened(graph, view->operands[0], matmul->dtype);
    fw_dims shape = FW_DIMS(view->shape.at[last]);
    fw_expr index[FW_MAX_RANK] = {0};
    index[last] = fw_dims_index(graph->algebra, shape).at[0];
    return vector == FW_NONE ? FW_NONE
                             : fw_view(graph, vector, shape,
                                       fw_dims_substitute(graph->algebra, view->map, index, FW_MAX_RANK));
}

// Only another matmul's result is sure to lie in memory as this one's will. Anything else might need a copy.
static fw_value addend_of(const fw_rewriter *at, fw_value value, const fw_node *matmul) {
    fw_value narrow = unwidened(at->source, value, matmul->dtype);
    fw_value base = narrow == FW_NONE ? FW_NONE : fw_before_reshape(at->graph, at->copies[narrow]);
    bool is_matmul = base != FW_NONE && fw_is_product(fw_node_of(at->graph, base)->op) &&
                     fw_node_of(at->graph, base)->shape.rank == 3;
    return is_matmul ? fw_reshape(at->graph, base, matmul->shape) : FW_NONE;
}

// Whether one side of a sum is a matmul that can take the other side as its bias or addend.
static bool propose_term(const fw_rewriter *at, const fw_node *sum, int side, fw_dtype dtype, proposal *p) {
    fw_value other = sum->operands[1 - side];
    if (at->users[sum->operands[side]] != 1 || !find_matmul(at, sum->operands[side], dtype, p) ||
        epilogue_of(at, p).has_addend) {
        return false;
    }
    fw_value term = epilogue_of(at, p).has_bias ? FW_NONE : bias_of(at, other, &p->node);
    term = term == FW_NONE ? addend_of(at, other, &p->node) : term;
    p->operands[p->node.operand_count++] = term;
    return term != FW_NONE && is_accepted(at, &p->node);
}

// Of two matmuls, the deeper takes the other as its addend, since its arithmetic hides the reading best.
static fw_value fuse_sum(const fw_rewriter *at, const fw_node *sum, fw_dtype dtype) {
    fw_algebra *algebra = at->graph->algebra;
    proposal left;
    proposal right;
    bool takes_left = propose_term(at, sum, 0, dtype, &left);
    if (propose_term(at, sum, 1, dtype, &right) &&
        (!takes_left ||
         fw_expr_hint(algebra, depth_of(at, &right)) > fw_expr_hint(algebra, depth_of(at, &left)))) {
        return fw_build(at->graph, right.node);
    }
    return takes_left ? fw_build(at->graph, left.node) : FW_NONE;
}

// A multiplication is the last operator of GELU, or else it may be a scale.
static fw_value fuse_multiplication(const fw_rewriter *at, fw_value value, fw_dtype dtype) {
    proposal p;
    fw_value x = fw_gelu_operand(at->source, at->users, value);
    if (x != FW_NONE && find_matmul(at, x, dtype, &p)) {
        p.node.flags |= FW_MATMUL_GELU;
        return is_accepted(at, &p.node) ? fw_build(at->graph, p.node) : FW_NONE;
    }
    const fw_value *operands = source_of(at, value)->operands;
    bool is_scaled = at->users[operands[0]] == 1 && find_matmul(at, operands[0], dtype, &p) &&
                     take_scale(at, &p, source_of(at, operands[1]));
    return is_scaled ? fw_build(at->graph, p.node) : FW_NONE;
}

// Arithmetic on a half type is done in f32, so there it is fused at the `narrow` that ends it.
static fw_value fuse_pointwise(const fw_rewriter *at, const fw_node *node) {
    fw_value value = node->op == FW_OP_NARROW ? source_of(at, at->value)->operands[0] : at->value;
    if (value != at->value && at->users[value] != 1) {
        return FW_NONE;
    }
    switch (source_of(at, value)->op) {
    case FW_OP_ADD: return fuse_sum(at, source_of(at, value), node->dtype);
    case FW_OP_MUL: return fuse_multiplication(at, value, node->dtype);
    default: return FW_NONE;
    }
}

fw_value fw_fuse_epilogue(const fw_rewriter *at, const fw_node *node) {
    if (may_grow(node)) {
        proposal p;
        start_proposal(&p, node);
        take_scale_of_operand(at, &p, 0);
        take_scale_of_operand(at, &p, 1);
        return fw_build(at->graph, p.node);
    }
    fw_value fused =
        fw_is_pointwise(node->op) && fw_is_float(node->dtype) ? fuse_pointwise(at, node) : FW_NONE;
    return fused == FW_NONE ? FW_NONE : fw_reshape(at->graph, fused, node->shape);
}
