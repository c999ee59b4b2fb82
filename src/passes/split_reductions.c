// A long reduction with few results is cut into runs, so that the whole device has work. The cut depends on
// the sizes alone, and never on the number of threads.
#include "passes/rewrite.h"

enum { MIN_LENGTH = 1024, MIN_RUN = 64, GOOD_RUN = 4096 };

// A run length near `wanted` that divides the size, if there is one.
static int64_t run_length(fw_algebra *algebra, fw_expr size, int64_t wanted) {
    for (int64_t length = wanted; length > wanted / 4; length--) {
        if (fw_expr_exact_div(algebra, size, fw_expr_int(algebra, length)) != FW_NONE) {
            return length;
        }
    }
    return wanted;
}

static fw_value reduce_in_runs(fw_graph *graph, const fw_node *node, int dim, fw_expr length) {
    fw_algebra *algebra = graph->algebra;
    fw_value x = node->operands[0];
    fw_dims shape = fw_shape_of(graph, x);
    fw_expr runs = fw_expr_div(algebra, shape.at[dim], length);
    fw_expr covered = fw_expr_mul(algebra, runs, length);
    fw_dims cut = fw_dims_insert(algebra, fw_dims_with(shape, dim, length), dim, runs);
    fw_value whole = fw_reshape(graph, fw_slice(graph, x, dim, FW_ZERO, covered), cut);

    // Reduced dimensions outside the cut one wait for the second stage, with the runs.
    uint32_t outer = node->reduced_dims & ((2U << dim) - 1);
    fw_value partial = fw_reduce(graph, node->combine, whole, node->reduced_dims >> dim << (dim + 1));
    fw_value total = fw_reshape(graph, fw_reduce(graph, node->combine, partial, outer), node->shape);
    if (covered == shape.at[dim]) {
        return total;
    }
    fw_value rest = fw_slice(graph, x, dim, covered, fw_expr_mod(algebra, shape.at[dim], length));
    return fw_binary(graph, node->combine, total, fw_reduce(graph, node->combine, rest, node->reduced_dims));
}

// For a reduction whose dimensions are in the order of memory.
static fw_value split(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_shape_of(graph, node->operands[0]);
    int last = shape.rank - 1;
    int64_t inner = 1;
    for (; last >= 0 && (node->reduced_dims >> last & 1 || shape.at[last] == FW_ONE); last--) {
        inner *= fw_expr_hint(algebra, shape.at[last]);
    }
    // Across rows that are neighbours in memory, a vector of them is one piece of work.
    bool is_across = inner == 1;
    uint32_t outer = node->reduced_dims & ((1U << (last + 1)) - 1);
    if (!is_across && outer && inner < MIN_RUN) { // As for groups of channels that come last.
        fw_value sums = fw_reduce(graph, node->combine, node->operands[0], outer);
        fw_value in_runs = fw_node_of(graph, sums)->op == FW_OP_REDUCE
                               ? split(graph, fw_node_of(graph, sums), traits)
                               : FW_NONE;
        return fw_reduce(graph, node->combine, in_runs == FW_NONE ? sums : in_runs,
                         node->reduced_dims & ~outer);
    }
    if (!is_across && fw_dims_hint(algebra, node->shape) >= traits->parallel_rows) {
        return FW_NONE;
    }
    int64_t wanted = is_across ? MIN_RUN : GOOD_RUN;
    for (int dim = shape.rank - 1; dim >= 0; dim--) {
        int64_t size = node->reduced_dims >> dim & 1 ? fw_expr_hint(algebra, shape.at[dim]) : 1;
        if (size >= 2 * wanted) {
            fw_expr length = fw_expr_int(algebra, run_length(algebra, shape.at[dim], wanted));
            return reduce_in_runs(graph, node, dim, length);
        }
        wanted = FW_MAX(wanted / size, 1);
    }
    return FW_NONE;
}

fw_value fw_split_reduction(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_REDUCE || node->shape.rank == FW_MAX_RANK) {
        return FW_NONE;
    }
    int64_t elements = fw_count_of(graph, node->operands[0]);
    if (elements < at->traits->parallel_elements ||
        elements / fw_dims_hint(graph->algebra, node->shape) < MIN_LENGTH) {
        return FW_NONE;
    }
    fw_order order = fw_source_order(at, fw_node_of(at->source, at->value)->operands[0]);
    fw_order back = order;
    fw_value x = fw_permute(graph, node->operands[0], order);
    fw_node turned = *node;
    turned.operands = &x;
    turned.reduced_dims = 0;
    for (int dim = 0; dim < node->shape.rank; dim++) {
        turned.shape.at[dim] = node->shape.at[order.at[dim]];
        turned.reduced_dims |= (node->reduced_dims >> order.at[dim] & 1) << dim;
        back.at[order.at[dim]] = (uint8_t)dim;
    }
    fw_value total = split(graph, &turned, at->traits);
    return total == FW_NONE ? FW_NONE : fw_permute(graph, total, back);
}
