// Every row of the table of micro-kernels that this processor can run, with its packing, against plain loops.
// Small whole numbers make every order of a sum exact.
#include "check.h"
#include "cpu/processor.h"
#include "system.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

// With a random gap between its lines, which are its rows or its columns.
static fw_matrix draw_matrix(fw_context *context, uint64_t *random, fw_dtype dtype, int64_t rows,
                             int64_t columns, bool is_by_rows) {
    int64_t stride = (is_by_rows ? columns : rows) + random_between(random, 0, 2);
    int64_t count = stride * ((is_by_rows ? rows : columns) - 1) + (is_by_rows ? columns : rows);
    void *data = FW_NEW(context, char, (size_t)(count * fw_dtype_bytes(dtype)));
    for (int64_t n = 0; n < count; n++) {
        fw_scalar_store(dtype, data, n, (fw_scalar){.real = (double)random_between(random, -9, 9)});
    }
    return (fw_matrix){.data = data,
                       .dtype = dtype,
                       .row_stride = is_by_rows ? stride : 1,
                       .column_stride = is_by_rows ? 1 : stride};
}

static double element(const fw_matrix *matrix, int64_t row, int64_t column) {
    return fw_scalar_load(matrix->dtype, fw_matrix_element(matrix, row, column), 0).real;
}

// An infinity or a NaN must reach its own row or column, and no other.
static void spoil(uint64_t *random, const fw_matrix *matrix, int64_t rows, int64_t columns) {
    static const double spoilers[] = {INFINITY, -INFINITY, NAN};
    int64_t row = random_between(random, 0, rows - 1);
    int64_t column = random_between(random, 0, columns - 1);
    fw_scalar_store(matrix->dtype, (void *)fw_matrix_element(matrix, row, column), 0,
                    (fw_scalar){.real = spoilers[random_bits(random) % FW_COUNT(spoilers)]});
}

static void multiply(const fw_product *p) {
    static fw_packing packing;
    fw_instruction_set set;
    CHECK(fw_choose_instruction_set(&set));
    memset(&packing, 0xff, sizeof packing); // A NaN, in case padding is not written.
    fw_multiply_block(&set.simd, p, &packing);
}

// Small caches cut even these products into several stretches of depth.
static void check_row(fw_context *context, const fw_microkernel *kernel, uint64_t seed) {
    uint64_t random = seed;
    fw_tiling tiling = fw_tiling_for(kernel, seed % 3 ? (fw_caches){1 << 10, 16 << 10} : fw_cpu_caches());
    fw_product p = {.tiling = &tiling,
                    .rows = random_between(&random, 1, 2 * kernel->rows + 1),
                    .depth = random_between(&random, 1, seed % 5 ? 70 : 450),
                    .columns = random_between(&random, 1, 2 * kernel->columns + 1),
                    .whole_rows = FW_BLOCK_ROWS};
    // Whole panels of rows, or nearly, and many columns: the transpose of this product is computed.
    if (seed % 12 < 2 && kernel->operands == FW_F32) {
        p.rows = seed % 5 == 2 ? fw_ceil_div(48, kernel->columns) * kernel->columns - 1 : kernel->columns;
        p.columns = 2 * p.rows + random_between(&random, 0, 40);
        p.depth = 4 * p.rows + random_between(&random, 1, 40);
    }
    // Packing widens or rounds the other type.
    fw_dtype other = kernel->operands == FW_F32 ? FW_BF16 : FW_F32;
    p.a = draw_matrix(context, &random, seed % 7 == 1 ? other : kernel->operands, p.rows, p.depth, seed & 1);
    p.b =
        draw_matrix(context, &random, seed % 7 == 2 ? other : kernel->operands, p.depth, p.columns, seed & 2);
    if (seed & 8) {
        spoil(&random, &p.a, p.rows, p.depth);
        spoil(&random, &p.b, p.depth, p.columns);
    }
    fw_matrix bias = draw_matrix(context, &random, kernel->sums, 1, p.columns, true);
    uint64_t again = random;
    fw_matrix before = draw_matrix(context, &again, kernel->sums, p.rows + 1, p.columns + 1, true);
    fw_matrix out = draw_matrix(context, &random, kernel->sums, p.rows + 1, p.columns + 1, true);
    p.initial = seed & 4 ? bias.data : NULL;
    p.out = (void *)out.data;
    p.out_stride = out.row_stride;
    multiply(&p);
    for (int64_t i = 0; i <= p.rows; i++) {
        for (int64_t j = 0; j <= p.columns; j++) {
            bool is_inside = i < p.rows && j < p.columns;
            double sum = !is_inside ? element(&before, i, j) : p.initial ? element(&bias, 0, j) : 0;
            for (int64_t k = 0; is_inside && k < p.depth; k++) {
                sum += element(&p.a, i, k) * element(&p.b, k, j);
            }
            double found = element(&out, i, j);
            CHECK_THAT(found == sum || (isnan(found) && isnan(sum)), "%s gives %g for %g at [%d, %d]",
                       kernel->name, found, sum, (int)i, (int)j);
        }
    }
}

