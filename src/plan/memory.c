// Decides where each buffer lives. A buffer's lifetime runs from the first step that uses it to the last.
// Temporaries whose lifetimes do not meet share a slot of their device's workspace, whose size the run works
// out from the symbols. A temporary whose size no input gives has memory of its own.
#include "kernel/stages.h"
#include "plan/plan.h"

enum { RECENT_SLOTS = 64 };

// A step that takes over a slot waits for those that have used it. So where steps run side by side, a small
// slot rests for a while.
enum { LARGEST_RESTING = 4 << 20, RESTING_STEPS = 24 };

typedef struct {
    fw_plan *plan;
    uint32_t *first, *last; // The steps that use each buffer.
    fw_ids free_slots;
    bool *is_overwritten; // For each buffer: whether a step stores another over it, which then has its slot.
    bool *is_early; // For each symbol: whether the inputs give it, so that it is known before the first step.
    bool *is_freed; // For each buffer: whether its slot has been.
    bool has_branches;
} planner;

static void note_uses(planner *memory, const fw_ids *buffers, uint32_t step) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        memory->first[buffers->at[n]] = FW_MIN(memory->first[buffers->at[n]], step);
        memory->last[buffers->at[n]] = step;
    }
}

static uint32_t find_commit(const fw_plan *plan) {
    for (uint32_t n = 0; plan->schedule->settings->is_training_step && n < plan->steps.count; n++) {
        const fw_ids *writes = &plan->steps.at[n].writes;
        for (uint32_t i = 0; i < writes->count; i++) {
            if (plan->schedule->buffers.at[writes->at[i]].kind == FW_BUFFER_INPUT) {
                return n;
            }
        }
    }
    return FW_NONE;
}

static void find_lifetimes(planner *memory) {
    fw_plan *plan = memory->plan;
    const fw_schedule *schedule = plan->schedule;
    const fw_graph *graph = schedule->graph;
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_step *step = &plan->steps.at[n];
        note_uses(memory, &step->reads, n);
        note_uses(memory, &step->writes, n);
    }
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        if (graph->outputs.at[n].value != FW_NONE) {
            uint32_t buffer = schedule->places[graph->outputs.at[n].value].buffer;
            memory->last[buffer] = FW_NONE;
            plan->buffer_outputs[buffer] = FW_MIN(plan->buffer_outputs[buffer], n);
        }
    }
    for (uint32_t n = 0; n < schedule->buffers.count; n++) {
        const fw_buffer *buffer = &schedule->buffers.at[n];
        memory->last[n] = buffer->is_journal ? FW_NONE : memory->last[n];
        bool is_ours = buffer->kind == FW_BUFFER_PIN || buffer->kind == FW_BUFFER_TEMPORARY;
        if (is_ours && memory->first[n] != FW_NONE) {
            // No want of memory may stop a training step that has begun to update its weights.
            bool has_own_memory = buffer->kind == FW_BUFFER_PIN ||
                                  !fw_expr_uses_only(schedule->algebra, buffer->elements, memory->is_early);
            memory->first[n] = has_own_memory ? FW_MIN(memory->first[n], plan->commit) : memory->first[n];
            FW_PUSH(schedule->context, plan->steps.at[memory->first[n]].allocated, n);
        } else if (buffer->kind == FW_BUFFER_PIN) {
            FW_PUSH(schedule->context, plan->unwritten, n);
        }
        if (memory->last[n] != FW_NONE) {
            FW_PUSH(schedule->context, plan->steps.at[memory->last[n]].freed, n);
        }
    }
}

static void find_addressed(fw_plan *plan) {
    const fw_schedule *schedule = plan->schedule;
    const fw_graph *graph = schedule->graph;
    plan->is_addressed = FW_NEW(schedule->context, bool, schedule->buffers.count);
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        for (uint32_t i = 0; i < job->reads.count; i++) {
            plan->is_addressed[job->reads.at[i]] |=
                job->kind != FW_JOB_CALL || graph->calls.at[job->node->call].windows[i].is_view;
        }
        if (job->kind != FW_JOB_CALL) {
            plan->is_addressed[job->writes.at[0]] = true;
        }
    }
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        if (graph->outputs.at[n].window.is_view) {
            plan->is_addressed[schedule->places[graph->outputs.at[n].value].buffer] = true;
        }
    }
}

