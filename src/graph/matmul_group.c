#include "graph/matmul_group.h"

#include "graph/routines/matmul.h"

static fw_epilogue epilogue_of(const fw_graph *graph, const fw_node *matmul) {
    if (matmul->op == FW_OP_SKINNY) { // Its bias and its norm are its own.
        return (fw_epilogue){.scale = 1, .span = 1};
    }
    fw_epilogue epilogue = {.scale = 1, .has_gelu = matmul->flags & FW_MATMUL_GELU, .span = 1};
    if (matmul->op == FW_OP_MATMUL && matmul->scale != 0) {
        epilogue.scale = matmul->scale;
    }
    uint32_t end = matmul->operand_count;
    if (matmul->op == FW_OP_MATMUL && matmul->flags & FW_MATMUL_LOW_RANK) {
        end -= 2;
        epilogue.low_rank = -1;
        fw_expr_is_int(graph->algebra, fw_shape_of(graph, matmul->operands[end]).at[2], &epilogue.low_rank);
        epilogue.low_rank_scale = epilogue.scale;
        epilogue.scale = 1;
    }
    // The further operands of these are the parts of a weight, and the ends of groups.
    bool has_terms = matmul->op != FW_OP_QUANTIZED && matmul->op != FW_OP_GROUPED;
    for (uint32_t i = 2; has_terms && i < end; i++) {
        bool is_vector = fw_shape_of(graph, matmul->operands[i]).rank == 1;
        epilogue.has_bias |= is_vector;
        epilogue.has_addend |= !is_vector;
    }
    return epilogue;
}

fw_matmul_group fw_matmul_group_of(const fw_graph *graph, const fw_node *matmul) {
    return (fw_matmul_group){graph, 1, {matmul}, epilogue_of(graph, matmul)};
}

fw_matmul_hints fw_matmul_hints_of(const fw_matmul_group *group) {
    const fw_algebra *algebra = group->graph->algebra;
    const fw_node *first = group->matmuls[0];
    if (first->op == FW_OP_CONVOLVE) { // A row for each pixel, and a column for each filter.
        fw_dims weights = fw_shape_of(group->graph, first->operands[1]);
        return (fw_matmul_hints){1,
                                 fw_dims_hint(algebra, fw_dims_range(first->shape, 0, 3)),
                                 fw_dims_hint(algebra, fw_dims_range(weights, 0, 3)),
                                 {fw_expr_hint(algebra, weights.at[3])}};
    }
    fw_matmul_hints hints = {fw_expr_hint(algebra, first->shape.at[0]),
                             fw_expr_hint(algebra, first->shape.at[1]),
                             fw_expr_hint(algebra, fw_shape_of(group->graph, first->operands[0]).at[2]),
                             {0}};
    for (uint32_t n = 0; n < group->count; n++) {
        hints.columns[n] = fw_expr_hint(algebra, group->matmuls[n]->shape.at[2]);
    }
    return hints;
}

bool fw_add_sibling(fw_matmul_group *group, const fw_node *matmul) {
    const fw_node *first = group->matmuls[0];
    bool is_alike = matmul->op == first->op && matmul->operands[0] == first->operands[0] &&
                    matmul->operand_count == first->operand_count && matmul->flags == first->flags &&
                    matmul->scalar.real == first->scalar.real && fw_dims_equal(matmul->exprs, first->exprs) &&
                    epilogue_of(group->graph, matmul).has_bias == group->epilogue.has_bias;
    if (!is_alike || group->epilogue.low_rank || group->count == FW_MOST_SIBLINGS) {
        return false;
    }
    group->matmuls[group->count++] = matmul;
    return true;
}
