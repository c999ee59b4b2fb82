// The matmul of one block of rows. A few rows meet the right operand where it lies, and tiles.c takes more.
#include "cpu/routines/simd.h"

#include <string.h>

enum { UNEXPANDED_ROWS = 8, SPARE_ROWS = 3 };

static void copy_sums(void *to, int64_t to_stride, const void *from, int64_t stride, fw_dtype dtype,
                      int64_t rows, int64_t columns) {
    int64_t bytes = fw_dtype_bytes(dtype);
    for (int64_t i = 0; i < rows && from != to; i++) {
        char *row = (char *)to + i * to_stride * bytes;
        if (from) {
            memcpy(row, (const char *)from + i * stride * bytes, (size_t)(columns * bytes));
        } else {
            memset(row, 0, (size_t)(columns * bytes));
        }
    }
}

static void start_with_initial(const fw_product *p) {
    copy_sums(p->out, p->out_stride, p->initial, p->initial_stride, p->tiling->kernel->sums, p->rows,
              p->columns);
}

// With so few rows, packing would cost more than it saves. Short dot products spend much of their time on
// adding up their lanes, and a matrix that lies by rows is cheap to pack.
static bool is_thin(const fw_product *p) {
    int64_t most = p->depth < 32                            ? 2
                   : p->depth < 256 || p->b.row_stride != 1 ? FW_THIN_ROWS / 2
                                                            : FW_THIN_ROWS;
    return p->tiling->kernel->sums == FW_F32 && FW_MAX(p->rows, p->whole_rows) <= most &&
           p->a.column_stride == 1 && !p->b.codes && !p->b.places &&
           (p->b.row_stride == 1 || p->b.column_stride == 1);
}

// The depth is cut to fit the worker's memory, which holds the rows as floats and then as they are arranged.
static void multiply_unpacked(const fw_simd *simd, const fw_product *p, fw_packing *packing) {
    int64_t room = (int64_t)FW_COUNT(packing->rows) / (2 * FW_MAX(p->rows, p->whole_rows) + SPARE_ROWS);
    int64_t step = fw_ceil_div(fw_ceil_div(p->depth, fw_ceil_div(p->depth, room / 64 * 64)), 64) * 64;
    bool is_by_columns = p->b.row_stride == 1;
    start_with_initial(p);
    for (int64_t k = 0; k < p->depth; k += step) {
        fw_thin_product thin = {.x = (const void *)fw_matrix_element(&p->a, 0, k),
                                .matrix = fw_matrix_element(&p->b, k, 0),
                                .out = p->out,
                                .spare = packing->rows + p->rows * step,
                                .dtype = p->b.dtype,
                                .rows = p->rows,
                                .depth = FW_MIN(step, p->depth - k),
                                .columns = p->columns,
                                .x_stride = p->a.row_stride,
                                .stride = is_by_columns ? p->b.column_stride : p->b.row_stride,
                                .out_stride = p->out_stride};
        if (p->a.dtype != FW_F32) {
            for (int64_t i = 0; i < p->rows; i++) {
                simd->widen(packing->rows + i * step, fw_matrix_element(&p->a, i, k), p->a.dtype, thin.depth);
            }
            thin.x = packing->rows;
            thin.x_stride = step;
        }
        (is_by_columns ? simd->dot_columns : simd->add_rows)(&thin);
    }
}

// The same for a quantized weight, which is decoded in registers. Such a matmul has no initial values.
static void multiply_codes(const fw_simd *simd, const fw_product *p, fw_packing *packing) {
    _Static_assert(FW_COUNT(packing->rows) >= FW_LONGEST_CODE_ROW, "one row fits");
    int64_t most = FW_MIN(FW_CODE_ROWS, (int64_t)FW_COUNT(packing->rows) / p->depth);
    for (int64_t row = 0; row < p->rows; row += most) {
        fw_code_product part = {.x = (const void *)fw_matrix_element(&p->a, row, 0),
                                .out = (float *)p->out + row * p->out_stride,
                                .spare = packing->rows,
                                .rows = FW_MIN(most, p->rows - row),
                                .first = p->b.first / p->depth,
                                .columns = p->columns,
                                .out_stride = p->out_stride};
        if (p->a.dtype != FW_F32) { // Only with a format, whose loops can work in place.
            simd->widen(packing->rows, part.x, p->a.dtype, part.rows * p->depth);
            part.x = packing->rows;
        }
        (p->b.codes->format ? simd->dot_format : simd->dot_codes)(&part, p->b.codes);
    }
}

void fw_multiply_block(const fw_simd *simd, const fw_product *product, fw_packing *packing) {
    fw_product p = *product;
    p.tiling = p.tiling ? p.tiling : &simd->tilings[FW_F32];
    if (p.depth == 0) {
        start_with_initial(&p);
    } else if (p.b.codes && p.b.row_stride == 1 &&
               (p.whole_rows <= UNEXPANDED_ROWS || p.b.codes->is_interleaved)) {
        multiply_codes(simd, &p, packing);
    } else if (is_thin(&p)) {
        multiply_unpacked(simd, &p, packing);
    } else {
        fw_multiply_tiles(simd, &p, packing);
    }
}
