// Maximum and average pooling, with fixed or adaptive windows. The detail is the number of pooled dimensions.
#include "aten/families/windows.h"

enum { RANK = 3, ADAPTIVE = 4 };

static int pooled_rank(const fw_lowering *l) {
    return l->detail & RANK;
}

// The kernel is argument `first`, and the stride and the padding follow.
static fw_sliding describe(fw_lowering *l, fw_dims image, fw_dims pooled, uint32_t first) {
    fw_algebra *algebra = l->algebra;
    int rank = pooled_rank(l);
    fw_sliding sliding = {.image = image,
                          .steps = fw_dims_range(pooled, pooled.rank - rank, pooled.rank),
                          .dilation = fw_same_dims(rank, FW_ONE),
                          .is_adaptive = l->detail & ADAPTIVE};
    if (!sliding.is_adaptive) {
        sliding.kernel = fw_arg_per_dim(l, first, rank, sliding.dilation);
        sliding.stride = fw_arg_per_dim(l, first + 1, rank, sliding.kernel);
        sliding.padding = fw_arg_per_dim(l, first + 2, rank, fw_same_dims(rank, FW_ZERO));
        return sliding;
    }
    for (int n = 0; n < rank; n++) {
        fw_expr size = image.at[image.rank - rank + n];
        fw_expr even = fw_expr_exact_div(algebra, size, sliding.steps.at[n]);
        fw_expr bound = even != FW_NONE
                            ? even
                            : fw_expr_offset(algebra, fw_expr_div(algebra, size, sliding.steps.at[n]), 2);
        sliding.kernel = fw_dims_append(algebra, sliding.kernel, bound);
    }
    return sliding;
}

// The same, with the dilation that comes after the padding.
static fw_sliding describe_dilated(fw_lowering *l, fw_dims image, fw_dims pooled, uint32_t first) {
    fw_sliding sliding = describe(l, image, pooled, first);
    if (!sliding.is_adaptive) {
        sliding.dilation = fw_arg_per_dim(l, first + 3, pooled_rank(l), sliding.dilation);
    }
    return sliding;
}

// Whether a byte can number the elements of a window. It is all that the gradient needs of the forward pass.
static bool has_small_windows(fw_lowering *l, const fw_sliding *sliding) {
    int64_t count = 0;
    return !sliding->is_adaptive &&
           fw_expr_is_int(l->algebra, fw_dims_product(l->algebra, sliding->kernel), &count) &&
           count <= INT8_MAX;
}

// The place in its plane of the element that each window has chosen, by its number within the window.
static fw_value places_of(fw_lowering *l, const fw_sliding *sliding, fw_value chosen) {
    fw_algebra *algebra = l->algebra;
    fw_dims shape = shape_of(l, chosen);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_value rest = fw_cast(l->graph, chosen, FW_I32);
    fw_value places = positions(l, shape, FW_ZERO);
    fw_expr stride = FW_ONE;
    for (int n = sliding->kernel.rank, dim = sliding->image.rank - 1; n-- > 0; dim--) {
        fw_value side = fw_size(l->graph, rest, sliding->kernel.at[n]);
        fw_value tap = fw_cast(l->graph, n ? fw_binary(l->graph, FW_OP_REM, rest, side) : rest, FW_I64);
        fw_expr start = fw_expr_sub(algebra, fw_expr_mul(algebra, index.at[dim], sliding->stride.at[n]),
                                    sliding->padding.at[n]);
        places = add(
            l, add(l, places, positions(l, shape, fw_expr_mul(algebra, start, stride))),
            multiply(l, tap, fw_size(l->graph, tap, fw_expr_mul(algebra, sliding->dilation.at[n], stride))));
        rest = fw_binary(l->graph, FW_OP_DIV, rest, side);
        stride = fw_expr_mul(algebra, stride, sliding->image.at[dim]);
    }
    return places;
}

