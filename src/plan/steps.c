// Makes a step of each group of the schedule, and gathers what each device must compile for them.
#include "plan/plan.h"

uint32_t fw_plan_device_of(fw_plan *plan, fw_device device) {
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        if (plan->devices.at[n].device == device) {
            return n;
        }
    }
    FW_PUSH(plan->schedule->context, plan->devices, (fw_plan_device){.device = device});
    return plan->devices.count - 1;
}

// Kernels that print alike are one kernel, which is what makes a model of many equal layers quick to compile.
static uint32_t share_kernel(fw_context *context, fw_context *scratch, fw_plan_device *device,
                             const fw_kernel *kernel) {
    fw_text text = {.context = scratch};
    fw_kernel_print(&text, kernel);
    uint32_t *number = fw_map_slot(context, &device->known_kernels, text.at, text.count);
    if (*number == FW_NONE) {
        fw_kernel *kept = fw_duplicate(context, kernel, 1, sizeof *kernel);
        kept->name = fw_format(context, "%s", kernel->name);
        FW_MOVE(context, kept->buffers);
        FW_MOVE(context, kept->insts);
        *number = device->workload.kernels.count;
        FW_PUSH(context, device->workload.kernels, kept);
    }
    return *number;
}

static void add_kernel(fw_plan *plan, fw_step *step, uint32_t group) {
    fw_context *context = plan->schedule->context;
    fw_context *scratch = plan->schedule->scratch;
    fw_plan_device *device = &plan->devices.at[step->device];
    fw_schedule briefly = *plan->schedule;
    briefly.context = scratch;
    step->fused = fw_build_kernel(&briefly, group);
    if (briefly.settings->verify) {
        fw_kernel_verify(context, step->fused.kernel);
    }
    step->kernel = share_kernel(context, scratch, device, step->fused.kernel);
    step->fused.kernel = device->workload.kernels.at[step->kernel];
    FW_MOVE(context, step->fused.buffers);
    FW_MOVE(context, step->fused.sizes);
    fw_scratch_clear(scratch);
}

static fw_routine describe_routine(const fw_schedule *schedule, const fw_job *job) {
    const fw_node *node = job->node;
    fw_routine routine = {.op = node->op,
                          .combine = node->combine,
                          .flags = node->flags,
                          .scale = node->scale,
                          .array_count = 1 + node->operand_count};
    for (int n = 0; n < node->window.rank; n++) {
        fw_expr_is_int(schedule->algebra, node->window.at[n], &routine.window[n]);
    }
    for (uint32_t n = 0; n < routine.array_count; n++) {
        const fw_node *tensor = n ? fw_node_of(schedule->graph, node->operands[n - 1]) : node;
        fw_array *array = &routine.arrays[n];
        *array = (fw_array){.dtype = tensor->dtype, .rank = tensor->shape.rank};
        for (int dim = 0; dim < array->rank; dim++) {
            array->sizes[dim] = array->strides[dim] = -1;
            fw_expr_is_int(schedule->algebra, tensor->shape.at[dim], &array->sizes[dim]);
            fw_expr_is_int(schedule->algebra, job->places[n].strides.at[dim], &array->strides[dim]);
        }
    }
    return routine;
}

static void describe_group(const fw_schedule *schedule, const fw_step *step, fw_routine *routine) {
    fw_matmul_group matmuls = fw_matmuls_of(schedule, step->group);
    routine->epilogue = matmuls.epilogue;
    routine->hints = fw_matmul_hints_of(&matmuls);
    routine->kernel = step->fused.kernel;
    for (uint32_t n = 0; n < routine->siblings; n++) {
        uint32_t result = step->group->routines.at[n]->writes.at[0];
        routine->result_buffers[n] = fw_ids_find(&step->fused.buffers, result);
        routine->kept_results |=
            (uint32_t)fw_outlives(schedule, result, (uint32_t)(step->group - schedule->groups.at)) << n;
    }
}

static void describe_rows(const fw_schedule *schedule, const fw_step *step, fw_routine *routine) {
    routine->kernel = step->fused.kernel;
    for (uint32_t n = 0; n < routine->array_count; n++) {
        uint32_t buffer = step->job->places[n].buffer;
        bool is_row = schedule->buffers.at[buffer].kind == FW_BUFFER_ROW;
        routine->row_buffers[n] = is_row ? fw_ids_find(&step->fused.buffers, buffer) : FW_NONE;
    }
}

