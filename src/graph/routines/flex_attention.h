// Building attention with a score function.
#ifndef FW_GRAPH_ROUTINES_FLEX_ATTENTION_H
#define FW_GRAPH_ROUTINES_FLEX_ATTENTION_H

#include "graph/routines/attention.h"

// flex_attention.c says what all these mean. Its other flag is FW_ATTENTION_CAUSAL.
enum { FW_FLEX_SUMS = 4, FW_FLEX_FP8 = 8, FW_FLEX_SUM_COLUMNS = 2 };
enum {
    FW_FLEX_QUERY,
    FW_FLEX_KEY,
    FW_FLEX_VALUE,
    FW_FLEX_PRODUCTS,
    FW_FLEX_SCORES,
    FW_FLEX_MASK,
    FW_FLEX_BLOCKS
};
enum { FW_FLEX_OPERANDS = FW_FLEX_BLOCKS + 1 };
enum { FW_FLEX_BLOCK = 128 };
enum { FW_BLOCK_HIDDEN, FW_BLOCK_PARTIAL, FW_BLOCK_FULL };

// The node, which points to the operands. The last two may be FW_NONE.
fw_node fw_flex_attention_node(fw_graph *graph, const fw_value operands[FW_FLEX_OPERANDS], double scale,
                               uint32_t flags);

bool fw_is_neutral_mask(const fw_graph *graph, fw_value mask);

// The operand `blocks` that leaves the meaning of a mask as it is.
fw_value fw_classify_blocks(fw_graph *graph, fw_value mask);

// One mask that says all that a node's mask and blocks do, or FW_NONE if it has neither.
fw_value fw_whole_mask(fw_graph *graph, const fw_node *node);

#endif