// test_format_loops.c has the rows for quantized weights.
static bool can_run(const fw_microkernel *kernel) {
    return kernel->multiply && !(kernel->features & ~fw_cpu_features()) && fw_request_microkernel(kernel);
}

static void check_rows(fw_context *context, uint64_t seed) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (can_run(kernel)) {
            check_row(context, kernel, seed);
        }
    }
}

TEST(each_row_multiplies) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        printf("%s %s\n", can_run(kernel) ? "runs" : "leaves out", kernel->name);
    }
    for_each_seed(48, check_rows);
}

// Convolution's weights are packed so. The places here turn the lines upside down.
static void check_places(fw_context *context, uint64_t seed) {
    enum { MOST = 50 };
    fw_instruction_set set;
    CHECK(fw_choose_instruction_set(&set));
    int64_t lines = random_between(&seed, 1, MOST);
    int64_t length = random_between(&seed, 1, MOST);
    fw_matrix from = draw_matrix(context, &seed, FW_F32, lines, length, true);
    float to[MOST][MOST] = {0};
    int32_t places[MOST];
    for (int n = 0; n < MOST; n++) {
        places[n] = MOST - 1 - n;
    }
    set.simd.transpose_to(&to[0][0], MOST, places, from.data, from.row_stride, lines, length);
    for (int n = 0; n < MOST; n++) {
        for (int line = 0; line < MOST; line++) {
            CHECK(to[places[n]][line] == (n < length && line < lines ? element(&from, line, n) : 0));
        }
    }
}

TEST(a_transpose_puts_its_lines_in_their_places) {
    for_each_seed(16, check_places);
}

static float product_of(const fw_microkernel *kernel, float x, float y) {
    fw_tiling tiling = fw_tiling_for(kernel, fw_cpu_caches());
    uint16_t factors[] = {fw_bf16_from_float(x), fw_bf16_from_float(y)};
    float out = NAN;
    multiply(&(fw_product){.a = {.data = factors, .dtype = FW_BF16, .row_stride = 1, .column_stride = 1},
                           .b = {.data = factors + 1, .dtype = FW_BF16, .row_stride = 1, .column_stride = 1},
                           .tiling = &tiling,
                           .rows = 1,
                           .depth = 1,
                           .columns = 1,
                           .out = &out,
                           .whole_rows = FW_BLOCK_ROWS});
    return out;
}

// As docs/numerics.md says.
TEST(only_the_rows_for_bfloat16_take_subnormals_as_zero) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (can_run(kernel)) {
            bool flushes = kernel->operands == FW_BF16;
            CHECK(product_of(kernel, 0x1p-130F, 0x1p100F) == (flushes ? 0 : 0x1p-30F));
            CHECK(product_of(kernel, 0x1p100F, 0x1p-130F) == (flushes ? 0 : 0x1p-30F));
            CHECK(product_of(kernel, 0x1p-65F, 0x1p-65F) == (flushes ? 0 : 0x1p-130F));
            CHECK(product_of(kernel, 0x1p-63F, 0x1p-63F) == 0x1p-126F);
            CHECK(product_of(kernel, 0x1p64F, -0x1p64F) == -INFINITY);
            CHECK((bool)isnan(product_of(kernel, 0x1p-130F, INFINITY)) == flushes);
        }
    }
}

