// Which matmul groups each target ends up with. Planning needs only a target's traits, so no GPU is used.
#include "check.h"
#include "cpu/cpu.h"
#include "cuda/routines/routines.h"
#include "graph/text.h"
#include "host.h"
#include "plan/plan.h"
#include "random_graph.h"

#include <string.h>

// In these graphs T stands for the type under test.
#define OUT "[1, 6, 8]\n"
#define INPUTS \
    "x = input 0 : T" OUT "w = input 1 : T[1, 8, 8]\n v = input 2 : T[1, 8, 8]\n b = input 3 : T[8]\n"
#define MATMUL(name, operands) name " = matmul(" operands ") : T" OUT
#define OUTPUT(value) "p" value " = pin(" value ") number 1\n output p" value "\n"
#define SCALE(by) MATMUL("m", "x, w") "c = constant " by " : T" OUT "y = mul(m, c)\n"

static const char SCALED[] = INPUTS SCALE("0.5") OUTPUT("y");
static const char SCALED_FAR[] = INPUTS SCALE("1e-9") OUTPUT("y");
static const char SCALED_AND_KEPT[] = INPUTS SCALE("0.5") OUTPUT("y") OUTPUT("m");
static const char SCALED_OPERAND[] =
    INPUTS "c = constant 3 : T" OUT "s = mul(x, c)\n" MATMUL("y", "s, w") OUTPUT("y");
static const char SCALED_BIAS[] =
    INPUTS MATMUL("m", "x, w, b") "c = constant 3 : T" OUT "y = mul(m, c)\n" OUTPUT("y");
static const char SUM[] =
    INPUTS SCALE("0.5") "r = view(b) [i2] : T" OUT
                        "z = add(y, r)\n" MATMUL("n", "x, v") "s = add(z, n)\n" OUTPUT("s");
static const char SIBLINGS[] = INPUTS "u = view(v) [0, i1, i2] : T[1, 8, 4]\n" MATMUL(
    "m", "x, w") "k = matmul(x, u) : T[1, 6, 4]\n" MATMUL("n", "x, v") MATMUL("o", "x, v, b") OUTPUT("m")
    OUTPUT("k") OUTPUT("n") OUTPUT("o");
static const char DEPENDENT[] = INPUTS "m = matmul(w, v) : T[1, 8, 8]\n"
                                       "n = matmul(w, m) : T[1, 8, 8]\n" OUTPUT("n");
#define GELU                                                                                           \
    INPUTS MATMUL("m", "x, w, b") "f = cast(m) : f32" OUT "c1 = constant 0.044715 : f32" OUT           \
                                  "c2 = constant 0.7978845608 : f32" OUT "one = constant 1 : f32" OUT  \
                                  "half = constant 0.5 : f32" OUT "f2 = mul(f, f)\n f3 = mul(f2, f)\n" \
                                  "g = mul(f3, c1)\n h = add(f, g)\n i = mul(h, c2)\n t = tanh(i)\n"   \
                                  "j = add(t, one)\n k = mul(f, half)\n y = mul(k, j)\n"
static const char SINGLE_GELU[] = GELU OUTPUT("y");
static const char HALF_GELU[] = GELU "z = narrow(y) : T" OUT OUTPUT("z");

static fw_graph *parse(fw_context *context, const char *source, const char *dtype) {
    fw_text text = {.context = context};
    for (const char *letter = source; *letter; letter++) {
        *letter == 'T' ? fw_print(&text, "%s", dtype) : fw_print(&text, "%c", *letter);
    }
    return fw_graph_parse(context, fw_text_string(&text));
}

