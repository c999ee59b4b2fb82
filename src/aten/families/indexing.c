// Gathers and scatters, whose places come from tensors. Every index is checked.
#include "aten/families/common.h"

static fw_value wrapped_index(fw_lowering *l, fw_value index, fw_expr extent) {
    index = fw_cast(l->graph, index, FW_I64);
    index = where(l, is_negative(l, index), add(l, index, fw_size(l->graph, index, extent)), index);
    return fw_checked_index(l, index, extent, FW_FAULT_INDEX);
}

// Where a list of indices points: for each element of `shape`, the element `map` of the indexed tensor.
typedef struct {
    fw_dims shape, map;
    fw_value indices[FW_MAX_RANK];
    uint32_t count;
} selection;

// The indices' common shape stands where they do if they are adjacent, and otherwise comes first.
static selection select_by(fw_lowering *l, fw_dims source, const fw_arg *list) {
    fw_algebra *algebra = l->algebra;
    selection chosen = {.map.rank = source.rank};
    fw_dims common = {0};
    uint32_t indexed = 0;
    for (uint32_t dim = 0; dim < list->count; dim++) {
        if (list->items[dim].kind == FW_ARG_TENSOR) {
            fw_value index = fw_item_tensor(l, &list->items[dim]);
            if (dtype_of(l, index) == FW_BOOL || dtype_of(l, index) == FW_U8 || (int)dim >= source.rank) {
                fw_decline(l, "it indexes with a mask");
            }
            chosen.indices[chosen.count++] = wrapped_index(l, index, source.at[dim]);
            common = fw_broadcast_shape(l->graph, common, shape_of(l, index));
            indexed |= 1U << dim;
        }
    }
    int first = indexed ? __builtin_ctz(indexed) : 0;
    first = (indexed >> first) & ((indexed >> first) + 1) ? 0 : first;
    chosen.shape = fw_dims_join(algebra, fw_dims_range(source, 0, first), common);
    fw_dims trailing = {0};
    for (int dim = 0, k = 0; dim < source.rank; dim++) {
        if (indexed >> dim & 1) {
            chosen.map.at[dim] = fw_indirect(l->graph, (uint32_t)k++, source.at[dim]);
        } else if (dim < first) {
            chosen.map.at[dim] = fw_expr_variable(algebra, (uint32_t)dim, source.at[dim]);
        } else {
            chosen.map.at[dim] = fw_expr_variable(algebra, (uint32_t)chosen.shape.rank, source.at[dim]);
            chosen.shape = fw_dims_append(algebra, chosen.shape, source.at[dim]);
            trailing.at[trailing.rank++] = FW_ONE;
        }
    }
    for (uint32_t k = 0; k < chosen.count; k++) {
        chosen.indices[k] = fw_reshape(l->graph, chosen.indices[k],
                                       fw_dims_join(algebra, shape_of(l, chosen.indices[k]), trailing));
    }
    return chosen;
}

static fw_value lower_index(fw_lowering *l) {
    fw_value x = fw_arg_tensor(l, 0);
    selection chosen = select_by(l, shape_of(l, x), fw_arg_at(l, 1));
    return fw_gather(l->graph, x, chosen.shape, chosen.map, chosen.indices, chosen.count);
}

// A tensor or number, in the type that a scatter with this `combine` works in.
static fw_value scattered(fw_lowering *l, uint32_t position, fw_op combine) {
    fw_value x = operand(l, position);
    if (combine == FW_OP_NONE) {
        return fw_arg_at(l, position)->kind == FW_ARG_TENSOR ? fw_narrow(l->graph, x, l->out->dtype)
                                                             : fw_cast(l->graph, x, l->out->dtype);
    }
    return numeric(l, x);
}

