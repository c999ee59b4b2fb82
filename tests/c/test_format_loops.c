// The loops of cpu/formats, for every row of the table of micro-kernels that this processor can run, against
// plain loops over the decoded weight.
#include "check.h"
#include "cpu/formats/product.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    fw_codes weight;
    float *x, *decoded;
    int64_t rows;
} problem;

static void *allocate(fw_context *context, int64_t bytes) {
    return FW_NEW(context, char, (size_t)bytes);
}

// With `is_extreme`, all codes are the least or the greatest, and so are all the elements of x.
static problem draw(fw_context *context, uint64_t seed, fw_format_number number, bool is_extreme) {
    static const fw_dtype dtypes[] = {FW_F32, FW_F16, FW_BF16};
    const fw_block_format *format = &fw_block_formats[number];
    int64_t group = format->group ? format->group : FW_STRETCH * random_between(&seed, 1, 3);
    int64_t unit = FW_MAX(format->elements, group);
    fw_codes w = {.rows = format->group ? random_between(&seed, 1, 40) : 8 * random_between(&seed, 1, 5),
                  .columns = unit * random_between(&seed, 1, 600 / unit),
                  .block = group,
                  .format = fw_format_flags(number, FW_F32),
                  .scale_dtype = dtypes[random_bits(&seed) % 3],
                  .dtype = FW_F32};
    int64_t blocks = w.rows * w.columns / format->elements;
    int64_t groups = w.rows * w.columns / group;
    uint8_t *codes = allocate(context, blocks * format->bytes);
    for (int64_t n = 0; n < blocks; n++) {
        uint8_t *block = codes + n * format->bytes;
        for (int byte = 0; byte < format->bytes; byte++) {
            block[byte] =
                (uint8_t)(is_extreme ? (n % 2 * 255) ^ format->codes.flip : random_between(&seed, 0, 255));
        }
        for (int k = 0; k < 2; k++) {
            int place = k ? format->minimum_at : format->scale_at;
            if (place != FW_NOWHERE) {
                memcpy(block + place, &(uint16_t){fw_f16_from_float((float)random_real(&seed, -1, 1))}, 2);
            }
        }
    }
    w.codes = codes;
    int64_t parts = format->group ? 0 : random_between(&seed, 0, 2);
    void *scales = parts ? allocate(context, groups * fw_dtype_bytes(w.scale_dtype)) : NULL;
    for (int64_t n = 0; scales && n < groups; n++) {
        fw_scalar_store(w.scale_dtype, scales, n, (fw_scalar){.real = random_real(&seed, -1, 1)});
    }
    uint8_t *zeros = parts == 2 ? allocate(context, groups * format->codes.low.bits / 8) : NULL;
    for (int64_t n = 0; zeros && n < groups * format->codes.low.bits / 8; n++) {
        zeros[n] = (uint8_t)random_bits(&seed);
    }
    w.scales = scales;
    w.zeros = zeros;
    problem p = {.weight = w, .rows = random_bits(&seed) % 3 ? random_between(&seed, 2, 7) : 1};
    p.x = FW_NEW(context, float, (size_t)(p.rows * w.columns));
    for (int64_t n = 0; n < p.rows * w.columns; n++) {
        int64_t stretch = n / FW_STRETCH;
        p.x[n] = (float)((is_extreme ? 1 : random_real(&seed, -1, 1)) * (double)(stretch % 5 - 2));
    }
    p.decoded = FW_NEW(context, float, (size_t)(w.rows * w.columns));
    fw_simd_portable.expand_format(p.decoded, w.columns, &w, 0, w.rows, w.columns);
    return p;
}

static void *scratch(fw_queue *queue, size_t bytes) {
    static _Alignas(256) char memory[1 << 21];
    (void)queue;
    CHECK(bytes <= sizeof memory);
    return memory;
}

// Its panels are so shallow that even these products take several.
static float *multiply(fw_context *context, const fw_microkernel *kernel, const problem *p, uint32_t flags) {
    fw_simd simd = fw_simd_portable;
    simd.tilings[FW_I8] = fw_tiling_for(kernel, (fw_caches){1 << 10, 32 << 10});
    float *out = FW_NEW(context, float, (size_t)(p->rows * p->weight.rows));
    fw_array arrays[] = {{.data = out, .dtype = FW_F32, .sizes = {1, p->rows, p->weight.rows}},
                         {.data = p->x, .dtype = FW_F32, .sizes = {1, p->rows, p->weight.columns}}};
    CHECK(fw_scales_sums(flags, &arrays[1], &p->weight));
    CHECK(fw_multiply_format(&simd, flags, arrays, &p->weight, NULL, &(fw_queue){.scratch = scratch}));
    return out;
}

