// Moves jobs later, to where fuse.c can put them in one kernel with others. A small job that only turns a
// routine's result into an output goes to the end of the list. A large one that follows a routine waits until
// just before its first reader. At the end of a training step, the jobs of one element go first instead.
#include "kernel/stages.h"

#include <string.h>

typedef struct {
    uint32_t uses, writes;
    uint32_t last_writer, first_reader; // One more than a job's number, or 0.
} usage;

static usage *find_usage(const fw_schedule *schedule) {
    usage *of = FW_NEW(schedule->context, usage, schedule->buffers.count);
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        for (uint32_t i = 0; job->kind != FW_JOB_DROPPED && i < job->reads.count; i++) {
            usage *read = &of[job->reads.at[i]];
            read->uses++;
            read->first_reader = read->first_reader ? read->first_reader : n + 1;
        }
        for (uint32_t i = 0; job->kind != FW_JOB_DROPPED && i < job->writes.count; i++) {
            usage *written = &of[job->writes.at[i]];
            written->uses++;
            written->writes++;
            written->last_writer = n + 1;
        }
    }
    return of;
}

// Whether a routine writes it for one job alone.
static bool is_single_use_result(const fw_schedule *schedule, const usage *of, uint32_t buffer) {
    return schedule->buffers.at[buffer].kind == FW_BUFFER_TEMPORARY && of[buffer].uses == 2 &&
           of[buffer].writes == 1 && schedule->jobs.at[of[buffer].last_writer - 1].kind == FW_JOB_ROUTINE;
}

// A small job that only turns a routine's result into an output, as for a gradient, can merge with other such
// jobs.
static bool goes_last(const fw_schedule *schedule, const usage *of, const fw_job *job) {
    return fw_is_small(schedule, job) && !fw_has_check(job) && job->reads.count == 1 &&
           is_single_use_result(schedule, of, job->reads.at[0]) && of[job->writes.at[0]].uses == 1 &&
           schedule->buffers.at[job->writes.at[0]].kind == FW_BUFFER_PIN;
}

// A large job that would have a kernel to itself, after a routine, can join the one that reads its result. It
// must keep nothing else of any size alive meanwhile. One that may become the routine's epilogue stays.
static bool awaits_reader(const fw_schedule *schedule, const usage *of, uint32_t number) {
    const fw_job *job = &schedule->jobs.at[number];
    const fw_traits *traits =
        job->kind == FW_JOB_STORE ? schedule->settings->traits[job->node->device] : NULL;
    if (!traits || fw_is_small(schedule, job)) {
        return false;
    }
    usage result = of[job->writes.at[0]];
    bool may_wait = schedule->buffers.at[job->writes.at[0]].kind == FW_BUFFER_TEMPORARY &&
                    result.writes == 1 && result.first_reader > number + 1 &&
                    fw_is_generated(&schedule->jobs.at[result.first_reader - 1]);
    may_wait = may_wait && !fw_has_check(job); // No write to an input may overtake a check.
    uint32_t results = 0;
    for (const uint32_t *read = job->reads.at; may_wait && read < job->reads.at + job->reads.count; read++) {
        bool is_result = is_single_use_result(schedule, of, *read);
        results += is_result;
        may_wait =
            of[*read].last_writer <= number &&
            (is_result ? !fw_accepts_epilogue_kernel(schedule, &schedule->jobs.at[of[*read].last_writer - 1])
                       : fw_expr_hint(schedule->algebra, schedule->buffers.at[*read].elements) <=
                             traits->small_kernel);
    }
    return may_wait && results == 1;
}

// Counts of steps, and what follows from them, would otherwise come between the jobs of one weight.
static void advance_scalars(fw_schedule *schedule) {
    bool *is_read = FW_NEW(schedule->context, bool, schedule->buffers.count); // By a job that stays.
    bool *is_written = FW_NEW(schedule->context, bool, schedule->buffers.count);
    FW_VECTOR(fw_job) staying = {0};
    uint32_t placed = fw_end_of_risks(schedule);
    for (uint32_t n = placed; n < schedule->jobs.count; n++) {
        fw_job job = schedule->jobs.at[n];
        bool advances = job.kind == FW_JOB_STORE &&
                        fw_dims_product(schedule->algebra, job.domain) == FW_ONE &&
                        !is_read[job.writes.at[0]] && !is_written[job.writes.at[0]];
        for (uint32_t i = 0; i < job.reads.count; i++) {
            advances = advances && !is_written[job.reads.at[i]];
        }
        if (advances) {
            schedule->jobs.at[placed++] = job;
            continue;
        }
        FW_PUSH(schedule->context, staying, job);
        is_written[job.writes.at[0]] = true;
        for (uint32_t i = 0; i < job.reads.count; i++) {
            is_read[job.reads.at[i]] = true;
        }
    }
    for (uint32_t n = 0; n < staying.count; n++) {
        schedule->jobs.at[placed++] = staying.at[n];
    }
}

