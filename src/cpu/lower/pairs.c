// Loads that stay within pairs of neighbours, as those of complex numbers and of rotary embeddings do: each
// lane takes the first of its pair, the second, or the other one. That is one load and one shuffle, as long
// as the vector starts at an even position, which launch.c sees to.
#include "cpu/lower/compiler.h"

#include <stdlib.h>

enum { LARGEST = 1 << 20 };

// An address at the positions 0 and 1 of the vector loop, and how much it grows from each pair to the next.
// It may also have terms that are the same in every lane.
typedef struct {
    int64_t at[2], growth;
    bool is_known, has_terms;
} pattern;

static bool varies(const fw_kernel *kernel, fw_ref ref) {
    return kernel->insts.at[ref].varies >> kernel->vector_loop & 1;
}

static pattern pattern_of(const fw_kernel *kernel, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    if (!varies(kernel, ref) || inst->kind == FW_INST_LOOP) {
        return varies(kernel, ref) ? (pattern){{0, 1}, 2, true, false} : (pattern){{0, 0}, 0, true, true};
    }
    if (inst->kind != FW_INST_APPLY || !inst->is_address || inst->operand_count != 2) {
        return (pattern){0};
    }
    pattern x = pattern_of(kernel, inst->operands[0]);
    if (inst->op == FW_OP_ADD && x.is_known) {
        pattern y = pattern_of(kernel, inst->operands[1]);
        return (pattern){{x.at[0] + y.at[0], x.at[1] + y.at[1]},
                         x.growth + y.growth,
                         y.is_known,
                         x.has_terms || y.has_terms};
    }
    const fw_inst *right = &kernel->insts.at[inst->operands[1]];
    int64_t k = right->scalar.integer;
    if (!x.is_known || x.has_terms || right->kind != FW_INST_CONSTANT) {
        return (pattern){0};
    }
    bool halves = k == 1 && x.growth % 2 == 0;
    switch (inst->op) {
    case FW_OP_MUL:
        return llabs(k) < LARGEST && llabs(x.growth) + llabs(x.at[0]) + llabs(x.at[1]) < LARGEST
                   ? (pattern){{x.at[0] * k, x.at[1] * k}, x.growth * k, true, false}
                   : (pattern){0};
    case FW_OP_SHR: return (pattern){{x.at[0] >> 1, x.at[1] >> 1}, x.growth / 2, halves, false};
    case FW_OP_AND: return (pattern){{x.at[0] & 1, x.at[1] & 1}, 0, halves, false};
    default: return (pattern){0};
    }
}

bool fw_loads_pairs(const compiler *c, const fw_inst *access) {
    if (access->kind != FW_INST_LOAD || fw_dtype_bytes(access->dtype) != 4 || !c->a.isa->has_masks ||
        c->sections.count) { // A section may start anywhere.
        return false;
    }
    pattern p = pattern_of(c->kernel, access->operands[0]);
    return p.is_known && p.growth == 2 && llabs(p.at[0] - p.at[1]) <= 1 && llabs(p.at[0]) < LARGEST;
}

// Adds the terms of an address that are the same in every lane to scratch register A.
static void add_terms(compiler *c, fw_ref ref) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    if (!varies(c->kernel, ref)) {
        general(c, FW_DO_SUM, FW_SCRATCH_A, c->bindings[ref].scalar);
    } else if (inst->op == FW_OP_ADD) {
        add_terms(c, inst->operands[0]);
        add_terms(c, inst->operands[1]);
    }
}

asm_value fw_lanes_load_pairs(compiler *c, const fw_inst *access) {
    pattern p = pattern_of(c->kernel, access->operands[0]);
    int64_t first = FW_MIN(p.at[0], p.at[1]);
    int32_t mask[FW_MOST_LANES];
    for (int lane = 0; lane < c->lanes; lane++) {
        mask[lane] = lane + 1 < c->lanes || p.at[0] != p.at[1] ? -1 : 0; // The last may lie past the buffer.
    }
    general(c, FW_DO_LOAD_8, FW_SCRATCH_C, buffer_of(access));
    general(c, FW_DO_ADDRESS, FW_SCRATCH_A, fw_memory(FW_POSITION, lane_offset(c) + first));
    add_terms(c, access->operands[0]);
    asm_value x = fw_asm_read(&c->a, FW_DO_LOAD_MASKED, fw_asm_constant(&c->a, mask),
                              fw_indexed(FW_SCRATCH_C, FW_SCRATCH_A, 4, 0), 0);
    return p.at[0] < p.at[1] ? x : perform(c, p.at[0] == p.at[1] ? FW_DO_REPEAT_EVEN : FW_DO_SWAP_4, x, 0);
}
