// Specializes a backward graph to the results that got a gradient. A tangent is the gradient that arrives for
// one result. Terms that are linear in absent tangents are left out, as autograd leaves them out.
#include "passes/rewrite.h"

enum { FROM_ABSENT = 1, FROM_PRESENT = 2 };

// Autograd leaves out the terms of a gradient that come from absent tangents alone. Zeros in their place
// would cost work, and give NaN where they meet an infinity.
static fw_value remaining_term(const fw_node *node, const uint8_t *sources) {
    for (uint32_t i = 0; node->op == FW_OP_ADD && i < 2; i++) {
        if (sources[node->operands[i]] == FROM_ABSENT && sources[node->operands[1 - i]] != FROM_ABSENT) {
            return node->operands[1 - i];
        }
    }
    return FW_NONE;
}

static uint8_t *trace_tangents(fw_context *context, const fw_graph *graph, const bool *is_present,
                               uint32_t count) {
    uint8_t *sources = FW_NEW(context, uint8_t, graph->nodes.count);
    for (uint32_t n = 0; n < count; n++) {
        sources[graph->inputs.at[graph->inputs.count - count + n].value] =
            is_present[n] ? FROM_PRESENT : FROM_ABSENT;
    }
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            sources[value] |= sources[node->operands[i]];
        }
        // A custom backward function may give a term that no tangent affects, which must not be lost.
        fw_value term = remaining_term(node, sources);
        const fw_node *kept = term == FW_NONE ? NULL : fw_node_of(graph, term);
        if (kept && (kept->op != FW_OP_CONSTANT || kept->scalar.real != 0)) {
            sources[value] = sources[term];
        }
    }
    return sources;
}

// Whether it is linear in absent tangents, and so zero. `is_zero` has that for the earlier nodes.
static bool is_absent_term(const fw_node *node, const bool *is_zero) {
    bool first = node->operand_count > 0 && is_zero[node->operands[0]];
    bool second = node->operand_count > 1 && is_zero[node->operands[1]];
    switch (node->op) {
    case FW_OP_VIEW:
    case FW_OP_PIN:
    case FW_OP_CAST:
    case FW_OP_NEG:
    case FW_OP_DIV: return first;
    case FW_OP_REDUCE: return first && node->combine == FW_OP_ADD;
    case FW_OP_ADD:
    case FW_OP_SUB: return first && second;
    case FW_OP_MUL: return first || second;
    default: return fw_is_product(node->op) && node->operand_count == 2 && (first || second);
    }
}

static fw_value zeros_like(fw_graph *graph, const fw_node *node) {
    return fw_constant(graph, node->dtype, node->device, node->shape, (fw_scalar){0});
}

fw_graph *fw_without_tangents(const fw_graph *backward, const bool *is_present, uint32_t count) {
    const uint8_t *sources = trace_tangents(backward->context, backward, is_present, count);
    fw_graph *out = fw_graph_like(backward);
    fw_value *copies = fw_ids_none(backward->context, backward->nodes.count);
    fw_value *inputs = fw_ids_none(backward->context, backward->nodes.count);
    bool *is_zero = FW_NEW(backward->context, bool, backward->nodes.count);
    for (fw_value value = 0; value < backward->nodes.count; value++) {
        const fw_node *node = fw_node_of(backward, value);
        fw_value term = remaining_term(node, sources);
        for (uint32_t i = 0; node->op == FW_OP_CALL && i < node->operand_count; i++) {
            const fw_node *operand = fw_node_of(backward, node->operands[i]);
            fw_value *copy = &copies[node->operands[i]];
            if (operand->op == FW_OP_INPUT && *copy != inputs[node->operands[i]]) {
                *copy = fw_pin(out, zeros_like(out, operand), operand->strides, 0); // The host needs memory.
            }
        }
        inputs[value] = copies[value] =
            term == FW_NONE ? fw_copy_node(out, backward, value, copies) : copies[term];
        bool is_absent = node->op == FW_OP_INPUT && sources[value] == FROM_ABSENT;
        is_zero[value] = is_absent || is_absent_term(node, is_zero);
        // A formula leaves such a term out too, as eigh's does the one that divides by a gap of zero.
        if (is_absent || (is_zero[value] && (node->op == FW_OP_MUL || node->op == FW_OP_DIV))) {
            copies[value] = zeros_like(out, node);
        }
    }
    fw_copy_interface(out, backward, inputs);
    for (uint32_t n = 0; n < out->outputs.count; n++) {
        fw_value value = backward->outputs.at[n].value;
        if (value != FW_NONE && sources[value] == FROM_ABSENT) {
            out->outputs.at[n] = (fw_output){.value = FW_NONE, .size = FW_NONE};
        }
    }
    return out;
}

fw_graph *fw_without_gradients(const fw_graph *backward, const bool *is_wanted) {
    fw_graph *out = fw_without_tangents(backward, NULL, 0);
    for (uint32_t n = 0; n < out->outputs.count; n++) {
        if (!is_wanted[n]) {
            out->outputs.at[n] = (fw_output){.value = FW_NONE, .size = FW_NONE};
        }
    }
    return out;
}

bool *fw_inputs_read(fw_context *context, const fw_graph *backward, const bool *is_present, uint32_t count) {
    const uint8_t *sources = trace_tangents(context, backward, is_present, count);
    bool *is_live = FW_NEW(context, bool, backward->nodes.count);
    for (uint32_t n = 0; n < backward->outputs.count; n++) {
        fw_value value = backward->outputs.at[n].value;
        if (value != FW_NONE && sources[value] != FROM_ABSENT) {
            is_live[value] = true;
        }
    }
    for (uint32_t n = 0; n < backward->updates.count; n++) {
        const fw_update *update = &backward->updates.at[n];
        is_live[update->value] = is_live[backward->inputs.at[update->input].value] = true;
    }
    bool *is_read = FW_NEW(context, bool, backward->inputs.count);
    for (fw_value value = backward->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(backward, value);
        const fw_call *call = node->op == FW_OP_CALL ? &backward->calls.at[node->call] : NULL;
        if (!is_live[value] && !(call && fw_always_runs(call))) {
            continue;
        }
        if (node->op == FW_OP_INPUT) {
            is_read[node->input] = true;
        }
        fw_value term = remaining_term(node, sources);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            is_live[node->operands[i]] |= term == FW_NONE || term == node->operands[i];
        }
    }
    return is_read;
}
