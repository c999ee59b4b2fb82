// A training step has hundreds of small steps that nothing waits for at once, such as the gradients of
// weights and their updates. In a chain each of them leaves most of the device idle. So the steps are dealt
// to a few branches, like work to streams, and a step waits only for its own branch and its dependencies.
//
// Each step has a vector clock, which says how far every branch has come once it has ended. That shows which
// waits are implied by others. Without those, a stretch in which each step needs the last stays a plain
// chain, whose kernels can start early.
#include "runtime/branches.h"

// For each branch, one more than the number of a step in it, or 0.
typedef struct {
    uint32_t at[FW_MOST_BRANCHES];
} progress;

typedef struct {
    fw_branching *places;
    progress *clocks;
    progress tails; // The last step of each branch.
    uint32_t branches;
} dealer;

uint32_t fw_branch_count(const fw_plan *plan) {
    return fw_has_branches(plan->schedule->settings) ? FW_MOST_BRANCHES : 1;
}

static void need_step(const dealer *d, progress *needed, uint32_t step) {
    uint32_t *last = &needed->at[d->places[step].branch];
    *last = FW_MAX(*last, step + 1);
}

// How far the branches have come when the needed steps have ended, but for that of one branch.
static progress implied_by(const dealer *d, const progress *needed, uint32_t left_out) {
    progress reached = {0};
    for (uint32_t branch = 0; branch < d->branches; branch++) {
        for (uint32_t n = 0; branch != left_out && needed->at[branch] && n < d->branches; n++) {
            reached.at[n] = FW_MAX(reached.at[n], d->clocks[needed->at[branch] - 1].at[n]);
        }
    }
    return reached;
}

// The last used of the branches that it has to wait for anyway, or else the one that was used longest ago.
static uint32_t choose_branch(const dealer *d, const progress *needed) {
    progress reached = implied_by(d, needed, FW_NONE);
    const uint32_t *tails = d->tails.at;
    uint32_t ended = FW_NONE;
    uint32_t oldest = 0;
    for (uint32_t n = 0; n < d->branches; n++) {
        ended = reached.at[n] == tails[n] && (ended == FW_NONE || tails[n] > tails[ended]) ? n : ended;
        oldest = tails[n] < tails[oldest] ? n : oldest;
    }
    return ended != FW_NONE ? ended : oldest;
}

static void place_step(dealer *d, uint32_t step, progress needed) {
    fw_branching *place = &d->places[step];
    place->branch = choose_branch(d, &needed);
    needed.at[place->branch] = d->tails.at[place->branch];
    for (uint32_t n = 0; n < d->branches; n++) {
        if (needed.at[n] > implied_by(d, &needed, n).at[n]) {
            place->awaited[place->count++] = needed.at[n] - 1;
        }
    }
    d->clocks[step] = implied_by(d, &needed, FW_NONE);
    d->clocks[step].at[place->branch] = d->tails.at[place->branch] = step + 1;
}

const fw_branching *fw_assign_branches(fw_context *context, const fw_plan *plan, uint32_t first, uint32_t end,
                                       const bool *runs_alone) {
    dealer d = {.places = FW_NEW(context, fw_branching, end - first),
                .clocks = FW_NEW(context, progress, end - first),
                .branches = fw_branch_count(plan)};
    progress fence = {0}; // The last step that runs alone.
    for (uint32_t n = 0; n < end - first; n++) {
        progress needed = runs_alone[n] ? d.tails : fence;
        const fw_ids *after = &plan->steps.at[first + n].after;
        for (uint32_t i = 0; i < after->count; i++) {
            if (after->at[i] >= first) {
                need_step(&d, &needed, after->at[i] - first);
            }
        }
        place_step(&d, n, needed);
        if (runs_alone[n]) {
            fence = (progress){0};
            need_step(&d, &fence, n);
        }
    }
    return d.places;
}
