// What the passes share, and the passes themselves.
#ifndef FW_PASSES_REWRITE_H
#define FW_PASSES_REWRITE_H

#include "graph/build.h"
#include "passes/passes.h"

// A pass at one node of its `source`. The earlier ones are in `graph` already, as `copies`.
typedef struct {
    fw_graph *graph;
    const fw_graph *source;
    fw_value value, *copies;
    const uint32_t *users;   // For each value of the source: how many live nodes and updates read it.
    const fw_order **orders; // For `fw_source_order`.
    const fw_settings *settings;
    const fw_traits *traits; // Of the node's device.
} fw_rewriter;

// The natural order of a value of the source. They are all found at the first call.
fw_order fw_source_order(const fw_rewriter *at, fw_value value);

// Builds the replacement of a node, whose operands are the copies, or gives FW_NONE to keep it.
typedef fw_value fw_replacement(const fw_rewriter *at, const fw_node *node);

// A node of `from` as it would be in `to`, where `copies` has its operands; and the same, built.
fw_node fw_with_copies(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies);
fw_value fw_copy_node(fw_graph *to, const fw_graph *from, fw_value value, const fw_value *copies);

// An empty graph with the algebra, calls, choices and origins of another.
fw_graph *fw_graph_like(const fw_graph *graph);

// Gives `out` the inputs of `graph`, whose values it has as `copies`; or its outputs and updates too.
void fw_copy_inputs(fw_graph *out, const fw_graph *graph, const fw_value *copies);
void fw_copy_interface(fw_graph *out, const fw_graph *graph, const fw_value *copies);

// As in `fw_rewriter`.
uint32_t *fw_count_users(const fw_graph *graph, const bool *live);

// The live part of a graph, built and so simplified anew.
fw_graph *fw_rewrite(const fw_graph *graph, fw_replacement *replace, const fw_settings *settings);

fw_replacement fw_find_attention, fw_split_reduction, fw_widen_sum, fw_fuse_epilogue, fw_narrow_matmul,
    fw_narrow_attention, fw_narrow_frozen_matmul, fw_order_scatter, fw_sort_scatter, fw_decompose_matvec,
    fw_find_skinny;

fw_replacement fw_decompose_gathered, fw_split_depth, fw_split_halves, fw_tile_convolution, fw_inline_scores,
    fw_join_sparsely;

// What `fw_sort_scatter` makes of a scatter that joins whole rows, whether or not that is quicker.
fw_replacement fw_sort_rows;

const fw_graph *fw_decompose_routines(const fw_graph *graph, const fw_settings *settings);
const fw_graph *fw_merge_low_rank(const fw_graph *source, const fw_settings *settings);

// Marks each matmul that is too large to keep whole, and goes into a softmax: the logits of a vocabulary.
bool *fw_find_logits(const fw_graph *graph);
const fw_graph *fw_chunk_logits(const fw_graph *graph, const fw_settings *settings);

// The same matmul, flagged so that `fw_find_logits` finds it with no softmax after it.
fw_value fw_mark_logits(fw_graph *graph, fw_value matmul);

typedef struct {
    fw_value rows, gain;
    double epsilon;
} fw_rms_norm;

// Whether the left operand of a matmul is `gain * (rows * inverse_rms(rows))`, with both of those in its
// type.
bool fw_find_rms_norm(fw_graph *graph, fw_value operand, fw_rms_norm *found);

// The x of which a value is GELU in its form with tanh, or FW_NONE. If `users` are given, nothing else reads
// x, or what lies between.
fw_value fw_gelu_operand(const fw_graph *graph, const uint32_t *users, fw_value value);

#endif
