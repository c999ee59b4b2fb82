// The logarithm, and the functions that are made from it.
#include "cpu/math/formulas.h"

// A positive number as `2^twos * (1 + excess)`, where the last factor is from sqrt(1/2) to sqrt(2).
typedef struct {
    fw_ref twos, excess;
} factors;

static double least_normal(const expander *e, fw_ref like) {
    return ldexp(1, 1 - exponent_bias(e, like));
}

static factors factor_normal(expander *e, fw_ref x) {
    fw_ref bits = bitcast(e, x);
    fw_ref exponent =
        with(e, FW_OP_SHR, subtract(e, bits, bitcast(e, number(e, x, M_SQRT1_2))), fraction_bits(e, x));
    fw_ref mantissa = bitcast(e, subtract(e, bits, with(e, FW_OP_SHL, exponent, fraction_bits(e, x))));
    fw_ref twos = is_double(e, x) ? small_to_double(e, exponent) : cast(e, exponent, FW_F32);
    return (factors){twos, with(e, FW_OP_SUB, mantissa, 1)};
}

static factors factor(expander *e, fw_ref x) {
    int shift = fraction_bits(e, x);
    fw_ref is_tiny = is_below(e, x, least_normal(e, x));
    factors found = factor_normal(e, choose(e, is_tiny, with(e, FW_OP_MUL, x, ldexp(1, shift)), x));
    found.twos = choose(e, is_tiny, with(e, FW_OP_SUB, found.twos, shift), found.twos);
    return found;
}

// log(1 + f), for the excess of some factors. In f64 that is 2 atanh(s) with s = f / (2 + f), whose series is
// much shorter. The rounding of s only meets a small term, since 2s = f - s f.
static fw_ref small_log1p(expander *e, fw_ref f) {
    if (!is_double(e, f)) {
        fw_ref tail = POLYNOMIAL(e, f, -0.5, 0.333333164, -0.250008106, 0.200022966, -0.166245028,
                                 0.141809076, -0.131290108, 0.128838211, -0.0786162317);
        return multiply_add(e, multiply(e, f, f), tail, f);
    }
    fw_ref s = divide(e, f, with(e, FW_OP_ADD, f, 2));
    fw_ref square = multiply(e, s, s);
    fw_ref tail = POLYNOMIAL(e, square, 0.6666666666666735, 0.39999999999410774, 0.285714287431702,
                             0.2222219849715035, 0.181835681742458, 0.153139530440562, 0.1479692617418574);
    return multiply_add(e, s, multiply_add(e, square, tail, negate(e, f)), f);
}

// A base of logarithms, by its logarithms of e and of 2. The second comes with what the nearest f64 lacks.
typedef struct {
    double of_e, of_two, of_two_low;
} base;

static const base natural = {1, M_LN2, LN2_LOW};

static fw_ref log_of_factors(expander *e, factors x, base b) {
    double high = rounded_like(e, x.twos, b.of_two);
    fw_ref result = small_log1p(e, x.excess);
    result = b.of_e == 1 ? result : with(e, FW_OP_MUL, result, b.of_e);
    return scale_add(e, x.twos, high, scale_add(e, x.twos, b.of_two - high + b.of_two_low, result));
}

// The result for a positive finite x is given.
static fw_ref with_limits(expander *e, fw_ref x, fw_ref result) {
    result = choose(e, is_below(e, x, INFINITY), result, x);
    fw_ref refused = choose(e, with(e, FW_OP_EQ, x, 0), number(e, x, -INFINITY), number(e, x, NAN));
    return choose(e, with(e, FW_OP_LE, x, 0), refused, result);
}

fw_ref fw_expand_log(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    base b = e->model.op == FW_OP_LOG2    ? (base){M_LOG2E, 1, 0}
             : e->model.op == FW_OP_LOG10 ? (base){M_LOG10E, 0x1.34413509f79ffp-2, -0x1.9dc1da994fd21p-59}
                                          : natural;
    return with_limits(e, x, log_of_factors(e, factor(e, x), b));
}

static fw_ref log_of_one_plus(expander *e, fw_ref x) {
    fw_ref sum = with(e, FW_OP_ADD, x, 1);
    fw_ref lost = divide(e, subtract(e, x, with(e, FW_OP_SUB, sum, 1)), sum);
    return with_limits(e, sum, add(e, log_of_factors(e, factor_normal(e, sum), natural), lost));
}

fw_ref fw_expand_log1p(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    return keep_zero(e, x, log_of_one_plus(e, x));
}

// log(1 + near), but log(2 * size) for a size so large that `near` may have overflowed.
static fw_ref area(expander *e, fw_ref size, fw_ref near) {
    fw_ref is_huge = is_above(e, size, is_double(e, size) ? 0x1p60 : 0x1p28);
    fw_ref result = log_of_one_plus(e, choose(e, is_huge, size, near));
    return choose(e, is_huge, with(e, FW_OP_ADD, result, M_LN2), result);
}

