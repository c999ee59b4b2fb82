// Pointwise operators on vectors. What has no instructions goes lane by lane, through C.
#include "cpu/lower/compiler.h"

#include <math.h>

// The primitive for integers, whether it also takes those of 64 bits, and the one for floats.
static const struct {
    fw_primitive of_integers;
    bool takes_longs;
    fw_primitive of_floats;
} direct[FW_OP_COUNT] = {
    [FW_OP_FLOOR] = {.of_floats = FW_DO_FLOOR},
    [FW_OP_CEIL] = {.of_floats = FW_DO_CEIL},
    [FW_OP_TRUNC] = {.of_floats = FW_DO_TRUNC},
    [FW_OP_ROUND] = {.of_floats = FW_DO_ROUND},
    [FW_OP_SQRT] = {.of_floats = FW_DO_SQRT},
    [FW_OP_ADD] = {FW_DO_ADD, true, FW_DO_FADD},
    [FW_OP_SUB] = {FW_DO_SUB, true, FW_DO_FSUB},
    [FW_OP_MUL] = {FW_DO_MUL, false, FW_DO_FMUL},
    [FW_OP_DIV] = {.of_floats = FW_DO_FDIV},
    [FW_OP_MIN] = {FW_DO_MIN, false, 0},
    [FW_OP_MAX] = {FW_DO_MAX, false, 0},
    [FW_OP_AND] = {FW_DO_AND, true, 0},
    [FW_OP_OR] = {FW_DO_OR, true, 0},
    [FW_OP_XOR] = {FW_DO_XOR, true, 0},
    [FW_OP_SHL] = {FW_DO_SHIFT_LEFT, true, 0},
    [FW_OP_SHR] = {FW_DO_SHIFT_SIGNED, false, 0},
    [FW_OP_EQ] = {FW_DO_EQUAL, true, FW_DO_FEQ},
    [FW_OP_NE] = {.of_floats = FW_DO_FNE},
    [FW_OP_LT] = {.of_floats = FW_DO_FLT},
    [FW_OP_LE] = {.of_floats = FW_DO_FLE},
    [FW_OP_FMA] = {.of_floats = FW_DO_FMA},
};

lane_values fw_lanes_constant(compiler *c, fw_dtype dtype, fw_scalar scalar) {
    uint64_t bits = 0;
    fw_scalar_store(dtype, &bits, 0, scalar);
    asm_value value = dtype == FW_BOOL ? words(c, bits ? UINT32_MAX : 0)
                                       : fw_asm_repeat(&c->a, bits, fw_dtype_bytes(dtype));
    return two_vectors(value, value);
}

static asm_value invert(compiler *c, asm_value x) {
    return perform(c, FW_DO_XOR, x, words(c, UINT32_MAX));
}

static asm_value blend(compiler *c, asm_value mask, asm_value x, asm_value y) {
    asm_value zero = words(c, 0);
    if (x == zero || y == zero) {
        return x == zero ? perform(c, FW_DO_AND_NOT, mask, y) : perform(c, FW_DO_AND, mask, x);
    }
    return fw_asm_apply(&c->a, (fw_action){.primitive = FW_DO_SELECT}, mask, y, x);
}

static bool is_plain_constant(const compiler *c, fw_dtype dtype, asm_value value) {
    const asm_value_info *info = &c->a.values.at[value];
    return info->is_constant &&
           !isnan(fw_scalar_load(dtype, c->a.out.constants.at + info->memory.offset, 0).real);
}

