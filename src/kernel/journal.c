// Saves what a job is about to overwrite in an input, if that job or a later one may still raise. A run that
// fails puts it back, and its caller can then do the whole call in another way. A batch norm updates its
// statistics, say, and the loss then meets a bad label.
//
// A scatter saves only the elements that it writes, with their addresses. Any other job writes a whole input.
// Only the CPU has a journal, since a GPU reports a bad index too late.
#include "kernel/stages.h"

// An operator of the host may write little of a large operand, such as a cache, so only so much is copied.
enum { MOST_BYTES_FOR_CALLS = 1 << 20 };

typedef struct {
    fw_schedule *schedule;
    FW_VECTOR(fw_job) jobs;
    bool *is_whole; // For each buffer: whether all of it has been saved.
    int64_t bytes_for_calls;
} keeper;

bool fw_may_raise(const fw_job *job) {
    bool may = job->kind == FW_JOB_CALL || fw_has_check(job);
    for (uint32_t n = 0; n < job->inlined.count; n++) {
        may |= fw_has_check(&job->inlined.at[n]);
    }
    return may;
}

// Adds a job that stores one more part at each point of a writer's domain, and returns its buffer.
static uint32_t save(keeper *keep, const fw_job *writer, uint32_t input, fw_part part) {
    fw_schedule *schedule = keep->schedule;
    fw_context *context = schedule->context;
    fw_node *like = fw_duplicate(context, schedule->buffers.at[input].node, 1, sizeof *like);
    like->dtype = part.dtype;
    like->shape = writer->domain;
    fw_place place =
        fw_add_temporary(schedule, like, fw_dense_strides(schedule->algebra, like->shape, writer->orders[0]));
    schedule->buffers.at[place.buffer].is_journal = true;
    fw_job job = {
        .kind = FW_JOB_STORE,
        .node = writer->node,
        .domain = writer->domain,
        .value = writer->parts.count,
        .address =
            fw_address(schedule->algebra, fw_dims_index(schedule->algebra, like->shape), place.strides),
        .orders = {writer->orders[0], writer->orders[0]},
    };
    for (uint32_t n = 0; n < writer->parts.count; n++) {
        FW_PUSH(context, job.parts, writer->parts.at[n]);
    }
    for (uint32_t n = 0; n < writer->reads.count; n++) {
        FW_PUSH(context, job.reads, writer->reads.at[n]);
    }
    FW_PUSH(context, job.parts, part);
    fw_ids_include(context, &job.reads, input); // This keeps it ahead of the writer.
    FW_PUSH(context, job.writes, place.buffer);
    FW_PUSH(context, keep->jobs, job);
    return place.buffer;
}

// False if it would cost too much.
static bool add_entry(keeper *keep, const fw_job *writer, uint32_t input) {
    fw_schedule *schedule = keep->schedule;
    fw_buffer buffer = schedule->buffers.at[input];
    fw_journal_entry entry = {.input = input, .addresses = FW_NONE};
    fw_job whole = {.node = buffer.node,
                    .domain = FW_DIMS(buffer.elements),
                    .address = fw_expr_variable(schedule->algebra, 0, buffer.elements),
                    .orders = {fw_row_major()}};
    if (writer->kind == FW_JOB_CALL) {
        int64_t bytes = fw_expr_hint(schedule->algebra, buffer.elements) * fw_dtype_bytes(buffer.node->dtype);
        if (keep->bytes_for_calls + bytes > MOST_BYTES_FOR_CALLS) {
            return false;
        }
        keep->bytes_for_calls += bytes;
    }
    if (writer->kind == FW_JOB_SCATTER) {
        entry.addresses = save(keep, writer, input,
                               (fw_part){.kind = FW_PART_INDEX, .dtype = FW_I64, .expr = writer->address});
    } else {
        writer = &whole;
        keep->is_whole[input] = true;
    }
    fw_part old = {
        .kind = FW_PART_LOAD, .dtype = buffer.node->dtype, .number = input, .expr = writer->address};
    entry.values = save(keep, writer, input, old);
    FW_PUSH(schedule->context, schedule->journal, entry);
    return true;
}

void fw_keep_journal(fw_schedule *schedule) {
    keeper keep = {schedule, .is_whole = FW_NEW(schedule->context, bool, schedule->buffers.count)};
    uint32_t end = schedule->jobs.count;
    while (end && !fw_may_raise(&schedule->jobs.at[end - 1])) {
        end--;
    }
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        fw_job job = schedule->jobs.at[n];
        for (const uint32_t *buffer = job.writes.at; buffer < job.writes.at + job.writes.count; buffer++) {
            if (schedule->buffers.at[*buffer].kind == FW_BUFFER_INPUT) {
                bool is_cpu = schedule->buffers.at[*buffer].node->device == FW_CPU;
                job.is_final |=
                    n >= end || !is_cpu || !(keep.is_whole[*buffer] || add_entry(&keep, &job, *buffer));
            }
        }
        FW_PUSH(schedule->context, keep.jobs, job);
    }
    schedule->jobs.at = keep.jobs.at;
    schedule->jobs.count = keep.jobs.count;
    schedule->jobs.capacity = keep.jobs.capacity;
}
