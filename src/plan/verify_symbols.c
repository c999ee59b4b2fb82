// Checks that a plan reads no symbol before it has a value. A run starts with every symbol at zero, so such a
// plan would give empty results or write out of bounds. The checks follow the order of runtime/run.c.
#include "plan/plan.h"

typedef struct {
    const fw_plan *plan;
    const fw_schedule *schedule;
    bool *is_bound;    // For each symbol.
    const char *place; // What is being checked, and its number.
    uint32_t number;
} verifier;

static void require_bound(const verifier *check, fw_expr size) {
    const fw_schedule *schedule = check->schedule;
    if (!fw_expr_uses_only(schedule->algebra, size, check->is_bound)) {
        fw_text text = {.context = schedule->context};
        fw_expr_print(&text, schedule->algebra, size);
        fw_fail(schedule->context, FW_ERROR_UNSUPPORTED,
                "%s %u of the plan uses the size %s, which no input and no earlier step gives", check->place,
                check->number, fw_text_string(&text));
    }
}

static void verify_sizes(const verifier *check, const fw_expr *sizes, uint32_t count) {
    for (uint32_t n = 0; n < count; n++) {
        require_bound(check, sizes[n]);
    }
}

static void verify_dims(const verifier *check, const fw_dims *dims) {
    verify_sizes(check, dims->at, (uint32_t)dims->rank);
}

static void verify_window(const verifier *check, const fw_window *window) {
    if (window->is_view) {
        verify_dims(check, &window->sizes);
        verify_dims(check, &window->strides);
        require_bound(check, window->offset);
    }
}

static void verify_buffers(const verifier *check, const fw_ids *numbers) {
    for (uint32_t n = 0; n < numbers->count; n++) {
        const fw_buffer *buffer = &check->schedule->buffers.at[numbers->at[n]];
        require_bound(check, buffer->elements);
        if (buffer->kind != FW_BUFFER_TEMPORARY) { // The host sees its sizes and strides.
            verify_dims(check, &buffer->node->shape);
            verify_dims(check, &buffer->node->strides);
        }
    }
}

static void bind(const verifier *check, const fw_bindings *bindings) {
    for (uint32_t n = 0; n < bindings->count; n++) {
        check->is_bound[bindings->at[n].symbol] = true;
    }
}

static void verify_call(const verifier *check, const fw_job *job) {
    const fw_call *call = &check->schedule->graph->calls.at[job->node->call];
    for (uint32_t n = 0; n < job->reads.count; n++) {
        verify_window(check, &call->windows[n]);
    }
    verify_sizes(check, call->sizes.at, call->sizes.count);
    bind(check, &call->bindings);
    verify_buffers(check, &job->writes);
}

// Of a routine or a transfer.
static void verify_arrays(const verifier *check, const fw_job *job) {
    const fw_node *node = job->node;
    for (uint32_t n = 0; n <= node->operand_count; n++) {
        verify_dims(check, &(n ? fw_node_of(check->schedule->graph, node->operands[n - 1]) : node)->shape);
        verify_dims(check, &job->places[n].strides);
        require_bound(check, job->places[n].offset);
    }
}

static void verify_step(const verifier *check, const fw_step *step) {
    verify_buffers(check, &step->allocated);
    if (step->kernel != FW_NONE) { // A kernel's indices hold no symbol but through its sizes.
        verify_dims(check, &step->fused.extents);
        verify_sizes(check, step->fused.sizes.at, step->fused.sizes.count);
        verify_buffers(check, &step->fused.buffers);
    }
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        const fw_job *job = step->group->routines.at[n];
        (job->kind == FW_JOB_CALL ? verify_call : verify_arrays)(check, job);
    }
}

static void verify_start(verifier *check) {
    const fw_graph *graph = check->schedule->graph;
    bind(check, &graph->bindings);
    check->place = "input";
    for (check->number = 0; check->number < graph->inputs.count; check->number++) {
        fw_value value = graph->inputs.at[check->number].value;
        if (value != FW_NONE && graph->inputs.at[check->number].role == FW_INPUT_SAVED) {
            verify_dims(check, &fw_node_of(graph, value)->shape);
            verify_dims(check, &fw_node_of(graph, value)->strides);
        }
    }
    check->place = "slot";
    for (check->number = 0; check->number < check->plan->slots.count; check->number++) {
        const fw_ids *bytes = &check->plan->slots.at[check->number].bytes;
        verify_sizes(check, bytes->at, bytes->count);
    }
}

static void verify_end(verifier *check) {
    const fw_graph *graph = check->schedule->graph;
    verify_buffers(check, &check->plan->unwritten);
    check->place = "output";
    for (check->number = 0; check->number < graph->outputs.count; check->number++) {
        const fw_output *output = &graph->outputs.at[check->number];
        if (output->value != FW_NONE) {
            verify_window(check, &output->window);
        } else if (output->size != FW_NONE) {
            require_bound(check, output->size);
        }
    }
}

void fw_plan_verify_symbols(const fw_plan *plan) {
    const fw_schedule *schedule = plan->schedule;
    uint32_t symbol_count = fw_symbol_count(schedule->algebra);
    if (symbol_count == 0) {
        return;
    }
    verifier check = {plan, schedule, FW_NEW(schedule->context, bool, symbol_count), NULL, 0};
    verify_start(&check);
    check.place = "step";
    for (check.number = 0; check.number < plan->steps.count; check.number++) {
        verify_step(&check, &plan->steps.at[check.number]);
    }
    verify_end(&check);
}
