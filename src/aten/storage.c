// Tensors as windows on storages: the trace's inputs and outputs, and every read and write. A storage has one
// value of the graph at a time. Reading a tensor is a view of that value, and writing to one gives the
// storage a new value, so the graph stays pure.
#include "aten/storage.h"

fw_trace *fw_trace_new(fw_context *context, fw_algebra *algebra, fw_trace_options options) {
    fw_trace *trace = FW_NEW(context, fw_trace, 1);
    *trace = (fw_trace){
        .context = context, .algebra = algebra, .graph = fw_graph_new(context, algebra), .options = options};
    for (fw_device device = 0; device < FW_MAX_DEVICES; device++) {
        trace->seeds[device] = FW_NONE;
    }
    fw_index_rules(trace);
    return trace;
}

const fw_meta *fw_tensor_meta(const fw_trace *trace, fw_tensor tensor) {
    return &trace->tensors.at[tensor].meta;
}

fw_ids fw_trace_passes(const fw_trace *trace) {
    return trace->passes;
}

static fw_tensor add_tensor(fw_trace *trace, const fw_meta *meta, uint32_t storage) {
    FW_PUSH(trace->context, trace->tensors, (fw_traced){*meta, storage});
    return trace->tensors.count - 1;
}

// Adds a tensor with a storage that still lacks its value, and gives the shape which that must have.
static fw_tensor add_storage(fw_trace *trace, const fw_meta *meta, fw_dims *shape) {
    fw_storage storage = {
        .hosts = FW_NONE, .strides = meta->strides, .offset = meta->offset, .first = trace->tensors.count};
    *shape = meta->sizes;
    if (!fw_is_dense(trace->algebra, meta->sizes, meta->strides, &storage.order)) {
        *shape = FW_DIMS(fw_span(trace->algebra, meta->sizes, meta->strides));
        storage.strides = FW_DIMS(FW_ONE);
    }
    FW_PUSH(trace->context, trace->storages, storage);
    return add_tensor(trace, meta, trace->storages.count - 1);
}

fw_tensor fw_new_tensor(fw_trace *trace, const fw_meta *meta, fw_value value) {
    fw_dims shape;
    fw_tensor tensor = add_storage(trace, meta, &shape);
    fw_storage *storage = fw_storage_of(trace, tensor);
    storage->value = value;
    if (!fw_dims_equal(storage->strides, meta->strides)) {
        storage->value = fw_undefined(trace->graph, meta->dtype, meta->device, shape);
        if (fw_node_of(trace->graph, value)->op != FW_OP_UNDEFINED) {
            fw_tensor_write(trace, tensor, value);
        }
    }
    return tensor;
}

bool fw_is_unbound(const fw_trace *trace, fw_expr size) {
    const fw_atom *atom = fw_expr_atom(trace->algebra, size);
    bool is_unbound = atom && atom->kind == FW_ATOM_SYMBOL;
    for (uint32_t n = trace->bound.count; is_unbound && n-- > 0;) {
        is_unbound = trace->bound.at[n].symbol != atom->number;
    }
    return is_unbound;
}

void fw_bind_size(fw_trace *trace, fw_bindings *bindings, fw_expr size, fw_binding place) {
    if (fw_is_unbound(trace, size)) {
        fw_bind_symbol(trace->graph, &trace->bound, size, place);
        FW_PUSH(trace->context, *bindings, FW_LAST(trace->bound));
    }
}

void fw_bind_meta(fw_trace *trace, fw_bindings *bindings, const fw_meta *meta, uint32_t source) {
    for (int dim = 0; dim < meta->sizes.rank; dim++) {
        fw_bind_size(trace, bindings, meta->sizes.at[dim], (fw_binding){0, source, FW_MEASURE_SIZE, dim});
    }
    for (int dim = 0; dim < meta->sizes.rank; dim++) {
        fw_bind_size(trace, bindings, meta->strides.at[dim], (fw_binding){0, source, FW_MEASURE_STRIDE, dim});
    }
}

