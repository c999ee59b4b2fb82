// Copies a graph node by node, and lets a pass replace any node on the way. Each copy goes through the
// builder, so it is simplified with whatever its operands have become, and dead nodes are left behind.
#include "passes/rewrite.h"

#include "graph/orders.h"

fw_node fw_with_copies(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies) {
    fw_node node = *fw_node_of(from, value);
    fw_value *operands = FW_NEW(to->context, fw_value, node.operand_count);
    for (uint32_t i = 0; i < node.operand_count; i++) {
        operands[i] = copies[node.operands[i]];
    }
    node.operands = operands;
    to->origin = node.origin;
    return node;
}

static fw_value build(fw_graph *graph, const fw_node *node) {
    return node->op == FW_OP_PIN && node->pin == 0 ? fw_expose(graph, node->operands[0], node->strides)
                                                   : fw_build(graph, *node);
}

fw_value fw_copy_node(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies) {
    fw_node node = fw_with_copies(to, from, value, copies);
    return build(to, &node);
}

uint32_t *fw_count_users(const fw_graph *graph, const bool *live) {
    uint32_t *users = FW_NEW(graph->context, uint32_t, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        for (uint32_t i = 0; live[value] && i < node->operand_count; i++) {
            users[node->operands[i]]++;
        }
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        users[graph->updates.at[n].value]++;
    }
    return users;
}

fw_graph *fw_graph_like(const fw_graph *graph) {
    fw_graph *like = fw_graph_new(graph->context, graph->algebra);
    FW_RESERVE(graph->context, like->nodes, graph->nodes.count);
    like->calls = graph->calls;
    like->choices = graph->choices;
    like->origins = graph->origins;
    return like;
}

fw_order fw_source_order(const fw_rewriter *at, fw_value value) {
    *at->orders = *at->orders ? *at->orders : fw_natural_orders(at->source);
    return (*at->orders)[value];
}

fw_graph *fw_rewrite(const fw_graph *graph, fw_replacement *replace, const fw_settings *settings) {
    const bool *live = fw_graph_live(graph);
    const fw_order *orders = NULL;
    fw_rewriter at = {.graph = fw_graph_like(graph),
                      .source = graph,
                      .copies = fw_ids_none(graph->context, graph->nodes.count),
                      .users = replace ? fw_count_users(graph, live) : NULL,
                      .orders = &orders,
                      .settings = settings};
    for (; at.value < graph->nodes.count; at.value++) {
        if (live[at.value] || fw_node_of(graph, at.value)->op == FW_OP_INPUT) {
            fw_node node = fw_with_copies(at.graph, graph, at.value, at.copies);
            bool is_call = node.op == FW_OP_CALL || node.op == FW_OP_RESULT;
            at.traits = replace && !is_call ? settings->traits[node.device] : NULL;
            fw_value replaced = at.traits ? replace(&at, &node) : FW_NONE;
            at.copies[at.value] = replaced != FW_NONE ? replaced : build(at.graph, &node);
        }
    }
    fw_copy_interface(at.graph, graph, at.copies);
    return at.graph;
}

void fw_copy_inputs(fw_graph *out, const fw_graph *graph, const fw_value *copies) {
    out->bindings = graph->bindings;
    FW_RESERVE(graph->context, out->inputs, graph->inputs.count);
    out->inputs.count = FW_MAX(out->inputs.count, graph->inputs.count);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        fw_input input = graph->inputs.at[n];
        input.value = input.value == FW_NONE ? FW_NONE : copies[input.value];
        out->inputs.at[n] = input;
    }
}

void fw_copy_interface(fw_graph *out, const fw_graph *graph, const fw_value *copies) {
    fw_context *context = graph->context;
    fw_copy_inputs(out, graph, copies);
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        fw_output output = graph->outputs.at[n];
        output.value = output.value == FW_NONE ? FW_NONE : copies[output.value];
        FW_PUSH(context, out->outputs, output);
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        fw_update update = graph->updates.at[n];
        update.value = copies[update.value];
        FW_PUSH(context, out->updates, update);
    }
}
