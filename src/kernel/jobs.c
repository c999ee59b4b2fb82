// Runs the stages of scheduling, and lists the work that a graph takes. A job computes one stored value, or
// is one copy, routine or call of the host. Jobs come in the graph's order, and last those that write the new
// values of inputs. An operand that does not lie as its routine needs gets a job that copies it.
#include "graph/routine.h"
#include "kernel/stages.h"

static fw_expr place_address(fw_algebra *algebra, fw_dims shape, const fw_place *place) {
    return fw_expr_add(algebra, place->offset,
                       fw_address(algebra, fw_dims_index(algebra, shape), place->strides));
}

// Appends a job that writes every element of a place.
static void add_writer(fw_schedule *schedule, fw_job job, fw_dims shape, const fw_place *place) {
    job.address = place_address(schedule->algebra, shape, place);
    if (job.kind == FW_JOB_STORE) {
        int64_t strides[FW_MAX_RANK];
        for (int dim = 0; dim < shape.rank; dim++) {
            strides[dim] = fw_expr_hint(schedule->algebra, place->strides.at[dim]);
        }
        job.orders[0] = fw_order_by(strides, shape.rank);
    }
    FW_PUSH(schedule->context, job.writes, place->buffer);
    FW_PUSH(schedule->context, schedule->jobs, job);
}

// Whether a value, perhaps through views, was computed right into this buffer.
static bool lives_in(const fw_schedule *schedule, fw_value value, uint32_t buffer) {
    while (schedule->places[value].buffer == FW_NONE &&
           fw_is_plain_view(fw_node_of(schedule->graph, value))) {
        value = fw_node_of(schedule->graph, value)->operands[0];
    }
    return schedule->places[value].buffer == buffer;
}

static void copy_to(fw_schedule *schedule, fw_value value, const fw_place *place) {
    fw_job job = {.kind = FW_JOB_STORE, .node = fw_node_of(schedule->graph, value)};
    if (job.node->op != FW_OP_UNDEFINED && !fw_is_empty(job.node->shape) &&
        !lives_in(schedule, value, place->buffer)) {
        fw_describe_job(schedule, &job, value, false);
        add_writer(schedule, job, job.domain, place);
    }
}

static fw_place copy_to_temporary(fw_schedule *schedule, fw_value value, fw_order order) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    fw_place place =
        fw_add_temporary(schedule, node, fw_dense_strides(schedule->algebra, node->shape, order));
    copy_to(schedule, value, &place);
    return place;
}

static void define(fw_schedule *schedule, fw_value value) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    bool reduces = !fw_is_inlinable(node);
    fw_job job = {.kind = reduces ? FW_JOB_REDUCE : FW_JOB_STORE, .node = node};
    fw_describe_job(schedule, &job, reduces ? node->operands[0] : value, !reduces);
    if (schedule->places[value].buffer == FW_NONE) {
        schedule->places[value] =
            fw_add_temporary(schedule, node, fw_dense_strides(schedule->algebra, node->shape, job.orders[1]));
    }
    add_writer(schedule, job, node->shape, &schedule->places[value]);
}

static void add_scatter(fw_schedule *schedule, fw_value value) {
    fw_job job = {.kind = FW_JOB_SCATTER, .node = fw_node_of(schedule->graph, value)};
    copy_to(schedule, job.node->operands[0], &schedule->places[value]);
    if (job.node->is_piece && lives_in(schedule, job.node->operands[1], schedule->places[value].buffer)) {
        return;
    }
    fw_describe_job(schedule, &job, job.node->operands[1], false);
    FW_PUSH(schedule->context, job.writes, schedule->places[value].buffer);
    FW_PUSH(schedule->context, schedule->jobs, job);
}

// Gives a routine the job that computes a row of an inlined operand, and returns the place of that row.
static fw_place add_inlined(fw_schedule *schedule, fw_job *routine, fw_value operand) {
    fw_job job = {.kind = FW_JOB_STORE, .node = fw_node_of(schedule->graph, operand)};
    if (job.node->op == FW_OP_PARAMETER) {
        return schedule->places[operand];
    }
    fw_place row = fw_add_row(schedule, job.node);
    fw_describe_job(schedule, &job, operand, false);
    job.address = place_address(schedule->algebra, job.domain, &row);
    FW_PUSH(schedule->context, job.writes, row.buffer);
    FW_PUSH(schedule->context, routine->inlined, job);
    for (uint32_t n = 0; n < job.reads.count; n++) {
        if (schedule->buffers.at[job.reads.at[n]].kind != FW_BUFFER_ROW) {
            FW_PUSH(schedule->context, routine->reads, job.reads.at[n]);
        }
    }
    return row;
}

