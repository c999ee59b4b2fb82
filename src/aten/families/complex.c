// Complex numbers as pairs of reals. Each lowering takes its operands apart, works on the real and the
// imaginary parts with real arithmetic, and interleaves the two again. All of that is pointwise, and so it
// fuses.
#include "aten/families/common.h"

typedef struct {
    fw_value re, im;
} pair;

static fw_dims without_parts(fw_dims shape) {
    return fw_dims_remove(shape, shape.rank - 1);
}

static bool is_complex_number(const fw_arg *item) {
    return item->kind == FW_ARG_LIST && item->count == 2 && item->items[0].kind == FW_ARG_FLOAT;
}

// A tensor or a number, which may be real.
static pair item_as(fw_lowering *l, const fw_arg *item, fw_dtype dtype) {
    if (is_complex_number(item)) {
        fw_value re = fw_item_as(l, &item->items[0], dtype);
        return (pair){re, fw_item_as(l, &item->items[1], dtype)};
    }
    fw_value whole = fw_item_as(l, item, dtype);
    if (item->kind != FW_ARG_TENSOR || !fw_tensor_meta(l->trace, item->tensor)->is_complex) {
        return (pair){whole, fw_zeros(l, whole, shape_of(l, whole))};
    }
    fw_dims shape = without_parts(shape_of(l, whole));
    fw_dims index = fw_dims_index(l->algebra, shape);
    fw_value re = fw_view(l->graph, whole, shape, fw_dims_append(l->algebra, index, FW_ZERO));
    fw_value im = fw_view(l->graph, whole, shape, fw_dims_append(l->algebra, index, FW_ONE));
    return (pair){re, fw_tensor_meta(l->trace, item->tensor)->is_conjugate ? negate(l, im) : im};
}

static pair parts(fw_lowering *l, uint32_t position) {
    if (!fw_is_float(l->out->dtype)) {
        fw_decline(l, "it makes integers of complex numbers");
    }
    return item_as(l, fw_arg_at(l, position), l->out->dtype);
}

static fw_value interleaved(fw_lowering *l, pair z, fw_dims shape) {
    fw_value pieces[] = {z.re, z.im};
    for (size_t n = 0; n < FW_COUNT(pieces); n++) {
        pieces[n] = fw_reshape(l->graph, fw_broadcast(l->graph, pieces[n], without_parts(shape)),
                               fw_dims_with(shape, shape.rank - 1, FW_ONE));
    }
    return fw_select_pieces(l->graph, pieces, FW_COUNT(pieces), shape, shape.rank - 1);
}

// The result. A real one drops the imaginary part, as a conversion does.
static fw_value joined(fw_lowering *l, pair z) {
    return !l->out->is_complex
               ? z.re
               : interleaved(l, (pair){z.re, l->out->is_conjugate ? negate(l, z.im) : z.im}, l->out->sizes);
}

// Whether an argument lies in memory as the result does, so that it need not be taken apart.
static bool is_like_the_result(fw_lowering *l, uint32_t position) {
    const fw_meta *meta = fw_arg_at(l, position)->kind == FW_ARG_TENSOR ? fw_arg_meta(l, position) : NULL;
    return meta && meta->is_complex && !meta->is_conjugate && l->out->is_complex && !l->out->is_conjugate;
}

// In what follows, each product is a statement, so that the order of nodes does not depend on the C compiler.
static pair scaled(fw_lowering *l, pair z, fw_value factor) {
    fw_value re = multiply(l, z.re, factor);
    return (pair){re, multiply(l, z.im, factor)};
}

static pair product(fw_lowering *l, pair x, pair y) {
    pair straight = scaled(l, x, y.re);
    pair crossed = scaled(l, x, y.im);
    fw_value re = subtract(l, straight.re, crossed.im);
    return (pair){re, add(l, straight.im, crossed.re)};
}

static pair chosen(fw_lowering *l, fw_value condition, pair x, pair y) {
    fw_value re = where(l, condition, x.re, y.re);
    return (pair){re, where(l, condition, x.im, y.im)};
}

