#include "random_graph.h"

#include "check.h"
#include "graph/build.h"
#include "graph/routines/argsort.h"
#include "graph/routines/matmul.h"
#include "graph/routines/scan.h"

enum { MAX_ELEMENTS = 6000, LIMIT = 20 };

typedef struct {
    fw_graph *graph;
    fw_algebra *algebra;
    uint64_t random;
    fw_expr symbols[2];
    fw_ids values;
} generator;

fw_scalar draw_whole(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)input;
    (void)position;
    int64_t value =
        random_between(random, dtype == FW_BOOL || dtype == FW_U8 ? 0 : -9, dtype == FW_BOOL ? 1 : 9);
    return fw_scalar_cast(dtype, FW_I64, (fw_scalar){.integer = value});
}

const int64_t *random_symbols(fw_context *context, uint64_t seed) {
    int64_t values[] = {random_between(&seed, 1, 5), random_between(&seed, 1, 19)};
    return fw_duplicate(context, values, 2, sizeof *values);
}

static int below(generator *g, int count) {
    return (int)random_between(&g->random, 0, count - 1);
}

static fw_expr random_size(generator *g) {
    static const int64_t sizes[] = {1, 2, 3, 4, 6, 8, 16, 17, 40};
    return below(g, 4) ? fw_expr_int(g->algebra, sizes[below(g, FW_COUNT(sizes))]) : g->symbols[below(g, 2)];
}

static fw_order random_order(generator *g, int rank) {
    int64_t keys[FW_MAX_RANK] = {0};
    for (int dim = below(g, 2) * rank; dim < rank; dim++) {
        keys[dim] = below(g, 100);
    }
    return fw_order_by(keys, rank);
}

static fw_dims random_strides(generator *g, fw_dims shape) {
    return fw_dense_strides(g->algebra, shape, random_order(g, shape.rank));
}

static fw_value new_input(generator *g, fw_dims shape) {
    fw_dtype dtype = below(g, 2) ? FW_F32 : (fw_dtype)below(g, FW_ELEMENT_TYPES);
    return fw_input_tensor(g->graph, dtype, FW_CPU, shape, random_strides(g, shape));
}

static fw_value as_number(generator *g, fw_value x) {
    return fw_dtype_of(g->graph, x) == FW_BOOL ? fw_cast(g->graph, x, FW_I32) : fw_widen(g->graph, x);
}

static fw_value bounded(generator *g, fw_value x) {
    fw_graph *graph = g->graph;
    return fw_binary(graph, FW_OP_MIN, fw_binary(graph, FW_OP_MAX, x, fw_integer(graph, x, -LIMIT)),
                     fw_integer(graph, x, LIMIT));
}

// An earlier value that broadcasts to this shape, or else a new input.
static fw_value partner(generator *g, fw_dims shape, fw_dtype dtype) {
    for (int attempt = 0; attempt < 6; attempt++) {
        fw_value x = g->values.at[below(g, (int)g->values.count)];
        fw_dims own = fw_shape_of(g->graph, x);
        bool fits = own.rank <= shape.rank;
        for (int dim = 0; fits && dim < own.rank; dim++) {
            fits = own.at[dim] == FW_ONE || own.at[dim] == shape.at[shape.rank - own.rank + dim];
        }
        if (fits || fw_dims_product(g->algebra, own) == fw_dims_product(g->algebra, shape)) {
            return fw_cast(g->graph, (fits ? fw_broadcast : fw_reshape)(g->graph, x, shape), dtype);
        }
    }
    return fw_cast(g->graph, new_input(g, shape), dtype);
}

static fw_value arithmetic(generator *g, fw_value x) {
    static const fw_op ops[] = {FW_OP_ADD, FW_OP_SUB, FW_OP_MUL, FW_OP_MIN, FW_OP_MAX, FW_OP_LT, FW_OP_EQ};
    x = as_number(g, x);
    fw_value y = partner(g, fw_shape_of(g->graph, x), fw_dtype_of(g->graph, x));
    fw_op op = ops[below(g, FW_COUNT(ops))];
    fw_value result = fw_binary(g->graph, op, x, y);
    if (fw_is_comparison(op)) {
        return below(g, 2) ? result : fw_select(g->graph, result, y, fw_unary(g->graph, FW_OP_NEG, x));
    }
    return bounded(g, result);
}

static fw_value convert(generator *g, fw_value x) {
    fw_dtype dtype = (fw_dtype)below(g, FW_ELEMENT_TYPES);
    return fw_narrow(g->graph, dtype == FW_U8 ? fw_unary(g->graph, FW_OP_ABS, as_number(g, x)) : x, dtype);
}

