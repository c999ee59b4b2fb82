#ifndef FW_CPU_CHOOSE_H
#define FW_CPU_CHOOSE_H

#include "graph/traits.h"

// The `choose` and `is_slow` of this target's traits.
fw_form fw_cpu_choose(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice);

bool fw_cpu_is_slow(const fw_traits *traits, const fw_graph *graph, const fw_node *node,
                    const fw_order *orders);

#endif
