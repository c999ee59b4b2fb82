// Softmax, and layer, group and batch normalization. Variance takes a second pass, so a large mean is
// harmless.
#include "aten/families/common.h"

static uint32_t softmax_dim(fw_lowering *l, uint32_t position) {
    return dim_bit(fw_arg_dim(l, position, l->out->sizes.rank), l->out->sizes.rank);
}

enum { PLAIN, LOGARITHM, SAFE };

static fw_value lower_softmax(fw_lowering *l) {
    fw_value x = operand(l, 0);
    uint32_t dims = softmax_dim(l, 1);
    fw_value peak = fw_reduce(l->graph, FW_OP_MAX, x, dims);
    fw_value shifted = subtract(l, x, peak);
    fw_value weights = unary(l, FW_OP_EXP, shifted);
    if (l->detail == LOGARITHM) {
        return subtract(l, shifted, unary(l, FW_OP_LOG, sum_over(l, weights, dims)));
    }
    weights = multiply(l, weights, reciprocal(l, sum_over(l, weights, dims)));
    return l->detail == SAFE ? zero_where(l, equal(l, peak, number(l, x, -INFINITY)), weights) : weights;
}

static fw_value lower_softmax_backward(fw_lowering *l) {
    fw_value gradient = fw_arg_wide(l, 0);
    fw_value y = fw_arg_as(l, 1, dtype_of(l, gradient));
    uint32_t dims = softmax_dim(l, 2);
    if (l->detail == LOGARITHM) {
        return subtract(l, gradient, multiply(l, unary(l, FW_OP_EXP, y), sum_over(l, gradient, dims)));
    }
    return multiply(l, y, subtract(l, gradient, sum_over(l, multiply(l, gradient, y), dims)));
}

typedef struct {
    fw_value mean, variance, inverse_spread;
} moments;

static moments moments_of(fw_lowering *l, fw_value x, uint32_t dims, uint32_t epsilon) {
    moments m = {.mean = fw_mean_over(l, x, dims)};
    m.variance = fw_mean_over(l, square(l, subtract(l, x, m.mean)), dims);
    m.inverse_spread = inverse_root(l, add(l, m.variance, fw_arg_as(l, epsilon, dtype_of(l, x))));
    return m;
}

static fw_value standardize(fw_lowering *l, fw_value x, moments m) {
    return multiply(l, subtract(l, x, m.mean), m.inverse_spread);
}

// An argument in the type of x, with this shape.
static fw_value shaped(fw_lowering *l, uint32_t position, fw_value x, fw_dims shape) {
    return fw_reshape(l->graph, fw_arg_as(l, position, dtype_of(l, x)), shape);
}

static fw_value weighted(fw_lowering *l, fw_value x, uint32_t weight, fw_dims shape) {
    return fw_arg_given(l, weight) ? multiply(l, x, shaped(l, weight, x, shape)) : x;
}

static fw_value affine(fw_lowering *l, fw_value x, uint32_t weight, fw_dims shape) {
    x = weighted(l, x, weight, shape);
    return fw_arg_given(l, weight + 1) ? add(l, x, shaped(l, weight + 1, x, shape)) : x;
}

static fw_dims without_dims(fw_dims shape, uint32_t dims) {
    for (int dim = 0; dim < shape.rank; dim++) {
        shape.at[dim] = dims >> dim & 1 ? FW_ONE : shape.at[dim];
    }
    return shape;
}

// A normalization's view of its input: the dimensions of its statistics, and those its weights repeat along.
typedef struct {
    fw_dims shape;
    uint32_t pooled, repeated;
} layout;

static layout layer_layout(fw_lowering *l, uint32_t input) {
    fw_dims shape = fw_arg_meta(l, input)->sizes;
    uint32_t outer = all_dims(shape.rank - (int)fw_arg_at(l, input + 1)->count);
    return (layout){shape, all_dims(shape.rank) & ~outer, outer};
}

// The sizes start at argument `first`: batch, channels, pixels and groups.
static layout group_layout(fw_lowering *l, uint32_t first) {
    fw_expr groups = fw_arg_size(l, first + 3);
    fw_expr channels = fw_expr_div(l->algebra, fw_arg_size(l, first + 1), groups);
    return (layout){FW_DIMS(fw_arg_size(l, first), groups, channels, fw_arg_size(l, first + 2)), 0xc, 0x9};
}

