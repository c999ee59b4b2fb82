// Convolution and its gradients, in several forms: the routine `convolve`, as it is or through planes.h, a
// matmul with the windows of the image, a matmul with its patches where those do not overlap, a reduction
// over its windows where no channels mix, and ATen's own kernel.
#include "aten/families/planes.h"
#include "graph/routines/convolve.h"

// An image [N, C, I...] and its features [N, F, O...], with weights [F, C / groups, K...]. A transposed
// convolution goes from the features to the image.
typedef struct {
    fw_sliding sliding;
    fw_windows windows;
    fw_dims features, weights;
    fw_expr groups;
} convolution;

// The stride is argument `first`, and the padding, the dilation and the groups follow as in `convolution`.
static fw_sliding sliding_of(fw_lowering *l, fw_dims image, fw_dims features, fw_dims weights,
                             uint32_t first) {
    int rank = weights.rank - 2;
    fw_dims ones = fw_same_dims(rank, FW_ONE);
    return (fw_sliding){image,
                        fw_dims_range(features, 2, features.rank),
                        fw_dims_range(weights, 2, weights.rank),
                        fw_arg_per_dim(l, first, rank, ones),
                        fw_arg_per_dim(l, first + 1, rank, ones),
                        fw_arg_per_dim(l, first + 2, rank, ones),
                        false};
}

static convolution describe(fw_lowering *l, fw_dims image, fw_dims features, fw_dims weights,
                            uint32_t first) {
    if (image.rank != weights.rank || !fw_is_float(l->out->dtype) || fw_is_empty(image) ||
        fw_is_empty(features)) {
        fw_decline(l, "it has no batch dimension, no floats or no elements");
    }
    convolution c = {.features = features, .weights = weights, .groups = fw_arg_size(l, first + 5)};
    c.sliding = sliding_of(l, image, features, weights, first);
    c.windows = fw_slide(l, &c.sliding);
    return c;
}

// Moves one dimension to another place, and keeps the order of the rest.
static fw_value moved(fw_lowering *l, fw_value x, int from, int to) {
    fw_order order = {{0}};
    for (int dim = 0, next = 0; dim < rank_of(l, x); dim++) {
        next += next == from;
        order.at[dim] = (uint8_t)(dim == to ? from : next++);
    }
    return fw_permute(l->graph, x, order);
}

// A tensor [N, C, A..., B...] and its matrices [groups, N * A..., B... * C / groups] have the channels last,
// so that gathering and scattering move runs of them.
static fw_dims matrix_parts(fw_lowering *l, const convolution *c, fw_dims shape) {
    fw_dims pixels = fw_dims_remove(fw_dims_range(shape, 0, c->features.rank), 1);
    return FW_DIMS(fw_dims_product(l->algebra, pixels),
                   fw_dims_product(l->algebra, fw_dims_range(shape, c->features.rank, shape.rank)), c->groups,
                   fw_expr_div(l->algebra, shape.at[1], c->groups));
}

static fw_value to_matrices(fw_lowering *l, const convolution *c, fw_value x) {
    fw_dims parts = matrix_parts(l, c, shape_of(l, x));
    x = moved(l, fw_reshape(l->graph, moved(l, x, 1, rank_of(l, x) - 1), parts), 2, 0);
    return fw_reshape(l->graph, x,
                      FW_DIMS(c->groups, parts.at[0], fw_expr_mul(l->algebra, parts.at[1], parts.at[3])));
}

static fw_value with_channels_second(fw_lowering *l, fw_value x, fw_dims shape) {
    x = fw_reshape(l->graph, x, fw_dims_append(l->algebra, fw_dims_remove(shape, 1), shape.at[1]));
    return moved(l, x, shape.rank - 1, 1);
}

static fw_value from_matrices(fw_lowering *l, const convolution *c, fw_value x, fw_dims shape) {
    fw_dims parts = matrix_parts(l, c, shape);
    x = fw_reshape(l->graph, x, FW_DIMS(c->groups, parts.at[0], parts.at[1], parts.at[3]));
    return with_channels_second(l, moved(l, x, 0, 2), shape);
}

