// Trigonometry, and its inverses.
#include "cpu/math/formulas.h"

// pi / 2 as a sum of three f64.
static const double quarter_turn[] = {M_PI_2, 0x1.1a62633145c07p-54, -0x1.f1976b7ed8fbcp-110};

// Within pi / 4 of zero.
static fw_ref small_sine(expander *e, fw_ref r, fw_ref square) {
    fw_ref tail = is_double(e, r) ? POLYNOMIAL(e, square, -0.16666666666666632, 0.008333333333322496,
                                               -0.0001984126982986574, 2.755731371010378e-06,
                                               -2.505076074303175e-08, 1.5896938009984887e-10)
                                  : POLYNOMIAL(e, square, -0.166666552, 0.008332178, -0.000195172208);
    return multiply_add(e, multiply(e, square, r), tail, r);
}

static fw_ref small_cosine(expander *e, fw_ref square) {
    if (!is_double(e, square)) {
        return POLYNOMIAL(e, square, 1, -0.5, 0.0416666232, -0.00138867623, 2.43903523e-05);
    }
    return POLYNOMIAL(e, square, 1, -0.5, 0.0416666666666666, -0.0013888888888874476, 2.4801587289672726e-05,
                      -2.755731440124852e-07, 2.0875729294765155e-09, -1.135993426452103e-11);
}

// Drops whole quarter turns in f64. A larger angle than this would need more digits of pi.
#define LARGEST_ANGLE 0x1p36

fw_ref fw_expand_circular(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_op op = e->model.op;
    fw_ref r = cast(e, x, FW_F64);
    fw_ref shift = number(e, r, shifter(e, r));
    fw_ref shifted = scale_add(e, r, M_2_PI, shift);
    fw_ref quarters = subtract(e, shifted, shift);
    for (size_t n = 0; n < FW_COUNT(quarter_turn) - !is_double(e, x); n++) {
        r = scale_add(e, quarters, -quarter_turn[n], r);
    }
    r = cast(e, r, type_of(e, x));
    fw_ref square = multiply(e, r, r);
    fw_ref sine = small_sine(e, r, square);
    fw_ref cosine = small_cosine(e, square);
    fw_ref quadrant = cast(e, bitcast(e, shifted), is_double(e, x) ? FW_I64 : FW_I32);
    quadrant = op == FW_OP_COS ? with(e, FW_OP_ADD, quadrant, 1) : quadrant;
    fw_ref is_even = with(e, FW_OP_EQ, with(e, FW_OP_AND, quadrant, 1), 0);
    fw_ref result = choose(e, is_even, sine, cosine);
    if (op == FW_OP_TAN) {
        result = divide(e, result, choose(e, is_even, cosine, negate(e, sine)));
    } else {
        fw_ref sign = with(e, FW_OP_SHL, with(e, FW_OP_AND, quadrant, 2), is_double(e, x) ? 62 : 30);
        result = bitcast(e, binary(e, FW_OP_XOR, bitcast(e, result), sign));
    }
    result = op == FW_OP_COS ? result : keep_zero(e, x, result);
    return fw_unless_rare(e, is_above(e, magnitude(e, x), LARGEST_ANGLE), result);
}

// So many quarter turns, less an angle.
static fw_ref short_of(expander *e, int quarters, fw_ref angle) {
    double high = rounded_like(e, angle, M_PI_2);
    double low = M_PI_2 - high + quarter_turn[1];
    return taken_from(e, quarters * high, with(e, FW_OP_SUB, angle, quarters * low));
}

