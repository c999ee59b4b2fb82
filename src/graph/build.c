// Each function fills in a node, broadcasting operands and working out shapes and maps, and hands it to
// `fw_build` in simplify.c.
#include "graph/build.h"

// A node that takes its type and device from its first operand.
static fw_node derived(const fw_graph *graph, fw_op op, fw_dims shape, const fw_value *operands,
                       uint32_t count) {
    const fw_node *first = fw_node_of(graph, operands[0]);
    return (fw_node){.op = op,
                     .dtype = first->dtype,
                     .device = first->device,
                     .shape = shape,
                     .operand_count = count,
                     .operands = operands};
}

fw_value fw_input_tensor(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape, fw_dims strides) {
    uint32_t number = graph->inputs.count;
    fw_node node = {.op = FW_OP_INPUT,
                    .dtype = dtype,
                    .device = device,
                    .input = number,
                    .shape = shape,
                    .strides = strides};
    FW_PUSH(graph->context, graph->inputs, (fw_input){.value = fw_graph_add(graph, node)});
    for (int dim = 0; dim < shape.rank; dim++) {
        fw_bind_symbol(graph, &graph->bindings, shape.at[dim], (fw_binding){0, number, FW_MEASURE_SIZE, dim});
    }
    for (int dim = 0; dim < shape.rank; dim++) {
        fw_bind_symbol(graph, &graph->bindings, strides.at[dim],
                       (fw_binding){0, number, FW_MEASURE_STRIDE, dim});
    }
    return FW_LAST(graph->inputs).value;
}

fw_value fw_constant(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape, fw_scalar scalar) {
    scalar = fw_scalar_cast(dtype, fw_is_float(dtype) ? FW_F64 : FW_I64, scalar);
    return fw_build(
        graph,
        (fw_node){.op = FW_OP_CONSTANT, .dtype = dtype, .device = device, .shape = shape, .scalar = scalar});
}

fw_value fw_undefined(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape) {
    return fw_build(graph,
                    (fw_node){.op = FW_OP_UNDEFINED, .dtype = dtype, .device = device, .shape = shape});
}

fw_value fw_iota(fw_graph *graph, fw_device device, fw_dims shape, fw_expr expr) {
    return fw_build(
        graph,
        (fw_node){.op = FW_OP_IOTA, .dtype = FW_I64, .device = device, .shape = shape, .map = FW_DIMS(expr)});
}

static fw_value scalar_like(fw_graph *graph, fw_value like, fw_dtype from, fw_scalar scalar) {
    const fw_node *node = fw_node_of(graph, like);
    return fw_constant(graph, node->dtype, node->device, FW_SCALAR_SHAPE,
                       fw_scalar_cast(node->dtype, from, scalar));
}

fw_value fw_real(fw_graph *graph, fw_value like, double real) {
    return scalar_like(graph, like, FW_F64, (fw_scalar){.real = real});
}

fw_value fw_integer(fw_graph *graph, fw_value like, int64_t integer) {
    return scalar_like(graph, like, FW_I64, (fw_scalar){.integer = integer});
}

fw_value fw_size(fw_graph *graph, fw_value like, fw_expr size) {
    const fw_node *node = fw_node_of(graph, like);
    return fw_cast(graph, fw_iota(graph, node->device, FW_SCALAR_SHAPE, size), node->dtype);
}

// `dtype` is FW_OPAQUE for that of the last operand.
static fw_value pointwise(fw_graph *graph, fw_op op, fw_dtype dtype, uint32_t fault, fw_value *operands) {
    uint32_t count = (uint32_t)fw_op_describe(op)->arity;
    const fw_node *last = fw_node_of(graph, operands[count - 1]);
    bool is_valid = fw_op_describe(op)->types >> last->dtype & 1;
    fw_dims shape = last->shape;
    for (uint32_t i = 0; i < count; i++) {
        const fw_node *x = fw_node_of(graph, operands[i]);
        bool is_condition = i == 0 && fw_op_is(op, FW_CONDITIONAL);
        is_valid =
            is_valid && x->dtype == (is_condition ? FW_BOOL : last->dtype) && x->device == last->device;
        shape = fw_broadcast_shape(graph, shape, x->shape);
    }
    if (!is_valid) {
        fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "%s does not apply to these operands of type %s",
                fw_op_describe(op)->name, fw_dtype_name(last->dtype));
    }
    for (uint32_t i = 0; i < count; i++) {
        operands[i] = fw_broadcast(graph, operands[i], shape);
    }
    fw_node node = derived(graph, op, shape, operands, count);
    node.dtype = dtype == FW_OPAQUE ? last->dtype : dtype;
    node.fault = fault;
    return fw_build(graph, node);
}

fw_value fw_unary(fw_graph *graph, fw_op op, fw_value x) {
    return pointwise(graph, op, op == FW_OP_E4M3 ? FW_I32 : FW_OPAQUE, 0, &x);
}

