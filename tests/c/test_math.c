// The error of the CPU's vector math, against the C library in f64. With enough effort it tries every f32.
#include "check.h"
#include "cpu/cpu.h"
#include "graph/build.h"
#include "host.h"
#include "plan/plan.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK = 1 << 16, STEP = 1009 };

static const struct {
    fw_op op;
    double bound; // In units of the last place. docs/cpu.md lists these.
} functions[] = {
    {FW_OP_EXP, 1.5},  {FW_OP_EXP2, 1.5},  {FW_OP_EXPM1, 2.5}, {FW_OP_LOG, 1.5},
    {FW_OP_LOG2, 2.5}, {FW_OP_LOG10, 2.5}, {FW_OP_LOG1P, 2},   {FW_OP_TANH, 3},
    {FW_OP_ERF, 1.5},  {FW_OP_SIN, 2},     {FW_OP_COS, 2},     {FW_OP_TAN, 4},
};

static double error_of(float actual, double exact) {
    float rounded = (float)exact;
    if (isnan(exact) || isinf(rounded) || exact == 0) {
        bool is_same =
            isnan(exact) ? isnan(actual) : actual == rounded && !signbit(actual) == !signbit(rounded);
        return is_same ? 0 : INFINITY;
    }
    double error =
        fabs(actual - exact) / ldexp(1, FW_MAX(ilogb(exact), FLT_MIN_EXP - 1) - (FLT_MANT_DIG - 1));
    return isnan(error) ? INFINITY : error;
}

static void *compile_function(fw_context *context, fw_target *cpu, fw_op op) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_value x = add_input(graph, FW_F32, FW_DIMS(fw_expr_int(graph->algebra, CHUNK)), fw_row_major());
    add_output(graph, fw_unary(graph, op, x));
    fw_settings *settings = FW_NEW(context, fw_settings, 1);
    settings->traits[FW_CPU] = &cpu->traits;
    return cpu->load(cpu, context, &fw_plan_graph(graph, settings)->devices.at[0].workload);
}

static double worst_error(fw_context *context, fw_target *cpu, fw_op op, uint64_t step) {
    void *code = compile_function(context, cpu, op);
    float *in = FW_NEW(context, float, CHUNK);
    float *out = FW_NEW(context, float, CHUNK);
    fw_launch launch = {0, (void *[]){in, out}, (int64_t[]){CHUNK}, (int64_t[]){0}, true};
    double worst = 0;
    for (uint64_t bits = 0; bits <= UINT32_MAX;) {
        for (int n = 0; n < CHUNK; n++, bits += step) {
            memcpy(&in[n], &(uint32_t){(uint32_t)bits}, sizeof(float));
        }
        cpu->launch(code, &launch, &(fw_queue){0});
        for (int n = 0; n < CHUNK; n++) {
            worst =
                fmax(worst,
                     error_of(out[n], fw_scalar_apply(op, FW_F64, FW_F64, &(fw_scalar){.real = in[n]}).real));
        }
    }
    return worst;
}

TEST(each_function_is_within_its_bound) {
    const char *effort = getenv("FATWOOD_TEST_EFFORT");
    uint64_t step = effort ? (STEP / strtoull(effort, NULL, 10)) | 1 : STEP;
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    CHECK(cpu);
    bool is_within = true;
    for (size_t n = 0; n < FW_COUNT(functions); n++) {
        double worst = worst_error(context, cpu, functions[n].op, step);
        printf("%s: %.2f ULP, of %.1f allowed\n", fw_op_describe(functions[n].op)->name, worst,
               functions[n].bound);
        is_within = is_within && worst <= functions[n].bound;
    }
    cpu->destroy(cpu);
    CHECK(is_within);
}
