// The weights are worked out as ATen does, rounding included.
#include "aten/families/taps.h"

#include "aten/families/common.h"

static fw_value cubic_weight(fw_lowering *l, fw_value distance, bool is_near) {
    const double a = -0.75;
    if (is_near) {
        return plus(l, multiply(l, plus(l, times(l, distance, a + 2), -(a + 3)), square(l, distance)), 1);
    }
    return plus(
        l,
        multiply(l, plus(l, multiply(l, plus(l, times(l, distance, a), -5 * a), distance), 8 * a), distance),
        -4 * a);
}

fw_taps fw_interpolating_taps(fw_lowering *l, fw_value place, bool is_cubic) {
    fw_value whole = unary(l, FW_OP_FLOOR, place);
    fw_value part = subtract(l, place, whole);
    if (!is_cubic) {
        fw_value next = plus(l, whole, 1);
        return (fw_taps){2, {whole, next}, {one_minus(l, part), part}};
    }
    fw_taps taps = {.count = 4};
    for (int n = 0; n < taps.count; n++) {
        taps.places[n] = plus(l, whole, n - 1);
        taps.weights[n] = cubic_weight(l, unary(l, FW_OP_ABS, plus(l, part, 1 - n)), n == 1 || n == 2);
    }
    return taps;
}

fw_value fw_pixel_index(fw_lowering *l, fw_value place, fw_expr extent) {
    place = fw_cast(l->graph, fw_cast(l->graph, place, FW_I32), FW_I64);
    return clamp(l, place, number(l, place, 0), plus(l, fw_size(l->graph, place, extent), -1));
}

fw_value fw_blend(fw_lowering *l, const fw_taps *taps, const fw_value *values) {
    fw_value sum = taps->count == 1 ? values[0] : multiply(l, values[0], taps->weights[0]);
    for (int n = 1; n < taps->count; n++) {
        sum = add(l, sum, multiply(l, values[n], taps->weights[n]));
    }
    return sum;
}