static fw_value window_matrices(fw_lowering *l, const convolution *c, fw_value image) {
    return to_matrices(l, c, fw_unfold(l, &c->windows, image, number(l, image, 0)));
}

static fw_value weight_matrices(fw_lowering *l, const convolution *c, fw_value weights) {
    fw_dims shape = FW_DIMS(c->groups, fw_expr_div(l->algebra, c->weights.at[0], c->groups),
                            fw_dims_product(l->algebra, fw_dims_remove(c->weights, 0)));
    return fw_reshape(l->graph, moved(l, weights, 1, c->weights.rank - 1), shape);
}

static fw_value to_features(fw_lowering *l, const convolution *c, fw_value image, fw_value weights) {
    fw_value product = fw_matmul(l->graph, window_matrices(l, c, image),
                                 fw_transpose(l->graph, weight_matrices(l, c, weights), 1, 2), FW_NONE, 0);
    return from_matrices(l, c, product, c->features);
}

// For one filter on each channel. Unlike a matmul, this fuses with the work on both sides of it.
static fw_value sum_windows(fw_lowering *l, const convolution *c, fw_value image, fw_value weights) {
    fw_dims shape = c->windows.shape;
    fw_dims index = fw_dims_index(l->algebra, shape);
    fw_dims map = fw_dims_join(l->algebra, FW_DIMS(index.at[1], FW_ZERO),
                               fw_dims_range(index, c->features.rank, shape.rank));
    fw_value terms = multiply(l, fw_unfold(l, &c->windows, image, number(l, image, 0)),
                              fw_view(l->graph, weights, shape, map));
    return fw_reshape(l->graph, sum_over(l, terms, fw_window_dims(&c->sliding)), c->features);
}

static fw_value to_image(fw_lowering *l, const convolution *c, fw_value features, fw_value weights) {
    fw_value product =
        fw_matmul(l->graph, to_matrices(l, c, features), weight_matrices(l, c, weights), FW_NONE, 0);
    return fw_fold(l, &c->windows, from_matrices(l, c, product, c->windows.shape), c->sliding.image);
}

static fw_value to_weights(fw_lowering *l, const convolution *c, fw_value image, fw_value features) {
    fw_value product = fw_matmul(l->graph, fw_transpose(l->graph, to_matrices(l, c, features), 1, 2),
                                 window_matrices(l, c, image), FW_NONE, 0);
    return with_channels_second(l, product, c->weights);
}

static bool all_equal(fw_lowering *l, uint32_t position, int rank, fw_expr value) {
    fw_dims same = fw_same_dims(rank, value);
    return fw_dims_equal(fw_arg_per_dim(l, position, rank, same), same);
}

// Whether each pixel of the features depends on all the channels of a patch that no other one shares.
static bool is_patchwise(fw_lowering *l) {
    fw_dims weights = fw_arg_meta(l, 1)->sizes;
    int rank = weights.rank - 2;
    if (rank < 1 || l->out->sizes.rank != weights.rank || !fw_is_float(l->out->dtype) || fw_arg_bool(l, 6) ||
        fw_arg_size(l, 8) != FW_ONE || !all_equal(l, 4, rank, FW_ZERO) ||
        !fw_expr_proves_le(l->algebra, FW_ONE, weights.at[1])) {
        return false;
    }
    fw_dims patch = fw_dims_range(weights, 2, weights.rank);
    bool tiles = all_equal(l, 5, rank, FW_ONE) &&
                 fw_dims_equal(fw_arg_per_dim(l, 3, rank, fw_same_dims(rank, FW_ONE)), patch);
    return tiles || fw_dims_product(l->algebra, patch) == FW_ONE;
}

