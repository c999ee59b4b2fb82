// Joining, padding and rearranging: every element of the result is one of an operand, at a known place.
#include "aten/families/common.h"

static fw_dims result_index(fw_lowering *l) {
    return fw_dims_index(l->algebra, l->out->sizes);
}

static fw_value blank(fw_lowering *l, fw_dims shape) {
    return fw_constant(l->graph, l->out->dtype, l->device, shape, (fw_scalar){0});
}

// x with `values` at every `step`th position of a dimension, from `start`.
static fw_value put_slice(fw_lowering *l, fw_value x, fw_value values, int dim, fw_expr start, fw_expr step) {
    fw_dims map = fw_dims_index(l->algebra, shape_of(l, values));
    map.at[dim] = fw_expr_add(l->algebra, start, fw_expr_mul(l->algebra, map.at[dim], step));
    return fw_scatter(l->graph, FW_OP_NONE, x, fw_cast(l->graph, values, dtype_of(l, x)), map, NULL, 0);
}

// Selects between a few pieces fuse with whatever comes next. If each piece is a single layer, that is quick
// on any target. Otherwise each is computed right into its part of the result, unless passes/select.c finds
// that the target would still rather select.
static bool has_single_layers(fw_lowering *l, const fw_arg *list, int dim) {
    bool is_so = list->count <= FW_MOST_SELECTED_PIECES;
    for (uint32_t n = 0; n < list->count && !l->detail; n++) {
        fw_dims shape = fw_tensor_meta(l->trace, list->items[n].tensor)->sizes;
        is_so = is_so && (fw_is_empty(shape) || shape.at[dim] == FW_ONE);
    }
    return is_so;
}

// The tensor of which the pieces are the slices, in their order, or FW_NONE.
static fw_value cut_tensor(fw_lowering *l, const fw_arg *list, int dim) {
    const fw_node *first = fw_node_of(l->graph, fw_item_tensor(l, &list->items[0]));
    fw_value whole = fw_is_plain_view(first) && !l->detail ? first->operands[0] : FW_NONE;
    if (whole == FW_NONE || !fw_dims_equal(shape_of(l, whole), l->out->sizes)) {
        return FW_NONE;
    }
    fw_expr start = FW_ZERO;
    for (uint32_t n = 0; n < list->count; n++) {
        fw_value piece = fw_item_tensor(l, &list->items[n]);
        fw_dims shape = shape_of(l, piece);
        if (shape.rank != l->out->sizes.rank ||
            piece != fw_slice(l->graph, whole, dim, start, shape.at[dim])) {
            return FW_NONE;
        }
        start = fw_expr_add(l->algebra, start, shape.at[dim]);
    }
    return whole;
}

// Each element of a vector picks its own among these single ones, by halving.
static fw_value pick_element(fw_lowering *l, fw_value place, const fw_arg *items, uint32_t first,
                             uint32_t end) {
    if (end - first == 1) {
        return fw_reshape(l->graph, fw_cast(l->graph, fw_item_tensor(l, &items[first]), l->out->dtype),
                          FW_SCALAR_SHAPE);
    }
    uint32_t middle = first + (end - first) / 2;
    fw_value lower = pick_element(l, place, items, first, middle);
    fw_value upper = pick_element(l, place, items, middle, end);
    return where(l, less(l, place, number(l, place, middle)), lower, upper);
}