static asm_value float_operator(compiler *c, fw_op op, fw_dtype dtype, asm_value x, asm_value y) {
    asm_value sign = fw_lanes_constant(c, dtype, (fw_scalar){.real = -0.0}).half[0];
    switch (op) {
    case FW_OP_NEG: return perform(c, FW_DO_XOR, x, sign);
    case FW_OP_ABS: return perform(c, FW_DO_AND_NOT, sign, x);
    case FW_OP_COPYSIGN:
        return perform(c, FW_DO_OR, perform(c, FW_DO_AND_NOT, sign, x), perform(c, FW_DO_AND, y, sign));
    case FW_OP_MIN:
    case FW_OP_MAX: {
        bool is_number = is_plain_constant(c, dtype, y);
        asm_value result = sized(c, op == FW_OP_MIN ? FW_DO_FMIN : FW_DO_FMAX, is_wide(dtype), y, x);
        return is_number ? result : perform(c, FW_DO_OR, result, sized(c, FW_DO_FNE, is_wide(dtype), y, y));
    }
    default: return 0;
    }
}

static asm_value multiply_longs(compiler *c, asm_value x, asm_value y) {
    asm_value cross = sized(c, FW_DO_ADD, true,
                            perform(c, FW_DO_MUL_WORDS, shifted(c, FW_DO_SHIFT_RIGHT_BY, true, x, 32), y),
                            perform(c, FW_DO_MUL_WORDS, shifted(c, FW_DO_SHIFT_RIGHT_BY, true, y, 32), x));
    return sized(c, FW_DO_ADD, true, perform(c, FW_DO_MUL_WORDS, x, y),
                 shifted(c, FW_DO_SHIFT_LEFT_BY, true, cross, 32));
}

static asm_value integer_operator(compiler *c, fw_op op, bool wide, asm_value x, asm_value y) {
    asm_value zero = words(c, 0);
    asm_value sign = sized(c, FW_DO_ABOVE, wide, zero, x);
    switch (op) {
    case FW_OP_NEG: return sized(c, FW_DO_SUB, wide, zero, x);
    case FW_OP_ABS: return sized(c, FW_DO_SUB, wide, perform(c, FW_DO_XOR, x, sign), sign);
    case FW_OP_NOT: return invert(c, x);
    case FW_OP_MUL: return multiply_longs(c, x, y);
    case FW_OP_MIN: return blend(c, sized(c, FW_DO_ABOVE, wide, x, y), y, x);
    case FW_OP_MAX: return blend(c, sized(c, FW_DO_ABOVE, wide, x, y), x, y);
    case FW_OP_SHR:
        return perform(c, FW_DO_XOR, sized(c, FW_DO_SHIFT_RIGHT, wide, perform(c, FW_DO_XOR, x, sign), y),
                       sign);
    case FW_OP_NE: return invert(c, sized(c, FW_DO_EQUAL, wide, x, y));
    case FW_OP_LT: return sized(c, FW_DO_ABOVE, wide, y, x);
    case FW_OP_LE: return invert(c, sized(c, FW_DO_ABOVE, wide, x, y));
    default: return 0;
    }
}

// Zero if there are no instructions for it.
static asm_value one_half(compiler *c, fw_op op, fw_dtype dtype, const asm_value *x) {
    bool wide = is_wide(dtype);
    fw_primitive of_integers = !wide || direct[op].takes_longs ? direct[op].of_integers : 0;
    fw_primitive primitive = fw_is_float(dtype) ? direct[op].of_floats : of_integers;
    if (primitive) {
        return fw_asm_apply(&c->a, (fw_action){.primitive = primitive, .is_wide = wide}, x[0], x[1], x[2]);
    }
    return fw_is_float(dtype) ? float_operator(c, op, dtype, x[0], x[1])
                              : integer_operator(c, op, wide, x[0], x[1]);
}

