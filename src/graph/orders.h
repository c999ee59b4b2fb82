// The order in which the elements of a value would best lie in memory.
#ifndef FW_GRAPH_ORDERS_H
#define FW_GRAPH_ORDERS_H

#include "graph/graph.h"

// The order of the dimensions in an address over a shape. False unless it moves forward along each of them.
bool fw_order_of_address(fw_algebra *algebra, fw_expr address, fw_dims shape, fw_order *order);

// For each value, the order of what it is computed from: that in which no transpose is needed to make it.
fw_order *fw_natural_orders(const fw_graph *graph);

#endif
