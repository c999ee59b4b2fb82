#include "graph/bits.h"

#include <math.h>

fw_value fw_with_integer(fw_graph *graph, fw_op op, fw_value x, int64_t integer) {
    return fw_binary(graph, op, x, fw_integer(graph, x, integer));
}

// `special` is the least magnitude that is an infinity or a NaN. No step meets a subnormal number.
static fw_value from_bits(fw_graph *graph, fw_value bits, int exponent_bits, int fraction_bits, int special) {
    enum { F32_FRACTION_BITS = 23, F32_BIAS = 127, F32_INFINITY = 0x7f800000 };
    int size_bits = exponent_bits + fraction_bits;
    int bias = (1 << (exponent_bits - 1)) - 1;
    fw_value magnitude = fw_with_integer(graph, FW_OP_AND, bits, (1 << size_bits) - 1);
    fw_value moved = fw_with_integer(graph, FW_OP_SHL, magnitude, F32_FRACTION_BITS - fraction_bits);
    fw_value normal = fw_with_integer(graph, FW_OP_ADD, moved, (F32_BIAS - bias) << F32_FRACTION_BITS);
    fw_value is_finite = fw_with_integer(graph, FW_OP_LT, magnitude, special);
    fw_value large =
        fw_select(graph, is_finite, normal, fw_with_integer(graph, FW_OP_OR, moved, F32_INFINITY));
    fw_value steps = fw_cast(graph, magnitude, FW_F32);
    fw_value small =
        fw_binary(graph, FW_OP_MUL, steps, fw_real(graph, steps, ldexp(1, 1 - bias - fraction_bits)));
    small = fw_bitcast(graph, small, FW_I32);
    fw_value size =
        fw_select(graph, fw_with_integer(graph, FW_OP_LT, magnitude, 1 << fraction_bits), small, large);
    fw_value sign = fw_with_integer(graph, FW_OP_AND, bits, 1 << size_bits);
    sign = fw_with_integer(graph, FW_OP_SHL, sign, 31 - size_bits);
    return fw_bitcast(graph, fw_binary(graph, FW_OP_OR, sign, size), FW_F32);
}

fw_value fw_from_f16_bits(fw_graph *graph, fw_value bits) {
    return from_bits(graph, bits, 5, 10, 0x7c00);
}

fw_value fw_from_e4m3_bits(fw_graph *graph, fw_value bits) {
    return from_bits(graph, bits, 4, 3, 0x7f);
}