static fw_value rearrange(generator *g, fw_value x) {
    fw_algebra *algebra = g->algebra;
    fw_dims shape = fw_shape_of(g->graph, x);
    fw_dims index = fw_dims_index(algebra, shape);
    int dim = below(g, shape.rank);
    fw_expr size = shape.at[dim];
    fw_expr half = fw_expr_exact_div(algebra, size, fw_expr_int(algebra, 2));
    switch (below(g, 8)) {
    case 0: return fw_permute(g->graph, x, random_order(g, shape.rank));
    case 1:
        return fw_slice(g->graph, x, dim, fw_expr_div(algebra, size, fw_expr_int(algebra, 3)),
                        fw_expr_ceil_div(algebra, size, fw_expr_int(algebra, 2)));
    case 2:
        return fw_view(g->graph, x, shape,
                       fw_dims_with(index, dim,
                                    fw_expr_mod(algebra, fw_expr_sub(algebra, FW_ONE, index.at[dim]), size)));
    case 3:
        return fw_view(
            g->graph, x, shape,
            fw_dims_with(index, dim,
                         fw_expr_max(algebra, fw_expr_offset(algebra, index.at[dim], -2), FW_ZERO)));
    case 4: return fw_broadcast(g->graph, x, fw_dims_insert(algebra, shape, 0, random_size(g)));
    case 5:
        return half == FW_NONE ? x
                               : fw_reshape(g->graph, x,
                                            fw_dims_insert(algebra, fw_dims_with(shape, dim, half),
                                                           dim + below(g, 2), fw_expr_int(algebra, 2)));
    default:
        return dim == 0
                   ? x
                   : fw_reshape(g->graph, x,
                                fw_dims_remove(
                                    fw_dims_with(shape, dim, fw_expr_mul(algebra, size, shape.at[dim - 1])),
                                    dim - 1));
    }
}

static fw_op random_combine(generator *g) {
    static const fw_op ops[] = {FW_OP_ADD, FW_OP_ADD, FW_OP_MIN, FW_OP_MAX};
    return ops[below(g, FW_COUNT(ops))];
}

static fw_value reduce(generator *g, fw_value x) {
    x = as_number(g, x);
    fw_value total = bounded(
        g, fw_reduce(g->graph, random_combine(g), x, (uint32_t)below(g, 1 << fw_shape_of(g->graph, x).rank)));
    return below(g, 2) ? total : bounded(g, fw_binary(g->graph, FW_OP_SUB, x, total));
}

static fw_value random_indices(generator *g, fw_dims shape, int dim, fw_expr extent) {
    for (int n = 0, is_vector = below(g, 2); n < shape.rank && is_vector; n++) {
        shape.at[n] = n == dim ? shape.at[n] : FW_ONE;
    }
    fw_value x = fw_unary(g->graph, FW_OP_ABS, partner(g, shape, FW_I64));
    return fw_binary(g->graph, FW_OP_REM, x, fw_size(g->graph, x, extent));
}

static fw_value gather_or_scatter(generator *g, fw_value x) {
    fw_dims own = fw_shape_of(g->graph, x);
    int dim = below(g, own.rank);
    fw_dims shape = fw_dims_with(own, dim, random_size(g));
    fw_dims map = fw_dims_with(fw_dims_index(g->algebra, shape), dim, fw_indirect(g->graph, 0, own.at[dim]));
    fw_value indices = random_indices(g, shape, dim, own.at[dim]);
    if (below(g, 2)) {
        return fw_gather(g->graph, x, shape, map, &indices, 1);
    }
    x = as_number(g, x);
    return bounded(g, fw_scatter(g->graph, random_combine(g), x, partner(g, shape, fw_dtype_of(g->graph, x)),
                                 map, &indices, 1));
}

static fw_value overwrite(generator *g, fw_value x) {
    fw_dims own = fw_shape_of(g->graph, x);
    int dim = below(g, own.rank);
    fw_dims shape =
        fw_dims_with(own, dim, fw_expr_ceil_div(g->algebra, own.at[dim], fw_expr_int(g->algebra, 2)));
    fw_dims map = fw_dims_index(g->algebra, shape);
    fw_value values =
        below(g, 2) ? fw_slice(g->graph, x, dim, FW_ZERO, shape.at[dim]) : partner(g, shape, FW_I32);
    map.at[dim] = below(g, 2) ? fw_expr_scale(g->algebra, map.at[dim], 2)
                              : fw_expr_add(g->algebra, map.at[dim],
                                            fw_expr_sub(g->algebra, own.at[dim], shape.at[dim]));
    return fw_scatter(g->graph, FW_OP_NONE, x, fw_cast(g->graph, values, fw_dtype_of(g->graph, x)), map, NULL,
                      0);
}

