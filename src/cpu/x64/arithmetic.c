// Pointwise operators on eight lanes. What has no instructions goes lane by lane, through C.
#include "cpu/x64/compiler.h"

#include <math.h>

enum { UNORDERED = 3, TRUNCATE = 11 };

typedef struct {
    x64_form of_i32, of_i64, of_f32, of_f64;
    int immediate;
} direct_forms;

static const direct_forms direct[FW_OP_INPUT] = {
    [FW_OP_FLOOR] = {0, 0, X64_VROUNDPS, X64_VROUNDPD, 9},
    [FW_OP_CEIL] = {0, 0, X64_VROUNDPS, X64_VROUNDPD, 10},
    [FW_OP_TRUNC] = {0, 0, X64_VROUNDPS, X64_VROUNDPD, TRUNCATE},
    [FW_OP_ROUND] = {0, 0, X64_VROUNDPS, X64_VROUNDPD, 8},
    [FW_OP_SQRT] = {0, 0, X64_VSQRTPS, X64_VSQRTPD, 0},
    [FW_OP_ADD] = {X64_VPADDD, X64_VPADDQ, X64_VADDPS, X64_VADDPD, 0},
    [FW_OP_SUB] = {X64_VPSUBD, X64_VPSUBQ, X64_VSUBPS, X64_VSUBPD, 0},
    [FW_OP_MUL] = {X64_VPMULLD, 0, X64_VMULPS, X64_VMULPD, 0},
    [FW_OP_DIV] = {0, 0, X64_VDIVPS, X64_VDIVPD, 0},
    [FW_OP_MIN] = {X64_VPMINSD, 0, 0, 0, 0},
    [FW_OP_MAX] = {X64_VPMAXSD, 0, 0, 0, 0},
    [FW_OP_AND] = {X64_VANDPS, X64_VANDPS, 0, 0, 0},
    [FW_OP_OR] = {X64_VORPS, X64_VORPS, 0, 0, 0},
    [FW_OP_XOR] = {X64_VXORPS, X64_VXORPS, 0, 0, 0},
    [FW_OP_SHL] = {X64_VPSLLVD, X64_VPSLLVQ, 0, 0, 0},
    [FW_OP_SHR] = {X64_VPSRAVD, 0, 0, 0, 0},
    [FW_OP_EQ] = {X64_VPCMPEQD, X64_VPCMPEQQ, X64_VCMPPS, X64_VCMPPD, 0},
    [FW_OP_NE] = {0, 0, X64_VCMPPS, X64_VCMPPD, 4},
    [FW_OP_LT] = {0, 0, X64_VCMPPS, X64_VCMPPD, 1},
    [FW_OP_LE] = {0, 0, X64_VCMPPS, X64_VCMPPD, 2},
    [FW_OP_FMA] = {0, 0, X64_VFMADD231PS, X64_VFMADD231PD, 0},
};

x64_vector fw_x64_scalar_constant(x64_compiler *c, fw_dtype dtype, fw_scalar scalar) {
    uint64_t bits = 0;
    fw_scalar_store(dtype, &bits, 0, scalar);
    x64_value value = dtype == FW_BOOL ? x64_dwords(c, bits ? UINT32_MAX : 0)
                                       : fw_x64_repeat(&c->a, bits, fw_dtype_bytes(dtype));
    return (x64_vector){{value, value}};
}

static x64_value invert(x64_compiler *c, x64_value x) {
    return x64_op(c, X64_VXORPS, x, x64_dwords(c, UINT32_MAX));
}

static x64_value blend(x64_compiler *c, x64_value mask, x64_value x, x64_value y) {
    x64_value zero = x64_dwords(c, 0);
    if (x == zero || y == zero) {
        return x == zero ? x64_op(c, X64_VANDNPS, mask, y) : x64_op(c, X64_VANDPS, mask, x);
    }
    return fw_x64_apply(&c->a, X64_VBLENDVPS, y, x, mask, 0);
}

static bool is_plain_constant(const x64_compiler *c, fw_dtype dtype, x64_value value) {
    const x64_value_info *info = &c->a.values.at[value];
    return info->is_constant &&
           !isnan(fw_scalar_load(dtype, c->a.out.constants.at + info->home.offset, 0).real);
}

static x64_value float_operator(x64_compiler *c, fw_op op, fw_dtype dtype, x64_value x, x64_value y) {
    bool is_wide = x64_is_wide(dtype);
    x64_value sign = fw_x64_scalar_constant(c, dtype, (fw_scalar){.real = -0.0}).half[0];
    switch (op) {
    case FW_OP_NEG: return x64_op(c, X64_VXORPS, x, sign);
    case FW_OP_ABS: return x64_op(c, X64_VANDNPS, sign, x);
    case FW_OP_COPYSIGN:
        return x64_op(c, X64_VORPS, x64_op(c, X64_VANDNPS, sign, x), x64_op(c, X64_VANDPS, y, sign));
    case FW_OP_MIN:
    case FW_OP_MAX: {
        // The instruction gives its second operand if either is NaN.
        x64_value result = x64_op(c, (op == FW_OP_MIN ? X64_VMINPS : X64_VMAXPS) + is_wide, y, x);
        return is_plain_constant(c, dtype, y)
                   ? result
                   : x64_op(c, X64_VORPS, result,
                            fw_x64_apply(&c->a, X64_VCMPPS + is_wide, y, y, 0, UNORDERED));
    }
    default: return 0;
    }
}

