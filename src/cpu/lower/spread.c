// Bounds how far apart the lanes of an address are. An address has a spread if it never falls from one lane
// to the next: the most by which its last lane exceeds its first.
#include "cpu/lower/compiler.h"

enum { FAR = 1 << 20 }; // Or unknown.

// A constant that is not negative, or else FAR.
static int64_t small_constant(const fw_kernel *kernel, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    bool is_natural = inst->kind == FW_INST_CONSTANT && inst->scalar.integer >= 0;
    return is_natural ? FW_MIN(inst->scalar.integer, FAR) : FAR;
}

static int64_t spread_of_arithmetic(const fw_kernel *kernel, const fw_inst *inst, const int64_t *spreads) {
    int64_t both[] = {spreads[inst->operands[0]], spreads[inst->operands[1]]};
    int64_t right = small_constant(kernel, inst->operands[1]);
    if (both[0] == FAR || both[1] == FAR) {
        return FAR;
    }
    switch (inst->op) {
    case FW_OP_ADD: return both[0] + both[1];
    case FW_OP_SUB: return both[1] ? FAR : both[0];
    case FW_OP_MUL: return both[0] * right + both[1] * small_constant(kernel, inst->operands[0]);
    case FW_OP_MIN:
    case FW_OP_MAX: return FW_MAX(both[0], both[1]);
    case FW_OP_SHR: return right < 32 ? ((both[0] - 1) >> right) + 1 : FAR;
    case FW_OP_DIV: return right && right < FAR ? (both[0] + right - 1) / right : FAR;
    default: return FAR;
    }
}

const int64_t *fw_lanes_spreads(fw_context *context, const fw_kernel *kernel, int lanes) {
    int64_t *spreads = FW_NEW(context, int64_t, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        int64_t spread = FAR;
        if (!(inst->varies >> kernel->vector_loop & 1)) {
            spread = 0;
        } else if (inst->kind == FW_INST_LOOP) {
            spread = lanes - 1;
        } else if (inst->kind == FW_INST_APPLY && inst->is_address && inst->operand_count == 2) {
            spread = spread_of_arithmetic(kernel, inst, spreads);
        }
        spreads[ref] = FW_MIN(spread, FAR);
    }
    return spreads;
}

int fw_vectors_spanned(const compiler *c, const fw_inst *access) {
    int64_t stepped = small_constant(c->kernel, access->operands[1]) * (c->lanes - 1);
    return (int)((c->spreads[access->operands[0]] + stepped) / c->lanes + 1);
}
