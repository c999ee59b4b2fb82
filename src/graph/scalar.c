// What each pointwise operator means, on one element.
#include "graph/ops.h"

#include "base/os.h"

#include <math.h>
#include <string.h>

void fw_philox(uint64_t key, uint64_t stream, uint64_t counter, uint32_t word[4]) {
    word[0] = (uint32_t)counter;
    word[1] = (uint32_t)(counter >> 32);
    word[2] = (uint32_t)stream;
    word[3] = (uint32_t)(stream >> 32);
    uint32_t low_key = (uint32_t)key;
    uint32_t high_key = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++) {
        uint64_t first = UINT64_C(0xD2511F53) * word[0];
        uint64_t second = UINT64_C(0xCD9E8D57) * word[2];
        word[0] = (uint32_t)(second >> 32) ^ word[1] ^ low_key;
        word[1] = (uint32_t)second;
        word[2] = (uint32_t)(first >> 32) ^ word[3] ^ high_key;
        word[3] = (uint32_t)first;
        low_key += 0x9E3779B9U;
        high_key += 0xBB67AE85U;
    }
}

static uint32_t philox_word(uint64_t key, uint64_t stream, uint64_t position) {
    uint32_t word[4];
    fw_philox(key, stream, position >> 2, word);
    return word[position & 3];
}

static uint64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) {
        return 0;
    }
    uint64_t power = 1;
    uint64_t square = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square) {
        power *= bits & 1 ? square : 1;
    }
    return power;
}

static uint64_t apply_integer(fw_op op, fw_dtype dtype, int64_t x, int64_t y) {
    uint64_t a = (uint64_t)x;
    uint64_t b = (uint64_t)y;
    uint64_t width = 8 * (uint64_t)fw_dtype_bytes(dtype);
    switch (op) {
    case FW_OP_NEG: return -a;
    case FW_OP_ABS: return x < 0 ? -a : a;
    case FW_OP_NOT: return dtype == FW_BOOL ? !a : ~a;
    case FW_OP_ADD: return a + b;
    case FW_OP_SUB: return a - b;
    case FW_OP_MUL: return a * b;
    case FW_OP_DIV: return y == 0 || y == -1 ? a * b : (uint64_t)(x / y);
    case FW_OP_REM: return y == 0 || y == -1 ? 0 : (uint64_t)(x % y);
    case FW_OP_POW: return integer_power(x, y);
    case FW_OP_MIN: return x < y ? a : b;
    case FW_OP_MAX: return x > y ? a : b;
    case FW_OP_AND: return a & b;
    case FW_OP_OR: return a | b;
    case FW_OP_XOR: return a ^ b;
    case FW_OP_SHL: return b < width ? a << b : 0;
    case FW_OP_SHR: return (uint64_t)(x >> (b < width ? b : 63));
    case FW_OP_EQ: return x == y;
    case FW_OP_NE: return x != y;
    case FW_OP_LT: return x < y;
    case FW_OP_LE: return x <= y;
    default: return (uint64_t)(int32_t)philox_word(a, 0, b);
    }
}

