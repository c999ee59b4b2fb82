// Conversions between types, and between the forms that a type has in a register and in memory.
#include "cpu/lower/compiler.h"

lane_values fw_lanes_widen(compiler *c, fw_primitive conversion, asm_value x) {
    return two_vectors(perform(c, conversion, x, 0),
                       perform(c, conversion, perform(c, FW_DO_HIGH_HALF, x, 0), 0));
}

static asm_value shrink(compiler *c, fw_primitive conversion, lane_values x) {
    return perform(c, FW_DO_JOIN_HALVES, perform(c, conversion, x.half[0], 0),
                   perform(c, conversion, x.half[1], 0));
}

// The low word goes under the exponent of 2^52, and one multiply-add joins it to the high word.
static lane_values long_to_double(compiler *c, lane_values x) {
    lane_values high =
        fw_lanes_widen(c, FW_DO_I32_TO_F64,
                       perform(c, FW_DO_LOW_WORDS, shifted(c, FW_DO_SHIFT_RIGHT_BY, true, x.half[0], 32),
                               shifted(c, FW_DO_SHIFT_RIGHT_BY, true, x.half[1], 32)));
    asm_value magic = fw_lanes_constant(c, FW_F64, (fw_scalar){.real = 0x1p52}).half[0];
    asm_value scale = fw_lanes_constant(c, FW_F64, (fw_scalar){.real = 0x1p32}).half[0];
    for (int h = 0; h < 2; h++) {
        asm_value low = perform(c, FW_DO_OR,
                                perform(c, FW_DO_AND, x.half[h], fw_asm_repeat(&c->a, UINT32_MAX, 8)), magic);
        x.half[h] = fw_asm_apply(&c->a, (fw_action){.primitive = FW_DO_FMA, .is_wide = true}, high.half[h],
                                 scale, sized(c, FW_DO_FSUB, true, low, magic));
    }
    return x;
}

// Leaves the nearest bf16 in the high half of each lane, and noise below it.
static asm_value round_to_bf16(compiler *c, asm_value x) {
    asm_value odd = perform(c, FW_DO_AND, shifted(c, FW_DO_SHIFT_RIGHT_BY, false, x, 16), words(c, 1));
    asm_value rounded = perform(c, FW_DO_ADD, perform(c, FW_DO_ADD, x, words(c, 0x7fff)), odd);
    return perform(c, FW_DO_OR, rounded, perform(c, FW_DO_FNE, x, x));
}

asm_value fw_lanes_pack(compiler *c, fw_dtype dtype, asm_value x) {
    switch (dtype) {
    case FW_F16: return perform(c, FW_DO_TO_F16, x, 0);
    case FW_BF16:
        return perform(c, FW_DO_TO_U16, shifted(c, FW_DO_SHIFT_RIGHT_BY, false, round_to_bf16(c, x), 16), 0);
    case FW_I16: return perform(c, FW_DO_TO_U16, perform(c, FW_DO_AND, x, words(c, UINT16_MAX)), 0);
    default:
        return perform(c, FW_DO_TO_U8, perform(c, FW_DO_AND, x, words(c, dtype == FW_BOOL ? 1 : UINT8_MAX)),
                       0);
    }
}

asm_value fw_lanes_unpack(compiler *c, fw_dtype dtype, asm_value packed, fw_operand memory) {
    static const fw_primitive conversions[FW_DTYPE_COUNT] = {
        [FW_BOOL] = FW_DO_FROM_U8, [FW_U8] = FW_DO_FROM_U8,   [FW_I8] = FW_DO_FROM_I8,
        [FW_I16] = FW_DO_FROM_I16, [FW_F16] = FW_DO_FROM_F16, [FW_BF16] = FW_DO_FROM_U16};
    asm_value x = packed ? perform(c, conversions[dtype], packed, 0)
                         : fw_asm_read(&c->a, conversions[dtype], 0, memory, 0);
    if (dtype == FW_BOOL) {
        return perform(c, FW_DO_ABOVE, x, words(c, 0));
    }
    return dtype == FW_BF16 ? shifted(c, FW_DO_SHIFT_LEFT_BY, false, x, 16) : x;
}

asm_value fw_lanes_from_copies(compiler *c, fw_dtype dtype, asm_value x) {
    int spare = 32 - 8 * fw_dtype_bytes(dtype);
    if (dtype == FW_BF16) {
        return shifted(c, FW_DO_SHIFT_LEFT_BY, false, x, spare);
    }
    x = shifted(c, dtype == FW_I8 || dtype == FW_I16 ? FW_DO_SHIFT_SIGNED_BY : FW_DO_SHIFT_RIGHT_BY, false, x,
                spare);
    if (dtype == FW_F16) {
        return perform(c, FW_DO_FROM_F16, perform(c, FW_DO_TO_U16, x, 0), 0);
    }
    return dtype == FW_BOOL ? perform(c, FW_DO_ABOVE, x, words(c, 0)) : x;
}

static asm_value round_to_narrow(compiler *c, fw_dtype dtype, asm_value x) {
    int spare = 32 - 8 * fw_dtype_bytes(dtype);
    switch (dtype) {
    case FW_F16: return perform(c, FW_DO_FROM_F16, fw_lanes_pack(c, dtype, x), 0);
    case FW_BF16: return perform(c, FW_DO_AND, round_to_bf16(c, x), words(c, 0xffff0000));
    case FW_U8: return perform(c, FW_DO_AND, x, words(c, UINT8_MAX));
    default:
        return shifted(c, FW_DO_SHIFT_SIGNED_BY, false, shifted(c, FW_DO_SHIFT_LEFT_BY, false, x, spare),
                       spare);
    }
}

// Between two register types other than bool, but not from a float to i64, which math/exact.c has expanded.
static lane_values convert(compiler *c, fw_dtype to, fw_dtype from, lane_values x) {
    if (from == to) {
        return x;
    }
    if (from == FW_I64) {
        return to == FW_I32 ? one_vector(perform(c, FW_DO_LOW_WORDS, x.half[0], x.half[1]))
                            : convert(c, to, FW_F64, long_to_double(c, x));
    }
    if (from == FW_F64) {
        return one_vector(shrink(c, to == FW_F32 ? FW_DO_F64_TO_F32 : FW_DO_F64_TO_I32, x));
    }
    if (is_wide(to)) {
        fw_primitive to_double = from == FW_F32 ? FW_DO_F32_TO_F64 : FW_DO_I32_TO_F64;
        return fw_lanes_widen(c, to == FW_I64 ? FW_DO_I32_TO_I64 : to_double, x.half[0]);
    }
    return one_vector(perform(c, to == FW_F32 ? FW_DO_I32_TO_F32 : FW_DO_F32_TO_I32, x.half[0], 0));
}

lane_values fw_lanes_cast(compiler *c, fw_dtype to, fw_dtype from, lane_values x) {
    fw_dtype held = fw_dtype_register(to);
    if (to == FW_BOOL) {
        return fw_lanes_arithmetic(c, FW_OP_NE, from,
                                   (lane_values[]){x, fw_lanes_constant(c, from, (fw_scalar){0})});
    }
    if (from == FW_BOOL) {
        return convert(c, held, FW_I32, one_vector(perform(c, FW_DO_AND, x.half[0], words(c, 1))));
    }
    x = convert(c, held, from, x);
    return held == to ? x : one_vector(round_to_narrow(c, to, x.half[0]));
}
