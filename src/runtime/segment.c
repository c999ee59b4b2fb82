// Cuts a plan into the segments that replay.c makes CUDA graphs of. For each it lists the addresses and sizes
// that its launches depend on, so that a replay can tell by comparing numbers whether a graph is still right.
#include "runtime/segment.h"

// The device waits while the host makes a segment's outputs, and its saved inputs are all freed late.
enum { MOST_HOST_TENSORS = 48 };

// Whether an address tells all about an operand of a call. Nothing looks at the strides of a saved input or
// of a result that is only passed on.
static bool has_known_layout(const fw_plan *plan, uint32_t number) {
    const fw_buffer *buffer = &plan->schedule->buffers.at[number];
    if (buffer->kind != FW_BUFFER_INPUT) {
        return buffer->kind != FW_BUFFER_RESULT || plan->is_addressed[number];
    }
    const fw_input *input = &plan->schedule->graph->inputs.at[buffer->node->input];
    return !input->is_flat && (input->role == FW_INPUT_PLAIN || plan->is_addressed[number]);
}

static bool are_on(const fw_plan *plan, const fw_ids *buffers, fw_device device) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        const fw_node *node = plan->schedule->buffers.at[buffers->at[n]].node;
        if (node->device != device || node->dtype == FW_OPAQUE) {
            return false;
        }
    }
    return true;
}

static fw_step_entry entry_of(const fw_program *program, uint32_t device, const bool *calls,
                              const fw_step *step) {
    const fw_plan *plan = program->plan;
    const fw_job *job = step->job;
    if (job->kind == FW_JOB_CALL) {
        const fw_call *call = &plan->schedule->graph->calls.at[job->node->call];
        fw_device number = plan->devices.at[device].device;
        bool may_be_captured = calls && call->id < FW_SEED_CALL && calls[call->id] && !call->bindings.count &&
                               step->writes.count && are_on(plan, &step->reads, number) &&
                               are_on(plan, &step->writes, number);
        return may_be_captured ? FW_STEP_CALL : FW_STEP_DIRECT;
    }
    if (job->kind == FW_JOB_TRANSFER || step->device != device) {
        return FW_STEP_DIRECT;
    }
    const fw_loaded *loaded = &program->devices[device];
    return job->kind == FW_JOB_ROUTINE && loaded->target->graphs->calls_library(loaded->code, step->routine)
               ? FW_STEP_LIBRARY
               : FW_STEP_NODE;
}

void fw_classify_steps(const fw_program *program, uint32_t device, const bool *calls, uint8_t *entries) {
    for (uint32_t n = 0; n < program->plan->steps.count; n++) {
        entries[n] = (uint8_t)entry_of(program, device, calls, &program->plan->steps.at[n]);
    }
}

static bool is_pooled(const fw_plan *plan, uint32_t buffer, uint32_t first, uint32_t end) {
    fw_buffer_kind kind = plan->schedule->buffers.at[buffer].kind;
    return (kind == FW_BUFFER_PIN || kind == FW_BUFFER_RESULT) && plan->first_steps[buffer] >= first &&
           plan->last_steps[buffer] < end;
}

// A captured call's results are overwritten by the next graph of the stream, so none may outlive this one.
static bool holds_call(const fw_plan *plan, const fw_step *step, uint32_t first, uint32_t end) {
    bool is_held = true;
    for (uint32_t n = 0; n < step->writes.count; n++) {
        is_held &= is_pooled(plan, step->writes.at[n], first, end);
    }
    for (uint32_t n = 0; n < step->reads.count; n++) {
        is_held &=
            is_pooled(plan, step->reads.at[n], first, end) || has_known_layout(plan, step->reads.at[n]);
    }
    return is_held;
}

static uint32_t count_outputs(const fw_plan *plan, const fw_step *step) {
    uint32_t count = 0;
    for (uint32_t n = 0; n < step->allocated.count; n++) {
        count += plan->buffer_outputs[step->allocated.at[n]] != FW_NONE;
    }
    return count;
}

