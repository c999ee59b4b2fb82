// A scatter that adds into a half type works in f32, so its lowering widens the whole tensor and narrows it
// again. If it meets only a few elements, only those are widened, so that it costs what it writes. They are
// joined at their own places in a tensor of f32 whose other elements are never touched.
#include "passes/rewrite.h"

enum { SMALL_PART = 8 };

// The tensor of this type that a value is, once widened and perhaps viewed. FW_NONE if there is none.
static fw_value before_widening(fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = fw_node_of(graph, value);
    if (fw_is_plain_view(node)) {
        fw_dims shape = node->shape;
        fw_dims map = node->map;
        fw_value base = before_widening(graph, node->operands[0], dtype);
        return base == FW_NONE ? FW_NONE : fw_view(graph, base, shape, map);
    }
    return node->op == FW_OP_CAST && fw_dtype_of(graph, node->operands[0]) == dtype ? node->operands[0]
                                                                                    : FW_NONE;
}

fw_value fw_join_sparsely(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_NARROW || !at->traits->stores_small_views) {
        return FW_NONE;
    }
    fw_node scatter = *fw_node_of(graph, node->operands[0]);
    if (scatter.op != FW_OP_SCATTER || !scatter.combine ||
        at->users[fw_node_of(at->source, at->value)->operands[0]] != 1 ||
        SMALL_PART * (double)fw_count_of(graph, scatter.operands[1]) >
            (double)fw_count_of(graph, scatter.operands[0])) {
        return FW_NONE;
    }
    fw_value whole = before_widening(graph, scatter.operands[0], node->dtype);
    if (whole == FW_NONE) {
        return FW_NONE;
    }
    fw_dims shape = fw_shape_of(graph, scatter.operands[1]);
    const fw_value *indices = scatter.operands + 2;
    uint32_t count = scatter.operand_count - 2;
    fw_value met = fw_widen(graph, fw_gather(graph, whole, shape, scatter.map, indices, count));
    fw_value wide = fw_undefined(graph, scatter.dtype, scatter.device, scatter.shape);
    wide = fw_scatter(graph, FW_OP_NONE, wide, met, scatter.map, indices, count);
    wide = fw_scatter(graph, scatter.combine, wide, scatter.operands[1], scatter.map, indices, count);
    met = fw_narrow(graph, fw_gather(graph, wide, shape, scatter.map, indices, count), node->dtype);
    return fw_scatter(graph, FW_OP_NONE, whole, met, scatter.map, indices, count);
}
