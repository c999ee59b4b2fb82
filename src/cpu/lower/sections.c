// Cuts the vector loop of a pointwise kernel where a comparison of its position changes, which is known as
// index-set splitting. Padding, `roll` and `triu` select, clamp or wrap by the position. Within a section
// each of those has one outcome, so a gather becomes a plain load, and what is not selected is not read at
// all.
//
// Section n gets its own copy of the body, as block n + 1. Its bounds may vary with the outer loops.
#include "cpu/lower/compiler.h"

#include <math.h>
#include <stdlib.h>

enum {
    SHORTEST_CUT_ROW = 32,
    LONGEST_CUT_BODY = 128,
    LONGEST_CHEAP_BODY = 12, // Selecting is much of its work, so it is cut although it has no gather.
    STEEPEST = 1 << 20,
};

static const int64_t FARTHEST = INT64_C(1) << 40; // No loop is so long.

// An i64 that is `slope * position + factor * term + constant`. The term is the same in all lanes. Without
// one, the factor is 0.
typedef struct {
    bool is_known;
    int64_t slope, constant, factor;
    fw_ref term;
} line;

// A stretch of positions. Each end is the tighter one of a number and of an address, which may be FW_NONE.
typedef struct {
    int64_t low, high;
    fw_ref begin, end;
} stretch;

// How a difference compares with zero throughout a section.
typedef enum { OPEN, BELOW, LEVEL, ABOVE, NOT_BELOW, NOT_ABOVE } outcome;

typedef struct {
    fw_context *context;
    const fw_kernel *source;
    const fw_range *ranges;
    fw_kernel *kernel;
    fw_sections sections;
    bool is_too_many, has_ended_a_gather;
} cutter;

// For each instruction of the source.
typedef struct {
    fw_ref copy;
    line line;
} meaning;

static bool varies(const fw_kernel *kernel, const fw_inst *inst) {
    return inst->varies >> kernel->vector_loop & 1;
}

static fw_ref add(cutter *cut, fw_inst inst) {
    FW_PUSH(cut->context, cut->kernel->insts, inst);
    return cut->kernel->insts.count - 1;
}

static fw_ref constant(cutter *cut, fw_dtype dtype, fw_scalar scalar) {
    return add(cut, (fw_inst){.kind = FW_INST_CONSTANT, .dtype = dtype, .scalar = scalar});
}

static fw_ref number(cutter *cut, int64_t value) {
    return fw_add_address_constant(cut->context, cut->kernel, value);
}

// An absent operand leaves the other as it is.
static fw_ref combined(cutter *cut, fw_op op, fw_ref x, fw_ref y) {
    return x == FW_NONE || y == FW_NONE ? FW_MIN(x, y) : fw_add_address(cut->context, cut->kernel, op, x, y);
}

static fw_ref multiple_of(cutter *cut, line x) {
    return !x.factor       ? FW_NONE
           : x.factor == 1 ? x.term
                           : combined(cut, FW_OP_MUL, x.term, number(cut, x.factor));
}

static fw_ref offset_of(cutter *cut, line x) {
    fw_ref multiple = multiple_of(cut, x);
    return x.constant || !x.factor ? combined(cut, FW_OP_ADD, multiple, number(cut, x.constant)) : multiple;
}

static line of_number(int64_t value) {
    return (line){true, .constant = value};
}

static line of_term(fw_ref term) {
    return (line){true, .factor = 1, .term = term};
}

static line scaled(line x, int64_t by) {
    bool is_small = llabs(by) < STEEPEST && llabs(x.slope) < STEEPEST && llabs(x.factor) < STEEPEST &&
                    llabs(x.constant) < FARTHEST;
    return x.is_known && is_small ? (line){true, x.slope * by, x.constant * by, x.factor * by, x.term}
                                  : (line){0};
}

static line sum(cutter *cut, line x, line y) {
    if (!x.is_known || !y.is_known) {
        return (line){0};
    }
    line total = {true, x.slope + y.slope, x.constant + y.constant, x.factor + y.factor,
                  x.factor ? x.term : y.term};
    if (x.factor && y.factor && x.term != y.term) {
        fw_ref first = multiple_of(cut, x);
        total.term = combined(cut, FW_OP_ADD, first, multiple_of(cut, y));
        total.factor = 1;
    }
    return total;
}

static line difference(cutter *cut, line x, line y) {
    return sum(cut, x, scaled(y, -1));
}

