// Which matmul groups the CUDA target accepts: the epilogues that cuBLASLt can express, and the siblings that
// can share a launch. Only a skinny matmul runs a generated kernel as its epilogue.
#include "cuda/routines/routines.h"
#include "graph/routines/skinny.h"

#include <math.h>

enum { LARGEST_SIBLING = 1 << 19 }; // In elements of the result. A larger matmul fills the device alone.

// cuBLASLt runs siblings as a batch, so they need equal sizes. The quantized kernel takes any widths.
static bool accepts_siblings(const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    bool fits = first->shape.at[0] == FW_ONE && (first->op == FW_OP_MATMUL || first->op == FW_OP_QUANTIZED);
    for (uint32_t n = 0; fits && n < group->count; n++) {
        fw_dims shape = group->matmuls[n]->shape;
        fits = fw_dims_hint(group->graph->algebra, shape) <= LARGEST_SIBLING &&
               (first->op == FW_OP_QUANTIZED || fw_dims_equal(shape, first->shape));
    }
    return fits;
}

static bool accepts_epilogue(const fw_matmul_group *group) {
    const fw_node *matmul = group->matmuls[0];
    const fw_epilogue *epilogue = &group->epilogue;
    bool is_fp8 = fw_dtype_of(group->graph, matmul->operands[0]) != matmul->dtype;
    if (matmul->op != FW_OP_MATMUL || matmul->dtype == FW_F64 || is_fp8) {
        return false;
    }
    // The library's tanh is only good enough for the half types.
    if (epilogue->has_gelu && (!fw_is_half(matmul->dtype) || epilogue->has_addend)) {
        return false;
    }
    // An extreme scale may be what keeps the sums in range, so it must stay where the program has it.
    return fabs(epilogue->scale) > 0x1p-20 && fabs(epilogue->scale) < 0x1p20;
}

// Siblings share their norm. With an epilogue one block takes both, and has room for one table of codes.
static bool accepts_skinny(const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    uint32_t last = first->operand_count - 1;
    bool has_table = fw_skinny_product_operands(first->operand_count, first->flags) > FW_QUANTIZED_TABLE;
    bool fits = !group->epilogue.has_kernel || group->count <= 2;
    for (uint32_t n = 1; fits && n < group->count; n++) {
        const fw_node *other = group->matmuls[n];
        fits = !(first->flags & FW_SKINNY_NORMED) || other->operands[last] == first->operands[last];
        if (fits && group->epilogue.has_kernel) {
            fits = fw_dims_equal(other->shape, first->shape) &&
                   (!has_table || other->operands[FW_QUANTIZED_TABLE] == first->operands[FW_QUANTIZED_TABLE]);
        }
    }
    return fits;
}

// Each sibling has its epilogue already when it is proposed as one.
bool fw_cuda_accepts_group(const fw_matmul_group *group) {
    if (group->matmuls[0]->op == FW_OP_SKINNY) {
        return accepts_skinny(group);
    }
    return !group->epilogue.has_kernel &&
           (group->count > 1 ? accepts_siblings(group) : accepts_epilogue(group));
}