fw_ref fw_expand_asinh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref size = magnitude(e, x);
    fw_ref root = unary(e, FW_OP_SQRT, multiply_add(e, x, x, number(e, x, 1)));
    fw_ref near = multiply_add(e, size, divide(e, size, with(e, FW_OP_ADD, root, 1)), size);
    return with_sign(e, area(e, size, near), x);
}

fw_ref fw_expand_acosh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref t = with(e, FW_OP_SUB, x, 1);
    fw_ref result = area(e, x, add(e, t, unary(e, FW_OP_SQRT, multiply_add(e, t, t, add(e, t, t)))));
    return choose(e, is_below(e, x, 1), number(e, x, NAN), result);
}

fw_ref fw_expand_atanh(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref size = magnitude(e, x);
    fw_ref twice = log_of_one_plus(e, divide(e, add(e, size, size), taken_from(e, 1, size)));
    return with_sign(e, with(e, FW_OP_MUL, twice, 0.5), x);
}

// The logarithm of a normal f64 to some 65 bits, as the result plus `low`. A power multiplies its error by up
// to 745. The series is 2s + 2s^3 / 3 + ..., whose first two terms carry their rounding errors along.
static fw_ref precise_log(expander *e, fw_ref x, fw_ref *low) {
    factors parts = factor_normal(e, x);
    fw_ref f = parts.excess;
    fw_ref inverse = divide(e, number(e, x, 1), with(e, FW_OP_ADD, f, 2));
    fw_ref s = multiply(e, f, inverse);
    fw_ref s_low = multiply(e, multiply_add(e, negate(e, s), f, scale_add(e, s, -2, f)), inverse);
    fw_ref square = multiply(e, s, s);
    fw_ref cube = multiply(e, square, s);
    fw_ref cube_low = product_error(e, square, s, cube);
    cube_low = multiply_add(e, product_error(e, s, s, square), s, cube_low);
    fw_ref two_thirds = number(e, x, 2.0 / 3);
    fw_ref second = multiply(e, cube, two_thirds);
    fw_ref tail = POLYNOMIAL(e, square, 0.3999999999999998, 0.28571428571443847, 0.22222222217787274,
                             0.18181818844415334, 0.15384558392583914, 0.13336266119592266,
                             0.11675743661687522, 0.11982091874984405);
    fw_ref rest = multiply_add(e, cube_low, two_thirds, product_error(e, cube, two_thirds, second));
    rest = multiply_add(e, add(e, s_low, s_low), POLYNOMIAL(e, square, 1, 1, 1), rest);
    rest = multiply_add(e, cube, multiply_add(e, square, tail, number(e, x, 0x1.5555555555555p-55)), rest);

    fw_ref ln2 = number(e, x, M_LN2);
    fw_ref sum = multiply(e, parts.twos, ln2);
    fw_ref lost = scale_add(e, parts.twos, LN2_LOW, product_error(e, parts.twos, ln2, sum));
    const fw_ref terms[] = {add(e, s, s), second, rest};
    for (size_t n = 0; n < FW_COUNT(terms); n++) {
        fw_ref next = add(e, sum, terms[n]);
        lost = add(e, lost, sum_error(e, sum, terms[n], next));
        sum = next;
    }
    *low = lost;
    return sum;
}

// An f32 is computed in f64, which has digits to spare.
static fw_ref positive_power(expander *e, fw_ref x, fw_ref y) {
    if (!is_double(e, x)) {
        fw_ref logarithm = log_of_factors(e, factor_normal(e, cast(e, x, FW_F64)), natural);
        return cast(e, fw_expand_exp(e, multiply(e, logarithm, cast(e, y, FW_F64)), 0), FW_F32);
    }
    fw_ref low = 0;
    fw_ref high = precise_log(e, x, &low);
    fw_ref product = multiply(e, high, y);
    return fw_exp_of_sum(e, product, multiply_add(e, low, y, product_error(e, high, y, product)));
}

static fw_ref is_whole(expander *e, fw_ref x) {
    return binary(e, FW_OP_EQ, unary(e, FW_OP_ROUND, x), x);
}

fw_ref fw_expand_pow(expander *e, fw_ref x, fw_ref y) {
    fw_ref size = magnitude(e, x);
    fw_ref is_zero = with(e, FW_OP_EQ, x, 0);
    fw_ref of_zero = choose(e, is_below(e, y, 0), number(e, x, INFINITY), number(e, x, 1));
    of_zero = choose(e, is_above(e, y, 0), number(e, x, 0), of_zero);
    size = choose(e, is_zero, number(e, x, 1), size);
    fw_ref result = choose(e, is_zero, of_zero, positive_power(e, size, y));
    fw_ref of_whole = choose(e, is_whole(e, with(e, FW_OP_MUL, y, 0.5)), result, with_sign(e, result, x));
    result = choose(e, is_whole(e, y), of_whole, choose(e, is_below(e, x, 0), number(e, x, NAN), result));
    fw_ref is_finite = is_below(e, add(e, size, magnitude(e, y)), INFINITY);
    fw_ref is_tiny = is_below(e, size, least_normal(e, x));
    return fw_unless_rare(e, binary(e, FW_OP_OR, unary(e, FW_OP_NOT, is_finite), is_tiny), result);
}
