// Matmuls of matrices and vectors. Each becomes the routine `matmul`, whose operands have a batch dimension,
// or `grouped`.
#include "aten/families/common.h"
#include "graph/routines/grouped.h"

// As [batch, rows, columns]. A vector is a row on the left, and a column on the right.
static fw_value factor(fw_lowering *l, uint32_t position, bool is_right) {
    fw_value x = fw_cast(l->graph, fw_arg_tensor(l, position), l->out->dtype);
    fw_dims shape = shape_of(l, x);
    shape = shape.rank == 1 ? fw_dims_insert(l->algebra, shape, is_right, FW_ONE) : shape;
    return fw_reshape(l->graph, x, shape.rank == 2 ? fw_dims_insert(l->algebra, shape, 0, FW_ONE) : shape);
}

// The operands are arguments `first` and the next. Integers, and matmuls too thin for a routine, are plain
// sums.
static fw_value product(fw_lowering *l, uint32_t first, fw_value bias) {
    fw_value a = factor(l, first, false);
    fw_value b = factor(l, first + 1, true);
    if (fw_is_float(l->out->dtype) && shape_of(l, a).at[2] != FW_ONE && shape_of(l, a).at[2] != FW_ZERO) {
        fw_value quantized = fw_product_with_quantized(l, a, b);
        if (quantized == FW_NONE) {
            return fw_matmul(l->graph, a, b, bias, fw_product_flags(l));
        }
        return bias == FW_NONE ? quantized : add(l, quantized, fw_widen(l->graph, bias));
    }
    a = fw_reshape(l->graph, numeric(l, fw_widen(l->graph, a)),
                   fw_dims_insert(l->algebra, shape_of(l, a), 3, FW_ONE));
    b = fw_reshape(l->graph, numeric(l, fw_widen(l->graph, b)),
                   fw_dims_insert(l->algebra, shape_of(l, b), 1, FW_ONE));
    fw_value sum = sum_over(l, multiply(l, a, b), 1U << 2);
    return bias == FW_NONE ? sum : add(l, sum, numeric(l, fw_widen(l->graph, bias)));
}

static fw_value lower_product(fw_lowering *l) {
    return product(l, 0, FW_NONE);
}

// With a `beta` of 0, not even a NaN of the addend counts.
static fw_value weighted_sum(fw_lowering *l, fw_value products) {
    fw_value sum = multiply(l, products, numeric(l, operand(l, 4)));
    return fw_arg_equals(l, 3, 0)
               ? sum
               : add(l, sum, multiply(l, numeric(l, operand(l, 0)), numeric(l, operand(l, 3))));
}

static fw_value lower_product_and_sum(fw_lowering *l) {
    fw_value bias = fw_cast(l->graph, fw_arg_tensor(l, 0), l->out->dtype);
    fw_dims shape = l->out->sizes;
    fw_expr depth = shape_of(l, factor(l, 1, false)).at[2];
    if (fw_expr_proves_le(l->algebra, FW_ONE, depth) && fw_arg_equals(l, 3, 1) && fw_arg_equals(l, 4, 1) &&
        shape.rank > 1 && fw_dims_equal(shape_of(l, bias), FW_DIMS(shape.at[shape.rank - 1]))) {
        return product(l, 1, bias);
    }
    return weighted_sum(l, fw_reshape(l->graph, fw_widen(l->graph, product(l, 1, FW_NONE)), shape));
}

static fw_value lower_sum_of_products(fw_lowering *l) {
    return weighted_sum(l, sum_over(l, fw_widen(l->graph, product(l, 1, FW_NONE)), 1));
}

static fw_value lower_dot(fw_lowering *l) {
    return sum_over(l, multiply(l, numeric(l, operand(l, 0)), numeric(l, operand(l, 1))), 1);
}

// The detail is the position of the first operand. ATen would need a quantized weight expanded, and a
// gathered one copied.
static void offer_product(fw_lowering *l) {
    uint32_t first = (uint32_t)l->detail;
    l->choice.kind = FW_CHOICE_MATMUL;
    fw_offer(l, FW_FORM_PLAIN);
    if (!fw_is_float(l->out->dtype)) {
        return;
    }
    // As two statements, so that the order of their nodes does not depend on the C compiler.
    fw_value a = factor(l, first, false);
    fw_value b = factor(l, first + 1, true);
    l->choice.rows = shape_of(l, a).at[1];
    if (fw_product_with_quantized(l, a, b) == FW_NONE && !fw_is_gathered_matvec(l->graph, a, b)) {
        fw_offer(l, FW_FORM_LIBRARY);
    }
}

// Rows past the last group, which ATen leaves undefined, give zeros.
static fw_value lower_grouped_product(fw_lowering *l) {
    fw_value rows = factor(l, 0, false);
    fw_value matrices = factor(l, 1, true);
    fw_value ends = fw_cast(l->graph, fw_arg_tensor(l, 2), FW_I32);
    return fw_grouped_matmul(l->graph, rows, matrices, ends, fw_product_flags(l));
}

static void offer_grouped_product(fw_lowering *l) {
    fw_dims matrices = fw_arg_meta(l, 1)->sizes;
    if (fw_arg_meta(l, 0)->sizes.rank != 2 || matrices.rank != 3 || fw_arg_given(l, 3) ||
        fw_is_empty(matrices)) {
        fw_decline(l, "it does not multiply groups of rows by a matrix each, or it has a bias");
    }
    l->choice = (fw_choice){.kind = FW_CHOICE_GROUPED_MATMUL,
                            .grouped = {l->out->sizes.at[0], matrices.at[0], matrices.at[1], matrices.at[2]}};
    fw_offer(l, FW_FORM_PLAIN);
    fw_offer(l, FW_FORM_LIBRARY);
}

const fw_rule fw_matmul_rules[] = {
    {"mm.default bmm.default mv.default", lower_product, 0, offer_product},
    {"addmm.default baddbmm.default addmv.default", lower_product_and_sum, 1, offer_product},
    {"addbmm.default", lower_sum_of_products, 1, offer_product},
    {"_grouped_mm.default transformers.grouped_mm_fallback.default", lower_grouped_product, 0,
     offer_grouped_product},
    {"dot.default vdot.default", lower_dot, 0, NULL},
    {0},
};
