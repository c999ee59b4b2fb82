// Building a cutoff, and the arithmetic that its kernels share.
#ifndef FW_GRAPH_ROUTINES_CUTOFF_H
#define FW_GRAPH_ROUTINES_CUTOFF_H

#include "graph/build.h"

enum { FW_LONGEST_CUTOFF = 1 << 30 }; // Of a row, and of a count.

// Of an f32 matrix. `count` is at least 1, and `mass` is from 0 to 1. `limit` may be FW_NONE.
fw_value fw_cutoff(fw_graph *graph, fw_value x, int64_t count, double mass, fw_value limit);

typedef struct {
    int64_t count; // At most the length of a row.
    double mass;
} fw_cutoff_bounds;

// Those of one run, from the attributes and the value of the limit, which is NULL if there is none.
fw_cutoff_bounds fw_bound_cutoff(fw_cutoff_bounds attributes, const double *limit, int64_t length);

// The most of a row's weight, as a fraction, that may lie below its cutoff.
double fw_cutoff_spare(double mass);

// How many bits the positions of a row take.
static inline int fw_position_bits(int64_t length) {
    return 64 - __builtin_clzll((uint64_t)length);
}

// Kernels add weights as integers, so that the order of a sum does not matter. A weight of 1 is this many
// units, which leaves room for the sum of a row. Each is rounded up, so that only a weight of 0 becomes 0.
static inline float fw_cutoff_units(int64_t length) {
    return (float)(INT64_C(1) << (62 - fw_position_bits(length)));
}

#endif
