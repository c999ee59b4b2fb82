// Keeps a graph from a file inside its buffers. The compiler trusts that every map is in range, so each that
// it cannot prove to be is clamped. Such a proof holds only for sizes that pass a check at the time of the
// run.
#ifndef FW_ARTIFACT_CONFINE_H
#define FW_ARTIFACT_CONFINE_H

#include "graph/graph.h"

// A copy of the graph for this device, with those maps clamped.
const fw_graph *fw_confine(const fw_graph *graph, fw_device device);

// One node for each set of sizes that a graph has. Equal layers add none, so checking is quick enough to do
// for each token.
typedef struct {
    const fw_graph *graph;
    fw_ids nodes;
} fw_size_checks;

fw_size_checks fw_find_size_checks(const fw_graph *graph);

// That no size is negative or past the limit, no divisor is below 1, and no address overflows.
bool fw_check_sizes(const fw_size_checks *checks, const int64_t *symbols, int64_t most_elements,
                    fw_error *error);

#endif
