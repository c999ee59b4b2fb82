// The exponential, and the functions that are made from it. Each reduces its argument to a small range,
// evaluates a polynomial there, and undoes the reduction.
#include "cpu/math/formulas.h"

// A value as `2^twos * (1 + excess)`. Both are floats.
typedef struct {
    fw_ref twos, excess;
} power;

// Below and above these, the exponential is zero and infinite.
static double least_argument(const expander *e, fw_ref like) {
    return is_double(e, like) ? -746 : -104;
}

static double greatest_argument(const expander *e, fw_ref like) {
    return is_double(e, like) ? 710 : 89;
}

// From this argument on, adding one to the exponential changes nothing.
static double swamping_argument(const expander *e, fw_ref like) {
    return is_double(e, like) ? 40 : 20;
}

// (e^r - 1 - r) / r^2, for r within ln(2) / 2.
static fw_ref small_tail(expander *e, fw_ref r) {
    if (!is_double(e, r)) {
        return POLYNOMIAL(e, r, 0.5, 0.166665435, 0.0416662805, 0.00836660154, 0.0013946481);
    }
    return POLYNOMIAL(e, r, 0.5, 0.16666666666666677, 0.04166666666666668, 0.00833333333332144,
                      0.0013888888888877343, 0.00019841269886574, 2.4801587341024525e-05,
                      2.7557243784093294e-06, 2.755725870747556e-07, 2.510917832538872e-08,
                      2.091969325777353e-09);
}

static fw_ref small_expm1(expander *e, fw_ref r) {
    fw_ref tail = small_tail(e, r);
    return multiply_add(e, multiply(e, r, r), tail, r);
}

static fw_ref twos_in(expander *e, fw_ref x) {
    return unary(e, FW_OP_ROUND, with(e, FW_OP_MUL, x, M_LOG2E));
}

static power power_of_e(expander *e, fw_ref x) {
    double high = rounded_like(e, x, M_LN2);
    fw_ref twos = twos_in(e, x);
    return (power){twos,
                   small_expm1(e, scale_add(e, twos, high - M_LN2 - LN2_LOW, scale_add(e, twos, -high, x)))};
}

// Adding this to a whole number leaves the exponent of that power of two in the low bits.
static fw_ref exponent_shifter(expander *e, fw_ref like) {
    return number(e, like, shifter(e, like) + exponent_bias(e, like));
}

static fw_ref from_exponent(expander *e, fw_ref shifted) {
    return bitcast(e, with(e, FW_OP_SHL, bitcast(e, shifted), fraction_bits(e, shifted)));
}

static fw_ref two_to(expander *e, fw_ref twos) {
    return from_exponent(e, add(e, twos, exponent_shifter(e, twos)));
}

// A power of two as two factors, since it may itself be subnormal or infinite. Returns the first.
static fw_ref split_scale(expander *e, fw_ref twos, fw_ref *second) {
    fw_ref shift = exponent_shifter(e, twos);
    fw_ref half = scale_add(e, twos, 0.5, shift);
    *second = two_to(e, subtract(e, twos, subtract(e, half, shift)));
    return from_exponent(e, half);
}

static fw_ref whole_power(expander *e, power p) {
    fw_ref second = 0;
    fw_ref first = split_scale(e, p.twos, &second);
    return multiply(e, multiply_add(e, p.excess, first, first), second);
}

static fw_ref scaled(expander *e, fw_ref x, fw_ref twos) {
    fw_ref second = 0;
    fw_ref first = split_scale(e, twos, &second);
    return multiply(e, multiply(e, x, first), second);
}

// For a power that is a normal number.
static fw_ref power_less_one(expander *e, power p) {
    fw_ref scale = two_to(e, p.twos);
    return multiply_add(e, p.excess, scale, with(e, FW_OP_SUB, scale, 1));
}