// One value under one mask needs no list of places. Gives FW_NONE for any other write.
static fw_value put_under_mask(fw_lowering *l, fw_value x, fw_value value, fw_op combine) {
    const fw_arg *list = fw_arg_at(l, 1);
    fw_value mask = FW_NONE;
    for (uint32_t n = 0; n < list->count; n++) {
        if (list->items[n].kind == FW_ARG_TENSOR) {
            fw_value index = fw_item_tensor(l, &list->items[n]);
            if (mask != FW_NONE || dtype_of(l, index) != FW_BOOL ||
                fw_dims_product(l->algebra, shape_of(l, value)) != FW_ONE) {
                return FW_NONE;
            }
            fw_dims shape = shape_of(l, index);
            while ((int)n + shape.rank < rank_of(l, x)) {
                shape.at[shape.rank++] = FW_ONE;
            }
            mask = fw_reshape(l->graph, index, shape);
        }
    }
    value = mask == FW_NONE ? value : fw_reshape(l->graph, value, FW_SCALAR_SHAPE);
    return mask == FW_NONE ? FW_NONE : where(l, mask, combine ? add(l, x, value) : value, x);
}

static fw_value lower_index_put(fw_lowering *l) {
    fw_op combine = fw_arg_bool(l, 3) ? FW_OP_ADD : FW_OP_NONE;
    fw_value x = scattered(l, 0, combine);
    fw_value values = scattered(l, 2, combine);
    fw_value masked = put_under_mask(l, x, values, combine);
    if (masked != FW_NONE) {
        return masked;
    }
    selection chosen = select_by(l, shape_of(l, x), fw_arg_at(l, 1));
    fw_dims shape = shape_of(l, values);
    while (shape.rank > chosen.shape.rank && shape.at[0] == FW_ONE) {
        shape = fw_dims_remove(shape, 0);
    }
    values = fw_broadcast(l->graph, fw_reshape(l->graph, values, shape), chosen.shape);
    return fw_scatter(l->graph, combine, x, values, chosen.map, chosen.indices, chosen.count);
}

// Most of these operators take a tensor, a dimension and an index.
typedef struct {
    fw_value x, index;
    int dim;
} along;

static along read_along(fw_lowering *l, fw_value x, fw_fault fault) {
    along a = {.x = fw_at_least_1d(l, x), .dim = fw_arg_dim(l, 1, rank_of(l, x))};
    fw_value index = fw_at_least_1d(l, fw_arg_tensor(l, 2));
    fw_expr extent = shape_of(l, a.x).at[a.dim];
    a.index = fault ? fw_checked_index(l, index, extent, fault) : wrapped_index(l, index, extent);
    return a;
}

// The same, where the index is a vector that stands for whole layers.
static along read_layers(fw_lowering *l, fw_value x, fw_fault fault) {
    along a = read_along(l, x, fault);
    fw_dims shape = fw_dims_with(shape_of(l, a.x), a.dim, shape_of(l, a.index).at[0]);
    a.index = fw_broadcast(l->graph, fw_along(l, a.index, a.dim, shape.rank), shape);
    return a;
}

static fw_value lower_gather(fw_lowering *l) {
    along a = read_along(l, fw_arg_tensor(l, 0), FW_FAULT_POSITION);
    return fw_take_along(l, a.x, a.dim, a.index);
}

static fw_value lower_index_select(fw_lowering *l) {
    bool is_eagers_own_case = fw_arg_dim(l, 1, l->out->sizes.rank) == 1;
    along a = read_layers(l, fw_arg_tensor(l, 0), is_eagers_own_case ? FW_FAULT_POSITION : FW_FAULT_INDEX);
    return fw_take_along(l, a.x, a.dim, a.index);
}

// The part of a source that the index covers.
static fw_value source_for(fw_lowering *l, fw_value source, const along *a) {
    fw_dims shape = shape_of(l, a->index);
    return rank_of(l, source) ? fw_view(l->graph, source, shape, fw_dims_index(l->algebra, shape))
                              : fw_broadcast(l->graph, source, shape);
}

static fw_value put(fw_lowering *l, fw_op combine, const along *a, fw_value source) {
    return fw_is_empty(shape_of(l, a->index))
               ? a->x
               : fw_put_along(l, combine, a->x, a->dim, a->index, source_for(l, source, a));
}