static void add_routine(fw_schedule *schedule, fw_value value) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    fw_job job = {.kind = node->op == FW_OP_TRANSFER ? FW_JOB_TRANSFER : FW_JOB_ROUTINE, .node = node};
    job.places = FW_NEW(schedule->context, fw_place, 1 + node->operand_count);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_value operand = node->operands[i];
        fw_place *place = &job.places[1 + i];
        if (fw_inlines_operand(node, i)) {
            *place = add_inlined(schedule, &job, operand);
            continue;
        }
        *place = fw_find_place(schedule, operand);
        if (!fw_suits_routine(schedule, node, 1 + i, place)) {
            *place = copy_to_temporary(schedule, operand, fw_operand_order(node, i));
            if (schedule->places[operand].buffer == FW_NONE) {
                schedule->places[operand] = *place;
            }
        }
        FW_PUSH(schedule->context, job.reads, place->buffer);
    }
    if (schedule->places[value].buffer == FW_NONE) {
        schedule->places[value] = fw_add_temporary(schedule, node, fw_routine_strides(schedule, node));
    }
    job.places[0] = schedule->places[value];
    FW_PUSH(schedule->context, job.writes, job.places[0].buffer);
    FW_PUSH(schedule->context, schedule->jobs, job);
}

// Makes the copy of an operand to which a call will write, in the buffer of the result that it becomes.
// in_place.c drops that copy wherever nothing needs the old value.
static uint32_t add_target(fw_schedule *schedule, fw_value call, fw_value operand, uint32_t result) {
    const fw_node *old = fw_node_of(schedule->graph, operand);
    fw_place place = {FW_NONE, old->strides, FW_ZERO};
    for (fw_value value = call + 1; value < schedule->graph->nodes.count && place.buffer == FW_NONE;
         value++) {
        const fw_node *node = fw_node_of(schedule->graph, value);
        if (node->op == FW_OP_RESULT && node->operands[0] == call && node->result == result) {
            place = schedule->places[value];
        }
    }
    if (place.buffer == FW_NONE) { // Nothing reads that result.
        place.buffer = fw_add_buffer(schedule, FW_BUFFER_PIN, old, old->shape, old->strides);
    }
    schedule->buffers.at[place.buffer].kind = FW_BUFFER_PIN;
    schedule->buffers.at[place.buffer].is_target = true;
    copy_to(schedule, operand, &place);
    return place.buffer;
}

static void add_call(fw_schedule *schedule, fw_value value) {
    const fw_node *node = fw_node_of(schedule->graph, value);
    const fw_call *call = &schedule->graph->calls.at[node->call];
    fw_job job = {.kind = FW_JOB_CALL, .node = node};
    uint32_t *targets = fw_ids_none(schedule->context, call->result_count);
    for (uint32_t i = 0; i < node->operand_count; i++) {
        uint32_t target = call->windows[i].target;
        if (target && targets[target - 1] == FW_NONE) {
            targets[target - 1] = add_target(schedule, value, node->operands[i], target - 1);
            FW_PUSH(schedule->context, job.writes, targets[target - 1]);
        }
        FW_PUSH(schedule->context, job.reads,
                target ? targets[target - 1] : schedule->places[node->operands[i]].buffer);
    }
    FW_PUSH(schedule->context, schedule->jobs, job);
}

// Every new value is complete somewhere else before any input is overwritten.
static void add_updates(fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    fw_place *sources = FW_NEW(schedule->context, fw_place, graph->updates.count);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        sources[n] = fw_find_place(schedule, graph->updates.at[n].value);
        if (sources[n].buffer == FW_NONE || schedule->buffers.at[sources[n].buffer].kind == FW_BUFFER_INPUT) {
            sources[n] = copy_to_temporary(schedule, graph->updates.at[n].value, fw_row_major());
        }
    }
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        const fw_update *update = &graph->updates.at[n];
        if (fw_node_of(graph, update->value)->op != FW_OP_UNDEFINED) {
            fw_place place = schedule->places[update->value];
            schedule->places[update->value] = sources[n];
            copy_to(schedule, update->value,
                    &(fw_place){schedule->input_buffers[update->input], update->strides, FW_ZERO});
            schedule->places[update->value] = place;
        }
    }
}

