// Which matmuls become the routine `skinny`, which steps they end up in, and that its kernel is right.
#include "check.h"
#include "gpu.h"
#include "graph/text.h"
#include "plan/plan.h"
#include "random_graph.h"

#include <string.h>

typedef struct {
    const char *dtype;
    int rows, depth, columns;
    const char *weight_strides; // NULL if it is row-major.
    int norm_dim;               // The one that the norm reduces. An RMS norm has 2.
} layer;

// x + ((n @ gate.T) * (n @ up.T)) @ down.T, where n is the norm of x. In the text, T is the type, M the rows,
// K the depth, N the columns, S the strides of two weights, D the norm's dimension and R the shape that it
// leaves.
static const char BLOCK[] =
    "x = input 0 : T[1, M, K]\n gain = input 1 : T[K]\n gate = input 2 : T[N, K] S\n"
    "up = input 3 : T[N, K] S\n down = input 4 : T[K, N]\n"
    "wide = cast(x) : f32[1, M, K]\n squares = mul(wide, wide)\n sum = reduce add(squares) over [D] : f32R\n"
    "length = constant K : f32R\n epsilon = constant 0.25 : f32R\n one = constant 1 : f32R\n"
    "mean = div(sum, length)\n safe = add(mean, epsilon)\n root = sqrt(safe)\n inverse = div(one, root)\n"
    "factor = view(inverse) I : f32[1, M, K]\n unit = mul(wide, factor)\n"
    "g = cast(gain) : f32[K]\n gains = view(g) [i2] : f32[1, M, K]\n scaled = mul(gains, unit)\n"
    "n = narrow(scaled) : T[1, M, K]\n"
    "gt = view(gate) [i2, i1] : T[1, K, N]\n a = matmul(n, gt) : T[1, M, N]\n"
    "ut = view(up) [i2, i1] : T[1, K, N]\n b = matmul(n, ut) : T[1, M, N]\n"
    "wa = cast(a) : f32[1, M, N]\n wb = cast(b) : f32[1, M, N]\n ab = mul(wa, wb)\n"
    "h = narrow(ab) : T[1, M, N]\n dt = view(down) [i2, i1] : T[1, N, K]\n d = matmul(h, dt) : T[1, M, K]\n"
    "wd = cast(d) : f32[1, M, K]\n total = add(wide, wd)\n y = narrow(total) : T[1, M, K]\n"
    "p = pin(y) number 1\n output p\n";

static fw_graph *block_of(fw_context *context, layer l) {
    fw_text text = {.context = context};
    bool is_rms = l.norm_dim == 2;
    for (const char *letter = BLOCK; *letter; letter++) {
        switch (*letter) {
        case 'T': fw_print(&text, "%s", l.dtype); break;
        case 'M': fw_print(&text, "%d", l.rows); break;
        case 'K': fw_print(&text, "%d", l.depth); break;
        case 'N': fw_print(&text, "%d", l.columns); break;
        case 'S': fw_print(&text, "%s", l.weight_strides ? l.weight_strides : ""); break;
        case 'D': fw_print(&text, "%d", l.norm_dim); break;
        case 'R': fw_print(&text, "[1, %d, %d]", is_rms ? l.rows : 1, is_rms ? 1 : l.depth); break;
        case 'I': fw_print(&text, "%s", is_rms ? "[0, i1, 0]" : "[0, 0, i2]"); break;
        default: fw_print(&text, "%c", *letter);
        }
    }
    return fw_graph_parse(context, fw_text_string(&text));
}

// A matmul by a 4-bit weight whose scales are codes themselves.
static fw_graph *quantized_of(fw_context *context, int rows, int depth, int columns, int block) {
    int blocks = (depth * columns - 1) / block + 1;
    return fw_graph_parse(
        context,
        fw_format(
            context,
            "x = input 0 : bf16[1, %d, %d]\n codes = input 1 : u8[%d]\n scales = input 2 : u8[%d]\n"
            "table = input 3 : f32[16]\n of_scales = input 4 : f32[256]\n"
            "factors = input 5 : f32[%d]\n offset = input 6 : f32[1]\n"
            "y = quantized(x, codes, scales, table, of_scales, factors, offset) block %d : bf16[1, %d, %d]\n"
            "p = pin(y)\n output p\n",
            rows, depth, depth * columns / 2, blocks, (blocks - 1) / 256 + 1, block, rows, columns));
}

