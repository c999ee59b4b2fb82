// The minimum cut of a network, by Dinic's algorithm.
#ifndef FW_PASSES_CUT_H
#define FW_PASSES_CUT_H

#include "base/vector.h"

#define FW_UNCUTTABLE (INT64_MAX / 2)

typedef struct {
    uint32_t to, next; // Edge n ^ 1 is the reverse of edge n.
    int64_t capacity;
} fw_edge;

typedef struct {
    fw_context *context;
    uint32_t vertex_count;
    uint32_t *first; // For each vertex, the head of its list of edges.
    FW_VECTOR(fw_edge) edges;
} fw_network;

fw_network fw_network_new(fw_context *context, uint32_t vertex_count);
void fw_network_connect(fw_network *network, uint32_t from, uint32_t to, int64_t capacity);

// Marks the source's side of the minimum cut that lies nearest to the source. A finite cut must exist.
bool *fw_network_cut(fw_network *network, uint32_t source, uint32_t sink);

#endif
