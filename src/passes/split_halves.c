// Cuts a matmul in two if its result is only read as the left and the right half of its columns, as
// by a gated activation. The halves are siblings, so one tile can hold both, and that can be their epilogue.
#include "graph/routines/grouped.h"
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

enum { LEFT = 1, RIGHT = 2, BOTH = LEFT | RIGHT };
enum { ALIGNED_COLUMNS = 16 }; // The right half must start at a multiple of 16 bytes too.

// Which halves a reader of a matmul's result may read.
static unsigned halves_read_by(fw_algebra *algebra, const fw_node *reader, fw_expr half) {
    if (!fw_is_plain_view(reader)) {
        return BOTH;
    }
    return fw_expr_proves_le(algebra, half, reader->map.at[2])                               ? RIGHT
           : fw_expr_proves_le(algebra, fw_expr_offset(algebra, reader->map.at[2], 1), half) ? LEFT
                                                                                             : BOTH;
}

static bool is_read_by_halves(const fw_rewriter *at, fw_value value, fw_expr half) {
    uint32_t readers = 0;
    unsigned all = 0;
    for (fw_value later = value + 1; later < at->source->nodes.count && readers < at->users[value]; later++) {
        const fw_node *reader = fw_node_of(at->source, later);
        if (at->users[later] && reader->operand_count && reader->operands[0] == value) {
            unsigned halves = halves_read_by(at->graph->algebra, reader, half);
            readers += halves != BOTH;
            all |= halves;
        }
    }
    return readers == at->users[value] && all == BOTH;
}

// The columns from `start` on, or FW_NONE if the target would not take two such products with their epilogue.
static fw_value build_half(const fw_rewriter *at, fw_node whole, fw_expr start, fw_expr half) {
    fw_graph *graph = at->graph;
    fw_value right = fw_slice(graph, whole.operands[1], 2, start, half);
    fw_value part =
        whole.op == FW_OP_GROUPED
            ? fw_grouped_matmul(graph, whole.operands[0], right, whole.operands[2], whole.flags)
            : fw_matmul(graph, whole.operands[0], right,
                        whole.operand_count > 2 ? fw_slice(graph, whole.operands[2], 0, start, half)
                                                : FW_NONE,
                        whole.flags);
    const fw_node *made = fw_node_of(graph, part);
    if (made->op != whole.op || !at->traits->covers(at->traits, graph, made)) {
        return FW_NONE;
    }
    fw_matmul_group pair = fw_matmul_group_of(graph, made);
    pair.epilogue.has_kernel = true;
    return fw_add_sibling(&pair, made) && fw_propose_group(at->settings, &pair) ? part : FW_NONE;
}

fw_value fw_split_halves(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    if (!fw_is_plain_view(node)) {
        return FW_NONE;
    }
    fw_node whole = *fw_node_of(graph, node->operands[0]);
    fw_value source = fw_node_of(at->source, at->value)->operands[0];
    if ((whole.op != FW_OP_GROUPED && whole.op != FW_OP_MATMUL) ||
        fw_node_of(at->source, source)->op != whole.op ||
        fw_expr_exact_div(algebra, whole.shape.at[2], fw_expr_int(algebra, 2 * ALIGNED_COLUMNS)) == FW_NONE) {
        return FW_NONE;
    }
    fw_expr half = fw_expr_exact_div(algebra, whole.shape.at[2], fw_expr_int(algebra, 2));
    fw_epilogue named = fw_matmul_group_of(graph, &whole).epilogue;
    if (fw_dtype_of(graph, whole.operands[0]) != whole.dtype || named.scale != 1 || named.has_addend ||
        !is_read_by_halves(at, source, half)) {
        return FW_NONE;
    }
    fw_expr start = halves_read_by(algebra, node, half) == RIGHT ? half : FW_ZERO;
    fw_value part = build_half(at, whole, start, half);
    return part == FW_NONE
               ? FW_NONE
               : fw_view(graph, part, node->shape,
                         fw_dims_with(node->map, 2, fw_expr_sub(algebra, node->map.at[2], start)));
}
