// Loads that stay within pairs of neighbours, as those of complex numbers and of rotary embeddings do: each
// lane takes the first of its pair, the second, or the other one. That is one load and one shuffle, as long
// as the vector starts at an even position, which launch.c sees to.
#include "cpu/lower/compiler.h"

#include <stdlib.h>
#include <string.h>

enum { LARGEST = 1 << 20, MOST_TERMS = 8 };

// An address at the positions 0 and 1 of the vector loop, and how much it grows from each pair to the next.
// It may also have terms that are the same in every lane.
typedef struct {
    bool is_known;
    int64_t at[2], growth;
    uint32_t term_count;
    fw_ref terms[MOST_TERMS]; // In rising order.
} pattern;

static bool varies(const fw_kernel *kernel, const fw_inst *inst) {
    return inst->varies >> kernel->vector_loop & 1;
}

static pattern sum(pattern x, pattern y) {
    if (!x.is_known || !y.is_known || x.term_count + y.term_count > MOST_TERMS) {
        return (pattern){0};
    }
    pattern total = {true, {x.at[0] + y.at[0], x.at[1] + y.at[1]}, .growth = x.growth + y.growth};
    for (uint32_t i = 0, k = 0; i < x.term_count || k < y.term_count;) {
        bool is_left = k == y.term_count || (i < x.term_count && x.terms[i] < y.terms[k]);
        total.terms[total.term_count++] = is_left ? x.terms[i++] : y.terms[k++];
    }
    return total;
}

static pattern pattern_of(const fw_kernel *kernel, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    if (inst->kind == FW_INST_APPLY && inst->is_address && inst->op == FW_OP_ADD) {
        return sum(pattern_of(kernel, inst->operands[0]), pattern_of(kernel, inst->operands[1]));
    }
    if (inst->kind == FW_INST_CONSTANT && llabs(inst->scalar.integer) < LARGEST) {
        return (pattern){true, .at = {inst->scalar.integer, inst->scalar.integer}};
    }
    if (!varies(kernel, inst)) {
        return (pattern){true, .term_count = 1, .terms = {ref}};
    }
    if (inst->kind != FW_INST_APPLY || !inst->is_address || inst->operand_count != 2) {
        return (pattern){inst->kind == FW_INST_LOOP, {0, 1}, .growth = 2};
    }
    pattern x = pattern_of(kernel, inst->operands[0]);
    const fw_inst *right = &kernel->insts.at[inst->operands[1]];
    int64_t k = right->scalar.integer;
    if (!x.is_known || x.term_count || right->kind != FW_INST_CONSTANT) {
        return (pattern){0};
    }
    bool halves = k == 1 && x.growth % 2 == 0;
    switch (inst->op) {
    case FW_OP_MUL:
        return llabs(k) < LARGEST && llabs(x.growth) + llabs(x.at[0]) + llabs(x.at[1]) < LARGEST
                   ? (pattern){true, {x.at[0] * k, x.at[1] * k}, .growth = x.growth * k}
                   : (pattern){0};
    case FW_OP_SHR: return (pattern){halves, {x.at[0] >> 1, x.at[1] >> 1}, .growth = x.growth / 2};
    case FW_OP_AND: return (pattern){halves, .at = {x.at[0] & 1, x.at[1] & 1}};
    default: return (pattern){0};
    }
}

// It is unknown unless the instruction is a load that stays within pairs.
static pattern pairs_of(const fw_kernel *kernel, const fw_inst *inst) {
    bool is_gather = inst->kind == FW_INST_LOAD && varies(kernel, &kernel->insts.at[inst->operands[0]]);
    pattern p = is_gather ? pattern_of(kernel, inst->operands[0]) : (pattern){0};
    p.is_known = p.is_known && p.growth == 2 && llabs(p.at[0] - p.at[1]) <= 1 && llabs(p.at[0]) < LARGEST;
    return p;
}

// Where the pairs start, if the kernel reads both elements of each, so that whole vectors lie in the buffer.
// A load that repeats one of the two needs another load for that.
static bool find_whole_pairs(const fw_kernel *kernel, const fw_inst *access, pattern p, int64_t *first) {
    *first = FW_MIN(p.at[0], p.at[1]);
    for (fw_ref ref = 0; p.at[0] == p.at[1] && ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        pattern other = inst->number == access->number ? pairs_of(kernel, inst) : (pattern){0};
        if (other.is_known && other.at[0] == other.at[1] && llabs(other.at[0] - p.at[0]) == 1 &&
            other.term_count == p.term_count &&
            !memcmp(other.terms, p.terms, p.term_count * sizeof(fw_ref))) {
            *first = FW_MIN(p.at[0], other.at[0]);
            return true;
        }
    }
    return p.at[0] != p.at[1];
}