// Whether a job only prepares a weight, as by rounding it to FP8. `is_prepared` marks what such jobs write.
static bool prepares_weight(const fw_schedule *schedule, const usage *of, const bool *is_prepared,
                            const fw_job *job) {
    bool does = fw_is_generated(job) && !fw_has_check(job) && job->reads.count && of[job->writes.at[0]].writes == 1 &&
                schedule->buffers.at[job->writes.at[0]].kind == FW_BUFFER_TEMPORARY;
    for (const uint32_t *read = job->reads.at; does && read < job->reads.at + job->reads.count; read++) {
        does = is_prepared[*read] || (schedule->buffers.at[*read].kind == FW_BUFFER_INPUT && !of[*read].writes);
    }
    return does;
}

// Matmuls of one left operand can run side by side, unless the jobs that prepare their weights come between.
static void advance_weights(fw_schedule *schedule, const usage *of) {
    bool *is_prepared = FW_NEW(schedule->context, bool, schedule->buffers.count);
    fw_job *jobs = schedule->jobs.at;
    fw_job *first = NULL; // Of such matmuls.
    for (fw_job *job = jobs; job < jobs + schedule->jobs.count; job++) {
        if (prepares_weight(schedule, of, is_prepared, job)) {
            is_prepared[job->writes.at[0]] = true;
        } else if (first && job->kind == FW_JOB_ROUTINE && job->node->op == first->node->op &&
                   job->node->operands[0] == first->node->operands[0]) {
            for (fw_job *between = first; between < job; between++) {
                fw_job moved = *between;
                if (fw_is_generated(&moved) && is_prepared[moved.writes.at[0]]) {
                    memmove(first + 1, first, (size_t)(between - first) * sizeof moved);
                    *first++ = moved;
                }
            }
        } else if (!fw_is_generated(job)) {
            bool may_be_joined = job->kind == FW_JOB_ROUTINE && fw_is_product(job->node->op) &&
                                 schedule->settings->traits[job->node->device]->tensor_cores == FW_WARPGROUP_CORES;
            first = may_be_joined ? job : NULL;
        }
    }
}

void fw_order_jobs(fw_schedule *schedule) {
    const usage *of = find_usage(schedule);
    uint32_t count = schedule->jobs.count;
    // For each buffer, the job that waits to write it.
    uint32_t *waiting = fw_ids_none(schedule->context, schedule->buffers.count);
    fw_job *ordered = FW_NEW(schedule->context, fw_job, count);
    uint32_t placed = 0;
    fw_ids last = {0};
    for (uint32_t n = 0; n < count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        if (job->kind == FW_JOB_DROPPED) {
            continue;
        }
        for (const uint32_t *read = job->reads.at; read < job->reads.at + job->reads.count; read++) {
            if (waiting[*read] != FW_NONE) {
                ordered[placed++] = schedule->jobs.at[waiting[*read]];
                waiting[*read] = FW_NONE;
            }
        }
        if (goes_last(schedule, of, job)) {
            FW_PUSH(schedule->context, last, n);
        } else if (awaits_reader(schedule, of, n)) {
            waiting[job->writes.at[0]] = n;
        } else {
            ordered[placed++] = *job;
        }
    }
    for (uint32_t n = 0; n < last.count; n++) {
        ordered[placed++] = schedule->jobs.at[last.at[n]];
    }
    schedule->jobs.at = ordered;
    schedule->jobs.count = schedule->jobs.capacity = placed;
    if (!schedule->settings->trains && fw_is_enabled(schedule->settings, "overlaps")) {
        advance_weights(schedule, of);
    }
    if (schedule->settings->is_training_step) {
        advance_scalars(schedule);
    }
}
