// The vocabulary that vector math is written in. A formula serves f32 and f64 alike, and takes its limits and
// its polynomials from the type. The polynomials are minimax fits on the stated ranges, lowest power first.
#ifndef FW_CPU_MATH_FORMULAS_H
#define FW_CPU_MATH_FORMULAS_H

#include "kernel/ir.h"

#include <math.h>

typedef struct {
    fw_context *context;
    fw_kernel *kernel;
    fw_inst
        model; // What is being expanded, with its new operands. New instructions take its block and loops.
} expander;

// Gives the value of the model, whose operands these are. `y` is 0 if it has only one.
typedef fw_ref fw_formula(expander *e, fw_ref x, fw_ref y);

// exponential.c
fw_formula fw_expand_exp, fw_expand_exp2, fw_expand_expm1, fw_expand_sinh, fw_expand_cosh, fw_expand_tanh,
    fw_expand_erf, fw_expand_erfc;
fw_ref fw_exp_of_sum(expander *e, fw_ref high, fw_ref low); // Of f64, and exact if the result can be.

// logarithm.c
fw_formula fw_expand_log, fw_expand_log1p, fw_expand_asinh, fw_expand_acosh, fw_expand_atanh, fw_expand_pow;

// circular.c
fw_formula fw_expand_circular, fw_expand_arc, fw_expand_atan, fw_expand_atan2, fw_expand_hypot;

// exact.c
fw_formula fw_expand_fmod, fw_expand_division, fw_expand_integer_pow, fw_expand_nextafter, fw_expand_cast;

static inline fw_dtype type_of(const expander *e, fw_ref x) {
    return fw_dtype_register(e->kernel->insts.at[x].dtype);
}

static inline bool is_double(const expander *e, fw_ref x) {
    return type_of(e, x) == FW_F64;
}

static inline int fraction_bits(const expander *e, fw_ref x) {
    return is_double(e, x) ? 52 : 23;
}

static inline int exponent_bias(const expander *e, fw_ref x) {
    return is_double(e, x) ? 1023 : 127;
}

// A number in the precision of `like`.
static inline double rounded_like(const expander *e, fw_ref like, double value) {
    return is_double(e, like) ? value : (float)value;
}

static inline fw_ref add_inst(expander *e, fw_inst inst) {
    inst.block = e->model.block;
    inst.varies = e->model.varies;
    FW_PUSH(e->context, e->kernel->insts, inst);
    return e->kernel->insts.count - 1;
}

static inline fw_ref constant(expander *e, fw_dtype dtype, fw_scalar scalar) {
    return add_inst(e, (fw_inst){.kind = FW_INST_CONSTANT, .dtype = dtype, .scalar = scalar});
}

static inline fw_ref number(expander *e, fw_ref like, double value) {
    fw_dtype dtype = type_of(e, like);
    return constant(e, dtype, fw_scalar_cast(dtype, FW_F64, (fw_scalar){.real = value}));
}

static inline fw_ref apply(expander *e, fw_op op, fw_dtype dtype, fw_ref x, fw_ref y, fw_ref z) {
    return add_inst(e, (fw_inst){.kind = FW_INST_APPLY,
                                 .op = op,
                                 .dtype = dtype,
                                 .operand_count = (uint32_t)fw_op_describe(op)->arity,
                                 .operands = {x, y, z}});
}

static inline fw_ref unary(expander *e, fw_op op, fw_ref x) {
    return apply(e, op, type_of(e, x), x, 0, 0);
}

static inline fw_ref cast(expander *e, fw_ref x, fw_dtype dtype) {
    return type_of(e, x) == dtype ? x : apply(e, FW_OP_CAST, dtype, x, 0, 0);
}

// From a float to the integer with the same bits, or back.
static inline fw_ref bitcast(expander *e, fw_ref x) {
    static const fw_dtype twins[FW_DTYPE_COUNT] = {
        [FW_F32] = FW_I32, [FW_I32] = FW_F32, [FW_F64] = FW_I64, [FW_I64] = FW_F64};
    return apply(e, FW_OP_BITCAST, twins[type_of(e, x)], x, 0, 0);
}

static inline fw_ref binary(expander *e, fw_op op, fw_ref x, fw_ref y) {
    return apply(e, op, fw_is_comparison(op) ? FW_BOOL : type_of(e, x), x, y, 0);
}

