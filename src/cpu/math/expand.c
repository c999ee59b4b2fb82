// Copies a kernel, with a formula in the place of each operator that has one.
#include "cpu/math/formulas.h"
#include "cpu/math/math.h"

static fw_formula *const of_floats[FW_OP_COUNT] = {
    [FW_OP_EXP] = fw_expand_exp,         [FW_OP_EXP2] = fw_expand_exp2,
    [FW_OP_EXPM1] = fw_expand_expm1,     [FW_OP_SINH] = fw_expand_sinh,
    [FW_OP_COSH] = fw_expand_cosh,       [FW_OP_TANH] = fw_expand_tanh,
    [FW_OP_ROUGH_TANH] = fw_expand_tanh, [FW_OP_ERF] = fw_expand_erf,
    [FW_OP_ERFC] = fw_expand_erfc,       [FW_OP_LOG] = fw_expand_log,
    [FW_OP_LOG2] = fw_expand_log,        [FW_OP_LOG10] = fw_expand_log,
    [FW_OP_LOG1P] = fw_expand_log1p,     [FW_OP_ASINH] = fw_expand_asinh,
    [FW_OP_ACOSH] = fw_expand_acosh,     [FW_OP_ATANH] = fw_expand_atanh,
    [FW_OP_POW] = fw_expand_pow,         [FW_OP_SIN] = fw_expand_circular,
    [FW_OP_COS] = fw_expand_circular,    [FW_OP_TAN] = fw_expand_circular,
    [FW_OP_ASIN] = fw_expand_arc,        [FW_OP_ACOS] = fw_expand_arc,
    [FW_OP_ATAN] = fw_expand_atan,       [FW_OP_ATAN2] = fw_expand_atan2,
    [FW_OP_HYPOT] = fw_expand_hypot,     [FW_OP_REM] = fw_expand_fmod,
    [FW_OP_CAST] = fw_expand_cast,       [FW_OP_NEXTAFTER] = fw_expand_nextafter};

static fw_formula *const of_integers[FW_OP_COUNT] = {
    [FW_OP_DIV] = fw_expand_division, [FW_OP_REM] = fw_expand_division, [FW_OP_POW] = fw_expand_integer_pow};

static fw_ref horner(expander *e, fw_ref x, const double *coefficients, size_t count, size_t step) {
    size_t n = (count - 1) / step * step;
    fw_ref sum = number(e, x, coefficients[n]);
    while (n) {
        n -= step;
        sum = multiply_add(e, sum, x, number(e, x, coefficients[n]));
    }
    return sum;
}

// A long chain of multiply-adds would leave the processor waiting, so its odd and even powers go side by
// side. The lowest two are added last, which rounds as well as one chain does.
fw_ref fw_polynomial(expander *e, fw_ref x, const double *coefficients, size_t count) {
    enum { LONGEST_CHAIN = 9, LAST = 2 };
    if (count <= LONGEST_CHAIN) {
        return horner(e, x, coefficients, count, 1);
    }
    fw_ref square = multiply(e, x, x);
    fw_ref even = horner(e, square, coefficients + LAST, count - LAST, 2);
    fw_ref sum = multiply_add(e, horner(e, square, coefficients + LAST + 1, count - LAST - 1, 2), x, even);
    for (size_t n = LAST; n-- > 0;) {
        sum = multiply_add(e, sum, x, number(e, x, coefficients[n]));
    }
    return sum;
}

fw_ref fw_unless_rare(expander *e, fw_ref is_rare, fw_ref usual) {
    fw_inst call = e->model;
    call.operands[call.operand_count++] = is_rare;
    return choose(e, is_rare, add_inst(e, call), usual);
}

const fw_kernel *fw_expand_math(fw_context *context, const fw_kernel *kernel) {
    expander e = {.context = context, .kernel = fw_duplicate(context, kernel, 1, sizeof *kernel)};
    e.kernel->insts.count = e.kernel->insts.capacity = 0;
    fw_ref *moved = FW_NEW(context, fw_ref, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        fw_inst *inst = &e.model;
        *inst = kernel->insts.at[ref];
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            inst->operands[i] = moved[inst->operands[i]];
        }
        fw_formula *formula = NULL;
        if (inst->kind == FW_INST_APPLY && !inst->is_address) {
            formula = (fw_is_float(type_of(&e, inst->operands[0])) ? of_floats : of_integers)[inst->op];
        }
        moved[ref] = formula ? formula(&e, inst->operands[0], inst->operands[1]) : add_inst(&e, *inst);
    }
    return e.kernel;
}