// Takes the free slot that is nearest in size, and of equals the one freed last, which is still in cache.
static uint32_t take_slot(planner *memory, uint32_t device, int64_t bytes) {
    fw_plan *plan = memory->plan;
    fw_ids *free_slots = &memory->free_slots;
    uint32_t best = FW_NONE;
    int64_t least = INT64_MAX;
    for (uint32_t age = 1; age <= FW_MIN(free_slots->count, RECENT_SLOTS); age++) {
        uint32_t n = free_slots->count - age;
        const fw_slot *slot = &plan->slots.at[free_slots->at[n]];
        int64_t misfit = slot->hint >= bytes ? (slot->hint - bytes) / 8 : bytes - slot->hint;
        if (slot->device == device && misfit < least && misfit <= bytes) {
            best = n;
            least = misfit;
        }
    }
    if (best == FW_NONE) {
        FW_PUSH(plan->schedule->context, plan->slots, (fw_slot){.device = device});
        return plan->slots.count - 1;
    }
    uint32_t taken = free_slots->at[best];
    for (free_slots->count--; best < free_slots->count; best++) {
        free_slots->at[best] = free_slots->at[best + 1];
    }
    return taken;
}

// Whether a kernel reads a buffer only at the element that this member of it stores at the same point.
static bool is_read_in_step(fw_algebra *algebra, const fw_group *group, const fw_member *writer,
                            uint32_t buffer) {
    fw_expr address = fw_member_expr(algebra, writer, writer->job->address);
    for (const fw_member *member = group->members.at; member < group->members.at + group->members.count;
         member++) {
        const fw_job *job = member->job;
        for (const fw_part *part = job->parts.at; part < job->parts.at + job->parts.count; part++) {
            if (part->kind == FW_PART_LOAD && part->number == buffer &&
                fw_member_expr(algebra, member, part->expr) != address) {
                return false;
            }
        }
        if (job->writes.at[0] == buffer) {
            return false;
        }
    }
    return true;
}

// An operand that a pointwise kernel is the last to read, and may overwrite with this buffer, or FW_NONE.
static uint32_t operand_to_overwrite(const planner *memory, const fw_step *step, uint32_t number) {
    const fw_schedule *schedule = memory->plan->schedule;
    const fw_buffer *buffer = &schedule->buffers.at[number];
    if (step->kernel == FW_NONE || step->group->columns != FW_NONE ||
        !schedule->settings->traits[buffer->node->device]->overwrites_operands ||
        !fw_is_enabled(schedule->settings, "reuse")) {
        return FW_NONE;
    }
    const fw_member *writer = NULL;
    for (uint32_t n = 0; n < step->group->members.count; n++) {
        const fw_member *member = &step->group->members.at[n];
        if (member->job->writes.at[0] == number) {
            if (writer || member->job->kind != FW_JOB_STORE) {
                return FW_NONE;
            }
            writer = member;
        }
    }
    for (uint32_t n = 0; writer && n < step->freed.count; n++) {
        uint32_t old = step->freed.at[n];
        bool is_alike =
            schedule->buffers.at[old].elements == buffer->elements &&
            fw_dtype_bytes(schedule->buffers.at[old].node->dtype) == fw_dtype_bytes(buffer->node->dtype);
        bool feeds_matmul = !fw_is_generated(step->job) && fw_ids_find(&step->job->reads, old) != FW_NONE;
        if (memory->plan->buffer_slots[old] != FW_NONE && !memory->is_overwritten[old] && is_alike &&
            !feeds_matmul && is_read_in_step(schedule->algebra, step->group, writer, old)) {
            return old;
        }
    }
    return FW_NONE;
}

