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
            fw_traits *traits =
                fw_duplicate(fw_algebra_context(graph->algebra), &targets[device]->traits, 1, sizeof *traits);
            traits->tensor_cores =
                fw_is_enabled(settings, "tiled") ? traits->tensor_cores : FW_NO_TENSOR_CORES;
            traits->avoids_libraries = !fw_is_enabled(settings, device == FW_CPU ? "onednn" : "cublas");
            settings->traits[device] = traits;
        }
    }
}

fw_frozen fw_program_freeze(const fw_graph *graph, const bool *is_weight, fw_settings settings,
                            fw_target_finder *find_target, void *state) {
    find_targets(graph, &settings, find_target, state, (fw_target *[FW_MAX_DEVICES]){0});
    return fw_freeze_graph(fw_select_fixed_forms(graph, &settings), is_weight, &settings);
}

fw_partition fw_program_partition(const fw_graph *joint, uint32_t forward_output_count, fw_settings settings,
                                  fw_target_finder *find_target, void *state) {
    find_targets(joint, &settings, find_target, state, (fw_target *[FW_MAX_DEVICES]){0});
    joint = fw_mark_compared(fw_select_fixed_forms(joint, &settings), &settings);
    return fw_partition_graph(joint, forward_output_count, settings.spared_memory);
}

// The last pass comes first, which leaves the nodes before it in their order.
const fw_graph *fw_program_recompute(const fw_graph *step, fw_ids passes, fw_settings settings,
                                     fw_target_finder *find_target, void *state) {
    find_targets(step, &settings, find_target, state, (fw_target *[FW_MAX_DEVICES]){0});
    step = fw_mark_compared(fw_select_fixed_forms(step, &settings), &settings);
    step = fw_chunk_logits_with_gradients(step, &settings);
    for (uint32_t n = passes.count; n-- > 0;) {
        step = fw_recompute_in_pass(step, passes.at[n], settings.spared_memory);
    }
    return step;
}

static int64_t *current_hints(fw_algebra *algebra) {
    int64_t *hints = FW_NEW(fw_algebra_context(algebra), int64_t, fw_symbol_count(algebra) + 1);
    for (uint32_t n = 0; n < fw_symbol_count(algebra); n++) {
        hints[n] = fw_expr_hint(algebra, fw_symbol_expr(algebra, n));
    }
    return hints;
}

// A size that depends on data is not known when a run starts, so a choice that rests on one stands.
static void take_conditions(fw_program *program, const fw_graph *source) {
    fw_context *context = fw_algebra_context(source->algebra);
    const fw_ids *noted = fw_size_conditions(source->algebra);
    bool *is_bound = FW_NEW(context, bool, program->symbol_count + 1);
    for (uint32_t n = 0; n < source->bindings.count; n++) {
        is_bound[source->bindings.at[n].symbol] = true;
    }
    for (uint32_t n = 0; n < noted->count; n++) {
        if (fw_expr_uses_only(source->algebra, noted->at[n], is_bound)) {
            fw_ids_include(context, &program->conditions, noted->at[n]);
        }
    }
    program->facts.has_variants = program->conditions.count;
    if (program->facts.has_variants) {
        program->source = source->context == context ? source : fw_graph_keep(context, source);
    }
}

fw_program *fw_program_compile(const fw_graph *graph, fw_settings settings, fw_target_finder *find_target,
                               void *state) {
    fw_context *context = fw_algebra_context(graph->algebra);
    fw_target *targets[FW_MAX_DEVICES] = {0};
    const fw_graph *source = graph;
    fw_size_conditions(graph->algebra)->count = 0;
    find_targets(graph, &settings, find_target, state, targets);
    const fw_settings *kept = fw_duplicate(context, &settings, 1, sizeof settings);
    uint32_t quantized = count_quantized(graph);
    graph = fw_run_passes(graph, kept);
    fw_plan *plan = fw_plan_graph(graph, kept);

    double start = fw_seconds();
    fw_program *program = FW_NEW(context, fw_program, 1);
    *program =
        (fw_program){.plan = plan,
                     .devices = FW_NEW(context, fw_loaded, plan->devices.count),
                     .symbol_count = fw_symbol_count(graph->algebra),
                     .facts = {.steps = plan->steps.count, .quantized_products = quantized, .graph = graph},
                     .hints = current_hints(graph->algebra),
                     .settings = kept};
    take_conditions(program, source);
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        fw_target *target = targets[plan->devices.at[n].device];
        fw_workload *workload = &plan->devices.at[n].workload;
        workload->traits = settings.traits[plan->devices.at[n].device];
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

bool fw_program_suits(const fw_program *program, const int64_t *symbols) {
    for (uint32_t n = 0; n < program->conditions.count; n++) {
        if (fw_expr_evaluate(program->source->algebra, program->conditions.at[n], symbols, NULL) < 0) {
            return false;
        }
    }
    return true;
}

fw_program *fw_program_compile_variant(const fw_program *program, const int64_t *symbols,
                                       fw_target_finder *find_target, void *state) {
    const fw_graph *source = program->source;
    int64_t *hints = fw_duplicate(source->context, program->hints, program->symbol_count + 1, sizeof *hints);
    for (uint32_t n = 0; n < source->bindings.count; n++) {
        hints[source->bindings.at[n].symbol] = symbols[source->bindings.at[n].symbol];
    }
    fw_set_hints(source->algebra, hints);
    return fw_program_compile(source, *program->settings, find_target, state);
}

const fw_program_facts *fw_program_describe(const fw_program *program) {
    return &program->facts;
}
