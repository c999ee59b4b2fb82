// Operators whose results must be exact, and for which vectors have no instructions.
#include "cpu/math/formulas.h"

// A rounded quotient is the whole one or the next, and either leaves a remainder that a multiply-add gives
// exactly.
fw_ref fw_expand_fmod(expander *e, fw_ref x, fw_ref y) {
    fw_ref size = magnitude(e, x);
    fw_ref step = magnitude(e, y);
    fw_ref quotient = unary(e, FW_OP_TRUNC, divide(e, size, step));
    fw_ref rest = multiply_add(e, negate(e, quotient), step, size);
    rest = choose(e, is_below(e, rest, 0), add(e, rest, step), rest);
    fw_ref is_usual = is_below(e, quotient, ldexp(1, fraction_bits(e, x) + 1));
    is_usual = binary(e, FW_OP_AND, is_usual, is_below(e, step, INFINITY));
    return fw_unless_rare(e, unary(e, FW_OP_NOT, is_usual), with_sign(e, rest, x));
}

// `div` and `rem` of integers go through f64, in which the quotient of two below 2^50 never rounds up to a
// whole number.
fw_ref fw_expand_division(expander *e, fw_ref x, fw_ref y) {
    bool is_long = type_of(e, x) == FW_I64;
    fw_ref numerator = is_long ? small_to_double(e, x) : cast(e, x, FW_F64);
    fw_ref divisor = is_long ? small_to_double(e, y) : cast(e, y, FW_F64);
    fw_ref answer = unary(e, FW_OP_TRUNC, divide(e, numerator, divisor));
    answer = e->model.op == FW_OP_DIV ? answer : multiply_add(e, negate(e, answer), divisor, numerator);
    answer = cast(e, small_to_long(e, answer), type_of(e, x));
    answer = choose(e, with(e, FW_OP_EQ, y, 0), number(e, x, 0), answer);
    if (!is_long) {
        return answer;
    }
    fw_ref raised = with(e, FW_OP_ADD, x, 0x1p50);
    fw_ref bits = binary(e, FW_OP_OR, raised, with(e, FW_OP_ADD, y, 0x1p50));
    return fw_unless_rare(e, with(e, FW_OP_NE, with(e, FW_OP_AND, bits, -0x1p51), 0), answer);
}

static fw_ref constant_power(expander *e, fw_ref x, int64_t exponent) {
    if (exponent < 2) {
        return exponent ? x : number(e, x, 1);
    }
    fw_ref root = constant_power(e, x, exponent / 2);
    fw_ref square = multiply(e, root, root);
    return exponent % 2 ? multiply(e, square, x) : square;
}

// By squaring. Any base but -1, 0 and 1 has overflowed by the exponents that are left to C.
fw_ref fw_expand_integer_pow(expander *e, fw_ref x, fw_ref y) {
    fw_inst exponent = e->kernel->insts.at[y];
    if (exponent.kind == FW_INST_CONSTANT && exponent.scalar.integer >= 0) {
        return constant_power(e, x, exponent.scalar.integer);
    }
    int bits = 8 * fw_dtype_bytes(type_of(e, x));
    fw_ref one = number(e, x, 1);
    fw_ref is_negative = is_below(e, y, 0);
    fw_ref vanishes = binary(e, FW_OP_AND, is_negative, with(e, FW_OP_NE, magnitude(e, x), 1));
    fw_ref power = one;
    for (int bit = 1; bit < bits; bit *= 2, x = multiply(e, x, x)) {
        fw_ref factor = choose(e, with(e, FW_OP_EQ, with(e, FW_OP_AND, y, bit), 0), one, x);
        power = bit == 1 ? factor : multiply(e, power, factor);
    }
    return fw_unless_rare(e, is_above(e, y, bits - 1), choose(e, vanishes, number(e, x, 0), power));
}

// Floats of one sign are in the order of their bits.
fw_ref fw_expand_nextafter(expander *e, fw_ref x, fw_ref y) {
    fw_ref bits = bitcast(e, x);
    fw_ref one = number(e, bits, 1);
    fw_ref rises = binary(e, FW_OP_LT, x, y);
    fw_ref shrinks = binary(e, FW_OP_XOR, rises, is_above(e, x, 0));
    fw_ref next = bitcast(e, add(e, bits, choose(e, shrinks, number(e, bits, -1), one)));
    next = choose(e, with(e, FW_OP_EQ, x, 0), with_sign(e, bitcast(e, one), y), next);
    fw_ref stays = choose(e, binary(e, FW_OP_EQ, x, x), y, x); // They are equal, or one is NaN.
    return choose(e, binary(e, FW_OP_OR, rises, binary(e, FW_OP_LT, y, x)), next, stays);
}

// From a float. Eager goes to u8 through i64, and the other types have instructions.
fw_ref fw_expand_cast(expander *e, fw_ref x, fw_ref y) {
    (void)y;
    fw_dtype to = e->model.dtype;
    if (to != FW_I64 && to != FW_U8) {
        return add_inst(e, e->model);
    }
    fw_ref whole =
        to == FW_U8 ? cast(e, x, FW_I32) : small_to_long(e, cast(e, unary(e, FW_OP_TRUNC, x), FW_F64));
    fw_ref is_small = is_below(e, magnitude(e, x), to == FW_U8 ? 0x1p31 : 0x1p51);
    return fw_unless_rare(e, unary(e, FW_OP_NOT, is_small), cast(e, whole, to));
}
