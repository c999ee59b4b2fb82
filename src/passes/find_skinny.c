// Replaces a matmul of a few rows by a weight with the routine `skinny`, where the target covers that. An RMS
// norm before the matmul goes into the routine too: its factor is one number for each row, so it can wait
// until after the product, and the norm then needs no kernel of its own.
#include "graph/routines/skinny.h"
#include "passes/rewrite.h"

// The transpose of a matmul's right operand, if it lies row-major in an input. Any other would need a copy.
static fw_value stored_weight(fw_graph *graph, fw_value operand) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *view = fw_node_of(graph, operand);
    const fw_node *input = fw_is_plain_view(view) ? fw_node_of(graph, view->operands[0]) : view;
    if (input->op != FW_OP_INPUT) {
        return FW_NONE;
    }
    fw_dims shape = view->shape;
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr address = fw_address(algebra, view == input ? index : view->map, input->strides);
    fw_expr wanted = fw_address(algebra, index, FW_DIMS(FW_ZERO, FW_ONE, shape.at[1]));
    return fw_expr_variables(algebra, fw_expr_sub(algebra, address, wanted))
               ? FW_NONE
               : fw_reshape(graph, fw_transpose(graph, operand, 1, 2), FW_DIMS(shape.at[2], shape.at[1]));
}

// The hint of a size that depends on data says little, and no variant would make up for a wrong choice.
static bool is_known_at_start(const fw_graph *graph, fw_expr size) {
    bool *is_bound = FW_NEW(graph->context, bool, fw_symbol_count(graph->algebra) + 1);
    for (uint32_t n = 0; n < graph->bindings.count; n++) {
        is_bound[graph->bindings.at[n].symbol] = true;
    }
    return fw_expr_uses_only(graph->algebra, size, is_bound);
}

static bool is_plain(const fw_graph *graph, const fw_node *product) {
    if (product->op == FW_OP_QUANTIZED) {
        return !(product->flags & (FW_QUANTIZED_UNTRANSPOSED | FW_QUANTIZED_INTERLEAVED));
    }
    fw_epilogue epilogue = fw_matmul_group_of(graph, product).epilogue;
    return product->shape.at[0] == FW_ONE && fw_dtype_of(graph, product->operands[0]) == product->dtype &&
           epilogue.scale == 1 && !epilogue.has_gelu && !epilogue.has_addend;
}

fw_value fw_find_skinny(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    bool is_quantized = node->op == FW_OP_QUANTIZED;
    if (!at->traits->has_skinny || (node->op != FW_OP_MATMUL && !is_quantized) || !is_plain(graph, node)) {
        return FW_NONE;
    }
    fw_value operands[FW_QUANTIZED_OPERANDS + 1];
    for (uint32_t i = 0; i < node->operand_count; i++) {
        operands[i] = node->operands[i];
    }
    fw_node skinny = {.op = FW_OP_SKINNY,
                      .dtype = node->dtype,
                      .device = node->device,
                      .shape = node->shape,
                      .operand_count = node->operand_count,
                      .operands = operands};
    if (is_quantized) {
        skinny.window = FW_DIMS(fw_expr_int(graph->algebra, (int64_t)node->block_size));
        skinny.flags = node->flags & FW_FORMAT_FLAGS;
    } else {
        operands[1] =
            is_known_at_start(at->source, node->shape.at[1]) ? stored_weight(graph, operands[1]) : FW_NONE;
        skinny.flags = node->operand_count > 2 ? FW_SKINNY_BIASED : 0;
    }
    if (operands[1] == FW_NONE || !at->traits->covers(at->traits, graph, &skinny)) {
        return FW_NONE;
    }
    // In float16, rows that have not been normalized yet might overflow when they meet the gain.
    fw_rms_norm before;
    if (node->dtype == FW_BF16 && fw_find_rms_norm(graph, operands[0], &before)) {
        operands[0] = before.rows;
        operands[skinny.operand_count++] = before.gain;
        skinny.flags |= FW_SKINNY_NORMED;
        skinny.scale = before.epsilon;
    }
    return fw_build(graph, skinny);
}