static x64_value multiply_longs(x64_compiler *c, x64_value x, x64_value y) {
    x64_value cross = x64_op(c, X64_VPADDQ, x64_op(c, X64_VPMULUDQ, x64_with(c, X64_VPSRLQ, x, 32), y),
                             x64_op(c, X64_VPMULUDQ, x64_with(c, X64_VPSRLQ, y, 32), x));
    return x64_op(c, X64_VPADDQ, x64_op(c, X64_VPMULUDQ, x, y), x64_with(c, X64_VPSLLQ, cross, 32));
}

static x64_value integer_operator(x64_compiler *c, fw_op op, bool is_wide, x64_value x, x64_value y) {
    x64_form greater = X64_VPCMPGTD + is_wide;
    x64_form subtract = X64_VPSUBD + is_wide;
    x64_value zero = x64_dwords(c, 0);
    x64_value sign = x64_op(c, greater, zero, x);
    switch (op) {
    case FW_OP_NEG: return x64_op(c, subtract, zero, x);
    case FW_OP_ABS: return x64_op(c, subtract, x64_op(c, X64_VXORPS, x, sign), sign);
    case FW_OP_NOT: return invert(c, x);
    case FW_OP_MUL: return multiply_longs(c, x, y);
    case FW_OP_MIN: return blend(c, x64_op(c, greater, x, y), y, x);
    case FW_OP_MAX: return blend(c, x64_op(c, greater, x, y), x, y);
    case FW_OP_SHR:
        return x64_op(c, X64_VXORPS, x64_op(c, X64_VPSRLVQ, x64_op(c, X64_VXORPS, x, sign), y), sign);
    case FW_OP_NE: return invert(c, x64_op(c, X64_VPCMPEQD + is_wide, x, y));
    case FW_OP_LT: return x64_op(c, greater, y, x);
    case FW_OP_LE: return invert(c, x64_op(c, greater, x, y));
    default: return 0;
    }
}

// Zero if there are no instructions for it.
static x64_value one_half(x64_compiler *c, fw_op op, fw_dtype dtype, const x64_value *x) {
    const direct_forms *forms = &direct[op];
    bool is_wide = x64_is_wide(dtype);
    x64_form of_integer = is_wide ? forms->of_i64 : forms->of_i32;
    x64_form of_float = is_wide ? forms->of_f64 : forms->of_f32;
    x64_form form = fw_is_float(dtype) ? of_float : of_integer;
    if (form) {
        return fw_x64_apply(&c->a, form, x[0], x[1], x[2], forms->immediate);
    }
    return fw_is_float(dtype) ? float_operator(c, op, dtype, x[0], x[1])
                              : integer_operator(c, op, is_wide, x[0], x[1]);
}

x64_vector fw_x64_arithmetic(x64_compiler *c, fw_op op, fw_dtype from, const x64_vector *operands) {
    if (from == FW_BOOL && (op == FW_OP_MIN || op == FW_OP_MAX)) {
        op = op == FW_OP_MIN ? FW_OP_AND : FW_OP_OR;
    }
    x64_vector result = {{0}};
    for (int h = 0; h <= x64_is_wide(from); h++) {
        x64_value halves[3] = {0};
        for (int i = 0; i < fw_op_describe(op)->arity; i++) {
            halves[i] = operands[i].half[h];
        }
        result.half[h] = one_half(c, op, from, halves);
    }
    if (!result.half[0]) {
        return fw_x64_call(c, fw_apply_lanes, op, op == FW_OP_PHILOX || op == FW_OP_E4M3 ? FW_I32 : from,
                           from, operands);
    }
    return fw_is_comparison(op) && x64_is_wide(from) ? (x64_vector){{fw_x64_low_words(c, result)}} : result;
}

x64_vector fw_x64_select(x64_compiler *c, fw_dtype dtype, x64_value mask, x64_vector x, x64_vector y) {
    x64_vector masks = x64_is_wide(dtype) ? fw_x64_widen(c, X64_VPMOVSXDQ, mask) : (x64_vector){{mask}};
    for (int h = 0; h <= x64_is_wide(dtype); h++) {
        x.half[h] = blend(c, masks.half[h], x.half[h], y.half[h]);
    }
    return x;
}

