// Turns the matmul of vectors and gathered matrices, as in a mixture of experts, into a reduction. That reads
// each matrix where it lies, whereas a routine would need a copy of it.
//
// If the result is only read as two halves, as by a gated activation, each half gets a reduction of its own.
// The two then share a kernel with the activation.
//
// Many vectors often pick the same matrix. They all take one band of their matrices before the next, so that
// a band that several need comes from memory once.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

enum {
    LONGEST = 1 << 15, // One team of threads walks the whole vector.
    FARTHEST = 8,      // The most nodes between a matmul and its halves.
    FEW_VECTORS = 16,
    BAND = 32, // Results of each vector.
};

static bool is_wanted(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_OP_MATMUL && node->operand_count == 2 && !node->scale &&
           !(node->flags & (FW_MATMUL_GELU | FW_PACKED_WEIGHTS)) &&
           fw_dtype_of(graph, node->operands[0]) == node->dtype &&
           fw_expr_hint(graph->algebra, fw_shape_of(graph, node->operands[0]).at[2]) <= LONGEST &&
           fw_is_gathered_matvec(graph, node->operands[0], node->operands[1]);
}

// The elements of a matmul of the source that a map picks.
static fw_value sums_at(const fw_rewriter *at, const fw_node *matmul, fw_dims shape, fw_dims map) {
    fw_graph *graph = at->graph;
    fw_value a = at->copies[matmul->operands[0]];
    fw_value b = at->copies[matmul->operands[1]];
    fw_dims terms = fw_dims_append(graph->algebra, shape, fw_shape_of(graph, a).at[2]);
    fw_expr term = fw_dims_index(graph->algebra, terms).at[shape.rank];
    a = fw_widen(graph, fw_view(graph, a, terms, fw_dims_with(map, 2, term)));
    b = fw_widen(graph, fw_view(graph, b, terms, fw_dims_with(map, 1, term)));
    fw_value sums = fw_reduce(graph, FW_OP_ADD, fw_binary(graph, FW_OP_MUL, a, b), 1U << shape.rank);
    return fw_narrow(graph, fw_reshape(graph, sums, shape), matmul->dtype);
}

// The dimension along which a matmul has each vector's results.
static int long_dim(const fw_node *matmul) {
    return matmul->shape.at[1] == FW_ONE ? 2 : 1;
}

// How many bands it is computed in, or FW_NONE.
static fw_expr bands_of(fw_algebra *algebra, const fw_node *matmul) {
    return fw_expr_hint(algebra, matmul->shape.at[0]) > FEW_VECTORS
               ? fw_expr_exact_div(algebra, matmul->shape.at[long_dim(matmul)], fw_expr_int(algebra, BAND))
               : FW_NONE;
}

static fw_value all_sums(const fw_rewriter *at, const fw_node *matmul) {
    fw_algebra *algebra = at->graph->algebra;
    fw_expr bands = bands_of(algebra, matmul);
    if (bands == FW_NONE) {
        return sums_at(at, matmul, matmul->shape, fw_dims_index(algebra, matmul->shape));
    }
    fw_dims shape = FW_DIMS(bands, matmul->shape.at[0], fw_expr_int(algebra, BAND));
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr result = fw_expr_add(algebra, fw_expr_scale(algebra, index.at[0], BAND), index.at[2]);
    fw_dims map = fw_dims_with(FW_DIMS(index.at[1], FW_ZERO, FW_ZERO), long_dim(matmul), result);
    // As a scatter, and not a view, so that the result lies in its own order and not in bands.
    fw_value room = fw_undefined(at->graph, matmul->dtype, matmul->device, matmul->shape);
    return fw_scatter(at->graph, FW_OP_NONE, room, sums_at(at, matmul, shape, map), map, NULL, 0);
}

// Whether a value of the source is made element by element from such a matmul, which nothing else reads.
static bool follows_matmul(const fw_rewriter *at, fw_value value, int reach) {
    const fw_node *node = fw_node_of(at->source, value);
    bool passes_on = reach && (fw_is_pointwise(node->op) || fw_is_plain_view(node));
    for (uint32_t i = 0; passes_on && i < node->operand_count; i++) {
        fw_value x = node->operands[i];
        if (at->users[x] == 1 && fw_count_of(at->source, x) == fw_count_of(at->source, value) &&
            follows_matmul(at, x, reach - 1)) {
            return true;
        }
    }
    return is_wanted(at->source, node) && bands_of(at->graph->algebra, node) == FW_NONE;
}

// A view of a value of the source, moved in front of all the work since the matmul.
static fw_value compute_view(const fw_rewriter *at, fw_value value, fw_dims shape, fw_dims map, int reach) {
    fw_node node = *fw_node_of(at->source, value);
    if (!follows_matmul(at, value, reach)) {
        return fw_view(at->graph, at->copies[value], shape, map);
    }
    if (node.op == FW_OP_MATMUL) {
        return sums_at(at, &node, shape, map);
    }
    if (node.op == FW_OP_VIEW) {
        map = fw_dims_substitute(at->graph->algebra, node.map, map.at, (uint32_t)map.rank);
        return compute_view(at, node.operands[0], shape, map, reach - 1);
    }
    fw_value operands[3];
    for (uint32_t i = 0; i < node.operand_count; i++) {
        operands[i] = compute_view(at, node.operands[i], shape, map, reach - 1);
    }
    node.operands = operands;
    node.shape = shape;
    return fw_build(at->graph, node);
}

fw_value fw_decompose_gathered(const fw_rewriter *at, const fw_node *node) {
    const fw_node *source = fw_node_of(at->source, at->value);
    if (is_wanted(at->source, source)) {
        return all_sums(at, source);
    }
    bool is_half = fw_is_plain_view(source) && node->shape.rank < FW_MAX_RANK &&
                   at->users[source->operands[0]] == 2 &&
                   2 * fw_count_of(at->source, at->value) == fw_count_of(at->source, source->operands[0]);
    return is_half && follows_matmul(at, source->operands[0], FARTHEST)
               ? compute_view(at, source->operands[0], node->shape, node->map, FARTHEST)
               : FW_NONE;
}
