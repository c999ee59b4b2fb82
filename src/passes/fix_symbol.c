// Makes a graph for one value of a symbol. The builder then simplifies whatever that value makes trivial.
#include "passes/rewrite.h"

static fw_dims fixed(fw_algebra *algebra, fw_dims dims, uint32_t symbol, int64_t value) {
    for (int dim = 0; dim < dims.rank; dim++) {
        dims.at[dim] = fw_expr_fix_symbol(algebra, dims.at[dim], symbol, value);
    }
    return dims;
}

fw_graph *fw_fix_symbol(const fw_graph *graph, uint32_t symbol, int64_t value) {
    fw_graph *changed = fw_duplicate(graph->context, graph, 1, sizeof *graph);
    FW_MOVE(graph->context, changed->nodes);
    FW_MOVE(graph->context, changed->updates);
    for (fw_node *node = changed->nodes.at; node < changed->nodes.at + changed->nodes.count; node++) {
        node->shape = fixed(graph->algebra, node->shape, symbol, value);
        node->exprs = fixed(graph->algebra, node->exprs, symbol, value);
    }
    for (uint32_t n = 0; n < changed->updates.count; n++) {
        changed->updates.at[n].strides = fixed(graph->algebra, changed->updates.at[n].strides, symbol, value);
    }
    return fw_rewrite(changed, NULL, NULL);
}
