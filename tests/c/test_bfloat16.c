// Whole plans whose products are tall enough for a micro-kernel of bfloat16, against the interpreter. Where
// the processor has none, they test the widening to float32. `make test-bochs` runs them with AMX.
#include "check.h"
#include "cpu/processor.h"
#include "graph/routines/matmul.h"
#include "graph/text.h"
#include "host.h"
#include "random_graph.h"

#include <stdio.h>

static int between(uint64_t *random, int low, int high) {
    return (int)random_between(random, low, high);
}

// Whole numbers make every order of a sum exact. One size in turn is more than a block has.
static void multiplies(fw_context *context, uint64_t seed) {
    static const fw_order layouts[] = {{{0, 1, 2}}, {{0, 2, 1}}};
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    uint64_t random = seed;
    fw_expr batch = fw_expr_int(graph->algebra, between(&random, 1, 2));
    fw_expr rows =
        fw_expr_int(graph->algebra, between(&random, 17, 50) + (seed % 3 == 0 ? FW_BLOCK_ROWS : 0));
    fw_expr depth = fw_expr_int(graph->algebra, between(&random, 16, 40) + (seed % 3 == 1 ? 800 : 0));
    fw_expr columns =
        fw_expr_int(graph->algebra, between(&random, 2, 20) + (seed % 3 == 2 ? FW_BLOCK_COLUMNS : 0));
    fw_value a = add_input(graph, FW_BF16, FW_DIMS(batch, rows, depth), layouts[seed % 2]);
    fw_value b = add_input(graph, FW_BF16, FW_DIMS(batch, depth, columns), layouts[seed / 2 % 2]);
    fw_value bias = seed % 5 < 3 ? add_input(graph, FW_BF16, FW_DIMS(columns), fw_row_major()) : FW_NONE;
    add_output(graph, fw_unary(graph, FW_OP_NEG, fw_cast(graph, fw_matmul(graph, a, b, bias, 0), FW_F32)));
    check_graph(graph, (trial){.seed = seed, .draw = draw_whole});
}

TEST(matmul) {
    for_each_seed(12, multiplies);
}

// Every second byte is kept small, since it may be the top of a scale.
static fw_scalar draw_moderate(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    return dtype == FW_U8
               ? (fw_scalar){.integer = (int64_t)(random_bits(random) & (position % 2 ? 0x2f : 0xff))}
               : draw_ordinary(random, dtype, input, position);
}

// A deep panel is decoded in two parts.
static void multiplies_codes(fw_context *context, uint64_t seed) {
    uint64_t random = seed;
    bool is_untransposed = seed % 2;
    int rows = between(&random, 17, 35);
    int depth = is_untransposed ? between(&random, 16, 40) : 32 * between(&random, 1, 2);
    int columns = is_untransposed ? 32 * between(&random, 1, 3) : between(&random, 1, 70);
    depth += seed % 3 == 0 ? FW_PANEL_DEPTH : 0;
    const char *source = fw_format(context,
                                   "x = input 0 : bf16[1, %d, %d]\n codes = input 1 : u8[%d]\n"
                                   "y = quantized(x, codes) block 32 %s format q4_0 : bf16[1, %d, %d]\n"
                                   "p = pin(y)\n output p\n",
                                   rows, depth, depth * columns / 32 * 18,
                                   is_untransposed ? "untransposed" : "", rows, columns);
    check_graph_text(context, source, (trial){.seed = seed, .draw = draw_moderate});
}

TEST(quantized_weights) {
    for_each_seed(6, multiplies_codes);
}

static void attends(fw_context *context, uint64_t seed) {
    uint64_t random = seed;
    int queries = between(&random, 17, 40);
    int keys = between(&random, 1, 50) + (seed % 3 == 2 ? 384 : 0);
    int key_width = between(&random, 16, 35);
    int width = between(&random, 1, 35);
    const char *source = fw_format(
        context,
        "q = input 0 : bf16[1, 2, %d, %d]\n k = input 1 : bf16[1, 1, %d, %d]\n"
        "v = input 2 : bf16[1, 1, %d, %d]\n y = attention(q, k, v) scale 0.25 %s : bf16[1, 2, %d, %d]\n"
        "p = pin(y)\n output p\n",
        queries, key_width, keys, key_width, keys, width, seed % 2 ? "causal" : "", queries, width);
    check_graph_text(context, source, (trial){.seed = seed});
}

TEST(attention) {
    for_each_seed(6, attends);
}

static fw_scalar draw_subnormal(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)random;
    (void)dtype;
    (void)position;
    return (fw_scalar){.real = input ? 0x1p127 : 0x1p-127};
}

// The interpreter keeps subnormals and those instructions do not, which shows whether a plan has used them.
TEST(a_plan_takes_the_row_that_it_may) {
    fw_instruction_set set;
    CHECK(fw_choose_instruction_set(&set));
    fw_graph *graph = fw_graph_parse(context, "a = input 0 : bf16[1, 17, 16]\n b = input 1 : bf16[1, 16, 8]\n"
                                              "y = matmul(a, b) : bf16[1, 17, 8]\n p = pin(y)\n output p\n");
    trial how = {.draw = draw_subnormal};
    bool flushes = program_difference(graph, compile_graph(graph, how), how);
    const fw_microkernel *kernel = set.simd.tilings[FW_BF16].kernel;
    CHECK(flushes == (kernel && fw_request_microkernel(kernel)));
    printf("plans take %s\n", flushes ? kernel->name : "float32");
}
