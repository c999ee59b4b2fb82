// Checks a plan's use of memory. It walks the steps as a run would, and follows each buffer from where it is
// made, through its writes and reads, to where it is released. It trusts neither memory.c nor
// dependencies.c, whose results it is there to check.
#include "plan/plan.h"

#include <stdarg.h>
#include <stdio.h>

typedef enum { UNMADE = 0, LIVE, RELEASED } lifetime;

typedef struct {
    const fw_plan *plan;
    const fw_schedule *schedule;
    lifetime *lifetimes;                 // For each buffer,
    bool *is_written;                    // as is this.
    uint32_t *occupants;                 // For each slot, the buffer that is live in it, or FW_NONE.
    uint32_t *last_writers, *last_users; // For each memory, a step or FW_NONE.
    uint32_t barrier, input_writer;      // The last step of each kind, or FW_NONE.
    const char *place;                   // What is being checked, and its number.
    uint32_t number;
} verifier;

FW_PRINTF(3) static void require(const verifier *check, bool holds, const char *format, ...) {
    if (holds) {
        return;
    }
    char reason[160];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fw_fail(check->schedule->context, FW_ERROR_INVALID, "%s %u of the plan %s", check->place, check->number,
            reason);
}

static bool has(const fw_ids *ids, uint32_t id) {
    return fw_ids_find(ids, id) != FW_NONE;
}

static const fw_buffer *buffer_at(const verifier *check, uint32_t number) {
    return &check->schedule->buffers.at[number];
}

static fw_expr bytes_of(const verifier *check, uint32_t number) {
    const fw_buffer *buffer = buffer_at(check, number);
    return fw_expr_scale(check->schedule->algebra, buffer->elements, fw_dtype_bytes(buffer->node->dtype));
}

// No step initializes a buffer that is empty, or whose value starts as `undefined`, as a target's may.
static bool has_contents(const verifier *check, uint32_t number) {
    const fw_node *node = buffer_at(check, number)->node;
    bool is_empty = fw_is_empty(node->shape) || buffer_at(check, number)->is_target;
    while (node->op == FW_OP_PIN || node->op == FW_OP_SCATTER || fw_is_plain_view(node)) {
        node = fw_node_of(check->schedule->graph, node->operands[0]);
    }
    return check->is_written[number] || is_empty || node->op == FW_OP_UNDEFINED;
}

// The other checks see only the step's own lists, so those must name all that its routines and kernel use.
static void verify_lists(const verifier *check, const fw_step *step) {
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        const fw_job *job = step->group->routines.at[n];
        for (const uint32_t *read = job->reads.at; read < job->reads.at + job->reads.count; read++) {
            require(check, has(&step->reads, *read), "reads b%u, but does not list it", *read);
        }
        for (const uint32_t *write = job->writes.at; write < job->writes.at + job->writes.count; write++) {
            require(check, has(&step->writes, *write), "writes b%u, but does not list it", *write);
        }
    }
    for (uint32_t n = 0; n < step->fused.buffers.count; n++) {
        uint32_t buffer = step->fused.buffers.at[n];
        if (buffer_at(check, buffer)->kind == FW_BUFFER_ROW) {
            continue;
        }
        if (step->fused.kernel->buffers.at[n].is_written) {
            require(check, has(&step->writes, buffer), "writes b%u, but does not list it", buffer);
        } else { // An epilogue reads what its own step has written.
            require(check, has(&step->reads, buffer) || has(&step->writes, buffer),
                    "reads b%u, but does not list it", buffer);
        }
    }
}

static void verify_devices(const verifier *check, const fw_step *step, const fw_ids *buffers) {
    fw_device device = check->plan->devices.at[step->device].device;
    for (uint32_t n = 0; n < buffers->count; n++) {
        fw_device own = buffer_at(check, buffers->at[n])->node->device;
        require(check, own == device, "runs on device %u, but b%u is on device %u", device, buffers->at[n],
                own);
    }
}

