// Splits off what depends on weights alone, so that it is computed once. One graph computes those values, and
// the other takes them as further inputs. A value that is larger than the weights that it comes from is not
// kept.
//
// A loaded model's first graph also packs the weights of matmuls and convolutions for the target. PyTorch's
// weights are not packed, since checking them for changes would take longer than packing saves.
#include "graph/orders.h"
#include "graph/routine.h"
#include "graph/routines/pack.h"
#include "passes/rewrite.h"

static bool has_constant_sizes(const fw_graph *graph, const fw_node *node) {
    bool is_constant = true;
    for (int n = 0; n < node->shape.rank; n++) {
        is_constant = is_constant && fw_expr_is_int(graph->algebra, node->shape.at[n], NULL);
    }
    for (int n = 0; n < node->exprs.rank; n++) {
        is_constant = is_constant && fw_expr_uses_only(graph->algebra, node->exprs.at[n], NULL);
    }
    return is_constant;
}

// For each value that is the same in every run: how many elements of weights it comes from. Otherwise -1.
static int64_t *find_fixed(const fw_graph *graph, const bool *is_weight) {
    int64_t *sources = FW_NEW(graph->context, int64_t, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        bool is_fixed = node->op != FW_OP_CALL && node->op != FW_OP_RESULT && node->op != FW_OP_CHECK &&
                        (node->op != FW_OP_PIN || !node->pin) &&
                        (node->op != FW_OP_INPUT || is_weight[node->input]) &&
                        has_constant_sizes(graph, node);
        sources[value] = is_fixed && node->op == FW_OP_INPUT ? fw_dims_hint(graph->algebra, node->shape) : 0;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            is_fixed = is_fixed && sources[node->operands[i]] >= 0;
            sources[value] = FW_MIN(sources[value] + sources[node->operands[i]], INT64_MAX / 4);
        }
        sources[value] = is_fixed ? sources[value] : -1;
    }
    return sources;
}

// Such a node is as cheap to compute as to load, so its operand is kept in its place.
static bool is_cheap(const fw_graph *graph, const fw_node *node) {
    return fw_is_plain_view(node) ||
           (node->op == FW_OP_CAST &&
            fw_dtype_bytes(node->dtype) > fw_dtype_bytes(fw_dtype_of(graph, node->operands[0])));
}

// For each value: whether it comes from weights alone, and takes no more memory than they do.
static bool *find_keepable(const fw_graph *graph, const int64_t *sources) {
    bool *can_keep = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        can_keep[value] =
            sources[value] > 0 &&
            (is_cheap(graph, node) ? can_keep[node->operands[0]]
                                   : fw_dims_hint(graph->algebra, node->shape) <= sources[value]);
    }
    return can_keep;
}

// For each value: whether every run computes it. One that is too large to keep is spared if it only leads to
// values that are kept, as a LoRA's product leads to the merged weight.
static bool *find_late(const fw_graph *graph, const bool *live, const int64_t *sources,
                       const bool *can_keep) {
    bool *is_late = FW_NEW(graph->context, bool, graph->nodes.count);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        is_late[graph->updates.at[n].value] = !can_keep[graph->updates.at[n].value];
    }
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        if (graph->outputs.at[n].value != FW_NONE) {
            is_late[graph->outputs.at[n].value] = true; // The caller may write to it.
        }
    }
    for (fw_value value = graph->nodes.count; value--;) {
        const fw_node *node = fw_node_of(graph, value);
        is_late[value] |= live[value] && sources[value] <= 0;
        for (uint32_t i = 0; is_late[value] && i < node->operand_count; i++) {
            is_late[node->operands[i]] |= !can_keep[node->operands[i]];
        }
    }
    return is_late;
}

typedef struct {
    const fw_graph *graph;
    const bool *can_keep;
    const fw_order *orders;
    fw_frozen result;
    fw_value *early, *late; // The copies in each half.
    fw_value *packs;        // In the later half.
    bool may_pack;
} freezer;

static fw_value hand_over(freezer *f, fw_value early, fw_order order) {
    fw_graph *once = f->result.once;
    fw_node node = *fw_node_of(once, early);
    fw_dims strides =
        node.op == FW_OP_PIN ? node.strides : fw_dense_strides(once->algebra, node.shape, order);
    fw_value pin = node.op == FW_OP_PIN ? early : fw_pin(once, early, strides, 0);
    FW_PUSH(once->context, once->outputs, (fw_output){.value = pin, .size = FW_NONE});
    return fw_input_tensor(f->result.rest, node.dtype, node.device, node.shape, strides);
}

