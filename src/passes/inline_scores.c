// Prepares attention for a kernel that computes its scores and its mask tile by tile: the routine
// `flex_attention`. That kernel makes the products of queries and keys itself, so they become a `parameter`,
// and the matmul that gave them is dead. Plain attention takes the same form if its own kernel cannot run it.
#include "graph/routines/flex_attention.h"
#include "passes/rewrite.h"

enum {
    FEW_QUERIES = 16,         // Plain attention is made for these, and their whole mask is small.
    FEWEST_SKIPPED_KEYS = 512 // With fewer, finding the hidden blocks takes longer than computing them.
};

static fw_value parameter_like(fw_graph *graph, fw_device device, fw_dims shape) {
    return fw_graph_add(graph,
                        (fw_node){.op = FW_OP_PARAMETER, .dtype = FW_F32, .device = device, .shape = shape});
}

// The value, with `to` in place of `from` wherever it reads that at its own point. What reaches `from` in any
// other way still has it computed and stored.
static fw_value substituted(fw_graph *graph, fw_value value, fw_value from, fw_value to) {
    if (value < from) {
        return value;
    }
    fw_value *copies = FW_NEW(graph->context, fw_value, value - from + 1);
    copies[0] = to;
    for (fw_value next = from + 1; next <= value; next++) {
        fw_node node = *fw_node_of(graph, next);
        fw_value operands[3];
        bool is_changed = false;
        for (uint32_t i = 0; fw_is_pointwise(node.op) && i < node.operand_count; i++) {
            operands[i] = node.operands[i] < from ? node.operands[i] : copies[node.operands[i] - from];
            is_changed |= operands[i] != node.operands[i];
        }
        node.operands = operands;
        copies[next - from] = is_changed ? fw_build(graph, node) : next;
    }
    return copies[value - from];
}

static fw_value inline_flex(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    const fw_value *in = node->operands;
    if (in[FW_FLEX_SCORES] == in[FW_FLEX_PRODUCTS] && !(node->flags & FW_FLEX_SUMS) &&
        (node->operand_count <= FW_FLEX_MASK || fw_dtype_of(graph, in[FW_FLEX_MASK]) == FW_BOOL) &&
        fw_decide_le(graph->algebra, node->shape.at[2], FEW_QUERIES)) {
        return fw_attention(graph, in[0], in[1], in[2], fw_whole_mask(graph, node), node->scale, node->flags);
    }
    fw_value *operands = fw_duplicate(graph->context, in, node->operand_count, sizeof *in);
    operands[FW_FLEX_PRODUCTS] =
        parameter_like(graph, node->device, fw_shape_of(graph, in[FW_FLEX_PRODUCTS]));
    fw_node inlined = *node;
    inlined.operands = operands;
    if (!at->traits->covers(at->traits, graph, &inlined)) {
        return FW_NONE;
    }
    operands[FW_FLEX_SCORES] =
        substituted(graph, in[FW_FLEX_SCORES], in[FW_FLEX_PRODUCTS], operands[FW_FLEX_PRODUCTS]);
    return fw_build(graph, inlined);
}

static fw_value inline_plain(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    const fw_value *in = node->operands;
    if (node->flags & FW_ATTENTION_BARE || node->operand_count > 4 || node->dtype == FW_F64 ||
        at->traits->covers(at->traits, graph, node)) {
        return FW_NONE;
    }
    fw_expr keys = fw_shape_of(graph, in[1]).at[2];
    fw_value products = parameter_like(graph, node->device, fw_dims_with(node->shape, 3, keys));
    fw_value operands[] = {in[0], in[1], in[2], products, products, FW_NONE, FW_NONE};
    if (node->operand_count == 4 && !fw_is_neutral_mask(graph, in[3])) {
        operands[FW_FLEX_MASK] = fw_widen(graph, in[3]);
        if (fw_expr_hint(graph->algebra, keys) >= FEWEST_SKIPPED_KEYS) {
            operands[FW_FLEX_BLOCKS] = fw_classify_blocks(graph, operands[FW_FLEX_MASK]);
        }
    }
    fw_node inlined = fw_flex_attention_node(graph, operands, node->scale, node->flags);
    return at->traits->covers(at->traits, graph, &inlined) ? fw_build(graph, inlined) : FW_NONE;
}

fw_value fw_inline_scores(const fw_rewriter *at, const fw_node *node) {
    if (node->op == FW_OP_FLEX_ATTENTION) {
        bool is_inlined = fw_node_of(at->graph, node->operands[FW_FLEX_PRODUCTS])->op == FW_OP_PARAMETER;
        return is_inlined ? FW_NONE : inline_flex(at, node);
    }
    return node->op == FW_OP_ATTENTION ? inline_plain(at, node) : FW_NONE;
}
