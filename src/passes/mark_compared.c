// Flags the float32 matmuls from which a backward pass decides something, as it decides the side of a ReLU or
// the winner of a maximum. A gradient jumps at such a decision, so there a change in the last bit of one
// product can move it by far more than rounding. A target that has several ways to sum a product keeps
// eager's for these.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

static bool is_backward(const fw_graph *graph, const fw_node *node) {
    return node->origin != FW_NONE && graph->origins.at[node->origin].is_backward;
}

// A decision is a bool or an integer that the backward pass reads or makes. Those that the host provides,
// such as the seed of a dropout, do not count.
static bool *find_compared(const fw_graph *graph, const bool *live) {
    bool *is_read_late = FW_NEW(graph->context, bool, graph->nodes.count);
    bool *is_compared = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        bool is_late = is_backward(graph, node);
        bool is_decision = (is_late || is_read_late[value]) && !fw_is_float(node->dtype) &&
                           !fw_op_is(node->op, FW_FROM_HOST);
        for (uint32_t i = 0; live[value] && i < node->operand_count; i++) {
            is_read_late[node->operands[i]] |= is_late || is_decision;
            is_compared[node->operands[i]] |= is_decision || is_compared[value];
        }
    }
    return is_compared;
}

const fw_graph *fw_mark_compared(const fw_graph *graph, const fw_settings *settings) {
    const bool *live = fw_graph_live(graph);
    bool *is_marked = find_compared(graph, live);
    bool has_any = false;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        is_marked[value] &= node->op == FW_OP_MATMUL && node->dtype == FW_F32 &&
                            !(node->flags & FW_MATMUL_TF32) && settings->traits[node->device]->tensor_cores;
        has_any |= is_marked[value];
    }
    if (!has_any) {
        return graph;
    }
    fw_graph *marked = fw_graph_like(graph);
    fw_value *copies = fw_ids_none(graph->context, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        if (is_marked[value]) {
            fw_node node = fw_with_copies(marked, graph, value, copies);
            node.flags |= FW_MATMUL_COMPARED;
            copies[value] = fw_build(marked, node);
        } else if (live[value] || fw_node_of(graph, value)->op == FW_OP_INPUT) {
            copies[value] = fw_copy_node(marked, graph, value, copies);
        }
    }
    fw_copy_interface(marked, graph, copies);
    return marked;
}
