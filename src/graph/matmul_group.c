#include "graph/matmul_group.h"

#include "graph/routines/matmul.h"

static fw_epilogue epilogue_of(const fw_graph *graph, const fw_node *matmul) {
    if (matmul->op == FW_OP_SKINNY) { // Its bias and its norm are its own.
        return (fw_epilogue){.scale = 1};
    }
    fw_epilogue epilogue = {.scale = 1, .has_gelu = matmul->flags & FW_MATMUL_GELU};
    if (matmul->op == FW_OP_MATMUL && matmul->scale != 0) {
        epilogue.scale = matmul->scale;
    }
    // The further operands of `quantized` are the parts of its weight.
    for (uint32_t i = 2; matmul->op != FW_OP_QUANTIZED && i < matmul->operand_count; i++) {
        bool is_vector = fw_shape_of(graph, matmul->operands[i]).rank == 1;
        epilogue.has_bias |= is_vector;
        epilogue.has_addend |= !is_vector;
    }
    return epilogue;
}

fw_matmul_group fw_matmul_group_of(const fw_graph *graph, const fw_node *matmul) {
    return (fw_matmul_group){graph, 1, {matmul}, epilogue_of(graph, matmul)};
}

bool fw_add_sibling(fw_matmul_group *group, const fw_node *matmul) {
    const fw_node *first = group->matmuls[0];
    bool is_alike = matmul->op == first->op && matmul->operands[0] == first->operands[0] &&
                    matmul->operand_count == first->operand_count && matmul->flags == first->flags &&
                    matmul->scalar.real == first->scalar.real && fw_dims_equal(matmul->exprs, first->exprs) &&
                    epilogue_of(group->graph, matmul).has_bias == group->epilogue.has_bias;
    if (!is_alike || group->count == FW_MOST_SIBLINGS) {
        return false;
    }
    group->matmuls[group->count++] = matmul;
    return true;
}
