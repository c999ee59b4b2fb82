// The error of the CPU's vector math, against the C library in a wider type. With enough effort it tries
// every f32.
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

enum { CHUNK = 1 << 12, STEP = 1009, RANDOM_CHUNKS = 8 };

static bool has_wider_reference(fw_op op) {
#ifdef __MINGW32__ // Its long doubles reduce an angle with the x87's short pi, and cancel digits near 1.
    return op != FW_OP_SIN && op != FW_OP_COS && op != FW_OP_TAN && op != FW_OP_ASIN && op != FW_OP_ACOS &&
           op != FW_OP_ACOSH;
#else
    (void)op;
    return LDBL_MANT_DIG > DBL_MANT_DIG;
#endif
}

// The bounds are in units of the last place, for f32 and for f64. docs/cpu.md lists them.
typedef struct {
    fw_op op;
    double bounds[2];
    long double (*unary)(long double), (*binary)(long double, long double);
} function;

static const function functions[] = {
    {FW_OP_EXP, {1.5, 1.5}, expl, NULL},     {FW_OP_EXP2, {1.5, 1.5}, exp2l, NULL},
    {FW_OP_EXPM1, {2.5, 2.5}, expm1l, NULL}, {FW_OP_LOG, {1.5, 1.5}, logl, NULL},
    {FW_OP_LOG2, {2.5, 2.5}, log2l, NULL},   {FW_OP_LOG10, {2.5, 2.5}, log10l, NULL},
    {FW_OP_LOG1P, {2, 2}, log1pl, NULL},     {FW_OP_TANH, {3, 3}, tanhl, NULL},
    {FW_OP_SINH, {3, 3}, sinhl, NULL},       {FW_OP_COSH, {2, 2}, coshl, NULL},
    {FW_OP_ASINH, {3, 3}, asinhl, NULL},     {FW_OP_ACOSH, {3, 3}, acoshl, NULL},
    {FW_OP_ATANH, {3, 3}, atanhl, NULL},     {FW_OP_ERF, {1.5, 1.5}, erfl, NULL},
    {FW_OP_ERFC, {5, 5}, erfcl, NULL},       {FW_OP_SIN, {2, 2}, sinl, NULL},
    {FW_OP_COS, {2, 2}, cosl, NULL},         {FW_OP_TAN, {4, 4}, tanl, NULL},
    {FW_OP_ASIN, {3, 3}, asinl, NULL},       {FW_OP_ACOS, {2, 2}, acosl, NULL},
    {FW_OP_ATAN, {3, 3}, atanl, NULL},       {FW_OP_ATAN2, {3, 3}, NULL, atan2l},
    {FW_OP_HYPOT, {1.5, 1.5}, NULL, hypotl}, {FW_OP_POW, {0.501, 1}, NULL, powl},
    {FW_OP_REM, {0, 0}, NULL, fmodl},
};

// One operator, compiled for a chunk.
typedef struct {
    fw_target *cpu;
    void *code;
    fw_op op;
    fw_dtype dtype;
    void *operands[2], *result;
} bench;

static bench prepare(fw_context *context, fw_target *cpu, fw_op op, fw_dtype dtype) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_dims shape = FW_DIMS(fw_expr_int(graph->algebra, CHUNK));
    fw_value x = add_input(graph, dtype, shape, fw_row_major());
    add_output(graph, fw_op_describe(op)->arity == 1
                          ? fw_unary(graph, op, x)
                          : fw_binary(graph, op, x, add_input(graph, dtype, shape, fw_row_major())));
    fw_settings *settings = FW_NEW(context, fw_settings, 1);
    settings->traits[FW_CPU] = &cpu->traits;
    void *code = cpu->load(cpu, context, &fw_plan_graph(graph, settings)->devices.at[0].workload);
    double *memory = FW_NEW(context, double, 3 * (size_t)CHUNK);
    return (bench){cpu, code, op, dtype, {memory, memory + CHUNK}, memory + 2 * (size_t)CHUNK};
}

static void run(const bench *b) {
    void *buffers[] = {b->operands[0], b->operands[1], b->result};
    buffers[fw_op_describe(b->op)->arity] = b->result;
    b->cpu->launch(b->code, &(fw_launch){0, buffers, (int64_t[]){CHUNK}, (int64_t[]){0}, true},
                   &(fw_queue){0});
}