// The number of each window's first peak, or of its last NaN, as in ATen.
static fw_value choose(fw_lowering *l, fw_value is_inside, fw_value values, fw_value peaks, fw_value numbers,
                       uint32_t dims) {
    fw_value none = fw_integer(l->graph, numbers, dtype_of(l, numbers) == FW_I32 ? INT8_MAX : INT64_MAX);
    fw_value keys = where(l, both(l, is_inside, equal(l, values, peaks)), numbers, none);
    keys = where(l, is_nan(l, values), negate(l, numbers), keys);
    return unary(l, FW_OP_ABS, fw_reduce(l->graph, FW_OP_MIN, keys, dims));
}

static fw_value lower_max_pool(fw_lowering *l) {
    fw_value x = numeric(l, exactly(l, 0, l->out->dtype));
    fw_dims image = shape_of(l, x);
    fw_sliding sliding = describe_dilated(l, image, l->out->sizes, 1);
    fw_windows windows = fw_slide(l, &sliding);
    fw_value lowest = fw_constant(l->graph, dtype_of(l, x), l->device, FW_SCALAR_SHAPE,
                                  fw_scalar_identity(FW_OP_MAX, dtype_of(l, x)));
    fw_value values = fw_unfold(l, &windows, x, lowest);
    fw_value peaks = fw_reduce(l->graph, FW_OP_MAX, values, fw_window_dims(&sliding));
    if (has_small_windows(l, &sliding)) {
        fw_dims taps =
            fw_dims_range(fw_dims_index(l->algebra, windows.shape), image.rank, windows.shape.rank);
        fw_value numbers =
            fw_cast(l->graph,
                    positions(l, windows.shape,
                              fw_address(l->algebra, taps,
                                         fw_dense_strides(l->algebra, sliding.kernel, fw_row_major()))),
                    FW_I32);
        fw_value chosen = choose(l, windows.is_inside, values, peaks, numbers, fw_window_dims(&sliding));
        l->results[1] =
            places_of(l, &sliding, fw_cast(l->graph, fw_reshape(l->graph, chosen, l->out->sizes), FW_I8));
        return peaks;
    }
    int lead = image.rank - pooled_rank(l);
    fw_dims strides = fw_dense_strides(l->algebra, fw_dims_range(image, lead, image.rank), fw_row_major());
    fw_value places = positions(
        l, windows.shape, fw_address(l->algebra, fw_dims_range(windows.map, lead, image.rank), strides));
    l->results[1] = choose(l, windows.is_inside, values, peaks, places, fw_window_dims(&sliding));
    return peaks;
}

// With its pooled dimensions as one.
static fw_value flat_planes(fw_lowering *l, fw_value x) {
    fw_dims shape = shape_of(l, x);
    int lead = shape.rank - pooled_rank(l);
    fw_expr plane = fw_dims_product(l->algebra, fw_dims_range(shape, lead, shape.rank));
    return fw_reshape(l->graph, x, fw_dims_append(l->algebra, fw_dims_range(shape, 0, lead), plane));
}

static fw_value put_in_planes(fw_lowering *l, fw_op combine, uint32_t indices) {
    fw_value values = flat_planes(l, operand(l, 0));
    fw_value image = flat_planes(l, fw_zeros(l, values, l->out->sizes));
    int last = rank_of(l, image) - 1;
    fw_value places = fw_checked_index(l, flat_planes(l, fw_arg_tensor(l, indices)),
                                       shape_of(l, image).at[last], FW_FAULT_POSITION);
    return fw_put_along(l, combine, image, last, places, values);
}

static fw_sliding describe_backward(fw_lowering *l) {
    return describe_dilated(l, l->out->sizes, fw_arg_meta(l, 0)->sizes, 2);
}

