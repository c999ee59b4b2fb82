// Which steps of a segment may run side by side in its graph.
#ifndef FW_RUNTIME_BRANCHES_H
#define FW_RUNTIME_BRANCHES_H

#include "plan/plan.h"

// A step's place in a graph. The steps of one branch run in order, so they can share scratch memory.
typedef struct {
    uint32_t branch;
    uint32_t count, awaited[FW_MOST_BRANCHES]; // The steps that it starts after, from the segment's first.
} fw_branching;

// How many branches the graphs of a plan have. With one, a graph is a chain.
uint32_t fw_branch_count(const fw_plan *plan);

// Places the steps from `first` up to `end`. One that `runs_alone`, again from `first`, overlaps no other.
const fw_branching *fw_assign_branches(fw_context *context, const fw_plan *plan, uint32_t first, uint32_t end,
                                       const bool *runs_alone);

#endif
