// A matmul with a small result and a long depth, as a weight's gradient over many rows, has too few blocks
// for a device with many cores. It is cut along its depth into a batch, whose products are then added. The
// cut depends on the sizes alone, and never on the number of threads.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

enum { SHORTEST_RUN = 256, MOST_RUNS = 64, DEEP = 8 };

static fw_value in_runs(fw_graph *graph, fw_value x, fw_expr runs, fw_expr length) {
    x = fw_slice(graph, x, 1, FW_ZERO, fw_expr_mul(graph->algebra, runs, length));
    return fw_reshape(graph, x, FW_DIMS(runs, length, fw_shape_of(graph, x).at[2]));
}

fw_value fw_split_depth(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    if (node->op != FW_OP_MATMUL || node->dtype != FW_F32 || node->operand_count != 2 ||
        node->flags & ~(uint32_t)FW_MATMUL_BACKWARD || node->shape.at[0] != FW_ONE) {
        return FW_NONE;
    }
    fw_value a = node->operands[0];
    fw_value b = node->operands[1];
    fw_expr depth = fw_shape_of(graph, a).at[2];
    int64_t rows = fw_expr_hint(algebra, node->shape.at[1]);
    int64_t columns = fw_expr_hint(algebra, node->shape.at[2]);
    int64_t terms = fw_expr_hint(algebra, depth);
    if (!at->traits->parallel_products || rows * columns >= at->traits->parallel_products ||
        terms < DEEP * FW_MAX(FW_MAX(rows, columns), SHORTEST_RUN)) {
        return FW_NONE;
    }
    int64_t wanted = FW_MIN(MOST_RUNS, 4 * at->traits->parallel_products / FW_MAX(rows * columns, 1));
    fw_expr length = fw_expr_int(algebra, FW_MAX(SHORTEST_RUN, terms / wanted));
    fw_expr runs = fw_expr_div(algebra, depth, length);
    fw_value left = fw_transpose(graph, in_runs(graph, fw_transpose(graph, a, 1, 2), runs, length), 1, 2);
    fw_value products = fw_matmul(graph, left, in_runs(graph, b, runs, length), FW_NONE, node->flags);
    fw_value total = fw_reduce(graph, FW_OP_ADD, products, 1);
    fw_expr covered = fw_expr_mul(algebra, runs, length);
    if (covered == depth) {
        return total;
    }
    fw_expr rest = fw_expr_mod(algebra, depth, length);
    left = fw_slice(graph, a, 2, covered, rest);
    return fw_binary(graph, FW_OP_ADD, total,
                     fw_matmul(graph, left, fw_slice(graph, b, 1, covered, rest), FW_NONE, node->flags));
}