// Gives the later half a value that it reads.
static void provide(freezer *f, fw_value value) {
    const fw_node *node = fw_node_of(f->graph, value);
    if (f->late[value] != FW_NONE) {
        return;
    }
    if (is_cheap(f->graph, node)) {
        provide(f, node->operands[0]);
        f->late[value] = fw_copy_node(f->result.rest, f->graph, value, f->late);
    } else {
        f->late[value] = hand_over(f, f->early[value], f->orders[value]);
    }
}

static fw_value with_packed_weights(freezer *f, const fw_node *node) {
    fw_value weights = node->operands[1];
    if (f->packs[weights] == FW_NONE) {
        f->packs[weights] = hand_over(f, fw_pack(f->result.once, f->early[weights]), fw_row_major());
    }
    fw_value operands[] = {f->late[node->operands[0]], f->packs[weights],
                           node->operand_count > 2 ? f->late[node->operands[2]] : FW_NONE};
    fw_node matmul = *node;
    matmul.flags |= FW_PACKED_WEIGHTS;
    matmul.operands = operands;
    f->result.rest->origin = node->origin;
    return fw_build(f->result.rest, matmul);
}

// Whether a routine would transpose this operand at each run, if it lay as it does now.
static bool needs_copy(const freezer *f, const fw_node *node, uint32_t position) {
    fw_value operand = node->operands[position];
    fw_dims strides = fw_dense_strides(f->graph->algebra, fw_shape_of(f->graph, operand), f->orders[operand]);
    return fw_operand_order(node, position).at[0] != 0 &&
           !fw_allows_strides(f->graph, node, 1 + position, strides);
}

static void copy_late(freezer *f, fw_value value) {
    const fw_node *node = fw_node_of(f->graph, value);
    bool packs = f->may_pack && fw_wants_packing(f->graph, node) && f->can_keep[node->operands[1]];
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_value operand = node->operands[i];
        if (f->can_keep[operand] && f->late[operand] == FW_NONE && needs_copy(f, node, i)) {
            f->late[operand] = hand_over(f, f->early[operand], fw_operand_order(node, i));
        } else if (!packs || i != 1) {
            provide(f, operand);
        }
    }
    f->late[value] =
        packs ? with_packed_weights(f, node) : fw_copy_node(f->result.rest, f->graph, value, f->late);
}

fw_frozen fw_freeze_graph(const fw_graph *graph, const bool *is_weight, const fw_settings *settings) {
    // So that weights are rounded once.
    if (settings->allows_fp8 && fw_is_enabled(settings, "narrow_matmuls")) {
        graph = fw_rewrite(graph, fw_narrow_frozen_matmul, settings);
    }
    graph = fw_rewrite(graph, fw_tile_convolution, settings); // And are rearranged once.
    fw_context *context = graph->context;
    uint32_t count = graph->nodes.count;
    bool *stays = fw_duplicate(context, is_weight, graph->inputs.count, sizeof *stays);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        stays[graph->updates.at[n].input] = false;
    }
    const int64_t *sources = find_fixed(graph, stays);
    freezer f = {graph,
                 find_keepable(graph, sources),
                 fw_natural_orders(graph),
                 {fw_graph_like(graph), fw_graph_like(graph)},
                 fw_ids_none(context, count),
                 fw_ids_none(context, count),
                 fw_ids_none(context, count),
                 settings->owns_weights};
    fw_graph *rest = f.result.rest;
    const bool *live = fw_graph_live(graph);
    const bool *is_late = find_late(graph, live, sources, f.can_keep);
    FW_RESERVE(context, rest->inputs, graph->inputs.count);
    rest->inputs.count = graph->inputs.count; // The new ones follow these.
    for (fw_value value = 0; value < count; value++) {
        bool is_input = fw_node_of(graph, value)->op == FW_OP_INPUT;
        if (is_input || (live[value] && sources[value] >= 0)) {
            f.early[value] = fw_copy_node(f.result.once, graph, value, f.early);
        }
        if (is_input || is_late[value]) {
            copy_late(&f, value);
        }
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        provide(&f, graph->updates.at[n].value);
    }
    fw_copy_inputs(f.result.once, graph, f.early);
    fw_copy_interface(rest, graph, f.late);
    return f.result;
}
