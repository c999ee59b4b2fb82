#include "passes/rewrite.h"

fw_value fw_copy_node(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies,
                      fw_replacement *replace, const fw_settings *settings) {
    fw_node node = *fw_node_of(from, value);
    fw_value *operands = FW_NEW(to->context, fw_value, node.operand_count);
    for (uint32_t i = 0; i < node.operand_count; i++) {
        operands[i] = copies[node.operands[i]];
    }
    node.operands = operands;
    to->origin = node.origin;
    if (node.op == FW_OP_PIN && node.number == 0) {
        return fw_expose(to, operands[0], node.exprs);
    }
    fw_value replaced = replace && node.op < FW_OP_CALL && settings->traits[node.device]
                            ? replace(to, &node, settings->traits[node.device])
                            : FW_NONE;
    return replaced != FW_NONE ? replaced : fw_build(to, node);
}

fw_graph *fw_graph_like(const fw_graph *graph) {
    fw_graph *like = fw_graph_new(graph->context, graph->algebra);
    FW_RESERVE(graph->context, like->nodes, graph->nodes.count);
    like->calls = graph->calls;
    like->origins = graph->origins;
    return like;
}

fw_graph *fw_rewrite(const fw_graph *graph, fw_replacement *replace, const fw_settings *settings) {
    fw_context *context = graph->context;
    fw_graph *out = fw_graph_like(graph);
    const bool *live = fw_graph_live(graph);
    fw_value *copies = fw_ids_none(context, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        if (live[value] || fw_node_of(graph, value)->op == FW_OP_INPUT) {
            copies[value] = fw_copy_node(out, graph, value, copies, replace, settings);
        }
    }
    fw_copy_interface(out, graph, copies);
    return out;
}

void fw_copy_interface(fw_graph *out, const fw_graph *graph, const fw_value *copies) {
    fw_context *context = graph->context;
    out->bindings = graph->bindings;
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        fw_input input = graph->inputs.at[n];
        input.value = input.value == FW_NONE ? FW_NONE : copies[input.value];
        FW_PUSH(context, out->inputs, input);
    }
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