static void add_routine(fw_plan *plan, fw_step *step) {
    const fw_schedule *schedule = plan->schedule;
    fw_routine routine = describe_routine(schedule, step->job);
    routine.siblings = step->group->routines.count;
    if (fw_is_product(routine.op)) {
        describe_group(schedule, step, &routine);
    } else {
        describe_rows(schedule, step, &routine);
    }
    fw_workload *workload = &plan->devices.at[step->device].workload;
    step->routine = workload->routines.count;
    FW_PUSH(schedule->context, workload->routines, routine);
}

static void include_all(fw_context *context, fw_ids *set, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        fw_ids_include(context, set, buffers->at[n]);
    }
}

// A kernel's uses come from its code and not from its jobs, since many of their values stay in registers.
static void list_uses(fw_context *context, fw_step *step) {
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        include_all(context, &step->reads, &step->group->routines.at[n]->reads);
        include_all(context, &step->writes, &step->group->routines.at[n]->writes);
    }
    if (step->job->inlined.count) { // The routine reads what its kernel does, and rows are no memory.
        return;
    }
    uint32_t matmul_results = step->writes.count; // They come first among the writes.
    for (uint32_t n = 0; step->kernel != FW_NONE && n < step->fused.kernel->insts.count; n++) {
        const fw_inst *inst = &step->fused.kernel->insts.at[n];
        if (inst->kind != FW_INST_LOAD && inst->kind != FW_INST_STORE) {
            continue;
        }
        uint32_t buffer = step->fused.buffers.at[inst->number];
        if (inst->kind == FW_INST_STORE) {
            fw_ids_include(context, &step->writes, buffer);
        }
        bool joins = inst->kind == FW_INST_STORE && inst->op != FW_OP_NONE; // With what the element holds.
        if ((inst->kind == FW_INST_LOAD || joins) && fw_ids_find(&step->writes, buffer) >= matmul_results) {
            fw_ids_include(context, &step->reads, buffer);
        }
    }
}

static void add_step(fw_plan *plan, uint32_t number) {
    const fw_schedule *schedule = plan->schedule;
    const fw_group *group = &schedule->groups.at[number];
    if (!group->routines.count && !group->members.count) {
        return;
    }
    const fw_job *job = group->routines.count ? group->routines.at[0] : group->members.at[0].job;
    fw_step step = {.job = job, .group = group, .kernel = FW_NONE, .fused.origin = FW_NONE};
    uint32_t width = 0;
    if (job->kind == FW_JOB_CALL) {
        const fw_call *call = &schedule->graph->calls.at[job->node->call];
        width = FW_MAX(job->reads.count, FW_MAX(call->sizes.count, call->result_count));
    } else {
        step.device = fw_plan_device_of(plan, job->node->device);
    }
    if (group->members.count) {
        add_kernel(plan, &step, number);
        width = FW_MAX(step.fused.buffers.count, step.fused.sizes.count);
    }
    if (job->kind == FW_JOB_TRANSFER) {
        fw_plan_device_of(plan, schedule->buffers.at[job->reads.at[0]].node->device);
    } else if (job->kind == FW_JOB_ROUTINE) {
        add_routine(plan, &step);
    }
    list_uses(schedule->scratch, &step);
    FW_MOVE(schedule->context, step.reads);
    FW_MOVE(schedule->context, step.writes);
    plan->widest_step = FW_MAX(plan->widest_step, width);
    FW_PUSH(schedule->context, plan->steps, step);
}

fw_plan *fw_plan_graph(const fw_graph *graph, const fw_settings *settings) {
    double start = fw_seconds();
    fw_plan *plan = FW_NEW(graph->context, fw_plan, 1);
    plan->schedule = fw_schedule_graph(graph, settings);
    FW_RESERVE(graph->context, plan->steps, plan->schedule->groups.count);
    for (uint32_t n = 0; n < plan->schedule->groups.count; n++) {
        add_step(plan, n);
    }
    fw_plan_memory(plan);
    fw_plan_dependencies(plan);
    fw_plan_overlaps(plan);
    if (fw_log_stage(settings, "plan", start)) {
        fw_plan_print(settings->log, plan);
    }
    fw_plan_verify_symbols(plan);
    if (settings->verify) {
        fw_plan_verify(plan);
    }
    return plan;
}
