// Finds the earlier steps that each step must wait for. Steps run in the order of their list, but any order
// that respects these dependencies would compute the same.
//
// A step waits for the last step that wrote any memory that it uses, and before it writes, for those that
// have read since. Buffers that share a slot are one memory. Two more rules keep errors where eager has them:
// nothing moves across a call that `fw_is_barrier`, and a write to an input waits for the checks before it.
#include "plan/plan.h"

typedef struct {
    uint32_t writer; // The last step that wrote it, or FW_NONE.
    fw_ids readers;  // The steps that have read it since.
} memory_uses;

typedef struct {
    fw_plan *plan;
    fw_context *scratch;
    memory_uses *memories;
    memory_uses faults;   // A step with a check writes it, and one that writes an input reads it.
    uint32_t *awaited_by; // For each step, the last one that waits for it, or FW_NONE.
    uint32_t barrier;     // The last one, or FW_NONE.
    uint32_t step;        // The one in hand.
} tracker;

static void wait_for(tracker *t, uint32_t earlier) {
    if (earlier == FW_NONE || earlier == t->step || t->awaited_by[earlier] == t->step) {
        return;
    }
    t->awaited_by[earlier] = t->step;
    fw_ids *after = &t->plan->steps.at[t->step].after;
    FW_PUSH(t->scratch, *after, earlier);
    for (uint32_t n = after->count - 1; n > 0 && after->at[n - 1] > earlier; n--) {
        after->at[n] = after->at[n - 1];
        after->at[n - 1] = earlier;
    }
}

static void note_read(tracker *t, memory_uses *memory) {
    wait_for(t, memory->writer);
    FW_PUSH(t->scratch, memory->readers, t->step);
}

static void note_write(tracker *t, memory_uses *memory) {
    wait_for(t, memory->writer);
    for (uint32_t n = 0; n < memory->readers.count; n++) {
        wait_for(t, memory->readers.at[n]);
    }
    memory->writer = t->step;
    memory->readers.count = 0;
}

static bool has_check(const fw_step *step) {
    for (uint32_t n = 0; step->kernel != FW_NONE && n < step->fused.kernel->insts.count; n++) {
        if (step->fused.kernel->insts.at[n].op == FW_OP_CHECK) {
            return true;
        }
    }
    return false;
}

static void note_uses(tracker *t, const fw_step *step) {
    for (uint32_t n = 0; n < step->reads.count; n++) {
        note_read(t, &t->memories[fw_memory_of(t->plan, step->reads.at[n])]);
    }
    for (uint32_t n = 0; n < step->writes.count; n++) {
        note_write(t, &t->memories[fw_memory_of(t->plan, step->writes.at[n])]);
        if (t->plan->schedule->buffers.at[step->writes.at[n]].kind == FW_BUFFER_INPUT) {
            note_read(t, &t->faults);
        }
    }
    if (has_check(step)) {
        note_write(t, &t->faults);
    }
}

// Only the dependencies that no other implies are listed, or every step would name the last barrier.
static void respect_barriers(tracker *t, const fw_step *step) {
    if (t->barrier != FW_NONE && (!step->after.count || FW_LAST(step->after) < t->barrier)) {
        wait_for(t, t->barrier);
    }
    if (fw_is_barrier(t->plan->schedule, step->job)) {
        for (uint32_t n = t->barrier == FW_NONE ? 0 : t->barrier; n < t->step; n++) {
            if (t->awaited_by[n] == FW_NONE) {
                wait_for(t, n);
            }
        }
        t->barrier = t->step;
    }
}

void fw_plan_dependencies(fw_plan *plan) {
    fw_context *scratch = plan->schedule->scratch;
    tracker t = {.plan = plan,
                 .scratch = scratch,
                 .memories = FW_NEW(scratch, memory_uses, fw_memory_count(plan)),
                 .faults.writer = FW_NONE,
                 .awaited_by = fw_ids_none(scratch, plan->steps.count),
                 .barrier = FW_NONE};
    for (uint32_t n = 0; n < fw_memory_count(plan); n++) {
        t.memories[n].writer = FW_NONE;
    }
    for (; t.step < plan->steps.count; t.step++) {
        fw_step *step = &plan->steps.at[t.step];
        note_uses(&t, step);
        respect_barriers(&t, step);
        FW_MOVE(plan->schedule->context, step->after);
    }
    fw_scratch_clear(scratch);
}
