// The definitions of routines: their text forms, and that interpreter, decomposition and kernel agree.
#include "check.h"
#include "gpu.h"
#include "graph/routine.h"
#include "graph/text.h"
#include "passes/rewrite.h"

#include <string.h>

#define ATTENDED \
    "q = input 0 : f32[2, 4, 3, 8]\n k = input 1 : f32[2, 2, 5, 8]\n v = input 2 : f32[2, 2, 5, 8]\n"
#define MASKED ATTENDED "m = input 3 : bool[2, 4, 3, 5]\n"
#define SCORED                                                                                              \
    "q = input 0 : f32[1, 1, 130, 8]\n k = input 1 : f32[1, 1, 140, 8]\n v = input 2 : f32[1, 1, 140, 8]\n" \
    "a = view(q) [0, 0, i1, i2] : f32[1, 130, 8]\n t = view(k) [0, 0, i2, i1] : f32[1, 8, 140]\n"           \
    "c = matmul(a, t) : f32[1, 130, 140]\n p = view(c) [0, i2, i3] : f32[1, 1, 130, 140]\n s = tanh(p)\n"
#define RECURRENT(gates, width, parts)                                                                      \
    "a = input 0 : f32[3, 9, " #gates ", 5]\n w = input 1 : f32[" #width ", 5]\n b = input 2 : f32[" #width \
    "]\n"                                                                                                   \
    "first = input 3 : f32[9, " #parts ", 5]\n"
#define LEFT "a = input 0 : f32[1, 3, 64]\n"

// The inputs of a graph, and then its one routine as the printer has it.
static const struct {
    const char *inputs, *routine;
} examples[] = {
    {LEFT "b = input 1 : f32[1, 64, 5]\n", "matmul(v0, v1) backward logits : f32[1, 3, 5]"},
    {LEFT "codes = input 1 : i8[320]\n scales = input 2 : f32[5]\n",
     "quantized(v0, v1, v2) block 64 : f32[1, 3, 5]"},
    {"codes = input 0 : i32[64]\n scales = input 1 : f16[16]\n zeros = input 2 : i32[2]\n",
     "dequantize(v0, v1, v2) block 32 format uint4 in_f16 copy 3 : bf16[8, 64]"},
    {LEFT "w = input 1 : f32[5, 64]\n bias = input 2 : f32[5]\n gain = input 3 : f32[64]\n",
     "skinny(v0, v1, v2, v3) block [] biased normed epsilon 0.25 : f32[1, 3, 5]"},
    {LEFT "w = input 1 : f32[4, 64, 5]\n ends = input 2 : i32[4]\n",
     "grouped(v0, v1, v2) backward : f32[1, 3, 5]"},
    {"a = input 0 : f32[1, 5, 6, 2]\n w = input 1 : f32[3, 3, 2, 4]\n",
     "convolve(v0, v1) window [1, 2, 1, 0, 1, 1] : f32[1, 5, 2, 4]"},
    {LEFT, "pack(v0) : f32[1, 3, 64]"},
    {ATTENDED, "attention(v0, v1, v2) scale 0.25 causal : f32[2, 4, 3, 8]"},
    {MASKED, "attention(v0, v1, v2, v3) scale 0.25 : f32[2, 4, 3, 8]"},
    {MASKED, "attention(v0, v1, v2, v3) scale 0.25 causal bare : f32[2, 4, 3, 8]"},
    {MASKED "fill = input 4 : f32[1]\n",
     "attention(v0, v1, v2, v3, v4) scale 0.25 causal bare : f32[2, 4, 3, 8]"},
    {ATTENDED "g = input 3 : f32[2, 4, 3, 8]\n",
     "attention_gradient(v0, v1, v2, v3) scale 0.25 causal : f32[832]"},
    {SCORED, "flex_attention(v0, v1, v2, v6, v7) scale 1 causal : f32[1, 1, 130, 8]"},
    {SCORED "m = input 3 : bool[1, 1, 130, 140]\n full = iota [mod(i2 + 2*i3, 3)] : i64[1, 1, 2, 2]\n"
            "b = cast(full) : i32[1, 1, 2, 2]\n",
     "flex_attention(v0, v1, v2, v6, v7, v8, v10) scale 1 sums : f32[1, 1, 130, 10]"},
    {RECURRENT(1, 5, 1), "recur(v0, v1, v2, v3) tanh : f32[4, 9, 1, 5]"},
    {RECURRENT(1, 5, 1), "recur(v0, v1, v2, v3) relu : f32[4, 9, 1, 5]"},
    {RECURRENT(3, 15, 1), "recur(v0, v1, v2, v3) gru : f32[4, 9, 1, 5]"},
    {RECURRENT(4, 20, 2), "recur(v0, v1, v2, v3) lstm : f32[4, 9, 2, 5]"},
    {"g = input 0 : f32[3, 2, 1, 5]\n f = input 1 : f32[2, 2, 4, 5]\n w = input 2 : f32[15, 5]\n",
     "recur_gradient(v0, v1, v2) : f32[3, 2, 1, 5]"},
    {"g = input 0 : f32[3, 9, 2, 5]\n f = input 1 : f32[2, 9, 6, 5]\n w = input 2 : f32[20, 5]\n",
     "recur_gradient(v0, v1, v2) : f32[3, 9, 2, 5]"},
    {"a = input 0 : f32[3, 11, 5]\nb = input 1 : f32[3, 11, 5]\n", "linear_scan(v0, v1) : f32[3, 11, 5]"},
    {"a = input 0 : i64[3, 7]\n", "scan max(v0) : i64[3, 7]"},
    {"keys = constant 2 : i64[6]\n", "buckets(v0) : i64[10]"},
    {"a = input 0 : f32[3, 7]\n", "argsort(v0) descending : i64[3, 7]"},
    {"a = input 0 : f32[3, 70]\n", "cutoff(v0) count [2] mass 0.75 : i64[3, 1]"},
};

