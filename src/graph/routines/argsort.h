// Building a sort.
#ifndef FW_GRAPH_ROUTINES_ARGSORT_H
#define FW_GRAPH_ROUTINES_ARGSORT_H

#include "graph/build.h"

enum { FW_ARGSORT_DESCENDING = 1 };

// The positions that sort x along any dimension. Its type is a register type.
fw_value fw_argsort(fw_graph *graph, fw_value x, int dim, uint32_t flags);

#endif