// Arithmetic on subnormals is slow, so what is sure to vanish, such as a masked score, never meets any.
fw_ref fw_expand_exp(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref vanishes = is_below(e, x, least_argument(e, x));
    fw_ref zero = number(e, x, 0);
    x = choose(e, vanishes, zero, with(e, FW_OP_MIN, x, greatest_argument(e, x)));
    return choose(e, vanishes, zero, whole_power(e, power_of_e(e, x)));
}

// Everything but the last addition is far more precise than the result.
fw_ref fw_exp_of_sum(expander *e, fw_ref high, fw_ref low) {
    fw_ref x = clamp(e, high, least_argument(e, high), greatest_argument(e, high));
    fw_ref twos = twos_in(e, x);
    fw_ref r = scale_add(e, twos, -M_LN2, x);
    low = scale_add(e, twos, -LN2_LOW, choose(e, binary(e, FW_OP_EQ, x, high), low, number(e, x, 0)));
    fw_ref tail = small_tail(e, r);
    fw_ref curve = multiply(e, multiply(e, r, r), tail);
    fw_ref one = number(e, x, 1);
    fw_ref line = add(e, one, r);
    fw_ref rest = add(e, sum_error(e, one, r, line), curve);
    return scaled(e, add(e, line, multiply_add(e, low, add(e, line, curve), rest)), twos);
}

fw_ref fw_expand_exp2(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    x = clamp(e, x, -exponent_bias(e, x) - fraction_bits(e, x) - 1, exponent_bias(e, x) + 2);
    fw_ref twos = unary(e, FW_OP_ROUND, x);
    return whole_power(e, (power){twos, small_expm1(e, with(e, FW_OP_MUL, subtract(e, x, twos), M_LN2))});
}

fw_ref fw_expand_expm1(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    double far = swamping_argument(e, x);
    power p = power_of_e(e, clamp(e, x, -far, greatest_argument(e, x)));
    fw_ref large = whole_power(e, p);
    return keep_zero(e, x, choose(e, is_below(e, x, far), power_less_one(e, p), large));
}

// Half of it is still finite for an argument that is a little larger.
static power power_of_magnitude(expander *e, fw_ref x, fw_ref *half) {
    power p = power_of_e(e, with(e, FW_OP_MIN, magnitude(e, x), greatest_argument(e, x) + 1));
    *half = whole_power(e, (power){with(e, FW_OP_SUB, p.twos, 1), p.excess});
    return p;
}

fw_ref fw_expand_sinh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref half = 0;
    fw_ref grown = power_less_one(e, power_of_magnitude(e, x, &half));
    fw_ref near = with(e, FW_OP_MUL, add(e, grown, divide(e, grown, with(e, FW_OP_ADD, grown, 1))), 0.5);
    return with_sign(e, choose(e, is_below(e, magnitude(e, x), swamping_argument(e, x)), near, half), x);
}

fw_ref fw_expand_cosh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref half = 0;
    power_of_magnitude(e, x, &half);
    return add(e, half, divide(e, number(e, x, 0.25), half));
}

fw_ref fw_expand_tanh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref twice = with(e, FW_OP_MUL, with(e, FW_OP_MIN, magnitude(e, x), swamping_argument(e, x) / 2), 2);
    fw_ref grown = power_less_one(e, power_of_e(e, twice));
    return with_sign(e, divide(e, grown, with(e, FW_OP_ADD, grown, 2)), x);
}

// erf(x) / x - 1, from the square of an x up to 1.
static fw_ref near_erf(expander *e, fw_ref square) {
    if (!is_double(e, square)) {
        return POLYNOMIAL(e, square, 0.128379166, -0.37612626, 0.112836003, -0.0268544443, 0.00518953567,
                          -0.000802084222, 7.88912294e-05);
    }
    return POLYNOMIAL(e, square, 0.12837916709551256, -0.37612638903183343, 0.11283791670936745,
                      -0.026866170641891327, 0.0052239775959006755, -0.0008548325432290558,
                      0.00012055278563251062, -1.4924422046554951e-05, 1.644353770637743e-06,
                      -1.6178755991937968e-07, 1.359184219302831e-08, -7.557508544370279e-10);
}

