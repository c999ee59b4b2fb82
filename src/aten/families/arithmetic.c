// Elementwise arithmetic, comparisons and logic.
#include "aten/families/common.h"

static fw_value number_operand(fw_lowering *l, uint32_t position) {
    return numeric(l, operand(l, position));
}

static fw_value lower_unary(fw_lowering *l) {
    return unary(l, l->detail, l->detail == FW_OP_NOT ? operand(l, 0) : number_operand(l, 0));
}

static fw_value lower_binary(fw_lowering *l) {
    bool keeps_bools = fw_op_describe(l->detail)->types & FW_ON_BOOL;
    return keeps_bools ? binary(l, l->detail, operand(l, 0), operand(l, 1))
                       : binary(l, l->detail, number_operand(l, 0), number_operand(l, 1));
}

// Eager takes a scale with no dimensions from the CPU as it takes a number: not rounded to a half type.
static fw_value scale_operand(fw_lowering *l, uint32_t position) {
    const fw_meta *meta = fw_arg_at(l, position)->kind == FW_ARG_TENSOR ? fw_arg_meta(l, position) : NULL;
    bool is_like_a_number = meta && !meta->sizes.rank && fw_eager_on(meta->device)->passes_scalars &&
                            meta->dtype != l->out->dtype;
    return is_like_a_number && fw_is_half(l->out->dtype) ? fw_arg_as(l, position, FW_F32)
                                                         : number_operand(l, position);
}

static fw_value lower_product(fw_lowering *l) {
    if (!fw_is_half(l->out->dtype)) {
        return lower_binary(l);
    }
    return multiply(l, l->eager->widens_either_factor ? scale_operand(l, 0) : operand(l, 0),
                    scale_operand(l, 1));
}

// With `out=`, whose type need not be the one that eager computes in.
static fw_value lower_binary_into(fw_lowering *l) {
    if (fw_common_dtype(l, 2) != l->out->dtype) {
        fw_decline(l, "its result goes to a tensor of another type");
    }
    return lower_binary(l);
}

static fw_value lower_rounding(fw_lowering *l) {
    return fw_is_float(l->out->dtype) ? unary(l, l->detail, exactly(l, 0, l->out->dtype)) : operand(l, 0);
}

static fw_value lower_round_to_decimals(fw_lowering *l) {
    int64_t decimals = fw_arg_int(l, 1);
    fw_value x = operand(l, 0);
    fw_value scale = number(l, x, pow(10, fabs((double)decimals)));
    return decimals < 0 ? multiply(l, unary(l, FW_OP_ROUND, divide(l, x, scale)), scale)
                        : divide(l, unary(l, FW_OP_ROUND, multiply(l, x, scale)), scale);
}

static fw_value lower_ldexp(fw_lowering *l) {
    return multiply(l, fw_arg_as(l, 0, FW_F64), unary(l, FW_OP_EXP2, fw_arg_as(l, 1, FW_F64)));
}

static fw_value lower_sign(fw_lowering *l) {
    return fw_sign(l, number_operand(l, 0));
}

static fw_value lower_reciprocal(fw_lowering *l) {
    return (l->detail ? inverse_root : reciprocal)(l, operand(l, 0));
}

static fw_value scaled(fw_lowering *l, fw_value x, uint32_t factor) {
    return fw_arg_given(l, factor) ? multiply(l, x, number_operand(l, factor)) : x;
}

static fw_value lower_sum(fw_lowering *l) {
    return binary(l, l->detail, number_operand(l, 0), scaled(l, number_operand(l, 1), 2));
}

static fw_value lower_reversed_difference(fw_lowering *l) {
    return subtract(l, number_operand(l, 1), scaled(l, number_operand(l, 0), 2));
}

static fw_value lower_add_product(fw_lowering *l) {
    return add(l, number_operand(l, 0),
               binary(l, l->detail, scaled(l, number_operand(l, 1), 3), number_operand(l, 2)));
}

static fw_value lower_fma(fw_lowering *l) {
    fw_value a = number_operand(l, 0);
    fw_value b = number_operand(l, 1);
    fw_value c = number_operand(l, 2);
    return fw_is_float(l->out->dtype) ? fw_fma(l->graph, a, b, c) : add(l, multiply(l, a, b), c);
}