// The bytes from which `places_of` has made the indices for these very windows, or FW_NONE.
static fw_value find_chosen(fw_lowering *l, const fw_sliding *sliding) {
    fw_value indices = fw_arg_tensor(l, l->arg_count - 1);
    fw_value chosen = indices;
    while (dtype_of(l, chosen) != FW_I8 && fw_is_pointwise(fw_node_of(l->graph, chosen)->op)) {
        const fw_node *node = fw_node_of(l->graph, chosen);
        chosen = node->operands[node->op == FW_OP_ADD];
    }
    return dtype_of(l, chosen) == FW_I8 && places_of(l, sliding, chosen) == indices ? chosen : FW_NONE;
}

// How many windows may hold one pixel, along each dimension.
static fw_dims overlaps_of(fw_lowering *l, const fw_sliding *sliding) {
    fw_dims overlaps = sliding->kernel;
    for (int n = 0; n < overlaps.rank; n++) {
        overlaps.at[n] = fw_expr_ceil_div(l->algebra, overlaps.at[n], sliding->stride.at[n]);
    }
    return overlaps;
}

// Each pixel asks the few windows that hold it whether they have chosen it. Unlike a scatter, that fuses.
static fw_value gather_gradient(fw_lowering *l) {
    fw_algebra *algebra = l->algebra;
    fw_sliding sliding = describe_backward(l);
    fw_value chosen = find_chosen(l, &sliding);
    fw_dims image = sliding.image;
    fw_dims overlaps = overlaps_of(l, &sliding);
    fw_value total = fw_zeros(l, operand(l, 0), image);
    for (int64_t window = fw_dims_hint(algebra, overlaps); window-- > 0;) {
        fw_dims back = fw_unflatten(algebra, fw_expr_int(algebra, window), overlaps, fw_row_major());
        fw_dims map = fw_dims_index(algebra, image);
        fw_value is_inside =
            fw_constant(l->graph, FW_BOOL, l->device, FW_SCALAR_SHAPE, (fw_scalar){.integer = 1});
        fw_expr own = FW_ZERO;
        for (int n = 0, dim = image.rank - overlaps.rank; n < overlaps.rank; n++, dim++) {
            fw_expr place = fw_expr_add(algebra, map.at[dim], sliding.padding.at[n]);
            fw_expr step =
                fw_expr_sub(algebra, fw_expr_div(algebra, place, sliding.stride.at[n]), back.at[n]);
            fw_expr tap = fw_expr_add(algebra, fw_expr_mod(algebra, place, sliding.stride.at[n]),
                                      fw_expr_mul(algebra, back.at[n], sliding.stride.at[n]));
            is_inside = both(l, is_inside,
                             both(l, fw_is_within(l, image, step, sliding.steps.at[n]),
                                  fw_is_within(l, image, tap, sliding.kernel.at[n])));
            own = fw_expr_add(algebra, fw_expr_mul(algebra, own, sliding.kernel.at[n]), tap);
            map.at[dim] = fw_clamp_index(l, step, sliding.steps.at[n]);
        }
        fw_value wanted = fw_cast(l->graph, positions(l, image, own), FW_I32);
        wanted = where(l, is_inside, wanted, fw_integer(l->graph, wanted, -1));
        fw_value is_chosen =
            equal(l, fw_cast(l->graph, fw_view(l->graph, chosen, image, map), FW_I32), wanted);
        fw_value gradient = fw_widen(l->graph, fw_view(l->graph, fw_arg_tensor(l, 0), image, map));
        total = add(l, total, zero_unless(l, is_chosen, gradient));
    }
    return total;
}

static fw_value lower_max_pool_backward(fw_lowering *l) {
    return l->form == FW_FORM_SELECT ? gather_gradient(l) : put_in_planes(l, FW_OP_ADD, l->arg_count - 1);
}

static void offer_max_pool_backward(fw_lowering *l) {
    enum { MOST_OVERLAPS = 9 };
    fw_sliding sliding = describe_backward(l);
    int64_t overlaps = 0;
    l->choice.kind = FW_CHOICE_SLICE_GRADIENT;
    fw_offer(l, FW_FORM_PLAIN);
    if (has_small_windows(l, &sliding) && fw_dims_product(l->algebra, sliding.dilation) == FW_ONE &&
        fw_expr_is_int(l->algebra, fw_dims_product(l->algebra, overlaps_of(l, &sliding)), &overlaps) &&
        overlaps <= MOST_OVERLAPS && find_chosen(l, &sliding) != FW_NONE) {
        fw_offer(l, FW_FORM_SELECT);
    }
}

