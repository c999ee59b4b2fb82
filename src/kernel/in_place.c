// Computes the new value of an input right in its memory, where nothing needs the old one afterwards. jobs.c
// computes each new value in a temporary and then copies it. This stage renames such a temporary to the
// input's buffer, and drops the copy.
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

void fw_update_in_place(fw_schedule *schedule) {
    uint32_t count = schedule->buffers.count;
    uint32_t *first_writes = fw_ids_none(schedule->context, count);
    uint32_t *last_reads = fw_ids_none(schedule->context, count);
    uint32_t *names = FW_NEW(schedule->context, uint32_t, count);
    for (uint32_t buffer = 0; buffer < count; buffer++) {
        names[buffer] = buffer;
    }
    uint32_t after_guards = 0;
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        if (job->kind == FW_JOB_CALL && schedule->graph->calls.at[job->node->call].is_guard) {
            after_guards = n + 1;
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
        const fw_buffer *held = &schedule->buffers.at[source];
        if (is_free && writer >= after_guards && held->kind == FW_BUFFER_TEMPORARY &&
            names[source] == source && held->elements == fw_dims_product(schedule->algebra, job->domain)) {
            names[source] = input;
        }
    }
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        rename_buffers(&schedule->jobs.at[n], names);
    }
}