static float *rounded(fw_context *context, const float *x, int64_t count) {
    float *result = FW_NEW(context, float, (size_t)count);
    for (int64_t first = 0; first < count; first += FW_STRETCH) {
        float peak = 0;
        for (int64_t n = first; n < first + FW_STRETCH; n++) {
            peak = fmaxf(peak, fabsf(x[n]));
        }
        for (int64_t n = first; peak > 0 && n < first + FW_STRETCH; n++) {
            result[n] = rintf(x[n] * (INT8_MAX / peak)) * (peak / INT8_MAX);
        }
    }
    return result;
}

static bool can_run(const fw_microkernel *kernel, uint32_t features) {
    return kernel->formats && !(kernel->features & ~features);
}

// A minimum is applied to a whole sum, so errors go with the weight's range and not its values.
static void check_product(fw_context *context, const problem *p, uint32_t flags) {
    int64_t depth = p->weight.columns;
    const float *x = flags ? rounded(context, p->x, p->rows * depth) : p->x;
    double tolerance = 0;
    for (int64_t n = 0; n < p->weight.rows * depth; n++) {
        tolerance = fmax(tolerance, 4 * FLT_EPSILON * (double)depth * fabsf(p->decoded[n]));
    }
    uint32_t features = fw_cpu_features();
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        const float *out = can_run(kernel, features) ? multiply(context, kernel, p, flags) : NULL;
        for (int64_t n = 0; out && n < p->rows * p->weight.rows; n++) {
            double sum = 0;
            for (int64_t k = 0; k < depth; k++) {
                sum += x[n / p->weight.rows * depth + k] * (double)p->decoded[n % p->weight.rows * depth + k];
            }
            CHECK_THAT(fabs(out[n] - sum) <= tolerance, "%s gives %.9g for %.9g at %d, in %s", kernel->name,
                       out[n], sum, (int)n, fw_format_names[fw_format_in(p->weight.format)]);
        }
    }
}

static void check_formats(fw_context *context, uint64_t seed) {
    for (fw_format_number number = 1; number < FW_FORMAT_COUNT; number++) {
        if (fw_holds_integers(&fw_block_formats[number])) {
            problem p = draw(context, seed * FW_FORMAT_COUNT + number, number, seed % 3 == 2);
            check_product(context, &p, FW_QUANTIZED_INT8);
            check_product(context, &p, 0);
        }
    }
}

TEST(each_row_multiplies_each_format) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (can_run(kernel, fw_cpu_features())) {
            printf("runs %s\n", kernel->name);
        }
    }
    for_each_seed(9, check_formats);
}

static void check_spoiled_row(fw_context *context, uint64_t seed) {
    static const float spoilers[] = {NAN, -NAN, INFINITY, -INFINITY};
    problem p = draw(context, seed, seed % 3 ? FW_FORMAT_q4_0 : FW_FORMAT_q8_0, false);
    float spoiler = spoilers[seed % FW_COUNT(spoilers)];
    p.x[random_between(&seed, 0, p.weight.columns - 1)] = spoiler;
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        const float *out =
            can_run(kernel, fw_cpu_features()) ? multiply(context, kernel, &p, FW_QUANTIZED_INT8) : NULL;
        for (int64_t n = 0; out && n < p.rows * p.weight.rows; n++) {
            CHECK(n < p.weight.rows ? isnan(out[n]) : isfinite(out[n]));
        }
    }
}

TEST(an_element_that_is_not_finite_spoils_its_row_and_no_other) {
    for_each_seed(12, check_spoiled_row);
}

// Only a format without a minimum has weights that are 0 whatever their scale.
static void check_large_element(fw_context *context, uint64_t seed) {
    fw_format_number number = 1 + seed % (FW_FORMAT_COUNT - 1);
    if (!fw_holds_integers(&fw_block_formats[number]) || fw_block_formats[number].minimum_at != FW_NOWHERE) {
        return;
    }
    problem p = draw(context, seed, number, false);
    int64_t depth = p.weight.columns;
    int64_t place = 0;
    while (place < p.weight.rows * depth - 1 && p.decoded[place] != 0) {
        place++;
    }
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (can_run(kernel, fw_cpu_features()) && p.decoded[place] == 0) {
            p.x[place % depth] = 0;
            float expected = multiply(context, kernel, &p, 0)[place / depth];
            p.x[place % depth] = 0x1p87F;
            float found = multiply(context, kernel, &p, 0)[place / depth];
            CHECK_THAT(found == expected, "%s gives %.9g for %.9g, in %s", kernel->name, found, expected,
                       fw_format_names[number]);
        }
    }
}

TEST(a_large_float_leaves_no_trace_where_its_weight_is_0) {
    for_each_seed(5 * FW_FORMAT_COUNT, check_large_element);
}
