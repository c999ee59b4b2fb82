// Storage of the graph. A node is looked up by all its fields before it is appended, so equal nodes are one
// node, and common subexpressions merge as they are built.
#include "graph/graph.h"

#include <string.h>

fw_graph *fw_graph_new(fw_context *context, fw_algebra *algebra) {
    fw_graph *graph = FW_NEW(context, fw_graph, 1);
    *graph = (fw_graph){.context = context, .algebra = algebra, .origin = FW_NONE};
    return graph;
}

const fw_graph *fw_graph_keep(fw_context *context, const fw_graph *graph) {
    fw_graph *kept = fw_duplicate(context, graph, 1, sizeof *graph);
    kept->context = context;
    kept->known = (fw_map){0};
    FW_MOVE(context, kept->nodes);
    FW_MOVE(context, kept->inputs);
    FW_MOVE(context, kept->outputs);
    FW_MOVE(context, kept->updates);
    FW_MOVE(context, kept->calls);
    FW_MOVE(context, kept->choices);
    FW_MOVE(context, kept->origins);
    FW_MOVE(context, kept->bindings);
    for (uint32_t n = 0; n < kept->calls.count; n++) {
        FW_MOVE(context, kept->calls.at[n].sizes);
        FW_MOVE(context, kept->calls.at[n].bindings);
        kept->calls.at[n].windows = NULL;
    }
    for (uint32_t n = 0; n < kept->nodes.count; n++) {
        fw_node *node = &kept->nodes.at[n];
        node->operands = fw_duplicate(context, node->operands, node->operand_count, sizeof(fw_value));
        if (node->op == FW_OP_CALL) {
            kept->calls.at[node->call].windows = fw_duplicate(context, graph->calls.at[node->call].windows,
                                                              node->operand_count, sizeof(fw_window));
        }
    }
    return kept;
}

// Where the id of a node like this one is kept. Each call has its own entry in `calls`, which tells it apart.
static uint32_t *twin_slot(fw_graph *graph, const fw_node *node) {
    uint32_t key[9 + 3 * FW_MAX_RANK + 2] = {node->op,        node->combine,    node->dtype,     node->device,
                                             node->attribute, node->shape.rank, node->exprs.rank};
    memcpy(&key[7], &node->scalar, sizeof node->scalar);
    uint32_t length = 9;
    for (int dim = 0; dim < node->shape.rank; dim++) {
        key[length++] = node->shape.at[dim];
    }
    for (int dim = 0; dim < node->exprs.rank; dim++) {
        key[length++] = node->exprs.at[dim];
    }
    for (uint32_t i = 0; node->op != FW_OP_CALL && i < node->operand_count && length < FW_COUNT(key); i++) {
        key[length++] = node->operands[i];
    }
    return fw_map_slot(graph->context, &graph->known, key, length * sizeof *key);
}

fw_value fw_graph_add(fw_graph *graph, fw_node node) {
    uint32_t *twin = twin_slot(graph, &node);
    if (*twin == FW_NONE) {
        if (graph->nodes.count == FW_MAX_NODES) {
            fw_fail(graph->context, FW_ERROR_LIMIT, "the graph has more than %d nodes", FW_MAX_NODES);
        }
        node.operands = fw_duplicate(graph->context, node.operands, node.operand_count, sizeof(fw_value));
        node.origin = graph->origin;
        FW_PUSH(graph->context, graph->nodes, node);
        *twin = graph->nodes.count - 1;
    }
    return *twin;
}

// A dimension is safe if it alone decides one index of the result.
uint32_t fw_colliding_dims(fw_algebra *algebra, const fw_node *scatter, fw_dims index) {
    uint32_t colliding = 0;
    for (int dim = 0; dim < index.rank && (scatter->combine || scatter->operand_count > 2); dim++) {
        bool is_safe = index.at[dim] == FW_ZERO;
        for (int target = 0; target < scatter->map.rank; target++) {
            is_safe |=
                !fw_expr_variables(algebra, fw_expr_sub(algebra, scatter->map.at[target], index.at[dim]));
        }
        colliding |= (uint32_t)!is_safe << dim;
    }
    return colliding;
}

bool *fw_graph_live(const fw_graph *graph) {
    bool *live = FW_NEW(graph->context, bool, graph->nodes.count);
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        if (graph->outputs.at[n].value != FW_NONE) {
            live[graph->outputs.at[n].value] = true;
        }
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        live[graph->updates.at[n].value] = true;
    }
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        if (node->op == FW_OP_CALL) {
            live[value] |= fw_always_runs(&graph->calls.at[node->call]);
        }
        for (uint32_t i = 0; live[value] && i < node->operand_count; i++) {
            live[node->operands[i]] = true;
        }
    }
    return live;
}

void fw_bind_symbol(const fw_graph *graph, fw_bindings *bindings, fw_expr expr, fw_binding place) {
    const fw_atom *atom = fw_expr_atom(graph->algebra, expr);
    if (!atom || atom->kind != FW_ATOM_SYMBOL) {
        return;
    }
    for (uint32_t n = 0; n < bindings->count; n++) {
        if (bindings->at[n].symbol == atom->number) {
            return;
        }
    }
    place.symbol = atom->number;
    FW_PUSH(graph->context, *bindings, place);
}