bool fw_loads_pairs(const compiler *c, const fw_inst *access) {
    if (is_wide(access->dtype) || !c->a.isa->has_masks ||
        c->sections.count) { // A section may start anywhere.
        return false;
    }
    pattern p = pairs_of(c->kernel, access);
    return p.is_known &&
           (fw_dtype_bytes(access->dtype) == 4 || find_whole_pairs(c->kernel, access, p, &(int64_t){0}));
}

// The last lane may lie past the buffer.
static asm_value load_all_but_last(compiler *c, fw_operand memory) {
    int32_t mask[FW_MOST_LANES];
    for (int lane = 0; lane < c->lanes; lane++) {
        mask[lane] = lane + 1 < c->lanes ? -1 : 0;
    }
    return fw_asm_read(&c->a, FW_DO_LOAD_MASKED, fw_asm_constant(&c->a, mask), memory, 0);
}

void fw_point_to_pairs(compiler *c, const fw_inst *access, int reg) {
    pattern p = pairs_of(c->kernel, access);
    general(c, FW_DO_LOAD_8, reg, buffer_of(access));
    for (uint32_t n = 0; n < p.term_count; n++) {
        general(c, FW_DO_LOAD_8, FW_SCRATCH_A, c->bindings[p.terms[n]].scalar);
        general(c, FW_DO_ADDRESS, reg, fw_indexed(reg, FW_SCRATCH_A, fw_dtype_bytes(access->dtype), 0));
    }
}

asm_value fw_lanes_load_pairs(compiler *c, const fw_inst *access) {
    pattern p = pairs_of(c->kernel, access);
    int64_t first = 0;
    bool is_whole = find_whole_pairs(c->kernel, access, p, &first);
    int bytes = fw_dtype_bytes(access->dtype);
    int stream = c->bindings[access - c->kernel->insts.at].stream;
    if (!stream) {
        fw_point_to_pairs(c, access, stream = FW_SCRATCH_C);
    }
    fw_operand memory = fw_indexed(stream, FW_POSITION, bytes, (lane_offset(c) + first) * bytes);
    asm_value x = !is_whole   ? load_all_but_last(c, memory)
                  : bytes < 4 ? fw_lanes_unpack(c, access->dtype, 0, memory)
                              : fw_asm_read(&c->a, FW_DO_MOVE, 0, memory, 0);
    if (p.at[0] == p.at[1]) {
        return perform(c, p.at[0] == first ? FW_DO_REPEAT_EVEN : FW_DO_REPEAT_ODD, x, 0);
    }
    return p.at[0] < p.at[1] ? x : perform(c, FW_DO_SWAP_4, x, 0);
}

// Whether an integer depends on nothing but the parity of the position, and if so its value for this one.
static bool at_parity(const fw_kernel *kernel, fw_ref ref, int parity, int depth, fw_scalar *value) {
    const fw_inst *inst = &kernel->insts.at[ref];
    *value = inst->scalar;
    bool is_simple = inst->op == FW_OP_AND || inst->op == FW_OP_ADD || fw_is_comparison(inst->op);
    if (inst->kind != FW_INST_APPLY || !is_simple || !depth) {
        return inst->kind == FW_INST_CONSTANT && inst->dtype == FW_I64;
    }
    const fw_inst *left = &kernel->insts.at[inst->operands[0]];
    fw_scalar x[2] = {{.integer = parity}};
    if (left->dtype != FW_I64 || !at_parity(kernel, inst->operands[1], parity, depth - 1, &x[1])) {
        return false;
    }
    bool is_last_bit =
        inst->op == FW_OP_AND && left->kind == FW_INST_LOOP && varies(kernel, left) && x[1].integer == 1;
    if (!is_last_bit && !at_parity(kernel, inst->operands[0], parity, depth - 1, &x[0])) {
        return false;
    }
    *value = fw_scalar_apply(inst->op, inst->dtype, FW_I64, x);
    return true;
}

bool fw_lanes_apply_parity(compiler *c, fw_ref ref) {
    enum { DEEPEST = 4 };
    fw_scalar holds[2];
    if (!c->a.out.takes_pairs || c->in_tail || c->kernel->insts.at[ref].dtype != FW_BOOL ||
        !at_parity(c->kernel, ref, 0, DEEPEST, &holds[0]) ||
        !at_parity(c->kernel, ref, 1, DEEPEST, &holds[1])) {
        return false;
    }
    uint64_t pair = (uint64_t)(holds[0].integer | holds[1].integer << 32) * UINT32_MAX;
    c->bindings[ref].vector = one_vector(fw_asm_repeat(&c->a, pair, 8));
    return true;
}
