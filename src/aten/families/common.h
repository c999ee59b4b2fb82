// The vocabulary that the families write their formulas in.
#ifndef FW_ATEN_FAMILIES_COMMON_H
#define FW_ATEN_FAMILIES_COMMON_H

#include "aten/lower.h"

#include <math.h>

static inline fw_dims shape_of(const fw_lowering *l, fw_value x) {
    return fw_shape_of(l->graph, x);
}

static inline int rank_of(const fw_lowering *l, fw_value x) {
    return fw_node_of(l->graph, x)->shape.rank;
}

static inline fw_dtype dtype_of(const fw_lowering *l, fw_value x) {
    return fw_dtype_of(l->graph, x);
}

// An argument, converted to the type of the first result and then to its register type: f32 for a half type.
static inline fw_value operand(fw_lowering *l, uint32_t position) {
    return fw_arg_as(l, position, l->out->dtype);
}

// A constant in the type of `like`.
static inline fw_value number(fw_lowering *l, fw_value like, double value) {
    return fw_is_float(dtype_of(l, like)) ? fw_real(l->graph, like, value)
                                          : fw_integer(l->graph, like, (int64_t)value);
}

static inline fw_value unary(fw_lowering *l, fw_op op, fw_value x) {
    return fw_unary(l->graph, op, x);
}

static inline fw_value binary(fw_lowering *l, fw_op op, fw_value x, fw_value y) {
    return fw_binary(l->graph, op, x, y);
}

static inline fw_value add(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_ADD, x, y);
}

static inline fw_value subtract(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_SUB, x, y);
}

static inline fw_value multiply(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_MUL, x, y);
}

static inline fw_value divide(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_DIV, x, y);
}

static inline fw_value negate(fw_lowering *l, fw_value x) {
    return unary(l, FW_OP_NEG, x);
}

static inline fw_value square(fw_lowering *l, fw_value x) {
    return multiply(l, x, x);
}

static inline fw_value plus(fw_lowering *l, fw_value x, double amount) {
    return add(l, x, number(l, x, amount));
}

static inline fw_value times(fw_lowering *l, fw_value x, double factor) {
    return multiply(l, x, number(l, x, factor));
}

static inline fw_value one_minus(fw_lowering *l, fw_value x) {
    return subtract(l, number(l, x, 1), x);
}

static inline fw_value reciprocal(fw_lowering *l, fw_value x) {
    return divide(l, number(l, x, 1), x);
}

static inline fw_value inverse_root(fw_lowering *l, fw_value x) {
    return reciprocal(l, unary(l, FW_OP_SQRT, x));
}

static inline fw_value equal(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_EQ, x, y);
}

static inline fw_value unequal(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_NE, x, y);
}

static inline fw_value less(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_LT, x, y);
}

static inline fw_value at_most(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_LE, x, y);
}

static inline fw_value is_zero(fw_lowering *l, fw_value x) {
    return equal(l, x, number(l, x, 0));
}

static inline fw_value is_negative(fw_lowering *l, fw_value x) {
    return less(l, x, number(l, x, 0));
}

static inline fw_value is_positive(fw_lowering *l, fw_value x) {
    return less(l, number(l, x, 0), x);
}

static inline fw_value is_nan(fw_lowering *l, fw_value x) {
    return unequal(l, x, x);
}

static inline fw_value is_infinite(fw_lowering *l, fw_value x) {
    return equal(l, unary(l, FW_OP_ABS, x), number(l, x, INFINITY));
}

static inline fw_value both(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_AND, x, y);
}

static inline fw_value either(fw_lowering *l, fw_value x, fw_value y) {
    return binary(l, FW_OP_OR, x, y);
}

static inline fw_value where(fw_lowering *l, fw_value condition, fw_value x, fw_value y) {
    return fw_select(l->graph, condition, x, y);
}

static inline fw_value zero_unless(fw_lowering *l, fw_value condition, fw_value x) {
    return where(l, condition, x, number(l, x, 0));
}

static inline fw_value zero_where(fw_lowering *l, fw_value condition, fw_value x) {
    return where(l, condition, number(l, x, 0), x);
}

// The upper bound wins if the two cross, and NaN wins over both.
static inline fw_value clamp(fw_lowering *l, fw_value x, fw_value low, fw_value high) {
    return binary(l, FW_OP_MIN, binary(l, FW_OP_MAX, x, low), high);
}

