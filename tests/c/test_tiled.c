// Which kernels become the epilogue of Fatwood's own matmul on tensor cores, and that it is right in any
// tiling.
#include "check.h"
#include "cuda/routines/routines.h"
#include "gpu.h"
#include "graph/text.h"
#include "plan/plan.h"
#include "random_graph.h"

#include <string.h>

// In these graphs T is the type, M the rows, K the depth and N the columns, which are H heads of 2 * D. L and
// R are the strides of the operands, and W is f32[1, M, N].
#define PRODUCT                                                                              \
    "x = input 0 : T[1, M, K] L\n w = input 1 : T[1, K, N] R\n v = input 2 : T[1, K, N] R\n" \
    "b = input 3 : T[N]\n r = input 4 : T[1, M, N]\n m = matmul(x, w, b) : T[1, M, N]\n"     \
    "y = cast(m) : W\n other = cast(r) : W\n"
#define RESULT(value)                                                                                      \
    "n" value " = narrow(" value ") : T[1, M, N]\n p" value " = pin(n" value ") number 1\n output p" value \
    "\n"
#define HEADS(of) "heads = view(" of ") [0, i0, 2*D*i1 + i2] : f32[M, H, 2*D]\n"

static const char PLAIN[] = PRODUCT "p = pin(m) number 1\n output p\n";
static const char RESIDUAL[] = PRODUCT "z = add(y, other)\n" RESULT("z");
static const char GATED[] =
    PRODUCT "u = matmul(x, v, b) : T[1, M, N]\n g = cast(u) : W\n z = mul(y, g)\n" RESULT("z");
static const char ROTATED[] =
    PRODUCT "turned = view(y) [0, i1, 2*D*div(i2, 2*D) + mod(i2 + D, 2*D)] : W\n t = "
            "mul(turned, other)\n z = add(y, t)\n" RESULT("z");
static const char HALVES[] =
    PRODUCT "g = view(m) [0, i1, i2] : T[1, M, H*D]\n u = view(m) [0, i1, i2 + H*D] : T[1, M, H*D]\n"
            "wg = cast(g) : f32[1, M, H*D]\n wu = cast(u) : f32[1, M, H*D]\n z = mul(wg, wu)\n"
            "n = narrow(z) : T[1, M, H*D]\n p = pin(n) number 1\n output p\n";
static const char MIRRORED[] =
    PRODUCT "turned = view(y) [0, i1, N - 1 - i2] : W\n z = add(y, turned)\n" RESULT("z");
static const char OTHER_ROW[] =
    PRODUCT "turned = view(y) [0, M - 1 - i1, i2] : W\n z = add(y, turned)\n" RESULT("z");
static const char HEAD_NORM[] =
    PRODUCT HEADS("y") "peak = reduce max(heads) over [2] : f32[M, H, 1]\n"
                       "peaks = view(peak) [i1, div(i2, 2*D), 0] : W\n z = sub(y, peaks)\n" RESULT("z");
static const char ROW_NORM[] =
    PRODUCT "z = add(y, other)\n" RESULT("z") "s = cast(nz) : W\n"
                                              "peak = reduce max(s) over [2] : f32[1, M, 1]\n peaks = "
                                              "view(peak) [0, i1, 0] : W\n q = sub(s, peaks)\n" RESULT("q");

// These reduce down the columns.
#define COLUMNS(op, of)                                                                                    \
    op "s = reduce " op "(" of ") over [1] : f32[1, 1, N]\n p" op " = pin(" op "s) number 1\n output p" op \
       "\n"
static const char COLUMN_SUMS[] =
    PRODUCT "z = mul(y, other)\n" RESULT("z") "s = cast(nz) : W\n" COLUMNS("add", "s") COLUMNS("max", "y");
static const char COLUMN_VARIANCE[] =
    PRODUCT "sum = reduce add(y) over [1] : f32[1, 1, N]\n count = constant M : f32[1, 1, N]\n mean = "
            "div(sum, count)\n"
            "means = view(mean) [0, 0, i2] : W\n d = sub(y, means)\n s = mul(d, d)\n" COLUMNS("add", "s");
static const char OTHER_ROWS_SUM[] =
    PRODUCT "turned = view(y) [0, M - 1 - i1, i2] : W\n z = mul(y, turned)\n" COLUMNS("add", "z");

typedef struct {
    const char *dtype;
    int rows, depth, heads, half_head;
    bool is_transposed[2];
} sizes;

static void print_strides(fw_text *text, int rows, int columns, bool runs_down) {
    int leading = ((runs_down ? rows : columns) + 7) / 8 * 8;
    fw_print(text, "strides [0, %d, %d]", runs_down ? 1 : leading, runs_down ? leading : 1);
}