static bool is_number(line x) {
    return x.is_known && !x.slope && !x.factor;
}

// An address cannot wrap, and another integer cannot if it is bounded.
static bool is_exact(const cutter *cut, fw_ref ref) {
    const fw_inst *inst = &cut->source->insts.at[ref];
    fw_range range = cut->ranges[ref];
    return inst->dtype == FW_I64 && (inst->is_address || fmax(-range.low, range.high) < 0x1p52);
}

static line applied_line(cutter *cut, const fw_inst *inst, line x, line y) {
    switch (inst->op) {
    case FW_OP_ADD: return sum(cut, x, y);
    case FW_OP_SUB: return difference(cut, x, y);
    case FW_OP_MUL:
        if (x.is_known && y.is_known && (is_number(x) || is_number(y))) {
            return is_number(y) ? scaled(x, y.constant) : scaled(y, x.constant);
        }
        break;
    case FW_OP_MIN:
    case FW_OP_MAX:
        if (is_number(x) && is_number(y)) {
            return (x.constant < y.constant) == (inst->op == FW_OP_MIN) ? x : y;
        }
        break;
    default: return (line){0};
    }
    return x.is_known && y.is_known && !x.slope && !y.slope
               ? of_term(combined(cut, inst->op, offset_of(cut, x), offset_of(cut, y)))
               : (line){0};
}

// A sum that is no address would be worked out in vectors, so it is followed back to its terms.
static line uniform_line(cutter *cut, fw_ref ref, const meaning *known) {
    fw_inst inst = cut->source->insts.at[ref];
    if (!is_exact(cut, ref)) {
        return (line){0};
    }
    if (inst.kind == FW_INST_CONSTANT || inst.is_address) {
        return inst.kind == FW_INST_CONSTANT ? of_number(inst.scalar.integer) : of_term(ref);
    }
    line applied = inst.kind == FW_INST_APPLY && inst.operand_count == 2
                       ? applied_line(cut, &inst, known[inst.operands[0]].line, known[inst.operands[1]].line)
                       : (line){0};
    fw_inst cast = {FW_INST_APPLY,         FW_OP_CAST,        FW_I64, .operand_count = 1, .operands = {ref},
                    .varies = inst.varies, .is_address = true};
    return applied.is_known ? applied : of_term(add(cut, cast));
}

// Of a remainder whose quotient is 0 or 1, the divisor. Otherwise 0.
static int64_t period_of(const cutter *cut, const fw_inst *inst) {
    if (inst->op != FW_OP_REM && inst->op != FW_OP_AND) {
        return 0;
    }
    const fw_inst *right = &cut->source->insts.at[inst->operands[1]];
    int64_t period = FW_MIN(right->scalar.integer, FARTHEST) + (inst->op == FW_OP_AND);
    fw_range range = cut->ranges[inst->operands[0]];
    bool divides = right->kind == FW_INST_CONSTANT && period > 0 && period < FARTHEST &&
                   (inst->op == FW_OP_REM || !(period & (period - 1)));
    return divides && range.low >= 0 && range.high < 2 * (double)period ? period : 0;
}

// The difference whose sign decides what an instruction gives.
static line question_of(cutter *cut, const fw_inst *inst, const meaning *known) {
    if (inst->kind != FW_INST_APPLY || inst->operand_count != 2 || !known[inst->operands[0]].line.is_known) {
        return (line){0};
    }
    line x = known[inst->operands[0]].line;
    int64_t period = period_of(cut, inst);
    if (period) {
        return sum(cut, x, of_number(-period));
    }
    bool compares = fw_is_comparison(inst->op) || inst->op == FW_OP_MIN || inst->op == FW_OP_MAX;
    line answer = compares ? difference(cut, x, known[inst->operands[1]].line) : (line){0};
    return llabs(answer.slope) == 1 ? answer : (line){0};
}

// Whether a tie has the same result as a first operand that is less. A clamp keeps its position on a tie, so
// that it is cut where the comparison with its bound is.
static bool ties_with_less(const fw_inst *inst, const meaning *known) {
    bool is_clamp = inst->op == FW_OP_MIN || inst->op == FW_OP_MAX;
    return is_clamp ? (inst->op == FW_OP_MIN) == (known[inst->operands[0]].line.slope != 0)
                    : inst->op == FW_OP_LE;
}

