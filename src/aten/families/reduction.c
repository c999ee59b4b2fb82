// Sums, products, extremes, moments and norms over dimensions.
#include "aten/families/common.h"

// The overloads that reduce everything have a type, or nothing, where the others have dimensions.
static uint32_t reduced_dims(fw_lowering *l, uint32_t position) {
    int rank = fw_arg_meta(l, 0)->sizes.rank;
    return fw_arg_at(l, position)->kind == FW_ARG_DTYPE ? all_dims(rank) : fw_arg_dim_bits(l, position, rank);
}

// Eager raises for an extreme of no elements, but not all of its meta functions do.
static uint32_t compared_dims(fw_lowering *l) {
    uint32_t dims = reduced_dims(l, 1);
    if (fw_count_over(l, fw_arg_meta(l, 0)->sizes, dims) == FW_ZERO) {
        fw_decline(l, "there is no extreme of no elements");
    }
    return dims;
}

static fw_value lower_reduce(fw_lowering *l) {
    bool is_arithmetic = l->detail == FW_OP_ADD || l->detail == FW_OP_MUL;
    fw_value x = is_arithmetic ? numeric(l, operand(l, 0)) : operand(l, 0);
    return fw_reduce(l->graph, l->detail, x, is_arithmetic ? reduced_dims(l, 1) : compared_dims(l));
}

static fw_value lower_mean(fw_lowering *l) {
    return fw_mean_over(l, operand(l, 0), reduced_dims(l, 1));
}

static fw_value lower_any_or_all(fw_lowering *l) {
    const fw_arg *dims = fw_arg_at(l, 1);
    bool is_none = dims->kind == FW_ARG_LIST && dims->count == 0;
    return fw_reduce(l->graph, l->detail, fw_arg_as(l, 0, FW_BOOL), is_none ? 0 : reduced_dims(l, 1));
}

// Each element's position among those that it is reduced with.
static fw_value places_over(fw_lowering *l, fw_dims shape, uint32_t dims) {
    fw_expr place = FW_ZERO;
    for (int dim = 0; dim < shape.rank; dim++) {
        if (dims >> dim & 1) {
            place = fw_expr_add(l->algebra, fw_expr_mul(l->algebra, place, shape.at[dim]),
                                fw_dims_index(l->algebra, shape).at[dim]);
        }
    }
    return positions(l, shape, place);
}

static fw_value lower_extreme(fw_lowering *l) {
    fw_value x = exactly(l, 0, fw_arg_meta(l, 0)->dtype);
    uint32_t dims = compared_dims(l);
    fw_value extreme = fw_reduce(l->graph, l->detail, x, dims);
    l->results[1] = fw_first_extreme(l, x, extreme, places_over(l, shape_of(l, x), dims), dims);
    return extreme;
}

// An i32 in the same order as an f32, in which the two zeros tie and NaN is greatest.
static fw_value ordered_bits(fw_lowering *l, fw_value x) {
    fw_value bits = fw_bitcast(l->graph, plus(l, x, 0), FW_I32);
    fw_value greatest = number(l, bits, INT32_MAX);
    fw_value flips = binary(l, FW_OP_AND, binary(l, FW_OP_SHR, bits, number(l, bits, 31)), greatest);
    return where(l, is_nan(l, x), greatest, binary(l, FW_OP_XOR, bits, flips));
}

// If an element and its position fit in one i64, a single reduction finds the first extreme.
static fw_value lower_place_of_extreme(fw_lowering *l) {
    fw_value x = exactly(l, 0, fw_arg_meta(l, 0)->dtype);
    uint32_t dims = compared_dims(l);
    if (dtype_of(l, x) != FW_F32 || !fw_expr_proves_le(l->algebra, fw_count_over(l, shape_of(l, x), dims),
                                                       fw_expr_int(l->algebra, INT32_MAX))) {
        lower_extreme(l);
        return l->results[1];
    }
    fw_value rank = fw_cast(l->graph, ordered_bits(l, l->detail == FW_OP_MAX ? x : negate(l, x)), FW_I64);
    fw_value joined =
        subtract(l, binary(l, FW_OP_SHL, rank, number(l, rank, 32)), places_over(l, shape_of(l, x), dims));
    return binary(l, FW_OP_AND, negate(l, fw_reduce(l->graph, FW_OP_MAX, joined, dims)),
                  number(l, rank, INT32_MAX));
}