TEST(blocks_fit_a_workers_memory_whatever_the_caches) {
    const fw_packing *room = NULL;
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        CHECK(kernel->rows * kernel->columns * fw_dtype_bytes(kernel->sums) <= FW_MAX_TILE_BYTES);
        CHECK(FW_MAX_TILE_COLUMNS % kernel->columns == 0 && FW_BLOCK_ROWS % kernel->rows == 0);
        CHECK(kernel->rows % FW_MAX(kernel->rows_together, 1) == 0);
        for (int64_t bytes = 1; bytes <= 1 << 30; bytes *= 2) {
            fw_tiling tiling = fw_tiling_for(kernel, (fw_caches){bytes, 16 * bytes});
            int64_t steps = tiling.depth / kernel->depth;
            CHECK(steps > 0 && tiling.depth % kernel->depth == 0 && tiling.depth % FW_CODE_RUN == 0);
            CHECK(steps * kernel->right_bytes * kernel->columns <= (int64_t)sizeof room->panel);
            CHECK(steps * kernel->left_bytes * FW_BLOCK_ROWS <= (int64_t)sizeof room->rows);
            CHECK(tiling.rows > 0 && tiling.rows <= FW_BLOCK_ROWS && tiling.rows % kernel->rows == 0);
            CHECK(tiling.columns >= FW_MAX_TILE_COLUMNS && tiling.columns <= FW_BLOCK_COLUMNS);
        }
    }
}

TEST(each_set_of_features_gets_the_best_row_that_it_has) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        fw_simd simd = {0};
        fw_choose_microkernels(&simd, kernel->features, fw_cpu_caches());
        CHECK_THAT(simd.tilings[kernel->operands].kernel == kernel, "%s is never chosen", kernel->name);
    }
}

#ifdef __x86_64__
TEST(another_library_may_change_the_tiles_between_blocks) {
    static const uint8_t other_shapes[64] = {[0] = 1, [16] = 8, [48] = 3};
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (kernel->features & FW_AMX_FEATURES && can_run(kernel)) {
            CHECK(product_of(kernel, 3, 5) == 15);
            __asm__ volatile("ldtilecfg %0" ::"m"(other_shapes));
            CHECK(product_of(kernel, 3, 7) == 21);
        }
    }
}

static const char *row_for(uint32_t features, const char *limit, int64_t rows) {
    fw_instruction_set set;
    set_variable("FATWOOD_CPU_ISA", limit);
    bool is_known = fw_instruction_set_for(&set, features, fw_cpu_caches());
    set_variable("FATWOOD_CPU_ISA", NULL);
    CHECK(is_known);
    return fw_tiling_of(&set.simd, FW_BF16, rows, 64)->kernel->name;
}

TEST(bfloat16_is_widened_where_its_own_instructions_gain_nothing) {
    uint32_t zen = FW_HAS_AVX2 | FW_HAS_AVX512 | FW_HAS_AVX512_BF16;
    uint32_t xeon = zen | FW_IS_INTEL | FW_HAS_AMX_BF16;
    CHECK(strcmp(row_for(zen, NULL, 17), "bf16_avx512") == 0);
    CHECK(strcmp(row_for(xeon, NULL, 17), "bf16_amx") == 0);
    CHECK(strcmp(row_for(xeon, NULL, 16), "f32_avx512") == 0);
    CHECK(strcmp(row_for(zen | FW_IS_INTEL, NULL, 17), "f32_avx512") == 0);
    CHECK(strcmp(row_for(xeon, "avx512", 17), "f32_avx512") == 0);
    CHECK(strcmp(row_for(zen, "avx2", 17), "f32_avx2") == 0);
}
#endif
