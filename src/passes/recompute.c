// Cuts a graph that holds its own backward pass as saving.c would a joint graph, and joins the halves again.
// The saved values become pins, so that what is recomputed from them is not merged with what the forward pass
// computes.
#include "passes/saving.h"

// Everything from the pass's first node on is late. What comes before it stays there, unless it is cheap and
// only the pass needs it.
static void mark_roots_of_pass(fw_splitter *split, uint32_t first_origin) {
    const fw_graph *graph = split->joint;
    const bool *live = fw_graph_live(graph);
    bool has_begun = false;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        has_begun |= node->origin != FW_NONE && node->origin >= first_origin;
        bool is_late = split->is_late[value] = has_begun && node->op != FW_OP_INPUT;
        bool is_cheap = fw_is_recomputable(split, value) && (node->op != FW_OP_PIN || !node->pin);
        (is_late ? split->in_backward : split->in_forward)[value] = live[value] && (is_late || !is_cheap);
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        fw_value value = graph->updates.at[n].value;
        split->in_forward[value] |= !split->is_late[value];
    }
}

// What the pass reads in the place of a saved value. A tensor that a call needs anyway will do.
static void pin_saved(const fw_splitter *split, fw_value *early, fw_value *late) {
    const fw_graph *graph = split->joint;
    fw_graph *whole = split->result.backward;
    fw_value *exposures = fw_ids_none(split->context, graph->nodes.count);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        if (node->op == FW_OP_PIN && !node->pin && (split->in_forward[value] || split->in_backward[value])) {
            exposures[fw_exposed_by(graph, node)] = value;
        }
    }
    for (uint32_t n = 0; n < split->result.saved.count; n++) {
        fw_value value = split->result.saved.at[n];
        const fw_node *node = fw_node_of(graph, value);
        whole->origin = node->origin;
        if (node->op == FW_OP_INPUT || node->op == FW_OP_RESULT) {
            late[value] = early[value];
        } else if (exposures[value] != FW_NONE) {
            fw_value exposed = fw_node_of(graph, exposures[value])->operands[0];
            early[exposed] = fw_reshape(whole, early[value], fw_shape_of(graph, exposed));
            late[exposures[value]] = fw_copy_node(whole, graph, exposures[value], early);
            late[value] = fw_reshape(whole, late[exposures[value]], node->shape);
        } else {
            fw_dims strides = fw_dense_strides(whole->algebra, node->shape, split->orders[value]);
            late[value] = fw_pin(whole, early[value], strides, FW_INNER_PIN);
        }
    }
}

const fw_graph *fw_recompute_in_pass(const fw_graph *graph, uint32_t first_origin, double spared_memory) {
    uint32_t count = graph->nodes.count;
    fw_splitter split = fw_splitter_new(graph, 0);
    mark_roots_of_pass(&split, first_origin);
    fw_choose_saved(&split, spared_memory);
    fw_graph *whole = split.result.backward = fw_graph_like(graph);
    fw_value *early = fw_ids_none(split.context, count);
    fw_value *late = fw_ids_none(split.context, count);
    for (fw_value value = 0; value < count; value++) {
        early[value] = split.in_forward[value] ? fw_copy_node(whole, graph, value, early) : FW_NONE;
    }
    pin_saved(&split, early, late);
    fw_ids stack = {0};
    for (fw_value value = 0; value < count; value++) {
        if (split.in_backward[value] && split.is_late[value]) {
            fw_copy_on_demand(&split, value, late, &stack);
        }
        early[value] = split.is_late[value] ? late[value] : early[value];
    }
    fw_copy_interface(whole, graph, early);
    return whole;
}