// Such as "matmul scale bias, kernel".
static const char *steps_of(const fw_graph *graph, const fw_traits *traits, const char *disabled) {
    fw_settings settings = {.traits = {traits}, .disabled = disabled, .verify = true};
    const fw_plan *plan = fw_plan_graph(fw_run_passes(graph, &settings), &settings);
    fw_text text = {.context = graph->context};
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        fw_print(&text, "%s%s", text.count ? ", " : "", step->group->routines.count ? "matmul" : "kernel");
        if (step->group->routines.count) {
            fw_epilogue has = plan->devices.at[0].workload.routines.at[step->routine].epilogue;
            fw_print(&text, "%s%s%s%s%s%s", step->group->routines.count > 1 ? " siblings" : "",
                     has.scale != 1 ? " scale" : "", has.has_bias ? " bias" : "",
                     has.has_addend ? " addend" : "", has.has_gelu ? " gelu" : "",
                     has.has_kernel ? " kernel" : "");
        }
    }
    return fw_text_string(&text);
}

TEST(each_target_takes_what_it_can_run_and_leaves_the_rest_to_other_steps) {
    static const struct {
        const char *text, *dtype, *disabled, *on_cpu, *on_cuda;
    } cases[] = {
        {SCALED, "f32", NULL, "matmul kernel", "matmul scale"},
        {SCALED, "f64", NULL, "matmul kernel", "matmul, kernel"},
        {SCALED, "f32", "epilogue", "matmul, kernel", "matmul, kernel"},
        {SCALED_FAR, "f32", NULL, "matmul kernel", "matmul, kernel"},
        {SCALED_AND_KEPT, "f32", NULL, "matmul kernel", "matmul, kernel"},
        {SCALED_OPERAND, "f32", NULL, "kernel, matmul", "matmul scale"},
        {SCALED_BIAS, "f32", NULL, "matmul bias kernel", "matmul bias, kernel"},
        {SUM, "f32", NULL, "matmul, matmul kernel", "matmul, matmul scale bias addend"},
        {HALF_GELU, "bf16", NULL, "matmul bias kernel", "matmul bias gelu"},
        {SINGLE_GELU, "f32", NULL, "matmul bias kernel", "matmul bias, kernel"},
        {SIBLINGS, "f32", NULL, "matmul, matmul, matmul, matmul bias",
         "matmul siblings, matmul, matmul bias"},
        {SIBLINGS, "f32", "epilogue", "matmul, matmul, matmul, matmul bias",
         "matmul siblings, matmul, matmul bias"},
        {SIBLINGS, "f32", "siblings", "matmul, matmul, matmul, matmul bias",
         "matmul, matmul, matmul, matmul bias"},
        {DEPENDENT, "f32", NULL, "matmul, matmul", "matmul, matmul"},
    };
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    fw_traits traits[] = {cpu->traits, cpu->traits};
    traits[1].accepts_group = fw_cuda_accepts_group;
    cpu->destroy(cpu);
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        for (int is_cuda = 0; is_cuda < 2; is_cuda++) {
            const char *steps =
                steps_of(parse(context, cases[n].text, cases[n].dtype), &traits[is_cuda], cases[n].disabled);
            CHECK_THAT(strcmp(steps, is_cuda ? cases[n].on_cuda : cases[n].on_cpu) == 0,
                       "case %zu on %s has the steps \"%s\"", n, is_cuda ? "CUDA" : "the CPU", steps);
        }
    }
}

TEST(the_epilogues_that_cuda_accepts_keep_the_function) {
    static const char *const texts[] = {SCALED, SCALED_OPERAND, SCALED_BIAS, SUM, HALF_GELU};
    fw_traits traits = {.covers = fw_cuda_covers, .accepts_group = fw_cuda_accepts_group};
    for (size_t n = 0; n < FW_COUNT(texts); n++) {
        const fw_graph *graph = parse(context, texts[n], texts[n] == HALF_GELU ? "f16" : "f32");
        const fw_graph *fused = fw_run_passes(graph, &(fw_settings){.traits = {&traits}, .verify = true});
        sample inputs = sample_inputs(graph, NULL, n, draw_whole);
        const char *difference = dense_difference(
            context, fw_graph_interpret(fused, inputs.elements, inputs.symbols).outputs,
            fw_graph_interpret(graph, inputs.elements, inputs.symbols).outputs, TOLERANCE_OF_TYPE);
        CHECK_THAT(!difference, "graph %zu: %s", n, difference);
    }
}
