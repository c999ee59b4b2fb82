// A guard is a step of the host that reads a value, and so waits for the GPU. Where all of them come before
// any real work, this moves them to a graph of their own. The rest then never waits, and can be one CUDA
// graph. A loop, on any device, can likewise check them once before it starts.
//
// Both graphs keep all the nodes. They differ in their results and in which calls must run, and the passes
// drop what each no longer needs.
#include "passes/rewrite.h"

enum { MOST_EARLIER_OPERATORS = 128 };

static const fw_call *call_at(const fw_graph *graph, fw_value value) {
    const fw_node *node = fw_node_of(graph, value);
    return node->op == FW_OP_CALL ? &graph->calls.at[node->call] : NULL;
}

// The number of nodes up to the last guard, or 0 if the graph should stay whole.
static uint32_t find_end_of_guards(const fw_graph *graph, bool repeats) {
    uint32_t end = 0;
    bool uses_gpu = false;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_call *call = call_at(graph, value);
        end = call && call->is_guard ? value + 1 : end;
        uses_gpu |= fw_node_of(graph, value)->device != FW_CPU;
    }
    for (fw_value value = 0; value < end; value++) {
        const fw_node *node = fw_node_of(graph, value);
        const fw_call *call = call_at(graph, value);
        bool is_late = node->origin != FW_NONE && node->origin >= MOST_EARLIER_OPERATORS;
        // A call with effects must run just once, so the rest could not have its results. A draw is one.
        bool is_needed_by_both = call && fw_always_runs(call) && (call->result_count || call->is_backward);
        if (is_late || is_needed_by_both || fw_is_product(node->op)) {
            return 0;
        }
    }
    return uses_gpu || repeats ? end : 0;
}

// The same graph, in which no call among these nodes runs unless its results are read.
static fw_graph *without_effects(const fw_graph *graph, fw_value first, fw_value end) {
    fw_graph *changed = fw_duplicate(graph->context, graph, 1, sizeof *graph);
    FW_MOVE(graph->context, changed->calls);
    for (fw_value value = first; value < end; value++) {
        if (call_at(graph, value) && fw_always_runs(call_at(graph, value))) {
            fw_call *call = &changed->calls.at[fw_node_of(graph, value)->call];
            call->has_effects = false;
            call->bindings.count = 0;
        }
    }
    return changed;
}

fw_guarded fw_split_guards(const fw_graph *graph, bool repeats) {
    uint32_t end = find_end_of_guards(graph, repeats);
    if (!end) {
        return (fw_guarded){NULL, graph};
    }
    fw_graph *guards = without_effects(graph, end, graph->nodes.count);
    guards->outputs.count = guards->updates.count = 0;
    return (fw_guarded){guards, without_effects(graph, 0, end)};
}
