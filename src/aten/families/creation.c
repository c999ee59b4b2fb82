// New tensors, and copies. Eager's account of the result already has the type, device and strides.
#include "aten/families/common.h"
#include "graph/bits.h"

static fw_value lower_empty(fw_lowering *l) {
    return fw_undefined(l->graph, l->out->dtype, l->device, l->out->sizes);
}

static fw_value lower_constant(fw_lowering *l) {
    return fw_constant(l->graph, FW_I64, l->device, FW_SCALAR_SHAPE, (fw_scalar){.integer = l->detail});
}

// The detail is the position of the source. A conversion that the user asks for always rounds.
static fw_value lower_copy(fw_lowering *l) {
    const fw_arg *source = fw_arg_at(l, (uint32_t)l->detail);
    fw_value x =
        source->kind == FW_ARG_TENSOR ? fw_item_tensor(l, source) : fw_item_as(l, source, l->out->dtype);
    if (fw_is_half(dtype_of(l, x)) && !fw_is_float(l->out->dtype)) {
        x = fw_rounded_to(l, fw_widen(l->graph, x), dtype_of(l, x));
    }
    return fw_cast(l->graph, x, l->out->dtype);
}

// Neighbouring bytes as one element of two or four, as the scales lie in the blocks of a GGUF weight.
static fw_value join_bytes(fw_lowering *l, fw_value bytes) {
    fw_dims shape = l->out->sizes;
    fw_dims index = fw_dims_index(l->algebra, shape);
    int count = fw_dtype_bytes(l->out->dtype);
    fw_expr first = fw_expr_mul(l->algebra, index.at[shape.rank - 1], fw_expr_int(l->algebra, count));
    fw_value bits = FW_NONE;
    for (int n = 0; n < count; n++) {
        fw_dims map = fw_dims_with(index, shape.rank - 1, fw_expr_offset(l->algebra, first, n));
        fw_value byte = fw_with_integer(l->graph, FW_OP_SHL,
                                        fw_widen(l->graph, fw_view(l->graph, bytes, shape, map)), 8 * n);
        bits = n ? binary(l, FW_OP_OR, bits, byte) : byte;
    }
    switch (l->out->dtype) {
    case FW_F16: return fw_from_f16_bits(l->graph, bits);
    case FW_BF16: return fw_bitcast(l->graph, fw_with_integer(l->graph, FW_OP_SHL, bits, 16), FW_F32);
    case FW_F32: return fw_bitcast(l->graph, bits, FW_F32);
    default: return fw_cast(l->graph, bits, l->out->dtype);
    }
}

// The other way round, as compressed-tensors takes its words apart.
static fw_value split_word(fw_lowering *l, fw_value words) {
    fw_dims shape = l->out->sizes;
    fw_dims index = fw_dims_index(l->algebra, shape);
    fw_expr count = fw_expr_int(l->algebra, fw_dtype_bytes(dtype_of(l, words)));
    fw_expr byte = index.at[shape.rank - 1];
    fw_dims map = fw_dims_with(index, shape.rank - 1, fw_expr_div(l->algebra, byte, count));
    fw_value word = fw_widen(l->graph, fw_view(l->graph, words, shape, map));
    fw_value shift = positions(l, shape, fw_expr_scale(l->algebra, fw_expr_mod(l->algebra, byte, count), 8));
    return fw_cast(l->graph, binary(l, FW_OP_SHR, word, fw_cast(l->graph, shift, dtype_of(l, word))),
                   l->out->dtype);
}

static fw_value lower_bitcast(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    fw_dtype from = dtype_of(l, x);
    fw_dtype to = l->out->dtype;
    if (from == FW_U8 && (fw_dtype_bytes(to) == 2 || fw_dtype_bytes(to) == 4)) {
        return join_bytes(l, x);
    }
    if (fw_is_integer(from) && fw_dtype_bytes(from) > 1 && (to == FW_U8 || to == FW_I8)) {
        return split_word(l, x);
    }
    bool keeps_bits = from == to || (fw_is_integer(from) && fw_is_integer(to));
    if (fw_dtype_bytes(from) != fw_dtype_bytes(to) || (!keeps_bits && fw_dtype_bytes(to) < 4)) {
        fw_decline(l, "it reinterprets bytes as a type that has other registers");
    }
    return keeps_bits ? x : fw_bitcast(l->graph, x, to);
}