// A matmul with a row for each patch, which leaves the channels last.
static fw_value lower_patchwise(fw_lowering *l) {
    enum { FEWEST_CHANNELS_LAST = 16 }; // Fewer are a picture's colours, which usually come first.
    fw_algebra *algebra = l->algebra;
    fw_value weights = fw_arg_tensor(l, 1);
    fw_expr filters = shape_of(l, weights).at[0];
    int last = rank_of(l, weights) - 1;
    bool is_channels_last = fw_expr_hint(algebra, shape_of(l, weights).at[1]) >= FEWEST_CHANNELS_LAST;
    weights = is_channels_last ? moved(l, weights, 1, last) : weights;
    fw_dims patch = fw_dims_remove(shape_of(l, weights), 0);
    fw_expr depth = fw_dims_product(algebra, patch);
    fw_dims steps = fw_arg_per_dim(l, 3, last - 1, fw_same_dims(last - 1, FW_ONE));
    fw_dims pixels = fw_dims_remove(l->out->sizes, 1);
    fw_dims shape = fw_dims_append(algebra, pixels, depth);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_dims within = fw_unflatten(algebra, index.at[last], patch, fw_row_major());
    fw_dims map =
        fw_dims_insert(algebra, fw_dims_range(index, 0, last), 1, within.at[is_channels_last ? last - 1 : 0]);
    for (int dim = 2; dim <= last; dim++) {
        map.at[dim] = fw_expr_add(algebra, fw_expr_mul(algebra, map.at[dim], steps.at[dim - 2]),
                                  within.at[dim - 1 - is_channels_last]);
    }
    fw_value rows = fw_reshape(l->graph, fw_view(l->graph, fw_arg_tensor(l, 0), shape, map),
                               FW_DIMS(FW_ONE, fw_dims_product(algebra, pixels), depth));
    fw_value matrix = fw_reshape(l->graph, weights, FW_DIMS(FW_ONE, filters, depth));
    fw_value product = fw_matmul(l->graph, rows, fw_transpose(l->graph, matrix, 1, 2),
                                 fw_arg_given(l, 2) ? fw_arg_tensor(l, 2) : FW_NONE,
                                 fw_product_flags(l) & FW_MATMUL_BACKWARD);
    return with_channels_second(l, product, l->out->sizes);
}

// The facts of a `convolve`, from a stride at argument `first`. A line of pixels is an image of height 1.
static fw_dims window_facts(fw_lowering *l, uint32_t first, int rank) {
    fw_dims facts = {.rank = FW_WINDOW_FACTS};
    for (int n = 0; n < FW_WINDOW_FACTS / 2; n++) {
        fw_dims given = fw_arg_per_dim(l, first + (uint32_t)n, rank, fw_same_dims(rank, FW_ONE));
        facts.at[2 * n] = rank == 2 ? given.at[0] : fw_expr_int(l->algebra, 2 * n != FW_WINDOW_PADDING);
        facts.at[2 * n + 1] = given.at[rank - 1];
    }
    return facts;
}

// Whether the routine takes these weights, for the image at argument `image`.
static bool has_routine(fw_lowering *l, uint32_t image, uint32_t first) {
    fw_dims pixels = fw_arg_meta(l, image)->sizes;
    fw_dims weights = fw_arg_meta(l, image + 1)->sizes;
    int rank = weights.rank - 2;
    if (fw_dtype_register(l->out->dtype) != FW_F32 || rank < 1 || rank > 2 || pixels.rank != weights.rank ||
        fw_is_empty(pixels) || fw_arg_bool(l, first + 3)) {
        return false;
    }
    fw_dims facts = window_facts(l, first, rank);
    bool is_constant = fw_expr_is_int(l->algebra, pixels.at[1], NULL);
    for (int n = 0; n < facts.rank; n++) {
        is_constant = is_constant && fw_expr_is_int(l->algebra, facts.at[n], NULL) &&
                      (n >= weights.rank || fw_expr_is_int(l->algebra, weights.at[n], NULL));
    }
    return is_constant && fw_dims_hint(l->algebra, fw_dims_range(weights, 2, weights.rank)) <= FW_MOST_TAPS;
}

