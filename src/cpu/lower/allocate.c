// The register allocator. In each region of straight-line code (see assembler.h), a backward walk finds the
// next use of every value, and a forward walk assigns registers and encodes the instructions. When no
// register is free, the value that is needed last is spilled to the frame.
#include "cpu/lower/assembler.h"

typedef struct {
    uint32_t next_use; // In the current region, or FW_NONE.
    uint32_t region;   // Of that use.
    bool is_used, escapes;
} usage;

typedef struct {
    assembler *a;
    usage *usages;
    uint32_t (*later_uses)[4]; // For each step: the next use of each operand, and of the result.
    asm_value held[FW_MOST_VECTOR_REGISTERS];
    uint32_t locked; // The registers that the current step needs.
} allocator;

static void encode(assembler *a, fw_action action) {
    FW_RESERVE(a->context, a->out.code, a->out.code.count + FW_LONGEST_ACTION);
    a->out.code.count += (uint32_t)a->isa->emit(&action, a->out.code.at + a->out.code.count);
}

// Walks backward, which also finds the steps whose results nobody reads.
static void find_uses(allocator *r) {
    for (uint32_t n = r->a->steps.count; n-- > 0;) {
        asm_step *step = &r->a->steps.at[n];
        step->is_dead = step->result && !r->usages[step->result].is_used;
        asm_value values[] = {step->values[0], step->values[1], step->values[2], step->result};
        for (int i = 0; i < 4 && !step->is_dead; i++) {
            usage *use = &r->usages[values[i]];
            bool is_near = use->is_used && use->region == step->region;
            r->later_uses[n][i] = is_near ? use->next_use : FW_NONE;
            use->escapes |= use->is_used && !is_near;
        }
        for (int i = 0; i < 3 && !step->is_dead; i++) {
            r->usages[values[i]] = (usage){n, step->region, true, r->usages[values[i]].escapes};
        }
    }
}

static int register_of(const allocator *r, asm_value value) {
    for (int n = 0; n < r->a->free_registers; n++) {
        if (r->held[n] == value) {
            return n;
        }
    }
    return -1;
}

static void spill(allocator *r, int reg) {
    fw_operand *memory = &r->a->values.at[r->held[reg]].memory;
    if (!memory->is_memory) {
        *memory = fw_asm_slot(r->a, (size_t)r->a->isa->vector_bytes);
        encode(r->a, (fw_action){.primitive = FW_DO_STORE, .d = *memory, .operands = {fw_register(reg)}});
    }
}

static int take_register(allocator *r) {
    int best = -1;
    for (int n = 0; n < r->a->free_registers && (best < 0 || r->held[best]); n++) {
        if (!(r->locked >> n & 1) &&
            (best < 0 || !r->held[n] || r->usages[r->held[n]].next_use > r->usages[r->held[best]].next_use)) {
            best = n;
        }
    }
    if (r->held[best]) {
        spill(r, best);
        r->held[best] = 0;
    }
    r->locked |= 1U << best;
    return best;
}

static fw_operand anywhere(const allocator *r, asm_value value) {
    int reg = register_of(r, value);
    return reg >= 0 ? fw_register(reg) : r->a->values.at[value].memory;
}

static int in_register(allocator *r, asm_value value) {
    int reg = register_of(r, value);
    if (reg < 0) {
        reg = take_register(r);
        encode(r->a,
               (fw_action){.primitive = FW_DO_MOVE, .d = fw_register(reg), .operands = {anywhere(r, value)}});
        r->held[reg] = value;
    }
    return reg;
}

static void retire_operands(allocator *r, const asm_step *step, const uint32_t *later) {
    for (int i = 0; i < 3 && step->values[i]; i++) {
        int reg = register_of(r, step->values[i]);
        r->usages[step->values[i]].next_use = later[i];
        if (reg >= 0 && later[i] == FW_NONE) {
            r->held[reg] = 0;
        }
    }
}

// The result takes the register of an operand that is done with, the last one if it can, since a multiply-add
// overwrites its addend.
static int result_register(allocator *r, const fw_action *action, int count) {
    for (int i = count; i-- > 0;) {
        if (!action->operands[i].is_memory && !r->held[action->operands[i].base]) {
            return action->operands[i].base;
        }
    }
    r->locked = 0;
    return take_register(r);
}

static void assign(allocator *r, const asm_step *step, const uint32_t *later, fw_action *action) {
    int count = 0;
    r->locked = 0;
    for (; count < 3 && step->values[count]; count++) {
        int reg = register_of(r, step->values[count]);
        r->locked |= reg >= 0 ? 1U << reg : 0;
    }
    for (int i = 0; i < count; i++) {
        bool may_be_memory = i && i + 1 == count && !step->has_address;
        action->operands[i] =
            may_be_memory ? anywhere(r, step->values[i]) : fw_register(in_register(r, step->values[i]));
    }
    retire_operands(r, step, later);
    if (step->result) {
        action->d = fw_register(result_register(r, action, count));
    }
}

void fw_asm_finish(assembler *a) {
    allocator r = {a,
                   FW_NEW(a->context, usage, a->values.count),
                   fw_allocate(a->context, a->steps.count, sizeof *r.later_uses),
                   {0},
                   0};
    uint32_t *labels = FW_NEW(a->context, uint32_t, a->label_count);
    fw_ids jumps = {0}; // The end of each, and its label.
    find_uses(&r);
    for (uint32_t n = 0; n < a->steps.count; n++) {
        const asm_step *step = &a->steps.at[n];
        fw_action action = step->action;
        if (action.primitive == FW_DO_LABEL) {
            labels[action.immediate] = a->out.code.count;
        }
        if (step->is_dead || action.primitive == FW_DO_LABEL) {
            continue;
        }
        assign(&r, step, r.later_uses[n], &action);
        encode(a, action);
        if (step->result) {
            int reg = action.d.base;
            r.held[reg] = step->result;
            r.usages[step->result].next_use = r.later_uses[n][3];
            if (r.usages[step->result].escapes) {
                spill(&r, reg);
            }
            r.held[reg] = r.later_uses[n][3] == FW_NONE ? 0 : step->result;
        } else if (fw_is_jump(action.primitive)) {
            FW_PUSH(a->context, jumps, a->out.code.count);
            FW_PUSH(a->context, jumps, (uint32_t)action.immediate);
        }
    }
    for (uint32_t n = 0; n < jumps.count; n += 2) {
        a->isa->aim(a->out.code.at + jumps.at[n], (int32_t)(labels[jumps.at[n + 1]] - jumps.at[n]));
    }
}