// The detail tells a stack.
static fw_value lower_cat(fw_lowering *l) {
    const fw_arg *list = fw_arg_at(l, 0);
    fw_dims shape = l->out->sizes;
    int dim = fw_arg_dim(l, 1, shape.rank);
    fw_value whole = cut_tensor(l, list, dim);
    if (whole != FW_NONE) {
        return fw_cast(l->graph, whole, l->out->dtype);
    }
    // A stack of scalars, such as the norms of all gradients, would otherwise take a kernel for each.
    enum { MOST_PICKED = 2048 };
    if (shape.rank == 1 && l->detail && list->count > FW_MOST_SELECTED_PIECES && list->count <= MOST_PICKED) {
        return pick_element(l, fw_position_along(l, shape, 0), list->items, 0, list->count);
    }
    bool selects = has_single_layers(l, list, dim);
    fw_value pieces[FW_MOST_SELECTED_PIECES];
    uint32_t count = 0;
    fw_value joined = selects ? FW_NONE : fw_undefined(l->graph, l->out->dtype, l->device, shape);
    fw_expr start = FW_ZERO;
    for (uint32_t n = 0; n < list->count; n++) {
        fw_value piece = fw_cast(l->graph, fw_item_tensor(l, &list->items[n]), l->out->dtype);
        piece = l->detail ? fw_reshape(l->graph, piece, fw_dims_with(shape, dim, FW_ONE)) : piece;
        if (fw_is_empty(shape_of(l, piece))) {
            continue;
        }
        if (selects) {
            pieces[count++] = piece;
        } else {
            joined = fw_put_piece(l->graph, joined, piece, dim, start);
        }
        start = fw_expr_add(l->algebra, start, shape_of(l, piece).at[dim]);
    }
    return selects ? fw_select_pieces(l->graph, pieces, count, shape, dim) : joined;
}

// A position that counts from the end if it is negative.
static fw_expr wrapped(fw_lowering *l, uint32_t position, fw_expr size) {
    fw_expr place = fw_arg_given(l, position) ? fw_arg_size(l, position) : FW_ZERO;
    if (fw_expr_proves_le(l->algebra, FW_ZERO, place)) {
        return place;
    }
    if (!fw_expr_proves_le(l->algebra, fw_expr_offset(l->algebra, place, 1), FW_ZERO)) {
        fw_decline(l, "the sign of a position is not known");
    }
    return fw_expr_max(l->algebra, fw_expr_add(l->algebra, place, size), FW_ZERO);
}

static bool overlaps_itself(fw_lowering *l, const fw_meta *meta) {
    int64_t strides[FW_MAX_RANK];
    for (int dim = 0; dim < meta->sizes.rank; dim++) {
        strides[dim] = fw_expr_hint(l->algebra, meta->strides.at[dim]);
    }
    fw_order order = fw_order_by(strides, meta->sizes.rank);
    int64_t reach = 0;
    for (int n = meta->sizes.rank; n-- > 0;) {
        int64_t steps = fw_expr_hint(l->algebra, meta->sizes.at[order.at[n]]) - 1;
        if (steps > 0 && strides[order.at[n]] <= reach) {
            return true;
        }
        reach += FW_MAX(steps, 0) * strides[order.at[n]];
    }
    return false;
}

// The detail tells a gradient, which goes into zeros, from a write into the first argument.
static fw_value destination(fw_lowering *l) {
    if (overlaps_itself(l, l->out)) {
        fw_decline(l, "its result overlaps itself, so one write changes several elements");
    }
    return l->detail ? blank(l, l->out->sizes) : fw_arg_tensor(l, 0);
}

static fw_value lower_put_slice(fw_lowering *l) {
    fw_dims shape = l->out->sizes;
    int dim = fw_arg_dim(l, 2, shape.rank);
    fw_value values = fw_arg_tensor(l, !l->detail);
    fw_expr start = wrapped(l, 3, shape.at[dim]);
    fw_expr length = shape_of(l, values).at[dim];
    if (l->form != FW_FORM_SELECT) {
        return put_slice(l, destination(l), values, dim, start, fw_arg_size(l, 5));
    }
    fw_dims index = result_index(l);
    fw_expr place = fw_expr_sub(l->algebra, index.at[dim], start);
    values = fw_view(l->graph, values, shape, fw_dims_with(index, dim, fw_clamp_index(l, place, length)));
    return zero_unless(l, fw_is_within(l, shape, place, length), values);
}