static inline fw_value sum_over(fw_lowering *l, fw_value x, uint32_t dims) {
    return fw_reduce(l->graph, FW_OP_ADD, x, dims);
}

static inline uint32_t all_dims(int rank) {
    return (1U << rank) - 1;
}

// The bit of a dimension, which a tensor with no dimensions lacks.
static inline uint32_t dim_bit(int dim, int rank) {
    return 1U << dim & all_dims(rank);
}

// Whether the argument is this constant, and not a tensor or a symbolic size.
bool fw_arg_equals(const fw_lowering *l, uint32_t position, double value);
bool fw_arg_is_constant(const fw_lowering *l, uint32_t position);

// Whether result `index` is a tensor that the caller asked for.
bool fw_wants_result(const fw_lowering *l, uint32_t index);

// Zeros in the type and shape that eager gives for result `index`.
fw_value fw_zero_result(fw_lowering *l, uint32_t index);

// x in the register type of `dtype`, after rounding or wrapping to `dtype` itself.
fw_value fw_rounded_to(fw_lowering *l, fw_value x, fw_dtype dtype);

// An argument as eager holds it in `dtype`, with no digits beyond that type's, in the register type.
static inline fw_value exactly(fw_lowering *l, uint32_t position, fw_dtype dtype) {
    return fw_rounded_to(l, fw_arg_as(l, position, dtype), dtype);
}

// Arithmetic on bools is done on integers, and the result converts back.
static inline fw_value numeric(fw_lowering *l, fw_value x) {
    return dtype_of(l, x) == FW_BOOL ? fw_cast(l->graph, x, FW_I32) : x;
}

// The i64 value of an index expression over a shape.
static inline fw_value positions(fw_lowering *l, fw_dims shape, fw_expr expr) {
    return fw_iota(l->graph, l->device, shape, expr);
}

// Whether an index expression over a shape is from 0 up to `extent`; and the nearest index that is.
fw_value fw_is_within(fw_lowering *l, fw_dims shape, fw_expr index, fw_expr extent);
fw_expr fw_clamp_index(fw_lowering *l, fw_expr index, fw_expr extent);

fw_value fw_zeros(fw_lowering *l, fw_value like, fw_dims shape);

// x with one dimension, if it has none.
fw_value fw_at_least_1d(fw_lowering *l, fw_value x);

// The element of x at `index` along `dim`, for each element of the i64 `index`, which must be in range.
fw_value fw_take_along(fw_lowering *l, fw_value x, int dim, fw_value index);

// x with each of the values written, or joined by `combine`, where `index` says along `dim`.
fw_value fw_put_along(fw_lowering *l, fw_op combine, fw_value x, int dim, fw_value index, fw_value values);

// The least of `places` among the elements that equal `extreme` or are NaN.
fw_value fw_first_extreme(fw_lowering *l, fw_value x, fw_value extreme, fw_value places, uint32_t dims);

// The number of elements in the dimensions whose bits are set.
fw_expr fw_count_over(fw_lowering *l, fw_dims shape, uint32_t dims);
fw_value fw_mean_over(fw_lowering *l, fw_value x, uint32_t dims);

// Each element's own i64 index along `dim`.
fw_value fw_position_along(fw_lowering *l, fw_dims shape, int dim);

// A vector, shaped to broadcast along dimension `dim` of a tensor of this rank.
fw_value fw_along(fw_lowering *l, fw_value vector, int dim, int rank);

// Integers as i64 indices below `extent`. Any other raises `fault` and becomes 0.
fw_value fw_checked_index(fw_lowering *l, fw_value index, fw_expr extent, fw_fault fault);

// The matmul of two operands, in the register type, if `b` is a quantized weight. Else FW_NONE.
fw_value fw_product_with_quantized(fw_lowering *l, fw_value a, fw_value b);

fw_value fw_sigmoid(fw_lowering *l, fw_value x);

// -1, 0 or 1, and 0 for NaN.
fw_value fw_sign(fw_lowering *l, fw_value x);

// A float to a constant power, without `pow` where ATen also does without.
fw_value fw_constant_power(fw_lowering *l, fw_value x, double exponent);

#endif
