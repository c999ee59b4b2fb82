// Restores the inputs of a run that has failed, from the journal that kernel/journal.c has had it keep.
#include "runtime/run.h"

#include <string.h>

static bool is_final(const fw_group *group) {
    bool is = false;
    for (uint32_t n = 0; n < group->routines.count; n++) {
        is |= group->routines.at[n]->is_final;
    }
    for (uint32_t n = 0; n < group->members.count; n++) {
        is |= group->members.at[n].job->is_final;
    }
    return is;
}

static void restore(const fw_run *run, const fw_journal_entry *entry) {
    const fw_buffer *saved = &run->schedule->buffers.at[entry->values];
    size_t bytes = (size_t)fw_dtype_bytes(saved->node->dtype);
    size_t count = (size_t)fw_run_size(run, saved->elements);
    char *input = run->buffers[entry->input].data;
    const char *values = run->buffers[entry->values].data;
    const int64_t *addresses = entry->addresses == FW_NONE ? NULL : run->buffers[entry->addresses].data;
    for (size_t n = 0; n < count; n++) {
        memcpy(input + (addresses ? (size_t)addresses[n] : n) * bytes, values + n * bytes, bytes);
    }
}

bool fw_run_undo(const fw_run *run, uint32_t failed, bool has_run) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0; n <= failed; n++) {
        if (is_final(plan->steps.at[n].group)) {
            return false;
        }
    }
    uint32_t end = failed + has_run;
    for (uint32_t n = run->schedule->journal.count; n-- > 0;) {
        const fw_journal_entry *entry = &run->schedule->journal.at[n];
        // A job's write comes no sooner than both of these.
        if (plan->first_steps[entry->values] < end &&
            (entry->addresses == FW_NONE || plan->first_steps[entry->addresses] < end)) {
            restore(run, entry);
        }
    }
    return true;
}
