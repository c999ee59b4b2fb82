// Sums, products, extremes, moments and norms over dimensions.
#include "aten/families/common.h"

// The overloads that reduce everything have a type, or nothing, where the others have dimensions.
static uint32_t reduced_dims(fw_lowering *l, uint32_t position) {
    int rank = fw_arg_meta(l, 0)->sizes.rank;
    return fw_arg_at(l, position)->kind == FW_ARG_DTYPE ? all_dims(rank) : fw_arg_dim_bits(l, position, rank);
}

static fw_value lower_reduce(fw_lowering *l) {
    bool is_arithmetic = l->detail == FW_OP_ADD || l->detail == FW_OP_MUL;
    fw_value x = is_arithmetic ? numeric(l, operand(l, 0)) : operand(l, 0);
    return fw_reduce(l->graph, l->detail, x, reduced_dims(l, 1));
}

static fw_value lower_mean(fw_lowering *l) {
    return fw_mean_over(l, operand(l, 0), reduced_dims(l, 1));
}

static fw_value lower_any_or_all(fw_lowering *l) {
    const fw_arg *dims = fw_arg_at(l, 1);
    bool is_none = dims->kind == FW_ARG_LIST && dims->count == 0;
    return fw_reduce(l->graph, l->detail, fw_arg_as(l, 0, FW_BOOL), is_none ? 0 : reduced_dims(l, 1));
}

static fw_value lower_extreme(fw_lowering *l) {
    fw_value x = exactly(l, 0, fw_arg_meta(l, 0)->dtype);
    fw_dims shape = shape_of(l, x);
    uint32_t dims = reduced_dims(l, 1);
    fw_expr place = FW_ZERO;
    for (int dim = 0; dim < shape.rank; dim++) {
        if (dims >> dim & 1) {
            place = fw_expr_add(l->algebra, fw_expr_mul(l->algebra, place, shape.at[dim]),
                                fw_dims_index(l->algebra, shape).at[dim]);
        }
    }
    fw_value extreme = fw_reduce(l->graph, l->detail, x, dims);
    l->results[1] = fw_first_extreme(l, x, extreme, positions(l, shape, place), dims);
    return extreme;
}

static fw_value lower_place_of_extreme(fw_lowering *l) {
    lower_extreme(l);
    return l->results[1];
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

static fw_value lower_norm(fw_lowering *l) {
    fw_value size = unary(l, FW_OP_ABS, operand(l, 0));
    double order = fw_arg_real(l, 1);
    uint32_t dims = reduced_dims(l, 2);
    if (isinf(order)) {
        return fw_reduce(l->graph, order > 0 ? FW_OP_MAX : FW_OP_MIN, size, dims);
    }
    if (order == 0) {
        return sum_over(l, zero_where(l, is_zero(l, size), number(l, size, 1)), dims);
    }
    return fw_constant_power(l, sum_over(l, fw_constant_power(l, size, order), dims), 1 / order);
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
    {"any.dims any.dim any.default", lower_any_or_all, FW_OP_MAX, NULL},
    {"all.dims all.dim all.default", lower_any_or_all, FW_OP_MIN, NULL},
    {"max.dim", lower_extreme, FW_OP_MAX, NULL},
    {"min.dim", lower_extreme, FW_OP_MIN, NULL},
    {"argmax.default", lower_place_of_extreme, FW_OP_MAX, NULL},
    {"argmin.default", lower_place_of_extreme, FW_OP_MIN, NULL},
    {"var.correction var_mean.correction", lower_variance, false, NULL},
    {"std.correction std_mean.correction", lower_variance, true, NULL},
    {"linalg_vector_norm.default", lower_norm, 0, NULL},
    {"logsumexp.default", lower_logsumexp, 0, NULL},
    {0},
};