fw_value fw_binary(fw_graph *graph, fw_op op, fw_value x, fw_value y) {
    fw_dtype dtype = op == FW_OP_PHILOX ? FW_I32 : FW_OPAQUE;
    return pointwise(graph, op, fw_is_comparison(op) ? FW_BOOL : dtype, 0, (fw_value[]){x, y});
}

fw_value fw_fma(fw_graph *graph, fw_value x, fw_value y, fw_value addend) {
    return pointwise(graph, FW_OP_FMA, FW_OPAQUE, 0, (fw_value[]){x, y, addend});
}

fw_value fw_philox_stream(fw_graph *graph, fw_value key, fw_value stream, fw_value position) {
    return pointwise(graph, FW_OP_PHILOX_STREAM, FW_OPAQUE, 0, (fw_value[]){key, stream, position});
}

fw_value fw_select(fw_graph *graph, fw_value condition, fw_value x, fw_value y) {
    return pointwise(graph, FW_OP_SELECT, FW_OPAQUE, 0, (fw_value[]){condition, x, y});
}

fw_value fw_check(fw_graph *graph, fw_fault fault, fw_value ok, fw_value x) {
    return pointwise(graph, FW_OP_CHECK, FW_OPAQUE, fault, (fw_value[]){ok, x});
}

fw_value fw_cast(fw_graph *graph, fw_value x, fw_dtype dtype) {
    return fw_dtype_of(graph, x) == dtype ? x : pointwise(graph, FW_OP_CAST, dtype, 0, &x);
}

fw_value fw_loose_cast(fw_graph *graph, fw_value x, fw_dtype dtype) {
    fw_node node = derived(graph, FW_OP_CAST, fw_shape_of(graph, x), &x, 1);
    node.dtype = dtype;
    node.is_loose = true;
    return fw_build(graph, node);
}

fw_value fw_bitcast(fw_graph *graph, fw_value x, fw_dtype dtype) {
    return pointwise(graph, FW_OP_BITCAST, dtype, 0, &x);
}

fw_value fw_widen(fw_graph *graph, fw_value x) {
    return fw_cast(graph, x, fw_dtype_register(fw_dtype_of(graph, x)));
}

fw_value fw_narrow(fw_graph *graph, fw_value x, fw_dtype dtype) {
    bool is_optional = fw_is_half(dtype) && fw_dtype_of(graph, x) == FW_F32;
    return is_optional ? pointwise(graph, FW_OP_NARROW, dtype, 0, &x) : fw_cast(graph, x, dtype);
}

fw_value fw_view(fw_graph *graph, fw_value x, fw_dims shape, fw_dims map) {
    return fw_gather(graph, x, shape, map, NULL, 0);
}

fw_expr fw_indirect(fw_graph *graph, uint32_t k, fw_expr extent) {
    return fw_expr_variable(graph->algebra, FW_FIRST_INDIRECT + k, extent);
}

fw_value fw_gather(fw_graph *graph, fw_value x, fw_dims shape, fw_dims map, const fw_value *indices,
                   uint32_t count) {
    fw_value operands[1 + FW_MAX_RANK] = {x};
    for (uint32_t k = 0; k < count; k++) {
        operands[1 + k] = fw_broadcast(graph, indices[k], shape);
    }
    fw_node node = derived(graph, FW_OP_VIEW, shape, operands, 1 + count);
    node.map = map;
    return fw_build(graph, node);
}

fw_value fw_look_up(fw_graph *graph, fw_value table, fw_value places) {
    fw_value index = fw_cast(graph, places, FW_I64);
    fw_dims map = FW_DIMS(fw_indirect(graph, 0, fw_shape_of(graph, table).at[0]));
    return fw_gather(graph, table, fw_shape_of(graph, index), map, &index, 1);
}

fw_value fw_scatter(fw_graph *graph, fw_op combine, fw_value x, fw_value values, fw_dims map,
                    const fw_value *indices, uint32_t count) {
    fw_value operands[2 + FW_MAX_RANK] = {x, values};
    for (uint32_t k = 0; k < count; k++) {
        operands[2 + k] = fw_broadcast(graph, indices[k], fw_shape_of(graph, values));
    }
    fw_node node = derived(graph, FW_OP_SCATTER, fw_shape_of(graph, x), operands, 2 + count);
    node.combine = combine;
    node.map = map;
    return fw_build(graph, node);
}

fw_value fw_put_piece(fw_graph *graph, fw_value x, fw_value piece, int dim, fw_expr start) {
    fw_value operands[] = {x, piece};
    fw_node node = derived(graph, FW_OP_SCATTER, fw_shape_of(graph, x), operands, 2);
    node.map = fw_dims_index(graph->algebra, fw_shape_of(graph, piece));
    node.map.at[dim] = fw_expr_add(graph->algebra, node.map.at[dim], start);
    node.is_piece = true;
    return fw_build(graph, node);
}