// Only a pointwise kernel may store over a buffer, which it must be the last to need.
static void verify_overwrite(const verifier *check, const fw_step *step, uint32_t number, uint32_t old) {
    require(check, has(&step->freed, old), "stores b%u over b%u, which is needed later", number, old);
    require(check,
            step->kernel != FW_NONE && !fw_inner_loops(step->fused.kernel) &&
                has(&step->fused.buffers, number),
            "stores b%u over b%u, but not in a pointwise kernel", number, old);
    require(check, bytes_of(check, number) == bytes_of(check, old), "stores b%u over b%u, whose size differs",
            number, old);
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        require(check, !has(&step->group->routines.at[n]->reads, old),
                "stores b%u over b%u, which its matmul is still reading", number, old);
    }
}

static void make_buffer(const verifier *check, const fw_step *step, uint32_t number) {
    const fw_plan *plan = check->plan;
    require(check, check->lifetimes[number] == UNMADE, "makes b%u, which was made before", number);
    check->lifetimes[number] = LIVE;
    uint32_t slot = plan->buffer_slots[number];
    if (slot == FW_NONE) {
        return;
    }
    require(check, buffer_at(check, number)->kind == FW_BUFFER_TEMPORARY,
            "puts b%u in slot %u, although the host needs it as a tensor", number, slot);
    require(check,
            plan->devices.at[plan->slots.at[slot].device].device == buffer_at(check, number)->node->device,
            "puts b%u in slot %u, which is on another device", number, slot);
    require(check, has(&plan->slots.at[slot].bytes, bytes_of(check, number)),
            "puts b%u in slot %u, which may be too small for it", number, slot);
    uint32_t old = check->occupants[slot];
    if (old != FW_NONE) {
        require(check, plan->overwritten[number] == old, "puts b%u in slot %u while b%u is live there",
                number, slot, old);
        verify_overwrite(check, step, number, old);
    }
    check->occupants[slot] = number;
}

static void make_buffers(const verifier *check, const fw_step *step) {
    // A matmul's result comes before the buffer that its epilogue stores over it.
    for (int overwrites = 0; overwrites < 2; overwrites++) {
        for (uint32_t n = 0; n < step->allocated.count; n++) {
            if ((check->plan->overwritten[step->allocated.at[n]] != FW_NONE) == overwrites) {
                make_buffer(check, step, step->allocated.at[n]);
            }
        }
    }
    for (uint32_t n = 0; step->job->kind == FW_JOB_CALL && n < step->writes.count; n++) {
        if (buffer_at(check, step->writes.at[n])->kind == FW_BUFFER_RESULT) {
            make_buffer(check, step, step->writes.at[n]);
        }
    }
}

static void require_live(const verifier *check, const char *verb, uint32_t buffer) {
    require(check, check->lifetimes[buffer] != UNMADE, "%s b%u before it is made", verb, buffer);
    require(check, check->lifetimes[buffer] != RELEASED, "%s b%u after it is released", verb, buffer);
}

static void require_after(const verifier *check, const fw_step *step, uint32_t earlier, uint32_t buffer) {
    require(check, earlier == FW_NONE || earlier == check->number || has(&step->after, earlier),
            "does not wait for step %u, which uses the memory of b%u before it", earlier, buffer);
}

static void verify_reads(const verifier *check, const fw_step *step) {
    for (const uint32_t *read = step->reads.at; read < step->reads.at + step->reads.count; read++) {
        require_live(check, "reads", *read);
        require(check, has_contents(check, *read), "reads b%u before any step has written it", *read);
        require_after(check, step, check->last_writers[fw_memory_of(check->plan, *read)], *read);
    }
}

static void verify_writes(verifier *check, const fw_step *step) {
    for (const uint32_t *write = step->writes.at; write < step->writes.at + step->writes.count; write++) {
        uint32_t memory = fw_memory_of(check->plan, *write);
        require_live(check, "writes", *write);
        require_after(check, step, check->last_writers[memory], *write);
        require_after(check, step, check->last_users[memory], *write);
        check->is_written[*write] = true;
        check->last_writers[memory] = check->last_users[memory] = check->number;
        if (buffer_at(check, *write)->kind == FW_BUFFER_INPUT) {
            check->input_writer = check->number;
        }
    }
    for (uint32_t n = 0; n < step->reads.count; n++) {
        check->last_users[fw_memory_of(check->plan, step->reads.at[n])] = check->number;
    }
}

