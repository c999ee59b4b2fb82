// Running totals, sorting and searching.
#include "aten/families/common.h"
#include "graph/routines/cutoff.h"

#include <string.h>

static fw_expr length_along(fw_lowering *l, uint32_t position) {
    fw_dims shape = fw_arg_meta(l, 0)->sizes;
    return shape.rank ? shape.at[fw_arg_dim(l, position, shape.rank)] : FW_ONE;
}

// The routine runs along memory and gives no places. Anything else takes several more passes.
static void offer_scan(fw_lowering *l) {
    const fw_meta *out = l->out;
    bool is_across = out->sizes.rank && out->strides.at[fw_arg_dim(l, 1, out->sizes.rank)] != FW_ONE;
    l->choice = (fw_choice){.kind = FW_CHOICE_SCAN, .length = length_along(l, 1)};
    l->choice.slow_elements =
        is_across || fw_wants_result(l, 1) ? fw_dims_product(l->algebra, out->sizes) : FW_ZERO;
    fw_offer(l, FW_FORM_PLAIN);
    fw_offer(l, FW_FORM_LIBRARY);
}

static fw_value lower_scan(fw_lowering *l) {
    return fw_scan(l->graph, l->detail, numeric(l, operand(l, 0)), fw_arg_dim(l, 1, l->out->sizes.rank));
}

// Of equal extremes, the last one so far counts.
static fw_value lower_running_extreme(fw_lowering *l) {
    fw_value x = exactly(l, 0, l->out->dtype);
    int dim = fw_arg_dim(l, 1, rank_of(l, x));
    fw_value extremes = fw_scan(l->graph, l->detail, x, dim);
    fw_value places = zero_unless(l, either(l, equal(l, x, extremes), is_nan(l, x)),
                                  fw_position_along(l, shape_of(l, x), dim));
    l->results[1] = fw_scan(l->graph, FW_OP_MAX, places, dim);
    return extremes;
}

// Unless a sort is stable, ATen has its own order for ties, which programs may have come to rely on.
static void offer_sorting(fw_lowering *l, fw_expr length, bool is_stable) {
    l->choice =
        (fw_choice){.kind = FW_CHOICE_SORT, .is_partial = strncmp(l->name, "sort", 4) != 0, .length = length};
    // Among a varying count, such as the keys of sparse attention, ties are common: a repeated token makes
    // one.
    bool may_be_stable = l->options->allow_stable_ties &&
                         (!l->options->allow_fallback || fw_expr_is_int(l->algebra, length, NULL));
    if (is_stable || !fw_wants_result(l, 1) || may_be_stable) {
        fw_offer(l, FW_FORM_PLAIN);
    }
    fw_offer(l, FW_FORM_LIBRARY);
}

// The detail is the position of the dimension, which the direction follows.
static void offer_sort(fw_lowering *l) {
    offer_sorting(l, length_along(l, (uint32_t)l->detail),
                  strcmp(l->name, "sort.stable") == 0 && fw_arg_bool(l, 1));
}

// Sorts, and keeps as many from `start` as the result has.
static fw_value take_sorted(fw_lowering *l, bool descends, fw_expr start, fw_expr count) {
    fw_value x = fw_at_least_1d(l, exactly(l, 0, l->out->dtype));
    int dim = fw_arg_dim(l, (uint32_t)l->detail, rank_of(l, x));
    fw_value order = fw_argsort(l->graph, x, dim, descends ? FW_ARGSORT_DESCENDING : 0);
    l->results[1] = fw_slice(l->graph, order, dim, start, count);
    return fw_take_along(l, x, dim, l->results[1]);
}

static fw_value lower_sort(fw_lowering *l) {
    return take_sorted(l, fw_arg_bool(l, (uint32_t)l->detail + 1), FW_ZERO,
                       length_along(l, (uint32_t)l->detail));
}

static fw_value lower_topk(fw_lowering *l) {
    return take_sorted(l, fw_arg_bool(l, 3), FW_ZERO, fw_arg_size(l, 1));
}

static fw_value lower_kth(fw_lowering *l) {
    return take_sorted(l, false, fw_expr_offset(l->algebra, fw_arg_size(l, 1), -1), FW_ONE);
}

