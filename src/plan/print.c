// The plan as FATWOOD_DUMP shows it: the loop IR of each kernel, and then a line for each step.
#include "plan/plan.h"

static void print_list(fw_text *text, const char *label, const char *prefix, const fw_ids *ids) {
    for (uint32_t n = 0; n < ids->count; n++) {
        fw_print(text, "%s %s%u", n ? "" : label, prefix, ids->at[n]);
    }
}

static void print_step(fw_text *text, const fw_plan *plan, const fw_step *step) {
    const fw_graph *graph = plan->schedule->graph;
    const fw_node *node = step->job->node;
    if (step->group->routines.count) {
        bool is_named = node->op == FW_OP_CALL && node->origin != FW_NONE;
        fw_print(text, " %s ",
                 is_named ? graph->origins.at[node->origin].name : fw_op_describe(node->op)->name);
        fw_dims_print(text, graph->algebra, node->shape);
    }
    if (step->group->routines.count > 1) {
        fw_print(text, " and %u more", step->group->routines.count - 1);
    }
    if (step->kernel != FW_NONE) {
        fw_print(text, "%s kernel %u %s ", step->group->routines.count ? " with" : "", step->kernel,
                 step->fused.kernel->name);
        fw_dims_print(text, graph->algebra, step->fused.extents);
        print_list(text, " on", "b", &step->fused.buffers);
    }
    print_list(text, ", reads", "b", &step->reads);
    print_list(text, ", writes", "b", &step->writes);
    for (uint32_t n = 0; n < step->allocated.count; n++) {
        uint32_t buffer = step->allocated.at[n];
        if (plan->overwritten[buffer] != FW_NONE) {
            fw_print(text, ", stores b%u over b%u", buffer, plan->overwritten[buffer]);
        }
    }
    print_list(text, ", after", "", &step->after);
    if (step->job->kind == FW_JOB_ROUTINE &&
        plan->devices.at[step->device].workload.routines.at[step->routine].joins_previous) {
        fw_print(text, ", joins the step before");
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
        fw_print(text, "step %u:", n);
        print_step(text, plan, &plan->steps.at[n]);
        fw_print(text, "\n");
    }
}
