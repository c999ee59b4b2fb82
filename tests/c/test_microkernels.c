// Every row of the table of micro-kernels that this processor can run, with its packing, against plain loops.
// Small whole numbers make every order of a sum exact.
#include "check.h"
#include "cpu/processor.h"

#include <stdio.h>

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

// Small caches cut even these products into several stretches of depth.
static void check_row(fw_context *context, const fw_microkernel *kernel, uint64_t seed) {
    static fw_packing packing;
    uint64_t random = seed;
    fw_instruction_set set;
    CHECK(fw_choose_instruction_set(&set));
    fw_tiling tiling = fw_tiling_for(kernel, seed % 3 ? (fw_caches){1 << 10, 16 << 10} : fw_cpu_caches());
    fw_product p = {.tiling = &tiling,
                    .rows = random_between(&random, 1, 2 * kernel->rows + 1),
                    .depth = random_between(&random, 1, seed % 5 ? 70 : 450),
                    .columns = random_between(&random, 1, 2 * kernel->columns + 1),
                    .whole_rows = FW_BLOCK_ROWS};
    p.a = draw_matrix(context, &random, kernel->operands, p.rows, p.depth, seed & 1);
    p.b = draw_matrix(context, &random, kernel->operands, p.depth, p.columns, seed & 2);
    fw_matrix bias = draw_matrix(context, &random, kernel->sums, 1, p.columns, true);
    uint64_t again = random;
    fw_matrix before = draw_matrix(context, &again, kernel->sums, p.rows, p.columns + 1, true);
    fw_matrix out = draw_matrix(context, &random, kernel->sums, p.rows, p.columns + 1, true);
    p.initial = seed & 4 ? bias.data : NULL;
    p.out = (void *)out.data;
    p.out_stride = out.row_stride;
    fw_multiply_block(&set.simd, &p, &packing);
    for (int64_t i = 0; i < p.rows; i++) {
        for (int64_t j = 0; j < p.columns; j++) {
            double sum = p.initial ? element(&bias, 0, j) : 0;
            for (int64_t k = 0; k < p.depth; k++) {
                sum += element(&p.a, i, k) * element(&p.b, k, j);
            }
            CHECK_THAT(element(&out, i, j) == sum, "%s gives %g for %g at [%d, %d]", kernel->name,
                       element(&out, i, j), sum, (int)i, (int)j);
        }
        CHECK(element(&out, i, p.columns) == element(&before, i, p.columns));
    }
}

// test_format_loops.c has the rows for quantized weights.
static bool can_run(const fw_microkernel *kernel) {
    return kernel->multiply && !(kernel->features & ~fw_cpu_features());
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

TEST(blocks_fit_a_workers_memory_whatever_the_caches) {
    const fw_packing *room = NULL;
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        CHECK(kernel->rows * kernel->columns * fw_dtype_bytes(kernel->sums) <= FW_MAX_TILE_BYTES);
        CHECK(FW_MAX_TILE_COLUMNS % kernel->columns == 0 && FW_BLOCK_ROWS % kernel->rows == 0);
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
