// The routines that only the CPU has, at random sizes and in every layout, against the interpreter.
#include "check.h"
#include "cpu/choose.h"
#include "graph/routines/attention.h"
#include "graph/routines/convolve.h"
#include "graph/routines/matmul.h"
#include "host.h"
#include "random_graph.h"
#include "system.h"

#include <stdlib.h>

static fw_expr between(fw_graph *graph, uint64_t *random, int64_t low, int64_t high) {
    return fw_expr_int(graph->algebra, random_between(random, low, high));
}

static void convolves(fw_context *context, uint64_t seed) {
    static const fw_order layouts[] = {{{0, 1, 2, 3}}, {{3, 2, 0, 1}}, {{3, 0, 1, 2}}};
    static const int64_t most[][3] = {
        {1, 110, 70}, {3, 9, 20}, {90, 1, 1}, {1, 3, 3}, {4, 1, 3}}; // Groups, channels, filters.
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_algebra *algebra = graph->algebra;
    uint64_t random = seed;
    const int64_t *limits = most[seed % FW_COUNT(most)];
    fw_expr groups = between(graph, &random, 1, limits[0]);
    fw_dims weights = FW_DIMS(FW_ONE, FW_ONE, between(graph, &random, 1, limits[1]),
                              fw_expr_mul(algebra, groups, between(graph, &random, 1, limits[2])));
    bool is_winograds = seed % 15 == 0;
    for (int dim = 2; is_winograds && dim < 4; dim++) {
        weights.at[dim] = fw_expr_scale(algebra, between(graph, &random, 2, 3), 16);
    }
    fw_dims image =
        FW_DIMS(between(graph, &random, 1, 2), FW_ONE, FW_ONE, fw_expr_mul(algebra, groups, weights.at[2]));
    fw_node node = {.op = FW_OP_CONVOLVE,
                    .dtype = FW_F32,
                    .shape = fw_dims_with(image, 3, weights.at[3]),
                    .window.rank = FW_WINDOW_FACTS};
    for (int dim = 0; dim < 2; dim++) {
        bool is_plain = is_winograds || seed % 7 < 2;
        int64_t taps = is_plain ? 3 : random_between(&random, 1, 4);
        int64_t stride = is_plain ? 1 : random_between(&random, 1, 3);
        int64_t dilation = is_plain ? 1 : random_between(&random, 1, 2);
        int64_t padding = random_between(&random, 0, 3);
        int64_t reach = (taps - 1) * dilation + 1;
        int64_t size = FW_MAX(reach - 2 * padding, 1) + 12 * is_winograds +
                       random_between(&random, 0, limits[1] > 3 ? 5 : 18);
        weights.at[dim] = fw_expr_int(algebra, taps);
        image.at[1 + dim] = fw_expr_int(algebra, size);
        node.shape.at[1 + dim] = fw_expr_int(algebra, (size + 2 * padding - reach) / stride + 1);
        node.window.at[FW_WINDOW_STRIDE + dim] = fw_expr_int(algebra, stride);
        node.window.at[FW_WINDOW_PADDING + dim] = fw_expr_int(algebra, padding);
        node.window.at[FW_WINDOW_DILATION + dim] = fw_expr_int(algebra, dilation);
    }
    fw_value operands[] = {add_input(graph, FW_F32, image, fw_row_major()),
                           add_input(graph, FW_F32, weights, layouts[(seed + seed / 15) % 3]),
                           add_input(graph, FW_F32, FW_DIMS(weights.at[3]), fw_row_major())};
    if (groups == FW_ONE && random_between(&random, 0, 2) == 0) {
        operands[1] = fw_pack(graph, operands[1]);
        node.flags = FW_PACKED_WEIGHTS;
    }
    node.operands = operands;
    node.operand_count = 2 + seed % 2;
    fw_value result = fw_build(graph, node);
    add_output(graph, fw_unary(graph, FW_OP_NEG, result));
    if (!node.flags) { // The run faults unless its decomposition for other devices gives the same.
        add_output(graph, fw_check(graph, FW_FAULT_VALUE,
                                   fw_binary(graph, FW_OP_EQ, result,
                                             fw_convolve_definition.decompose(graph, &node, NULL)),
                                   result));
        sample inputs = sample_inputs(graph, NULL, seed, draw_whole);
        CHECK(!fw_graph_interpret(graph, inputs.elements, inputs.symbols).faults);
    }
    check_graph(graph, (trial){.seed = seed, .draw = draw_whole, .threads = 1 + (int)(seed % 4)});
}

TEST(convolution) {
    for_each_seed(90, convolves);
}

static void multiplies_by_a_pack(fw_context *context, uint64_t seed) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    uint64_t random = seed;
    fw_expr depth = between(graph, &random, 1, 500);
    fw_value a =
        add_input(graph, FW_F32, FW_DIMS(FW_ONE, between(graph, &random, 1, 9), depth), fw_row_major());
    fw_value b =
        add_input(graph, FW_F32, FW_DIMS(FW_ONE, depth, between(graph, &random, 1, 500)), fw_row_major());
    add_output(graph, fw_matmul(graph, a, fw_pack(graph, b), FW_NONE, FW_PACKED_WEIGHTS));
    check_graph(graph, (trial){.seed = seed, .draw = draw_whole, .threads = 2});
}