static fw_value lower_variance(fw_lowering *l) {
    fw_value x = operand(l, 0);
    uint32_t dims = reduced_dims(l, 1);
    fw_value mean = l->results[1] = fw_mean_over(l, x, dims);
    fw_value count = fw_size(l->graph, x, fw_count_over(l, shape_of(l, x), dims));
    fw_value freedom = subtract(l, count, fw_arg_given(l, 2) ? operand(l, 2) : number(l, x, 1));
    fw_value variance = divide(l, sum_over(l, square(l, subtract(l, x, mean)), dims),
                               binary(l, FW_OP_MAX, freedom, number(l, x, 0)));
    return l->detail ? unary(l, FW_OP_SQRT, variance) : variance;
}

static fw_value norm_over(fw_lowering *l, fw_value x, double order, uint32_t dims) {
    fw_value size = unary(l, FW_OP_ABS, x);
    if (isinf(order)) {
        return fw_reduce(l->graph, order > 0 ? FW_OP_MAX : FW_OP_MIN, size, dims);
    }
    if (order == 0) {
        return sum_over(l, zero_where(l, is_zero(l, size), number(l, size, 1)), dims);
    }
    return fw_constant_power(l, sum_over(l, fw_constant_power(l, size, order), dims), 1 / order);
}

static fw_value lower_norm(fw_lowering *l) {
    return norm_over(l, operand(l, 0), fw_arg_real(l, 1), reduced_dims(l, 2));
}

// Between each row of one matrix and each row of another.
static fw_value distances(fw_lowering *l, fw_value x, fw_value y, double order) {
    x = fw_reshape(l->graph, x, fw_dims_insert(l->algebra, shape_of(l, x), rank_of(l, x) - 1, FW_ONE));
    y = fw_reshape(l->graph, y, fw_dims_insert(l->algebra, shape_of(l, y), rank_of(l, y) - 2, FW_ONE));
    fw_value gaps = subtract(l, x, y);
    return fw_is_empty(shape_of(l, gaps)) ? number(l, gaps, 0)
                                          : norm_over(l, gaps, order, 1U << (rank_of(l, gaps) - 1));
}

static fw_value lower_distances(fw_lowering *l) {
    return distances(l, operand(l, 0), operand(l, 1), fw_arg_real(l, 2));
}

// Those above the diagonal, row by row. The rest are written to one spare element.
static fw_value lower_pair_distances(fw_lowering *l) {
    fw_algebra *algebra = l->algebra;
    fw_value x = operand(l, 0);
    fw_expr count = l->out->sizes.at[0];
    fw_dims square = FW_DIMS(shape_of(l, x).at[0], shape_of(l, x).at[0]);
    fw_value row = fw_position_along(l, square, 0);
    fw_value column = fw_position_along(l, square, 1);
    fw_value skipped = binary(l, FW_OP_SHR, multiply(l, plus(l, row, 1), plus(l, row, 2)), number(l, row, 1));
    fw_value place =
        subtract(l, add(l, multiply(l, row, fw_size(l->graph, row, square.at[0])), column), skipped);
    place = where(l, less(l, row, column), place, fw_size(l->graph, row, count));
    fw_dims spacious = FW_DIMS(fw_expr_offset(algebra, count, 1));
    fw_value all = fw_broadcast(l->graph,
                                fw_reshape(l->graph, distances(l, x, x, fw_arg_real(l, 1)),
                                           fw_is_empty(shape_of(l, x)) ? FW_SCALAR_SHAPE : square),
                                square);
    all = fw_scatter(l->graph, FW_OP_NONE, fw_zeros(l, x, spacious), all,
                     FW_DIMS(fw_indirect(l->graph, 0, spacious.at[0])), &place, 1);
    return fw_slice(l->graph, all, 0, FW_ZERO, count);
}

