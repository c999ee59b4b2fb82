// Calls that stay ATen's: their operands become tensors that the host can see, with eager's strides.
#include "aten/storage.h"

typedef struct {
    fw_ids operands, tensors, sizes, written;
    FW_VECTOR(fw_window) windows;
} host_arguments;

static void gather(fw_trace *trace, const fw_arg *args, uint32_t count, host_arguments *found) {
    for (const fw_arg *arg = args; arg < args + count; arg++) {
        if (arg->kind == FW_ARG_LIST) {
            gather(trace, arg->items, arg->count, found);
        } else if (arg->kind == FW_ARG_SIZE) {
            FW_PUSH(trace->context, found->sizes, arg->size);
        } else if (arg->kind == FW_ARG_TENSOR) {
            const fw_storage *storage = fw_storage_of(trace, arg->tensor);
            FW_PUSH(trace->context, found->operands,
                    fw_expose(trace->graph, storage->value, storage->strides));
            FW_PUSH(trace->context, found->tensors, arg->tensor);
            FW_PUSH(trace->context, found->windows, fw_window_of(trace, arg->tensor));
            // An opaque tensor has no value here, so the host writes to it directly.
            if (arg->is_written && fw_tensor_meta(trace, arg->tensor)->dtype != FW_OPAQUE) {
                FW_PUSH(trace->context, found->written, arg->tensor);
            }
        }
    }
}

static fw_value add_result(fw_graph *graph, fw_value call, uint32_t number, const fw_meta *meta,
                           fw_dims shape, fw_dims strides) {
    return fw_graph_add(graph, (fw_node){.op = FW_OP_RESULT,
                                         .dtype = meta->dtype,
                                         .device = meta->device,
                                         .result = number,
                                         .shape = shape,
                                         .strides = strides,
                                         .operand_count = 1,
                                         .operands = &call});
}

static fw_value add_call(fw_graph *graph, fw_call call, const fw_ids *operands) {
    FW_PUSH(graph->context, graph->calls, call);
    return fw_graph_add(graph, (fw_node){.op = FW_OP_CALL,
                                         .call = graph->calls.count - 1,
                                         .operand_count = operands->count,
                                         .operands = operands->at});
}

// A result that is not dense is copied to dense memory.
static fw_value add_dense_result(fw_trace *trace, fw_value call, uint32_t number, const fw_meta *meta) {
    fw_order order;
    bool is_dense = fw_is_dense(trace->algebra, meta->sizes, meta->strides, &order);
    fw_dims strides = is_dense ? meta->strides : fw_dense_strides(trace->algebra, meta->sizes, order);
    return add_result(trace->graph, call, number, meta, meta->sizes, strides);
}

// The copy of a written argument, which the step returns as its result `number`.
static fw_value add_written(fw_trace *trace, fw_value call, uint32_t number, fw_tensor written) {
    const fw_meta *meta = fw_tensor_meta(trace, written);
    return add_result(trace->graph, call, number, meta, meta->sizes,
                      fw_dense_strides(trace->algebra, meta->sizes, fw_row_major()));
}

// Of the written tensors, the first that shares its storage, or FW_NONE.
static uint32_t first_written(const fw_trace *trace, const host_arguments *found, fw_tensor tensor) {
    for (uint32_t n = 0; n < found->written.count; n++) {
        if (fw_storage_of(trace, found->written.at[n]) == fw_storage_of(trace, tensor)) {
            return n;
        }
    }
    return FW_NONE;
}

// The whole storage, as the step that writes it in place leaves it.
static void take_written(fw_trace *trace, fw_value call, uint32_t number, fw_tensor written) {
    fw_storage *storage = fw_storage_of(trace, written);
    bool is_input = storage->hosts != FW_NONE && fw_node_of(trace->graph, storage->hosts)->op == FW_OP_INPUT;
    storage->value = add_result(trace->graph, call, number, fw_tensor_meta(trace, written),
                                fw_shape_of(trace->graph, storage->value), storage->strides);
    storage->hosts = is_input ? storage->hosts : storage->value;
    storage->is_written_late |= trace->is_backward;
}