TEST(packed_products) {
    for_each_seed(12, multiplies_by_a_pack);
}

// Whole numbers make every order of a sum exact.
static void multiplies_a_few_rows(fw_context *context, uint64_t seed) {
    static const fw_dtype types[] = {FW_F32, FW_BF16, FW_F16};
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    uint64_t random = seed;
    bool is_deep = seed % 5 == 0; // It is then cut to fit a worker's memory.
    fw_expr rows = between(graph, &random, 1, seed % 4 ? 8 : 17);
    fw_expr depth = between(graph, &random, is_deep ? 4000 : 1, is_deep ? 9000 : 400);
    fw_expr columns = between(graph, &random, 1, is_deep ? 40 : 300);
    fw_value a = add_input(graph, types[seed % 3], FW_DIMS(FW_ONE, rows, depth), fw_row_major());
    fw_value b = add_input(graph, types[seed % 3], FW_DIMS(FW_ONE, depth, columns),
                           seed % 7 < 4 ? (fw_order){{0, 2, 1}} : fw_row_major());
    fw_value bias = seed % 2 ? add_input(graph, types[seed % 3], FW_DIMS(columns), fw_row_major()) : FW_NONE;
    add_output(graph, fw_matmul(graph, a, b, bias, 0));
    check_graph(graph, (trial){.seed = seed, .draw = draw_whole, .threads = 3});
}

TEST(thin_products) {
    for_each_seed(60, multiplies_a_few_rows);
    set_variable("FATWOOD_CPU_ISA", "portable");
    for_each_seed(30, multiplies_a_few_rows);
    set_variable("FATWOOD_CPU_ISA", NULL);
}

TEST(a_few_rows_stay_with_fatwood_where_the_processor_multiplies_halves) {
    fw_algebra *algebra = fw_algebra_new(context);
    fw_traits traits = {.library_types = 1U << FW_BF16};
    for (int rows = 16; rows <= 17; rows++) {
        fw_choice choice = {FW_CHOICE_MATMUL, .dtype = FW_BF16, .form_count = 2,
                            .forms = {FW_FORM_PLAIN, FW_FORM_LIBRARY}, .rows = fw_expr_int(algebra, rows)};
        fw_form expected = rows == 16 ? FW_FORM_PLAIN : FW_FORM_LIBRARY;
        CHECK(fw_cpu_choose(&traits, algebra, &choice) == expected);
        choice.kind = FW_CHOICE_ATTENTION;
        choice.attention.queries = fw_expr_int(algebra, rows);
        choice.attention.trains = false;
        CHECK(fw_cpu_choose(&traits, algebra, &choice) == expected);
    }
}

TEST(many_rows_stay_with_fatwood_too_without_onednn) {
    fw_algebra *algebra = fw_algebra_new(context);
    fw_traits traits = {.library_types = 1U << FW_BF16 | 1U << FW_F64, .avoids_libraries = true};
    fw_choice choice = {FW_CHOICE_MATMUL, .dtype = FW_BF16, .form_count = 2,
                        .forms = {FW_FORM_PLAIN, FW_FORM_LIBRARY}, .rows = fw_expr_int(algebra, 512)};
    CHECK(fw_cpu_choose(&traits, algebra, &choice) == FW_FORM_PLAIN);
    choice.dtype = FW_F64;
    CHECK(fw_cpu_choose(&traits, algebra, &choice) == FW_FORM_LIBRARY);
}

static void attends_backward(fw_context *context, uint64_t seed) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    uint64_t random = seed;
    fw_expr groups = between(graph, &random, 1, 2);
    fw_dims queries = FW_DIMS(between(graph, &random, 1, 2),
                              fw_expr_scale(graph->algebra, groups, random_between(&random, 1, 2)),
                              between(graph, &random, 1, seed % 3 ? 9 : 130), between(graph, &random, 1, 9));
    fw_dims keys =
        FW_DIMS(queries.at[0], groups, between(graph, &random, 1, seed % 3 == 1 ? 230 : 20), queries.at[3]);
    fw_expr width = between(graph, &random, 1, 9);
    fw_value operands[] = {add_input(graph, FW_F32, queries, (fw_order){{0, 2, 1, 3}}),
                           add_input(graph, FW_F32, keys, fw_row_major()),
                           add_input(graph, FW_F32, fw_dims_with(keys, 3, width), fw_row_major()),
                           add_input(graph, FW_F32, fw_dims_with(queries, 3, width), fw_row_major()),
                           seed % 4 < 2 ? FW_NONE
                                        : add_input(graph, seed % 2 ? FW_BOOL : FW_F32,
                                                    fw_dims_with(queries, 3, keys.at[2]), fw_row_major())};
    fw_value gradients[3];
    fw_attention_gradients(graph, operands, 0.3, seed % 4 == 1 ? FW_ATTENTION_CAUSAL : 0, gradients);
    for (int n = 0; n < 3; n++) {
        add_output(graph, gradients[n]);
    }
    check_graph(graph, (trial){.seed = seed, .tolerance = 2e-4, .threads = 3});
}

TEST(the_gradients_of_attention) {
    for_each_seed(24, attends_backward);
}