// asin and acos. Past one half, acos(x) = 2 asin(sqrt((1 - x) / 2)).
fw_ref fw_expand_arc(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_ref size = magnitude(e, x);
    fw_ref is_far = is_above(e, size, 0.5);
    fw_ref rest = scale_add(e, size, -0.5, number(e, x, 0.5));
    fw_ref square = choose(e, is_far, rest, multiply(e, x, x));
    fw_ref s = choose(e, is_far, unary(e, FW_OP_SQRT, rest), size);
    fw_ref tail = is_double(e, x)
                      ? POLYNOMIAL(e, square, 0.16666666666665383, 0.07500000000342863, 0.044642856823612985,
                                   0.030381959326568085, 0.02237175362332218, 0.01735976973743291,
                                   0.013884610922552717, 0.012173203330742573, 0.006511161060619485,
                                   0.019573112327907403, -0.01629289264676661, 0.03195819446595877)
                      : POLYNOMIAL(e, square, 0.16666754, 0.074952506, 0.045476384, 0.024149926, 0.042215895);
    fw_ref angle = multiply_add(e, multiply(e, s, square), tail, s);
    fw_ref twice = add(e, angle, angle);
    if (e->model.op == FW_OP_ASIN) {
        return with_sign(e, choose(e, is_far, short_of(e, 1, twice), angle), x);
    }
    fw_ref far = choose(e, is_below(e, x, 0), short_of(e, 2, twice), twice);
    return choose(e, is_far, far, short_of(e, 1, with_sign(e, angle, x)));
}

// The angle, up to a quarter turn, of a point whose coordinates are not negative.
static fw_ref angle_of(expander *e, fw_ref up, fw_ref along) {
    fw_ref is_steep = binary(e, FW_OP_LT, along, up);
    fw_ref lesser = choose(e, is_steep, along, up);
    fw_ref slope = divide(e, lesser, choose(e, is_steep, up, along));
    fw_ref of_equals =
        choose(e, with(e, FW_OP_EQ, up, 0), up, number(e, up, 1)); // Both may be zero or infinite.
    slope = choose(e, binary(e, FW_OP_EQ, up, along), of_equals, slope);
    fw_ref square = multiply(e, slope, slope);
    fw_ref tail =
        is_double(e, up)
            ? POLYNOMIAL(e, square, -0.33333333333333093, 0.19999999999955467, -0.1428571428280364,
                         0.11111111013682586, -0.09090907119686924, 0.07692281190638278, -0.06666415021932501,
                         0.0588059266691129, -0.05253805939313871, 0.04723294359680771, -0.042217197380119434,
                         0.036693553319927796, -0.029985592694658607, 0.02208515796907385,
                         -0.013994979069628223, 0.007263344891982929, -0.0029193328167988657,
                         0.0008434808024359381, -0.0001547961460518746, 1.3489183301178443e-05)
            : POLYNOMIAL(e, square, -0.33333167, 0.19994147, -0.14214289, 0.10679259, -0.07581266,
                         0.043561723, -0.016586233, 0.002975852);
    fw_ref angle = multiply_add(e, multiply(e, slope, square), tail, slope);
    return choose(e, is_steep, short_of(e, 1, angle), angle);
}

fw_ref fw_expand_atan(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    return with_sign(e, angle_of(e, magnitude(e, x), number(e, x, 1)), x);
}

fw_ref fw_expand_atan2(expander *e, fw_ref x, fw_ref y) {
    fw_ref angle = angle_of(e, magnitude(e, x), magnitude(e, y));
    return with_sign(e, choose(e, is_below(e, bitcast(e, y), 0), short_of(e, 2, angle), angle), x);
}

// The squares only overflow or lose digits for extreme sides.
fw_ref fw_expand_hypot(expander *e, fw_ref x, fw_ref y) {
    double limit = is_double(e, x) ? 0x1p480 : 0x1p50;
    fw_ref length = unary(e, FW_OP_SQRT, multiply_add(e, x, x, multiply(e, y, y)));
    fw_ref bound = add(e, magnitude(e, x), magnitude(e, y));
    fw_ref is_tiny = binary(e, FW_OP_AND, is_below(e, bound, 1 / limit), is_above(e, bound, 0));
    return fw_unless_rare(e, binary(e, FW_OP_OR, unary(e, FW_OP_NOT, is_below(e, bound, limit)), is_tiny),
                          length);
}