static fw_graph *parse(fw_context *context, const char *source, sizes s) {
    fw_text text = {.context = context};
    int columns = 2 * s.heads * s.half_head;
    for (const char *letter = source; *letter; letter++) {
        switch (*letter) {
        case 'T': fw_print(&text, "%s", s.dtype); break;
        case 'M': fw_print(&text, "%d", s.rows); break;
        case 'K': fw_print(&text, "%d", s.depth); break;
        case 'N': fw_print(&text, "%d", columns); break;
        case 'H': fw_print(&text, "%d", s.heads); break;
        case 'D': fw_print(&text, "%d", s.half_head); break;
        case 'W': fw_print(&text, "f32[1, %d, %d]", s.rows, columns); break;
        case 'L': print_strides(&text, s.rows, s.depth, s.is_transposed[0]); break;
        case 'R': print_strides(&text, s.depth, columns, !s.is_transposed[1]); break;
        default: fw_print(&text, "%c", *letter);
        }
    }
    return fw_graph_parse(context, fw_text_string(&text));
}

// Such as "matmul*2 span 1, kernel", for two siblings with a pointwise epilogue and a kernel after them.
static const char *steps_of(const fw_plan *plan) {
    fw_text text = {.context = plan->schedule->context};
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        const fw_group *group = step->group;
        fw_print(&text, "%s%s%s", text.count ? ", " : "", group->routines.count ? "matmul" : "kernel",
                 group->routines.count > 1 ? "*2" : "");
        if (group->routines.count && group->members.count) {
            fw_print(&text, group->has_runs ? " runs" : " span %d", (int)group->span);
        }
    }
    return fw_text_string(&text);
}

TEST(an_epilogue_may_read_and_reduce_within_a_tile) {
    static const struct {
        const char *text;
        sizes sizes;
        const char *steps;
    } cases[] = {
        {RESIDUAL, {"bf16", 4096, 512, 16, 32, {0}}, "matmul span 1"},
        {RESIDUAL, {"bf16", 8, 512, 16, 32, {0}}, "matmul, kernel"},
        {RESIDUAL, {"f32", 4096, 512, 16, 32, {0}}, "matmul span 1"},
        {RESIDUAL, {"f32", 512, 512, 16, 32, {0}}, "matmul, kernel"},
        {GATED, {"f16", 4096, 512, 16, 32, {0}}, "matmul*2 span 1"},
        {HALVES, {"f16", 4096, 512, 16, 32, {0}}, "matmul*2 span 1"},
        {HALVES, {"f32", 512, 512, 16, 32, {0}}, "matmul, kernel"},
        {ROTATED, {"bf16", 4096, 512, 16, 32, {0}}, "matmul span 64"},
        {ROTATED, {"bf16", 4096, 512, 16, 48, {0}}, "matmul span 96"},
        {ROTATED, {"bf16", 4096, 512, 2, 256, {0}}, "matmul, kernel"},
        {MIRRORED, {"bf16", 4096, 512, 16, 32, {0}}, "matmul, kernel"},
        {OTHER_ROW, {"bf16", 4096, 512, 2, 32, {0}}, "matmul, kernel"},
        {HEAD_NORM, {"bf16", 4096, 512, 16, 64, {0}}, "matmul span 128"},
        {ROW_NORM, {"bf16", 4096, 512, 16, 32, {0}}, "matmul span 1, kernel"},
        {ROW_NORM, {"bf16", 4096, 512, 2, 64, {0}}, "matmul span 256"},
        {COLUMN_SUMS, {"bf16", 4096, 512, 16, 32, {0}}, "matmul runs, kernel"},
        {COLUMN_VARIANCE, {"bf16", 4096, 512, 16, 32, {0}}, "matmul runs, kernel"},
        {COLUMN_VARIANCE, {"bf16", 4000, 512, 16, 32, {0}}, "matmul, kernel, kernel"},
        {OTHER_ROWS_SUM, {"bf16", 4096, 512, 16, 32, {0}}, "matmul, kernel, kernel"},
    };
    fw_traits traits = hopper_traits();
    traits.repeats_work = traits.keeps_loads = true;
    traits.many_partials = 1 << 17;
    fw_settings settings = {.traits = {&traits}, .verify = true};
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        const fw_graph *graph = fw_run_passes(parse(context, cases[n].text, cases[n].sizes), &settings);
        const char *steps = steps_of(fw_plan_graph(graph, &settings));
        CHECK_THAT(strcmp(steps, cases[n].steps) == 0, "case %zu has the steps \"%s\"", n, steps);
    }
}

// An M for each matmul, or a J if it joins the step before.
static const char *joins_of(const fw_plan *plan) {
    fw_text text = {.context = plan->schedule->context};
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        if (step->group->routines.count) {
            const fw_workload *workload = &plan->devices.at[step->device].workload;
            fw_print(&text, "%c", workload->routines.at[step->routine].joins_previous ? 'J' : 'M');
        }
    }
    return fw_text_string(&text);
}