static layout batch_layout(fw_lowering *l, uint32_t input) {
    fw_dims shape = fw_arg_meta(l, input)->sizes;
    return (layout){shape, all_dims(shape.rank) & ~2U, all_dims(shape.rank) & ~2U};
}

static fw_value input_of(fw_lowering *l, uint32_t position, layout lay) {
    return fw_reshape(l->graph, fw_arg_wide(l, position), lay.shape);
}

static fw_value normalize(fw_lowering *l, layout lay, uint32_t weight, uint32_t epsilon) {
    fw_value x = input_of(l, 0, lay);
    moments m = moments_of(l, x, lay.pooled, epsilon);
    l->results[1] = m.mean;
    l->results[2] = m.inverse_spread;
    return affine(l, standardize(l, x, m), weight, without_dims(lay.shape, lay.repeated));
}

static fw_value lower_layer_norm(fw_lowering *l) {
    return normalize(l, layer_layout(l, 0), 2, 4);
}

static fw_value lower_group_norm(fw_lowering *l) {
    return normalize(l, group_layout(l, 3), 1, 7);
}

// The gradient is argument 0, and the input argument 1.
static fw_value gradients(fw_lowering *l, layout lay, moments m, uint32_t weight) {
    fw_value standard = standardize(l, input_of(l, 1, lay), m);
    fw_value gradient = shaped(l, 0, standard, lay.shape);
    l->results[1] = sum_over(l, multiply(l, gradient, standard), lay.repeated);
    l->results[2] = sum_over(l, gradient, lay.repeated);
    gradient = weighted(l, gradient, weight, without_dims(lay.shape, lay.repeated));
    fw_value along = multiply(l, standard, fw_mean_over(l, multiply(l, gradient, standard), lay.pooled));
    gradient = subtract(l, subtract(l, gradient, fw_mean_over(l, gradient, lay.pooled)), along);
    return multiply(l, gradient, m.inverse_spread);
}

static moments given_moments(fw_lowering *l, fw_value x, layout lay, uint32_t first) {
    fw_dims shape = without_dims(lay.shape, lay.pooled);
    fw_value second = shaped(l, first + 1, x, shape);
    return (moments){shaped(l, first, x, shape), second, second};
}

static moments running_moments(fw_lowering *l, fw_value x, layout lay, uint32_t epsilon) {
    moments m = given_moments(l, x, lay, 3);
    m.inverse_spread = inverse_root(l, add(l, m.variance, fw_arg_as(l, epsilon, dtype_of(l, x))));
    return m;
}

static fw_value lower_layer_norm_backward(fw_lowering *l) {
    layout lay = layer_layout(l, 1);
    return gradients(l, lay, given_moments(l, fw_arg_wide(l, 1), lay, 3), 5);
}

static fw_value lower_group_norm_backward(fw_lowering *l) {
    layout lay = group_layout(l, 5);
    return gradients(l, lay, given_moments(l, fw_arg_wide(l, 1), lay, 2), 4);
}

// The weight is the same wherever a statistic is, so the image's gradient needs only the sums that the
// weight's and the bias's do.
static fw_value lower_batch_norm_backward(fw_lowering *l) {
    layout lay = batch_layout(l, 1);
    fw_value x = fw_arg_wide(l, 1);
    bool is_training = fw_arg_bool(l, 7);
    moments m = is_training ? given_moments(l, x, lay, 5) : running_moments(l, x, lay, 8);
    fw_value centred = subtract(l, x, m.mean);
    fw_value gradient = shaped(l, 0, x, lay.shape);
    fw_value along = sum_over(l, multiply(l, gradient, centred), lay.pooled);
    l->results[2] = sum_over(l, gradient, lay.pooled);
    l->results[1] = multiply(l, along, m.inverse_spread);
    if (is_training) {
        fw_value count = fw_size(l->graph, x, fw_count_over(l, lay.shape, lay.pooled));
        fw_value slope = multiply(l, divide(l, l->results[1], count), m.inverse_spread);
        gradient =
            subtract(l, subtract(l, gradient, divide(l, l->results[2], count)), multiply(l, centred, slope));
    }
    return multiply(l, gradient, weighted(l, m.inverse_spread, 2, shape_of(l, m.inverse_spread)));
}

