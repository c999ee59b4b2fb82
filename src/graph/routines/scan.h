// Building a scan: a running sum, product, minimum or maximum.
#ifndef FW_GRAPH_ROUTINES_SCAN_H
#define FW_GRAPH_ROUTINES_SCAN_H

#include "graph/build.h"

// Along any dimension of any shape, on a register type.
fw_value fw_scan(fw_graph *graph, fw_op combine, fw_value x, int dim);

#endif
