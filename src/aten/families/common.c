// The formulas that several families share. common.h describes each.
#include "aten/families/common.h"

bool fw_arg_is_constant(const fw_lowering *l, uint32_t position) {
    fw_arg_kind kind = fw_arg_at(l, position)->kind;
    return kind == FW_ARG_BOOL || kind == FW_ARG_INT || kind == FW_ARG_FLOAT;
}

bool fw_arg_equals(const fw_lowering *l, uint32_t position, double value) {
    const fw_arg *arg = fw_arg_at(l, position);
    return fw_arg_is_constant(l, position) &&
           (arg->kind == FW_ARG_FLOAT ? arg->real : (double)arg->integer) == value;
}

bool fw_wants_result(const fw_lowering *l, uint32_t index) {
    return index < l->result_count && l->expected[index].kind == FW_ARG_TENSOR;
}

fw_value fw_zero_result(fw_lowering *l, uint32_t index) {
    const fw_meta *meta = &l->expected[index].meta;
    return fw_constant(l->graph, meta->dtype, meta->device, meta->sizes, (fw_scalar){0});
}

fw_value fw_rounded_to(fw_lowering *l, fw_value x, fw_dtype dtype) {
    return fw_widen(l->graph, fw_cast(l->graph, x, dtype));
}

fw_expr fw_count_over(fw_lowering *l, fw_dims shape, uint32_t dims) {
    fw_expr count = FW_ONE;
    for (int dim = 0; dim < shape.rank; dim++) {
        if (dims >> dim & 1U) {
            count = fw_expr_mul(l->algebra, count, shape.at[dim]);
        }
    }
    return count;
}

fw_value fw_mean_over(fw_lowering *l, fw_value x, uint32_t dims) {
    return divide(l, sum_over(l, x, dims), fw_size(l->graph, x, fw_count_over(l, shape_of(l, x), dims)));
}

fw_value fw_position_along(fw_lowering *l, fw_dims shape, int dim) {
    fw_expr position = shape.rank ? fw_dims_index(l->algebra, shape).at[dim] : FW_ZERO;
    return fw_iota(l->graph, l->device, shape, position);
}

fw_value fw_along(fw_lowering *l, fw_value vector, int dim, int rank) {
    fw_dims shape = {.rank = rank};
    for (int n = 0; n < rank; n++) {
        shape.at[n] = n == dim ? fw_dims_product(l->algebra, shape_of(l, vector)) : FW_ONE;
    }
    return fw_reshape(l->graph, vector, shape);
}

fw_value fw_checked_index(fw_lowering *l, fw_value index, fw_expr extent, fw_fault fault) {
    // A bad index becomes 0, which an empty dimension lacks too.
    if (extent == FW_ZERO && !fw_is_empty(shape_of(l, index))) {
        fw_decline(l, "it indexes an empty dimension");
    }
    index = fw_cast(l->graph, index, FW_I64);
    fw_value in_range =
        both(l, at_most(l, number(l, index, 0), index), less(l, index, fw_size(l->graph, index, extent)));
    return fw_check(l->graph, fault, in_range, index);
}

fw_value fw_sigmoid(fw_lowering *l, fw_value x) {
    return reciprocal(l, plus(l, unary(l, FW_OP_EXP, negate(l, x)), 1));
}

fw_value fw_sign(fw_lowering *l, fw_value x) {
    return where(l, is_positive(l, x), number(l, x, 1), zero_unless(l, is_negative(l, x), number(l, x, -1)));
}

fw_value fw_constant_power(fw_lowering *l, fw_value x, double exponent) {
    if (exponent == 0) {
        return fw_broadcast(l->graph, number(l, x, 1), shape_of(l, x));
    }
    double magnitude = fabs(exponent);
    fw_value power;
    if (magnitude == 0.5) {
        power = unary(l, FW_OP_SQRT, x);
    } else if (magnitude == 1) {
        power = x;
    } else if (magnitude == 2) {
        power = square(l, x);
    } else if (exponent == 3) {
        power = multiply(l, square(l, x), x);
    } else if (exponent == 4) {
        power = square(l, square(l, x));
    } else {
        return binary(l, FW_OP_POW, x, number(l, x, exponent));
    }
    return exponent < 0 ? reciprocal(l, power) : power;
}

fw_value fw_is_within(fw_lowering *l, fw_dims shape, fw_expr index, fw_expr extent) {
    fw_value place = positions(l, shape, index);
    return both(l, at_most(l, number(l, place, 0), place), less(l, place, positions(l, shape, extent)));
}

fw_expr fw_clamp_index(fw_lowering *l, fw_expr index, fw_expr extent) {
    return fw_expr_min(l->algebra, fw_expr_max(l->algebra, index, FW_ZERO),
                       fw_expr_offset(l->algebra, extent, -1));
}

fw_value fw_zeros(fw_lowering *l, fw_value like, fw_dims shape) {
    return fw_broadcast(l->graph, number(l, like, 0), shape);
}

fw_value fw_at_least_1d(fw_lowering *l, fw_value x) {
    return rank_of(l, x) ? x : fw_reshape(l->graph, x, FW_DIMS(FW_ONE));
}

static fw_dims map_along(fw_lowering *l, fw_value x, int dim, fw_dims shape) {
    return fw_dims_with(fw_dims_index(l->algebra, shape), dim,
                        fw_indirect(l->graph, 0, shape_of(l, x).at[dim]));
}

fw_value fw_take_along(fw_lowering *l, fw_value x, int dim, fw_value index) {
    return fw_gather(l->graph, x, shape_of(l, index), map_along(l, x, dim, shape_of(l, index)), &index, 1);
}

fw_value fw_put_along(fw_lowering *l, fw_op combine, fw_value x, int dim, fw_value index, fw_value values) {
    return fw_scatter(l->graph, combine, x, values, map_along(l, x, dim, shape_of(l, values)), &index, 1);
}

fw_value fw_first_extreme(fw_lowering *l, fw_value x, fw_value extreme, fw_value places, uint32_t dims) {
    fw_value is_it = either(l, equal(l, x, extreme), is_nan(l, x));
    return fw_reduce(l->graph, FW_OP_MIN, where(l, is_it, places, fw_integer(l->graph, places, INT64_MAX)),
                     dims);
}