static fw_op combine_named(fw_lowering *l, uint32_t position) {
    static const struct {
        const char *name;
        fw_op combine;
    } names[] = {{"add", FW_OP_ADD},  {"sum", FW_OP_ADD},  {"mean", FW_OP_ADD}, {"multiply", FW_OP_MUL},
                 {"prod", FW_OP_MUL}, {"amax", FW_OP_MAX}, {"amin", FW_OP_MIN}};
    for (size_t n = 0; n < FW_COUNT(names); n++) {
        if (fw_arg_is_text(l, position, names[n].name)) {
            return names[n].combine;
        }
    }
    fw_decline(l, "it names an unknown reduction");
}

static fw_value lower_scatter(fw_lowering *l) {
    fw_op combine = fw_arg_given(l, 4) ? combine_named(l, 4) : (fw_op)l->detail;
    along a = read_along(l, scattered(l, 0, combine), FW_FAULT_POSITION);
    return put(l, combine, &a, scattered(l, 3, combine));
}

static fw_value lower_scatter_reduce(fw_lowering *l) {
    fw_op combine = combine_named(l, 4);
    along a = (l->detail ? read_layers : read_along)(l, scattered(l, 0, combine), FW_FAULT_POSITION);
    bool includes_self = fw_arg_bool(l, 5);
    if (!includes_self) {
        fw_dtype dtype = dtype_of(l, a.x);
        a.x =
            put(l, FW_OP_NONE, &a,
                fw_constant(l->graph, dtype, l->device, FW_SCALAR_SHAPE, fw_scalar_identity(combine, dtype)));
    }
    fw_value total = put(l, combine, &a, scattered(l, 3, combine));
    if (!fw_arg_is_text(l, 4, "mean")) {
        return total;
    }
    fw_value one = number(l, total, 1);
    a.x = fw_broadcast(l->graph, number(l, total, includes_self), shape_of(l, total));
    fw_value count = binary(l, FW_OP_MAX, put(l, FW_OP_ADD, &a, one), one);
    if (!fw_is_float(l->out->dtype)) {
        total = where(l, is_negative(l, total), subtract(l, total, subtract(l, count, one)),
                      total); // Rounds down.
    }
    return divide(l, total, count);
}

static fw_value lower_index_add(fw_lowering *l) {
    int rank = l->out->sizes.rank;
    int dim = fw_arg_dim(l, 1, rank);
    bool is_eagers_scatter = rank > 1 && (dim == 0 || dim == rank - 1) && fw_arg_equals(l, 4, 1) &&
                             fw_arg_meta(l, 2)->dtype == FW_I64;
    along a =
        read_layers(l, scattered(l, 0, FW_OP_ADD), is_eagers_scatter ? FW_FAULT_POSITION : FW_FAULT_INDEX);
    return put(l, FW_OP_ADD, &a, multiply(l, scattered(l, 3, FW_OP_ADD), scattered(l, 4, FW_OP_ADD)));
}

// The detail is the fault of a bad index, or 0 if it may count from the end.
static fw_value lower_index_copy(fw_lowering *l) {
    along a = read_layers(l, fw_arg_tensor(l, 0), (fw_fault)l->detail);
    return put(l, FW_OP_NONE, &a, scattered(l, 3, FW_OP_NONE));
}

static selection select_rows(fw_lowering *l, fw_dims table, uint32_t position) {
    fw_value ids = fw_checked_index(l, fw_arg_tensor(l, position), table.at[0], FW_FAULT_INDEX);
    selection chosen = {.shape = fw_dims_append(l->algebra, shape_of(l, ids), table.at[1]), .count = 1};
    chosen.map = FW_DIMS(fw_indirect(l->graph, 0, table.at[0]),
                         fw_dims_index(l->algebra, chosen.shape).at[chosen.shape.rank - 1]);
    chosen.indices[0] = fw_reshape(l->graph, ids, fw_dims_with(chosen.shape, chosen.shape.rank - 1, FW_ONE));
    return chosen;
}