fw_value fw_broadcast(fw_graph *graph, fw_value x, fw_dims shape) {
    fw_dims own = fw_shape_of(graph, x);
    if (fw_dims_equal(own, shape)) {
        return x;
    }
    if (!fw_dims_equal(fw_broadcast_shape(graph, shape, own), shape)) {
        fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "an operand does not broadcast to the result");
    }
    fw_dims map = fw_dims_range(fw_dims_index(graph->algebra, shape), shape.rank - own.rank, shape.rank);
    for (int dim = 0; dim < own.rank; dim++) {
        map.at[dim] = own.at[dim] == FW_ONE ? FW_ZERO : map.at[dim];
    }
    return fw_view(graph, x, shape, map);
}

fw_dims fw_broadcast_shape(fw_graph *graph, fw_dims a, fw_dims b) {
    if (a.rank < b.rank) {
        return fw_broadcast_shape(graph, b, a);
    }
    for (int dim = 0; dim < b.rank; dim++) {
        fw_expr *size = &a.at[a.rank - b.rank + dim];
        if (*size == FW_ONE) {
            *size = b.at[dim];
        } else if (b.at[dim] != FW_ONE && b.at[dim] != *size) {
            fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "two of its sizes are not provably equal");
        }
    }
    return a;
}

fw_value fw_reshape(fw_graph *graph, fw_value x, fw_dims shape) {
    fw_algebra *algebra = graph->algebra;
    fw_dims own = fw_shape_of(graph, x);
    if (fw_dims_equal(own, shape)) {
        return x;
    }
    fw_dims strides = fw_dense_strides(algebra, shape, fw_row_major());
    fw_expr position = fw_address(algebra, fw_dims_index(algebra, shape), strides);
    return fw_view(graph, x, shape, fw_unflatten(algebra, position, own, fw_row_major()));
}

fw_value fw_before_reshape(const fw_graph *graph, fw_value value) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *node = fw_node_of(graph, value);
    if (!fw_is_plain_view(node)) {
        return value;
    }
    fw_dims base = fw_shape_of(graph, node->operands[0]);
    fw_expr position = fw_address(algebra, fw_dims_index(algebra, node->shape),
                                  fw_dense_strides(algebra, node->shape, fw_row_major()));
    bool is_reshape =
        fw_dims_product(algebra, base) == fw_dims_product(algebra, node->shape) &&
        fw_address(algebra, node->map, fw_dense_strides(algebra, base, fw_row_major())) == position;
    return is_reshape ? node->operands[0] : value;
}

fw_value fw_permute(fw_graph *graph, fw_value x, fw_order order) {
    fw_dims own = fw_shape_of(graph, x);
    fw_dims shape = own;
    fw_dims map = own;
    for (int dim = 0; dim < own.rank; dim++) {
        shape.at[dim] = own.at[order.at[dim]];
        map.at[order.at[dim]] = fw_expr_variable(graph->algebra, (uint32_t)dim, shape.at[dim]);
    }
    return fw_view(graph, x, shape, map);
}

fw_value fw_transpose(fw_graph *graph, fw_value x, int first, int second) {
    fw_order order = fw_row_major();
    order.at[first] = (uint8_t)second;
    order.at[second] = (uint8_t)first;
    return fw_permute(graph, x, order);
}

fw_value fw_slice(fw_graph *graph, fw_value x, int dim, fw_expr start, fw_expr length) {
    fw_dims shape = fw_dims_with(fw_shape_of(graph, x), dim, length);
    fw_dims map = fw_dims_index(graph->algebra, shape);
    return fw_view(graph, x, shape, fw_dims_with(map, dim, fw_expr_add(graph->algebra, map.at[dim], start)));
}

fw_value fw_reduce(fw_graph *graph, fw_op combine, fw_value x, uint32_t dims) {
    fw_node node = derived(graph, FW_OP_REDUCE, fw_shape_of(graph, x), &x, 1);
    node.combine = combine;
    for (int dim = 0; dim < node.shape.rank; dim++) {
        if (dims >> dim & 1 && node.shape.at[dim] != FW_ONE) {
            node.reduced_dims |= 1U << dim;
            node.shape.at[dim] = FW_ONE;
        }
    }
    return fw_build(graph, node);
}

fw_value fw_pin(fw_graph *graph, fw_value x, fw_dims strides, uint32_t number) {
    fw_node node = derived(graph, FW_OP_PIN, fw_shape_of(graph, x), &x, 1);
    node.strides = strides;
    node.pin = number;
    return fw_build(graph, node);
}

fw_value fw_expose(fw_graph *graph, fw_value x, fw_dims strides) {
    const fw_node *node = fw_node_of(graph, x);
    bool is_hosts = node->op == FW_OP_INPUT || node->op == FW_OP_RESULT;
    return is_hosts && fw_dims_equal(node->strides, strides) ? x : fw_pin(graph, x, strides, 0);
}

fw_value fw_transfer(fw_graph *graph, fw_value x, fw_device device) {
    fw_node node = derived(graph, FW_OP_TRANSFER, fw_shape_of(graph, x), &x, 1);
    node.device = device;
    return fw_build(graph, node);
}