// Smith's method, as in eager: no square is taken, which could overflow.
static pair quotient(fw_lowering *l, pair x, pair y) {
    fw_value height = unary(l, FW_OP_ABS, y.im);
    fw_value is_wide = at_most(l, height, unary(l, FW_OP_ABS, y.re));
    pair sides = chosen(l, is_wide, y, (pair){y.im, y.re});
    fw_value ratio = zero_where(l, is_zero(l, sides.im), divide(l, sides.im, sides.re));
    fw_value one = number(l, ratio, 1);
    pair turn = chosen(l, is_wide, (pair){one, ratio}, (pair){ratio, one});
    pair turned = product(l, x, (pair){turn.re, negate(l, turn.im)});
    fw_value length = add(l, sides.re, multiply(l, sides.im, ratio));
    fw_value re = divide(l, turned.re, length);
    return (pair){re, divide(l, turned.im, length)};
}

static pair on_circle(fw_lowering *l, fw_value radius, fw_value angle) {
    fw_value cosine = unary(l, FW_OP_COS, angle);
    return scaled(l, (pair){cosine, unary(l, FW_OP_SIN, angle)}, radius);
}

// The detail is the position of the value.
static fw_value lower_copy(fw_lowering *l) {
    return joined(l, parts(l, (uint32_t)l->detail));
}

// The detail is the value.
static fw_value lower_constant(fw_lowering *l) {
    fw_value zero = fw_constant(l->graph, l->out->dtype, l->device, FW_SCALAR_SHAPE, (fw_scalar){0});
    return l->out->is_complex
               ? joined(l, (pair){number(l, zero, l->detail), zero})
               : fw_cast(l->graph, positions(l, FW_SCALAR_SHAPE, fw_expr_int(l->algebra, l->detail)),
                         l->out->dtype);
}

static fw_value lower_complex(fw_lowering *l) {
    fw_value re = operand(l, 0);
    return joined(l, (pair){re, operand(l, 1)});
}

static fw_value lower_polar(fw_lowering *l) {
    fw_value radius = operand(l, 0);
    return joined(l, on_circle(l, radius, operand(l, 1)));
}

enum { ADD, SUBTRACT, SUBTRACT_FROM };

static fw_value lower_sum_of_two(fw_lowering *l) {
    bool is_swapped = l->detail == SUBTRACT_FROM;
    fw_op op = l->detail == ADD ? FW_OP_ADD : FW_OP_SUB;
    if (is_like_the_result(l, 0) && is_like_the_result(l, 1) && fw_arg_equals(l, 2, 1)) {
        fw_value left = operand(l, is_swapped);
        return binary(l, op, left, operand(l, !is_swapped));
    }
    pair x = parts(l, is_swapped);
    pair y = parts(l, !is_swapped);
    y = fw_arg_equals(l, 2, 1) ? y : product(l, y, parts(l, 2));
    fw_value re = binary(l, op, x.re, y.re);
    return joined(l, (pair){re, binary(l, op, x.im, y.im)});
}

// Each element of the result takes two multiplications: of the same element of x, and of its neighbour.
static fw_value product_of_whole(fw_lowering *l, fw_value x, pair y) {
    fw_dims shape = shape_of(l, x);
    fw_dims index = fw_dims_index(l->algebra, shape);
    index.at[shape.rank - 1] = fw_expr_sub(l->algebra, FW_ONE, index.at[shape.rank - 1]);
    fw_dims sizes = shape_of(l, y.re);
    fw_value straight = multiply(l, x, fw_reshape(l->graph, y.re, fw_dims_append(l->algebra, sizes, FW_ONE)));
    fw_value signs = interleaved(l, (pair){negate(l, y.im), y.im},
                                 fw_dims_append(l->algebra, sizes, shape.at[shape.rank - 1]));
    return add(l, straight, multiply(l, fw_view(l->graph, x, shape, index), signs));
}

// The detail tells a division.
static fw_value lower_product(fw_lowering *l) {
    if (!l->detail && is_like_the_result(l, 0)) {
        fw_value whole = operand(l, 0);
        return product_of_whole(l, whole, parts(l, 1));
    }
    pair x = parts(l, 0);
    return joined(l, (l->detail ? quotient : product)(l, x, parts(l, 1)));
}

static fw_value lower_reciprocal(fw_lowering *l) {
    pair z = parts(l, 0);
    fw_value one = number(l, z.re, 1);
    return joined(l, quotient(l, (pair){one, number(l, one, 0)}, z));
}