static fw_value lower_embedding(fw_lowering *l) {
    fw_value table = fw_arg_tensor(l, 0);
    selection chosen = select_rows(l, shape_of(l, table), 1);
    return fw_gather(l->graph, table, chosen.shape, chosen.map, chosen.indices, 1);
}

static fw_value lower_embedding_backward(fw_lowering *l) {
    selection chosen = select_rows(l, l->out->sizes, 1);
    fw_value ids = chosen.indices[0];
    fw_value gradient = zero_where(l, equal(l, ids, fw_arg_as(l, 3, FW_I64)), operand(l, 0));
    if (fw_arg_bool(l, 4)) {
        fw_dims row = FW_DIMS(chosen.map.at[0]);
        fw_value ones = fw_broadcast(l->graph, number(l, gradient, 1), shape_of(l, ids));
        fw_value counts = fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, gradient, FW_DIMS(l->out->sizes.at[0])),
                                     ones, row, &ids, 1);
        gradient = divide(l, gradient, fw_gather(l->graph, counts, shape_of(l, ids), row, &ids, 1));
    }
    return fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, gradient, l->out->sizes), gradient, chosen.map, &ids,
                      1);
}

// The bag of each id is the number of offsets up to it, less one. An id past the last offset is in no bag.
static fw_value lower_embedding_bag(fw_lowering *l) {
    enum { SUM = 0, MEAN = 1, MAX = 2 }; // ATen's numbers.
    fw_value table = operand(l, 0);
    selection chosen = select_rows(l, shape_of(l, table), 1);
    int64_t mode = fw_arg_int(l, 4);
    for (uint32_t n = 1; n < l->result_count; n++) {
        if (fw_wants_result(l, n)) {
            fw_decline(l, "its gradient needs the bookkeeping of ATen's kernel");
        }
    }
    fw_expr room = fw_expr_offset(l->algebra, chosen.shape.at[0], 1);
    fw_value starts = fw_checked_index(l, fw_arg_tensor(l, 2), room, FW_FAULT_POSITION);
    fw_value marks = fw_put_along(l, FW_OP_ADD, fw_zeros(l, starts, FW_DIMS(room)), 0, starts,
                                  fw_broadcast(l->graph, number(l, starts, 1), shape_of(l, starts)));
    fw_value bags = plus(
        l, fw_slice(l->graph, fw_scan(l->graph, FW_OP_ADD, marks, 0), 0, FW_ZERO, chosen.shape.at[0]), -1);
    bags = fw_along(l, bags, 0, 2);
    fw_value counts = both(l, less(l, bags, fw_size(l->graph, bags, l->out->sizes.at[0])),
                           unequal(l, chosen.indices[0], fw_arg_as(l, 8, FW_I64)));
    bags = fw_checked_index(l, zero_unless(l, counts, bags), l->out->sizes.at[0], FW_FAULT_POSITION);
    fw_value rows = fw_gather(l->graph, table, chosen.shape, chosen.map, chosen.indices, 1);
    rows = fw_arg_given(l, 6) ? multiply(l, rows, fw_along(l, operand(l, 6), 0, 2)) : rows;
    fw_value nothing = number(l, rows, mode == MAX ? -INFINITY : 0);
    fw_value totals =
        fw_put_along(l, mode == MAX ? FW_OP_MAX : FW_OP_ADD, fw_broadcast(l->graph, nothing, l->out->sizes),
                     0, bags, where(l, counts, rows, nothing));
    fw_value sizes = fw_put_along(l, FW_OP_ADD, fw_zeros(l, rows, fw_dims_with(l->out->sizes, 1, FW_ONE)), 0,
                                  bags, fw_cast(l->graph, counts, dtype_of(l, rows)));
    return mode == SUM ? totals
                       : zero_where(l, is_zero(l, sizes), mode == MEAN ? divide(l, totals, sizes) : totals);
}

