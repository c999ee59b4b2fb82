// Random operators whose kernels compute the very numbers that ATen would draw, and so can fuse.
//
// A step of the host first reserves the numbers from PyTorch's generator, and advances it as ATen would.
//
// The CPU's Mersenne Twister cannot skip ahead, so the step gives the words themselves.
#include "aten/families/common.h"

#include <string.h>

static fw_value integer(fw_lowering *l, fw_op op, fw_value x, int64_t y) {
    return binary(l, op, x, fw_integer(l->graph, x, y));
}

static fw_expr count_of(fw_lowering *l) {
    return fw_dims_product(l->algebra, l->out->sizes);
}

// ATen draws in the order of memory.
static fw_expr place_of(fw_lowering *l) {
    return fw_address(l->algebra, fw_dims_index(l->algebra, l->out->sizes), l->out->strides);
}

static bool is_dense(fw_lowering *l, const fw_meta *meta) {
    return fw_is_dense(l->algebra, meta->sizes, meta->strides, &(fw_order){0});
}

// Whether each element's number is below a probability.
static fw_value chance(fw_lowering *l, double probability) {
    fw_value bits = fw_view(l->graph, fw_reserve_bits(l, count_of(l)), l->out->sizes, FW_DIMS(place_of(l)));
    return integer(l, FW_OP_LT, integer(l, FW_OP_AND, bits, (INT64_C(1) << 53) - 1),
                   (int64_t)ceil(ldexp(probability, 53)));
}

static fw_value draw_bernoulli(fw_lowering *l) {
    double probability = fw_arg_is_constant(l, 1) && !fw_arg_given(l, 2) ? fw_arg_real(l, 1) : NAN;
    return probability >= 0 && probability <= 1 ? chance(l, probability) : FW_NONE;
}

// ATen's mask is row-major or not, by the version.
static fw_value draw_dropout(fw_lowering *l) {
    const fw_meta *given = fw_arg_meta(l, 0);
    double dropped = fw_arg_is_constant(l, 1) ? fw_arg_real(l, 1) : NAN;
    fw_dims rows = fw_dense_strides(l->algebra, given->sizes, fw_row_major());
    fw_dims index = fw_dims_index(l->algebra, given->sizes);
    if (!fw_is_float(given->dtype) || !(dropped > 0 && dropped < 1) ||
        place_of(l) != fw_address(l->algebra, index, rows) ||
        place_of(l) != fw_address(l->algebra, index, given->strides)) {
        return FW_NONE;
    }
    fw_value x = operand(l, 0);
    l->results[1] = chance(l, 1 - dropped);
    return multiply(l, x, zero_unless(l, l->results[1], number(l, x, 1 / (1 - dropped))));
}

static const struct {
    const char *name;
    fw_lower *draw;
    int detail;
} draws[] = {
    {"bernoulli.p", draw_bernoulli, 0},
    {"bernoulli.float", draw_bernoulli, 0},
    {"native_dropout.default", draw_dropout, 0},
};

fw_value fw_lower_draw(fw_lowering *l) {
    for (size_t n = 0; n < FW_COUNT(draws) && l->generator.threads && is_dense(l, l->out); n++) {
        if (strcmp(draws[n].name, l->name) == 0) {
            l->detail = draws[n].detail;
            return draws[n].draw(l);
        }
    }
    return FW_NONE;
}
