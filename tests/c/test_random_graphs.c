// Generated code, and each stage before it, against the interpreter.
#include "check.h"
#include "cpu/cpu.h"
#include "cuda/routines/routines.h"
#include "gpu.h"
#include "graph/text.h"
#include "random_graph.h"

static void check_with_two_sizes(fw_graph *graph, uint64_t seed, trial how) {
    how.draw = draw_whole;
    how.seed = seed;
    const fw_program *program = check_graph(graph, how);
    how.symbols = random_symbols(graph->context, seed);
    check_program(graph, program, how);
}

static void runs_on_the_cpu(fw_context *context, uint64_t seed) {
    check_with_two_sizes(random_graph(context, seed, true), seed, (trial){.threads = 1 + (int)(seed % 3)});
}

TEST(cpu_code_matches_the_interpreter) {
    for_each_seed(1500, runs_on_the_cpu);
}

static void runs_without_an_optimization(fw_context *context, uint64_t seed) {
    static const char *const names[] = {"inline",   "fuse",  "in_place",
                                        "epilogue", "reuse", "widen_sums,split_reductions"};
    check_with_two_sizes(random_graph(context, seed, true), seed,
                         (trial){.disabled = names[seed % FW_COUNT(names)]});
}

TEST(no_optimization_is_needed_for_a_right_result) {
    for_each_seed(400, runs_without_an_optimization);
}

static void runs_as_scheduled_for_a_gpu(fw_context *context, uint64_t seed) {
    static fw_target *target;
    if (!target) {
        target = fw_cpu_target_new(&(fw_error){0});
        target->traits.small_kernel = 1 << 17;
        target->traits.repeats_work = true;
        target->traits.accepts_group = NULL;
    }
    check_with_two_sizes(random_graph(context, seed, true), seed, (trial){.target = target});
}

TEST(the_choices_that_suit_a_gpu_are_right_on_the_cpu_too) {
    for_each_seed(600, runs_as_scheduled_for_a_gpu);
}

static void runs_on_the_gpu(fw_context *context, uint64_t seed) {
    check_with_two_sizes(random_graph(context, seed, true), seed, gpu_trial());
}

TEST(gpu_code_matches_the_interpreter) {
    gpu_trial();
    for_each_seed(60, runs_on_the_gpu);
}

static void compiles_for_cuda(fw_context *context, uint64_t seed) {
    compile_offline(random_graph(context, seed, true), seed % 2 ? 90 : 75);
}

TEST(nvrtc_accepts_every_kernel) {
    compiles_for_cuda(context, 0);
    for_each_seed(40, compiles_for_cuda);
}

static const char *text_of(const fw_graph *graph) {
    fw_text text = {.context = graph->context};
    fw_graph_print(&text, graph);
    return fw_text_string(&text);
}

static void expect_same_outputs(fw_context *context, const fw_dense *actual, const fw_dense *expected,
                                uint32_t count) {
    for (uint32_t n = 0; n < count; n++) {
        const char *difference = dense_difference(context, &actual[n], &expected[n], TOLERANCE_OF_TYPE);
        CHECK_THAT(!difference, "output %u: %s", n, difference);
    }
}

static void survives_its_text(fw_context *context, uint64_t seed) {
    const fw_graph *graph = random_graph(context, seed, true);
    const fw_graph *parsed = fw_graph_parse(context, text_of(graph));
    fw_graph_verify(parsed);
    sample inputs = sample_inputs(graph, NULL, seed, draw_whole);
    expect_same_outputs(context, fw_graph_interpret(parsed, inputs.elements, inputs.symbols).outputs,
                        fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs,
                        graph->outputs.count);
}

TEST(the_text_form_parses_back_to_the_same_function) {
    for_each_seed(200, survives_its_text);
}

static void check_passes_of_a_gpu(const fw_graph *graph, uint64_t seed) {
    fw_context *context = graph->context;
    fw_traits traits = {.covers = fw_cuda_covers,
                        .parallel_rows = 256,
                        .parallel_elements = 1 << 15,
                        .accepts_group = fw_cuda_accepts_group,
                        .decomposes_matvec = true,
                        .sorts_scatters = true};
    const fw_graph *changed = fw_run_passes(graph, &(fw_settings){.traits = {&traits}, .verify = true});
    changed = fw_graph_parse(context, text_of(changed));
    sample inputs = sample_inputs(graph, NULL, seed, draw_whole);
    expect_same_outputs(context, fw_graph_interpret(changed, inputs.elements, inputs.symbols).outputs,
                        fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs,
                        graph->outputs.count);
}

static void survives_the_passes_of_a_gpu(fw_context *context, uint64_t seed) {
    check_passes_of_a_gpu(random_graph(context, seed, true), seed);
}

TEST(the_passes_of_a_gpu_keep_the_function) {
    for_each_seed(1500, survives_the_passes_of_a_gpu);
}

