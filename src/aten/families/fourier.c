// Fourier transforms. A short one is a matmul with the roots of unity, which is done before a library has
// planned its FFT. A long one is only ATen's.
#include "aten/families/common.h"

enum { LONGEST_MATMUL = 32 };
enum { OF_REALS, OF_COMPLEX, TO_REALS };

// Where `turns / length` of a circle ends, as [length, 2]. Its zeros are exact, as they are in an FFT.
static fw_value roots_of_unity(fw_lowering *l, fw_expr length) {
    fw_dims shape = FW_DIMS(length, fw_expr_int(l->algebra, 2));
    fw_dims index = fw_dims_index(l->algebra, shape);
    // The real part is the sine of an angle that is a quarter turn further on.
    fw_expr ahead = fw_expr_mul(l->algebra, length, fw_expr_sub(l->algebra, FW_ONE, index.at[1]));
    fw_value quarters = fw_cast(
        l->graph,
        positions(l, shape, fw_expr_add(l->algebra, fw_expr_scale(l->algebra, index.at[0], 4), ahead)),
        FW_F64);
    fw_value halves = divide(l, quarters, fw_size(l->graph, quarters, fw_expr_scale(l->algebra, length, 2)));
    fw_value sine = unary(l, FW_OP_SIN, times(l, halves, acos(-1)));
    sine = zero_where(l, equal(l, halves, unary(l, FW_OP_FLOOR, halves)), sine);
    return fw_cast(l->graph, sine, l->out->dtype);
}

static fw_value stored(fw_lowering *l, fw_value x) {
    return fw_pin(l->graph, x, fw_dense_strides(l->algebra, shape_of(l, x), fw_row_major()), FW_INNER_PIN);
}

// One dimension of a transform. Each side has one part if it is real, and else two.
typedef struct {
    fw_expr length, counts[2], parts[2]; // Of its operand, and of its result.
    bool is_forward;
} transform;