// A short vector of integers that the program has spelled out, such as the shifts that unpack a weight.
static fw_value lower_literal(fw_lowering *l) {
    const fw_arg *list = fw_arg_at(l, 0);
    fw_value places = fw_position_along(l, l->out->sizes, 0);
    fw_value vector = FW_NONE;
    for (uint32_t n = 0; n < list->count; n++) {
        fw_value item = fw_item_as(l, &list->items[n], l->out->dtype);
        vector = n ? where(l, equal(l, places, number(l, places, n)), item, vector) : item;
    }
    return vector;
}

// The operand has the bytes of a tensor of float8_e4m3fn.
static fw_value lower_from_e4m3(fw_lowering *l) {
    return fw_from_e4m3_bits(l->graph, fw_arg_wide(l, 0));
}

// The detail counts the arguments among the start, the end and the step.
static fw_value lower_arange(fw_lowering *l) {
    fw_value steps = fw_position_along(l, l->out->sizes, 0);
    if (l->detail == 1) {
        return fw_cast(l->graph, steps, l->out->dtype);
    }
    bool has_step = l->detail == 3;
    if (fw_is_float(l->out->dtype)) {
        steps = fw_cast(l->graph, steps, FW_F64);
        steps =
            add(l, has_step ? multiply(l, steps, fw_arg_as(l, 2, FW_F64)) : steps, fw_arg_as(l, 0, FW_F64));
        return fw_cast(l->graph, steps, l->out->dtype);
    }
    fw_expr place = fw_dims_index(l->algebra, l->out->sizes).at[0];
    place = has_step ? fw_expr_mul(l->algebra, place, fw_arg_size(l, 2)) : place;
    return positions(l, l->out->sizes, fw_expr_add(l->algebra, place, fw_arg_size(l, 0)));
}

// Each half counts from its own end, so that both ends are exact. With the detail, these are exponents.
static fw_value lower_linspace(fw_lowering *l) {
    fw_dtype dtype = fw_is_float(l->out->dtype) ? FW_F64 : l->eager->whole_linspace_type;
    fw_value ends[2];
    for (uint32_t n = 0; n < 2; n++) {
        ends[n] = fw_cast(l->graph, exactly(l, n, l->out->dtype), dtype);
    }
    fw_value place = fw_cast(l->graph, fw_position_along(l, l->out->sizes, 0), dtype);
    fw_value last = plus(l, fw_size(l->graph, place, l->out->sizes.at[0]), -1);
    fw_value step = divide(l, subtract(l, ends[1], ends[0]), last);
    fw_value x =
        where(l, less(l, plus(l, times(l, place, 2), 0.5), last), fw_fma(l->graph, step, place, ends[0]),
              fw_fma(l->graph, step, subtract(l, place, last), ends[1]));
    x = where(l, is_zero(l, last), fw_cast(l->graph, fw_arg_as(l, 0, FW_F64), dtype),
              where(l, is_zero(l, place), ends[0], x));
    return fw_cast(l->graph, l->detail ? binary(l, FW_OP_POW, fw_arg_as(l, 3, FW_F64), x) : x, l->out->dtype);
}

static fw_value lower_eye(fw_lowering *l) {
    return equal(l, fw_position_along(l, l->out->sizes, 0), fw_position_along(l, l->out->sizes, 1));
}

