// Splits a joint graph at the values that saving.c has chosen. The forward half outputs those values, and the
// backward half takes them as inputs and recomputes what else it needs.
#include "passes/saving.h"

static const fw_call *call_of(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_OP_CALL ? &graph->calls.at[node->call] : NULL;
}

static bool is_late_update(const fw_splitter *split, const fw_update *update) {
    return update->is_backward || split->is_late[update->value];
}

static void mark_roots(fw_splitter *split) {
    const fw_graph *joint = split->joint;
    for (fw_value value = 0; value < joint->nodes.count; value++) {
        const fw_node *node = fw_node_of(joint, value);
        const fw_call *call = call_of(joint, node);
        bool is_root = call && fw_always_runs(call);
        bool is_late = node->op == FW_OP_INPUT ? joint->inputs.at[node->input].role != FW_INPUT_PLAIN
                                               : is_root && call->is_backward;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            is_late = is_late || split->is_late[node->operands[i]];
        }
        split->is_late[value] = is_late;
        const fw_input *input = node->op == FW_OP_INPUT ? &joint->inputs.at[node->input] : NULL;
        split->needs_copy[value] = input && (input->is_volatile || input->is_flat);
        (is_late ? split->in_backward : split->in_forward)[value] = is_root;
    }
    for (uint32_t n = 0; n < joint->outputs.count; n++) {
        fw_value value = joint->outputs.at[n].value;
        if (value != FW_NONE) {
            FW_ASSERT(split->context, n >= split->forward_outputs || !split->is_late[value]);
            (n < split->forward_outputs ? split->in_forward : split->in_backward)[value] = true;
        }
    }
    for (uint32_t n = 0; n < joint->updates.count; n++) {
        const fw_update *update = &joint->updates.at[n];
        bool is_late = is_late_update(split, update);
        (is_late ? split->in_backward : split->in_forward)[update->value] = true;
        (is_late ? split->in_backward : split->needs_copy)[joint->inputs.at[update->input].value] = true;
    }
}

// Appends an input of the joint graph to a half, with the bindings that the half still lacks.
static void copy_input(const fw_splitter *split, fw_graph *half, uint32_t number, fw_value *copies) {
    const fw_graph *joint = split->joint;
    fw_value value = joint->inputs.at[number].value;
    if (value != FW_NONE) {
        fw_node node = *fw_node_of(joint, value);
        node.input = half->inputs.count;
        value = copies[value] = fw_graph_add(half, node);
    }
    FW_PUSH(split->context, half->inputs,
            (fw_input){.value = value, .is_flat = joint->inputs.at[number].is_flat});
    for (uint32_t n = 0; n < joint->bindings.count; n++) {
        fw_binding binding = joint->bindings.at[n];
        if (binding.source == number) {
            binding.source = half->inputs.count - 1;
            fw_bind_symbol(half, &half->bindings, fw_symbol_expr(joint->algebra, binding.symbol), binding);
        }
    }
}

static void copy_results(const fw_splitter *split, fw_graph *half, const fw_value *copies, bool is_backward) {
    const fw_graph *joint = split->joint;
    for (uint32_t n = 0; n < joint->outputs.count; n++) {
        fw_output output = joint->outputs.at[n];
        if ((n >= split->forward_outputs) == is_backward) {
            output.value = output.value == FW_NONE ? FW_NONE : copies[output.value];
            FW_PUSH(split->context, half->outputs, output);
        }
    }
    for (uint32_t n = 0; n < joint->updates.count; n++) {
        fw_update update = joint->updates.at[n];
        if (is_late_update(split, &update) == is_backward) {
            update.input = fw_node_of(half, copies[joint->inputs.at[update.input].value])->input;
            update.value = copies[update.value];
            FW_PUSH(split->context, half->updates, update);
        }
    }
}

// The tensor that holds a value which the cut has chosen. It is never one of the user's results, which may be
// written to.
static fw_value saved_tensor(const fw_splitter *split, fw_graph *forward, fw_value value,
                             const fw_value *copies) {
    const fw_node *node = fw_node_of(split->joint, value);
    bool is_hosts = node->op == FW_OP_INPUT || node->op == FW_OP_RESULT;
    if (is_hosts && !split->needs_copy[value]) {
        return copies[value];
    }
    if (!is_hosts && split->pins[value] != FW_NONE) {
        return copies[split->pins[value]];
    }
    return fw_pin(forward, copies[value],
                  fw_dense_strides(forward->algebra, node->shape, split->orders[value]),
                  is_hosts ? FW_NONE : 0);
}

