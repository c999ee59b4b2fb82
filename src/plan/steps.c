#include "plan/plan.h"

#include <string.h>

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
    fw_routine routine = {
        node->op, node->combine, node->flags, node->scalar.real, 1 + node->operand_count, {{0}}, {0}};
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

// Whether a kernel can run on each tile of the matmul before it, as soon as that tile is done.
static bool is_epilogue(const fw_schedule *schedule, const fw_step *before, const fw_group *group,
                        const fw_fused *fused) {
    fw_algebra *algebra = schedule->algebra;
    const fw_job *matmul = before->job;
    if (matmul->kind != FW_JOB_ROUTINE || !fw_is_product(matmul->node->op) || before->kernel != FW_NONE ||
        !schedule->settings->traits[matmul->node->device]->takes_epilogues ||
        !fw_is_enabled(schedule->settings, "epilogue")) {
        return false;
    }
    fw_dims shape = matmul->node->shape;
    fw_dims index = fw_unflatten(algebra, group->position, shape, fw_row_major());
    uint32_t result = matmul->writes.at[0];
    bool fits = group->columns == FW_NONE && fused->is_in_order &&
                group->rows == fw_dims_product(algebra, shape) &&
                fw_address(algebra, index, matmul->places[0].strides) == group->position &&
                fw_ids_find(&fused->buffers, result) != FW_NONE;
    for (uint32_t n = 0; fits && n < group->members.count; n++) {
        const fw_member *member = &group->members.at[n];
        const fw_job *job = member->job;
        fits = job->kind == FW_JOB_STORE && job->writes.at[0] != result &&
               fw_ids_find(&matmul->reads, job->writes.at[0]) == FW_NONE;
        for (uint32_t i = 0; fits && i < job->parts.count; i++) {
            const fw_part *part = &job->parts.at[i];
            fits = part->kind != FW_PART_LOAD || part->number != result ||
                   fw_expr_substitute(algebra, part->expr, member->index.at, (uint32_t)member->index.rank) ==
                       group->position;
        }
    }
    return fits;
}

// Makes a kernel the epilogue of the last product, which may move past a few kernels that do not concern it.
static void take_product(fw_plan *plan, fw_step *step, const fw_group *group) {
    enum { REACH = 4 };
    fw_step *end = plan->steps.at + plan->steps.count;
    fw_step *later = end;
    while (later > plan->steps.at && end - later < REACH && fw_is_generated(later[-1].job)) {
        later--;
    }
    if (later == plan->steps.at || !is_epilogue(plan->schedule, later - 1, group, &step->fused)) {
        return;
    }
    const fw_job *product = later[-1].job;
    for (const fw_step *between = later; between < end; between++) {
        for (uint32_t n = 0; n < between->fused.buffers.count; n++) {
            uint32_t buffer = between->fused.buffers.at[n];
            if (buffer == product->writes.at[0] || (between->fused.kernel->buffers.at[n].is_written &&
                                                    fw_ids_find(&product->reads, buffer) != FW_NONE)) {
                return;
            }
        }
    }
    step->job = product;
    step->routine = later[-1].routine;
    memmove(later - 1, later, (size_t)(end - later) * sizeof *later);
    plan->steps.count--;
}

static void add_step(fw_plan *plan, uint32_t number) {
    const fw_schedule *schedule = plan->schedule;
    fw_context *context = schedule->context;
    const fw_group *group = &schedule->groups.at[number];
    const fw_job *job = group->members.at[0].job;
    fw_step step = {.job = job, .group = group, .kernel = FW_NONE, .fused.origin = FW_NONE};
    uint32_t width = job->reads.count;
    if (job->kind == FW_JOB_CALL) {
        const fw_call *call = &schedule->graph->calls.at[job->node->call];
        width = FW_MAX(width, FW_MAX(call->sizes.count, call->result_count));
    } else {
        step.device = fw_plan_device_of(plan, job->node->device);
    }
    if (job->kind == FW_JOB_TRANSFER) {
        fw_plan_device_of(plan, schedule->buffers.at[job->reads.at[0]].node->device);
    } else if (job->kind == FW_JOB_ROUTINE) {
        fw_workload *workload = &plan->devices.at[step.device].workload;
        step.routine = workload->routines.count;
        step.siblings = group->members.count > 1 ? group : NULL;
        for (uint32_t n = 0; n < group->members.count; n++) {
            FW_PUSH(context, workload->routines, describe_routine(schedule, group->members.at[n].job));
        }
    } else if (fw_is_generated(job)) {
        add_kernel(plan, &step, number);
        width = FW_MAX(step.fused.buffers.count, step.fused.sizes.count);
        take_product(plan, &step, group);
    }
    plan->widest_step = FW_MAX(plan->widest_step, width);
    FW_PUSH(context, plan->steps, step);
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
    if (fw_log_stage(settings, "plan", start)) {
        fw_plan_print(settings->log, plan);
    }
    fw_plan_verify(plan);
    return plan;
}

static void print_buffers(fw_text *text, const char *label, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        fw_print(text, "%s b%u", n ? "" : label, buffers->at[n]);
    }
}

// In bytes, of those that the plan makes.
static int64_t largest_buffer(const fw_plan *plan) {
    int64_t largest = 0;
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        for (uint32_t n = 0; n < step->allocated.count; n++) {
            const fw_buffer *buffer = &plan->schedule->buffers.at[step->allocated.at[n]];
            largest = FW_MAX(largest, fw_expr_hint(plan->schedule->algebra, buffer->elements) *
                                          fw_dtype_bytes(buffer->node->dtype));
        }
    }
    return largest;
}

void fw_plan_print(fw_text *text, const fw_plan *plan) {
    const fw_graph *graph = plan->schedule->graph;
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        const fw_workload *workload = &plan->devices.at[n].workload;
        for (uint32_t k = 0; k < workload->kernels.count; k++) {
            fw_print(text, "kernel %u %s\n", k, workload->kernels.at[k]->name);
            fw_kernel_print(text, workload->kernels.at[k]);
        }
    }
    int64_t workspace = 0;
    for (uint32_t n = 0; n < plan->slots.count; n++) {
        workspace += plan->slots.at[n].hint;
    }
    fw_print(text, "workspace: %lld\n", (long long)workspace);
    fw_print(text, "largest buffer: %lld\n", (long long)largest_buffer(plan));
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_step *step = &plan->steps.at[n];
        const fw_node *node = step->job->node;
        fw_print(text, "step %u:", n);
        if (!fw_is_generated(step->job)) {
            bool is_named = node->op == FW_OP_CALL && node->origin != FW_NONE;
            fw_print(text, " %s ",
                     is_named ? graph->origins.at[node->origin].name : fw_op_describe(node->op)->name);
            fw_dims_print(text, graph->algebra, node->shape);
            if (step->siblings) {
                fw_print(text, " and %u more", step->siblings->members.count - 1);
            }
            print_buffers(text, " reads", &step->job->reads);
            print_buffers(text, " writes", &step->job->writes);
        }
        if (step->kernel != FW_NONE) {
            fw_print(text, " kernel %u %s ", step->kernel, step->fused.kernel->name);
            fw_dims_print(text, graph->algebra, step->fused.extents);
            print_buffers(text, " on", &step->fused.buffers);
        }
        fw_print(text, "\n");
    }
}