static fw_value divisor(fw_lowering *l, fw_value y) {
    return fw_is_float(dtype_of(l, y)) || !l->eager->raises_on_zero_divisor
               ? y
               : fw_check(l->graph, FW_FAULT_ZERO_DIVISION, unequal(l, y, number(l, y, 0)), y);
}

// Whether a truncating division left a remainder on the other side of zero from its divisor.
static fw_value overshoots(fw_lowering *l, fw_value rest, fw_value y) {
    return both(l, unequal(l, rest, number(l, rest, 0)), unequal(l, is_negative(l, rest), is_negative(l, y)));
}

static fw_value lower_floor_divide(fw_lowering *l) {
    fw_value x = numeric(l, exactly(l, 0, l->out->dtype));
    fw_value y = divisor(l, scale_operand(l, 1));
    fw_value rest = binary(l, FW_OP_REM, x, y);
    fw_value quotient = divide(l, subtract(l, x, rest), y);
    quotient = where(l, overshoots(l, rest, y), plus(l, quotient, -1), quotient);
    if (!fw_is_float(dtype_of(l, x))) {
        return quotient;
    }
    fw_value floored = unary(l, FW_OP_FLOOR, quotient);
    floored =
        where(l, less(l, number(l, x, 0.5), subtract(l, quotient, floored)), plus(l, floored, 1), floored);
    floored =
        where(l, is_zero(l, quotient), binary(l, FW_OP_COPYSIGN, number(l, x, 0), divide(l, x, y)), floored);
    return where(l, is_zero(l, y), divide(l, x, y), floored);
}

static fw_value lower_divide(fw_lowering *l) {
    if (fw_arg_is_text(l, 2, "floor")) {
        return lower_floor_divide(l);
    }
    fw_value y = divisor(l, scale_operand(l, 1));
    fw_value quotient = divide(l, number_operand(l, 0), y);
    bool truncates = fw_arg_given(l, 2) && fw_is_float(l->out->dtype);
    return truncates ? unary(l, FW_OP_TRUNC, fw_rounded_to(l, quotient, l->out->dtype)) : quotient;
}

static fw_value lower_remainder(fw_lowering *l) {
    fw_value y = fw_rounded_to(l, divisor(l, number_operand(l, 1)), l->out->dtype);
    fw_value rest = binary(l, FW_OP_REM, exactly(l, 0, l->out->dtype), y);
    return l->detail ? where(l, overshoots(l, rest, y), add(l, rest, y), rest) : rest;
}

static fw_value lower_power(fw_lowering *l) {
    if (fw_arg_is_constant(l, 1) && fw_is_float(l->out->dtype)) {
        return fw_constant_power(l, operand(l, 0), fw_arg_real(l, 1));
    }
    if (fw_arg_is_constant(l, 1) && fw_arg_real(l, 1) < 0) {
        fw_decline(l, "integers have no negative powers");
    }
    return fw_arg_equals(l, 1, 2) ? square(l, number_operand(l, 0))
                                  : binary(l, FW_OP_POW, number_operand(l, 0), number_operand(l, 1));
}

static fw_value lower_extreme_of_numbers(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_value y = operand(l, 1);
    return where(l, is_nan(l, x), y, where(l, is_nan(l, y), x, binary(l, l->detail, x, y)));
}

static fw_value lower_nextafter(fw_lowering *l) {
    if (fw_is_half(l->out->dtype)) {
        fw_decline(l, "it steps through a half type");
    }
    return lower_binary(l);
}

enum { SWAPPED = 1 << 8 };
_Static_assert((int)FW_OP_COUNT <= (int)SWAPPED, "the flag lies above every operator");

static fw_value lower_comparison(fw_lowering *l) {
    fw_dtype dtype = fw_common_dtype(l, 2);
    uint32_t first = l->detail & SWAPPED ? 1 : 0;
    return binary(l, l->detail & ~SWAPPED, numeric(l, exactly(l, first, dtype)),
                  numeric(l, exactly(l, 1 - first, dtype)));
}

static fw_value lower_logic(fw_lowering *l) {
    fw_value x = fw_arg_as(l, 0, FW_BOOL);
    return l->detail == FW_OP_NOT ? unary(l, FW_OP_NOT, x)
                                  : binary(l, l->detail, x, fw_arg_as(l, 1, FW_BOOL));
}