static fw_value routine(generator *g, fw_value x) {
    fw_dims shape = fw_shape_of(g->graph, x);
    int dim = below(g, shape.rank);
    int kind = below(g, 4);
    if (kind < 2) {
        x = as_number(g, x);
        return bounded(g, kind ? fw_scan(g->graph, random_combine(g), x, dim)
                               : fw_argsort(g->graph, x, dim, (uint32_t)below(g, 2)));
    }
    static const fw_dtype floats[] = {FW_F16, FW_BF16, FW_F32, FW_F64};
    fw_dtype dtype = below(g, 4) ? FW_F32 : floats[below(g, 4)];
    int last = shape.rank - 1;
    fw_expr batch = shape.rank > 2 ? shape.at[0] : FW_ONE;
    fw_expr columns = random_size(g);
    x = fw_reshape(g->graph, fw_cast(g->graph, x, dtype),
                   FW_DIMS(batch, fw_dims_product(g->algebra, fw_dims_range(shape, shape.rank > 2, last)),
                           shape.at[last]));
    fw_value bias = below(g, 2) && !fw_is_half(dtype) ? partner(g, FW_DIMS(columns), dtype) : FW_NONE;
    return bounded(g, fw_widen(g->graph, fw_matmul(g->graph, x,
                                                   partner(g, FW_DIMS(batch, shape.at[last], columns), dtype),
                                                   bias, 0)));
}

static void add_results(generator *g, bool has_updates) {
    fw_graph *graph = g->graph;
    for (uint32_t n = 2, count = graph->inputs.count; has_updates && n < count; n++) {
        const fw_node *input = fw_node_of(graph, graph->inputs.at[n].value);
        if (below(g, 3) == 0) {
            fw_value x = below(g, 2) ? partner(g, input->shape, FW_I32)
                                     : (below(g, 2) ? arithmetic : overwrite)(g, graph->inputs.at[n].value);
            x = input->dtype == FW_U8 ? fw_cast(graph, x, FW_I32) : x;
            FW_PUSH(graph->context, graph->updates,
                    (fw_update){n, fw_cast(graph, x, input->dtype), input->strides, false});
            FW_PUSH(graph->context, g->values, x);
        }
    }
    for (uint32_t n = 0, count = (uint32_t)below(g, 4) + 1; n < count; n++) {
        fw_value x = n ? g->values.at[below(g, (int)g->values.count)] : FW_LAST(g->values);
        FW_PUSH(graph->context, graph->outputs,
                (fw_output){.value = fw_pin(graph, x, random_strides(g, fw_shape_of(graph, x)), n + 1),
                            .size = FW_NONE});
    }
}

fw_graph *random_graph(fw_context *context, uint64_t seed, bool has_updates) {
    static fw_value (*const steps[])(generator *, fw_value) = {
        arithmetic, arithmetic, arithmetic,        convert,   rearrange, rearrange,
        reduce,     reduce,     gather_or_scatter, overwrite, routine};
    generator g = {.algebra = fw_algebra_new(context), .random = seed};
    g.graph = fw_graph_new(context, g.algebra);
    for (uint32_t n = 0; n < 2; n++) {
        g.symbols[n] = fw_expr_symbol(g.algebra, 1, n ? 19 : 5);
        fw_bind_symbol(g.graph, &g.graph->bindings, g.symbols[n], (fw_binding){.source = n});
        FW_PUSH(context, g.graph->inputs, (fw_input){.value = FW_NONE});
    }
    fw_dims shape = {0};
    for (int rank = below(&g, 3) + 1; shape.rank < rank;) {
        shape = fw_dims_append(g.algebra, shape, random_size(&g));
    }
    FW_PUSH(context, g.values,
            new_input(&g, fw_dims_hint(g.algebra, shape) > MAX_ELEMENTS ? fw_dims_remove(shape, 0) : shape));
    for (int count = below(&g, 14) + 1; count > 0; count--) {
        fw_value x = below(&g, 3) ? FW_LAST(g.values) : g.values.at[below(&g, (int)g.values.count)];
        x = steps[below(&g, FW_COUNT(steps))](&g, x);
        if (fw_dims_hint(g.algebra, fw_shape_of(g.graph, x)) <= MAX_ELEMENTS &&
            fw_shape_of(g.graph, x).rank <= 5) {
            FW_PUSH(context, g.values, x);
        }
    }
    add_results(&g, has_updates);
    return g.graph;
}