static void offer_slice_gradient(fw_lowering *l) {
    fw_dims shape = fw_arg_meta(l, 0)->sizes;
    l->choice.kind = FW_CHOICE_SLICE_GRADIENT;
    fw_offer(l, FW_FORM_PLAIN);
    if (fw_arg_size(l, 5) == FW_ONE && !fw_is_empty(shape) &&
        fw_expr_proves_le(l->algebra, FW_ONE, shape.at[fw_arg_dim(l, 2, shape.rank)])) {
        fw_offer(l, FW_FORM_SELECT);
    }
}

static fw_value lower_put_layer(fw_lowering *l) {
    int dim = fw_arg_dim(l, 2, l->out->sizes.rank);
    fw_value layer =
        fw_reshape(l->graph, fw_arg_tensor(l, !l->detail), fw_dims_with(l->out->sizes, dim, FW_ONE));
    return put_slice(l, destination(l), layer, dim, wrapped(l, 3, l->out->sizes.at[dim]), FW_ONE);
}

static fw_value lower_put_diagonal(fw_lowering *l) {
    int rank = l->out->sizes.rank;
    int64_t offset = fw_arg_int(l, 2);
    int row = fw_arg_dim(l, 3, rank);
    int column = fw_arg_dim(l, 4, rank);
    fw_value values = fw_cast(l->graph, fw_arg_tensor(l, !l->detail), l->out->dtype);
    fw_dims index = fw_dims_index(l->algebra, shape_of(l, values));
    fw_dims map = {.rank = rank};
    for (int dim = 0, next = 0; dim < rank; dim++) {
        int64_t shift = FW_MAX(dim == row ? -offset : offset, 0);
        map.at[dim] = dim == row || dim == column ? fw_expr_offset(l->algebra, index.at[rank - 2], shift)
                                                  : index.at[next++];
    }
    return fw_scatter(l->graph, FW_OP_NONE, destination(l), values, map, NULL, 0);
}

static fw_value lower_diag_embed(fw_lowering *l) {
    fw_arg args[] = {l->args[0], {.kind = FW_ARG_NONE}, l->args[1], l->args[2], l->args[3]};
    return fw_lower_as(l, "diagonal_backward", args, FW_COUNT(args), l->out);
}

// The result keeps the storage of the first argument, which must be all of its own.
static fw_value lower_put_strided(fw_lowering *l) {
    fw_algebra *algebra = l->algebra;
    const fw_meta *base = fw_arg_meta(l, 0);
    fw_value values = fw_cast(l->graph, fw_arg_tensor(l, 1), l->out->dtype);
    fw_dims strides = fw_arg_sizes(l, 3);
    fw_expr start = fw_arg_given(l, 4) ? fw_expr_sub(algebra, fw_arg_size(l, 4), base->offset) : FW_ZERO;
    fw_expr end = fw_expr_add(algebra, start, fw_span(algebra, shape_of(l, values), strides));
    fw_order order;
    if (!fw_is_dense(algebra, base->sizes, base->strides, &order) || base->offset != FW_ZERO ||
        !fw_expr_proves_le(algebra, end, fw_dims_product(algebra, base->sizes))) {
        fw_decline(l, "it may reach beyond its tensor's own elements");
    }
    fw_expr place = fw_expr_add(algebra, start,
                                fw_address(algebra, fw_dims_index(algebra, shape_of(l, values)), strides));
    return fw_scatter(l->graph, FW_OP_NONE, fw_arg_tensor(l, 0), values,
                      fw_locate(algebra, place, base->sizes, base->strides, order), NULL, 0);
}

static fw_value lower_unfold_backward(fw_lowering *l) {
    fw_value gradient = operand(l, 0);
    int rank = l->out->sizes.rank;
    if (rank == 0) {
        return sum_over(l, gradient, all_dims(rank_of(l, gradient)));
    }
    int dim = fw_arg_dim(l, 2, rank);
    fw_dims index = fw_dims_index(l->algebra, shape_of(l, gradient));
    index.at[dim] =
        fw_expr_add(l->algebra, fw_expr_scale(l->algebra, index.at[dim], fw_arg_int(l, 4)), index.at[rank]);
    return fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, gradient, l->out->sizes), gradient,
                      fw_dims_range(index, 0, rank), NULL, 0);
}

