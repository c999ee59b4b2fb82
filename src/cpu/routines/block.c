// The matmul of one block of rows. A panel of `b` is packed and then meets every row, while the next
// panel is fetched from memory. Rows of `a` are read where they lie, if they can be.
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

// The rows that the micro-kernel reads and writes when it is asked for so many.
static int64_t touched_rows(const fw_microkernel *kernel, int64_t rows) {
    return kernel->rows_together ? (rows + kernel->rows_together - 1) & -kernel->rows_together : rows;
}

// A tile that hangs over the last row or column goes through memory of its own.
static void multiply_edge(const fw_simd *simd, const fw_microkernel *kernel, fw_tile tile, int64_t columns) {
    _Alignas(64) float edge[FW_MAX_TILE_BYTES / sizeof(float)];
    int64_t floats = fw_dtype_bytes(kernel->sums) / (int64_t)sizeof(float); // In each sum.
    int64_t stride = kernel->columns * floats;
    fw_tile whole = tile;
    if (tile.initial) {
        memset(edge, 0, (size_t)(touched_rows(kernel, tile.rows) * stride) * sizeof(float));
        simd->copy(edge, stride, tile.initial, tile.initial_stride * floats, tile.rows, columns * floats);
        whole.initial = edge;
    }
    whole.out = edge;
    whole.initial_stride = whole.out_stride = kernel->columns;
    kernel->multiply(&whole);
    simd->copy(tile.out, tile.out_stride * floats, edge, stride, tile.rows, columns * floats);
}

// Aims the tile's fetching at the panel after this one, and returns how many runs of memory that has.
static int64_t aim_fetch(const fw_simd *simd, fw_tile *tile, const fw_product *p, int64_t k, int64_t column) {
    int64_t width = p->tiling->kernel->columns;
    bool wraps = column + width >= p->columns;
    k += wraps ? tile->depth : 0;
    column = wraps ? 0 : column + width;
    if (k >= p->depth + p->further) {
        return 0;
    }
    int64_t depth = FW_MIN(tile->depth, p->depth + p->further - k);
    int64_t columns = FW_MIN(width, p->columns - column);
    fw_matrix next = fw_matrix_corner(simd, p->b, k, column);
    bool is_by_rows = next.column_stride == 1;
    tile->fetch = fw_matrix_element(&next, 0, 0);
    tile->fetch_run_lines = fw_ceil_div(fw_matrix_bytes(&next, is_by_rows ? columns : depth), 64);
    tile->fetch_stride = fw_matrix_bytes(&next, is_by_rows ? next.row_stride : next.column_stride);
    return is_by_rows ? depth : columns;
}

// The last two tiles share their rows, since a very short one has too few sums to keep the multipliers busy.
static int64_t next_tile_rows(const fw_microkernel *kernel, int64_t left) {
    return left <= kernel->rows ? left : FW_MIN(kernel->rows, touched_rows(kernel, fw_ceil_div(left, 2)));
}

static void multiply_panel(const fw_simd *simd, const fw_product *p, fw_tile tile, int64_t k,
                           int64_t column) {
    const fw_microkernel *kernel = p->tiling->kernel;
    int64_t bytes = fw_dtype_bytes(kernel->sums);
    int64_t columns = FW_MIN(kernel->columns, p->columns - column);
    int64_t runs = aim_fetch(simd, &tile, p, k, column);
    int64_t share = fw_ceil_div(runs, fw_ceil_div(p->rows, kernel->rows));
    const char *a = tile.a;
    const char *fetch = tile.fetch;
    const char *initial = k ? p->out : p->initial;
    tile.initial_stride = k ? p->out_stride : p->initial_stride;
    for (int64_t row = 0, fetched = 0; row < p->rows; row += tile.rows, fetched += tile.fetch_runs) {
        tile.rows = next_tile_rows(kernel, p->rows - row);
        tile.a = a + row * tile.a_stride;
        tile.out = (char *)p->out + (row * p->out_stride + column) * bytes;
        tile.initial = initial ? initial + (row * tile.initial_stride + column) * bytes : NULL;
        tile.fetch_runs = FW_MIN(share, runs - fetched);
        tile.fetch = tile.fetch_runs ? fetch + fetched * tile.fetch_stride : NULL;
        if (columns == kernel->columns && touched_rows(kernel, tile.rows) == tile.rows) {
            kernel->multiply(&tile);
        } else {
            multiply_edge(simd, kernel, tile, columns);
        }
    }
}

static const void *find_panel(const fw_simd *simd, const fw_product *p, fw_packing *packing, fw_matrix from,
                              int64_t depth, int64_t columns) {
    const fw_microkernel *kernel = p->tiling->kernel;
    if (columns < kernel->columns) {
        memset(packing->panel, 0,
               (size_t)(fw_ceil_div(depth, kernel->depth) * kernel->right_bytes * kernel->columns));
    } else if (p->b.pack.rows) {
        return from.data;
    }
    kernel->pack_panel(
        simd, &(fw_packing_job){packing->panel, kernel->columns, &from, depth, columns, packing->decoded});
    return packing->panel;
}

// One stretch of the depth, for every column.
static void multiply_stretch(const fw_simd *simd, const fw_product *p, fw_packing *packing, int64_t k,
                             int64_t depth) {
    const fw_microkernel *kernel = p->tiling->kernel;
    fw_matrix a = fw_matrix_corner(simd, p->a, 0, k);
    fw_tile tile = {.a = a.data,
                    .depth = fw_ceil_div(depth, kernel->depth) * kernel->depth,
                    .a_stride = a.row_stride * fw_dtype_bytes(a.dtype),
                    .out_stride = p->out_stride};
    if (!kernel->reads_in_place || a.dtype != kernel->operands || a.column_stride != 1 ||
        tile.depth != depth) {
        tile.a = packing->rows;
        tile.a_stride = tile.depth / kernel->depth * kernel->left_bytes;
        kernel->pack_rows(
            simd, &(fw_packing_job){packing->rows, tile.a_stride, &a, p->rows, depth, packing->decoded});
    }
    for (int64_t column = 0; column < p->columns; column += kernel->columns) {
        tile.panel = find_panel(simd, p, packing, fw_matrix_corner(simd, p->b, k, column), depth,
                                FW_MIN(kernel->columns, p->columns - column));
        multiply_panel(simd, p, tile, k, column);
    }
}

static void multiply_tiles(const fw_simd *simd, const fw_product *p, fw_packing *packing) {
    const fw_microkernel *kernel = p->tiling->kernel;
    int64_t unit = FW_MAX(FW_CODE_RUN, kernel->depth);
    int64_t deepest = p->b.places ? p->depth : p->tiling->depth;
    int64_t step = fw_ceil_div(fw_ceil_div(p->depth, fw_ceil_div(p->depth, deepest)), unit) * unit;
    if (kernel->begin) {
        kernel->begin();
    }
    for (int64_t k = 0; k < p->depth; k += step) {
        multiply_stretch(simd, p, packing, k, FW_MIN(step, p->depth - k));
    }
    if (kernel->end) {
        kernel->end();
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
        multiply_tiles(simd, &p, packing);
    }
}