static fw_value lower_square(fw_lowering *l) {
    if (!fw_arg_equals(l, 1, 2) && !fw_arg_equals(l, 1, 1)) {
        fw_decline(l, "it raises complex numbers to a power other than 1 or 2");
    }
    pair z = parts(l, 0);
    return joined(l, fw_arg_equals(l, 1, 1) ? z : product(l, z, z));
}

static fw_value lower_conjugate(fw_lowering *l) {
    pair z = parts(l, 0);
    return joined(l, (pair){z.re, negate(l, z.im)});
}

static fw_value lower_exp(fw_lowering *l) {
    pair z = parts(l, 0);
    pair power = on_circle(l, unary(l, FW_OP_EXP, z.re), z.im);
    return joined(l, (pair){power.re, where(l, is_zero(l, z.im), z.im, power.im)});
}

// The detail is a function of the imaginary and the real part.
static fw_value lower_measure(fw_lowering *l) {
    pair z = parts(l, 0);
    return binary(l, (fw_op)l->detail, z.im, z.re);
}

static fw_value lower_direction(fw_lowering *l) {
    pair z = parts(l, 0);
    fw_value length = binary(l, FW_OP_HYPOT, z.im, z.re);
    fw_value divisor = where(l, is_zero(l, length), number(l, length, 1), length);
    fw_value re = divide(l, z.re, divisor);
    return joined(l, (pair){re, divide(l, z.im, divisor)});
}

// The detail tells `ne`.
static fw_value lower_equality(fw_lowering *l) {
    const fw_meta *meta = fw_arg_meta(l, 0);
    if (l->out->is_complex) {
        fw_decline(l, "it compares complex numbers in place");
    }
    pair x = item_as(l, fw_arg_at(l, 0), meta->dtype);
    pair y = item_as(l, fw_arg_at(l, 1), meta->dtype);
    fw_value has_same_re = equal(l, x.re, y.re);
    fw_value is_same = both(l, has_same_re, equal(l, x.im, y.im));
    return l->detail ? unary(l, FW_OP_NOT, is_same) : is_same;
}

static fw_meta meta_of_part(fw_lowering *l, fw_dims shape) {
    return (fw_meta){.dtype = l->out->dtype,
                     .device = l->device,
                     .sizes = shape,
                     .strides = fw_dense_strides(l->algebra, shape, fw_row_major()),
                     .offset = FW_ZERO};
}

// An argument, or a list of them, with only its real or only its imaginary part.
static fw_arg part_of(fw_lowering *l, const fw_arg *item, bool is_imaginary) {
    if (item->kind == FW_ARG_LIST && !is_complex_number(item)) {
        fw_arg *items = FW_NEW(l->graph->context, fw_arg, item->count);
        for (uint32_t n = 0; n < item->count; n++) {
            items[n] = part_of(l, &item->items[n], is_imaginary);
        }
        return (fw_arg){.kind = FW_ARG_LIST, .count = item->count, .items = items};
    }
    pair z = item_as(l, item, l->out->dtype);
    fw_value part = is_imaginary ? z.im : z.re;
    fw_meta meta = meta_of_part(l, shape_of(l, part));
    return (fw_arg){.kind = FW_ARG_TENSOR, .tensor = fw_new_tensor(l->trace, &meta, part)};
}

// An operator that only moves or adds its elements does so to each part alone. The detail has a bit for each
// argument that holds such elements. The others are dimensions, indices and masks.
static fw_value lower_each_part(fw_lowering *l) {
    if (!l->out->is_complex) {
        fw_decline(l, "it converts complex numbers on the way");
    }
    fw_meta out = meta_of_part(l, without_parts(l->out->sizes));
    fw_value results[2];
    for (size_t part = 0; part < FW_COUNT(results); part++) {
        fw_arg *args = fw_duplicate(l->graph->context, l->args, l->arg_count, sizeof *args);
        for (uint32_t n = 0; n < l->arg_count; n++) {
            args[n] = l->detail >> n & 1 ? part_of(l, &args[n], part) : args[n];
        }
        results[part] = fw_lower_as(l, l->name, args, l->arg_count, &out);
    }
    return joined(l, (pair){results[0], results[1]});
}

// For work so cheap that taking the pairs apart is most of it.
static void offer(fw_lowering *l) {
    l->choice.kind = FW_CHOICE_COMPLEX;
    l->choice.length = fw_dims_product(l->algebra, l->out->sizes);
    fw_offer(l, FW_FORM_PLAIN);
    fw_offer(l, FW_FORM_LIBRARY);
}