static double error_of(fw_dtype dtype, double actual, long double exact) {
    double rounded = dtype == FW_F32 ? (float)exact : (double)exact;
    if (isnan(rounded) || isinf(rounded) || exact == 0) {
        bool is_same =
            isnan(rounded) ? isnan(actual) : actual == rounded && !signbit(actual) == !signbit(rounded);
        return is_same ? 0 : INFINITY;
    }
    int least = dtype == FW_F32 ? FLT_MIN_EXP - 1 : DBL_MIN_EXP - 1;
    int digits = dtype == FW_F32 ? FLT_MANT_DIG : DBL_MANT_DIG;
    double error = (double)ldexpl(fabsl(actual - exact), digits - 1 - FW_MAX(ilogbl(exact), least));
    return isnan(error) ? INFINITY : error;
}

static double error_of_chunk(const bench *b, const function *f) {
    run(b);
    double worst = 0;
    for (int n = 0; n < CHUNK; n++) {
        fw_scalar x[] = {fw_scalar_load(b->dtype, b->operands[0], n),
                         fw_scalar_load(b->dtype, b->operands[1], n)};
        long double exact = b->dtype == FW_F32 || !has_wider_reference(f->op)
                                ? fw_scalar_apply(f->op, FW_F64, FW_F64, x).real
                            : f->unary ? f->unary(x[0].real)
                                       : f->binary(x[0].real, x[1].real);
        worst = fmax(worst, error_of(b->dtype, fw_scalar_load(b->dtype, b->result, n).real, exact));
    }
    return worst;
}

static uint64_t next_random(uint64_t *counter) {
    uint32_t words[4];
    fw_philox(0, 0, (*counter)++, words);
    return (uint64_t)words[1] << 32 | words[0];
}

// Any bits at all, the sizes that programs meet, and the places where a formula is most likely to fail.
static double draw_real(uint64_t *counter, fw_dtype dtype) {
    static const double edges[] = {0,
                                   0.5,
                                   1,
                                   2,
                                   3,
                                   10,
                                   INFINITY,
                                   NAN,
                                   DBL_MAX,
                                   DBL_MIN,
                                   DBL_TRUE_MIN,
                                   FLT_MAX,
                                   FLT_MIN,
                                   FLT_TRUE_MIN,
                                   88.7,
                                   89.3,
                                   709.7,
                                   710.4,
                                   745};
    uint64_t kind = next_random(counter);
    uint64_t bits = next_random(counter);
    double fraction = ldexp((double)(bits >> 11), -53);
    double sign = kind >> 32 & 1 ? -1 : 1;
    switch (kind % 8) {
    case 0: return fw_scalar_load(dtype, &bits, 0).real;
    case 1: return sign * edges[bits % FW_COUNT(edges)];
    case 2: return sign * (1 + ldexp(fraction - 0.5, -(int)(kind >> 40 & 31)));
    case 3: return sign * M_PI_2 * floor(ldexp(fraction, (int)(kind >> 40 & 63)));
    case 4: return sign * ldexp(fraction, (int)(kind >> 40 & 63) - 20);
    default: return sign * ldexp(fraction, (int)(kind >> 40 & 7) - 1);
    }
}

static uint64_t effort(void) {
    const char *given = getenv("FATWOOD_TEST_EFFORT");
    return given ? strtoull(given, NULL, 10) : 1;
}

// Unless an effort is asked for, the costliest functions get fewer bit patterns, which an emulator is slow to
// check.
static uint64_t step_for(fw_op op) {
    enum { COSTLY = 64, SPARSER = 16 };
    bool is_sparse = !getenv("FATWOOD_TEST_EFFORT") && fw_op_describe(op)->cost >= COSTLY;
    return (is_sparse ? SPARSER * STEP : STEP / effort()) | 1;
}

