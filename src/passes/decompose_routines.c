// Replaces each routine that its target has no kernel for by the routine's own decomposition.
#include "graph/routine.h"
#include "passes/rewrite.h"

static bool is_uncovered(const fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    return fw_is_routine(node->op) && traits && !traits->covers(traits, graph, node);
}

static fw_value decompose(const fw_rewriter *at, const fw_node *node) {
    if (!is_uncovered(at->graph, node, at->traits)) {
        return FW_NONE;
    }
    const fw_definition *routine = fw_definition_of(node->op);
    if (!routine->decompose) {
        fw_fail(at->graph->context, FW_ERROR_UNSUPPORTED, "the device has no kernel for this %s",
                fw_op_describe(node->op)->name);
    }
    return routine->decompose(at->graph, node, at->traits);
}

static bool has_uncovered(const fw_graph *graph, const fw_settings *settings) {
    const bool *live = fw_graph_live(graph);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        if (live[value] && is_uncovered(graph, node, settings->traits[node->device])) {
            return true;
        }
    }
    return false;
}

// A decomposition may use other routines, which may need decomposing in turn.
const fw_graph *fw_decompose_routines(const fw_graph *graph, const fw_settings *settings) {
    while (has_uncovered(graph, settings)) {
        graph = fw_rewrite(graph, decompose, settings);
    }
    return graph;
}
