// Moves constant factors, sums and GELU into the matmuls beside them. A LoRA layer thus becomes a small
// product that is scaled, and the large one that adds to it.
#include "passes/rewrite.h"

#include <math.h>

typedef struct {
    fw_node node;
    fw_value operands[4];
} product;

static const fw_node *source_of(const fw_rewriter *at, fw_value value) {
    return fw_node_of(at->source, value);
}

// What a value is in the given type, before it was widened. FW_NONE if it never was in that type.
static fw_value unwidened(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = fw_node_of(graph, value);
    value = node->op == FW_OP_CAST && node->dtype == FW_F32 && fw_is_half(dtype) ? node->operands[0] : value;
    return fw_dtype_of(graph, value) == dtype ? value : FW_NONE;
}

// The product that a value of the source has become, if only that value's one user reads it.
static bool find_product(const fw_rewriter *at, fw_value value, fw_dtype dtype, product *found) {
    fw_value narrow = unwidened(at->source, value, dtype);
    if (narrow == FW_NONE || (narrow != value && at->users[narrow] != 1)) {
        return false;
    }
    fw_value base = fw_before_reshape(at->source, narrow);
    found->node = *fw_node_of(at->graph, fw_before_reshape(at->graph, at->copies[base]));
    if ((base != narrow && at->users[base] != 1) || found->node.op != FW_OP_MATMUL ||
        found->node.flags & FW_MATMUL_GELU || fw_dtype_of(at->graph, found->node.operands[0]) != dtype ||
        !fw_expr_proves_le(at->graph->algebra, FW_ONE,
                           fw_shape_of(at->graph, found->node.operands[0]).at[2])) {
        return false;
    }
    for (uint32_t i = 0; i < found->node.operand_count; i++) {
        found->operands[i] = found->node.operands[i];
    }
    found->node.operands = found->operands;
    return true;
}

static bool has_addend(const fw_graph *graph, const product *p) {
    return p->node.operand_count > 2 && fw_shape_of(graph, p->operands[p->node.operand_count - 1]).rank == 3;
}

// Takes `factor` in, if it is a constant of a moderate size.
static bool scale(fw_node *matmul, const fw_node *factor) {
    double total = factor->scalar.real * (matmul->scalar.real != 0 ? matmul->scalar.real : 1);
    bool is_taken = factor->op == FW_OP_CONSTANT && fabs(total) > 0x1p-20 && fabs(total) < 0x1p20;
    matmul->scalar.real = is_taken ? (float)total : matmul->scalar.real;
    return is_taken;
}

// The value whose multiple a factor is, so that the multiple need not be stored.
static fw_value unscaled(fw_graph *graph, fw_node *matmul, fw_value factor) {
    const fw_node *view = fw_node_of(graph, factor);
    const fw_node *node = fw_is_plain_view(view) ? fw_node_of(graph, view->operands[0]) : view;
    node = node->op == FW_OP_NARROW ? fw_node_of(graph, node->operands[0]) : node;
    fw_value x = node->op == FW_OP_MUL ? unwidened(graph, node->operands[0], view->dtype) : FW_NONE;
    if (x == FW_NONE || !scale(matmul, fw_node_of(graph, node->operands[1]))) {
        return factor;
    }
    return fw_is_plain_view(view) ? fw_view(graph, x, view->shape, view->map) : x;
}

// A vector that a value only repeats along the last dimension, in the given type.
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

// Only another product is sure to lie in memory as this one's result will.
static fw_value addend_of(const fw_rewriter *at, fw_value value, const fw_node *matmul) {
    fw_value narrow = unwidened(at->source, value, matmul->dtype);
    fw_value base = narrow == FW_NONE ? FW_NONE : fw_before_reshape(at->graph, at->copies[narrow]);
    bool is_product = base != FW_NONE && (fw_node_of(at->graph, base)->op == FW_OP_MATMUL ||
                                          fw_node_of(at->graph, base)->op == FW_OP_QUANTIZED);
    return is_product ? fw_reshape(at->graph, base, matmul->shape) : FW_NONE;
}

static int64_t depth_of(const fw_graph *graph, const product *p) {
    return fw_expr_hint(graph->algebra, fw_shape_of(graph, p->operands[0]).at[2]);
}

// Of two products, the one with more arithmetic hides the reading of the other.
static fw_value fuse_sum(const fw_rewriter *at, const fw_node *sum, fw_dtype dtype) {
    product sides[2];
    int best = -1;
    for (int n = 0; n < 2; n++) {
        product *p = &sides[n];
        if (at->users[sum->operands[n]] != 1 || !find_product(at, sum->operands[n], dtype, p) ||
            has_addend(at->graph, p)) {
            continue;
        }
        fw_value term = p->node.operand_count == 2 ? bias_of(at, sum->operands[1 - n], &p->node) : FW_NONE;
        term = term == FW_NONE ? addend_of(at, sum->operands[1 - n], &p->node) : term;
        p->operands[p->node.operand_count++] = term;
        best = term != FW_NONE && (best < 0 || depth_of(at->graph, p) > depth_of(at->graph, &sides[0]))
                   ? n
                   : best;
    }
    return best < 0 ? FW_NONE : fw_build(at->graph, sides[best].node);
}

static fw_value fuse_result(const fw_rewriter *at, const fw_node *node) {
    fw_value value = node->op == FW_OP_NARROW ? source_of(at, at->value)->operands[0] : at->value;
    const fw_node *arithmetic = source_of(at, value);
    product p;
    if (value != at->value && at->users[value] != 1) {
        return FW_NONE;
    }
    if (arithmetic->op == FW_OP_ADD) {
        return fuse_sum(at, arithmetic, node->dtype);
    }
    if (arithmetic->op != FW_OP_MUL) {
        return FW_NONE;
    }
    // The library's tanh is only good enough for the half types.
    fw_value x = fw_is_half(node->dtype) ? fw_gelu_operand(at->source, at->users, value) : FW_NONE;
    if (x != FW_NONE && find_product(at, x, node->dtype, &p) && !has_addend(at->graph, &p)) {
        p.node.flags |= FW_MATMUL_GELU;
        return fw_build(at->graph, p.node);
    }
    x = arithmetic->operands[0];
    bool is_scaled = at->users[x] == 1 && find_product(at, x, node->dtype, &p) && p.node.operand_count == 2 &&
                     scale(&p.node, source_of(at, arithmetic->operands[1]));
    return is_scaled ? fw_build(at->graph, p.node) : FW_NONE;
}

fw_value fw_fuse_product(const fw_rewriter *at, const fw_node *node) {
    if (!at->traits->fuses_products || !fw_is_float(node->dtype) || node->dtype == FW_F64) {
        return FW_NONE;
    }
    if (node->op == FW_OP_MATMUL && node->operand_count == 2) {
        fw_node scaled = *node;
        fw_value factors[2];
        for (int n = 0; n < 2; n++) {
            factors[n] = unscaled(at->graph, &scaled, node->operands[n]);
        }
        scaled.operands = factors;
        return fw_build(at->graph, scaled);
    }
    fw_value fused = fw_is_pointwise(node->op) ? fuse_result(at, node) : FW_NONE;
    return fused == FW_NONE ? FW_NONE : fw_reshape(at->graph, fused, node->shape);
}
