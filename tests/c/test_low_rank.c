// Low-rank products that join a matmul. Planning needs only a target's traits, so no GPU is used.
#include "check.h"
#include "gpu.h"
#include "graph/routines/matmul.h"
#include "graph/text.h"
#include "sample.h"

#define OUT "[1, 32, 32]\n"
#define INPUTS                                                                               \
    "x = input 0 : bf16" OUT "w = input 1 : bf16" OUT "v = input 2 : bf16" OUT               \
    "t = input 3 : bf16[1, 32, 8]\n u = input 4 : bf16[1, 8, 32]\n b = input 5 : bf16[32]\n" \
    "s = input 6 : bf16[1, 32, 8]\n"
#define TERM(name, operands) name "0 = matmul(" operands ") : bf16" OUT name " = cast(" name "0) : f32" OUT
#define SUM(name, terms) \
    name "0 = add(" terms ")\n" name "1 = narrow(" name "0) : bf16" OUT name " = cast(" name "1) : f32" OUT
#define TIMES(name, x, by) name "0 = constant " by " : f32" OUT name " = mul(" x ", " name "0)\n"
#define OUTPUT(value) "p" value " = pin(" value ") number 1\n output p" value "\n"

static const struct {
    const char *text;
    int merged, alone; // How many matmuls have a low-rank product, and how many are left without.
} cases[] = {
    {INPUTS TERM("m", "x, w, b") TERM("l", "t, u") TIMES("k", "l", "0.5") SUM("y", "m, k") OUTPUT("y"), 1, 0},
    {INPUTS TERM("l", "t, u") "r = cast(l) : bf16" OUT "k = cast(r) : f32" OUT TERM("m", "x, w")
         SUM("y", "k, m") OUTPUT("y"),
     1, 0},
    // As in the gradient of an input that two layers read.
    {INPUTS TERM("l", "t, u") TERM("m", "x, w") SUM("y", "l, m") TERM("k", "s, u") SUM("z", "y, k")
         TERM("n", "x, v") SUM("o", "z, n") OUTPUT("o"),
     2, 0},
    {INPUTS TERM("m", "x, w") TERM("l", "t, u") SUM("y", "m, l") OUTPUT("y") OUTPUT("l"), 0, 2},
    {INPUTS TERM("m", "x, w") TIMES("k", "m", "2") TERM("l", "t, u") SUM("y", "k, l") OUTPUT("y"), 0, 2},
    {INPUTS TERM("m", "x, w") TERM("l", "t, u, b") SUM("y", "m, l") OUTPUT("y"), 0, 2},
    // The scale is that of a whole sum, of which only a part is shallow.
    {INPUTS TERM("m", "x, w") TERM("l", "t, u") "f = cast(v) : f32" OUT SUM("y", "l, f") TIMES("k", "y", "2")
         SUM("z", "m, k") OUTPUT("z"),
     0, 2},
};

// Sums of these are exact in bfloat16.
static fw_scalar draw_sign(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)dtype, (void)input, (void)position;
    return (fw_scalar){.real = (double)random_between(random, -1, 1)};
}

TEST(a_shallow_term_joins_a_deep_one_wherever_that_keeps_the_sum) {
    fw_traits traits = hopper_traits();
    fw_settings settings = {.traits = {&traits}, .verify = true};
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        const fw_graph *graph = fw_graph_parse(context, cases[n].text);
        const fw_graph *changed = fw_run_passes(graph, &settings);
        int counts[2] = {0};
        for (fw_value value = 0; value < changed->nodes.count; value++) {
            const fw_node *node = fw_node_of(changed, value);
            counts[node->op == FW_OP_MATMUL && node->flags & FW_MATMUL_LOW_RANK] += node->op == FW_OP_MATMUL;
        }
        CHECK_THAT(counts[1] == cases[n].merged && counts[0] == cases[n].alone, "case %zu has %d and %d", n,
                   counts[1], counts[0]);
        sample inputs = sample_inputs(graph, NULL, n, draw_sign);
        const fw_dense *ours = fw_graph_interpret(changed, inputs.elements, inputs.symbols).outputs;
        const fw_dense *theirs = fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs;
        const char *difference = dense_difference(context, ours, theirs, 0);
        CHECK_THAT(!difference, "case %zu: %s", n, difference);
    }
}
