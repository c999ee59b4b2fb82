// Only a few warps run an epilogue, so its arithmetic soon takes longer than the products. In SiLU and GELU
// most of that goes to an accuracy that cannot show: 1 + exp(x) and 1 + tanh(x) hide the relative error of a
// small second term. The hardware's exponential and reciprocal then do, in a third of the instructions. Their
// error is about 1e-7, against 5e-4 or more from rounding the matmul's result.
#include "cuda/logistic.h"

static bool applies(const fw_inst *inst, fw_op op) {
    return inst->kind == FW_INST_APPLY && inst->op == op && inst->dtype == FW_F32;
}

// The other operand of a sum or difference with 1, or FW_NONE.
static fw_ref beside_one(const fw_kernel *kernel, const fw_inst *inst, fw_op op) {
    for (int side = 0; side < 2 && applies(inst, op); side++) {
        const fw_inst *one = &kernel->insts.at[inst->operands[side]];
        if (one->kind == FW_INST_CONSTANT && one->scalar.real == 1) {
            return inst->operands[1 - side];
        }
    }
    return FW_NONE;
}

// Whether all that reads a value is `op` with 1. If it `may_be_squared`, 1 minus its square is allowed too.
static bool is_hidden_by_one(const fw_kernel *kernel, fw_ref ref, fw_op op, bool may_be_squared) {
    for (fw_ref user = ref + 1; user < kernel->insts.count; user++) {
        const fw_inst *inst = &kernel->insts.at[user];
        uint32_t uses = 0;
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            uses += inst->operands[i] == ref;
        }
        bool is_hidden_square = may_be_squared && uses == 2 && applies(inst, FW_OP_MUL) &&
                                is_hidden_by_one(kernel, user, FW_OP_SUB, false);
        if (uses && !is_hidden_square && beside_one(kernel, inst, op) != ref) {
            return false;
        }
    }
    return true;
}

int fw_logistic_cost(const fw_kernel *kernel, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    if (applies(inst, FW_OP_DIV)) { // The divisor is at least 1, so its reciprocal cannot overflow.
        fw_ref term = beside_one(kernel, &kernel->insts.at[inst->operands[1]], FW_OP_ADD);
        return term != FW_NONE && applies(&kernel->insts.at[term], FW_OP_EXP) ? 3 : 0;
    }
    if (applies(inst, FW_OP_EXP)) {
        return is_hidden_by_one(kernel, ref, FW_OP_ADD, false) ? 3 : 0;
    }
    return applies(inst, FW_OP_TANH) && is_hidden_by_one(kernel, ref, FW_OP_ADD, true) ? 7 : 0;
}

const char *fw_logistic_form(const fw_printer *p, fw_ref ref) {
    const fw_inst *inst = fw_inst_of(p, ref);
    const char *x = fw_name_of(p, inst->operands[0]);
    switch (inst->op) {
    case FW_OP_DIV:
        return fw_format(p->context, "%s * hardware_inverse(%s)", x, fw_name_of(p, inst->operands[1]));
    case FW_OP_EXP: return fw_format(p->context, "hardware_exp2(%s * 1.44269504f)", x);
    default:
        return fw_format(p->context, "fmaf(-2, hardware_inverse(1 + hardware_exp2(%s * 2.88539008f)), 1)", x);
    }
}