enum { CONSTANT, REPLICATE, REFLECT };

// The element of `source` that each element of the padded shape copies.
static fw_dims padding_map(fw_lowering *l, fw_dims padded, fw_dims source, uint32_t amounts,
                           fw_value *is_inside) {
    fw_algebra *algebra = l->algebra;
    const fw_arg *list = fw_arg_at(l, amounts);
    fw_dims map = fw_dims_index(algebra, padded);
    for (uint32_t n = 0; n < list->count / 2; n++) {
        int dim = padded.rank - 1 - (int)n;
        fw_expr place = fw_expr_sub(algebra, map.at[dim], fw_item_size(l, &list->items[2 * n]));
        if (is_inside) {
            *is_inside = both(l, *is_inside, fw_is_within(l, padded, place, source.at[dim]));
        }
        map.at[dim] = fw_clamp_index(l, place, source.at[dim]);
        if (l->detail == REFLECT) {
            map.at[dim] = fw_expr_sub(algebra, fw_expr_scale(algebra, map.at[dim], 2), place);
        }
    }
    return map;
}

static fw_value lower_pad(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    fw_value is_inside =
        fw_constant(l->graph, FW_BOOL, l->device, FW_SCALAR_SHAPE, (fw_scalar){.integer = 1});
    fw_value padded =
        fw_view(l->graph, x, l->out->sizes, padding_map(l, l->out->sizes, shape_of(l, x), 1, &is_inside));
    if (l->detail != CONSTANT) {
        return padded;
    }
    for (int dim = 0; dim < rank_of(l, x) && !fw_is_empty(shape_of(l, x)); dim++) {
        fw_expr size = shape_of(l, x).at[dim];
        if (size != l->out->sizes.at[dim] && !fw_expr_proves_le(l->algebra, FW_ONE, size)) {
            fw_decline(l, "it pads a dimension that may be empty");
        }
    }
    fw_value fill = fw_cast(l->graph, operand(l, 2), l->out->dtype);
    return fw_is_empty(shape_of(l, x)) ? fill : where(l, is_inside, padded, fill);
}

static fw_value lower_pad_backward(fw_lowering *l) {
    fw_value gradient = operand(l, 0);
    fw_dims map = padding_map(l, shape_of(l, gradient), l->out->sizes, 2, NULL);
    return fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, gradient, l->out->sizes), gradient, map, NULL, 0);
}

static fw_value lower_flip(fw_lowering *l) {
    fw_dims map = result_index(l);
    uint32_t dims = fw_arg_at(l, 1)->count ? fw_arg_dim_bits(l, 1, map.rank) : 0;
    for (int dim = 0; dim < map.rank; dim++) {
        if (dims >> dim & 1) {
            map.at[dim] =
                fw_expr_sub(l->algebra, fw_expr_offset(l->algebra, l->out->sizes.at[dim], -1), map.at[dim]);
        }
    }
    return fw_view(l->graph, fw_arg_tensor(l, 0), l->out->sizes, map);
}