static fw_value evaluate_batch_norm(fw_lowering *l, uint32_t epsilon) {
    layout lay = batch_layout(l, 0);
    fw_value x = fw_arg_wide(l, 0);
    moments m = running_moments(l, x, lay, epsilon);
    l->results[1] = l->results[3] = m.mean;
    l->results[2] = m.inverse_spread;
    l->results[4] = m.variance;
    return affine(l, standardize(l, x, m), 1, without_dims(lay.shape, lay.repeated));
}

static fw_value lower_frozen_batch_norm(fw_lowering *l) {
    return evaluate_batch_norm(l, 6);
}

static fw_value lower_batch_norm_without_statistics(fw_lowering *l) {
    return normalize(l, batch_layout(l, 0), 1, 5);
}

// Results 3 and 4 are the new running statistics, which the forms with three results write in place.
static fw_value lower_batch_norm(fw_lowering *l) {
    if (!fw_arg_bool(l, 5)) {
        return evaluate_batch_norm(l, 7);
    }
    layout lay = batch_layout(l, 0);
    fw_value y = normalize(l, lay, 1, 7);
    if (!fw_arg_given(l, 3)) {
        return y;
    }
    moments now = moments_of(l, fw_arg_wide(l, 0), lay.pooled, 7);
    moments before = given_moments(l, y, lay, 3);
    fw_value count = fw_size(l->graph, y, fw_count_over(l, lay.shape, lay.pooled));
    fw_value momentum = fw_arg_as(l, 6, dtype_of(l, y));
    fw_value news[] = {now.mean, multiply(l, now.variance, divide(l, count, plus(l, count, -1)))};
    fw_value olds[] = {before.mean, before.variance};
    for (uint32_t n = 0; n < 2; n++) {
        const fw_meta *meta = fw_arg_meta(l, 3 + n);
        fw_value blend = add(l, multiply(l, momentum, news[n]), multiply(l, one_minus(l, momentum), olds[n]));
        l->results[3 + n] = fw_reshape(l->graph, fw_narrow(l->graph, blend, meta->dtype), meta->sizes);
    }
    for (uint32_t n = 3; n < 5 && l->result_count == 3; n++) {
        fw_tensor_write(l->trace, fw_arg_at(l, n)->tensor, l->results[n]);
    }
    return y;
}

static fw_value lower_weight_norm_backward(fw_lowering *l) {
    fw_value gradient = operand(l, 0);
    fw_value direction = operand(l, 1);
    uint32_t others = all_dims(rank_of(l, direction)) & ~(1U << fw_arg_dim(l, 4, rank_of(l, direction)));
    fw_dims shape = without_dims(shape_of(l, direction), others);
    fw_value norms = shaped(l, 3, direction, shape);
    l->results[1] = divide(l, sum_over(l, multiply(l, gradient, direction), others), norms);
    gradient = subtract(l, gradient, multiply(l, direction, divide(l, l->results[1], norms)));
    return multiply(l, gradient, divide(l, shaped(l, 2, direction, shape), norms));
}

const fw_rule fw_normalization_rules[] = {
    {"_softmax.default", lower_softmax, PLAIN, NULL},
    {"_log_softmax.default", lower_softmax, LOGARITHM, NULL},
    {"_safe_softmax.default", lower_softmax, SAFE, NULL},
    {"_softmax_backward_data.default", lower_softmax_backward, PLAIN, NULL},
    {"_log_softmax_backward_data.default", lower_softmax_backward, LOGARITHM, NULL},
    {"native_layer_norm.default", lower_layer_norm, 0, NULL},
    {"native_layer_norm_backward.default", lower_layer_norm_backward, 0, NULL},
    {"native_group_norm.default", lower_group_norm, 0, NULL},
    {"native_group_norm_backward.default", lower_group_norm_backward, 0, NULL},
    {"native_batch_norm.default _native_batch_norm_legit.default _native_batch_norm_legit_functional.default",
     lower_batch_norm, 0, NULL},
    {"_native_batch_norm_legit.no_stats", lower_batch_norm_without_statistics, 0, NULL},
    {"_native_batch_norm_legit_no_training.default", lower_frozen_batch_norm, 0, NULL},
    {"native_batch_norm_backward.default", lower_batch_norm_backward, 0, NULL},
    {"_weight_norm_interface_backward.default", lower_weight_norm_backward, 0, NULL},
    {0},
};