// The row and the column of the element at each `place` in a lower triangle, all in f64. Its rows grow by one
// element each until they are full, so a place within those is a quadratic function of the row.
static void locate_in_triangle(fw_lowering *l, fw_value place, fw_value width, fw_value offset,
                               fw_value *found) {
    fw_value zero = number(l, place, 0);
    fw_value first = binary(l, FW_OP_MIN, width, plus(l, binary(l, FW_OP_MAX, offset, zero), 1));
    fw_value slope = plus(l, times(l, first, 2), -1);
    fw_value root = unary(l, FW_OP_SQRT, fw_fma(l->graph, slope, slope, times(l, place, 8)));
    fw_value growing = subtract(l, width, first);
    fw_value row =
        binary(l, FW_OP_MIN, unary(l, FW_OP_FLOOR, times(l, subtract(l, root, slope), 0.5)), growing);
    fw_value rest = subtract(l, place, times(l, multiply(l, add(l, slope, row), row), 0.5));
    fw_value full = unary(l, FW_OP_FLOOR, divide(l, rest, width));
    found[0] = subtract(l, add(l, row, full), binary(l, FW_OP_MIN, offset, zero));
    found[1] = subtract(l, rest, multiply(l, full, width));
}

// The detail tells the upper triangle, which is a lower one that is turned round.
static fw_value lower_triangle_indices(fw_lowering *l) {
    fw_dims shape = fw_dims_with(l->out->sizes, 0, FW_ONE);
    fw_value place = fw_cast(l->graph, fw_position_along(l, shape, 1), FW_F64);
    fw_value sides[] = {fw_arg_as(l, 0, FW_F64), fw_arg_as(l, 1, FW_F64)};
    fw_value offset = fw_arg_as(l, 2, FW_F64);
    if (l->detail) {
        place = subtract(l, plus(l, fw_size(l->graph, place, shape.at[1]), -1), place);
        offset = subtract(l, subtract(l, sides[1], sides[0]), offset);
    }
    fw_value found[2];
    locate_in_triangle(l, place, sides[1], offset, found);
    for (int n = 0; n < 2 && l->detail; n++) {
        found[n] = subtract(l, plus(l, sides[n], -1), found[n]);
    }
    return fw_cast(l->graph, fw_select_pieces(l->graph, found, 2, l->out->sizes, 0), FW_I64);
}

// ATen only counts, where each element here takes a square root.
static void offer_triangle_indices(fw_lowering *l) {
    fw_offer_guarded(l);
    l->choice.slow_elements = fw_dims_product(l->algebra, l->out->sizes);
}

#define WITH_ANY_ENDS(name) \
    name ".default " name ".Tensor_Tensor " name ".Tensor_Scalar " name ".Scalar_Tensor"

const fw_rule fw_creation_rules[] = {
    {"empty.memory_format empty_like.default empty_strided.default empty_permuted.default new_empty.default "
     "new_empty_strided.default",
     lower_empty, 0, NULL},
    {"zeros.default zeros_like.default new_zeros.default zero.default _efficientzerotensor.default",
     lower_constant, 0, NULL},
    {"ones.default ones_like.default new_ones.default", lower_constant, 1, NULL},
    {"clone.default _to_copy.default lift_fresh_copy.default alias_copy.default detach_copy.default "
     "scalar_tensor.default",
     lower_copy, 0, NULL},
    {"copy.default full.default full_like.default fill.Scalar fill.Tensor", lower_copy, 1, NULL},
    {"new_full.default", lower_copy, 2, NULL},
    {"view.dtype", lower_bitcast, 0, NULL},
    {"fatwood.literal.default", lower_literal, 0, NULL},
    {"fatwood.from_e4m3.default", lower_from_e4m3, 0, NULL},
    {"arange.default", lower_arange, 1, NULL},
    {"arange.start", lower_arange, 2, NULL},
    {"arange.start_step", lower_arange, 3, NULL},
    {WITH_ANY_ENDS("linspace"), lower_linspace, false, NULL},
    {WITH_ANY_ENDS("logspace"), lower_linspace, true, NULL},
    {"eye.default eye.m", lower_eye, 0, NULL},
    {"tril_indices.default", lower_triangle_indices, false, offer_triangle_indices},
    {"triu_indices.default", lower_triangle_indices, true, offer_triangle_indices},
    {0},
};