fw_tensor fw_trace_input(fw_trace *trace, const fw_meta *meta, fw_input_role role, bool is_volatile) {
    fw_graph *graph = trace->graph;
    fw_node node = {
        .op = FW_OP_INPUT, .dtype = meta->dtype, .device = meta->device, .input = graph->inputs.count};
    fw_order order;
    if (role != FW_INPUT_PLAIN && !fw_is_dense(trace->algebra, meta->sizes, meta->strides, &order)) {
        // No guard sees the strides of what the backward half is given. A run brings it to its node's layout,
        // so that node must have the tensor's own shape, and cannot just span its memory.
        node.shape = meta->sizes;
        node.strides = fw_dense_strides(trace->algebra, meta->sizes, order);
        fw_value value = fw_graph_add(graph, node);
        FW_PUSH(trace->context, graph->inputs, (fw_input){value, role, is_volatile, false, 0});
        fw_bind_meta(trace, &graph->bindings, meta, node.input);
        return fw_new_tensor(trace, meta, value);
    }
    fw_tensor tensor = add_storage(trace, meta, &node.shape);
    fw_storage *storage = fw_storage_of(trace, tensor);
    node.strides = storage->strides;
    storage->value = storage->hosts = fw_graph_add(graph, node);
    FW_PUSH(trace->context, graph->inputs,
            (fw_input){storage->value, role, is_volatile, !fw_dims_equal(node.strides, meta->strides), 0});
    fw_bind_meta(trace, &graph->bindings, meta, node.input);
    return tensor;
}

fw_tensor fw_trace_kept(fw_trace *trace, const fw_meta *meta, fw_input_role role, uint32_t number) {
    fw_tensor tensor = fw_trace_input(trace, meta, role, false);
    FW_LAST(trace->graph->inputs).kept = number;
    return tensor;
}

void fw_trace_size_input(fw_trace *trace, fw_expr size) {
    fw_graph *graph = trace->graph;
    fw_bind_size(trace, &graph->bindings, size, (fw_binding){.source = graph->inputs.count});
    FW_PUSH(trace->context, graph->inputs, (fw_input){.value = FW_NONE});
}

fw_tensor fw_trace_view(fw_trace *trace, fw_tensor base, const fw_meta *meta) {
    return add_tensor(trace, meta, trace->tensors.at[base].storage);
}

static fw_expr element_count(const fw_trace *trace, const fw_storage *storage) {
    return fw_dims_product(trace->algebra, fw_shape_of(trace->graph, storage->value));
}

bool fw_trace_contains(fw_trace *trace, fw_tensor base, const fw_meta *meta) {
    fw_algebra *algebra = trace->algebra;
    const fw_storage *storage = fw_storage_of(trace, base);
    fw_expr start = fw_expr_sub(algebra, meta->offset, storage->offset);
    fw_expr end = fw_expr_add(algebra, start, fw_span(algebra, meta->sizes, meta->strides));
    return fw_is_empty(meta->sizes) || (fw_expr_proves_le(algebra, FW_ZERO, start) &&
                                        fw_expr_proves_le(algebra, end, element_count(trace, storage)));
}

fw_window fw_window_of(const fw_trace *trace, fw_tensor tensor) {
    const fw_meta *meta = fw_tensor_meta(trace, tensor);
    const fw_storage *storage = fw_storage_of(trace, tensor);
    const fw_meta *first = fw_tensor_meta(trace, storage->first);
    fw_window window = {false, meta->sizes, meta->strides,
                        fw_expr_sub(trace->algebra, meta->offset, storage->offset), 0};
    window.is_view = window.offset != FW_ZERO || !fw_dims_equal(meta->sizes, first->sizes) ||
                     !fw_dims_equal(meta->strides, first->strides) ||
                     !fw_dims_equal(first->strides, storage->strides);
    return window;
}

// The index in the storage's value of each element of a window.
static fw_dims window_map(const fw_trace *trace, const fw_storage *storage, const fw_window *window) {
    fw_algebra *algebra = trace->algebra;
    fw_expr position = fw_expr_add(
        algebra, window->offset, fw_address(algebra, fw_dims_index(algebra, window->sizes), window->strides));
    return fw_locate(algebra, position, fw_shape_of(trace->graph, storage->value), storage->strides,
                     storage->order);
}

fw_value fw_tensor_read(fw_trace *trace, fw_tensor tensor) {
    const fw_storage *storage = fw_storage_of(trace, tensor);
    fw_window window = fw_window_of(trace, tensor);
    return window.is_view
               ? fw_view(trace->graph, storage->value, window.sizes, window_map(trace, storage, &window))
               : storage->value;
}