static fw_value add_step(fw_trace *trace, const fw_aten_call *call, host_arguments *found,
                         bool is_alternative) {
    gather(trace, call->args, call->arg_count, found);
    for (uint32_t n = 0; call->writes_in_place && !is_alternative && n < found->tensors.count; n++) {
        uint32_t written = first_written(trace, found, found->tensors.at[n]);
        found->windows.at[n].target = written == FW_NONE ? 0 : 1 + call->result_count + written;
    }
    fw_call step = {.id = call->id,
                    .windows = found->windows.at,
                    .sizes = found->sizes,
                    .result_count = call->result_count + found->written.count,
                    .has_effects = call->has_effects,
                    .is_backward = call->is_backward,
                    .is_guard = call->is_guard,
                    .is_alternative = is_alternative};
    for (uint32_t n = 0; n < call->result_count; n++) {
        const fw_aten_result *result = &call->results[n];
        if (result->kind == FW_ARG_SIZE) {
            fw_bind_size(trace, &step.bindings, result->size, (fw_binding){.source = n});
        } else if (result->kind == FW_ARG_TENSOR) {
            fw_bind_meta(trace, &step.bindings, &result->meta, n);
        }
    }
    return add_call(trace->graph, step, &found->operands);
}

void fw_call_host(fw_trace *trace, const fw_aten_call *call) {
    host_arguments found = {0};
    trace->is_reserving = false;
    fw_value node = add_step(trace, call, &found, false);
    for (uint32_t n = 0; n < call->result_count; n++) {
        fw_aten_result *result = &call->results[n];
        if (result->kind == FW_ARG_TENSOR && result->tensor == FW_NONE) {
            fw_value value = add_dense_result(trace, node, n, &result->meta);
            result->tensor = fw_new_tensor(trace, &result->meta, value);
            fw_storage *storage = fw_storage_of(trace, result->tensor);
            storage->hosts = storage->value == value ? value : FW_NONE;
        }
    }
    for (uint32_t n = 0; n < found.written.count; n++) {
        fw_tensor written = found.written.at[n];
        if (!call->writes_in_place) {
            fw_tensor_write(trace, written, add_written(trace, node, call->result_count + n, written));
        } else if (first_written(trace, &found, written) == n) {
            take_written(trace, node, call->result_count + n, written);
        }
    }
}

static fw_value *call_alternative(fw_trace *trace, const fw_aten_call *call) {
    host_arguments found = {0};
    fw_value node = add_step(trace, call, &found, true);
    fw_value *values = fw_ids_none(trace->context, call->result_count);
    for (uint32_t n = 0; n < call->result_count; n++) {
        const fw_aten_result *result = &call->results[n];
        if (result->kind == FW_ARG_TENSOR && result->tensor == FW_NONE) {
            values[n] = add_dense_result(trace, node, n, &result->meta);
        } else if (result->kind == FW_ARG_TENSOR) {
            uint32_t number = call->result_count + fw_ids_find(&found.written, result->tensor);
            values[n] = add_written(trace, node, number, result->tensor);
        }
    }
    return values;
}

static fw_meta channels_last(fw_algebra *algebra, fw_meta meta) {
    fw_order order = fw_row_major();
    for (int n = 1; n < meta.sizes.rank; n++) {
        order.at[n] = (uint8_t)(n + 1 < meta.sizes.rank ? n + 1 : 1);
    }
    meta.strides = fw_dense_strides(algebra, meta.sizes, order);
    meta.offset = FW_ZERO;
    return meta;
}