static fw_value lower_max_unpool(fw_lowering *l) {
    return put_in_planes(l, FW_OP_NONE, 1);
}

// What each window's sum is divided by. Padding may count, but what hangs over the padding never does.
static fw_value window_sizes(fw_lowering *l, fw_sliding sliding, fw_value like, uint32_t first) {
    if (!sliding.is_adaptive && fw_arg_given(l, first + 5)) {
        return fw_arg_as(l, first + 5, dtype_of(l, like));
    }
    int rank = pooled_rank(l);
    sliding.image = fw_dims_range(sliding.image, sliding.image.rank - rank, sliding.image.rank);
    for (int n = 0; n < rank && !sliding.is_adaptive && fw_arg_bool(l, first + 4); n++) {
        sliding.image.at[n] =
            fw_expr_add(l->algebra, sliding.image.at[n], fw_expr_scale(l->algebra, sliding.padding.at[n], 2));
        sliding.padding.at[n] = FW_ZERO;
    }
    fw_windows windows = fw_slide(l, &sliding);
    if (fw_node_of(l->graph, windows.is_inside)->op == FW_OP_CONSTANT) {
        return fw_size(l->graph, like, fw_dims_product(l->algebra, sliding.kernel));
    }
    return sum_over(l, fw_cast(l->graph, windows.is_inside, dtype_of(l, like)), fw_window_dims(&sliding));
}

static fw_value lower_average_pool(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_sliding sliding = describe(l, shape_of(l, x), l->out->sizes, 1);
    fw_windows windows = fw_slide(l, &sliding);
    return divide(l, sum_over(l, fw_unfold(l, &windows, x, number(l, x, 0)), fw_window_dims(&sliding)),
                  window_sizes(l, sliding, x, 1));
}

static fw_value lower_average_pool_backward(fw_lowering *l) {
    fw_value gradient = operand(l, 0);
    fw_sliding sliding = describe(l, l->out->sizes, shape_of(l, gradient), 2);
    fw_windows windows = fw_slide(l, &sliding);
    gradient =
        fw_reshape(l->graph, gradient,
                   fw_dims_join(l->algebra, shape_of(l, gradient), fw_same_dims(pooled_rank(l), FW_ONE)));
    return fw_fold(l, &windows, divide(l, gradient, window_sizes(l, sliding, gradient, 2)), l->out->sizes);
}

#define POOLS(rank)                                                                                          \
    {"max_pool" #rank "d_with_indices.default", lower_max_pool, rank, fw_offer_guarded},                     \
        {"adaptive_max_pool" #rank "d.default", lower_max_pool, ADAPTIVE + (rank), fw_offer_guarded},        \
        {"max_pool" #rank "d_with_indices_backward.default", lower_max_pool_backward, rank,                  \
         offer_max_pool_backward},                                                                           \
        {"adaptive_max_pool" #rank "d_backward.default", lower_max_pool_backward, rank, NULL},               \
        {"max_unpool" #rank "d.default", lower_max_unpool, rank, fw_offer_guarded},                          \
        {"avg_pool" #rank "d.default", lower_average_pool, rank, fw_offer_guarded},                          \
        {"avg_pool" #rank "d_backward.default", lower_average_pool_backward, rank, fw_offer_guarded},        \
        {"_adaptive_avg_pool" #rank "d.default", lower_average_pool, ADAPTIVE + (rank), fw_offer_guarded}, { \
        "_adaptive_avg_pool" #rank "d_backward.default", lower_average_pool_backward, ADAPTIVE + (rank),     \
            fw_offer_guarded                                                                                 \
    }

const fw_rule fw_pooling_rules[] = {POOLS(2), POOLS(3), {0}};