static fw_output saved_output(const fw_splitter *split, fw_graph *forward, fw_value value,
                              const fw_value *copies) {
    const fw_input *input = fw_kept_input(split->joint, value);
    if (input && input->role == FW_INPUT_KEPT_OUTPUT) {
        return forward->outputs.at[input->kept];
    }
    return (fw_output){.value = input ? copies[split->joint->inputs.at[input->kept].value]
                                      : saved_tensor(split, forward, value, copies),
                       .size = FW_NONE};
}

static void save_symbols(fw_splitter *split, const fw_bindings *bindings) {
    for (uint32_t n = 0; n < bindings->count; n++) {
        FW_PUSH(split->context, split->result.sizes,
                fw_symbol_expr(split->joint->algebra, bindings->at[n].symbol));
    }
}

static void build_forward(fw_splitter *split) {
    const fw_graph *joint = split->joint;
    fw_graph *forward = split->result.forward = fw_graph_like(joint);
    fw_value *copies = fw_ids_none(split->context, joint->nodes.count);
    for (uint32_t n = 0; n < joint->inputs.count; n++) {
        if (joint->inputs.at[n].role == FW_INPUT_PLAIN) {
            copy_input(split, forward, n, copies);
        }
    }
    save_symbols(split, &forward->bindings);
    for (fw_value value = 0; value < joint->nodes.count; value++) {
        const fw_call *call = call_of(joint, fw_node_of(joint, value));
        if (split->in_forward[value] && copies[value] == FW_NONE) {
            copies[value] = fw_copy_node(forward, joint, value, copies);
            save_symbols(split, call ? &call->bindings : &(fw_bindings){0});
        }
    }
    copy_results(split, forward, copies, false);
    for (uint32_t n = 0; n < split->result.saved.count; n++) {
        fw_output output = saved_output(split, forward, split->result.saved.at[n], copies);
        FW_PUSH(split->context, forward->outputs, output);
    }
    for (uint32_t n = 0; n < split->result.sizes.count; n++) {
        FW_PUSH(split->context, forward->outputs,
                (fw_output){.value = FW_NONE, .size = split->result.sizes.at[n]});
    }
}

static void build_backward(fw_splitter *split) {
    const fw_graph *joint = split->joint;
    const fw_graph *forward = split->result.forward;
    fw_graph *backward = split->result.backward = fw_graph_like(joint);
    fw_value *copies = fw_ids_none(split->context, joint->nodes.count);
    for (uint32_t n = 0; n < split->result.sizes.count; n++) {
        FW_PUSH(split->context, backward->inputs, (fw_input){.value = FW_NONE});
        fw_bind_symbol(backward, &backward->bindings, split->result.sizes.at[n], (fw_binding){.source = n});
    }
    for (uint32_t n = 0; n < split->result.saved.count; n++) {
        fw_value value = split->result.saved.at[n];
        const fw_node *tensor =
            fw_kept_input(joint, value)
                ? fw_node_of(joint, value)
                : fw_node_of(forward, forward->outputs.at[split->forward_outputs + n].value);
        copies[value] =
            fw_input_tensor(backward, tensor->dtype, tensor->device, tensor->shape, tensor->strides);
        FW_LAST(backward->inputs).role = FW_INPUT_SAVED;
        if (split->pins[value] != FW_NONE && tensor->op == FW_OP_PIN && !tensor->pin) {
            copies[split->pins[value]] = copies[value];
            copies[value] = fw_reshape(backward, copies[value], fw_shape_of(joint, value));
        }
    }
    for (uint32_t n = 0; n < joint->inputs.count; n++) {
        if (joint->inputs.at[n].role == FW_INPUT_TANGENT) {
            copy_input(split, backward, n, copies);
            FW_LAST(backward->inputs).role = FW_INPUT_SAVED;
        }
    }
    fw_ids stack = {0};
    for (int is_rest = 0; is_rest < 2; is_rest++) {
        for (fw_value value = 0; value < joint->nodes.count; value++) {
            if (split->in_backward[value] && (is_rest || split->is_late[value])) {
                fw_copy_on_demand(split, value, copies, &stack);
            }
        }
    }
    copy_results(split, backward, copies, true);
}

fw_partition fw_partition_graph(const fw_graph *joint, uint32_t forward_output_count, double spared_memory) {
    fw_splitter split = fw_splitter_new(joint, forward_output_count);
    mark_roots(&split);
    fw_choose_saved(&split, spared_memory);
    build_forward(&split);
    build_backward(&split);
    return split.result;
}