static meaning answered(cutter *cut, const fw_inst *inst, const meaning *known, outcome answer) {
    bool is_less = answer == BELOW || answer == NOT_ABOVE;
    meaning x = known[inst->operands[0]];
    if (fw_is_comparison(inst->op)) {
        bool asks_order = inst->op == FW_OP_LT || inst->op == FW_OP_LE;
        bool holds = asks_order ? is_less : (answer == LEVEL) == (inst->op == FW_OP_EQ);
        return (meaning){.copy = constant(cut, FW_BOOL, (fw_scalar){.integer = holds})};
    }
    int64_t period = period_of(cut, inst);
    if (!period || is_less) {
        return period || is_less == (inst->op == FW_OP_MIN) ? x : known[inst->operands[1]];
    }
    fw_inst wrapped = *inst;
    wrapped.op = FW_OP_SUB;
    wrapped.operands[0] = x.copy;
    wrapped.operands[1] = number(cut, period);
    return (meaning){add(cut, wrapped), sum(cut, x.line, of_number(-period))};
}

// What is left of an operator once some operands are constants, or FW_NONE.
static fw_ref folded(cutter *cut, const fw_inst *inst) {
    const fw_inst *insts = cut->kernel->insts.at;
    fw_scalar scalars[3] = {0};
    uint32_t constants = 0;
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        constants |= (uint32_t)(insts[inst->operands[i]].kind == FW_INST_CONSTANT) << i;
        scalars[i] = insts[inst->operands[i]].scalar;
    }
    if (inst->op == FW_OP_SELECT && constants & 1) {
        return inst->operands[scalars[0].integer ? 1 : 2];
    }
    if (inst->dtype == FW_BOOL && (inst->op == FW_OP_AND || inst->op == FW_OP_OR) && constants) {
        int side = !(constants & 1);
        return inst->operands[scalars[side].integer == (inst->op == FW_OP_AND) ? !side : side];
    }
    if (constants && !inst->is_address && (inst->op == FW_OP_CAST || inst->op == FW_OP_NOT)) {
        fw_dtype from = fw_dtype_register(insts[inst->operands[0]].dtype);
        return constant(cut, fw_dtype_register(inst->dtype),
                        fw_scalar_apply(inst->op, inst->dtype, from, scalars));
    }
    return FW_NONE;
}

static meaning copied(cutter *cut, fw_ref ref, const meaning *known) {
    const fw_inst *source = &cut->source->insts.at[ref];
    fw_inst inst = *source;
    line result = {inst.kind == FW_INST_LOOP, .slope = 1};
    for (uint32_t i = 0; i < inst.operand_count; i++) {
        inst.operands[i] = known[inst.operands[i]].copy;
    }
    if (inst.kind == FW_INST_APPLY) {
        fw_ref simpler = folded(cut, &inst);
        if (simpler != FW_NONE) {
            return (meaning){.copy = simpler};
        }
        if (inst.operand_count == 2 && is_exact(cut, ref)) {
            result =
                applied_line(cut, &inst, known[source->operands[0]].line, known[source->operands[1]].line);
        }
    } else if (inst.kind != FW_INST_LOOP &&
               varies(cut->source, &cut->source->insts.at[source->operands[0]])) {
        line base = known[source->operands[0]].line;
        if (base.is_known) {
            inst.operands[0] = offset_of(cut, base);
            inst.operands[1] = number(cut, base.slope);
            cut->has_ended_a_gather = true;
        }
    }
    return (meaning){add(cut, inst), result};
}

// The part of a stretch from one position on, or before it.
static stretch limited(cutter *cut, stretch whole, line position, bool is_end) {
    if (position.factor) {
        fw_ref *bound = is_end ? &whole.end : &whole.begin;
        *bound = combined(cut, is_end ? FW_OP_MIN : FW_OP_MAX, *bound, offset_of(cut, position));
    } else if (is_end) {
        whole.high = FW_MIN(whole.high, position.constant);
    } else {
        whole.low = FW_MAX(whole.low, position.constant);
    }
    return whole;
}

static void finish_section(cutter *cut, stretch part, const outcome *answers);

