#include "runtime/compiled.h"

fw_program *fw_program_compile(const fw_graph *graph, fw_settings settings, fw_target_finder *find_target,
                               void *state) {
    fw_context *context = graph->context;
    fw_target *targets[FW_MAX_DEVICES] = {0};
    if (settings.verify) {
        fw_graph_verify(graph);
    }
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        fw_device device = fw_node_of(graph, value)->device;
        if (!targets[device]) {
            targets[device] = find_target(state, context, device);
            settings.traits[device] = &targets[device]->traits;
        }
    }
    const fw_settings *kept = fw_duplicate(context, &settings, 1, sizeof settings);
    graph = fw_run_passes(graph, kept);
    fw_plan *plan = fw_plan_graph(graph, kept);

    double start = fw_seconds();
    fw_program *program = FW_NEW(context, fw_program, 1);
    *program = (fw_program){plan,
                            FW_NEW(context, fw_loaded, plan->devices.count),
                            fw_symbol_count(graph->algebra),
                            {.steps = plan->steps.count, .graph = graph}};
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        fw_target *target = targets[plan->devices.at[n].device];
        fw_workload *workload = &plan->devices.at[n].workload;
        program->devices[n] = (fw_loaded){target, target->load(target, context, workload)};
        program->facts.kernels += workload->kernels.count;
        program->facts.cache_hits += workload->cache_hits;
    }
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_job *job = plan->steps.at[n].job;
        if (job->kind == FW_JOB_CALL) {
            FW_PUSH(context, program->facts.calls, graph->calls.at[job->node->number].id);
        }
    }
    fw_log_stage(kept, "code", start);
    return program;
}

const fw_program_facts *fw_program_describe(const fw_program *program) {
    return &program->facts;
}