// What a part of each element gives to a part of each result, as [results, parts, elements, parts].
static fw_value factors_of(fw_lowering *l, const transform *t) {
    fw_algebra *algebra = l->algebra;
    fw_dims shape = FW_DIMS(t->counts[1], t->parts[1], t->counts[0], t->parts[0]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr turns = fw_expr_mod(algebra, fw_expr_mul(algebra, index.at[0], index.at[2]), t->length);
    fw_expr crossing =
        fw_expr_mod(algebra, fw_expr_add(algebra, index.at[1], index.at[3]), fw_expr_int(algebra, 2));
    fw_value factors =
        fw_view(l->graph, stored(l, roots_of_unity(l, t->length)), shape, FW_DIMS(turns, crossing));
    fw_value parts[] = {positions(l, shape, index.at[3]), positions(l, shape, index.at[1])};
    factors = where(l, less(l, parts[!t->is_forward], parts[t->is_forward]), negate(l, factors), factors);
    if (t->parts[1] == FW_ONE) { // An element stands for its mirror image too, unless it is that itself.
        fw_value doubled = positions(l, shape, fw_expr_scale(algebra, index.at[2], 2));
        fw_value is_first = is_zero(l, doubled);
        fw_value is_alone = either(l, is_first, equal(l, doubled, fw_size(l->graph, doubled, t->length)));
        factors = where(l, is_alone, factors, times(l, factors, 2));
    }
    return factors;
}

// As [1, the first two dimensions, the others].
static fw_value as_matrix(fw_lowering *l, fw_value x) {
    fw_dims shape = shape_of(l, x);
    fw_expr rows = fw_expr_mul(l->algebra, shape.at[0], shape.at[1]);
    fw_expr columns = fw_dims_product(l->algebra, fw_dims_range(shape, 2, shape.rank));
    return fw_reshape(l->graph, stored(l, x), FW_DIMS(FW_ONE, rows, columns));
}

// x has a last dimension for its parts, and so has the result. All its other dimensions make the columns of
// the matmul, which fill the vectors however short the transform is.
static fw_value transformed(fw_lowering *l, fw_value x, int dim, const transform *t) {
    int last = rank_of(l, x) - 1;
    fw_order there = {{(uint8_t)dim, (uint8_t)last}};
    fw_order back = {{0}};
    for (int n = 0; n <= last; n++) {
        there.at[n] = n < 2 ? there.at[n] : (uint8_t)(n - 2 + (n - 2 >= dim));
        back.at[there.at[n]] = (uint8_t)n;
    }
    x = fw_permute(l->graph, fw_slice(l->graph, x, dim, FW_ZERO, t->counts[0]), there);
    fw_value factors = as_matrix(l, factors_of(l, t));
    fw_value product = fw_matmul(l->graph, factors, as_matrix(l, x), FW_NONE, 0);
    fw_dims shape = fw_dims_with(fw_dims_with(shape_of(l, x), 0, t->counts[1]), 1, t->parts[1]);
    return fw_permute(l->graph, fw_reshape(l->graph, product, shape), back);
}

// The tensor that has the whole length in each dimension.
static const fw_meta *signal_of(fw_lowering *l) {
    return l->detail == TO_REALS ? l->out : fw_arg_meta(l, 0);
}

static int dim_at(fw_lowering *l, uint32_t n) {
    return fw_item_dim(l, &fw_arg_at(l, 1)->items[n], signal_of(l)->sizes.rank - signal_of(l)->is_complex);
}

// Of an element of the result, over all the dimensions. 0 if a length varies or is too long.
static int64_t count_terms(fw_lowering *l) {
    const fw_meta *signal = signal_of(l);
    int64_t terms = 0;
    for (uint32_t n = 0; n < fw_arg_at(l, 1)->count; n++) {
        int64_t length = 0;
        if (!fw_expr_is_int(l->algebra, signal->sizes.at[dim_at(l, n)], &length) || length > LONGEST_MATMUL) {
            return 0;
        }
        terms += length;
    }
    return terms;
}

static fw_value lower_transform(fw_lowering *l) {
    enum { UNSCALED, BY_ROOT, BY_COUNT }; // ATen's numbers.
    const fw_arg *dims = fw_arg_at(l, 1);
    const fw_meta *signal = signal_of(l);
    if (!count_terms(l)) {
        fw_decline(l, "only ATen has a kernel for a transform that is long, or whose length varies");
    }
    fw_value x = operand(l, 0);
    if (fw_arg_meta(l, 0)->is_conjugate) {
        fw_value is_real = is_zero(l, fw_position_along(l, shape_of(l, x), rank_of(l, x) - 1));
        x = where(l, is_real, x, negate(l, x));
    }
    x = l->detail == OF_REALS ? fw_reshape(l->graph, x, fw_dims_append(l->algebra, shape_of(l, x), FW_ONE))
                              : x;
    double count = 1;
    for (uint32_t n = 0; n < dims->count;
         n++) { // The last of the dimensions is the one whose other side is real.
        int dim = dim_at(l, l->detail == OF_REALS ? dims->count - 1 - n : n);
        int64_t length = fw_expr_hint(l->algebra, signal->sizes.at[dim]);
        bool makes_reals = l->detail == TO_REALS && n + 1 == dims->count;
        fw_expr needed = fw_expr_int(l->algebra, makes_reals ? length / 2 + 1 : length);
        if (!fw_expr_proves_le(l->algebra, needed, shape_of(l, x).at[dim])) {
            fw_decline(l, "its operand is too short");
        }
        transform t = {signal->sizes.at[dim],
                       {needed, l->out->sizes.at[dim]},
                       {shape_of(l, x).at[rank_of(l, x) - 1], fw_expr_int(l->algebra, 2 - makes_reals)},
                       l->detail == OF_REALS || (l->detail == OF_COMPLEX && fw_arg_bool(l, 3))};
        x = transformed(l, x, dim, &t);
        count *= (double)length;
    }
    int64_t scaling = fw_arg_int(l, 2);
    return scaling == UNSCALED ? x : times(l, x, 1 / (scaling == BY_ROOT ? sqrt(count) : count));
}

static void offer_transform(fw_lowering *l) {
    int64_t terms = count_terms(l);
    l->choice.kind = FW_CHOICE_FOURIER;
    l->choice.length = fw_expr_scale(l->algebra, fw_dims_product(l->algebra, l->out->sizes), terms);
    if (terms || !l->options->allow_fallback) {
        fw_offer(l, FW_FORM_PLAIN);
    }
    fw_offer(l, FW_FORM_LIBRARY);
}

const fw_rule fw_fourier_rules[] = {
    {"complex:_fft_r2c.default", lower_transform, OF_REALS, offer_transform},
    {"complex:_fft_c2c.default", lower_transform, OF_COMPLEX, offer_transform},
    {"complex:_fft_c2r.default", lower_transform, TO_REALS, offer_transform},
    {0},
};
