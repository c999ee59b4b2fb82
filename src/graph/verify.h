// The checks that a verifier is written with. Each fails with FW_ERROR_INVALID, naming the node and the rule.
#ifndef FW_GRAPH_VERIFY_H
#define FW_GRAPH_VERIFY_H

#include "graph/graph.h"

typedef struct {
    const fw_graph *graph;
    fw_algebra *algebra;

    // What is being checked: a node, or else the `part` with this number.
    const fw_node *node;
    const char *part;
    uint32_t number;
} fw_verifier;

// Call `fw_require_operands` first.
static inline const fw_node *fw_operand(const fw_verifier *check, uint32_t position) {
    return fw_node_of(check->graph, check->node->operands[position]);
}

void fw_require(const fw_verifier *check, bool holds, const char *rule);
void fw_require_operands(const fw_verifier *check, uint32_t fewest, uint32_t most);

// `node` is the one being checked, or one of its operands.
void fw_require_dtype(const fw_verifier *check, const fw_node *node, fw_dtype dtype);
void fw_require_shape(const fw_verifier *check, const fw_node *node, fw_dims shape);
void fw_require_tensor(const fw_verifier *check, const fw_node *node, fw_dtype dtype, fw_dims shape);

// Its `combine` is `add`, `mul`, `min` or `max`, and accepts its type.
void fw_require_combine(const fw_verifier *check);

#endif