static void scatters_in_one_order(fw_context *context, uint64_t seed) {
    fw_graph *graph = random_graph(context, seed, true);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        graph->nodes.at[value].device = 1;
    }
    fw_traits traits = {
        .covers = fw_cuda_covers, .parallel_rows = 256, .parallel_elements = 1 << 15, .sorts_scatters = true};
    const fw_graph *changed = fw_run_passes(
        graph, &(fw_settings){.traits = {NULL, &traits}, .verify = true, .is_deterministic = true});
    for (const fw_node *node = changed->nodes.at; node < changed->nodes.at + changed->nodes.count; node++) {
        CHECK(node->op != FW_OP_SCATTER || !node->combine || !fw_is_float(node->dtype) ||
              !fw_colliding_dims(graph->algebra, node,
                                 fw_dims_index(graph->algebra, fw_shape_of(changed, node->operands[1]))));
    }
    changed = fw_graph_parse(context, text_of(changed));
    sample inputs = sample_inputs(graph, random_symbols(context, seed), seed, draw_whole);
    expect_same_outputs(context, fw_graph_interpret(changed, inputs.elements, inputs.symbols).outputs,
                        fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs,
                        graph->outputs.count);
}

TEST(deterministic_mode_keeps_the_function_and_leaves_no_atomics_on_floats) {
    for_each_seed(1000, scatters_in_one_order);
}

TEST(the_rows_of_a_sorted_scatter_may_be_made_in_any_way) {
    static const char *const rows[] = {"view(x, i) [j0, i1] within [6]",
                                       "view(x, i) [j0, 5 - i1] within [6]",
                                       "view(x, k) [i1, j0] within [6]",
                                       "view(x, i, k) [j0, j1] within [6, 6]",
                                       "view(y, k) [i0, j0] within [6]",
                                       "view(y) [299 - i0, i1]",
                                       "view(y) [i0, 2]",
                                       "view(x) [1, i1]"};
    for (size_t n = 0; n < FW_COUNT(rows) * FW_COUNT(rows); n++) {
        const char *text = fw_format(
            context,
            "x = input 0 : f32[6, 6]\n y = input 1 : f32[300, 6]\n e = input 2 : i64[300, 6]\n a = abs(e)\n"
            "six = constant 6 : i64[300, 6]\n k = rem(a, six)\n i = view(k) [i0, 0] : i64[300, 6]\n"
            "d = view(k) [i0, 1] : i64[300, 6]\n u = %s : f32[300, 6]\n v = %s : f32[300, 6]\n m = mul(u, "
            "v)\n"
            "s = scatter add(x, m, d) [j0, i1] within [6] : f32[6, 6]\n p = pin(s) number 1\n output p\n",
            rows[n / FW_COUNT(rows)], rows[n % FW_COUNT(rows)]);
        check_passes_of_a_gpu(fw_graph_parse(context, text), n);
        check_graph_text(context, text, (trial){.seed = n, .draw = draw_whole, .threads = 2});
    }
}

// The first output is the forward half's, and the others are the backward half's.
static void survives_a_split(fw_context *context, uint64_t seed) {
    fw_graph *joint = random_graph(context, seed, false);
    sample inputs = sample_inputs(joint, random_symbols(context, seed), seed, draw_whole);
    fw_outcome whole = fw_graph_interpret(joint, inputs.elements, inputs.symbols);
    fw_partition halves = fw_partition_graph(joint, 1, seed % 3 / 2.0);
    fw_graph_verify(halves.forward);
    fw_graph_verify(halves.backward);
    fw_outcome forward = fw_graph_interpret(halves.forward, inputs.elements, inputs.symbols);
    const void **saved = FW_NEW(context, const void *, halves.backward->inputs.count);
    for (uint32_t n = 0; n < halves.saved.count; n++) {
        saved[halves.sizes.count + n] = forward.outputs[1 + n].data;
    }
    expect_same_outputs(context, forward.outputs, whole.outputs, 1);
    expect_same_outputs(context, fw_graph_interpret(halves.backward, saved, inputs.symbols).outputs,
                        whole.outputs + 1, joint->outputs.count - 1);
}

TEST(the_halves_of_a_split_compute_what_the_joint_graph_does) {
    for_each_seed(400, survives_a_split);
}

static void survives_refusals(fw_context *context, uint64_t seed) {
    fw_graph *graph = random_graph(context, seed, true);
    trial how = {.draw = draw_whole, .seed = seed};
    const fw_program *program = compile_graph(graph, how);
    const char *difference = REFUSED_ALLOCATION;
    for (how.failing_allocation = 1; difference == REFUSED_ALLOCATION; how.failing_allocation++) {
        difference = program_difference(graph, program, how);
    }
    CHECK_THAT(!difference, "%s", difference);
}

TEST(a_run_gives_everything_back_whichever_allocation_fails) {
    for_each_seed(60, survives_refusals);
}

typedef struct {
    fw_context *context;
    uint64_t seed;
} compilation;

static void build_and_compile(void *state) {
    const compilation *work = state;
    fw_graph *graph = random_graph(work->context, work->seed, false);
    compile_graph(fw_partition_graph(graph, 1, 0).backward, (trial){0});
}

static void survives_a_lack_of_memory(fw_context *context, uint64_t seed) {
    (void)context;
    fw_status status = FW_ERROR_MEMORY;
    for (uint64_t allowed = 0; status == FW_ERROR_MEMORY; allowed++) {
        compilation work = {fw_context_new(), seed};
        CHECK(work.context);
        fw_context_limit_allocations(work.context, allowed);
        fw_guard(work.context, build_and_compile, &work);
        status = fw_context_error(work.context)->status;
        fw_context_free(work.context);
    }
    CHECK(status == FW_OK);
}

TEST(a_compilation_reports_whichever_allocation_fails) {
    for_each_seed(4, survives_a_lack_of_memory);
}
