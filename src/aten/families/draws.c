// Random operators whose kernels compute the very numbers that ATen would draw, and so can fuse.
//
// A step of the host first reserves the numbers from PyTorch's generator, and advances it as ATen would.
//
// On a GPU that gives a key and an offset for Philox, in which each of ATen's threads has a stream of words.
// So an element's word follows from which thread would have handled it, and in which round. Draws that follow
// each other share one reservation.
//
// The CPU's Mersenne Twister cannot skip ahead, so there the step gives the words themselves.
#include "aten/families/common.h"

#include <string.h>

enum { WORDS_PER_BLOCK = 4 };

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

// Where the words of each element lie: their thread, their block of four in its stream, and their lane in
// that.
typedef struct {
    fw_value key, thread, block, lane;
} source;

// Each thread takes `run` neighbouring elements at a time. With a run of 1, a block serves four rounds.
static source find_source(fw_lowering *l, int run) {
    int64_t threads = l->generator.threads;
    fw_expr blocks =
        fw_expr_ceil_div(l->algebra, count_of(l), fw_expr_int(l->algebra, WORDS_PER_BLOCK * threads));
    fw_value offset = FW_NONE;
    fw_value key = fw_reserve_philox(l, fw_expr_scale(l->algebra, blocks, WORDS_PER_BLOCK), &offset);
    fw_value place = positions(l, l->out->sizes, place_of(l));
    fw_value group = integer(l, FW_OP_SHR, place, __builtin_ctz((unsigned)run));
    fw_value round = integer(l, FW_OP_DIV, group, threads);
    fw_value block = integer(l, FW_OP_SHR, round, 2);
    if (run > 1) {
        int64_t per_round = run / WORDS_PER_BLOCK;
        block = add(l, integer(l, FW_OP_MUL, round, per_round),
                    integer(l, FW_OP_AND, integer(l, FW_OP_SHR, place, 2), per_round - 1));
    }
    return (source){key, integer(l, FW_OP_REM, group, threads),
                    add(l, integer(l, FW_OP_SHR, offset, 2), block),
                    integer(l, FW_OP_AND, run > 1 ? place : round, 3)};
}

// In this form NVRTC sees that neighbours share a block, and computes it once.
static fw_value word_at(fw_lowering *l, source from, fw_value lane) {
    fw_value position = binary(l, FW_OP_OR, integer(l, FW_OP_SHL, from.block, 2), lane);
    return fw_philox_stream(l->graph, from.key, from.thread, position);
}

// cuRAND's float, above 0 and up to `scale`.
static fw_value fraction(fw_lowering *l, fw_value word, float scale) {
    fw_value x = fw_cast(l->graph, word, FW_F32);
    return fw_fma(l->graph, x, number(l, x, 0x1p-32F * scale), number(l, x, 0x1p-33F * scale));
}

static fw_value unit(fw_lowering *l, int run) {
    source from = find_source(l, run);
    return fraction(l, word_at(l, from, from.lane), 1);
}

// Whether each element's number is below a probability.
static fw_value chance(fw_lowering *l, double probability, int run) {
    if (l->eager->draws_with_philox) {
        fw_value x = unit(l, run);
        return less(l, x, number(l, x, (float)probability));
    }
    fw_value bits = fw_view(l->graph, fw_reserve_bits(l, count_of(l)), l->out->sizes, FW_DIMS(place_of(l)));
    return integer(l, FW_OP_LT, integer(l, FW_OP_AND, bits, (INT64_C(1) << 53) - 1),
                   (int64_t)ceil(ldexp(probability, 53)));
}

static bool has_constants(fw_lowering *l, uint32_t first, uint32_t count) {
    return fw_arg_is_constant(l, first) && (count == 1 || has_constants(l, first + 1, count - 1));
}

// ATen's other kernels, such as those for doubles, use their words differently.
static bool draws_floats(fw_lowering *l) {
    return l->eager->draws_with_philox && fw_dtype_register(l->out->dtype) == FW_F32;
}

static double rounded(fw_dtype dtype, double x) {
    return fw_scalar_cast(dtype, FW_F64, (fw_scalar){.real = x}).real;
}

// The detail is 1 if the call has two parameters, after its tensor and before its generator.
static bool read_parameters(fw_lowering *l, double parameters[2]) {
    if (!draws_floats(l) || (l->detail && (!has_constants(l, 1, 2) || fw_arg_given(l, 3)))) {
        return false;
    }
    parameters[0] = l->detail ? fw_arg_real(l, 1) : 0;
    parameters[1] = l->detail ? fw_arg_real(l, 2) : 1;
    return true;
}

static fw_value draw_uniform(fw_lowering *l) {
    fw_dtype dtype = l->out->dtype;
    double ends[2];
    if (!read_parameters(l, ends)) {
        return FW_NONE;
    }
    double low = rounded(dtype, (float)ends[0]);
    double high = rounded(dtype, (float)ends[1]);
    if (!(low <= high) || !isfinite(rounded(dtype, high - low))) { // ATen has the error for these.
        return FW_NONE;
    }
    fw_value x = unit(l, 1);
    x = fw_rounded_to(l, fw_fma(l->graph, x, number(l, x, rounded(dtype, high - low)), number(l, x, low)),
                      dtype);
    return where(l, equal(l, x, number(l, x, high)), number(l, x, low), x);
}

