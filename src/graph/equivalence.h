// Proves that two matrices have the same elements, whatever the inputs hold, although they unpack their bits
// in different ways.
#ifndef FW_GRAPH_EQUIVALENCE_H
#define FW_GRAPH_EQUIVALENCE_H

#include "graph/graph.h"

// Whether a node is one that the proof looks into. Any other is an unknown tensor.
bool fw_is_transparent(const fw_graph *graph, const fw_node *node);

// The matrices have one shape, which is a multiple of the periods. The proof takes each element of a tile of
// that size in turn, in all the tiles at once. False only means that it found no proof.
//
// It takes every `narrow` to round, and does not tell one NaN from another.
bool fw_proves_equal(const fw_graph *graph, fw_value a, fw_value b, int64_t row_period,
                     int64_t column_period);

#endif