// In double, which rounds once more to the right f32 for all but `fma` and `nextafter`.
static double apply_real(fw_op op, fw_dtype dtype, const fw_scalar *operands) {
    static double (*const unary[FW_OP_COUNT])(double) = {
        [FW_OP_ABS] = fabs,       [FW_OP_FLOOR] = floor, [FW_OP_CEIL] = ceil,   [FW_OP_TRUNC] = trunc,
        [FW_OP_ROUND] = rint,     [FW_OP_SQRT] = sqrt,   [FW_OP_EXP] = exp,     [FW_OP_EXP2] = exp2,
        [FW_OP_EXPM1] = expm1,    [FW_OP_LOG] = log,     [FW_OP_LOG2] = log2,   [FW_OP_LOG10] = log10,
        [FW_OP_LOG1P] = log1p,    [FW_OP_SIN] = sin,     [FW_OP_COS] = cos,     [FW_OP_TAN] = tan,
        [FW_OP_ASIN] = asin,      [FW_OP_ACOS] = acos,   [FW_OP_ATAN] = atan,   [FW_OP_SINH] = sinh,
        [FW_OP_COSH] = cosh,      [FW_OP_TANH] = tanh,   [FW_OP_ASINH] = asinh, [FW_OP_ACOSH] = acosh,
        [FW_OP_ATANH] = atanh,    [FW_OP_ERF] = erf,     [FW_OP_ERFC] = erfc,   [FW_OP_LGAMMA] = fw_log_gamma,
        [FW_OP_ROUGH_TANH] = tanh};
    double x = operands[0].real;
    if (fw_op_describe(op)->arity == 1) {
        return op == FW_OP_NEG ? -x : unary[op](x);
    }
    double y = operands[1].real;
    switch (op) {
    case FW_OP_ADD: return x + y;
    case FW_OP_SUB: return x - y;
    case FW_OP_MUL: return x * y;
    case FW_OP_DIV: return x / y;
    case FW_OP_REM: return fmod(x, y);
    case FW_OP_POW: return pow(x, y);
    case FW_OP_MIN: return x < y || isnan(x) ? x : y;
    case FW_OP_MAX: return x > y || isnan(x) ? x : y;
    case FW_OP_ATAN2: return atan2(x, y);
    case FW_OP_HYPOT: return hypot(x, y);
    case FW_OP_COPYSIGN: return copysign(x, y);
    case FW_OP_NEXTAFTER: return dtype == FW_F32 ? nextafterf((float)x, (float)y) : nextafter(x, y);
    case FW_OP_EQ: return x == y;
    case FW_OP_NE: return x != y;
    case FW_OP_LT: return x < y;
    case FW_OP_LE: return x <= y;
    default:
        return dtype == FW_F32 ? fmaf((float)x, (float)y, (float)operands[2].real)
                               : fma(x, y, operands[2].real);
    }
}

fw_scalar fw_scalar_apply(fw_op op, fw_dtype to, fw_dtype from, const fw_scalar *operands) {
    switch (op) {
    case FW_OP_PHILOX_STREAM:
        return (fw_scalar){.integer =
                               philox_word((uint64_t)operands[0].integer, (uint64_t)operands[1].integer,
                                           (uint64_t)operands[2].integer)};
    case FW_OP_CAST:
    case FW_OP_NARROW: return fw_scalar_cast(to, from, operands[0]);
    case FW_OP_SELECT: return operands[operands[0].integer ? 1 : 2];
    case FW_OP_CHECK: return operands[0].integer ? operands[1] : (fw_scalar){0};
    case FW_OP_E4M3: return (fw_scalar){.integer = fw_e4m3_from_float((float)operands[0].real)};
    case FW_OP_BITCAST: {
        _Alignas(8) char bits[8] = {0};
        fw_scalar_store(from, bits, 0, operands[0]);
        return fw_scalar_load(to, bits, 0);
    }
    default: break;
    }
    if (fw_is_float(from)) {
        return fw_scalar_cast(to, FW_F64, (fw_scalar){.real = apply_real(op, from, operands)});
    }
    int64_t second = fw_op_describe(op)->arity > 1 ? operands[1].integer : 0;
    int64_t result = (int64_t)apply_integer(op, from, operands[0].integer, second);
    return fw_scalar_cast(to, FW_I64, (fw_scalar){.integer = result});
}

fw_scalar fw_scalar_identity(fw_op combine, fw_dtype dtype) {
    if (combine == FW_OP_ADD || combine == FW_OP_MUL) {
        return fw_scalar_cast(dtype, FW_I64, (fw_scalar){.integer = combine == FW_OP_MUL});
    }
    bool is_top = combine == FW_OP_MIN;
    if (fw_is_float(dtype)) {
        return (fw_scalar){.real = is_top ? INFINITY : -INFINITY};
    }
    if (dtype == FW_BOOL) {
        return (fw_scalar){.integer = is_top};
    }
    int64_t top = dtype == FW_I64 ? INT64_MAX : INT32_MAX;
    return (fw_scalar){.integer = is_top ? top : -top - 1};
}