// Box and Muller's method makes two numbers of each pair of words.
static fw_value draw_normal(fw_lowering *l) {
    double moments[2];
    if (!read_parameters(l, moments) || !(moments[1] >= 0)) {
        return FW_NONE;
    }
    source from = find_source(l, 1);
    fw_value first = fraction(l, word_at(l, from, integer(l, FW_OP_AND, from.lane, 2)), 1);
    fw_value angle = fraction(l, word_at(l, from, integer(l, FW_OP_OR, from.lane, 1)), (float)(2 * M_PI));
    fw_value radius = unary(l, FW_OP_SQRT, times(l, unary(l, FW_OP_LOG, first), -2));
    fw_value side = where(l, is_zero(l, integer(l, FW_OP_AND, from.lane, 1)), unary(l, FW_OP_SIN, angle),
                          unary(l, FW_OP_COS, angle));
    return fw_fma(l->graph, multiply(l, side, radius), number(l, side, moments[1]),
                  number(l, side, moments[0]));
}

static fw_value draw_bernoulli(fw_lowering *l) {
    double probability = has_constants(l, 1, 1) && !fw_arg_given(l, 2) ? fw_arg_real(l, 1) : NAN;
    bool is_known =
        probability >= 0 && probability <= 1 && (!l->eager->draws_with_philox || l->out->dtype != FW_F64);
    return is_known ? chance(l, probability, 1) : FW_NONE;
}

// The detail is the position of the upper bound. A wide range takes two words, from a width that has changed.
static fw_value draw_integer(fw_lowering *l) {
    uint32_t high = (uint32_t)l->detail;
    bool has_low = high && fw_arg_at(l, high - 1)->kind != FW_ARG_TENSOR;
    if (!l->eager->draws_with_philox || !(l->out->dtype == FW_I64 || l->out->dtype == FW_I32) ||
        !has_constants(l, high - has_low, 1 + has_low)) {
        return FW_NONE;
    }
    double low = has_low ? fw_arg_real(l, high - 1) : 0;
    double range = fw_arg_real(l, high) - low;
    if (range < 1 || range >= 0x1p28 || fabs(low) >= 0x1p30) {
        return FW_NONE;
    }
    source from = find_source(l, 1);
    return integer(l, FW_OP_ADD, integer(l, FW_OP_REM, word_at(l, from, from.lane), (int64_t)range),
                   (int64_t)low);
}

static bool divides(fw_lowering *l, int divisor, fw_expr size) {
    return fw_expr_mod(l->algebra, size, fw_expr_int(l->algebra, divisor)) == FW_ZERO;
}

// On a GPU this is ATen's kernel for aligned tensors. The CPU's mask is row-major or not, by the version.
static fw_value draw_dropout(fw_lowering *l) {
    const fw_meta *given = fw_arg_meta(l, 0);
    double dropped = has_constants(l, 1, 1) ? fw_arg_real(l, 1) : NAN;
    int run = fw_is_half(given->dtype) ? l->generator.half_run : WORDS_PER_BLOCK;
    fw_dims rows = fw_dense_strides(l->algebra, given->sizes, fw_row_major());
    fw_dims index = fw_dims_index(l->algebra, given->sizes);
    bool is_known = l->eager->draws_with_philox
                        ? draws_floats(l) && divides(l, run, count_of(l)) && divides(l, run, given->offset)
                        : fw_is_float(given->dtype) && place_of(l) == fw_address(l->algebra, index, rows);
    if (!is_known || !(dropped > 0 && dropped < 1) ||
        place_of(l) != fw_address(l->algebra, index, given->strides)) {
        return FW_NONE;
    }
    fw_value x = operand(l, 0);
    double kept = l->eager->draws_with_philox ? (float)(1 - dropped) : 1 - dropped;
    l->results[1] = chance(l, kept, run);
    return multiply(l, x, zero_unless(l, l->results[1], number(l, x, 1 / kept)));
}

static const struct {
    const char *name;
    fw_lower *draw;
    int detail;
} draws[] = {
    {"rand.default", draw_uniform, 0},
    {"rand_like.default", draw_uniform, 0},
    {"uniform.default", draw_uniform, 1},
    {"randn.default", draw_normal, 0},
    {"randn_like.default", draw_normal, 0},
    {"normal.default", draw_normal, 1},
    {"normal_functional.default", draw_normal, 1},
    {"bernoulli.p", draw_bernoulli, 0},
    {"bernoulli.float", draw_bernoulli, 0},
    {"randint.default", draw_integer, 0},
    {"randint.low", draw_integer, 1},
    {"randint_like.default", draw_integer, 1},
    {"randint_like.low_dtype", draw_integer, 2},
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
