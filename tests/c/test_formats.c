// Weights in the formats of graph/formats.h: that each kernel follows the interpreter, and that a proof of
// equality is not found where there is none.
#include "check.h"
#include "cuda/device.h"
#include "gpu.h"
#include "graph/equivalence.h"
#include "graph/formats.h"
#include "graph/text.h"

#include "random_graph.h"
#include "runtime/compiled.h"

#include <string.h>

typedef struct {
    fw_format_number format;
    const char *dtype, *arithmetic, *scale_dtype;
    int rows, weight_rows, weight_columns, group;
    int parts; // Of a format whose blocks hold no scales: 1 to 3.
    bool is_untransposed, is_gated;
} product;

static int print_product(fw_text *text, product p, char name, int input) {
    const fw_block_format *format = &fw_block_formats[p.format];
    bool is_tiled = format->kind == FW_TILED_INTEGERS;
    int elements = p.weight_rows * p.weight_columns;
    int group = format->group ? format->group : p.group;
    int count = format->group ? 1 : is_tiled ? 2 : FW_MIN(p.parts, format->kind == FW_PLAIN_E4M3 ? 2 : 3);
    const struct {
        const char *dtype;
        int length;
    } parts[] = {{is_tiled ? "i32" : "u8", elements / format->elements * format->bytes / (is_tiled ? 4 : 1)},
                 {p.scale_dtype, (1 + is_tiled) * elements / group},
                 {format->codes.flip ? "i8" : "i32",
                  elements / group / (format->codes.flip ? 1 : 32 / format->codes.low.bits)}};
    fw_text operands = {.context = text->context};
    for (int n = 0; n < count; n++) {
        fw_print(text, "%c%d = input %d : %s[%d]\n", name, n, input + n, parts[n].dtype, parts[n].length);
        fw_print(&operands, ", %c%d", name, n);
    }
    fw_print(text, "%c = quantized(x%s) block %d %s format %s %s : %s[1, %d, %d]\n", name,
             fw_text_string(&operands), group, p.is_untransposed ? "untransposed" : "",
             fw_format_names[p.format], p.arithmetic, p.dtype, p.rows,
             p.is_untransposed ? p.weight_columns : p.weight_rows);
    return input + count;
}

static fw_graph *graph_of(fw_context *context, product p) {
    fw_text text = {.context = context};
    fw_print(&text, "x = input 0 : %s[1, %d, %d]\n", p.dtype, p.rows,
             p.is_untransposed ? p.weight_rows : p.weight_columns);
    int input = print_product(&text, p, 'a', 1);
    if (p.is_gated) {
        print_product(&text, p, 'b', input);
        const char *shape =
            fw_format(context, "[1, %d, %d]", p.rows, p.is_untransposed ? p.weight_columns : p.weight_rows);
        fw_print(&text, "u = cast(a) : f32%s\n v = cast(b) : f32%s\n uv = max(u, v)\n y = cast(uv) : %s%s\n",
                 shape, shape, p.dtype, shape);
    }
    fw_print(&text, "p = pin(%s) number 1\n output p\n", p.is_gated ? "y" : "a");
    return fw_graph_parse(context, fw_text_string(&text));
}

// An odd byte may be the top of a float16, and any byte a float8, so both are kept small.
static fw_scalar draw_moderate(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    if (fw_is_float(dtype)) {
        return (fw_scalar){.real = draw_ordinary(random, dtype, input, position).real / (input ? 128 : 64)};
    }
    uint64_t bits = random_bits(random);
    bits &= dtype != FW_U8 ? UINT32_MAX : position % 2 ? 0x8f : 0xfe;
    return fw_scalar_cast(dtype, FW_I64, (fw_scalar){.integer = (int64_t)bits});
}

static product random_product(uint64_t seed, int most_rows) {
    static const char *const dtypes[] = {"f32", "f16", "bf16"};
    static const char *const arithmetic[] = {"", "in_f16", "in_bf16"};
    product p = {.format = (fw_format_number)(1 + seed % (FW_FORMAT_COUNT - 1))};
    const fw_block_format *format = &fw_block_formats[p.format];
    p.dtype = dtypes[random_bits(&seed) % 3];
    p.scale_dtype = dtypes[random_bits(&seed) % 3];
    p.arithmetic = arithmetic[random_bits(&seed) % (format->group ? 2 : 3)];
    p.is_untransposed = random_bits(&seed) % 3 == 0;
    p.is_gated = random_bits(&seed) % 2;
    p.parts = (int)random_between(&seed, 1, 4);
    p.rows = (int)random_between(&seed, 1,
                                 random_bits(&seed) % 2   ? 4
                                 : random_bits(&seed) % 2 ? 20
                                                          : most_rows);
    p.weight_rows = format->group ? (int)random_between(&seed, 1, 50) : 8 * (int)random_between(&seed, 1, 6);
    p.group = 16 << random_between(&seed, 0, 3);
    int unit = FW_MAX(format->elements, p.group);
    p.weight_columns = unit * (int)random_between(&seed, 1, 600 / unit);
    return p;
}

static void check_on_the_cpu(fw_context *context, uint64_t seed) {
    product p = random_product(seed, 30);
    if (seed % 8 == 0) { // A whole panel of rows and many columns, for which the transpose is computed.
        p.rows = 16;
        p.weight_rows = 56;
    }
    check_graph(graph_of(context, p), (trial){.seed = seed, .draw = draw_moderate});
}

