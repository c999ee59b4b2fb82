// Moves jobs later, to where fuse.c can put them in one kernel with others. A small job that only turns a
// routine's result into an output goes to the end of the list. A large one that follows a routine waits until
// just before its first reader. So does a recomputed one, until it can join a matmul's epilogue. At the end
// of a training step, the jobs of one element go first instead, as do those that prepare siblings' weights.
#include "kernel/stages.h"

#include <string.h>

enum { REACH = 8 }; // How far, in jobs, one that is recomputed looks for an epilogue.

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
// jobs, or with the optimizer's that reads it.
static bool only_delivers(const fw_schedule *schedule, const usage *of, const fw_job *job) {
    return fw_is_small(schedule, job) && !fw_has_check(job) && job->reads.count == 1 &&
           is_single_use_result(schedule, of, job->reads.at[0]) && of[job->writes.at[0]].writes == 1 &&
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

static bool meets(const fw_ids *some, const fw_ids *others) {
    for (uint32_t n = 0; n < some->count; n++) {
        if (fw_ids_find(others, some->at[n]) != FW_NONE) {
            return true;
        }
    }
    return false;
}

static bool must_follow(const fw_job *later, const fw_job *earlier) {
    return meets(&later->reads, &earlier->writes) || meets(&later->writes, &earlier->reads) ||
           meets(&later->writes, &earlier->writes);
}

// What may raise, and what writes an input, must keep their order.
static bool may_move(const fw_schedule *schedule, const fw_job *job) {
    return job->kind != FW_JOB_CALL && !fw_has_check(job) &&
           schedule->buffers.at[job->writes.at[0]].kind != FW_BUFFER_INPUT;
}

static bool is_large_store(const fw_schedule *schedule, const fw_job *job) {
    return job->kind == FW_JOB_STORE && !fw_is_small(schedule, job) && may_move(schedule, job) &&
           schedule->settings->traits[job->node->device]->tensor_cores;
}

// Whether a job can be the epilogue of a matmul shortly before it, and reads a large operand of the waiting
// one.
static bool would_share(const fw_schedule *schedule, const fw_job *job, const fw_job *waiting) {
    fw_expr points = fw_dims_product(schedule->algebra, waiting->domain);
    bool shares = false;
    for (const uint32_t *read = waiting->reads.at; read < waiting->reads.at + waiting->reads.count; read++) {
        shares |=
            schedule->buffers.at[*read].elements == points && fw_ids_find(&job->reads, *read) != FW_NONE;
    }
    bool is_epilogue = false;
    for (ptrdiff_t age = 1; shares && age <= FW_MIN(job - schedule->jobs.at, REACH); age++) {
        is_epilogue |=
            meets(&job->reads, &job[-age].writes) && fw_accepts_epilogue_kernel(schedule, &job[-age]);
    }
    return is_epilogue && is_large_store(schedule, job) &&
           fw_dims_product(schedule->algebra, job->domain) == points;
}

// An activation that is recomputed for the gradient of a weight reads the same saved tensors as its own
// gradient, a few jobs later. So it moves behind that, with whatever needs it, to join the same epilogue.
static void delay_recomputation(fw_schedule *schedule, uint32_t first) {
    fw_job *jobs = schedule->jobs.at + first;
    fw_job delayed[REACH] = {jobs[0]};
    fw_job passed[REACH];
    uint32_t counts[2] = {1, 0};
    for (uint32_t n = 1; n < REACH && first + n < schedule->jobs.count && may_move(schedule, &jobs[n]); n++) {
        bool follows = false;
        for (uint32_t i = 0; i < counts[0]; i++) {
            follows |= must_follow(&jobs[n], &delayed[i]);
        }
        *(follows ? &delayed[counts[0]++] : &passed[counts[1]++]) = jobs[n];
        if (!follows && would_share(schedule, &jobs[n], jobs)) {
            for (uint32_t i = 0; i <= n; i++) {
                jobs[i] = i < counts[1] ? passed[i] : delayed[i - counts[1]];
            }
            return;
        }
    }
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
    bool does = fw_is_generated(job) && !fw_has_check(job) && job->reads.count &&
                of[job->writes.at[0]].writes == 1 &&
                schedule->buffers.at[job->writes.at[0]].kind == FW_BUFFER_TEMPORARY;
    for (const uint32_t *read = job->reads.at; does && read < job->reads.at + job->reads.count; read++) {
        does =
            is_prepared[*read] || (schedule->buffers.at[*read].kind == FW_BUFFER_INPUT && !of[*read].writes);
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
            bool may_be_joined =
                job->kind == FW_JOB_ROUTINE && fw_is_product(job->node->op) &&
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
        bool delivers = only_delivers(schedule, of, job);
        uint32_t reader = delivers ? of[job->writes.at[0]].first_reader : 0;
        if (delivers && !reader) {
            FW_PUSH(schedule->context, last, n);
        } else if ((reader > n + 1 && schedule->settings->is_training_step) ||
                   awaits_reader(schedule, of, n)) {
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
    if (!fw_is_training(schedule->settings) && fw_is_enabled(schedule->settings, "overlaps")) {
        advance_weights(schedule, of);
    }
    for (uint32_t n = placed; n-- > 0 && fw_is_training(schedule->settings);) {
        if (is_large_store(schedule, &ordered[n])) {
            delay_recomputation(schedule, n);
        }
    }
    if (schedule->settings->is_training_step) {
        advance_scalars(schedule);
    }
}