// Its last node is the routine.
static fw_graph *example(fw_context *context, size_t number) {
    fw_text text = {.context = context};
    fw_graph_print(&text, fw_graph_parse(context, examples[number].inputs));
    fw_print(&text, "x = %s\n", examples[number].routine);
    fw_graph *graph = fw_graph_parse(context, fw_text_string(&text));
    fw_graph_verify(graph);
    return graph;
}

TEST(every_routine_has_an_example) {
    bool is_met[FW_OP_COUNT] = {0};
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        const fw_graph *graph = example(context, n);
        is_met[FW_LAST(graph->nodes).op] = true;
    }
    for (fw_op op = 0; op < FW_OP_COUNT; op++) {
        const fw_definition *routine = fw_definition_of(op);
        CHECK_THAT(!fw_is_routine(op) ||
                       (is_met[op] && routine->verify && (routine->interpret || routine->decompose)),
                   "%s lacks an example, or a part of its definition", fw_op_describe(op)->name);
    }
}

TEST(a_routine_prints_as_it_was_read) {
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        fw_text text = {.context = context};
        fw_graph_print(&text, example(context, n));
        CHECK_THAT(strstr(fw_text_string(&text), examples[n].routine), "%s", fw_text_string(&text));
    }
}

TEST(a_decomposition_gives_what_the_interpreter_does) {
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        fw_graph *graph = example(context, n);
        fw_node node = FW_LAST(graph->nodes);
        const fw_definition *routine = fw_definition_of(node.op);
        if (routine->decompose && routine->interpret) {
            add_output(graph, graph->nodes.count - 1);
            add_output(graph, routine->decompose(graph, &node, NULL));
            fw_graph_verify(graph);
            sample inputs = sample_inputs(graph, NULL, n, NULL);
            const fw_dense *both = fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs;
            const char *difference = dense_difference(context, &both[1], &both[0], 1e-5);
            CHECK_THAT(!difference, "%s: %s", examples[n].routine, difference);
        }
    }
}

// The example with its result as the output. NULL if the device has neither a kernel nor a decomposition for
// it, or for a pack, whose elements lie in an order of the target's own.
static fw_graph *runnable(fw_context *context, size_t number, fw_device device) {
    fw_graph *graph = example(context, number);
    fw_op op = FW_LAST(graph->nodes).op;
    add_output(graph, graph->nodes.count - 1);
    return op != FW_OP_PACK && (fw_has_kernel(op, device) || fw_definition_of(op)->decompose) ? graph : NULL;
}

static void check_examples(fw_context *context, trial how) {
    how.tolerance = 1e-4;
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        fw_graph *graph = runnable(context, n, how.gpu ? 1 : FW_CPU);
        if (graph) {
            check_graph(graph, how);
        }
    }
}

TEST(each_runs_on_the_cpu) {
    check_examples(context, (trial){0});
}

TEST(each_runs_on_the_gpu) {
    check_examples(context, gpu_trial());
}

TEST(each_compiles_for_cuda) {
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        fw_graph *graph = runnable(context, n, 1);
        if (graph) {
            compile_offline(graph, 90);
        }
    }
}

static bool covers_only_matmul(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    (void)traits;
    (void)graph;
    return node->op == FW_OP_MATMUL;
}

static void decompose_to_matmuls(void *state) {
    const fw_graph **graph = state;
    *graph =
        fw_decompose_routines(*graph, &(fw_settings){.traits = {&(fw_traits){.covers = covers_only_matmul}}});
}

TEST(an_uncovered_routine_is_decomposed_or_refused) {
    for (size_t n = 0; n < FW_COUNT(examples); n++) {
        fw_context *own = fw_context_new(); // A context that has failed stays failed.
        fw_graph *source = example(own, n);
        fw_op op = FW_LAST(source->nodes).op;
        add_output(source, source->nodes.count - 1);
        const fw_graph *graph = source;
        bool is_done = fw_guard(own, decompose_to_matmuls, (void *)&graph);
        CHECK(is_done == (op == FW_OP_MATMUL || fw_definition_of(op)->decompose));
        CHECK(is_done || fw_context_error(own)->status == FW_ERROR_UNSUPPORTED);
        for (const fw_node *node = graph->nodes.at; is_done && node <= &FW_LAST(graph->nodes); node++) {
            CHECK(!fw_is_routine(node->op) || node->op == FW_OP_MATMUL);
        }
        fw_context_free(own);
    }
}