// Small weights keep every value near 1, so that roundings add up to little.
static fw_scalar draw_scaled(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    if (!fw_is_float(dtype)) {
        return fw_scalar_cast(dtype, FW_I64, (fw_scalar){.integer = (int64_t)(random_bits(random) % 256)});
    }
    return (fw_scalar){.real = draw_ordinary(random, dtype, input, position).real / (input < 2         ? 1
                                                                                     : dtype == FW_F32 ? 8
                                                                                                       : 32)};
}

// Such as "kernel, skinny*2+kernel", for two siblings with an epilogue.
static const char *steps_of(const fw_plan *plan) {
    fw_text text = {.context = plan->schedule->context};
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        uint32_t routines = step->group->routines.count;
        fw_print(&text, "%s%s%s%s", text.count ? ", " : "",
                 routines ? fw_op_describe(step->job->node->op)->name : "kernel", routines > 1 ? "*2" : "",
                 routines && step->group->members.count ? "+kernel" : "");
    }
    return fw_text_string(&text);
}

TEST(a_few_rows_in_a_half_type_take_in_their_norm_and_their_epilogues) {
    static const struct {
        layer layer;
        const char *disabled, *steps;
    } cases[] = {
        {{"bf16", 1, 96, 64, NULL, 2}, NULL, "skinny*2+kernel, skinny+kernel"},
        {{"bf16", 32, 96, 64, NULL, 2}, NULL, "skinny*2+kernel, skinny+kernel"},
        {{"bf16", 32, 32, 64, NULL, 1}, NULL, "kernel, skinny*2+kernel, skinny+kernel"},
        {{"f16", 3, 96, 64, NULL, 2}, NULL, "kernel, skinny*2+kernel, skinny+kernel"},
        {{"bf16", 3, 96, 64, NULL, 2}, "epilogue", "skinny*2, kernel, skinny, kernel"},
        {{"bf16", 3, 96, 64, NULL, 2}, "siblings", "skinny, skinny+kernel, skinny+kernel"},
        {{"bf16", 33, 96, 64, NULL, 2}, NULL, "kernel, matmul*2, kernel, matmul, kernel"},
        {{"bf16", 3, 72, 64, NULL, 2}, NULL, "kernel, matmul*2, kernel, skinny+kernel"},
        {{"bf16", 3, 96, 64, "strides [1, 64]", 2}, NULL, "kernel, matmul*2, kernel, skinny+kernel"},
        {{"bf16", 3, 96, 64, "strides [128, 1]", 2}, NULL, "kernel, matmul*2, kernel, skinny+kernel"},
    };
    fw_traits traits = cuda_traits();
    traits.has_skinny = true;
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        fw_settings settings = {.traits = {&traits}, .disabled = cases[n].disabled, .verify = true};
        const fw_graph *graph = block_of(context, cases[n].layer);
        const fw_graph *passed = fw_run_passes(graph, &settings);
        const char *steps = steps_of(fw_plan_graph(passed, &settings));
        CHECK_THAT(strcmp(steps, cases[n].steps) == 0, "case %zu has the steps \"%s\"", n, steps);
        sample inputs = sample_inputs(graph, NULL, n, draw_scaled);
        const char *difference = dense_difference(
            context, fw_graph_interpret(passed, inputs.elements, inputs.symbols).outputs,
            fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs, TOLERANCE_OF_TYPE);
        CHECK_THAT(!difference, "case %zu: %s", n, difference);
    }
}

TEST(the_kernel_is_right_on_the_gpu) {
    static const layer layers[] = {{"bf16", 1, 544, 96, NULL, 2},
                                   {"bf16", 2, 32, 160, NULL, 2},
                                   {"f16", 7, 160, 32, NULL, 2},
                                   {"bf16", 25, 288, 224, NULL, 2}};
    trial how = gpu_trial();
    how.draw = draw_scaled;
    for (size_t n = 0; n < FW_COUNT(layers); n++) {
        check_graph(block_of(context, layers[n]), how);
    }
    check_graph(quantized_of(context, 1, 1344, 37, 64), how);
    check_graph(quantized_of(context, 2, 96, 19, 256), how);
    check_graph(quantized_of(context, 11, 608, 50, 32), how);
    check_graph(quantized_of(context, 45, 320, 21, 128), how);
}

// These have the most warps and rows, and so the most shared memory.
TEST(the_kernel_compiles_for_each_architecture) {
    static const int architectures[] = {75, 80, 86, 89, 90, 100, 120};
    for (size_t n = 0; n < FW_COUNT(architectures); n++) {
        compile_offline(block_of(context, (layer){n % 2 ? "bf16" : "f16", 32, 2048, 2048, NULL, 2}),
                        architectures[n]);
        compile_offline(quantized_of(context, 32, 8192, 16, 64), architectures[n]);
    }
}
