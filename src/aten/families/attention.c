// Scaled dot product attention. Except in a decoding step, PyTorch has picked one of its kernels by now, and
// they differ in their arguments.
#include "aten/families/common.h"
#include "graph/routines/flex_attention.h"

enum { ABSENT = 99 };

// The position of each argument.
typedef struct {
    uint32_t query, mask, dropout, causal, scale;
} signature;

enum {
    WHOLE,
    CPU,
    FLASH,
    EFFICIENT,
    CUDNN,
    CPU_BACKWARD,
    FLASH_BACKWARD,
    EFFICIENT_BACKWARD,
    CUDNN_BACKWARD
};

static const signature signatures[] = {
    [WHOLE] = {0, 3, 4, 5, 6},
    [CPU] = {0, 5, 3, 4, 6},
    [FLASH] = {0, ABSENT, 3, 4, 6},
    [EFFICIENT] = {0, 3, 5, 6, 7},
    [CUDNN] = {0, 3, 5, 6, 8},
    [CPU_BACKWARD] = {1, 8, 6, 7, 9},
    [FLASH_BACKWARD] = {1, ABSENT, 10, 11, 14},
    [EFFICIENT_BACKWARD] = {1, 4, 9, 11, 12},
    [CUDNN_BACKWARD] = {1, 8, 13, 14, 15},
};

typedef struct {
    fw_value query, key, value, mask;
    double scale;
    uint32_t flags;
} attention;

static void require_no_broadcast(fw_lowering *l, fw_value query, fw_value key, fw_value value) {
    fw_dims keys = shape_of(l, key);
    if (rank_of(l, query) != 4 || keys.at[0] != shape_of(l, query).at[0] ||
        !fw_dims_equal(fw_dims_range(keys, 0, 3), fw_dims_range(shape_of(l, value), 0, 3))) {
        fw_decline(l, "its operands broadcast");
    }
}

static attention read_attention(fw_lowering *l) {
    const signature *at = &signatures[l->detail];
    attention a = {fw_arg_tensor(l, at->query),
                   fw_arg_tensor(l, at->query + 1),
                   fw_arg_tensor(l, at->query + 2),
                   FW_NONE,
                   0,
                   fw_arg_bool(l, at->causal) ? FW_ATTENTION_CAUSAL : 0};
    fw_dims queries = shape_of(l, a.query);
    fw_dims keys = shape_of(l, a.key);
    int64_t width = 0;
    if (fw_arg_real(l, at->dropout) != 0) {
        fw_decline(l, "it has dropout");
    }
    require_no_broadcast(l, a.query, a.key, a.value);
    if (a.flags && (l->detail == FLASH || l->detail == FLASH_BACKWARD) && queries.at[2] != keys.at[2]) {
        fw_decline(l, "its causal mask is aligned with the last key");
    }
    if (fw_arg_given(l, at->scale)) {
        a.scale = fw_arg_real(l, at->scale);
    } else if (fw_expr_is_int(l->algebra, queries.at[3], &width)) {
        a.scale = 1 / sqrt((double)width);
    } else {
        fw_decline(l, "its scale depends on a symbolic size");
    }
    if (fw_arg_given(l, at->mask)) {
        a.mask = fw_arg_tensor(l, at->mask);
        a.mask = dtype_of(l, a.mask) == FW_BOOL ? a.mask : fw_narrow(l->graph, a.mask, dtype_of(l, a.query));
        a.mask = fw_broadcast(l->graph, a.mask, fw_dims_with(queries, 3, keys.at[2]));
    }
    return a;
}

// The gradient below works from the operands alone, so the results that only serve it are left as zeros.
static fw_value lower_attention(fw_lowering *l) {
    attention a = read_attention(l);
    for (uint32_t n = 2; n < l->result_count; n++) {
        l->results[n] = fw_wants_result(l, n) ? fw_zero_result(l, n) : FW_NONE;
    }
    if (fw_wants_result(l, 1) && !fw_is_empty(l->expected[1].meta.sizes)) {
        fw_value scores = fw_attention_scores(l->graph, a.query, a.key, a.mask, a.scale, a.flags);
        fw_value peak = fw_reduce(l->graph, FW_OP_MAX, scores, 1U << 3);
        fw_value total =
            add(l, unary(l, FW_OP_LOG, sum_over(l, unary(l, FW_OP_EXP, subtract(l, scores, peak)), 1U << 3)),
                peak);
        total = zero_where(l, is_infinite(l, peak), total);
        fw_dims shape = fw_dims_range(l->expected[1].meta.sizes, 0, 3); // Its rows may be padded.
        fw_dims map = fw_dims_append(l->algebra, fw_dims_index(l->algebra, shape), FW_ZERO);
        l->results[1] = fw_view(l->graph, total, shape,
                                fw_dims_with(map, 2, fw_clamp_index(l, map.at[2], shape_of(l, total).at[2])));
    }
    return fw_attention(l->graph, a.query, a.key, a.value, a.mask, a.scale, a.flags);
}

// The sum over the heads of each group of `a' b`.
static fw_value gradient_of_groups(fw_lowering *l, fw_value a, fw_value b, fw_expr groups) {
    fw_value factors[] = {a, b};
    for (int n = 0; n < 2; n++) {
        fw_dims shape = shape_of(l, factors[n]);
        fw_expr rows = fw_expr_mul(l->algebra, fw_expr_div(l->algebra, shape.at[1], groups), shape.at[2]);
        factors[n] = fw_reshape(l->graph, factors[n], FW_DIMS(shape.at[0], groups, rows, shape.at[3]));
    }
    return fw_matmul_heads(l->graph, fw_transpose(l->graph, factors[0], 2, 3), factors[1]);
}