static bool has_rows_of_pairs(fw_lowering *l, const fw_meta *meta) {
    enum { SHORTEST_ROW = 16 };
    int last = meta->sizes.rank - 2;
    return meta->is_complex && meta->dtype == l->out->dtype && last >= 0 &&
           meta->strides.at[last] == fw_expr_int(l->algebra, 2) &&
           fw_expr_hint(l->algebra, meta->sizes.at[last]) >= SHORTEST_ROW;
}

// For a sum or a product of two operands.
static void offer_simple(fw_lowering *l) {
    offer(l);
    l->choice.is_in_rows = has_rows_of_pairs(l, l->out);
    for (uint32_t n = 0; n < 2; n++) {
        l->choice.is_in_rows &=
            fw_arg_at(l, n)->kind != FW_ARG_TENSOR || has_rows_of_pairs(l, fw_arg_meta(l, n));
    }
}

// Spreading real numbers out into pairs takes a gather.
static void offer_conversion(fw_lowering *l) {
    fw_offer_guarded(l);
    l->choice.slow_elements =
        fw_arg_meta(l, 0)->is_complex ? FW_ZERO : fw_dims_product(l->algebra, l->out->sizes);
}

#define OF(name) "complex:" name " "
#define WITH_ANY(name) OF(name ".Tensor") OF(name ".Scalar")

const fw_rule fw_complex_rules[] = {
    {OF("clone.default") OF("lift_fresh_copy.default") OF("scalar_tensor.default"), lower_copy, 0, NULL},
    {OF("_to_copy.default"), lower_copy, 0, offer_conversion},
    {OF("copy.default") OF("full.default") WITH_ANY("fill"), lower_copy, 1, NULL},
    {OF("zeros.default") OF("zeros_like.default") OF("new_zeros.default") OF("zero.default")
         OF("empty.memory_format") OF("empty_like.default") OF("new_empty.default")
             OF("empty_strided.default") OF("new_empty_strided.default"),
     lower_constant, 0, NULL},
    {OF("ones.default") OF("ones_like.default") OF("new_ones.default"), lower_constant, 1, NULL},
    {OF("complex.default"), lower_complex, 0, offer},
    {OF("polar.default"), lower_polar, 0, NULL},
    {WITH_ANY("add"), lower_sum_of_two, ADD, offer_simple},
    {WITH_ANY("sub"), lower_sum_of_two, SUBTRACT, offer_simple},
    {WITH_ANY("rsub"), lower_sum_of_two, SUBTRACT_FROM, offer_simple},
    {WITH_ANY("mul"), lower_product, false, offer_simple},
    {WITH_ANY("div"), lower_product, true, offer},
    {OF("reciprocal.default"), lower_reciprocal, 0, offer},
    {OF("pow.Tensor_Scalar"), lower_square, 0, offer},
    {OF("_conj_physical.default"), lower_conjugate, 0, offer},
    {OF("exp.default"), lower_exp, 0, NULL},
    {OF("abs.default"), lower_measure, FW_OP_HYPOT, NULL},
    {OF("angle.default"), lower_measure, FW_OP_ATAN2, NULL},
    {OF("sgn.default"), lower_direction, 0, NULL},
    {OF("eq.Scalar"), lower_equality, false, offer},
    {OF("ne.Scalar"), lower_equality, true, offer},
    {OF("neg.default") OF("cat.default") OF("stack.default") OF("repeat.default") OF("flip.default")
         OF("roll.default") OF("index.Tensor") OF("index_select.default") OF("gather.default")
             OF("embedding.default") OF("sum.default") OF("sum.dim_IntList") OF("mean.default") OF("mean.dim")
                 OF("slice_backward.default") OF("select_backward.default"),
     lower_each_part, 1 << 0, offer},
    {OF("slice_scatter.default") OF("select_scatter.default"), lower_each_part, 1 << 0 | 1 << 1, offer},
    {OF("constant_pad_nd.default") OF("index_put.default") WITH_ANY("masked_fill"), lower_each_part,
     1 << 0 | 1 << 2, offer},
    {OF("index_add.default"), lower_each_part, 1 << 0 | 1 << 3, offer},
    {OF("where.self"), lower_each_part, 1 << 1 | 1 << 2, offer},
    {0},
};
