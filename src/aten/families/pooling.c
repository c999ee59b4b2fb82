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

static fw_value lower_max_pool(fw_lowering *l) {
    fw_value x = numeric(l, exactly(l, 0, l->out->dtype));
    fw_dims image = shape_of(l, x);
    fw_sliding sliding = describe(l, image, l->out->sizes, 1);
    sliding.dilation =
        sliding.is_adaptive ? sliding.dilation : fw_arg_per_dim(l, 4, pooled_rank(l), sliding.dilation);
    fw_windows windows = fw_slide(l, &sliding);
    fw_value lowest = fw_constant(l->graph, dtype_of(l, x), l->device, FW_SCALAR_SHAPE,
                                  fw_scalar_identity(FW_OP_MAX, dtype_of(l, x)));
    fw_value values = fw_unfold(l, &windows, x, lowest);
    fw_value peaks = fw_reduce(l->graph, FW_OP_MAX, values, fw_window_dims(&sliding));
    int lead = image.rank - pooled_rank(l);
    fw_dims strides = fw_dense_strides(l->algebra, fw_dims_range(image, lead, image.rank), fw_row_major());
    fw_value places = positions(
        l, windows.shape, fw_address(l->algebra, fw_dims_range(windows.map, lead, image.rank), strides));
    places = where(l, windows.is_inside, places, fw_integer(l->graph, places, INT64_MAX));
    l->results[1] = fw_first_extreme(l, values, peaks, places, fw_window_dims(&sliding));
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

static fw_value lower_max_pool_backward(fw_lowering *l) {
    return put_in_planes(l, FW_OP_ADD, l->arg_count - 1);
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

#define POOLS(rank)                                                                                       \
    {"max_pool" #rank "d_with_indices.default", lower_max_pool, rank, NULL},                              \
        {"adaptive_max_pool" #rank "d.default", lower_max_pool, ADAPTIVE + (rank), NULL},                 \
        {"max_pool" #rank "d_with_indices_backward.default adaptive_max_pool" #rank "d_backward.default", \
         lower_max_pool_backward, rank, NULL},                                                            \
        {"max_unpool" #rank "d.default", lower_max_unpool, rank, NULL},                                   \
        {"avg_pool" #rank "d.default", lower_average_pool, rank, NULL},                                   \
        {"avg_pool" #rank "d_backward.default", lower_average_pool_backward, rank, NULL},                 \
        {"_adaptive_avg_pool" #rank "d.default", lower_average_pool, ADAPTIVE + (rank), NULL}, {          \
        "_adaptive_avg_pool" #rank "d_backward.default", lower_average_pool_backward, ADAPTIVE + (rank),  \
            NULL                                                                                          \
    }

const fw_rule fw_pooling_rules[] = {POOLS(2), POOLS(3), {0}};