// Values have no layout, so eager's is made only where the user sees it.
fw_value *fw_call_alternative(fw_lowering *l, const fw_aten_call *call, bool has_channels_last) {
    fw_trace *trace = l->trace;
    if (!has_channels_last) {
        return call_alternative(trace, call);
    }
    fw_aten_call changed = *call;
    fw_arg *args = fw_duplicate(trace->context, call->args, call->arg_count, sizeof *args);
    changed.args = args;
    changed.results = fw_duplicate(trace->context, call->results, call->result_count, sizeof *call->results);
    for (uint32_t n = 0; n < call->arg_count; n++) {
        if (l->image_args >> n & 1) {
            fw_meta meta = channels_last(l->algebra, *fw_tensor_meta(trace, args[n].tensor));
            args[n].tensor = fw_new_tensor(trace, &meta, fw_tensor_read(trace, args[n].tensor));
        }
        args[n].kind = n && n == l->bias_arg ? FW_ARG_NONE : args[n].kind;
    }
    for (uint32_t n = 0; n < call->result_count; n++) {
        if (changed.results[n].meta.sizes.rank > 1) {
            changed.results[n].meta = channels_last(l->algebra, changed.results[n].meta);
        }
    }
    fw_value *values = call_alternative(trace, &changed);
    if (l->bias_arg) {
        fw_dims index = fw_dims_index(l->algebra, l->out->sizes);
        fw_value bias = fw_view(l->graph, fw_arg_wide(l, l->bias_arg), l->out->sizes, FW_DIMS(index.at[1]));
        values[0] = fw_narrow(l->graph, fw_binary(l->graph, FW_OP_ADD, fw_widen(l->graph, values[0]), bias),
                              l->out->dtype);
    }
    return values;
}

fw_value fw_random_key(fw_lowering *l) {
    fw_trace *trace = l->trace;
    fw_value *seed = &trace->seeds[l->device];
    if (*seed == FW_NONE) {
        fw_value call = add_call(l->graph, (fw_call){.id = FW_SEED_CALL, .result_count = 1}, &(fw_ids){0});
        *seed = add_result(l->graph, call, 0, &(fw_meta){.dtype = FW_I64, .device = l->device},
                           FW_SCALAR_SHAPE, FW_SCALAR_SHAPE);
    }
    return fw_binary(l->graph, FW_OP_ADD, *seed, fw_integer(l->graph, *seed, trace->key_count++));
}

static fw_value add_reservation(fw_lowering *l, fw_expr count, uint32_t result_count) {
    fw_call call = {.id = FW_RESERVE_CALL + l->device,
                    .result_count = result_count,
                    .has_effects = true,
                    .is_backward = l->trace->is_backward};
    FW_PUSH(l->trace->context, call.sizes, count);
    return add_call(l->graph, call, &(fw_ids){0});
}

fw_value fw_reserve_bits(fw_lowering *l, fw_expr count) {
    return add_result(l->graph, add_reservation(l, count, 1), 0, &(fw_meta){.dtype = FW_I64}, FW_DIMS(count),
                      FW_DIMS(FW_ONE));
}

static fw_call *open_reservation(const fw_lowering *l) {
    const fw_node *key = l->trace->is_reserving ? fw_node_of(l->graph, l->trace->reserved[0]) : NULL;
    fw_call *call = key ? &l->graph->calls.at[fw_node_of(l->graph, key->operands[0])->call] : NULL;
    return call && key->device == l->device && call->is_backward == l->trace->is_backward ? call : NULL;
}

fw_value fw_reserve_philox(fw_lowering *l, fw_expr words, fw_value *offset) {
    fw_trace *trace = l->trace;
    if (!open_reservation(l)) {
        fw_value call = add_reservation(l, FW_ZERO, FW_COUNT(trace->reserved));
        for (uint32_t n = 0; n < FW_COUNT(trace->reserved); n++) {
            trace->reserved[n] =
                add_result(l->graph, call, n, &(fw_meta){.dtype = FW_I64, .device = l->device},
                           FW_SCALAR_SHAPE, FW_SCALAR_SHAPE);
        }
        trace->is_reserving = true;
    }
    fw_expr *taken = open_reservation(l)->sizes.at;
    *offset =
        fw_binary(l->graph, FW_OP_ADD, trace->reserved[1], fw_size(l->graph, trace->reserved[1], *taken));
    *taken = fw_expr_add(l->algebra, *taken, words);
    return trace->reserved[0];
}