// A range with equal ends stands for that of the data.
static fw_value lower_histogram(fw_lowering *l) {
    fw_value x = fw_cast(l->graph, exactly(l, 0, l->out->dtype), l->out->dtype == FW_F32 ? FW_F32 : FW_F64);
    if (fw_arg_real(l, 2) >= fw_arg_real(l, 3) || fw_is_half(l->out->dtype)) {
        fw_decline(l, "its range depends on data, or it counts in a half type");
    }
    fw_value low = fw_arg_as(l, 2, dtype_of(l, x));
    fw_value high = fw_arg_as(l, 3, dtype_of(l, x));
    fw_value bins = fw_size(l->graph, x, l->out->sizes.at[0]);
    fw_value counts = both(l, at_most(l, low, x), at_most(l, x, high));
    fw_value bin =
        binary(l, FW_OP_MIN, divide(l, multiply(l, subtract(l, x, low), bins), subtract(l, high, low)),
               plus(l, bins, -1));
    bin = fw_cast(l->graph, fw_cast(l->graph, zero_unless(l, counts, bin), FW_I32), FW_I64);
    bin = clamp(l, bin, number(l, bin, 0), plus(l, fw_size(l->graph, bin, l->out->sizes.at[0]), -1));
    fw_dims map = FW_DIMS(fw_indirect(l->graph, 0, l->out->sizes.at[0]));
    counts = fw_cast(l->graph, counts, l->out->dtype == FW_I32 ? FW_I32 : FW_I64);
    return fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, counts, l->out->sizes), counts, map, &bin, 1);
}

static fw_value lower_logsumexp(fw_lowering *l) {
    fw_value x = operand(l, 0);
    uint32_t dims = reduced_dims(l, 1);
    fw_value peak = fw_reduce(l->graph, FW_OP_MAX, x, dims);
    peak = zero_where(l, is_infinite(l, peak), peak);
    return add(l, unary(l, FW_OP_LOG, sum_over(l, unary(l, FW_OP_EXP, subtract(l, x, peak)), dims)), peak);
}

const fw_rule fw_reduction_rules[] = {
    {"sum.dim_IntList sum.default", lower_reduce, FW_OP_ADD, NULL},
    {"prod.dim_int prod.default", lower_reduce, FW_OP_MUL, NULL},
    {"amax.default max.default", lower_reduce, FW_OP_MAX, NULL},
    {"amin.default min.default", lower_reduce, FW_OP_MIN, NULL},
    {"mean.dim mean.default", lower_mean, 0, NULL},
    {"any.dims any.dim any.default _is_any_true.default", lower_any_or_all, FW_OP_MAX, NULL},
    {"all.dims all.dim all.default _is_all_true.default", lower_any_or_all, FW_OP_MIN, NULL},
    {"max.dim", lower_extreme, FW_OP_MAX, NULL},
    {"min.dim", lower_extreme, FW_OP_MIN, NULL},
    {"argmax.default", lower_place_of_extreme, FW_OP_MAX, NULL},
    {"argmin.default", lower_place_of_extreme, FW_OP_MIN, NULL},
    {"var.correction var_mean.correction", lower_variance, false, NULL},
    {"std.correction std_mean.correction", lower_variance, true, NULL},
    {"linalg_vector_norm.default", lower_norm, 0, NULL},
    {"_cdist_forward.default", lower_distances, 0, NULL},
    {"_pdist_forward.default", lower_pair_distances, 0, fw_offer_guarded},
    {"histc.default", lower_histogram, 0, NULL},
    {"logsumexp.default", lower_logsumexp, 0, NULL},
    {0},
};