static uint32_t count_freed_inputs(const fw_plan *plan, const fw_step *step) {
    const fw_schedule *schedule = plan->schedule;
    uint32_t count = 0;
    for (uint32_t n = 0; n < step->freed.count; n++) {
        const fw_buffer *buffer = &schedule->buffers.at[step->freed.at[n]];
        count += buffer->kind == FW_BUFFER_INPUT &&
                 schedule->graph->inputs.at[buffer->node->input].role == FW_INPUT_SAVED;
    }
    return count;
}

// A call that runs directly costs more than many outputs. So a segment goes on past their limit for as long
// as the results of its calls are read, as an optimizer reads the gradients of convolutions. Otherwise a step
// with many outputs starts a segment, so that the device has the earlier steps to do meanwhile.
uint32_t fw_segment_end(const fw_plan *plan, uint8_t *entries, uint32_t first, uint32_t limit) {
    uint32_t end = first;
    uint32_t wanted = first;
    for (uint32_t inputs = 0, outputs = 0; end < limit && entries[end] != FW_STEP_DIRECT; end++) {
        const fw_step *step = &plan->steps.at[end];
        uint32_t made = count_outputs(plan, step);
        bool is_full = inputs + outputs > MOST_HOST_TENSORS || (end > first && made > MOST_HOST_TENSORS);
        if (end < wanted ? inputs > MOST_HOST_TENSORS : is_full) {
            break;
        }
        inputs += count_freed_inputs(plan, step);
        outputs += end > first || made <= MOST_HOST_TENSORS ? made : 0;
        for (uint32_t n = 0; entries[end] == FW_STEP_CALL && n < step->writes.count; n++) {
            uint32_t last = plan->last_steps[step->writes.at[n]];
            wanted = last < limit ? FW_MAX(wanted, last + 1) : wanted;
        }
    }
    // Backwards, since an earlier end can leave the results of earlier calls outside.
    for (uint32_t n = end; n-- > first;) {
        if (entries[n] == FW_STEP_CALL && !holds_call(plan, &plan->steps.at[n], first, end)) {
            entries[n] = FW_STEP_DIRECT;
            end = n;
        }
    }
    return end;
}

typedef struct {
    fw_context *context;
    const fw_plan *plan;
    fw_segment *segment;
    fw_map positions;
    fw_ids *found; // Of the step in hand.
} finder;

static void note(finder *f, fw_segment_value value) {
    uint32_t *position = fw_map_slot(f->context, &f->positions, &value, sizeof value);
    if (*position == FW_NONE) {
        *position = f->segment->values.count;
        FW_PUSH(f->context, f->segment->values, value);
    }
    fw_ids_include(f->context, f->found, *position);
}

static void note_sizes(finder *f, const fw_expr *sizes, size_t count) {
    for (size_t n = 0; n < count; n++) {
        if (!fw_expr_is_int(f->plan->schedule->algebra, sizes[n], NULL)) {
            note(f, (fw_segment_value){false, sizes[n]});
        }
    }
}

static void note_dims(finder *f, const fw_dims *dims) {
    note_sizes(f, dims->at, (size_t)dims->rank);
}

static void note_addresses(finder *f, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        if (!is_pooled(f->plan, buffers->at[n], f->segment->first, f->segment->end)) {
            note(f, (fw_segment_value){true, buffers->at[n]});
        }
    }
}

static void note_layouts(finder *f, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        const fw_node *node = f->plan->schedule->buffers.at[buffers->at[n]].node;
        note_dims(f, &node->shape);
        note_dims(f, &node->strides);
    }
}

// These three name all the sizes that step.c reads for each kind of step.

static void note_call(finder *f, const fw_job *job) {
    const fw_call *call = &f->plan->schedule->graph->calls.at[job->node->call];
    note_layouts(f, &job->reads);
    note_layouts(f, &job->writes);
    note_sizes(f, call->sizes.at, call->sizes.count);
    for (const fw_window *window = call->windows; window < call->windows + job->reads.count; window++) {
        if (window->is_view) {
            note_dims(f, &window->sizes);
            note_dims(f, &window->strides);
            note_sizes(f, &window->offset, 1);
        }
    }
}

