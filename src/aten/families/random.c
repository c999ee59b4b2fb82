// Random numbers for exported models, which have no generator of PyTorch's to follow as draws.c does. Each
// element's bits depend only on its call's key and its own row-major position.
#include "aten/families/common.h"

static fw_value random_words(fw_lowering *l) {
    fw_dims shape = l->out->sizes;
    fw_expr place = fw_address(l->algebra, fw_dims_index(l->algebra, shape),
                               fw_dense_strides(l->algebra, shape, fw_row_major()));
    return binary(l, FW_OP_PHILOX, fw_random_key(l), positions(l, shape, place));
}

static fw_value low_bits(fw_lowering *l, int count) {
    fw_value bits = random_words(l);
    if (count > 31) {
        bits = fw_cast(l->graph, bits, FW_I64);
        bits = binary(l, FW_OP_XOR, bits,
                      binary(l, FW_OP_SHL, fw_cast(l->graph, random_words(l), FW_I64), number(l, bits, 32)));
    }
    return binary(l, FW_OP_AND, bits, fw_integer(l->graph, bits, INT64_MAX >> (63 - count)));
}

// From 0 up to 1, with no more digits than `dtype` has, so that nothing rounds up to 1.
static fw_value uniform(fw_lowering *l, fw_dtype dtype) {
    static const int digits[FW_DTYPE_COUNT] = {[FW_F16] = 11, [FW_BF16] = 8, [FW_F32] = 24, [FW_F64] = 53};
    if (!fw_is_float(dtype)) {
        fw_decline(l, "it draws floats into another type");
    }
    return times(l, fw_cast(l->graph, low_bits(l, digits[dtype]), fw_dtype_register(dtype)),
                 ldexp(1, -digits[dtype]));
}

static void require_default_generator(fw_lowering *l, uint32_t position) {
    if (fw_arg_given(l, position)) {
        fw_decline(l, "it has a generator of its own");
    }
}

static fw_value lower_rand(fw_lowering *l) {
    return uniform(l, l->out->dtype);
}

static fw_value lower_randn(fw_lowering *l) {
    fw_dtype dtype = fw_dtype_register(l->out->dtype);
    fw_value radius =
        unary(l, FW_OP_SQRT, times(l, unary(l, FW_OP_LOG, one_minus(l, uniform(l, dtype))), -2));
    return multiply(l, radius, unary(l, FW_OP_COS, times(l, uniform(l, dtype), 2 * M_PI)));
}

static fw_value lower_uniform(fw_lowering *l) {
    require_default_generator(l, 3);
    fw_value low = operand(l, 1);
    fw_value x = fw_rounded_to(l, add(l, multiply(l, lower_rand(l), subtract(l, operand(l, 2), low)), low),
                               l->out->dtype);
    return where(l, equal(l, x, exactly(l, 2, l->out->dtype)), low, x);
}

static fw_value lower_normal(fw_lowering *l) {
    require_default_generator(l, 3);
    return add(l, multiply(l, lower_randn(l), operand(l, 2)), operand(l, 1));
}

static fw_value lower_normal_around(fw_lowering *l) {
    require_default_generator(l, (uint32_t)l->detail);
    fw_value spread = operand(l, 1);
    spread = fw_check(l->graph, FW_FAULT_VALUE, at_most(l, number(l, spread, 0), spread), spread);
    return add(l, multiply(l, lower_randn(l), spread), operand(l, 0));
}

static fw_value lower_exponential(fw_lowering *l) {
    require_default_generator(l, 2);
    fw_value unit = uniform(l, fw_dtype_register(l->out->dtype));
    unit = binary(l, FW_OP_MAX, unit, number(l, unit, 0x1p-25)); // Sampling divides by the result.
    return divide(l, negate(l, unary(l, FW_OP_LOG1P, negate(l, unit))), operand(l, 1));
}

static fw_value lower_permutation(fw_lowering *l) {
    return fw_argsort(l->graph, low_bits(l, 63), 0, 0);
}

static fw_value chance(fw_lowering *l, fw_value probability) {
    fw_value is_valid = both(l, at_most(l, number(l, probability, 0), probability),
                             at_most(l, probability, number(l, probability, 1)));
    return less(l, uniform(l, FW_F32), fw_check(l->graph, FW_FAULT_VALUE, is_valid, probability));
}

// The detail is the position of the probability.
static fw_value lower_bernoulli(fw_lowering *l) {
    require_default_generator(l, (uint32_t)l->detail + 1);
    return chance(l, fw_arg_as(l, (uint32_t)l->detail, FW_F32));
}

// The detail is the position of the upper bound. The lower one is before it, if that is a number.
static fw_value lower_randint(fw_lowering *l) {
    uint32_t high = (uint32_t)l->detail;
    fw_value limit = fw_arg_as(l, high, FW_I64);
    fw_value low = high && fw_arg_at(l, high - 1)->kind != FW_ARG_TENSOR ? fw_arg_as(l, high - 1, FW_I64)
                                                                         : number(l, limit, 0);
    if (high && fw_arg_is_constant(l, high - 1) && fw_arg_real(l, high) - fw_arg_real(l, high - 1) > 0x1p52) {
        fw_decline(l, "its range is too wide to draw from evenly");
    }
    return add(l, binary(l, FW_OP_REM, low_bits(l, 63), subtract(l, limit, low)), low);
}

static fw_value lower_dropout(fw_lowering *l) {
    fw_value x = operand(l, 0);
    if (fw_arg_given(l, 2) && !fw_arg_bool(l, 2)) {
        l->results[1] = number(l, x, 1);
        return x;
    }
    fw_value kept = one_minus(l, fw_arg_as(l, 1, FW_F64));
    l->results[1] = chance(l, fw_cast(l->graph, kept, FW_F32));
    fw_value scale = fw_cast(l->graph, zero_where(l, is_zero(l, kept), reciprocal(l, kept)), dtype_of(l, x));
    return multiply(l, x, zero_unless(l, l->results[1], scale));
}

static fw_value lower_dropout_backward(fw_lowering *l) {
    return multiply(l, operand(l, 0), multiply(l, operand(l, 1), operand(l, 2)));
}

const fw_rule fw_random_rules[] = {
    {"rand.default rand_like.default", lower_rand, 0, NULL},
    {"randn.default randn_like.default", lower_randn, 0, NULL},
    {"uniform.default", lower_uniform, 0, NULL},
    {"normal.default normal_functional.default", lower_normal, 0, NULL},
    {"normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", lower_normal_around, 2, NULL},
    {"normal.float_float", lower_normal_around, 3, NULL},
    {"exponential.default", lower_exponential, 0, NULL},
    {"randperm.default", lower_permutation, 0, NULL},
    {"bernoulli.default", lower_bernoulli, 0, NULL},
    {"bernoulli.p bernoulli.float bernoulli.Tensor", lower_bernoulli, 1, NULL},
    {"randint.default", lower_randint, 0, NULL},
    {"randint.low randint_like.default", lower_randint, 1, NULL},
    {"randint_like.low_dtype", lower_randint, 2, NULL},
    {"native_dropout.default", lower_dropout, 0, NULL},
    {"native_dropout_backward.default", lower_dropout_backward, 0, NULL},
    {0},
};