// Fatwood sorts the rows into bags that they are in already.
static void offer_embedding_bag(fw_lowering *l) {
    fw_offer_guarded(l);
    l->choice.slow_elements =
        fw_expr_mul(l->algebra, fw_dims_product(l->algebra, fw_arg_meta(l, 1)->sizes), l->out->sizes.at[1]);
}

static fw_value flattened(fw_lowering *l, fw_value x) {
    return fw_reshape(l->graph, x, FW_DIMS(fw_dims_product(l->algebra, shape_of(l, x))));
}

static fw_value lower_take(fw_lowering *l) {
    fw_value x = flattened(l, fw_arg_tensor(l, 0));
    return fw_take_along(l, x, 0, wrapped_index(l, flattened(l, fw_arg_tensor(l, 1)), shape_of(l, x).at[0]));
}

static fw_value lower_put(fw_lowering *l) {
    fw_op combine = fw_arg_bool(l, 3) ? FW_OP_ADD : FW_OP_NONE;
    fw_value x = flattened(l, scattered(l, 0, combine));
    fw_value index = wrapped_index(l, flattened(l, fw_arg_tensor(l, 1)), shape_of(l, x).at[0]);
    return fw_put_along(l, combine, x, 0, index, flattened(l, scattered(l, 2, combine)));
}

static fw_value lower_masked_scatter(fw_lowering *l) {
    fw_value mask = flattened(l, fw_broadcast(l->graph, fw_arg_as(l, 1, FW_BOOL), l->out->sizes));
    fw_value source = flattened(l, fw_arg_tensor(l, 2));
    fw_value place =
        zero_unless(l, mask, plus(l, fw_scan(l->graph, FW_OP_ADD, fw_cast(l->graph, mask, FW_I64), 0), -1));
    fw_dims shape = shape_of(l, source);
    if (!fw_expr_proves_le(l->algebra, FW_ONE, shape.at[0])) {
        // The elements outside the mask read the source's first, so it gets a spare one after its last.
        fw_value is_spare = both(l, mask, equal(l, place, fw_size(l->graph, place, shape.at[0])));
        place = where(l, is_spare, number(l, place, -1), place);
        source = fw_scatter(l->graph, FW_OP_NONE,
                            fw_zeros(l, source, FW_DIMS(fw_expr_offset(l->algebra, shape.at[0], 1))), source,
                            fw_dims_index(l->algebra, shape), NULL, 0);
    }
    fw_value taken =
        fw_take_along(l, source, 0, fw_checked_index(l, place, shape_of(l, source).at[0], FW_FAULT_POSITION));
    return where(l, mask, taken, flattened(l, fw_broadcast(l->graph, fw_arg_tensor(l, 0), l->out->sizes)));
}

const fw_rule fw_indexing_rules[] = {
    {"index.Tensor _unsafe_index.Tensor", lower_index, 0, NULL},
    {"index_put.default _unsafe_index_put.default _index_put_impl.default", lower_index_put, 0, NULL},
    {"gather.default", lower_gather, 0, NULL},
    {"index_select.default", lower_index_select, 0, NULL},
    {"scatter.src scatter.value scatter.reduce scatter.value_reduce", lower_scatter, FW_OP_NONE, NULL},
    {"scatter_add.default", lower_scatter, FW_OP_ADD, NULL},
    {"scatter_reduce.two", lower_scatter_reduce, false, NULL},
    {"index_reduce.default", lower_scatter_reduce, true, NULL},
    {"index_add.default", lower_index_add, 0, NULL},
    {"index_copy.default", lower_index_copy, FW_FAULT_INDEX, NULL},
    {"index_fill.int_Scalar index_fill.int_Tensor", lower_index_copy, 0, NULL},
    {"embedding.default", lower_embedding, 0, NULL},
    {"embedding_dense_backward.default", lower_embedding_backward, 0, NULL},
    {"_embedding_bag.default _embedding_bag_forward_only.default", lower_embedding_bag, 0,
     offer_embedding_bag},
    {"take.default", lower_take, 0, NULL},
    {"put.default", lower_put, 0, NULL},
    {"masked_scatter.default", lower_masked_scatter, 0, NULL},
    {0},
};
