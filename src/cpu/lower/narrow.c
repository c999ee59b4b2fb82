// Finds values that are narrower than their types, and so take fewer instructions.
//
// An i64 that provably fits in 32 bits, as most positions and addresses do, is computed in one vector rather
// than two, with the instructions that only such lanes have. It is widened too, which is dropped unless
// something needs it. A float that is provably a bf16 already is not rounded to one again.
#include "cpu/lower/compiler.h"

static bool is_short(const compiler *c, fw_ref ref) {
    return c->kernel->insts.at[ref].dtype == FW_I64 && fw_fits_32_bits(c->ranges[ref]);
}

asm_value fw_lanes_low_words(compiler *c, fw_ref ref, const fw_inst *user) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    const binding *bound = &c->bindings[ref];
    if (inst->kind == FW_INST_CONSTANT) {
        return words(c, (uint32_t)inst->scalar.integer);
    }
    if (bound->low_words && !c->is_kept[ref]) {
        return bound->low_words;
    }
    if (bound->scalar.is_memory) {
        return fw_asm_read(&c->a, FW_DO_BROADCAST_4, 0, bound->scalar, 0);
    }
    lane_values x = fw_lanes_of(c, ref, user);
    return perform(c, FW_DO_LOW_WORDS, x.half[0], x.half[1]);
}

static bool works_on_low_words(fw_op op) {
    switch (op) {
    case FW_OP_CAST:
    case FW_OP_NEG:
    case FW_OP_ABS:
    case FW_OP_ADD:
    case FW_OP_SUB:
    case FW_OP_MUL:
    case FW_OP_MIN:
    case FW_OP_MAX:
    case FW_OP_AND:
    case FW_OP_SHR:
    case FW_OP_SELECT: return true;
    default: return fw_is_comparison(op);
    }
}

bool fw_lanes_apply_short(compiler *c, fw_ref ref) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    uint32_t first = inst->op == FW_OP_SELECT;
    bool fits = works_on_low_words(inst->op) && (inst->dtype != FW_I64 || is_short(c, ref));
    for (uint32_t i = first; i < inst->operand_count; i++) {
        fits = fits && is_short(c, inst->operands[i]);
    }
    // Narrowing a mask that was made of wide lanes, and widening the result, takes longer than selecting
    // twice.
    if (!fits || (first && c->bindings[inst->operands[0]].vector.wide_mask[0])) {
        return false;
    }
    lane_values x[3] = {0};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        x[i] = i < first ? fw_lanes_of(c, inst->operands[i], inst)
                         : one_vector(fw_lanes_low_words(c, inst->operands[i], inst));
    }
    lane_values result = inst->op == FW_OP_CAST
                             ? fw_lanes_cast(c, inst->dtype == FW_I64 ? FW_I32 : inst->dtype, FW_I32, x[0])
                         : first ? fw_lanes_select(c, FW_I32, x[0], x[1], x[2])
                                 : fw_lanes_arithmetic(c, inst->op, FW_I32, x);
    binding *bound = &c->bindings[ref];
    bound->low_words = inst->dtype == FW_I64 ? result.half[0] : 0;
    bound->vector = inst->dtype == FW_I64 ? fw_lanes_widen(c, FW_DO_I32_TO_I64, result.half[0]) : result;
    return true;
}

static bool holds_bf16(const fw_inst *inst, const bool *known) {
    const fw_ref *x = inst->operands;
    if (inst->kind == FW_INST_CONSTANT) {
        return inst->dtype == FW_F32 &&
               fw_scalar_cast(FW_BF16, FW_F32, inst->scalar).real == inst->scalar.real;
    }
    switch (inst->kind == FW_INST_APPLY ? inst->op : FW_OP_NONE) {
    case FW_OP_NEG:
    case FW_OP_ABS:
    case FW_OP_COPYSIGN:
    case FW_OP_FLOOR:
    case FW_OP_CEIL:
    case FW_OP_TRUNC:
    case FW_OP_ROUND: return known[x[0]];
    case FW_OP_MIN:
    case FW_OP_MAX: return known[x[0]] && known[x[1]];
    case FW_OP_SELECT: return known[x[1]] && known[x[2]];
    default: return inst->dtype == FW_BF16;
    }
}

const bool *fw_find_bf16(fw_context *context, const fw_kernel *kernel) {
    bool *known = FW_NEW(context, bool, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        known[ref] = holds_bf16(&kernel->insts.at[ref], known);
    }
    return known;
}