static double worst_error(const bench *b, const function *f) {
    double worst = 0;
    for (uint64_t bits = 0, step = step_for(f->op); b->dtype == FW_F32 && f->unary && bits <= UINT32_MAX;) {
        for (int n = 0; n < CHUNK; n++, bits += step) {
            memcpy((float *)b->operands[0] + n, &(uint32_t){(uint32_t)bits}, sizeof(float));
        }
        worst = fmax(worst, error_of_chunk(b, f));
    }
    for (uint64_t chunk = 0, counter = 0; chunk < RANDOM_CHUNKS * effort(); chunk++) {
        for (int n = 0; n < 2 * CHUNK; n++) {
            fw_scalar_store(b->dtype, b->operands[n % 2], n / 2,
                            (fw_scalar){.real = draw_real(&counter, b->dtype)});
        }
        worst = fmax(worst, error_of_chunk(b, f));
    }
    return worst;
}

TEST(each_function_is_within_its_bound) {
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    CHECK(cpu);
    bool is_within = true;
    for (const function *f = functions; f < functions + FW_COUNT(functions); f++) {
        double slack = has_wider_reference(f->op) ? 0 : 4; // Or it may be as wrong as the C library is.
        for (int is_double = 0; is_double < 2; is_double++) {
            bench b = prepare(context, cpu, f->op, is_double ? FW_F64 : FW_F32);
            double worst = worst_error(&b, f);
            printf("%s of %s: %.2f ULP, of %g allowed\n", fw_op_describe(f->op)->name, fw_dtype_name(b.dtype),
                   worst, f->bounds[is_double]);
            is_within = is_within && worst <= f->bounds[is_double] + is_double * slack;
        }
    }
    cpu->destroy(cpu);
    CHECK(is_within);
}

TEST(a_power_that_a_float_can_hold_is_exact) {
    enum { EXPONENTS = 32 };
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    for (int is_double = 0; is_double < 2; is_double++) {
        bench b = prepare(context, cpu, FW_OP_POW, is_double ? FW_F64 : FW_F32);
        for (int n = 0; n < CHUNK; n++) {
            fw_scalar_store(b.dtype, b.operands[0], n,
                            (fw_scalar){.real = (n - n % EXPONENTS) / (double)EXPONENTS - 20});
            fw_scalar_store(b.dtype, b.operands[1], n, (fw_scalar){.real = n % EXPONENTS});
        }
        run(&b);
        double power = 1;
        for (int n = 0; n < CHUNK; n++) {
            power = n % EXPONENTS ? power * fw_scalar_load(b.dtype, b.operands[0], n).real : 1;
            CHECK(fabs(power) >= (is_double ? 0x1p53 : 0x1p24) ||
                  fw_scalar_load(b.dtype, b.result, n).real == power);
        }
    }
    cpu->destroy(cpu);
}

// Of every length, so that they lie on both sides of what a double can divide.
static int64_t draw_integer(uint64_t *counter) {
    uint64_t kind = next_random(counter);
    int64_t bits = (int64_t)next_random(counter);
    return (kind >> 8 & 3 ? bits : INT64_MAX ^ bits >> 63) >> (kind & 63);
}

TEST(integers_divide_and_raise_exactly) {
    static const fw_op ops[] = {FW_OP_DIV, FW_OP_REM, FW_OP_POW};
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    uint64_t counter = 0;
    for (size_t trial = 0; trial < 2 * FW_COUNT(ops); trial++) {
        bench b = prepare(context, cpu, ops[trial / 2], trial % 2 ? FW_I64 : FW_I32);
        for (uint64_t chunk = 0; chunk < RANDOM_CHUNKS * effort(); chunk++) {
            for (int n = 0; n < 2 * CHUNK; n++) {
                fw_scalar_store(b.dtype, b.operands[n % 2], n / 2,
                                (fw_scalar){.integer = draw_integer(&counter)});
            }
            run(&b);
            for (int n = 0; n < CHUNK; n++) {
                fw_scalar x[] = {fw_scalar_load(b.dtype, b.operands[0], n),
                                 fw_scalar_load(b.dtype, b.operands[1], n)};
                CHECK(fw_scalar_load(b.dtype, b.result, n).integer ==
                      fw_scalar_apply(b.op, b.dtype, b.dtype, x).integer);
            }
        }
    }
    cpu->destroy(cpu);
}
