// Building a linear scan: the states of a first-order linear recurrence.
#ifndef FW_GRAPH_ROUTINES_LINEAR_SCAN_H
#define FW_GRAPH_ROUTINES_LINEAR_SCAN_H

#include "graph/build.h"

// Along any dimension of two f32 tensors of one shape.
fw_value fw_linear_scan(fw_graph *graph, fw_value factors, fw_value terms, int dim);

#endif