static void assign_slot(planner *memory, const fw_step *step, uint32_t number) {
    fw_plan *plan = memory->plan;
    const fw_schedule *schedule = plan->schedule;
    const fw_buffer *buffer = &schedule->buffers.at[number];
    if (buffer->kind != FW_BUFFER_TEMPORARY ||
        !fw_expr_uses_only(schedule->algebra, buffer->elements, memory->is_early)) {
        return;
    }
    fw_expr bytes = fw_expr_scale(schedule->algebra, buffer->elements, fw_dtype_bytes(buffer->node->dtype));
    int64_t hint = fw_expr_hint(schedule->algebra, bytes);
    uint32_t old = plan->overwritten[number] = operand_to_overwrite(memory, step, number);
    if (old != FW_NONE) {
        memory->is_overwritten[old] = true;
        plan->buffer_slots[number] = plan->buffer_slots[old];
    } else {
        plan->buffer_slots[number] = take_slot(memory, fw_plan_device_of(plan, buffer->node->device), hint);
    }
    fw_slot *slot = &plan->slots.at[plan->buffer_slots[number]];
    slot->hint = FW_MAX(slot->hint, hint);
    fw_ids_include(schedule->context, &slot->bytes, bytes);
}

// Frees the slots whose buffers end at a step, as far as they are not free yet and need not rest.
static void free_slots_of(planner *memory, const fw_step *step, bool have_rested) {
    const fw_plan *plan = memory->plan;
    for (const uint32_t *buffer = step->freed.at; buffer < step->freed.at + step->freed.count; buffer++) {
        uint32_t slot = plan->buffer_slots[*buffer];
        if (slot == FW_NONE || memory->is_overwritten[*buffer] || memory->is_freed[*buffer]) {
            continue;
        }
        bool rests = memory->has_branches && plan->slots.at[slot].hint <= LARGEST_RESTING &&
                     plan->schedule->buffers.at[*buffer].node->device != FW_CPU;
        // A matmul's operands rest until its last sibling, which could not join it if it stored over them.
        rests |= fw_precedes_sibling(plan, step) && fw_ids_find(&step->reads, *buffer) != FW_NONE;
        if (have_rested || !rests) {
            memory->is_freed[*buffer] = true;
            FW_PUSH(plan->schedule->context, memory->free_slots, slot);
        }
    }
}

void fw_plan_memory(fw_plan *plan) {
    const fw_schedule *schedule = plan->schedule;
    fw_context *context = schedule->context;
    uint32_t count = schedule->buffers.count;
    planner memory = {plan,
                      fw_ids_none(context, count),
                      fw_ids_none(context, count),
                      {0},
                      FW_NEW(context, bool, count),
                      FW_NEW(context, bool, fw_symbol_count(schedule->algebra)),
                      FW_NEW(context, bool, count),
                      fw_has_branches(schedule->settings)};
    for (uint32_t n = 0; n < schedule->graph->bindings.count; n++) {
        memory.is_early[schedule->graph->bindings.at[n].symbol] = true;
    }
    plan->first_steps = memory.first;
    plan->last_steps = memory.last;
    plan->buffer_slots = fw_ids_none(context, count);
    plan->overwritten = fw_ids_none(context, count);
    plan->buffer_outputs = fw_ids_none(context, count);
    plan->commit = find_commit(plan);
    find_lifetimes(&memory);
    find_addressed(plan);
    bool reuses = fw_is_enabled(schedule->settings, "reuse");
    const fw_step *first_sibling = plan->steps.at;
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_step *step = &plan->steps.at[n];
        // A matmul's result comes first if it ends in this step, so that the epilogue can store over it.
        for (int outlives = 0; outlives < 2; outlives++) {
            for (uint32_t i = 0; i < step->allocated.count; i++) {
                if ((memory.last[step->allocated.at[i]] != n) == outlives) {
                    assign_slot(&memory, step, step->allocated.at[i]);
                }
            }
        }
        if (reuses) {
            free_slots_of(&memory, step, false);
        }
        for (; reuses && !fw_precedes_sibling(plan, step) && first_sibling <= step; first_sibling++) {
            free_slots_of(&memory, first_sibling, first_sibling < step);
        }
        if (reuses && n >= RESTING_STEPS) {
            free_slots_of(&memory, step - RESTING_STEPS, true);
        }
    }
}
