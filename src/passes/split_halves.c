// Cuts a grouped matmul in two if its result is only read as the left and the right half of its columns, as
// by a gated activation. The halves are siblings, so one tile can hold both, and that can be their epilogue.
#include "graph/routines/grouped.h"
#include "passes/rewrite.h"

enum { LEFT = 1, RIGHT = 2, BOTH = LEFT | RIGHT };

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

fw_value fw_split_halves(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    if (!fw_is_plain_view(node) || fw_node_of(graph, node->operands[0])->op != FW_OP_GROUPED) {
        return FW_NONE;
    }
    fw_node whole = *fw_node_of(graph, node->operands[0]);
    fw_value source = fw_node_of(at->source, at->value)->operands[0];
    fw_expr half = fw_expr_exact_div(algebra, whole.shape.at[2], fw_expr_int(algebra, 2));
    if (half == FW_NONE || fw_node_of(at->source, source)->op != FW_OP_GROUPED ||
        !is_read_by_halves(at, source, half)) {
        return FW_NONE;
    }
    fw_expr start = halves_read_by(algebra, node, half) == RIGHT ? half : FW_ZERO;
    fw_value part =
        fw_grouped_matmul(graph, whole.operands[0], fw_slice(graph, whole.operands[1], 2, start, half),
                          whole.operands[2], whole.flags);
    return at->traits->covers(at->traits, graph, fw_node_of(graph, part))
               ? fw_view(graph, part, node->shape,
                         fw_dims_with(node->map, 2, fw_expr_sub(algebra, node->map.at[2], start)))
               : FW_NONE;
}
