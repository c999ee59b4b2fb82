// The operators of PyTorch's fused optimizers and of its scaler of gradients. Each takes lists with a tensor
// for each weight, and its results are the new values of the lists that it writes, one list after another.
#include "aten/families/common.h"

enum { WEIGHTS, GRADIENTS }; // The first two arguments of every optimizer.

// The update of one weight, and the positions of the arguments that every optimizer has.
typedef struct {
    fw_lowering *l;
    uint32_t n;
    uint32_t maximize, grad_scale, found_inf;
} update;

static uint32_t length_of(const fw_lowering *l, uint32_t list) {
    return l->args[list].count;
}

// ATen pairs the elements of its tensors by their places in memory, whatever their strides say.
static void require_one_layout(fw_lowering *l, uint32_t lists) {
    for (uint32_t list = 0; list < lists; list++) {
        for (uint32_t n = 0; n < length_of(l, list); n++) {
            const fw_meta *weight = fw_tensor_meta(l->trace, l->args[WEIGHTS].items[n].tensor);
            const fw_meta *other = fw_tensor_meta(l->trace, l->args[list].items[n].tensor);
            bool is_alike = fw_dims_equal(weight->sizes, other->sizes) && other->device == l->device;
            for (int dim = 0; is_alike && dim < weight->sizes.rank; dim++) {
                is_alike =
                    weight->sizes.at[dim] == FW_ONE || weight->strides.at[dim] == other->strides.at[dim];
            }
            if (!is_alike) {
                fw_decline(l, "a weight and its gradient or state are laid out differently");
            }
        }
    }
}

static fw_value stored_item(const update *u, uint32_t list) {
    return fw_item_tensor(u->l, &u->l->args[list].items[u->n]);
}

// In the type that the weight is updated in.
static fw_value item(const update *u, uint32_t list) {
    fw_dtype dtype = dtype_of(u->l, fw_widen(u->l->graph, stored_item(u, WEIGHTS)));
    return fw_cast(u->l->graph, stored_item(u, list), dtype);
}

// A number, or a tensor with one element. Such are worked out in float64, as Python's would be.
static fw_value setting(fw_lowering *l, uint32_t position) {
    return fw_reshape(l->graph, fw_arg_as(l, position, FW_F64), FW_SCALAR_SHAPE);
}

static fw_value count_of_steps(const update *u, uint32_t list) {
    return fw_reshape(u->l->graph, fw_cast(u->l->graph, stored_item(u, list), FW_F64), FW_SCALAR_SHAPE);
}

static fw_value like(fw_lowering *l, fw_value x, fw_value factor) {
    return fw_cast(l->graph, factor, dtype_of(l, x));
}

static fw_value scaled(fw_lowering *l, fw_value x, fw_value factor) {
    return multiply(l, x, like(l, x, factor));
}

// A list keeps its old values if `value` is FW_NONE, or if the scaler has found an infinity.
static void give(const update *u, uint32_t list, fw_value value) {
    fw_lowering *l = u->l;
    uint32_t place = u->n;
    for (uint32_t earlier = 0; earlier < list; earlier++) {
        place += length_of(l, earlier);
    }
    if (u->n >= length_of(l, list) || place >= l->result_count) {
        return;
    }
    if (value != FW_NONE && fw_arg_given(l, u->found_inf)) {
        fw_value found = setting(l, u->found_inf);
        value = where(l, equal(l, found, number(l, found, 1)), item(u, list), value);
    }
    l->results[place] = value == FW_NONE ? stored_item(u, list) : value;
}

// The gradient to descend along. One that was scaled is written back without its scale.
static fw_value take_gradient(const update *u) {
    fw_lowering *l = u->l;
    fw_value gradient = item(u, GRADIENTS);
    bool is_scaled = fw_arg_given(l, u->grad_scale);
    gradient = is_scaled ? divide(l, gradient, like(l, gradient, setting(l, u->grad_scale))) : gradient;
    give(u, GRADIENTS, is_scaled ? gradient : FW_NONE);
    return fw_arg_bool(l, u->maximize) ? negate(l, gradient) : gradient;
}

static fw_value with_decay(const update *u, fw_value gradient, uint32_t decay) {
    fw_lowering *l = u->l;
    return fw_arg_equals(l, decay, 0) ? gradient
                                      : add(l, gradient, scaled(l, item(u, WEIGHTS), setting(l, decay)));
}