static inline fw_ref with(expander *e, fw_op op, fw_ref x, double y) {
    return binary(e, op, x, number(e, x, y));
}

static inline fw_ref add(expander *e, fw_ref x, fw_ref y) {
    return binary(e, FW_OP_ADD, x, y);
}

static inline fw_ref subtract(expander *e, fw_ref x, fw_ref y) {
    return binary(e, FW_OP_SUB, x, y);
}

static inline fw_ref multiply(expander *e, fw_ref x, fw_ref y) {
    return binary(e, FW_OP_MUL, x, y);
}

static inline fw_ref divide(expander *e, fw_ref x, fw_ref y) {
    return binary(e, FW_OP_DIV, x, y);
}

static inline fw_ref negate(expander *e, fw_ref x) {
    return unary(e, FW_OP_NEG, x);
}

static inline fw_ref magnitude(expander *e, fw_ref x) {
    return unary(e, FW_OP_ABS, x);
}

static inline fw_ref taken_from(expander *e, double whole, fw_ref x) {
    return subtract(e, number(e, x, whole), x);
}

static inline fw_ref multiply_add(expander *e, fw_ref x, fw_ref y, fw_ref addend) {
    return apply(e, FW_OP_FMA, type_of(e, x), x, y, addend);
}

static inline fw_ref scale_add(expander *e, fw_ref x, double factor, fw_ref addend) {
    return multiply_add(e, x, number(e, x, factor), addend);
}

// What rounding took from `product`, exactly.
static inline fw_ref product_error(expander *e, fw_ref x, fw_ref y, fw_ref product) {
    return multiply_add(e, x, y, negate(e, product));
}

// The same for a sum whose first term is the larger one, or zero.
static inline fw_ref sum_error(expander *e, fw_ref larger, fw_ref smaller, fw_ref sum) {
    return add(e, subtract(e, larger, sum), smaller);
}

static inline fw_ref choose(expander *e, fw_ref condition, fw_ref x, fw_ref y) {
    return apply(e, FW_OP_SELECT, type_of(e, x), condition, x, y);
}

static inline fw_ref is_below(expander *e, fw_ref x, double bound) {
    return with(e, FW_OP_LT, x, bound);
}

static inline fw_ref is_above(expander *e, fw_ref x, double bound) {
    return binary(e, FW_OP_LT, number(e, x, bound), x);
}

static inline fw_ref with_sign(expander *e, fw_ref size, fw_ref sign) {
    return binary(e, FW_OP_COPYSIGN, size, sign);
}

static inline fw_ref clamp(expander *e, fw_ref x, double low, double high) {
    return with(e, FW_OP_MIN, with(e, FW_OP_MAX, x, low), high);
}

static inline fw_ref keep_zero(expander *e, fw_ref x, fw_ref result) {
    return choose(e, with(e, FW_OP_EQ, x, 0), x, result);
}

// Adding this rounds a small float to a whole number, and leaves that in the low bits of the sum.
static inline double shifter(const expander *e, fw_ref like) {
    return ldexp(1.5, fraction_bits(e, like));
}

// These two are for whole numbers below 2^51, between i64 and f64.
static inline fw_ref small_to_double(expander *e, fw_ref x) {
    fw_ref shift = constant(e, FW_F64, (fw_scalar){.real = 0x1.8p52});
    return subtract(e, bitcast(e, add(e, x, bitcast(e, shift))), shift);
}

static inline fw_ref small_to_long(expander *e, fw_ref x) {
    fw_ref shift = number(e, x, 0x1.8p52);
    return subtract(e, bitcast(e, add(e, x, shift)), bitcast(e, shift));
}

// The model's value: `usual` in most lanes, and what C computes in those that are marked.
fw_ref fw_unless_rare(expander *e, fw_ref is_rare, fw_ref usual);

fw_ref fw_polynomial(expander *e, fw_ref x, const double *coefficients, size_t count);

#define POLYNOMIAL(e, x, ...) \
    fw_polynomial(e, x, (const double[]){__VA_ARGS__}, FW_COUNT(((const double[]){__VA_ARGS__})))

// What the nearest f64 lacks of ln(2).
#define LN2_LOW 0x1.abc9e3b39803fp-56

#endif