lane_values fw_lanes_arithmetic(compiler *c, fw_op op, fw_dtype from, const lane_values *operands) {
    if (from == FW_BOOL && (op == FW_OP_MIN || op == FW_OP_MAX)) {
        op = op == FW_OP_MIN ? FW_OP_AND : FW_OP_OR;
    }
    lane_values result = {0};
    for (int h = 0; h <= is_wide(from); h++) {
        asm_value halves[3] = {0};
        for (int i = 0; i < fw_op_describe(op)->arity; i++) {
            halves[i] = operands[i].half[h];
        }
        result.half[h] = one_half(c, op, from, halves);
    }
    if (!result.half[0]) {
        return fw_lanes_call(c, fw_apply_lanes, op, op == FW_OP_PHILOX || op == FW_OP_E4M3 ? FW_I32 : from,
                             from, operands);
    }
    if (fw_is_comparison(op) && is_wide(from)) {
        return (lane_values){{perform(c, FW_DO_LOW_WORDS, result.half[0], result.half[1])},
                             {result.half[0], result.half[1]}};
    }
    int last = fw_op_describe(op)->arity - 1;
    for (int h = 0; from == FW_BOOL && h < 2 && operands[0].wide_mask[0] && operands[last].wide_mask[0];
         h++) {
        asm_value halves[3] = {operands[0].wide_mask[h], last ? operands[1].wide_mask[h] : 0};
        result.wide_mask[h] = one_half(c, op, from, halves);
    }
    return result;
}

lane_values fw_lanes_select(compiler *c, fw_dtype dtype, lane_values mask, lane_values x, lane_values y) {
    lane_values masks = mask;
    if (is_wide(dtype)) {
        masks = mask.wide_mask[0] ? two_vectors(mask.wide_mask[0], mask.wide_mask[1])
                                  : fw_lanes_widen(c, FW_DO_I32_TO_I64, mask.half[0]);
    }
    x.wide_mask[0] = 0;
    for (int h = 0; h <= is_wide(dtype); h++) {
        x.half[h] = blend(c, masks.half[h], x.half[h], y.half[h]);
    }
    return x;
}

// Addresses are far below 2^51, so a double holds them exactly. Adding 1.5 * 2^52 converts either way.
lane_values fw_lanes_divide_addresses(compiler *c, fw_op op, const lane_values *operands) {
    asm_value magic = fw_lanes_constant(c, FW_F64, (fw_scalar){.real = 0x1.8p52}).half[0];
    lane_values result = {0};
    for (int h = 0; h < 2; h++) {
        asm_value x =
            sized(c, FW_DO_FSUB, true, sized(c, FW_DO_ADD, true, operands[0].half[h], magic), magic);
        asm_value y =
            sized(c, FW_DO_FSUB, true, sized(c, FW_DO_ADD, true, operands[1].half[h], magic), magic);
        asm_value answer = sized(c, FW_DO_TRUNC, true, sized(c, FW_DO_FDIV, true, x, y), 0);
        answer =
            op == FW_OP_DIV ? answer : sized(c, FW_DO_FSUB, true, x, sized(c, FW_DO_FMUL, true, answer, y));
        result.half[h] = sized(c, FW_DO_SUB, true, sized(c, FW_DO_FADD, true, answer, magic), magic);
    }
    return result;
}

// Exchanges neighbouring groups of so many lanes.
static lane_values swap(compiler *c, fw_dtype dtype, lane_values x, int distance) {
    static const fw_primitive swaps[] = {
        [4] = FW_DO_SWAP_4, [8] = FW_DO_SWAP_8, [16] = FW_DO_SWAP_16, [32] = FW_DO_SWAP_32};
    int bytes = distance * (is_wide(dtype) ? 8 : 4);
    lane_values other = two_vectors(x.half[1], x.half[0]);
    for (int h = 0; h <= is_wide(dtype) && bytes < c->a.isa->vector_bytes; h++) {
        other.half[h] = perform(c, swaps[bytes], x.half[h], 0);
    }
    return other;
}

lane_values fw_lanes_reverse(compiler *c, fw_dtype dtype, lane_values x) {
    for (int distance = c->lanes / 2; distance; distance /= 2) {
        x = swap(c, dtype, x, distance);
    }
    return x;
}

// Leaves the joined value in every lane.
lane_values fw_lanes_join(compiler *c, fw_op combine, fw_dtype dtype, lane_values x) {
    for (int distance = c->lanes / 2; distance; distance /= 2) {
        x = fw_lanes_arithmetic(c, combine, dtype, (lane_values[]){x, swap(c, dtype, x, distance)});
    }
    return x;
}