static fw_value by_planes(fw_lowering *l, const convolution *c, fw_value x, fw_value weights,
                          bool makes_image) {
    return (makes_image ? fw_image_by_planes : fw_features_by_planes)(l, &c->sliding, x, weights);
}

static fw_value lower_convolution(fw_lowering *l) {
    if (l->form == FW_FORM_MATMUL) {
        return lower_patchwise(l);
    }
    if (l->form == FW_FORM_ROUTINE) {
        return fw_convolve_plane(l, operand(l, 0), operand(l, 1),
                                 fw_arg_given(l, 2) ? operand(l, 2) : FW_NONE,
                                 window_facts(l, 3, l->out->sizes.rank - 2), l->out->sizes);
    }
    fw_value x = operand(l, 0);
    fw_value weights = operand(l, 1);
    bool is_transposed = fw_arg_bool(l, 6);
    fw_dims shapes[] = {shape_of(l, x), l->out->sizes};
    convolution c = describe(l, shapes[is_transposed], shapes[!is_transposed], shape_of(l, weights), 3);
    fw_value y = l->form == FW_FORM_WINDOWS  ? sum_windows(l, &c, x, weights)
                 : l->form == FW_FORM_PLANES ? by_planes(l, &c, x, weights, is_transposed)
                 : is_transposed             ? to_image(l, &c, x, weights)
                                             : to_features(l, &c, x, weights);
    return fw_arg_given(l, 2) ? add(l, y, fw_along(l, operand(l, 2), 1, rank_of(l, y))) : y;
}

// With stride 1, the image's gradient is a convolution too, by the weights turned round. These are its facts.
static bool find_transposed_window(fw_lowering *l, fw_dims *facts) {
    fw_dims weights = fw_arg_meta(l, 2)->sizes;
    *facts = window_facts(l, 4, weights.rank - 2);
    bool is_possible = true;
    for (int dim = 4 - weights.rank; dim < 2; dim++) {
        fw_expr *window = facts->at + dim;
        fw_expr reach = fw_expr_mul(l->algebra, window[FW_WINDOW_DILATION],
                                    fw_expr_offset(l->algebra, weights.at[weights.rank - 2 + dim], -1));
        window[FW_WINDOW_PADDING] = fw_expr_sub(l->algebra, reach, window[FW_WINDOW_PADDING]);
        is_possible = is_possible && window[FW_WINDOW_STRIDE] == FW_ONE &&
                      fw_expr_proves_le(l->algebra, FW_ZERO, window[FW_WINDOW_PADDING]);
    }
    return is_possible;
}

static fw_value turned(fw_lowering *l, fw_value weights) {
    fw_dims shape = shape_of(l, weights);
    fw_dims map = fw_dims_index(l->algebra, shape);
    for (int dim = 2; dim < shape.rank; dim++) {
        map.at[dim] = fw_expr_sub(l->algebra, fw_expr_offset(l->algebra, shape.at[dim], -1), map.at[dim]);
    }
    return fw_transpose(l->graph, fw_view(l->graph, weights, shape, map), 0, 1);
}

enum { OF_IMAGE, OF_WEIGHTS, OF_BIAS };

static bool wants(const fw_lowering *l, uint32_t gradient) {
    return gradient < l->result_count && l->expected[gradient].kind == FW_ARG_TENSOR;
}

// Whether no two windows share a pixel, and each starts inside the image.
static bool has_separate_windows(fw_lowering *l) {
    fw_dims weights = fw_arg_meta(l, 2)->sizes;
    int rank = weights.rank - 2;
    bool has = rank > 0 && !fw_arg_bool(l, 7) && fw_arg_size(l, 9) == FW_ONE &&
               all_equal(l, 5, rank, FW_ZERO) && all_equal(l, 6, rank, FW_ONE);
    for (int dim = 0; has && dim < rank; dim++) {
        has = fw_expr_proves_le(l->algebra, weights.at[2 + dim],
                                fw_arg_per_dim(l, 4, rank, fw_same_dims(rank, FW_ONE)).at[dim]);
    }
    return has;
}