// Addresses are far below 2^51, so a double holds them exactly. Adding 1.5 * 2^52 converts either way.
x64_vector fw_x64_divide_addresses(x64_compiler *c, fw_op op, const x64_vector *operands) {
    x64_value magic = fw_x64_scalar_constant(c, FW_F64, (fw_scalar){.real = 0x1.8p52}).half[0];
    x64_vector result;
    for (int h = 0; h < 2; h++) {
        x64_value x = x64_op(c, X64_VSUBPD, x64_op(c, X64_VPADDQ, operands[0].half[h], magic), magic);
        x64_value y = x64_op(c, X64_VSUBPD, x64_op(c, X64_VPADDQ, operands[1].half[h], magic), magic);
        x64_value answer = x64_with(c, X64_VROUNDPD, x64_op(c, X64_VDIVPD, x, y), TRUNCATE);
        answer = op == FW_OP_DIV ? answer : x64_op(c, X64_VSUBPD, x, x64_op(c, X64_VMULPD, answer, y));
        result.half[h] = x64_op(c, X64_VPSUBQ, x64_op(c, X64_VADDPD, answer, magic), magic);
    }
    return result;
}

// Leaves the joined value in every lane.
x64_vector fw_x64_across_lanes(x64_compiler *c, fw_op combine, fw_dtype dtype, x64_vector x) {
    enum { SWAP_HALVES = 0x4e, SWAP_NEIGHBOURS = 0xb1 };
    for (int round = 0; round < 3; round++) {
        x64_vector other = {{x.half[1], x.half[0]}};
        for (int h = 0; h <= x64_is_wide(dtype); h++) {
            if (round == 0) {
                other.half[h] = x64_with(c, X64_VPERMQ, x.half[h], SWAP_HALVES);
            } else if (round == 1 || !x64_is_wide(dtype)) {
                other.half[h] = fw_x64_apply(&c->a, X64_VSHUFPS, x.half[h], x.half[h], 0,
                                             round == 1 ? SWAP_HALVES : SWAP_NEIGHBOURS);
            }
        }
        x = fw_x64_arithmetic(c, combine, dtype, (x64_vector[]){x, other});
    }
    return x;
}

x64_vector fw_x64_call(x64_compiler *c, fw_lane_function *function, fw_op op, fw_dtype to, fw_dtype from,
                       const x64_vector *operands) {
    static const int clobbered[] = {RSI, RDI, R8, R9, R10, R11}; // An even count keeps the stack aligned.
    x64_assembler *a = &c->a;
    for (int i = 0; i < fw_op_describe(op)->arity; i++) {
        fw_dtype dtype = function == fw_join_lanes && i == 0 ? FW_I64 : from;
        fw_x64_store_vector(c, dtype, x64_offset(X64_FRAME(operands), i * (int64_t)sizeof(fw_lanes)),
                            operands[i]);
    }
    x64_operand saved = fw_x64_slot(a, (size_t)(X64_VECTOR_REGISTERS - a->free_registers) * X64_VECTOR_BYTES);
    for (int reg = a->free_registers; reg < X64_VECTOR_REGISTERS; reg++) {
        fw_x64_plain(a, X64_VSTORE, reg, x64_offset(saved, (reg - a->free_registers) * X64_VECTOR_BYTES), 0);
    }
    for (size_t n = 0; n < FW_COUNT(clobbered); n++) {
        fw_x64_plain(a, X64_PUSH, 0, x64_register(clobbered[n]), 0);
    }
    fw_x64_plain(a, X64_LOAD64, RDI, x64_register(RBX), 0);
    if (c->in_tail) {
        fw_x64_plain(a, X64_LOAD64, RSI, X64_FRAME(active), 0);
    } else {
        fw_x64_plain(a, X64_SET, 0, x64_register(RSI), FW_LANES);
    }
    fw_x64_plain(a, X64_SET, 0, x64_register(RDX), (int32_t)op);
    fw_x64_plain(a, X64_SET, 0, x64_register(RCX), (int32_t)to);
    fw_x64_plain(a, X64_SET, 0, x64_register(R8), (int32_t)from);
    fw_x64_plain(a, X64_VZEROUPPER, 0, (x64_operand){0}, 0);
    x64_value address = fw_x64_repeat(a, (uint64_t)(uintptr_t)function, 8);
    fw_x64_plain(a, X64_CALL, 0, a->values.at[address].home, 0);
    for (size_t n = FW_COUNT(clobbered); n-- > 0;) {
        fw_x64_plain(a, X64_POP, 0, x64_register(clobbered[n]), 0);
    }
    for (int reg = a->free_registers; reg < X64_VECTOR_REGISTERS; reg++) {
        fw_x64_plain(a, X64_VLOAD, reg, x64_offset(saved, (reg - a->free_registers) * X64_VECTOR_BYTES), 0);
    }
    return fw_x64_load_vector(c, to, X64_FRAME(result));
}