TEST(a_matmul_joins_only_those_that_it_leaves_alone) {
#define SECOND(left) "u = matmul(" left ", v) : T[1, M, N]\n"
#define ROWS_OF(value) \
    "e" value " = cast(" value ") : W\n s" value " = reduce max(e" value ") over [2] : f32[1, M, 1]\n"
#define SUM(first, second) \
    ROWS_OF(first)         \
    ROWS_OF(second) "z = add(s" first ", s" second ") : f32[1, M, 1]\n p = pin(z) number 1\n output p\n"
#define NEGATED(weight)                                                                         \
    "c" weight " = cast(" weight ") : f32[1, K, N]\n g" weight " = neg(c" weight ")\n n" weight \
    " = narrow(g" weight ") : T[1, K, N]\n"
    static const struct {
        const char *text, *joins;
    } cases[] = {
        {PRODUCT SECOND("x") SUM("m", "u"), "MJ"},
        // The third reads the first, which may outlast the second.
        {PRODUCT SECOND("x") "t = matmul(m, w) : T[1, M, N]\n" SUM("t", "u"), "MJM"},
        // The host may give an output the memory that the first has just released.
        {PRODUCT SECOND("x")
             ROWS_OF("m") "p = pin(u) number 1\n q = pin(sm) number 2\n output p\n output q\n",
         "MM"},
        // Both weights are prepared first, and the second result does not take the place of the first weight.
        {PRODUCT NEGATED("w") "t = matmul(x, nw) : T[1, M, N]\n" NEGATED(
             "v") "u = matmul(x, nv) : T[1, M, N]\n" SUM("t", "u"),
         "MJ"},
    };
    fw_traits traits = hopper_traits();
    fw_settings settings = {.traits = {&traits}, .verify = true, .disabled = "epilogue"};
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        fw_graph *graph = parse(context, cases[n].text, (sizes){"bf16", 1024, 1024, 16, 32, {0}});
        const char *joins = joins_of(fw_plan_graph(fw_run_passes(graph, &settings), &settings));
        CHECK_THAT(strcmp(joins, cases[n].joins) == 0, "case %zu has the joins \"%s\"", n, joins);
    }
}

// These keep each product near 1 in size.
static fw_scalar draw_scaled(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    return (fw_scalar){.real = draw_ordinary(random, dtype, input, position).real /
                               (input == 1 || input == 2 ? 32 : 1)};
}

// A device that seems to have few multiprocessors takes large tiles for a small matmul, and several in turn.
static void check_random_case(fw_context *context, uint64_t seed) {
    static const char *const texts[] = {PLAIN, RESIDUAL, GATED, ROTATED, HEAD_NORM};
    static const int multiprocessors[] = {1, 2, 4, 16, 132};
    const char *text = texts[seed % FW_COUNT(texts)];
    sizes s = {random_bits(&seed) % 2 ? "bf16" : "f16",
               (int)random_between(&seed, 2, 520),
               (int)random_between(&seed, 2, 330),
               (int)random_between(&seed, 1, 5),
               text == ROTATED || text == HEAD_NORM ? 8 << random_bits(&seed) % 4
                                                    : (int)random_between(&seed, 1, 64),
               {random_bits(&seed) % 3 == 0, random_bits(&seed) % 3 == 0}};
    trial how = gpu_trial();
    fw_cuda_device *device = (fw_cuda_device *)fw_cuda_device_of(how.target);
    int own = device->multiprocessors;
    device->multiprocessors = multiprocessors[random_bits(&seed) % FW_COUNT(multiprocessors)];
    how.disabled = "cublas,find_skinny";
    how.draw = draw_scaled;
    check_graph(parse(context, text, s), how);
    device->multiprocessors = own;
}

TEST(random_cases_are_right_on_the_gpu) {
    for_each_seed(10, check_random_case);
}

TEST(runs_and_thirds_compile) {
    compile_offline(parse(context, COLUMN_VARIANCE, (sizes){"bf16", 4096, 512, 16, 64, {0}}), 86);
    compile_offline(parse(context, COLUMN_SUMS, (sizes){"f16", 4096, 512, 16, 64, {0}}), 90);
    compile_offline(parse(context, COLUMN_VARIANCE, (sizes){"f32", 4096, 512, 16, 64, {0}}), 90);
}

TEST(the_kernels_compile_for_each_architecture) {
    static const int architectures[] = {80, 86, 89, 90, 100, 120};
    static const char *const texts[] = {GATED, ROTATED, HEAD_NORM};
    for (size_t n = 0; n < FW_COUNT(architectures); n++) {
        sizes s = {n % 2 ? "bf16" : "f16", 4096, 512, 16, 64, {n % 3 == 1, n % 3 == 2}};
        compile_offline(parse(context, texts[n % FW_COUNT(texts)], s), architectures[n]);
    }
}

TEST(attention_in_fp8_compiles) {
    static const char text[] =
        "q = input 0 : bf16[1, 2, 1024, 72]\n s = parameter : f32[1, 2, 1024, 1024]\n"
        "a = flex_attention(q, q, q, s, s) scale 0.125 causal fp8 : bf16[1, 2, 1024, 72]\n"
        "p = pin(a) number 1\n output p\n";
    CHECK(fw_program_describe(compile_offline(fw_graph_parse(context, text), 90))->steps == 1);
}
