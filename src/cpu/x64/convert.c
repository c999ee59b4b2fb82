// Conversions between types, and between the forms that a type has in a register and in memory.
#include "cpu/x64/compiler.h"

enum { EVEN_WORDS = 0x88, ODD_WORDS = 0xdd, IN_ORDER = 0xd8, TO_NEAREST = 0, UNORDERED = 3 };

x64_vector fw_x64_widen(x64_compiler *c, x64_form form, x64_value x) {
    return (x64_vector){{x64_op(c, form, x, 0), x64_op(c, form, x64_with(c, X64_VEXTRACTF128, x, 1), 0)}};
}

static x64_value shrink(x64_compiler *c, x64_form form, x64_vector x) {
    return fw_x64_apply(&c->a, X64_VINSERTF128, x64_op(c, form, x.half[0], 0), x64_op(c, form, x.half[1], 0),
                        0, 1);
}

static x64_value pick_words(x64_compiler *c, x64_vector x, int which) {
    return x64_with(c, X64_VPERMQ, fw_x64_apply(&c->a, X64_VSHUFPS, x.half[0], x.half[1], 0, which),
                    IN_ORDER);
}

x64_value fw_x64_low_words(x64_compiler *c, x64_vector x) {
    return pick_words(c, x, EVEN_WORDS);
}

// The low word goes under the exponent of 2^52, and one multiply-add joins it to the high word.
static x64_vector long_to_double(x64_compiler *c, x64_vector x) {
    x64_vector high = fw_x64_widen(c, X64_VCVTDQ2PD, pick_words(c, x, ODD_WORDS));
    x64_value magic = fw_x64_scalar_constant(c, FW_F64, (fw_scalar){.real = 0x1p52}).half[0];
    x64_value scale = fw_x64_scalar_constant(c, FW_F64, (fw_scalar){.real = 0x1p32}).half[0];
    for (int h = 0; h < 2; h++) {
        x64_value low = x64_op(c, X64_VORPS,
                               x64_op(c, X64_VANDPS, x.half[h], fw_x64_repeat(&c->a, UINT32_MAX, 8)), magic);
        x.half[h] =
            fw_x64_apply(&c->a, X64_VFMADD231PD, high.half[h], scale, x64_op(c, X64_VSUBPD, low, magic), 0);
    }
    return x;
}

// Leaves the nearest bf16 in the high half of each lane, and noise below it.
static x64_value round_to_bf16(x64_compiler *c, x64_value x) {
    x64_value odd = x64_op(c, X64_VANDPS, x64_with(c, X64_VPSRLD, x, 16), x64_dwords(c, 1));
    x64_value rounded = x64_op(c, X64_VPADDD, x64_op(c, X64_VPADDD, x, x64_dwords(c, 0x7fff)), odd);
    return x64_op(c, X64_VORPS, rounded, fw_x64_apply(&c->a, X64_VCMPPS, x, x, 0, UNORDERED));
}

x64_value fw_x64_pack(x64_compiler *c, fw_dtype dtype, x64_value x) {
    if (dtype == FW_F16) {
        return x64_with(c, X64_VCVTPS2PH, x, TO_NEAREST);
    }
    x = dtype == FW_BF16 ? round_to_bf16(c, x) : x;
    x = dtype == FW_BOOL ? x64_with(c, X64_VPSRLD, x, 31) : x;
    int bytes = fw_dtype_bytes(dtype);
    uint8_t shuffle[X64_VECTOR_BYTES];
    for (int n = 0; n < X64_VECTOR_BYTES; n++) {
        int byte = n % 16 - n / 16 * 4 * bytes; // Each half gathers its four elements into their final place.
        shuffle[n] = byte < 0 || byte >= 4 * bytes
                         ? 0x80
                         : (uint8_t)(byte / bytes * 4 + byte % bytes + (dtype == FW_BF16 ? 2 : 0));
    }
    x = x64_op(c, X64_VPSHUFB, x, fw_x64_constant(&c->a, shuffle));
    return x64_op(c, X64_VORPS, x, x64_with(c, X64_VEXTRACTF128, x, 1));
}

x64_value fw_x64_unpack(x64_compiler *c, fw_dtype dtype, x64_value packed, x64_operand memory) {
    static const x64_form forms[FW_DTYPE_COUNT] = {[FW_BOOL] = X64_VPMOVZXBD, [FW_U8] = X64_VPMOVZXBD,
                                                   [FW_I8] = X64_VPMOVSXBD,   [FW_I16] = X64_VPMOVSXWD,
                                                   [FW_F16] = X64_VCVTPH2PS,  [FW_BF16] = X64_VPMOVZXWD};
    x64_value x =
        packed ? x64_op(c, forms[dtype], packed, 0) : fw_x64_read(&c->a, forms[dtype], 0, memory, 0);
    if (dtype == FW_BOOL) {
        return x64_op(c, X64_VPCMPGTD, x, x64_dwords(c, 0));
    }
    return dtype == FW_BF16 ? x64_with(c, X64_VPSLLD, x, 16) : x;
}

static x64_value round_to_narrow(x64_compiler *c, fw_dtype dtype, x64_value x) {
    int spare = 32 - 8 * fw_dtype_bytes(dtype);
    switch (dtype) {
    case FW_F16: return x64_op(c, X64_VCVTPH2PS, fw_x64_pack(c, dtype, x), 0);
    case FW_BF16: return x64_op(c, X64_VANDPS, round_to_bf16(c, x), x64_dwords(c, 0xffff0000));
    default:
        return x64_with(c, dtype == FW_U8 ? X64_VPSRLD : X64_VPSRAD, x64_with(c, X64_VPSLLD, x, spare),
                        spare);
    }
}

// Between two register types other than bool, but not from a float to i64.
static x64_vector convert(x64_compiler *c, fw_dtype to, fw_dtype from, x64_vector x) {
    if (from == to) {
        return x;
    }
    if (from == FW_I64) {
        return to == FW_I32 ? (x64_vector){{fw_x64_low_words(c, x)}}
                            : convert(c, to, FW_F64, long_to_double(c, x));
    }
    if (from == FW_F64) {
        return (x64_vector){{shrink(c, to == FW_F32 ? X64_VCVTPD2PS : X64_VCVTTPD2DQ, x)}};
    }
    if (x64_is_wide(to)) {
        x64_form to_double = from == FW_F32 ? X64_VCVTPS2PD : X64_VCVTDQ2PD;
        return fw_x64_widen(c, to == FW_I64 ? X64_VPMOVSXDQ : to_double, x.half[0]);
    }
    return (x64_vector){{x64_op(c, to == FW_F32 ? X64_VCVTDQ2PS : X64_VCVTTPS2DQ, x.half[0], 0)}};
}

x64_vector fw_x64_cast(x64_compiler *c, fw_dtype to, fw_dtype from, x64_vector x) {
    fw_dtype held = fw_dtype_register(to);
    if (to == FW_BOOL) {
        return fw_x64_arithmetic(c, FW_OP_NE, from,
                                 (x64_vector[]){x, fw_x64_scalar_constant(c, from, (fw_scalar){0})});
    }
    if (from == FW_BOOL) {
        return convert(c, held, FW_I32, (x64_vector){{x64_with(c, X64_VPSRLD, x.half[0], 31)}});
    }
    if (fw_is_float(from) && (to == FW_I64 || to == FW_U8)) {
        return fw_x64_call(c, fw_apply_lanes, FW_OP_CAST, to, from, &x);
    }
    x = convert(c, held, from, x);
    return held == to ? x : (x64_vector){{round_to_narrow(c, to, x.half[0])}};
}
