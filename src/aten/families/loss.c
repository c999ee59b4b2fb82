// Losses and their gradients.
#include "aten/families/common.h"

enum { NO_REDUCTION = 0, MEAN = 1, SUM = 2 }; // ATen's numbers.

static fw_value reduced(fw_lowering *l, fw_value losses, uint32_t reduction) {
    int64_t how = fw_arg_int(l, reduction);
    return how == NO_REDUCTION
               ? losses
               : (how == MEAN ? fw_mean_over : sum_over)(l, losses, all_dims(rank_of(l, losses)));
}

static fw_value lower_squared_error(fw_lowering *l) {
    return reduced(l, square(l, subtract(l, operand(l, 0), operand(l, 1))), 2);
}

static fw_value lower_squared_error_backward(fw_lowering *l) {
    fw_value slope = times(l, subtract(l, operand(l, 1), operand(l, 2)), 2);
    if (fw_arg_int(l, 3) == MEAN) {
        slope = divide(l, slope, fw_size(l->graph, slope, fw_dims_product(l->algebra, shape_of(l, slope))));
    }
    return multiply(l, slope, operand(l, 0));
}

// The targets of a likelihood loss, with size 1 where the scores have their classes.
typedef struct {
    int dim;
    fw_value classes, counts, weights;
} targets;

// The scores are argument `first`. The target, the weights, the reduction and the ignored class follow.
static targets read_targets(fw_lowering *l, uint32_t first) {
    fw_dims shape = fw_arg_meta(l, first)->sizes;
    targets t = {.dim = shape.rank > 1};
    fw_value given =
        fw_reshape(l->graph, fw_arg_as(l, first + 1, FW_I64), fw_dims_with(shape, t.dim, FW_ONE));
    t.counts = unequal(l, given, fw_arg_as(l, first + 4, FW_I64));
    t.classes = fw_checked_index(l, zero_unless(l, t.counts, given), shape.at[t.dim], FW_FAULT_INDEX);
    t.weights = number(l, operand(l, first), 1);
    if (fw_arg_given(l, first + 2)) {
        fw_dims map = FW_DIMS(fw_indirect(l->graph, 0, shape.at[t.dim]));
        t.weights = fw_gather(l->graph, operand(l, first + 2), shape_of(l, given), map, &t.classes, 1);
    }
    return t;
}

static fw_value lower_likelihood(fw_lowering *l) {
    targets t = read_targets(l, 0);
    fw_value losses = zero_unless(
        l, t.counts, negate(l, multiply(l, fw_take_along(l, operand(l, 0), t.dim, t.classes), t.weights)));
    uint32_t all = all_dims(rank_of(l, losses));
    int64_t how = fw_arg_int(l, 3);
    l->results[1] = how == NO_REDUCTION && t.dim ? number(l, losses, 0)
                                                 : sum_over(l, zero_unless(l, t.counts, t.weights), all);
    if (how == NO_REDUCTION) {
        return losses;
    }
    return how == MEAN ? divide(l, sum_over(l, losses, all), l->results[1]) : sum_over(l, losses, all);
}

static fw_value lower_likelihood_backward(fw_lowering *l) {
    targets t = read_targets(l, 1);
    int64_t how = fw_arg_int(l, 4);
    fw_value gradient =
        how == NO_REDUCTION ? fw_reshape(l->graph, operand(l, 0), shape_of(l, t.classes)) : operand(l, 0);
    gradient = how == MEAN ? divide(l, gradient, operand(l, 6)) : gradient;
    gradient = zero_unless(l, t.counts, negate(l, multiply(l, gradient, t.weights)));
    return zero_unless(l, equal(l, fw_position_along(l, l->out->sizes, t.dim), t.classes), gradient);
}

const fw_rule fw_loss_rules[] = {
    {"mse_loss.default", lower_squared_error, 0, NULL},
    {"mse_loss_backward.default", lower_squared_error_backward, 0, NULL},
    {"nll_loss_forward.default nll_loss2d_forward.default", lower_likelihood, 0, NULL},
    {"nll_loss_backward.default nll_loss2d_backward.default", lower_likelihood_backward, 0, NULL},
    {0},
};