static void note_routine(finder *f, const fw_job *job) {
    for (uint32_t n = 0; n <= job->node->operand_count; n++) {
        const fw_node *tensor =
            n ? fw_node_of(f->plan->schedule->graph, job->node->operands[n - 1]) : job->node;
        note_dims(f, &tensor->shape);
        note_dims(f, &job->places[n].strides);
        note_sizes(f, &job->places[n].offset, 1);
    }
}

static void note_kernel(finder *f, const fw_fused *fused) {
    note_dims(f, &fused->extents);
    note_sizes(f, fused->sizes.at, fused->sizes.count);
    for (uint32_t n = 0; n < fused->buffers.count; n++) {
        note_sizes(f, &f->plan->schedule->buffers.at[fused->buffers.at[n]].elements, 1);
    }
}

static void note_step(finder *f, const fw_step *step) {
    note_addresses(f, &step->reads);
    note_addresses(f, &step->writes);
    if (step->kernel != FW_NONE) {
        note_kernel(f, &step->fused);
    }
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        const fw_job *job = step->group->routines.at[n];
        (job->kind == FW_JOB_CALL ? note_call : note_routine)(f, job);
    }
}

// Returns whether the step takes any of them from the pool.
static bool sort_buffers(finder *f, const fw_step *step) {
    fw_segment *segment = f->segment;
    uint32_t earlier = segment->allocated.count;
    for (uint32_t n = 0; n < step->allocated.count; n++) {
        if (!is_pooled(f->plan, step->allocated.at[n], segment->first, segment->end)) {
            FW_PUSH(f->context, segment->allocated, step->allocated.at[n]);
        }
    }
    for (uint32_t n = 0; n < step->freed.count; n++) {
        uint32_t buffer = step->freed.at[n];
        fw_ids *list =
            is_pooled(f->plan, buffer, segment->first, segment->end) ? &segment->pooled : &segment->freed;
        FW_PUSH(f->context, *list, buffer);
    }
    return segment->allocated.count - earlier < step->allocated.count;
}

void fw_describe_segment(fw_context *context, const fw_plan *plan, const uint8_t *entries,
                         fw_segment *segment) {
    finder f = {context, plan, segment, {0}, NULL};
    segment->values_of = FW_NEW(context, fw_ids, segment->end - segment->first);
    for (uint32_t n = 0; n < FW_COMMON_VALUES; n++) {
        FW_PUSH(context, segment->values, (fw_segment_value){0});
        FW_PUSH(context, segment->built_in, n);
    }
    segment->strictest = FW_STEP_NODE;
    // The host's pool hands out memory again as soon as the steps that use it have been added to the graph.
    bool *uses_pool = FW_NEW(context, bool, segment->end - segment->first);
    for (uint32_t n = segment->first; n < segment->end; n++) {
        f.found = &segment->values_of[n - segment->first];
        note_step(&f, &plan->steps.at[n]);
        uses_pool[n - segment->first] = sort_buffers(&f, &plan->steps.at[n]) || entries[n] == FW_STEP_CALL;
        if (fw_is_captured(entries[n]) && segment->strictest != FW_STEP_CALL) {
            segment->strictest = entries[n];
        }
        for (uint32_t i = 0; entries[n] != FW_STEP_NODE && i < f.found->count; i++) {
            fw_ids_include(context, &segment->built_in, f.found->at[i]);
        }
    }
    segment->strictest = segment->pooled.count ? FW_STEP_CALL : segment->strictest;
    segment->branching = fw_assign_branches(context, plan, segment->first, segment->end, uses_pool);
}

void fw_read_values(const fw_run_device *device, const fw_segment *segment, int64_t *values) {
    const fw_run *run = device->run;
    values[FW_VALUE_WORKSPACE] = (intptr_t)device->workspace.data;
    values[FW_VALUE_SCRATCH] = (int64_t)device->reserved_scratch;
    values[FW_VALUE_SETTINGS] = device->queue.settings;
    for (uint32_t n = FW_COMMON_VALUES; n < segment->values.count; n++) {
        fw_segment_value value = segment->values.at[n];
        values[n] = value.is_address ? (intptr_t)run->buffers[value.id].data : fw_run_size(run, value.id);
    }
}
