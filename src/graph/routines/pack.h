// Building a pack: weights rearranged once, for the matmuls that read them. See pack.c.
#ifndef FW_GRAPH_ROUTINES_PACK_H
#define FW_GRAPH_ROUTINES_PACK_H

#include "graph/build.h"

enum { FW_PACKED_WEIGHTS = 64 }; // Among the flags of a routine whose second operand is a pack.

fw_value fw_pack(fw_graph *graph, fw_value weights);

// Whether the node would run quicker if its second operand were packed.
bool fw_wants_packing(const fw_graph *graph, const fw_node *node);

#endif