// Tries each outcome of an instruction, from the first positions to the last.
static void branch(cutter *cut, stretch whole, const outcome *answers, fw_ref ref, line question,
                   bool is_tie_less) {
    fw_op op = cut->source->insts.at[ref].op;
    bool rises = question.slope > 0;
    line root = scaled(question, -question.slope); // The position at which the difference is zero.
    line next = root;
    next.constant++;
    line last_cut = is_tie_less == rises ? next : root;
    outcome low = is_tie_less ? NOT_ABOVE : BELOW;
    outcome high = is_tie_less ? ABOVE : NOT_BELOW;
    bool has_level = op == FW_OP_EQ || op == FW_OP_NE;
    outcome *own = fw_duplicate(cut->context, answers, cut->source->insts.count, sizeof *own);
    own[ref] = rises ? low : high;
    finish_section(cut, limited(cut, whole, has_level ? root : last_cut, true), own);
    if (has_level) {
        own[ref] = LEVEL;
        finish_section(cut, limited(cut, limited(cut, whole, root, false), next, true), own);
    }
    own[ref] = rises ? high : low;
    finish_section(cut, limited(cut, whole, has_level ? next : last_cut, false), own);
}

// Copies the body for a stretch, unless that meets an open question, by which it is then cut further.
static void finish_section(cutter *cut, stretch part, const outcome *answers) {
    cut->is_too_many |= part.low < part.high && cut->sections.count == FW_MOST_SECTIONS;
    if (part.low >= part.high || cut->is_too_many) {
        return;
    }
    const fw_kernel *source = cut->source;
    uint32_t first = cut->kernel->insts.count;
    meaning *known = FW_NEW(cut->context, meaning, source->insts.count);
    for (fw_ref ref = 0; ref < source->insts.count; ref++) {
        const fw_inst *inst = &source->insts.at[ref];
        if (!varies(source, inst)) {
            known[ref] = (meaning){ref, uniform_line(cut, ref, known)};
            continue;
        }
        line question = answers[ref] ? (line){0} : question_of(cut, inst, known);
        if (question.is_known && llabs(question.slope) == 1 && scaled(question, 1).is_known) {
            branch(cut, part, answers, ref, question, ties_with_less(inst, known));
            return;
        }
        known[ref] = answers[ref] ? answered(cut, inst, known, answers[ref]) : copied(cut, ref, known);
    }
    uint32_t n = cut->sections.count++;
    for (fw_ref ref = first; ref < cut->kernel->insts.count; ref++) {
        fw_inst *inst = &cut->kernel->insts.at[ref];
        inst->block = varies(source, inst) ? n + 1 : 0;
    }
    cut->sections.bounds[2 * n] = combined(cut, FW_OP_MAX, part.begin, number(cut, part.low));
    cut->sections.bounds[2 * n + 1] = combined(cut, FW_OP_MIN, part.end, number(cut, part.high));
}

void fw_cut_into_sections(compiler *c) {
    fw_context *context = c->a.context;
    const fw_kernel *source = c->kernel;
    int64_t extent = source->loops[source->vector_loop].extent;
    uint32_t body = 0;
    bool is_fit = source->outer_count == source->loop_count && (extent < 0 || extent >= SHORTEST_CUT_ROW);
    for (const fw_inst *inst = source->insts.at; inst < source->insts.at + source->insts.count; inst++) {
        body += varies(source, inst);
        is_fit = is_fit && !fw_loads_pairs(c, inst);
    }
    if (!is_fit || body > LONGEST_CUT_BODY) {
        return;
    }
    cutter cut = {context, source, fw_kernel_ranges(context, source, FARTHEST),
                  .kernel = fw_kernel_copy(context, source)};
    finish_section(&cut, (stretch){0, extent < 0 ? INT64_MAX : extent, FW_NONE, FW_NONE},
                   FW_NEW(context, outcome, source->insts.count));
    if (cut.is_too_many || cut.sections.count < 2 ||
        !(cut.has_ended_a_gather || body <= LONGEST_CHEAP_BODY)) {
        return;
    }
    // The first body, and the copies that a question has cut short, are all that still varies in block 0.
    for (fw_inst *inst = cut.kernel->insts.at; inst < cut.kernel->insts.at + cut.kernel->insts.count;
         inst++) {
        *inst = !inst->block && varies(source, inst) ? (fw_inst){.kind = FW_INST_CONSTANT} : *inst;
    }
    cut.kernel->block_count = cut.sections.count + 1;
    fw_kernel_drop_dead_code(context, cut.kernel, cut.sections.bounds, 2 * cut.sections.count);
    c->kernel = cut.kernel;
    c->sections = cut.sections;
}