static fw_value moving_average(fw_lowering *l, fw_value old, fw_value news, fw_value beta) {
    return add(l, scaled(l, old, beta), scaled(l, news, one_minus(l, beta)));
}

// 1 - beta^steps. All weights share the logarithm, and what is left takes a fraction of the time of `pow`.
static fw_value bias_correction(fw_lowering *l, fw_value beta, fw_value steps) {
    return one_minus(l, unary(l, FW_OP_EXP, multiply(l, steps, unary(l, FW_OP_LOG, beta))));
}

// The detail says whether the weights decay by themselves, as in AdamW.
static fw_value lower_adam(fw_lowering *l) {
    enum { MEANS = 2, SQUARES, LARGEST, STEPS, RATE, BETA1, BETA2, DECAY, EPSILON, AMSGRAD, MAXIMIZE };
    require_one_layout(l, STEPS);
    uint32_t count = length_of(l, WEIGHTS);
    update u = {l, 0, MAXIMIZE, MAXIMIZE + 1, MAXIMIZE + 2};
    fw_value rate = setting(l, RATE);
    fw_value beta1 = setting(l, BETA1);
    fw_value beta2 = setting(l, BETA2);
    // What is the same for a whole tensor comes first for all of them, so that a few kernels compute it.
    fw_value *strides = FW_NEW(l->graph->context, fw_value, count);
    fw_value *corrections = FW_NEW(l->graph->context, fw_value, count);
    for (u.n = 0; u.n < count; u.n++) {
        fw_value steps = count_of_steps(&u, STEPS);
        fw_value weight = item(&u, WEIGHTS);
        strides[u.n] = like(l, weight, divide(l, rate, bias_correction(l, beta1, steps)));
        corrections[u.n] = like(l, weight, inverse_root(l, bias_correction(l, beta2, steps)));
    }
    for (u.n = 0; u.n < count; u.n++) {
        fw_value weight = item(&u, WEIGHTS);
        fw_value gradient = take_gradient(&u);
        if (!l->detail) {
            gradient = with_decay(&u, gradient, DECAY);
        } else if (!fw_arg_equals(l, DECAY, 0)) {
            weight = scaled(l, weight, one_minus(l, multiply(l, rate, setting(l, DECAY))));
        }
        fw_value mean = moving_average(l, item(&u, MEANS), gradient, beta1);
        fw_value squares = moving_average(l, item(&u, SQUARES), square(l, gradient), beta2);
        bool keeps_largest = fw_arg_bool(l, AMSGRAD);
        fw_value largest = keeps_largest ? binary(l, FW_OP_MAX, item(&u, LARGEST), squares) : FW_NONE;
        fw_value spread = unary(l, FW_OP_SQRT, keeps_largest ? largest : squares);
        spread = add(l, multiply(l, spread, corrections[u.n]), like(l, spread, setting(l, EPSILON)));
        give(&u, MEANS, mean);
        give(&u, SQUARES, squares);
        give(&u, LARGEST, largest);
        give(&u, WEIGHTS, subtract(l, weight, divide(l, multiply(l, strides[u.n], mean), spread)));
    }
    return l->results[0];
}

static fw_value lower_sgd(fw_lowering *l) {
    enum { VELOCITIES = 2, DECAY, MOMENTUM, RATE, DAMPENING, NESTEROV, MAXIMIZE, IS_FIRST };
    require_one_layout(l, DECAY);
    for (update u = {l, 0, MAXIMIZE, IS_FIRST + 1, IS_FIRST + 2}; u.n < length_of(l, WEIGHTS); u.n++) {
        fw_value direction = with_decay(&u, take_gradient(&u), DECAY);
        if (length_of(l, VELOCITIES)) {
            fw_value momentum = setting(l, MOMENTUM);
            fw_value velocity = fw_arg_bool(l, IS_FIRST)
                                    ? direction
                                    : add(l, scaled(l, item(&u, VELOCITIES), momentum),
                                          scaled(l, direction, one_minus(l, setting(l, DAMPENING))));
            give(&u, VELOCITIES, velocity);
            direction =
                fw_arg_bool(l, NESTEROV) ? add(l, direction, scaled(l, velocity, momentum)) : velocity;
        }
        give(&u, WEIGHTS, subtract(l, item(&u, WEIGHTS), scaled(l, direction, setting(l, RATE))));
    }
    return l->results[0];
}