static void verify_order(verifier *check, const fw_step *step) {
    bool follows_barrier = check->barrier == FW_NONE;
    for (uint32_t n = 0; n < step->after.count; n++) {
        require(check, step->after.at[n] < check->number, "waits for step %u, which is not an earlier one",
                step->after.at[n]);
        follows_barrier |= step->after.at[n] >= check->barrier;
    }
    const fw_job *job = step->job;
    require(check,
            job->kind != FW_JOB_CALL || !check->schedule->graph->calls.at[job->node->call].is_guard ||
                check->input_writer == FW_NONE,
            "is a guard, but step %u has written to an input by then", check->input_writer);
    require(check, follows_barrier, "does not wait for step %u, which may raise or reveal a size",
            check->barrier);
    check->barrier = fw_is_barrier(check->schedule, job) ? check->number : check->barrier;
}

static void release_buffers(const verifier *check, const fw_step *step) {
    for (const uint32_t *freed = step->freed.at; freed < step->freed.at + step->freed.count; freed++) {
        uint32_t slot = check->plan->buffer_slots[*freed];
        require_live(check, "releases", *freed);
        check->lifetimes[*freed] = RELEASED;
        if (slot != FW_NONE && check->occupants[slot] == *freed) {
            check->occupants[slot] = FW_NONE;
        }
    }
}

static void verify_step(verifier *check, const fw_step *step) {
    verify_lists(check, step);
    if (step->job->kind != FW_JOB_CALL) { // The host's operators take tensors of any device.
        verify_devices(check, step, &step->writes);
    }
    if (step->job->kind != FW_JOB_CALL && step->job->kind != FW_JOB_TRANSFER) {
        verify_devices(check, step, &step->reads);
    }
    make_buffers(check, step);
    verify_reads(check, step);
    verify_writes(check, step);
    verify_order(check, step);
    release_buffers(check, step);
}

static void verify_output(const verifier *check, uint32_t buffer) {
    if (!has(&check->plan->unwritten, buffer)) {
        require(check, check->lifetimes[buffer] != UNMADE, "is b%u, which no step makes", buffer);
        require(check, check->lifetimes[buffer] != RELEASED, "is b%u, which a step has released", buffer);
    }
    require(check, has_contents(check, buffer), "is b%u, which no step writes", buffer);
}

void fw_plan_verify(const fw_plan *plan) {
    const fw_schedule *schedule = plan->schedule;
    const fw_graph *graph = schedule->graph;
    fw_context *scratch = schedule->scratch;
    verifier check = {.plan = plan,
                      .schedule = schedule,
                      .lifetimes = FW_NEW(scratch, lifetime, schedule->buffers.count),
                      .is_written = FW_NEW(scratch, bool, schedule->buffers.count),
                      .occupants = fw_ids_none(scratch, plan->slots.count),
                      .last_writers = fw_ids_none(scratch, fw_memory_count(plan)),
                      .last_users = fw_ids_none(scratch, fw_memory_count(plan)),
                      .barrier = FW_NONE,
                      .input_writer = FW_NONE,
                      .place = "step"};
    for (uint32_t n = 0; n < schedule->buffers.count; n++) {
        check.is_written[n] = schedule->buffers.at[n].kind == FW_BUFFER_INPUT;
        check.lifetimes[n] = check.is_written[n] ? LIVE : UNMADE;
    }
    for (; check.number < plan->steps.count; check.number++) {
        verify_step(&check, &plan->steps.at[check.number]);
    }
    check.place = "output";
    for (check.number = 0; check.number < graph->outputs.count; check.number++) {
        if (graph->outputs.at[check.number].value != FW_NONE) {
            verify_output(&check, schedule->places[graph->outputs.at[check.number].value].buffer);
        }
    }
    fw_scratch_clear(scratch);
}
