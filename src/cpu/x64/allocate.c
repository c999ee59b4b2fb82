// Gives values registers, stretch by stretch. When none is free, the value needed last goes to memory.
#include "cpu/x64/assembler.h"

#include <string.h>

typedef struct {
    uint32_t next_use; // In the current stretch, or FW_NONE.
    uint32_t stretch;  // Of that use.
    bool is_used, escapes;
} usage;

typedef struct {
    x64_assembler *a;
    usage *usages;
    uint32_t (*later_uses)[4]; // For each step: the next use of each operand, and of the result.
    x64_value held[X64_VECTOR_REGISTERS];
    uint32_t locked; // The registers that the current step needs.
} allocator;

static void encode(x64_assembler *a, x64_instruction instruction) {
    FW_RESERVE(a->context, a->out.code, a->out.code.count + X64_LONGEST);
    a->out.code.count += (uint32_t)fw_x64_encode(&instruction, a->out.code.at + a->out.code.count);
}

// Walks backward, which also finds the steps whose results nobody reads.
static void find_uses(allocator *r) {
    for (uint32_t n = r->a->steps.count; n-- > 0;) {
        x64_step *step = &r->a->steps.at[n];
        step->is_dead = step->result && !r->usages[step->result].is_used;
        x64_value values[] = {step->operands[0], step->operands[1], step->operands[2], step->result};
        for (int i = 0; i < 4 && !step->is_dead; i++) {
            usage *use = &r->usages[values[i]];
            bool is_near = use->is_used && use->stretch == step->stretch;
            r->later_uses[n][i] = is_near ? use->next_use : FW_NONE;
            use->escapes |= use->is_used && !is_near;
        }
        for (int i = 0; i < 3 && !step->is_dead; i++) {
            r->usages[values[i]] = (usage){n, step->stretch, true, r->usages[values[i]].escapes};
        }
    }
}

static int register_of(const allocator *r, x64_value value) {
    for (int n = 0; n < r->a->free_registers; n++) {
        if (r->held[n] == value) {
            return n;
        }
    }
    return -1;
}

static void store_home(allocator *r, int reg) {
    x64_operand *home = &r->a->values.at[r->held[reg]].home;
    if (!home->is_memory) {
        *home = fw_x64_slot(r->a, X64_VECTOR_BYTES);
        encode(r->a, (x64_instruction){.form = X64_VSTORE, .reg = reg, .rm = *home});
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
        store_home(r, best);
        r->held[best] = 0;
    }
    r->locked |= 1U << best;
    return best;
}

static x64_operand anywhere(const allocator *r, x64_value value) {
    int reg = register_of(r, value);
    return reg >= 0 ? x64_register(reg) : r->a->values.at[value].home;
}

static int copy_to_register(allocator *r, x64_value value) {
    int reg = take_register(r);
    encode(r->a, (x64_instruction){.form = X64_VLOAD, .reg = reg, .rm = anywhere(r, value)});
    return reg;
}

static int in_register(allocator *r, x64_value value) {
    int reg = register_of(r, value);
    if (reg < 0) {
        reg = copy_to_register(r, value);
        r->held[reg] = value;
    }
    return reg;
}

static void retire_operands(allocator *r, const x64_step *step, const uint32_t *later) {
    for (int i = 0; i < 3 && step->operands[i]; i++) {
        int reg = register_of(r, step->operands[i]);
        r->usages[step->operands[i]].next_use = later[i];
        if (reg >= 0 && later[i] == FW_NONE) {
            r->held[reg] = 0;
        }
    }
}

// A multiply-add overwrites an operand, so it takes the form that overwrites one that is done with.
static void assign_multiply_add(allocator *r, const x64_step *step, const uint32_t *later,
                                x64_instruction *out) {
    const x64_value *x = step->operands;
    int overwritten = 2;
    for (int i = 0; i < 3; i++) {
        overwritten = later[i] == FW_NONE && register_of(r, x[i]) >= 0 ? i : overwritten;
    }
    bool is_reused = later[overwritten] == FW_NONE && register_of(r, x[overwritten]) >= 0;
    out->form += overwritten == 2 ? 0 : X64_VFMADD213PS - X64_VFMADD231PS;
    out->vvvv = in_register(r, x[overwritten == 0]);
    out->reg = is_reused ? register_of(r, x[overwritten]) : copy_to_register(r, x[overwritten]);
    out->rm = anywhere(r, x[overwritten == 2 ? 1 : 2]);
    retire_operands(r, step, later);
}

static void set_field(x64_instruction *out, char field, int reg) {
    switch (field) {
    case 'r': out->reg = reg; break;
    case 'v': out->vvvv = reg; break;
    case '4': out->immediate = reg; break;
    default: out->rm = x64_register(reg); break;
    }
}

// Returns the result's register.
static int assign(allocator *r, const x64_step *step, const uint32_t *later, x64_instruction *out) {
    r->locked = 0;
    for (int i = 0; i < 3 && step->operands[i]; i++) {
        int reg = register_of(r, step->operands[i]);
        r->locked |= reg >= 0 ? 1U << reg : 0;
    }
    if (out->form == X64_VFMADD231PS || out->form == X64_VFMADD231PD) {
        assign_multiply_add(r, step, later, out);
        return out->reg;
    }
    const char *fields = fw_x64_describe(out->form)->operands;
    const char *field = fields + 2;
    for (int i = 0; i < 3 && step->operands[i]; i++, field += 2) {
        if (*field == 'm') {
            out->rm = anywhere(r, step->operands[i]);
        } else {
            set_field(out, *field, in_register(r, step->operands[i]));
        }
    }
    retire_operands(r, step, later);
    r->locked = 0;
    int reg = step->result ? take_register(r) : -1;
    if (step->result) {
        set_field(out, fields[0], reg);
    }
    return reg;
}

void fw_x64_finish(x64_assembler *a) {
    allocator r = {a,
                   FW_NEW(a->context, usage, a->values.count),
                   fw_allocate(a->context, a->steps.count, sizeof *r.later_uses),
                   {0},
                   0};
    uint32_t *labels = FW_NEW(a->context, uint32_t, a->label_count);
    fw_ids jumps = {0}; // The end of each, and its label.
    find_uses(&r);
    for (uint32_t n = 0; n < a->steps.count; n++) {
        const x64_step *step = &a->steps.at[n];
        x64_instruction instruction = step->instruction;
        if (instruction.form == X64_NONE) {
            labels[instruction.immediate] = a->out.code.count;
        }
        if (step->is_dead || instruction.form == X64_NONE) {
            continue;
        }
        int reg = step->result || step->operands[0] ? assign(&r, step, r.later_uses[n], &instruction) : -1;
        encode(a, instruction);
        if (step->result) {
            r.held[reg] = step->result;
            r.usages[step->result].next_use = r.later_uses[n][3];
            if (r.usages[step->result].escapes) {
                store_home(&r, reg);
            }
            r.held[reg] = r.later_uses[n][3] == FW_NONE ? 0 : step->result;
        } else if (instruction.form >= X64_JL && instruction.form <= X64_JLE) {
            FW_PUSH(a->context, jumps, a->out.code.count);
            FW_PUSH(a->context, jumps, (uint32_t)instruction.immediate);
        }
    }
    for (uint32_t n = 0; n < jumps.count; n += 2) {
        uint32_t distance = labels[jumps.at[n + 1]] - jumps.at[n];
        memcpy(a->out.code.at + jumps.at[n] - sizeof distance, &distance, sizeof distance);
    }
}