static fw_value lower_adagrad(fw_lowering *l) {
    enum { SUMS = 2, STEPS, RATE, RATE_DECAY, DECAY, EPSILON, MAXIMIZE };
    require_one_layout(l, STEPS);
    uint32_t count = length_of(l, WEIGHTS);
    update u = {l, 0, MAXIMIZE, MAXIMIZE + 1, MAXIMIZE + 2};
    fw_value *rates = FW_NEW(l->graph->context, fw_value, count);
    for (u.n = 0; u.n < count; u.n++) {
        fw_value slowing = multiply(l, plus(l, count_of_steps(&u, STEPS), -1), setting(l, RATE_DECAY));
        rates[u.n] = like(l, item(&u, WEIGHTS), divide(l, setting(l, RATE), plus(l, slowing, 1)));
    }
    for (u.n = 0; u.n < count; u.n++) {
        fw_value gradient = with_decay(&u, take_gradient(&u), DECAY);
        fw_value sum = add(l, item(&u, SUMS), square(l, gradient));
        fw_value spread = add(l, unary(l, FW_OP_SQRT, sum), like(l, sum, setting(l, EPSILON)));
        give(&u, SUMS, sum);
        give(&u, STEPS, FW_NONE); // One overload claims to write them.
        give(&u, WEIGHTS,
             subtract(l, item(&u, WEIGHTS), divide(l, multiply(l, gradient, rates[u.n]), spread)));
    }
    return l->results[0];
}

// Its last result says whether any gradient, before it was scaled, had an infinity or a NaN.
static fw_value lower_unscale(fw_lowering *l) {
    enum { LIST, FOUND, FACTOR };
    uint32_t count = length_of(l, LIST);
    fw_value found = fw_reshape(l->graph, fw_arg_as(l, FOUND, FW_F32), FW_SCALAR_SHAPE);
    for (uint32_t n = 0; n < count; n++) {
        fw_value gradient = fw_widen(l->graph, fw_item_tensor(l, &l->args[LIST].items[n]));
        l->results[n] = scaled(l, gradient, setting(l, FACTOR));
        if (!fw_is_empty(shape_of(l, gradient))) {
            fw_value is_finite = less(l, unary(l, FW_OP_ABS, gradient), number(l, gradient, INFINITY));
            fw_value flags = where(l, is_finite, number(l, found, 0), number(l, found, 1));
            flags = fw_reduce(l->graph, FW_OP_MAX, flags, all_dims(rank_of(l, flags)));
            found = where(l, is_zero(l, fw_reshape(l->graph, flags, FW_SCALAR_SHAPE)), found,
                          number(l, found, 1));
        }
    }
    l->results[count] = found;
    return l->results[0];
}

// The scale shrinks after an infinity, and grows after so many steps without one, unless it would overflow.
static fw_value lower_update_scale(fw_lowering *l) {
    enum { SCALE, TRACKER, FOUND, GROWTH, BACKOFF, INTERVAL };
    fw_value scale = setting(l, SCALE);
    fw_value is_fine = is_zero(l, setting(l, FOUND));
    fw_value streak = plus(l, fw_arg_tensor(l, TRACKER), 1);
    fw_value is_due = equal(l, streak, number(l, streak, (double)fw_arg_int(l, INTERVAL)));
    fw_value grown = fw_rounded_to(l, multiply(l, scale, setting(l, GROWTH)), FW_F32);
    fw_value grows = both(l, is_due, less(l, unary(l, FW_OP_ABS, grown), number(l, grown, INFINITY)));
    fw_value shrunk = like(l, grown, multiply(l, scale, setting(l, BACKOFF)));
    l->results[1] = zero_unless(l, is_fine, zero_where(l, is_due, streak));
    if (l->result_count == 1) { // In place, it returns only the scale.
        fw_tensor_write(l->trace, l->args[TRACKER].tensor,
                        fw_reshape(l->graph, l->results[1], fw_arg_meta(l, TRACKER)->sizes));
    }
    return where(l, is_fine, where(l, grows, grown, like(l, grown, scale)), shrunk);
}

#define BOTH(name) "_fused_" name ".default _fused_" name ".tensor_lr"

const fw_rule fw_optimizer_rules[] = {
    {BOTH("adam"), lower_adam, false, NULL},
    {BOTH("adamw"), lower_adam, true, NULL},
    {BOTH("sgd"), lower_sgd, 0, NULL},
    {BOTH("adagrad"), lower_adagrad, 0, NULL},
    {"_amp_foreach_non_finite_check_and_unscale.default", lower_unscale, 0, NULL},
    {"_amp_update_scale.default", lower_update_scale, 0, NULL},
    {0},
};
