// Interval arithmetic over the loop IR. What might wrap, and what it does not follow, can be anything.
#include "kernel/ranges.h"

#include <math.h>

#define LARGEST_EXACT 0x1p52
#define ANYTHING ((fw_range){-INFINITY, INFINITY})

static fw_range range_of_type(fw_dtype dtype) {
    switch (dtype) {
    case FW_BOOL: return (fw_range){0, 1};
    case FW_U8: return (fw_range){0, UINT8_MAX};
    case FW_I8: return (fw_range){INT8_MIN, INT8_MAX};
    case FW_I16: return (fw_range){INT16_MIN, INT16_MAX};
    case FW_I32: return (fw_range){INT32_MIN, INT32_MAX};
    default: return ANYTHING;
    }
}

static fw_range joined(fw_range a, fw_range b) {
    return (fw_range){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static double magnitude(fw_range a) {
    return fmax(-a.low, a.high);
}

static fw_range product(fw_range a, fw_range b) {
    if (isinf(magnitude(a)) || isinf(magnitude(b))) {
        return ANYTHING;
    }
    fw_range lower = {fmin(a.low * b.low, a.low * b.high), fmax(a.low * b.low, a.low * b.high)};
    return joined(lower,
                  (fw_range){fmin(a.high * b.low, a.high * b.high), fmax(a.high * b.low, a.high * b.high)});
}

// Of a quotient, a remainder or a shift to the right, none of which is larger than what it divides.
static fw_range quotient(fw_op op, fw_range a, fw_range b) {
    double most = op == FW_OP_REM ? fmin(magnitude(a), fmax(magnitude(b) - 1, 0)) : magnitude(a);
    return (fw_range){a.low >= 0 && b.low >= 0 ? 0 : -most, most};
}

static fw_range applied(const fw_inst *inst, const fw_range *x) {
    bool is_bool = inst->dtype == FW_BOOL;
    switch (inst->op) {
    case FW_OP_CAST: return x[0];
    case FW_OP_ADD: return (fw_range){x[0].low + x[1].low, x[0].high + x[1].high};
    case FW_OP_SUB: return (fw_range){x[0].low - x[1].high, x[0].high - x[1].low};
    case FW_OP_MUL: return product(x[0], x[1]);
    case FW_OP_NEG: return (fw_range){-x[0].high, -x[0].low};
    case FW_OP_ABS: return isinf(x[0].low) ? ANYTHING : (fw_range){0, magnitude(x[0])};
    case FW_OP_DIV:
    case FW_OP_REM:
    case FW_OP_SHR: return quotient(inst->op, x[0], x[1]);
    case FW_OP_MIN: return (fw_range){fmin(x[0].low, x[1].low), fmin(x[0].high, x[1].high)};
    case FW_OP_MAX: return (fw_range){fmax(x[0].low, x[1].low), fmax(x[0].high, x[1].high)};
    case FW_OP_AND:
        return x[0].low >= 0 && x[1].low >= 0
                   ? (fw_range){is_bool && x[0].low && x[1].low, fmin(x[0].high, x[1].high)}
                   : ANYTHING;
    case FW_OP_LT: return (fw_range){x[0].high < x[1].low, x[0].low < x[1].high};
    case FW_OP_LE: return (fw_range){x[0].high <= x[1].low, x[0].low <= x[1].high};
    case FW_OP_SELECT: return x[0].low == 1 ? x[1] : x[0].high == 0 ? x[2] : joined(x[1], x[2]);
    case FW_OP_CHECK: return x[0].low == 1 ? x[1] : joined(x[1], (fw_range){0, 0});
    default: return ANYTHING;
    }
}

static fw_range range_of(const fw_kernel *kernel, const fw_inst *inst, const fw_range *known,
                         int64_t longest_loop) {
    if (inst->kind == FW_INST_CONSTANT) {
        return (fw_range){(double)inst->scalar.integer, (double)inst->scalar.integer};
    }
    if (inst->kind == FW_INST_LOOP) {
        int64_t extent = kernel->loops[inst->number].extent;
        return (fw_range){0, (double)((extent > 0 ? extent : longest_loop) - 1)};
    }
    fw_range x[3] = {0};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        x[i] = known[inst->operands[i]];
    }
    return inst->kind == FW_INST_APPLY ? applied(inst, x) : ANYTHING;
}

// An i64 that is unbounded at one end may have wrapped to the other, unless it was only chosen from its
// operands.
const fw_range *fw_kernel_ranges(fw_context *context, const fw_kernel *kernel, int64_t longest_loop) {
    fw_range *ranges = FW_NEW(context, fw_range, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        fw_range whole = range_of_type(inst->dtype);
        fw_range range = fw_is_float(inst->dtype) ? whole : range_of(kernel, inst, ranges, longest_loop);
        bool is_chosen = inst->kind == FW_INST_APPLY && (inst->op == FW_OP_MIN || inst->op == FW_OP_MAX);
        bool fits = range.low >= whole.low && range.high <= whole.high &&
                    (is_chosen || magnitude(range) < LARGEST_EXACT);
        ranges[ref] = fits ? range : whole;
    }
    return ranges;
}