static fw_value lower_classify(fw_lowering *l) {
    fw_value x = exactly(l, 0, fw_arg_meta(l, 0)->dtype);
    if (!fw_is_float(dtype_of(l, x))) {
        return fw_zero_result(l, 0);
    }
    return l->detail ? is_infinite(l, x) : is_nan(l, x);
}

static fw_value lower_signbit(fw_lowering *l) {
    fw_value x = numeric(l, fw_arg_wide(l, 0));
    return is_negative(l, fw_is_float(dtype_of(l, x)) ? binary(l, FW_OP_COPYSIGN, number(l, x, 1), x) : x);
}

// A value that is only passed along keeps exactly the digits of its type.
static fw_value passed(fw_lowering *l, uint32_t position) {
    return fw_arg_at(l, position)->kind == FW_ARG_TENSOR ? operand(l, position)
                                                         : exactly(l, position, l->out->dtype);
}

static fw_value lower_where(fw_lowering *l) {
    return where(l, fw_arg_as(l, 0, FW_BOOL), passed(l, 1), passed(l, 2));
}

static fw_value lower_masked_fill(fw_lowering *l) {
    return where(l, fw_arg_as(l, 1, FW_BOOL), passed(l, 2), operand(l, 0));
}

static fw_value lower_clamp(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_dtype dtype = l->out->dtype;
    for (uint32_t n = 1; n < 3 && fw_is_integer(dtype); n++) {
        fw_scalar bound = {.integer = fw_arg_at(l, n)->kind == FW_ARG_INT ? fw_arg_int(l, n) : 0};
        if (fw_scalar_cast(dtype, FW_I64, bound).integer != bound.integer) {
            fw_decline(
                l, "a bound is out of its type's range, which each version of PyTorch treats in its own way");
        }
    }
    x = fw_arg_given(l, 1) ? binary(l, FW_OP_MAX, x, passed(l, 1)) : x;
    return fw_arg_given(l, 2) ? binary(l, FW_OP_MIN, x, passed(l, 2)) : x;
}

static fw_value lower_clamp_max(fw_lowering *l) {
    return fw_lower_as(l, "clamp", (fw_arg[]){l->args[0], {.kind = FW_ARG_NONE}, l->args[1]}, 3, l->out);
}

static fw_value lower_lerp(fw_lowering *l) {
    fw_value start = operand(l, 0);
    fw_value end = operand(l, 1);
    fw_value weight = operand(l, 2);
    fw_value is_near = less(l, unary(l, FW_OP_ABS, weight), number(l, weight, 0.5));
    return fw_fma(l->graph, where(l, is_near, weight, plus(l, weight, -1)), subtract(l, end, start),
                  where(l, is_near, start, end));
}

#define UNARY(name, op) {name ".default", lower_unary, FW_OP_##op, NULL}
#define BOTH(name) name ".Tensor " name ".Scalar"
#define THREE(name) BOTH(name) " " name ".Scalar_Tensor"
#define SHIFT(side)                                                                                     \
    "bitwise_" side "_shift.Tensor bitwise_" side "_shift.Tensor_Scalar bitwise_" side "_shift.Scalar_" \
    "Tensor "

