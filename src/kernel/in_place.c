// Computes the new value of an input right in its memory, where nothing needs the old one afterwards. jobs.c
// computes each new value in a temporary and then copies it. This stage renames such a temporary to the
// input's buffer, and drops the copy. It does the like for the copies to which a call of the host writes.
#include "kernel/stages.h"

// Whether a job reads a buffer only at the element that it is about to write.
static bool reads_in_step(const fw_job *job, uint32_t buffer) {
    for (uint32_t n = 0; n < job->parts.count; n++) {
        const fw_part *part = &job->parts.at[n];
        if (part->kind == FW_PART_LOAD && part->number == buffer && part->expr != job->address) {
            return false;
        }
    }
    return job->kind == FW_JOB_STORE;
}

static bool is_plain_copy(const fw_job *job) {
    return job->parts.count == 1 && job->reads.count == 1 && reads_in_step(job, job->reads.at[0]);
}

static void rename_buffers(fw_job *job, const uint32_t *names) {
    for (uint32_t n = 0; n < job->reads.count; n++) {
        job->reads.at[n] = names[job->reads.at[n]];
    }
    for (uint32_t n = 0; n < job->writes.count; n++) {
        job->writes.at[n] = names[job->writes.at[n]];
    }
    for (uint32_t n = 0; n < job->parts.count; n++) {
        fw_part *part = &job->parts.at[n];
        part->number = part->kind == FW_PART_LOAD ? names[part->number] : part->number;
    }
    for (uint32_t n = 0; job->places && n <= job->node->operand_count; n++) {
        job->places[n].buffer = names[job->places[n].buffer];
    }
    for (uint32_t n = 0; n < job->inlined.count; n++) {
        rename_buffers(&job->inlined.at[n], names);
    }
    if (is_plain_copy(job) && job->reads.at[0] == job->writes.at[0]) {
        job->kind = FW_JOB_DROPPED;
    }
}

static uint32_t *own_names(const fw_schedule *schedule) {
    uint32_t *names = FW_NEW(schedule->context, uint32_t, schedule->buffers.count);
    for (uint32_t buffer = 0; buffer < schedule->buffers.count; buffer++) {
        names[buffer] = buffer;
    }
    return names;
}

// Whether a job copies all of a pin to a call's target, or all of a target to a temporary that a scatter goes
// on to write.
static bool continues_a_target(const fw_schedule *schedule, const fw_job *job, const uint32_t *writers) {
    if (!is_plain_copy(job)) {
        return false;
    }
    const fw_buffer *from = &schedule->buffers.at[job->reads.at[0]];
    const fw_buffer *to = &schedule->buffers.at[job->writes.at[0]];
    fw_expr count = fw_dims_product(schedule->algebra, job->domain);
    return from->kind == FW_BUFFER_PIN && from->elements == count && to->elements == count &&
           from->node->dtype == to->node->dtype &&
           writers[job->writes.at[0]] == (uint32_t)(job - schedule->jobs.at) &&
           (to->is_target || (from->is_target && to->kind == FW_BUFFER_TEMPORARY));
}

// Where such a copy is the last use of its source, the two buffers become one pin.
static void reuse_pins(fw_schedule *schedule, const bool *is_output) {
    uint32_t *names = own_names(schedule);
    uint32_t *first_writes = fw_ids_none(schedule->context, schedule->buffers.count);
    bool *is_read_later = FW_NEW(schedule->context, bool, schedule->buffers.count);
    for (uint32_t n = schedule->jobs.count; n-- > 0;) {
        for (uint32_t i = 0; i < schedule->jobs.at[n].writes.count; i++) {
            first_writes[schedule->jobs.at[n].writes.at[i]] = n;
        }
    }
    for (uint32_t n = schedule->jobs.count; n-- > 0;) {
        const fw_job *job = &schedule->jobs.at[n];
        uint32_t source = continues_a_target(schedule, job, first_writes) ? job->reads.at[0] : FW_NONE;
        if (source != FW_NONE && !is_read_later[source] && !is_output[source]) {
            fw_buffer *kept = &schedule->buffers.at[names[source] = names[job->writes.at[0]]];
            *kept = kept->is_target ? *kept : schedule->buffers.at[source];
            schedule->buffers.at[source].kind = FW_BUFFER_TEMPORARY; // An unused pin would still be made.
        }
        for (uint32_t i = 0; i < job->reads.count; i++) {
            is_read_later[job->reads.at[i]] = true;
        }
    }
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        rename_buffers(&schedule->jobs.at[n], names);
    }
}

static void reuse_inputs(fw_schedule *schedule, const bool *is_output) {
    uint32_t *first_writes = fw_ids_none(schedule->context, schedule->buffers.count);
    uint32_t *last_reads = fw_ids_none(schedule->context, schedule->buffers.count);
    uint32_t *names = own_names(schedule);
    uint32_t first_free = schedule->settings->is_training_step ? fw_end_of_risks(schedule) : 0;
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        if (job->kind == FW_JOB_DROPPED) {
            continue;
        }
        if (job->kind == FW_JOB_CALL && schedule->graph->calls.at[job->node->call].is_guard) {
            first_free = FW_MAX(first_free, n + 1);
        }
        for (uint32_t i = 0; i < job->reads.count; i++) {
            last_reads[job->reads.at[i]] = n;
        }
        for (uint32_t i = 0; i < job->writes.count; i++) {
            first_writes[job->writes.at[i]] = FW_MIN(first_writes[job->writes.at[i]], n);
        }
        if (!is_plain_copy(job) || schedule->buffers.at[job->writes.at[0]].kind != FW_BUFFER_INPUT) {
            continue;
        }
        uint32_t source = job->reads.at[0];
        uint32_t input = job->writes.at[0];
        uint32_t writer = first_writes[source];
        bool is_free = last_reads[input] == FW_NONE || last_reads[input] < writer ||
                       (last_reads[input] == writer && reads_in_step(&schedule->jobs.at[writer], input));
        fw_buffer *held = &schedule->buffers.at[source];
        bool is_inner = held->kind == FW_BUFFER_TEMPORARY || (held->is_target && !is_output[source]);
        if (is_free && writer >= first_free && is_inner && names[source] == source &&
            held->elements == fw_dims_product(schedule->algebra, job->domain)) {
            names[source] = input;
            held->kind = FW_BUFFER_TEMPORARY;
        }
    }
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        rename_buffers(&schedule->jobs.at[n], names);
    }
}

void fw_update_in_place(fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    bool *is_output = FW_NEW(schedule->context, bool, schedule->buffers.count);
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        if (graph->outputs.at[n].value != FW_NONE) {
            is_output[schedule->places[graph->outputs.at[n].value].buffer] = true;
        }
    }
    reuse_pins(schedule, is_output);
    reuse_inputs(schedule, is_output);
}
