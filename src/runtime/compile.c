// From a graph to a program: it finds the target of each device, runs the passes, makes the plan, and has
// each target compile its share of that.
#include "runtime/compiled.h"

static uint32_t count_quantized(const fw_graph *graph) {
    const bool *live = fw_graph_live(graph);
    uint32_t count = 0;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        count += live[value] && fw_node_of(graph, value)->op == FW_OP_QUANTIZED;
    }
    return count;
}

static void find_targets(const fw_graph *graph, fw_settings *settings, fw_target_finder *find_target,
                         void *state, fw_target *targets[FW_MAX_DEVICES]) {
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        fw_device device = fw_node_of(graph, value)->device;
        if (!targets[device]) {
            targets[device] = find_target(state, graph->context, device);
            settings->traits[device] = &targets[device]->traits;
        }
    }
}

fw_frozen fw_program_freeze(const fw_graph *graph, const bool *is_weight, fw_settings settings,
                            fw_target_finder *find_target, void *state) {
    find_targets(graph, &settings, find_target, state, (fw_target *[FW_MAX_DEVICES]){0});
    return fw_freeze_graph(graph, is_weight, &settings);
}

fw_program *fw_program_compile(const fw_graph *graph, fw_settings settings, fw_target_finder *find_target,
                               void *state) {
    fw_context *context = fw_algebra_context(graph->algebra);
    fw_target *targets[FW_MAX_DEVICES] = {0};
    if (settings.verify) {
        fw_graph_verify(graph);
    }
    find_targets(graph, &settings, find_target, state, targets);
    const fw_settings *kept = fw_duplicate(context, &settings, 1, sizeof settings);
    uint32_t quantized = count_quantized(graph);
    graph = fw_run_passes(graph, kept);
    fw_plan *plan = fw_plan_graph(graph, kept);

    double start = fw_seconds();
    fw_program *program = FW_NEW(context, fw_program, 1);
    *program = (fw_program){plan,
                            FW_NEW(context, fw_loaded, plan->devices.count),
                            fw_symbol_count(graph->algebra),
                            {.steps = plan->steps.count, .quantized_products = quantized, .graph = graph}};
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        fw_target *target = targets[plan->devices.at[n].device];
        fw_workload *workload = &plan->devices.at[n].workload;
        workload->tunes = settings.tunes;
        program->devices[n] = (fw_loaded){target, target->load(target, context, workload), false};
        for (uint32_t i = 0; target->clear && i < workload->kernels.count; i++) {
            program->devices[n].heeds_faults |= workload->kernels.at[i]->heeds_faults;
        }
        program->facts.uses_gpu |= plan->devices.at[n].device != FW_CPU;
        program->facts.warning = workload->warning ? workload->warning : program->facts.warning;
        program->facts.kernels += workload->kernels.count;
        program->facts.cache_hits += workload->cache_hits;
    }
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_job *job = plan->steps.at[n].job;
        if (job->kind == FW_JOB_CALL) {
            FW_PUSH(context, program->facts.calls, graph->calls.at[job->node->call].id);
        }
    }
    fw_log_stage(kept, "code", start);
    return program;
}

const fw_program_facts *fw_program_describe(const fw_program *program) {
    return &program->facts;
}
