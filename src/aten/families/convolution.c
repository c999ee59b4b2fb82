// Convolution as a matmul with the windows of its image. ATen's kernels are quicker, and are used where
// allowed.
#include "aten/families/windows.h"

// An image [N, C, I...] and its features [N, F, O...], with weights [F, C / groups, K...]. A transposed
// convolution goes from the features to the image.
typedef struct {
    fw_sliding sliding;
    fw_windows windows;
    fw_dims features, weights;
    fw_expr groups;
} convolution;

// The stride is argument `first`, and the padding, the dilation and the groups follow as in `convolution`.
static convolution describe(fw_lowering *l, fw_dims image, fw_dims features, fw_dims weights,
                            uint32_t first) {
    int rank = weights.rank - 2;
    if (image.rank != weights.rank || !fw_is_float(l->out->dtype) || fw_is_empty(image) ||
        fw_is_empty(features)) {
        fw_decline(l, "it has no batch dimension, no floats or no elements");
    }
    convolution c = {.features = features, .weights = weights, .groups = fw_arg_size(l, first + 5)};
    fw_dims ones = fw_same_dims(rank, FW_ONE);
    c.sliding = (fw_sliding){image,
                             fw_dims_range(features, 2, features.rank),
                             fw_dims_range(weights, 2, weights.rank),
                             fw_arg_per_dim(l, first, rank, ones),
                             fw_arg_per_dim(l, first + 1, rank, ones),
                             fw_arg_per_dim(l, first + 2, rank, ones),
                             false};
    c.windows = fw_slide(l, &c.sliding);
    return c;
}

// Windows [N, C, O..., K...] in the order [C, K..., N, O...].
static fw_order window_order(const convolution *c) {
    int rank = c->sliding.kernel.rank;
    fw_order order = {{1}};
    for (int n = 1; n < FW_MAX_RANK; n++) {
        order.at[n] = (uint8_t)(n <= rank ? n + 1 + rank : (n > rank + 1) * (n - rank));
    }
    return order;
}

// One matrix for each group, whose rows are the first `dims` dimensions.
static fw_value grouped(fw_lowering *l, const convolution *c, fw_value x, int dims) {
    fw_dims shape = shape_of(l, x);
    fw_expr rows = fw_expr_mul(l->algebra, fw_expr_div(l->algebra, shape.at[0], c->groups),
                               fw_dims_product(l->algebra, fw_dims_range(shape, 1, dims)));
    return fw_reshape(
        l->graph, x,
        FW_DIMS(c->groups, rows, fw_dims_product(l->algebra, fw_dims_range(shape, dims, shape.rank))));
}

static fw_value window_matrix(fw_lowering *l, const convolution *c, fw_value image) {
    fw_value windows = fw_unfold(l, &c->windows, image, number(l, image, 0));
    return grouped(l, c, fw_permute(l->graph, windows, window_order(c)), c->weights.rank - 1);
}

static fw_value feature_matrix(fw_lowering *l, const convolution *c, fw_value features) {
    return grouped(l, c, fw_transpose(l->graph, features, 0, 1), 1);
}

static fw_value to_features(fw_lowering *l, const convolution *c, fw_value image, fw_value weights) {
    fw_value product = fw_matmul(l->graph, grouped(l, c, weights, 1), window_matrix(l, c, image), FW_NONE, 0);
    fw_dims swapped = fw_dims_with(fw_dims_with(c->features, 0, c->features.at[1]), 1, c->features.at[0]);
    return fw_transpose(l->graph, fw_reshape(l->graph, product, swapped), 0, 1);
}

static fw_value to_image(fw_lowering *l, const convolution *c, fw_value features, fw_value weights) {
    fw_value product = fw_matmul(l->graph, fw_transpose(l->graph, grouped(l, c, weights, 1), 1, 2),
                                 feature_matrix(l, c, features), FW_NONE, 0);
    fw_order order = window_order(c);
    fw_order back = order;
    fw_dims shape = c->windows.shape;
    for (int dim = 0; dim < shape.rank; dim++) {
        shape.at[dim] = c->windows.shape.at[order.at[dim]];
        back.at[order.at[dim]] = (uint8_t)dim;
    }
    return fw_fold(l, &c->windows, fw_permute(l->graph, fw_reshape(l->graph, product, shape), back),
                   c->sliding.image);
}

static fw_value lower_convolution(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_value weights = operand(l, 1);
    bool is_transposed = fw_arg_bool(l, 6);
    fw_dims shapes[] = {shape_of(l, x), l->out->sizes};
    convolution c = describe(l, shapes[is_transposed], shapes[!is_transposed], shape_of(l, weights), 3);
    fw_value y = (is_transposed ? to_image : to_features)(l, &c, x, weights);
    return fw_arg_given(l, 2) ? add(l, y, fw_along(l, operand(l, 2), 1, rank_of(l, y))) : y;
}

static fw_value lower_convolution_backward(fw_lowering *l) {
    fw_value sides[] = {operand(l, 1), operand(l, 0)};
    fw_value weights = operand(l, 2);
    bool is_transposed = fw_arg_bool(l, 7);
    fw_value image = sides[is_transposed];
    fw_value features = sides[!is_transposed];
    convolution c = describe(l, shape_of(l, image), shape_of(l, features), shape_of(l, weights), 4);
    l->results[1] = fw_matmul(l->graph, feature_matrix(l, &c, features),
                              fw_transpose(l->graph, window_matrix(l, &c, image), 1, 2), FW_NONE, 0);
    l->results[2] = sum_over(l, sides[1], all_dims(c.weights.rank) & ~2U);
    return (is_transposed ? to_features : to_image)(l, &c, sides[1], weights);
}

const fw_rule fw_convolution_rules[] = {
    {"convolution.default", lower_convolution, 0, always},
    {"convolution_backward.default", lower_convolution_backward, 0, always},
    {0},
};