// A scatter that may write straight to an input has its indices checked first, in a kernel of their own.
static void store_indices_of_updates(const fw_graph *graph, bool *is_stored) {
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        const fw_node *node = fw_node_of(graph, graph->updates.at[n].value);
        for (; node->op == FW_OP_SCATTER; node = fw_node_of(graph, node->operands[0])) {
            for (uint32_t i = 2; i < node->operand_count; i++) {
                const fw_node *index = fw_node_of(graph, node->operands[i]);
                is_stored[fw_is_plain_view(index) ? index->operands[0] : node->operands[i]] = true;
            }
        }
    }
}

bool fw_has_check(const fw_job *job) {
    for (uint32_t n = 0; n < job->parts.count; n++) {
        if (job->parts.at[n].kind == FW_PART_APPLY && job->parts.at[n].op == FW_OP_CHECK) {
            return true;
        }
    }
    return false;
}

uint32_t fw_end_of_risks(const fw_schedule *schedule) {
    uint32_t end = schedule->jobs.count;
    while (end && fw_is_generated(&schedule->jobs.at[end - 1]) &&
           !fw_has_check(&schedule->jobs.at[end - 1])) {
        end--;
    }
    return end;
}

static void require_no_rows(const fw_schedule *schedule) {
    for (const fw_job *job = schedule->jobs.at; job < schedule->jobs.at + schedule->jobs.count; job++) {
        for (uint32_t n = 0; n < job->reads.count; n++) {
            if (schedule->buffers.at[job->reads.at[n]].kind == FW_BUFFER_ROW) {
                fw_fail(schedule->context, FW_ERROR_UNSUPPORTED, "a parameter is read outside its routine");
            }
        }
    }
}

void fw_list_jobs(fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    bool *is_stored = fw_choose_stored(schedule);
    uint32_t *call_jobs = FW_NEW(schedule->context, uint32_t, graph->nodes.count);
    store_indices_of_updates(graph, is_stored);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        const fw_place *place = &schedule->places[value];
        if (node->op == FW_OP_REDUCE || node->op == FW_OP_SEGMENTS ||
            (fw_is_inlinable(node) && (is_stored[value] || place->buffer != FW_NONE))) {
            define(schedule, value);
        } else if (node->op == FW_OP_SCATTER) {
            add_scatter(schedule, value);
        } else if (node->op == FW_OP_PIN) {
            copy_to(schedule, node->operands[0], place);
        } else if (fw_is_routine(node->op) || node->op == FW_OP_TRANSFER) {
            add_routine(schedule, value);
        } else if (node->op == FW_OP_CALL) {
            add_call(schedule, value);
            call_jobs[value] = schedule->jobs.count - 1;
        } else if (node->op == FW_OP_RESULT && !schedule->buffers.at[place->buffer].is_target) {
            FW_PUSH(schedule->context, schedule->jobs.at[call_jobs[node->operands[0]]].writes, place->buffer);
        }
    }
    add_updates(schedule);
    require_no_rows(schedule);
}

fw_schedule *fw_schedule_graph(const fw_graph *graph, const fw_settings *settings) {
    fw_context *context = graph->context;
    fw_schedule *schedule = FW_NEW(context, fw_schedule, 1);
    *schedule = (fw_schedule){
        .graph = graph,
        .context = context,
        .scratch = fw_scratch_new(context),
        .algebra = graph->algebra,
        .settings = settings,
        .commit = FW_NONE,
        .places = FW_NEW(context, fw_place, graph->nodes.count),
        .input_buffers = fw_ids_none(context, graph->inputs.count),
    };
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        schedule->places[value].buffer = FW_NONE;
        schedule->has_sorted_scatter |= fw_node_of(graph, value)->op == FW_OP_SEGMENTS;
    }
    fw_assign_layouts(schedule);
    fw_list_jobs(schedule);
    if (fw_is_enabled(settings, "in_place")) {
        fw_update_in_place(schedule);
    }
    fw_order_jobs(schedule);
    if (settings->keeps_journal) {
        fw_keep_journal(schedule);
    }
    fw_fuse_jobs(schedule);
    fw_attach_epilogues(schedule);
    return schedule;
}