// Each pixel of the image is in one window at most, so it reads its gradient from that one's row of a matmul.
static fw_value to_separate_windows(fw_lowering *l, const convolution *c) {
    fw_algebra *algebra = l->algebra;
    fw_value product = fw_matmul(l->graph, to_matrices(l, c, fw_arg_tensor(l, 0)),
                                 weight_matrices(l, c, fw_arg_tensor(l, 2)), FW_NONE, FW_MATMUL_BACKWARD);
    fw_dims image = c->sliding.image;
    fw_dims index = fw_dims_index(algebra, image);
    fw_dims map = fw_dims_join(algebra, index, fw_dims_range(index, 2, image.rank));
    fw_expr places[FW_MAX_RANK];
    for (int n = 0; n < c->sliding.kernel.rank; n++) {
        places[2 + n] = fw_expr_div(algebra, index.at[2 + n], c->sliding.stride.at[n]);
        places[image.rank + n] = fw_expr_mod(algebra, index.at[2 + n], c->sliding.stride.at[n]);
    }
    for (int dim = 2; dim < map.rank; dim++) {
        map.at[dim] = fw_clamp_index(l, places[dim], c->windows.shape.at[dim]);
    }
    fw_value values =
        fw_widen(l->graph, fw_view(l->graph, from_matrices(l, c, product, c->windows.shape), image, map));
    for (int dim = 2; dim < map.rank; dim++) {
        values = zero_unless(l, fw_is_within(l, image, places[dim], c->windows.shape.at[dim]), values);
    }
    return values;
}

static fw_value lower_convolution_backward(fw_lowering *l) {
    fw_value sides[] = {operand(l, 1), operand(l, 0)};
    fw_value weights = operand(l, 2);
    bool is_transposed = fw_arg_bool(l, 7);
    fw_value image = sides[is_transposed];
    fw_value features = sides[!is_transposed];
    l->results[OF_BIAS] = sum_over(l, sides[1], all_dims(rank_of(l, sides[1])) & ~2U);
    if (!wants(l, OF_IMAGE) && !wants(l, OF_WEIGHTS)) {
        return FW_NONE;
    }
    convolution c = describe(l, shape_of(l, image), shape_of(l, features), shape_of(l, weights), 4);
    if (l->form == FW_FORM_MATMUL && wants(l, OF_WEIGHTS)) { // The windows are the pixels, as they lie.
        fw_value product =
            fw_matmul(l->graph, fw_transpose(l->graph, to_matrices(l, &c, fw_arg_tensor(l, 0)), 1, 2),
                      to_matrices(l, &c, fw_arg_tensor(l, 1)), FW_NONE, FW_MATMUL_BACKWARD);
        l->results[OF_WEIGHTS] = product;
    } else if (wants(l, OF_WEIGHTS)) {
        l->results[OF_WEIGHTS] = to_weights(l, &c, image, features);
    }
    if (!wants(l, OF_IMAGE)) {
        return FW_NONE;
    }
    if (l->form == FW_FORM_PLANES) {
        return by_planes(l, &c, sides[1], weights, !is_transposed);
    }
    fw_dims facts;
    if (l->form == FW_FORM_ROUTINE && find_transposed_window(l, &facts)) {
        return fw_convolve_plane(l, features, turned(l, weights), FW_NONE, facts, c.sliding.image);
    }
    return l->form == FW_FORM_MATMUL ? to_separate_windows(l, &c)
                                     : (is_transposed ? to_features : to_image)(l, &c, sides[1], weights);
}

// The detail is the position of the weights.
static fw_expr taps_of(fw_lowering *l) {
    fw_dims weights = fw_arg_meta(l, (uint32_t)l->detail)->sizes;
    return fw_dims_product(l->algebra, fw_dims_range(weights, 2, weights.rank));
}