// The lower middle value, or the first NaN if there is any.
static fw_value lower_median(fw_lowering *l) {
    fw_value x = fw_at_least_1d(l, exactly(l, 0, l->out->dtype));
    x = fw_arg_given(l, 1) ? x
                           : fw_reshape(l->graph, x, FW_DIMS(fw_dims_product(l->algebra, shape_of(l, x))));
    int dim = fw_arg_given(l, 1) ? fw_arg_dim(l, 1, rank_of(l, x)) : 0;
    fw_expr length = shape_of(l, x).at[dim];
    if (!fw_expr_proves_le(l->algebra, FW_ONE, length)) {
        fw_decline(l, "it may have no elements");
    }
    fw_value middle = fw_slice(
        l->graph, fw_argsort(l->graph, x, dim, 0), dim,
        fw_expr_div(l->algebra, fw_expr_offset(l->algebra, length, -1), fw_expr_int(l->algebra, 2)), FW_ONE);
    fw_value end = fw_size(l->graph, middle, length);
    fw_value first_nan =
        fw_reduce(l->graph, FW_OP_MIN, where(l, is_nan(l, x), fw_position_along(l, shape_of(l, x), dim), end),
                  1U << dim);
    l->results[1] = where(l, less(l, first_nan, end), first_nan, middle);
    return fw_take_along(l, x, dim, l->results[1]);
}

static void offer_median(fw_lowering *l) {
    offer_sorting(l, fw_dims_product(l->algebra, fw_arg_meta(l, 0)->sizes), false);
}

// Fatwood's own operator, which python/fatwood/_generation/filters.py defines.
static fw_value lower_cutoff(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    int64_t count = fw_arg_int(l, 1);
    double mass = fw_arg_real(l, 2);
    if (dtype_of(l, x) != FW_F32 || rank_of(l, x) != 2 || count < 1 || !(mass >= 0 && mass <= 1)) {
        fw_decline(l, "it needs a float32 matrix, a positive count and a mass from 0 to 1");
    }
    fw_value limit =
        fw_arg_given(l, 3) ? fw_reshape(l->graph, exactly(l, 3, FW_F64), FW_DIMS(FW_ONE)) : FW_NONE;
    return fw_cutoff(l->graph, x, FW_MIN(count, FW_LONGEST_CUTOFF), mass, limit);
}

// No memory holds a longer sequence.
static const int64_t LONGEST_SEARCH = (INT64_C(1) << 40) - 1;

// A binary search, unrolled. The detail is the position of the sorted sequence.
static fw_value lower_search(fw_lowering *l) {
    fw_dtype dtype = fw_common_dtype(l, 2);
    fw_value sorted = numeric(l, exactly(l, (uint32_t)l->detail, dtype));
    fw_value values = fw_at_least_1d(l, numeric(l, exactly(l, !l->detail, dtype)));
    int last = rank_of(l, sorted) - 1;
    fw_expr length = shape_of(l, sorted).at[last];
    int64_t most = 0;
    if (!fw_expr_is_int(l->algebra, length, &most)) {
        most = fw_expr_proves_le(l->algebra, FW_ONE, length) ? LONGEST_SEARCH : -1;
    }
    if (fw_arg_given(l, 5) || most < 0) {
        fw_decline(l, "its sequence has a sorter, or may be empty");
    }
    values = last ? values
                  : fw_reshape(l->graph, values, FW_DIMS(fw_dims_product(l->algebra, shape_of(l, values))));
    bool is_right = fw_arg_bool(l, 3) || fw_arg_is_text(l, 4, "right");
    fw_value place = positions(l, shape_of(l, values), FW_ZERO);
    for (int64_t step = most ? INT64_C(1) << (63 - __builtin_clzll((uint64_t)most)) : 0; step; step /= 2) {
        fw_value next = binary(l, FW_OP_MIN, plus(l, place, (double)step), fw_size(l->graph, place, length));
        fw_value bound = fw_take_along(l, sorted, last, plus(l, next, -1));
        place = where(l, is_right ? less(l, values, bound) : at_most(l, values, bound), place, next);
    }
    return place;
}

const fw_rule fw_ordering_rules[] = {
    {"cumsum.default", lower_scan, FW_OP_ADD, offer_scan},
    {"cumprod.default", lower_scan, FW_OP_MUL, offer_scan},
    {"cummax.default", lower_running_extreme, FW_OP_MAX, offer_scan},
    {"cummin.default", lower_running_extreme, FW_OP_MIN, offer_scan},
    {"sort.default", lower_sort, 1, offer_sort},
    {"sort.stable", lower_sort, 2, offer_sort},
    {"topk.default", lower_topk, 2, offer_sort},
    {"kthvalue.default", lower_kth, 2, offer_sort},
    {"median.default median.dim", lower_median, 0, offer_median},
    {"fatwood.cutoff.default", lower_cutoff, 0, NULL},
    {"searchsorted.Tensor searchsorted.Scalar", lower_search, 0, NULL},
    {"bucketize.Tensor bucketize.Scalar", lower_search, 1, NULL},
    {0},
};
