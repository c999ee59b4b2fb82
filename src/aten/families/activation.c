// Activation functions and their gradients. A gradient's first argument is that of the result.
#include "aten/families/common.h"

static fw_value lower_relu(fw_lowering *l) {
    fw_value x = operand(l, 0);
    return zero_where(l, is_negative(l, x), x);
}

// Takes the gradient or the input, then the input, the threshold, and the replacement if there is one.
static fw_value lower_threshold(fw_lowering *l) {
    uint32_t input = (uint32_t)l->detail;
    fw_value x = exactly(l, input, l->out->dtype);
    return where(l, at_most(l, x, operand(l, input + 1)), input ? number(l, x, 0) : operand(l, 2),
                 operand(l, 0));
}

static fw_value lower_leaky_relu(fw_lowering *l) {
    uint32_t input = (uint32_t)l->detail;
    return where(l, is_positive(l, operand(l, input)), operand(l, 0),
                 multiply(l, operand(l, 0), operand(l, input + 1)));
}

static fw_value lower_hardtanh_backward(fw_lowering *l) {
    fw_value x = exactly(l, 1, l->out->dtype);
    return zero_where(l, either(l, at_most(l, x, operand(l, 2)), at_most(l, operand(l, 3), x)),
                      operand(l, 0));
}

static fw_value lower_sigmoid(fw_lowering *l) {
    return fw_sigmoid(l, operand(l, 0));
}

static fw_value lower_sigmoid_backward(fw_lowering *l) {
    return multiply(l, multiply(l, operand(l, 0), one_minus(l, operand(l, 1))), operand(l, 1));
}

static fw_value lower_tanh_backward(fw_lowering *l) {
    return multiply(l, operand(l, 0), one_minus(l, square(l, operand(l, 1))));
}

static fw_value lower_silu(fw_lowering *l) {
    fw_value x = operand(l, 0);
    return divide(l, x, plus(l, unary(l, FW_OP_EXP, negate(l, x)), 1));
}

static fw_value lower_silu_backward(fw_lowering *l) {
    fw_value x = operand(l, 1);
    fw_value gate = fw_sigmoid(l, x);
    return multiply(l, multiply(l, operand(l, 0), gate), plus(l, multiply(l, x, one_minus(l, gate)), 1));
}

// Twice the share of x that passes, less one.
static fw_value gelu_gate(fw_lowering *l, fw_value x, bool is_tanh) {
    if (!is_tanh) {
        return unary(l, FW_OP_ERF, times(l, x, M_SQRT1_2));
    }
    return unary(l, FW_OP_TANH,
                 times(l, add(l, x, times(l, multiply(l, square(l, x), x), FW_GELU_CUBIC)), FW_GELU_SCALE));
}

static fw_value lower_gelu(fw_lowering *l) {
    fw_value x = operand(l, 0);
    return multiply(l, times(l, x, 0.5), plus(l, gelu_gate(l, x, fw_arg_is_text(l, 1, "tanh")), 1));
}

static fw_value lower_gelu_backward(fw_lowering *l) {
    fw_value x = operand(l, 1);
    bool is_tanh = fw_arg_is_text(l, 2, "tanh");
    fw_value gate = gelu_gate(l, x, is_tanh);
    fw_value density = is_tanh ? multiply(l, one_minus(l, square(l, gate)),
                                          plus(l, times(l, square(l, x), 3 * FW_GELU_CUBIC), 1))
                               : unary(l, FW_OP_EXP, times(l, square(l, x), -0.5));
    fw_value slope = add(l, plus(l, gate, 1), multiply(l, times(l, x, FW_GELU_SCALE), density));
    return multiply(l, operand(l, 0), times(l, slope, 0.5));
}

static fw_value lower_elu(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_value below = multiply(l, unary(l, FW_OP_EXPM1, multiply(l, x, operand(l, 3))), operand(l, 1));
    return multiply(l, where(l, is_positive(l, x), x, below), operand(l, 2));
}

static fw_value lower_softplus(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_value steep = multiply(l, x, operand(l, 1));
    return where(l, less(l, operand(l, 2), steep), x,
                 divide(l, unary(l, FW_OP_LOG1P, unary(l, FW_OP_EXP, steep)), operand(l, 1)));
}

static fw_value lower_hard_gate(fw_lowering *l) {
    fw_value x = operand(l, 0);
    fw_value gate = clamp(l, plus(l, x, 3), number(l, x, 0), number(l, x, 6));
    return divide(l, l->detail ? multiply(l, x, gate) : gate, number(l, x, 6));
}

const fw_rule fw_activation_rules[] = {
    {"relu.default", lower_relu, 0, NULL},
    {"threshold.default", lower_threshold, 0, NULL},
    {"threshold_backward.default", lower_threshold, 1, NULL},
    {"leaky_relu.default", lower_leaky_relu, 0, NULL},
    {"leaky_relu_backward.default", lower_leaky_relu, 1, NULL},
    {"hardtanh_backward.default", lower_hardtanh_backward, 0, NULL},
    {"sigmoid.default", lower_sigmoid, 0, NULL},
    {"sigmoid_backward.default", lower_sigmoid_backward, 0, NULL},
    {"tanh_backward.default", lower_tanh_backward, 0, NULL},
    {"silu.default", lower_silu, 0, NULL},
    {"silu_backward.default", lower_silu_backward, 0, NULL},
    {"gelu.default", lower_gelu, 0, NULL},
    {"gelu_backward.default", lower_gelu_backward, 0, NULL},
    {"elu.default", lower_elu, 0, NULL},
    {"softplus.default", lower_softplus, 0, NULL},
    {"hardsigmoid.default", lower_hard_gate, false, NULL},
    {"hardswish.default", lower_hard_gate, true, NULL},
    {0},
};