void fw_tensor_write(fw_trace *trace, fw_tensor tensor, fw_value value) {
    fw_algebra *algebra = trace->algebra;
    fw_storage *storage = fw_storage_of(trace, tensor);
    fw_window window = fw_window_of(trace, tensor);
    fw_dims shape = fw_shape_of(trace->graph, storage->value);
    fw_order order;
    storage->is_written_late |= trace->is_backward;
    if (!window.is_view) {
        storage->value = value;
    } else if (window.offset == FW_ZERO &&
               fw_dims_product(algebra, window.sizes) == element_count(trace, storage) &&
               fw_is_dense(algebra, window.sizes, window.strides, &order)) {
        fw_expr position = fw_address(algebra, fw_dims_index(algebra, shape), storage->strides);
        storage->value = fw_view(trace->graph, value, shape,
                                 fw_locate(algebra, position, window.sizes, window.strides, order));
    } else {
        storage->value = fw_scatter(trace->graph, FW_OP_NONE, storage->value, value,
                                    window_map(trace, storage, &window), NULL, 0);
    }
}

// Results that share a storage share a tensor of the host. One that is alone, dense and at its start needs no
// window.
static fw_output tensor_output(fw_trace *trace, fw_tensor tensor, bool is_alone) {
    const fw_meta *meta = fw_tensor_meta(trace, tensor);
    const fw_storage *storage = fw_storage_of(trace, tensor);
    uint32_t number = 1 + trace->tensors.at[tensor].storage;
    fw_output output = {.value = storage->hosts, .window = fw_window_of(trace, tensor), .size = FW_NONE};
    fw_op op = storage->hosts == FW_NONE ? FW_OP_NONE : fw_node_of(trace->graph, storage->hosts)->op;
    bool is_unwritten = storage->hosts == storage->value;
    if (op == FW_OP_INPUT || (op == FW_OP_RESULT && is_unwritten)) {
        return output;
    }
    output.shows_choice = op == FW_OP_CHOICE && is_unwritten;
    fw_order order;
    if (is_alone && output.window.offset == FW_ZERO &&
        fw_is_dense(trace->algebra, meta->sizes, meta->strides, &order)) {
        output.window.is_view = false;
        output.value = fw_pin(trace->graph, fw_tensor_read(trace, tensor), meta->strides, number);
    } else {
        output.value = fw_pin(trace->graph, storage->value, storage->strides, number);
    }
    return output;
}

fw_graph *fw_trace_finish(fw_trace *trace, const fw_arg *outputs, uint32_t count) {
    fw_graph *graph = trace->graph;
    if (trace->bound.count < fw_symbol_count(trace->algebra)) {
        fw_fail(trace->context, FW_ERROR_UNSUPPORTED, "a symbolic size is given by no input and no operator");
    }
    graph->origin = FW_NONE;
    fw_tensor *shown = fw_ids_none(trace->context, trace->storages.count);
    bool *is_shared = FW_NEW(trace->context, bool, trace->storages.count);
    for (uint32_t n = 0; n < count; n++) {
        if (outputs[n].kind == FW_ARG_TENSOR) {
            uint32_t storage = trace->tensors.at[outputs[n].tensor].storage;
            is_shared[storage] |= shown[storage] != FW_NONE && shown[storage] != outputs[n].tensor;
            shown[storage] = outputs[n].tensor;
        }
    }
    for (uint32_t n = 0; n < count; n++) {
        const fw_arg *arg = &outputs[n];
        fw_output output = {.value = FW_NONE, .size = arg->kind == FW_ARG_SIZE ? arg->size : FW_NONE};
        if (arg->kind == FW_ARG_TENSOR) {
            output = tensor_output(trace, arg->tensor, !is_shared[trace->tensors.at[arg->tensor].storage]);
        } else if (arg->kind == FW_ARG_INT) {
            output.size = fw_expr_int(trace->algebra, arg->integer);
        }
        FW_PUSH(trace->context, graph->outputs, output);
    }
    for (uint32_t n = 0; n < trace->storages.count; n++) {
        const fw_storage *storage = &trace->storages.at[n];
        if (storage->hosts != FW_NONE && storage->value != storage->hosts &&
            fw_node_of(graph, storage->hosts)->op == FW_OP_INPUT) {
            // Only the input's own elements, since the gaps between them may be another input's.
            fw_update update = {fw_node_of(graph, storage->hosts)->input,
                                fw_tensor_read(trace, storage->first),
                                fw_tensor_meta(trace, storage->first)->strides, storage->is_written_late};
            FW_PUSH(trace->context, graph->updates, update);
        }
    }
    return graph;
}