// The logarithm of 1 - erf(1 + u), up to where erf is 1, and only as precise as erf needs.
static fw_ref far_erf(expander *e, fw_ref u) {
    if (!is_double(e, u)) {
        return POLYNOMIAL(e, u, -1.84960556, -2.6389668, -0.84311831, -0.0415006876, 0.00989089254,
                          -0.0018261635, 0.00018557407);
    }
    return POLYNOMIAL(e, u, -1.8496055099332482, -2.6389675142347824, -0.843107256359188,
                      -0.041561098028531286, 0.010033825208538094, -0.0019779013711687813,
                      0.00023731697896792317, 2.6295005390274962e-05, -2.719668093148285e-05,
                      9.668484353313192e-06, -2.129254020742469e-06, 2.0297199159973767e-07,
                      5.893679609241467e-08, -3.37275927900913e-08, 8.604567960184136e-09,
                      -1.3336376572947915e-09, 1.2079146681115007e-10, -4.931465600802483e-12);
}

fw_ref fw_expand_erf(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref size = with(e, FW_OP_MIN, magnitude(e, x), is_double(e, x) ? 6 : 4);
    fw_ref near = multiply_add(e, size, near_erf(e, multiply(e, size, size)), size);
    fw_ref far = negate(e, power_less_one(e, power_of_e(e, far_erf(e, with(e, FW_OP_SUB, size, 1)))));
    return with_sign(e, choose(e, is_below(e, size, 1), near, far), x);
}

// erfc(x) e^(x^2) (1 + 2x) stays near 1 for every positive x. It is `1 + share * P(2 * share - 1)`, where the
// share `x / (x + middle)` goes from 0 to 1.
fw_ref fw_expand_erfc(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref one = number(e, x, 1);
    fw_ref size = with(e, FW_OP_MIN, magnitude(e, x), is_double(e, x) ? 27.3 : 10.1);
    fw_ref share = divide(e, size, with(e, FW_OP_ADD, size, is_double(e, x) ? 4 : 2));
    fw_ref t = scale_add(e, share, 2, number(e, x, -1));
    fw_ref slope =
        is_double(e, x)
            ? POLYNOMIAL(e, t, 0.465990237251105, -0.7452324709322304, 0.7759917751374724,
                         -0.6397976666280231, 0.43771953455531665, -0.25025386456109355, 0.11759313293806056,
                         -0.043258101820873626, 0.01086263370092304, -0.0007986941351859025,
                         -0.0007168525234066062, 0.00031834128556017314, -1.709695076941831e-05,
                         -3.1708836669477354e-05, 9.259777973933305e-06, 2.1752307956386475e-06,
                         -1.5735118992553443e-06, -9.635497168161758e-08, 2.2273957808792205e-07,
                         8.048121344958432e-09, -2.385803068142624e-08, -3.6570452721653385e-09)
            : POLYNOMIAL(e, t, 0.5539568, -0.7394845, 0.40741998, -0.0793174, -0.029073913, 0.013019747,
                         0.0042000916, -0.0017732132, -0.0007068577, 0.000111070636);
    fw_ref level = multiply_add(e, share, slope, one);
    fw_ref factor = divide(e, level, scale_add(e, size, 2, one));
    fw_ref opposite = negate(e, size);
    fw_ref exponent = multiply(e, opposite, size);
    power p = power_of_e(e, exponent);
    factor = multiply_add(e, factor, product_error(e, opposite, size, exponent), factor);
    fw_ref tail = scaled(e, multiply_add(e, factor, p.excess, factor), p.twos);
    return choose(e, is_below(e, x, 0), taken_from(e, 2, tail), tail);
}
