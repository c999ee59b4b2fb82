// Lets long attention run in FP8. Its kernel rounds the operands itself, in the order that it reads them.
#include "graph/routines/flex_attention.h"
#include "passes/rewrite.h"

// With fewer queries or keys, rounding the keys and values takes longer than it saves.
enum { SHORTEST = 1024 };

fw_value fw_narrow_attention(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_FLEX_ATTENTION || !at->traits->has_fp8 ||
        fw_expr_hint(graph->algebra, node->shape.at[2]) < SHORTEST ||
        fw_expr_hint(graph->algebra, fw_shape_of(graph, node->operands[FW_FLEX_KEY]).at[2]) < SHORTEST) {
        return FW_NONE;
    }
    fw_node narrow = *node;
    narrow.flags |= FW_FLEX_FP8;
    return fw_build(graph, narrow);
}