const fw_rule fw_arithmetic_rules[] = {
    UNARY("neg", NEG),
    UNARY("abs", ABS),
    UNARY("bitwise_not", NOT),
    UNARY("sqrt", SQRT),
    UNARY("exp", EXP),
    UNARY("exp2", EXP2),
    UNARY("expm1", EXPM1),
    UNARY("log", LOG),
    UNARY("log2", LOG2),
    UNARY("log10", LOG10),
    UNARY("log1p", LOG1P),
    UNARY("sin", SIN),
    UNARY("cos", COS),
    UNARY("tan", TAN),
    UNARY("asin", ASIN),
    UNARY("acos", ACOS),
    UNARY("atan", ATAN),
    UNARY("sinh", SINH),
    UNARY("cosh", COSH),
    UNARY("tanh", TANH),
    UNARY("asinh", ASINH),
    UNARY("acosh", ACOSH),
    UNARY("atanh", ATANH),
    UNARY("erf", ERF),
    UNARY("erfc", ERFC),
    {"lgamma.default", lower_unary, FW_OP_LGAMMA, fw_offer_guarded},
    {"floor.default", lower_rounding, FW_OP_FLOOR, NULL},
    {"ceil.default", lower_rounding, FW_OP_CEIL, NULL},
    {"trunc.default", lower_rounding, FW_OP_TRUNC, NULL},
    {"round.default", lower_rounding, FW_OP_ROUND, NULL},
    {"round.decimals", lower_round_to_decimals, 0, NULL},
    {"ldexp.Tensor", lower_ldexp, 0, NULL},
    {"sign.default sgn.default", lower_sign, 0, NULL},
    {"signbit.default", lower_signbit, 0, NULL},
    {"reciprocal.default", lower_reciprocal, false, NULL},
    {"rsqrt.default", lower_reciprocal, true, NULL},
    {BOTH("add"), lower_sum, FW_OP_ADD, NULL},
    {BOTH("sub"), lower_sum, FW_OP_SUB, NULL},
    {BOTH("rsub"), lower_reversed_difference, 0, NULL},
    {BOTH("mul"), lower_product, FW_OP_MUL, NULL},
    {BOTH("div") " div.Tensor_mode div.Scalar_mode", lower_divide, 0, NULL},
    {"floor_divide.default floor_divide.Scalar", lower_floor_divide, 0, NULL},
    {THREE("remainder"), lower_remainder, true, NULL},
    {BOTH("fmod"), lower_remainder, false, NULL},
    {"pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", lower_power, 0, NULL},
    {"addcmul.default", lower_add_product, FW_OP_MUL, NULL},
    {"addcdiv.default", lower_add_product, FW_OP_DIV, NULL},
    {"prims.fma.default", lower_fma, 0, NULL},
    {"maximum.default", lower_binary, FW_OP_MAX, NULL},
    {"minimum.default", lower_binary, FW_OP_MIN, NULL},
    {"maximum.out", lower_binary_into, FW_OP_MAX, NULL},
    {"minimum.out", lower_binary_into, FW_OP_MIN, NULL},
    {"fmax.default", lower_extreme_of_numbers, FW_OP_MAX, NULL},
    {"fmin.default", lower_extreme_of_numbers, FW_OP_MIN, NULL},
    {"atan2.default", lower_binary, FW_OP_ATAN2, NULL},
    {"hypot.default", lower_binary, FW_OP_HYPOT, NULL},
    {BOTH("copysign"), lower_binary, FW_OP_COPYSIGN, NULL},
    {"nextafter.default", lower_nextafter, FW_OP_NEXTAFTER, NULL},
    {THREE("bitwise_and"), lower_binary, FW_OP_AND, NULL},
    {THREE("bitwise_or"), lower_binary, FW_OP_OR, NULL},
    {THREE("bitwise_xor"), lower_binary, FW_OP_XOR, NULL},
    {SHIFT("left") BOTH("__lshift__"), lower_binary, FW_OP_SHL, NULL},
    {SHIFT("right") BOTH("__rshift__"), lower_binary, FW_OP_SHR, NULL},
    {BOTH("eq"), lower_comparison, FW_OP_EQ, NULL},
    {BOTH("ne"), lower_comparison, FW_OP_NE, NULL},
    {BOTH("lt"), lower_comparison, FW_OP_LT, NULL},
    {BOTH("le"), lower_comparison, FW_OP_LE, NULL},
    {BOTH("gt"), lower_comparison, FW_OP_LT | SWAPPED, NULL},
    {BOTH("ge"), lower_comparison, FW_OP_LE | SWAPPED, NULL},
    {"logical_not.default", lower_logic, FW_OP_NOT, NULL},
    {"logical_and.default", lower_logic, FW_OP_AND, NULL},
    {"logical_or.default", lower_logic, FW_OP_OR, NULL},
    {"logical_xor.default", lower_logic, FW_OP_XOR, NULL},
    {"isnan.default", lower_classify, false, NULL},
    {"isinf.default", lower_classify, true, NULL},
    {"where.self", lower_where, 0, NULL},
    {BOTH("masked_fill"), lower_masked_fill, 0, NULL},
    {"clamp.default clamp.Tensor clamp_min.default clamp_min.Tensor hardtanh.default", lower_clamp, 0, NULL},
    {"clamp_max.default clamp_max.Tensor", lower_clamp_max, 0, NULL},
    {BOTH("lerp"), lower_lerp, 0, NULL},
    {0},
};
