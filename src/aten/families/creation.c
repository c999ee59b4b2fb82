// New tensors, and copies. Eager's account of the result already has the type, device and strides.
#include "aten/families/common.h"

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

static fw_value lower_bitcast(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    fw_dtype from = dtype_of(l, x);
    fw_dtype to = l->out->dtype;
    bool keeps_bits = from == to || (fw_is_integer(from) && fw_is_integer(to));
    if (fw_dtype_bytes(from) != fw_dtype_bytes(to) || (!keeps_bits && fw_dtype_bytes(to) < 4)) {
        fw_decline(l, "it reinterprets bytes as a type that has other registers");
    }
    return keeps_bits ? x : fw_bitcast(l->graph, x, to);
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

static fw_value lower_eye(fw_lowering *l) {
    return equal(l, fw_position_along(l, l->out->sizes, 0), fw_position_along(l, l->out->sizes, 1));
}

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
    {"arange.default", lower_arange, 1, NULL},
    {"arange.start", lower_arange, 2, NULL},
    {"arange.start_step", lower_arange, 3, NULL},
    {"eye.default eye.m", lower_eye, 0, NULL},
    {0},
};