// Beside the routine, the windows are only for a target that lacks it and may not call the library.
static void offer_routine_or_windows(fw_lowering *l, bool has_routine) {
    if (has_routine) {
        fw_offer(l, FW_FORM_ROUTINE);
    }
    if (!has_routine || !l->options->allow_fallback) {
        fw_offer(l, FW_FORM_PLAIN);
    }
}

// For a first result that is made from argument 0, where the routine cannot do that as it is.
static void offer_planes(fw_lowering *l, uint32_t first, bool makes_image) {
    fw_dims weights = fw_arg_meta(l, (uint32_t)l->detail)->sizes;
    fw_dims sides[] = {fw_arg_meta(l, 0)->sizes, l->out->sizes};
    if (sides[0].rank != weights.rank || fw_is_empty(sides[0]) || fw_is_empty(weights)) {
        return;
    }
    fw_sliding sliding = sliding_of(l, sides[makes_image], sides[!makes_image], weights, first);
    if (fw_suits_planes(l, &sliding, weights, makes_image)) {
        fw_offer(l, FW_FORM_PLANES);
        l->choice.planes.channels = fw_expr_hint(l->algebra, weights.at[1]);
        l->choice.planes.filters =
            fw_expr_hint(l->algebra, weights.at[0]) / fw_expr_hint(l->algebra, fw_arg_size(l, first + 5));
        l->choice.planes.has_groups = fw_arg_size(l, first + 5) != FW_ONE;
        l->choice.planes.has_strides = fw_dims_product(l->algebra, sliding.stride) != FW_ONE;
        l->choice.planes.is_three_by_three =
            weights.rank > 3 && fw_dims_product(l->algebra, sliding.dilation) == FW_ONE &&
            fw_dims_equal(fw_dims_range(weights, weights.rank - 2, weights.rank),
                          fw_same_dims(2, fw_expr_int(l->algebra, 3)));
        l->choice.planes.stacked =
            weights.rank == 5 ? fw_expr_mul(l->algebra, fw_dims_product(l->algebra, sides[0]), weights.at[2])
                              : FW_ZERO;
    }
}

// The libraries' quickest kernels take the channels last.
static bool suits_channels_last(fw_lowering *l) {
    return fw_arg_meta(l, 0)->sizes.rank == 4 && fw_arg_meta(l, (uint32_t)l->detail)->sizes.rank == 4 &&
           fw_is_float(l->out->dtype) && l->out->dtype != FW_F64;
}

// For the convolution of argument 0 that gives the first result.
static void describe_routine(fw_lowering *l, fw_dims weights, fw_dims facts) {
    fw_dims sizes = FW_DIMS(weights.rank == 4 ? weights.at[2] : FW_ONE, weights.at[weights.rank - 1],
                            weights.at[1], weights.at[0]);
    for (int n = 0; n < sizes.rank; n++) {
        l->choice.convolution.weights[n] = fw_expr_hint(l->algebra, sizes.at[n]);
    }
    for (int n = 0; n < facts.rank; n++) {
        l->choice.convolution.window[n] = fw_expr_hint(l->algebra, facts.at[n]);
    }
    l->choice.convolution.pixels = fw_dims_product(l->algebra, fw_dims_remove(l->out->sizes, 1));
    l->choice.convolution.has_groups = weights.at[1] != fw_arg_meta(l, 0)->sizes.at[1];
}

static bool is_depthwise(fw_lowering *l) {
    fw_dims weights = fw_arg_meta(l, 1)->sizes;
    return l->out->sizes.rank == weights.rank && !fw_arg_bool(l, 6) && weights.at[1] == FW_ONE &&
           weights.at[0] == fw_arg_size(l, 8);
}

