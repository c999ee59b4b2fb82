// Each round finds every vertex's distance from the source by breadth-first search, and then fills all the
// shortest paths to the sink. When none is left, the vertices that the source still reaches are its side of
// the cut. Edges come in pairs, so the reverse of edge n is n ^ 1.
#include "passes/cut.h"

fw_network fw_network_new(fw_context *context, uint32_t vertex_count) {
    return (fw_network){
        .context = context, .vertex_count = vertex_count, .first = fw_ids_none(context, vertex_count)};
}

void fw_network_connect(fw_network *network, uint32_t from, uint32_t to, int64_t capacity) {
    FW_PUSH(network->context, network->edges, (fw_edge){to, network->first[from], capacity});
    network->first[from] = network->edges.count - 1;
    FW_PUSH(network->context, network->edges, (fw_edge){from, network->first[to], 0});
    network->first[to] = network->edges.count - 1;
}

static void find_levels(const fw_network *network, uint32_t source, uint32_t *levels, uint32_t *queue) {
    for (uint32_t vertex = 0; vertex < network->vertex_count; vertex++) {
        levels[vertex] = FW_NONE;
    }
    levels[source] = 0;
    queue[0] = source;
    for (uint32_t head = 0, tail = 1; head < tail; head++) {
        for (uint32_t n = network->first[queue[head]]; n != FW_NONE; n = network->edges.at[n].next) {
            const fw_edge *edge = &network->edges.at[n];
            if (edge->capacity && levels[edge->to] == FW_NONE) {
                levels[edge->to] = levels[queue[head]] + 1;
                queue[tail++] = edge->to;
            }
        }
    }
}

// Fills a path, and returns how much of it can still carry more.
static uint32_t augment(fw_edge *edges, const uint32_t *path, uint32_t length) {
    uint32_t narrowest = 0;
    for (uint32_t i = 1; i < length; i++) {
        narrowest = edges[path[i]].capacity < edges[path[narrowest]].capacity ? i : narrowest;
    }
    int64_t flow = edges[path[narrowest]].capacity;
    for (uint32_t i = 0; i < length; i++) {
        edges[path[i]].capacity -= flow;
        edges[path[i] ^ 1].capacity += flow;
    }
    return narrowest;
}

// `untried` has each vertex's first edge that may still lead to the sink.
static void saturate(fw_edge *edges, uint32_t source, uint32_t sink, const uint32_t *levels,
                     uint32_t *untried, uint32_t *path) {
    uint32_t length = 0;
    for (;;) {
        uint32_t vertex = length ? edges[path[length - 1]].to : source;
        uint32_t n = untried[vertex];
        if (vertex == sink) {
            length = augment(edges, path, length);
        } else if (n == FW_NONE) {
            if (length == 0) {
                return;
            }
            n = path[--length];
            untried[edges[n ^ 1].to] = edges[n].next;
        } else if (edges[n].capacity && levels[edges[n].to] == levels[vertex] + 1) {
            path[length++] = n;
        } else {
            untried[vertex] = edges[n].next;
        }
    }
}

bool *fw_network_cut(fw_network *network, uint32_t source, uint32_t sink) {
    uint32_t count = network->vertex_count;
    uint32_t *levels = FW_NEW(network->context, uint32_t, count);
    uint32_t *untried = FW_NEW(network->context, uint32_t, count);
    uint32_t *list = FW_NEW(network->context, uint32_t, count);
    for (find_levels(network, source, levels, list); levels[sink] != FW_NONE;
         find_levels(network, source, levels, list)) {
        for (uint32_t vertex = 0; vertex < count; vertex++) {
            untried[vertex] = network->first[vertex];
        }
        saturate(network->edges.at, source, sink, levels, untried, list);
    }
    bool *is_near = FW_NEW(network->context, bool, count);
    for (uint32_t vertex = 0; vertex < count; vertex++) {
        is_near[vertex] = levels[vertex] != FW_NONE;
    }
    return is_near;
}
