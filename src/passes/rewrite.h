// What the passes share, and the passes themselves.
#ifndef FW_PASSES_REWRITE_H
#define FW_PASSES_REWRITE_H

#include "graph/build.h"
#include "passes/passes.h"

// Builds the replacement of a node whose operands are already in `graph`, or gives FW_NONE to keep it.
typedef fw_value fw_replacement(fw_graph *graph, const fw_node *node, const fw_traits *traits);

// Builds a node of `from` in `to`, where `copies` has its operands. `replace` may be NULL.
fw_value fw_copy_node(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies,
                      fw_replacement *replace, const fw_settings *settings);

// An empty graph with the algebra, calls and origins of another.
fw_graph *fw_graph_like(const fw_graph *graph);

// Gives `out` the inputs, outputs and updates of `graph`, whose values it has as `copies`.
void fw_copy_interface(fw_graph *out, const fw_graph *graph, const fw_value *copies);

// The live part of a graph, built and so simplified anew.
fw_graph *fw_rewrite(const fw_graph *graph, fw_replacement *replace, const fw_settings *settings);

fw_replacement fw_spell_attention, fw_spell_quantized, fw_split_reduction, fw_widen_sum;

#endif