static fw_value lower_attention_backward(fw_lowering *l) {
    fw_graph *graph = l->graph;
    attention a = read_attention(l);
    fw_value gradient = fw_arg_wide(l, 0);
    fw_expr groups = shape_of(l, a.key).at[1];
    fw_value weights =
        fw_attention_weights(graph, fw_attention_scores(graph, a.query, a.key, a.mask, a.scale, a.flags));
    fw_value of_weights =
        fw_matmul_heads(graph, gradient, fw_transpose(graph, fw_widen(graph, a.value), 2, 3));
    fw_value of_scores =
        multiply(l, weights, subtract(l, of_weights, sum_over(l, multiply(l, of_weights, weights), 1U << 3)));
    l->results[3] = of_scores;
    if (l->form == FW_FORM_ROUTINE) {
        fw_value mask = a.mask == FW_NONE ? FW_NONE : fw_widen(graph, a.mask);
        fw_value operands[] = {fw_widen(graph, a.query), fw_widen(graph, a.key), fw_widen(graph, a.value),
                               gradient, mask};
        fw_attention_gradients(graph, operands, a.scale, a.flags, l->results);
        return l->results[0];
    }
    of_scores = times(l, of_scores, a.scale);
    l->results[1] = gradient_of_groups(l, of_scores, fw_widen(graph, a.query), groups);
    l->results[2] = gradient_of_groups(l, weights, gradient, groups);
    return fw_matmul_heads(graph, of_scores, fw_widen(graph, a.key));
}

static void offer_attention(fw_lowering *l) {
    const signature *at = &signatures[l->detail];
    fw_dims queries = fw_arg_meta(l, 0)->sizes;
    fw_dims keys = fw_arg_meta(l, 1)->sizes;
    l->choice = (fw_choice){.kind = FW_CHOICE_ATTENTION,
                            .attention = {.queries = queries.at[2],
                                          .keys = keys.at[2],
                                          .rows = fw_dims_product(l->algebra, fw_dims_range(queries, 0, 3)),
                                          .widths = {keys.at[3], fw_arg_meta(l, 2)->sizes.at[3]},
                                          .hides = fw_arg_given(l, at->mask) || fw_arg_bool(l, at->causal),
                                          .trains = fw_wants_result(l, 1)}};
    fw_offer(l, FW_FORM_PLAIN);
    fw_offer(l, FW_FORM_LIBRARY);
}

static void offer_gradient(fw_lowering *l) {
    l->choice.kind = FW_CHOICE_ATTENTION_GRADIENT;
    fw_offer(l, FW_FORM_PLAIN);
    if (fw_dtype_register(fw_arg_meta(l, 0)->dtype) == FW_F32) {
        fw_offer(l, FW_FORM_ROUTINE);
    }
    fw_offer(l, FW_FORM_LIBRARY);
}

// The front ends make these two operators of `flex_attention`, with the user's functions in between.
// python/fatwood/_bridge/flex.py defines them.
static fw_value lower_products(fw_lowering *l) {
    return fw_attention_scores(l->graph, fw_arg_tensor(l, 0), fw_arg_tensor(l, 1), FW_NONE, fw_arg_real(l, 2),
                               0);
}

static fw_value lower_flex_attention(fw_lowering *l) {
    fw_value operands[FW_FLEX_OPERANDS];
    for (uint32_t n = 0; n < FW_FLEX_OPERANDS; n++) {
        operands[n] = fw_arg_given(l, n) ? fw_arg_tensor(l, n) : FW_NONE;
    }
    require_no_broadcast(l, operands[FW_FLEX_QUERY], operands[FW_FLEX_KEY], operands[FW_FLEX_VALUE]);
    if (operands[FW_FLEX_MASK] != FW_NONE && operands[FW_FLEX_BLOCKS] == FW_NONE) {
        if (fw_is_neutral_mask(l->graph, operands[FW_FLEX_MASK])) {
            operands[FW_FLEX_MASK] = FW_NONE;
        } else {
            operands[FW_FLEX_BLOCKS] = fw_classify_blocks(l->graph, operands[FW_FLEX_MASK]);
        }
    }
    uint32_t flags = fw_arg_bool(l, FW_FLEX_OPERANDS + 1) ? FW_FLEX_SUMS : 0;
    return fw_build(l->graph,
                    fw_flex_attention_node(l->graph, operands, fw_arg_real(l, FW_FLEX_OPERANDS), flags));
}

#define KERNEL(name, id)                                                                          \
    {"_scaled_dot_product_" name ".default", lower_attention, id, offer_attention}, {             \
        "_scaled_dot_product_" name "_backward.default", lower_attention_backward, id##_BACKWARD, \
            offer_gradient                                                                        \
    }

const fw_rule fw_attention_rules[] = {
    {"scaled_dot_product_attention.default", lower_attention, WHOLE, offer_attention},
    KERNEL("flash_attention_for_cpu", CPU),
    KERNEL("flash_attention", FLASH),
    KERNEL("efficient_attention", EFFICIENT),
    KERNEL("cudnn_attention", CUDNN),
    {"fatwood.attention.default", lower_attention, WHOLE, offer_attention},
    {"fatwood.attention_products.default", lower_products, 0, NULL},
    {"fatwood.flex_attention.default", lower_flex_attention, 0, NULL},
    {0},
};