static fw_value lower_roll(fw_lowering *l) {
    fw_algebra *algebra = l->algebra;
    const fw_arg *dims = fw_arg_at(l, 2);
    bool is_flat = dims->kind == FW_ARG_LIST && dims->count == 0;
    fw_dims shape =
        is_flat || l->out->sizes.rank == 0 ? FW_DIMS(fw_dims_product(algebra, l->out->sizes)) : l->out->sizes;
    fw_dims map = fw_dims_index(algebra, shape);
    fw_dims shifts = fw_arg_sizes(l, 1);
    for (int n = 0; n < shifts.rank; n++) {
        int dim =
            is_flat ? 0 : fw_item_dim(l, dims->kind == FW_ARG_LIST ? &dims->items[n] : dims, shape.rank);
        fw_expr ahead = fw_expr_mod(algebra, fw_expr_scale(algebra, shifts.at[n], -1), shape.at[dim]);
        map.at[dim] = fw_expr_mod(algebra, fw_expr_add(algebra, map.at[dim], ahead), shape.at[dim]);
    }
    return fw_view(l->graph, fw_reshape(l->graph, fw_arg_tensor(l, 0), shape), shape, map);
}

static fw_value lower_repeat(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    fw_dims source = shape_of(l, x);
    fw_dims map = fw_dims_range(result_index(l), l->out->sizes.rank - source.rank, l->out->sizes.rank);
    for (int dim = 0; dim < map.rank; dim++) {
        map.at[dim] = fw_expr_mod(l->algebra, map.at[dim], source.at[dim]);
    }
    return fw_view(l->graph, x, l->out->sizes, map);
}

// All diagonals past the last column mean the same, and one such as `sys.maxsize` would overflow when a row
// is added to it.
static fw_expr triangle_diagonal(fw_lowering *l) {
    fw_expr diagonal = fw_arg_size(l, 1);
    int64_t number = 0;
    bool is_near = fw_expr_is_int(l->algebra, diagonal, &number) && number <= INT32_MAX;
    return is_near ? diagonal : fw_expr_min(l->algebra, diagonal, l->out->sizes.at[l->out->sizes.rank - 1]);
}

static fw_value lower_triangle(fw_lowering *l) {
    fw_dims index = result_index(l);
    fw_value row =
        positions(l, l->out->sizes, fw_expr_add(l->algebra, index.at[index.rank - 2], triangle_diagonal(l)));
    fw_value column = positions(l, l->out->sizes, index.at[index.rank - 1]);
    return zero_unless(l, l->detail ? at_most(l, row, column) : at_most(l, column, row), fw_arg_tensor(l, 0));
}

#define IN_EACH_RANK(name, suffix) \
    name "1d" suffix ".default " name "2d" suffix ".default " name "3d" suffix ".default"

const fw_rule fw_movement_rules[] = {
    {"cat.default", lower_cat, false, NULL},
    {"stack.default", lower_cat, true, NULL},
    {"slice_scatter.default", lower_put_slice, false, NULL},
    {"slice_backward.default", lower_put_slice, true, offer_slice_gradient},
    {"select_scatter.default", lower_put_layer, false, NULL},
    {"select_backward.default", lower_put_layer, true, NULL},
    {"diagonal_scatter.default", lower_put_diagonal, false, NULL},
    {"diagonal_backward.default", lower_put_diagonal, true, NULL},
    {"diag_embed.default", lower_diag_embed, 0, NULL},
    {"as_strided_scatter.default", lower_put_strided, 0, NULL},
    {"unfold_backward.default", lower_unfold_backward, 0, NULL},
    {"constant_pad_nd.default", lower_pad, CONSTANT, fw_offer_guarded},
    {IN_EACH_RANK("replication_pad", ""), lower_pad, REPLICATE, fw_offer_guarded},
    {IN_EACH_RANK("reflection_pad", ""), lower_pad, REFLECT, fw_offer_guarded},
    {IN_EACH_RANK("replication_pad", "_backward"), lower_pad_backward, REPLICATE, fw_offer_guarded},
    {IN_EACH_RANK("reflection_pad", "_backward"), lower_pad_backward, REFLECT, fw_offer_guarded},
    {"flip.default", lower_flip, 0, NULL},
    {"roll.default", lower_roll, 0, fw_offer_guarded},
    {"repeat.default", lower_repeat, 0, NULL},
    {"tril.default", lower_triangle, false, NULL},
    {"triu.default", lower_triangle, true, NULL},
    {0},
};