static void check_on_the_gpu(fw_context *context, uint64_t seed) {
    static const char *const disabled[] = {"", "find_skinny", "tiled", "cublas"};
    trial how = gpu_trial();
    how.disabled = disabled[seed % FW_COUNT(disabled)];
    how.draw = draw_moderate;
    check_graph(graph_of(context, random_product(seed, 200)), how);
}

TEST(random_cases_are_right_on_the_cpu) {
    for_each_seed(3 * FW_FORMAT_COUNT, check_on_the_cpu);
}

TEST(random_cases_are_right_on_the_gpu) {
    for_each_seed(4 * FW_FORMAT_COUNT, check_on_the_gpu);
}

TEST(each_kernel_compiles_for_old_and_new_architectures) {
    static const struct {
        int architecture;
        product product;
    } cases[] = {
        {75, {FW_FORMAT_q4_k, "bf16", "in_f16", "", 600, 64, 512, 32, 1, false, false}},
        {75, {FW_FORMAT_e4m3, "f16", "", "f32", 1, 64, 512, 512, 2, false, false}},
        {80, {FW_FORMAT_q6_k, "f16", "in_f16", "", 1, 64, 512, 32, 1, false, true}},
        {86, {FW_FORMAT_uint4, "bf16", "in_bf16", "bf16", 100, 8192, 512, 128, 3, false, true}},
        {90, {FW_FORMAT_q5_1, "bf16", "in_f16", "", 100, 64, 512, 32, 1, true, false}},
        {120, {FW_FORMAT_tiles, "bf16", "in_bf16", "bf16", 8, 64, 512, 32, 2, false, false}},
    };
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        compile_offline(graph_of(context, cases[n].product), cases[n].architecture);
    }
}

static const char *plan_for_a_gpu(fw_context *context, const char *flag) {
    const char *source = fw_format(context,
                                   "x = input 0 : f16[1, 100, 512]\n codes = input 1 : u8[18432]\n"
                                   "a = quantized(x, codes) block 32 %s format q4_0 : f16[1, 100, 64]\n"
                                   "p = pin(a) number 1\n output p\n",
                                   flag);
    const fw_plan *plan = compile_offline(fw_graph_parse(context, source), 90)->plan;
    fw_text text = {.context = context};
    fw_plan_print(&text, plan);
    return fw_text_string(&text);
}

TEST(a_gpu_has_the_same_plan_with_int8) {
    CHECK(strcmp(plan_for_a_gpu(context, "int8"), plan_for_a_gpu(context, "")) == 0);
}

TEST(a_weight_is_expanded_anew_for_each_matmul_of_many_rows) {
    fw_graph *graph =
        fw_graph_parse(context, "x = input 0 : bf16[1, 4096, 512]\n codes = input 1 : u8[147456]\n"
                                "a = quantized(x, codes) block 32 format q4_0 : bf16[1, 4096, 512]\n"
                                "b = quantized(a, codes) block 32 format q4_0 : bf16[1, 4096, 512]\n"
                                "p = pin(b) number 1\n output p\n");
    const fw_plan *plan = compile_offline(graph, 90)->plan;
    CHECK(plan->steps.count == 4 && plan->last_steps[plan->steps.at[0].writes.at[0]] == 1);
}

#define BYTES " : u8[4, 32]\n"
#define WORDS " : i32[4, 32]\n"
#define REALS " : f32[4, 32]\n"
#define NUMBER(n) "n" #n " = constant " #n WORDS

// Each has two values, `a` and then `b`, which end the graph.
TEST(only_what_is_equal_is_proven_to_be) {
    static const struct {
        bool is_equal;
        const char *a, *b;
    } cases[] = {
        {true, "h = shr(w, n4)\n a = and(h, n15)\n", "m = and(w, n240)\n b = shr(m, n4)\n"},
        {false, "h = shr(w, n4)\n a = and(h, n15)\n", "m = and(w, n240)\n b = shr(m, n1)\n"},
        {true, "s = cast(x) : i8[4, 32]\n a = cast(s)" WORDS, "f = xor(w, n128)\n b = sub(f, n128)\n"},
        {false, "s = cast(x) : i8[4, 32]\n a = cast(s)" WORDS, "b = sub(w, n128)\n"},
        {false, "s = add(w, n1)\n t = cast(s)" BYTES "a = cast(t)" WORDS, "b = add(n1, w)\n"},
        {true, "s = cast(w) : bf16[4, 32]\n a = cast(s)" REALS, "b = cast(w)" REALS},
        {false, "l = add(w, n4)\n s = cast(l) : bf16[4, 32]\n a = cast(s)" REALS, "b = cast(l)" REALS},
        {false, "a = view(w) [min(i0, 2), i1]" WORDS, "b = or(w, n0)\n"},
        {false, "a = view(w) [i0, min(i1, 30)]" WORDS, "b = or(w, n0)\n"},
        {false, "r = constant 7 : i32[1, 32]\n a = scatter(w, r) [3, i1]" WORDS, "b = or(w, n0)\n"},
    };
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        const char *first = fw_format(context,
                                      "x = input 0" BYTES "w = cast(x)" WORDS NUMBER(0) NUMBER(1) NUMBER(4)
                                          NUMBER(15) NUMBER(128) NUMBER(240) "%s",
                                      cases[n].a);
        fw_value a = fw_graph_parse(context, first)->nodes.count - 1;
        const fw_graph *graph = fw_graph_parse(context, fw_format(context, "%s%s", first, cases[n].b));
        CHECK_THAT(fw_proves_equal(graph, a, graph->nodes.count - 1, 1, 16) == cases[n].is_equal, "case %zu",
                   n);
    }
}
