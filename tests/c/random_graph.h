// Seeded random graphs, with every kind of node that a target runs, over two symbolic sizes.
//
// Every value is a small whole number, so no order of summation or choice of rounding changes a result.
#ifndef FW_TESTS_RANDOM_GRAPH_H
#define FW_TESTS_RANDOM_GRAPH_H

#include "sample.h"

// With `has_updates`, some inputs are written to.
fw_graph *random_graph(fw_context *context, uint64_t seed, bool has_updates);

sample_draw draw_whole;

// Values for the symbols.
const int64_t *random_symbols(fw_context *context, uint64_t seed);

#endif
