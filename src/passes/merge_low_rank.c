// Finds sums that have both a matmul and one of a small depth among their terms, as LoRA makes them in either
// pass: x @ W + (x @ A) @ B * s. By itself the shallow one would write a whole result only for the sum to
// read it. Merged into the other, it is one more step along the depth.
//
// The two may lie anywhere in a tree of additions. The later one becomes the merged matmul, and the earlier
// one a negative zero, which the builder drops from its sum.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

// A term of a sum: `value` is the result of `matmul` times `scale`, apart from its shape and rounding.
typedef struct {
    fw_value matmul, value;
    double scale;
} term;

static const term NO_TERM = {FW_NONE, FW_NONE, 1};

typedef struct {
    const fw_graph *source;
    const fw_settings *settings;
    const uint32_t *users;
    term *unmerged;    // For each value, a term of it that has no partner yet.
    term (*merged)[2]; // For each value that becomes a merged matmul: the deep term and the shallow one.
    bool *is_dropped;
} finder;

static int64_t depth_of(const fw_graph *graph, term t) {
    fw_value left = fw_node_of(graph, t.matmul)->operands[0];
    return fw_expr_hint(graph->algebra, fw_shape_of(graph, left).at[2]);
}

// Its operands are those of the source.
static fw_node merged_node(const fw_graph *source, term deep, term shallow, fw_value operands[5]) {
    fw_node node = *fw_node_of(source, deep.matmul);
    for (uint32_t i = 0; i < node.operand_count + 2; i++) {
        operands[i] = i < node.operand_count
                          ? node.operands[i]
                          : fw_node_of(source, shallow.matmul)->operands[i - node.operand_count];
    }
    node.operands = operands;
    node.operand_count += 2;
    node.flags |= FW_MATMUL_LOW_RANK;
    node.scale = shallow.scale == 1 ? 0 : shallow.scale;
    return node;
}

static bool can_merge(const finder *f, term deep, term shallow) {
    const fw_node *large = fw_node_of(f->source, deep.matmul);
    const fw_node *small = fw_node_of(f->source, shallow.matmul);
    if (deep.scale != 1 || shallow.scale == 0 || small->operand_count > 2 || small->dtype != large->dtype ||
        !fw_dims_equal(small->shape, large->shape) ||
        depth_of(f->source, deep) <= depth_of(f->source, shallow)) {
        return false;
    }
    fw_value operands[5];
    fw_node node = merged_node(f->source, deep, shallow, operands);
    fw_matmul_group group = fw_matmul_group_of(f->source, &node);
    return fw_propose_group(f->settings, &group);
}

static term term_in(const finder *f, fw_value operand) {
    return f->users[operand] == 1 ? f->unmerged[operand] : NO_TERM;
}

static term add_terms(finder *f, term a, term b) {
    if (a.matmul == FW_NONE || b.matmul == FW_NONE) {
        return a.matmul == FW_NONE ? b : a;
    }
    term earlier = a.value < b.value ? a : b;
    term later = a.value < b.value ? b : a;
    term deep = depth_of(f->source, a) > depth_of(f->source, b) ? a : b;
    term shallow = deep.matmul == a.matmul ? b : a;
    if (!can_merge(f, deep, shallow)) {
        return later;
    }
    f->merged[later.value][0] = deep;
    f->merged[later.value][1] = shallow;
    f->is_dropped[earlier.value] = true;
    return NO_TERM;
}

// Whether a node holds the elements of its first operand in their order, and need not round them.
static bool passes_on(const fw_graph *graph, fw_value value, term inner) {
    const fw_node *node = fw_node_of(graph, value);
    if (node->op != FW_OP_CAST) {
        return node->op == FW_OP_NARROW || fw_before_reshape(graph, value) != value;
    }
    // A cast back to the matmul's type changes nothing if it has only been widened.
    bool is_unchanged = inner.value == node->operands[0] && inner.scale == 1;
    return node->dtype == FW_F32 || (is_unchanged && node->dtype == fw_dtype_of(graph, inner.matmul));
}

static term find_term(finder *f, fw_value value) {
    const fw_node *node = fw_node_of(f->source, value);
    if (node->op == FW_OP_MATMUL) {
        bool is_plain = node->scale == 0 && !(node->flags & (FW_MATMUL_GELU | FW_MATMUL_LOW_RANK)) &&
                        (node->operand_count == 2 || fw_shape_of(f->source, node->operands[2]).rank == 1) &&
                        node->operand_count <= 3;
        return is_plain ? (term){value, value, 1} : NO_TERM;
    }
    if (node->op == FW_OP_ADD) {
        return add_terms(f, term_in(f, node->operands[0]), term_in(f, node->operands[1]));
    }
    term inner = node->operand_count ? term_in(f, node->operands[0]) : NO_TERM;
    if (inner.matmul == FW_NONE) {
        return NO_TERM;
    }
    bool is_whole = inner.value == node->operands[0];
    if (node->op == FW_OP_MUL && is_whole && fw_node_of(f->source, node->operands[1])->op == FW_OP_CONSTANT) {
        return (term){inner.matmul, value,
                      inner.scale * fw_node_of(f->source, node->operands[1])->scalar.real};
    }
    if (!passes_on(f->source, value, inner)) {
        return NO_TERM;
    }
    inner.value = is_whole ? value : inner.value;
    return inner;
}

static fw_value build_merged(fw_graph *graph, const finder *f, fw_value value, const fw_value *copies) {
    fw_value operands[5];
    fw_node merged = merged_node(f->source, f->merged[value][0], f->merged[value][1], operands);
    for (uint32_t i = 0; i < merged.operand_count; i++) {
        operands[i] = copies[operands[i]];
    }
    graph->origin = merged.origin;
    const fw_node *node = fw_node_of(f->source, value);
    return fw_cast(graph, fw_reshape(graph, fw_build(graph, merged), node->shape), node->dtype);
}

const fw_graph *fw_merge_low_rank(const fw_graph *source, const fw_settings *settings) {
    fw_context *context = source->context;
    uint32_t count = source->nodes.count;
    const bool *live = fw_graph_live(source);
    finder f = {source,
                settings,
                fw_count_users(source, live),
                FW_NEW(context, term, count),
                (term(*)[2])FW_NEW(context, term, 2 * (size_t)count),
                FW_NEW(context, bool, count)};
    bool has_found = false;
    for (fw_value value = 0; value < count; value++) {
        f.merged[value][0] = NO_TERM;
        f.unmerged[value] = live[value] ? find_term(&f, value) : NO_TERM;
    }
    for (fw_value value = 0; value < count; value++) {
        has_found |= f.is_dropped[value];
    }
    if (!has_found) {
        return source;
    }
    fw_graph *graph = fw_graph_like(source);
    fw_value *copies = fw_ids_none(context, count);
    for (fw_value value = 0; value < count; value++) {
        const fw_node *node = fw_node_of(source, value);
        if (f.is_dropped[value]) {
            copies[value] =
                fw_constant(graph, node->dtype, node->device, node->shape, (fw_scalar){.real = -0.0});
        } else if (f.merged[value][0].matmul != FW_NONE) {
            copies[value] = build_merged(graph, &f, value, copies);
        } else if (live[value] || node->op == FW_OP_INPUT) {
            copies[value] = fw_copy_node(graph, source, value, copies);
        }
    }
    fw_copy_interface(graph, source, copies);
    return graph;
}
