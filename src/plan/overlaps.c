// Finds the matmuls that may run while the ones just before them still do, as the projections of attention
// may. On a GPU, each then takes the multiprocessors that the last tiles of the others leave idle.
#include "plan/plan.h"

enum { MOST_AT_ONCE = 8 };

// NULL for any other step, and for a matmul that can join none. In a graph with branches, the kernel before
// it need not be that of the step before.
static fw_routine *matmul_of(const fw_plan *plan, const fw_step *step) {
    const fw_settings *settings = plan->schedule->settings;
    const fw_job *job = step->job;
    bool may_overlap = job->kind == FW_JOB_ROUTINE && job->node->op == FW_OP_MATMUL &&
                       settings->traits[job->node->device]->tensor_cores == FW_WARPGROUP_CORES &&
                       !fw_has_branches(settings) && fw_is_enabled(settings, "overlaps");
    return may_overlap ? &plan->devices.at[step->device].workload.routines.at[step->routine] : NULL;
}

bool fw_precedes_sibling(const fw_plan *plan, const fw_step *step) {
    return step != &FW_LAST(plan->steps) && matmul_of(plan, step) && matmul_of(plan, step + 1) &&
           step[0].job->node->operands[0] == step[1].job->node->operands[0];
}

// Whether a step stores the buffer at this position of its writes. Its matmuls' results come first there.
static bool is_stored(const fw_plan *plan, const fw_step *step, uint32_t position) {
    const fw_routine *routine = matmul_of(plan, step);
    return position >= routine->siblings || !routine->kernel || routine->kept_results >> position & 1;
}

static bool stores_to(const fw_plan *plan, const fw_step *step, uint32_t buffer) {
    bool does = false;
    for (uint32_t n = 0; n < step->writes.count; n++) {
        does |=
            is_stored(plan, step, n) && fw_memory_of(plan, step->writes.at[n]) == fw_memory_of(plan, buffer);
    }
    return does;
}

static bool disturbs(const fw_plan *plan, const fw_step *writer, const fw_step *other) {
    bool does = false;
    for (uint32_t n = 0; n < other->reads.count; n++) {
        does |= stores_to(plan, writer, other->reads.at[n]);
    }
    for (uint32_t n = 0; n < other->writes.count; n++) {
        does |= is_stored(plan, other, n) && stores_to(plan, writer, other->writes.at[n]);
    }
    return does;
}

// Whether a matmul is independent of all the steps from `first` up to itself. It must write only to slots,
// since memory from the host may be what one of those has just released.
static bool may_join(const fw_plan *plan, const fw_step *first, const fw_step *step) {
    bool may = step - first < MOST_AT_ONCE && step->device == first->device;
    for (uint32_t n = 0; n < step->writes.count; n++) {
        may &= plan->buffer_slots[step->writes.at[n]] != FW_NONE;
    }
    for (const fw_step *earlier = first; may && earlier < step; earlier++) {
        may = !disturbs(plan, earlier, step) && !disturbs(plan, step, earlier);
    }
    return may;
}

void fw_plan_overlaps(fw_plan *plan) {
    const fw_step *first = NULL; // Of the matmuls that may be running.
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        fw_routine *routine = matmul_of(plan, step);
        if (routine && first && may_join(plan, first, step)) {
            routine->joins_previous = matmul_of(plan, step - 1)->is_joined = true;
        } else {
            first = routine ? step : NULL;
        }
    }
}