static void offer_convolution(fw_lowering *l) {
    bool has_patches = is_patchwise(l);
    bool is_pointwise = has_patches && taps_of(l) == FW_ONE;
    bool suits_routine = has_routine(l, 0, 3);
    l->choice.kind = FW_CHOICE_CONVOLUTION;
    if (suits_routine) {
        fw_dims weights = fw_arg_meta(l, 1)->sizes;
        describe_routine(l, weights, window_facts(l, 3, weights.rank - 2));
    }
    if (!suits_routine && !has_patches) {
        offer_planes(l, 3, fw_arg_bool(l, 6));
    }
    if (!is_pointwise) {
        offer_routine_or_windows(l, suits_routine);
    }
    if (has_patches) {
        fw_offer(l, FW_FORM_MATMUL);
    } else if (is_depthwise(l)) {
        fw_dims pixels = fw_dims_range(l->out->sizes, 2, l->out->sizes.rank);
        l->choice.length = fw_expr_mul(l->algebra, fw_dims_product(l->algebra, pixels), taps_of(l));
        fw_offer(l, FW_FORM_WINDOWS);
    }
    // The matmul needs a copy of the pixels that a stride picks.
    if (is_pointwise && suits_routine && !all_equal(l, 3, l->out->sizes.rank - 2, FW_ONE)) {
        fw_offer(l, FW_FORM_ROUTINE);
    }
    fw_offer(l, FW_FORM_LIBRARY);
    // For a transposed one with groups, they have only a kernel of last resort in that layout.
    if (suits_channels_last(l) && (!fw_arg_bool(l, 6) || fw_arg_size(l, 8) == FW_ONE)) {
        l->image_args = all_dims(2);
        l->bias_arg = fw_arg_given(l, 2) ? 2 : 0;
    }
}

// The tracer asks for each gradient in a call of its own, so that each has its own form.
static void offer_gradient(fw_lowering *l) {
    fw_dims weights = fw_arg_meta(l, 2)->sizes;
    fw_expr pixels = fw_dims_product(l->algebra, fw_dims_remove(fw_arg_meta(l, 0)->sizes, 1));
    fw_expr window = fw_dims_product(l->algebra, fw_dims_remove(weights, 0));
    l->choice =
        (fw_choice){.kind = FW_CHOICE_CONVOLUTION_GRADIENT,
                    .convolution_gradient = {.taps = taps_of(l),
                                             .channels = weights.at[1],
                                             .window_elements = fw_expr_mul(l->algebra, pixels, window)}};
    if (!wants(l, OF_IMAGE) && !wants(l, OF_WEIGHTS)) {
        fw_offer(l, FW_FORM_PLAIN);
        return;
    }
    bool suits_routine = has_routine(l, 1, 4) && fw_arg_size(l, 9) == FW_ONE;
    fw_dims facts;
    if (suits_routine && !wants(l, OF_WEIGHTS) && find_transposed_window(l, &facts)) {
        l->choice.convolution_gradient.is_convolution = true;
        describe_routine(l, fw_dims_with(fw_dims_with(weights, 0, weights.at[1]), 1, weights.at[0]), facts);
    }
    if (!suits_routine && !wants(l, OF_WEIGHTS) && !has_separate_windows(l)) {
        offer_planes(l, 4, !fw_arg_bool(l, 7));
    }
    offer_routine_or_windows(l, suits_routine);
    if (has_separate_windows(l) && (!wants(l, OF_WEIGHTS) || all_equal(l, 4, weights.rank - 2, FW_ONE))) {
        fw_offer(l, FW_FORM_MATMUL);
    }
    fw_offer(l, FW_FORM_LIBRARY);
    if (suits_channels_last(l) && !(l->eager->overruns_channels_last && taps_of(l) == FW_ONE)) {
        l->image_args = all_dims(3);
    }
}

const fw_rule fw_convolution_rules[] = {
    {"convolution.default", lower_convolution, 1, offer_convolution},
    {"convolution_backward.default", lower_convolution_backward, 2, offer_gradient},
    {0},
};
