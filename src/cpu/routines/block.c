// The matmul of one block of rows, in f32. A panel of `b` is packed and then meets every row, while the next
// panel is fetched from memory. Rows of `a` are read where they lie, if they can be.
#include "cpu/routines/simd.h"

#include <string.h>

enum { UNEXPANDED_ROWS = 8, SPARE_ROWS = 3 };

// How many bytes so many of its elements take.
static int64_t bytes_in(const fw_matrix *matrix, int64_t elements) {
    if (matrix->codes && matrix->codes->format) {
        const fw_block_format *format = &fw_block_formats[fw_format_in(matrix->codes->format)];
        return elements * format->bytes / format->elements;
    }
    return matrix->codes && matrix->codes->table ? elements / 2 : elements * fw_dtype_bytes(matrix->dtype);
}

static const char *element_of(const fw_matrix *matrix, int64_t row, int64_t column) {
    const char *start = matrix->codes ? (const void *)matrix->codes->codes : matrix->data;
    return start +
           bytes_in(matrix, matrix->first + row * matrix->row_stride + column * matrix->column_stride);
}

static void pack_codes(const fw_simd *simd, fw_packing *packing, fw_matrix from, int64_t rows,
                       int64_t columns) {
    fw_expansion *expand = from.codes->format ? simd->expand_format : simd->expand;
    if (from.column_stride == 1) {
        expand(packing->panel, simd->tile_columns, from.codes, from.first, rows, columns);
    } else {
        expand(packing->decoded, rows, from.codes, from.first, columns, rows);
        simd->transpose(packing->panel, simd->tile_columns, packing->decoded, rows, columns, rows);
    }
}

// A half matrix has a stride of 1 too, unless that dimension has one element.
static void pack(const fw_simd *simd, float *to, int64_t stride, fw_matrix from, int64_t rows,
                 int64_t columns, float *spare) {
    bool is_by_rows = from.column_stride == 1 || (columns == 1 && from.row_stride != 1);
    if (from.places) {
        simd->transpose_to(to, stride, from.places, from.data, from.column_stride, columns, rows);
    } else if (from.dtype == FW_F32 && is_by_rows) {
        simd->copy(to, stride, from.data, from.row_stride, rows, columns);
    } else if (from.dtype == FW_F32) {
        simd->transpose(to, stride, from.data, from.column_stride, columns, rows);
    } else if (is_by_rows) {
        for (int64_t i = 0; i < rows; i++) {
            simd->widen(to + i * stride, element_of(&from, i, 0), from.dtype, columns);
        }
    } else {
        for (int64_t j = 0; j < columns; j += simd->tile_columns) {
            int64_t count = FW_MIN(simd->tile_columns, columns - j);
            for (int64_t n = 0; n < count; n++) {
                simd->widen(spare + n * rows, element_of(&from, 0, j + n), from.dtype, rows);
            }
            simd->transpose(to + j, stride, spare, rows, count, rows);
        }
    }
}

// A pack is its panels, one after another. The last one may be narrower.
fw_matrix fw_matrix_corner(const fw_simd *simd, fw_matrix matrix, int64_t row, int64_t column) {
    if (matrix.pack.rows) {
        column += matrix.pack.column;
        int64_t width = FW_MIN(simd->tile_columns, matrix.pack.columns - column);
        const float *panel = (const float *)matrix.data + column * matrix.pack.rows;
        return (fw_matrix){.data = panel + (matrix.pack.row + row) * width,
                           .dtype = FW_F32,
                           .row_stride = width,
                           .column_stride = 1};
    }
    if (matrix.codes) {
        matrix.first += row * matrix.row_stride + column * matrix.column_stride;
    } else {
        matrix.data = element_of(&matrix, row, column);
    }
    return matrix;
}

fw_matrix fw_packed_matrix(const fw_array *pack, int64_t row, int64_t column) {
    const int64_t *sizes = pack->sizes + pack->rank - 3;
    int64_t rows = (pack->rank == 4 ? sizes[-1] : 1) * sizes[0] * sizes[1];
    return (fw_matrix){.data = pack->data, .dtype = FW_F32, .pack = {rows, sizes[2], row, column}};
}

static void start_with_initial(const fw_product *p) {
    for (int64_t i = 0; i < p->rows && p->initial != p->out; i++) {
        for (int64_t j = 0; j < p->columns; j++) {
            p->out[i * p->out_stride + j] = p->initial ? p->initial[i * p->initial_stride + j] : 0;
        }
    }
}

// With so few rows, packing would cost more than it saves. Short dot products spend much of their time on
// adding up their lanes, and a matrix that lies by rows is cheap to pack.
static bool is_thin(const fw_product *p) {
    int64_t most = p->depth < 32                            ? 2
                   : p->depth < 256 || p->b.row_stride != 1 ? FW_THIN_ROWS / 2
                                                            : FW_THIN_ROWS;
    return FW_MAX(p->rows, p->whole_rows) <= most && p->a.column_stride == 1 && !p->b.codes && !p->b.places &&
           (p->b.row_stride == 1 || p->b.column_stride == 1);
}

// The depth is cut to fit the worker's memory, which holds the rows as floats and then as they are arranged.
static void multiply_unpacked(const fw_simd *simd, const fw_product *p, fw_packing *packing) {
    int64_t room = (int64_t)FW_COUNT(packing->rows) / (2 * FW_MAX(p->rows, p->whole_rows) + SPARE_ROWS);
    int64_t step = fw_ceil_div(fw_ceil_div(p->depth, fw_ceil_div(p->depth, room / 64 * 64)), 64) * 64;
    bool is_by_columns = p->b.row_stride == 1;
    start_with_initial(p);
    for (int64_t k = 0; k < p->depth; k += step) {
        fw_thin_product thin = {.x = (const void *)element_of(&p->a, 0, k),
                                .matrix = element_of(&p->b, k, 0),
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
                simd->widen(packing->rows + i * step, element_of(&p->a, i, k), p->a.dtype, thin.depth);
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
    _Static_assert(4 * FW_COUNT(packing->decoded) >= FW_COUNT(packing->rows), "and so do its sums");
    int64_t most = FW_MIN(FW_CODE_ROWS, (int64_t)FW_COUNT(packing->rows) / p->depth);
    for (int64_t row = 0; row < p->rows; row += most) {
        fw_code_product part = {.x = (const void *)element_of(&p->a, row, 0),
                                .out = p->out + row * p->out_stride,
                                .spare = packing->rows,
                                .spare_sums = packing->decoded,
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

// A tile that hangs over the last column goes through memory of its own.
static void multiply_edge(const fw_simd *simd, fw_tile tile, int64_t columns) {
    float edge[FW_TILE_ROWS * FW_MAX_TILE_COLUMNS] = {0};
    fw_tile whole = tile;
    if (tile.initial) {
        simd->copy(edge, FW_MAX_TILE_COLUMNS, tile.initial, tile.initial_stride, tile.rows, columns);
    }
    whole.initial = whole.out = edge;
    whole.initial_stride = whole.out_stride = FW_MAX_TILE_COLUMNS;
    simd->multiply_tile(&whole);
    simd->copy(tile.out, tile.out_stride, edge, FW_MAX_TILE_COLUMNS, tile.rows, columns);
}

// Aims the tile's fetching at the panel after this one, and returns how many runs of memory that has.
static int64_t aim_fetch(const fw_simd *simd, fw_tile *tile, const fw_product *p, int64_t k, int64_t column) {
    int64_t width = simd->tile_columns;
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
    tile->fetch = element_of(&next, 0, 0);
    tile->fetch_run_lines = fw_ceil_div(bytes_in(&next, is_by_rows ? columns : depth), 64);
    tile->fetch_stride = bytes_in(&next, is_by_rows ? next.row_stride : next.column_stride);
    return is_by_rows ? depth : columns;
}

// The last two tiles share their rows, since a very short one has too few sums to keep the multipliers busy.
static int64_t next_tile_rows(int64_t left) {
    return left <= FW_TILE_ROWS ? left : FW_MIN(FW_TILE_ROWS, fw_ceil_div(left, 2));
}

static void multiply_panel(const fw_simd *simd, const fw_product *p, fw_tile tile, int64_t k,
                           int64_t column) {
    int64_t columns = FW_MIN(simd->tile_columns, p->columns - column);
    int64_t runs = aim_fetch(simd, &tile, p, k, column);
    int64_t share = fw_ceil_div(runs, fw_ceil_div(p->rows, FW_TILE_ROWS));
    const float *a = tile.a;
    const char *fetch = tile.fetch;
    const float *initial = k ? p->out : p->initial;
    tile.initial_stride = k ? p->out_stride : p->initial_stride;
    for (int64_t row = 0, fetched = 0; row < p->rows; row += tile.rows, fetched += tile.fetch_runs) {
        tile.rows = next_tile_rows(p->rows - row);
        tile.a = a + row * tile.a_stride;
        tile.out = p->out + row * p->out_stride + column;
        tile.initial = initial ? initial + row * tile.initial_stride + column : NULL;
        tile.fetch_runs = FW_MIN(share, runs - fetched);
        tile.fetch = tile.fetch_runs ? fetch + fetched * tile.fetch_stride : NULL;
        if (columns == simd->tile_columns) {
            simd->multiply_tile(&tile);
        } else {
            multiply_edge(simd, tile, columns);
        }
    }
}

static const float *find_panel(const fw_simd *simd, const fw_product *p, fw_packing *packing, fw_matrix from,
                               int64_t depth, int64_t columns) {
    if (columns < simd->tile_columns) {
        memset(packing->panel, 0, (size_t)(depth * simd->tile_columns) * sizeof(float));
    } else if (p->b.pack.rows) {
        return from.data;
    }
    if (from.codes) {
        pack_codes(simd, packing, from, depth, columns);
    } else {
        pack(simd, packing->panel, simd->tile_columns, from, depth, columns, packing->decoded);
    }
    return packing->panel;
}

void fw_multiply_block(const fw_simd *simd, const fw_product *product, fw_packing *packing) {
    const fw_product *p = product;
    int64_t width = simd->tile_columns;
    bool reads_rows = p->a.dtype == FW_F32 && p->a.column_stride == 1;
    if (p->depth == 0) {
        start_with_initial(p);
        return;
    }
    if (p->b.codes && p->b.row_stride == 1 &&
        (p->whole_rows <= UNEXPANDED_ROWS || p->b.codes->is_interleaved)) {
        multiply_codes(simd, p, packing);
        return;
    }
    if (is_thin(p)) {
        multiply_unpacked(simd, p, packing);
        return;
    }
    int64_t step =
        fw_ceil_div(fw_ceil_div(p->depth, fw_ceil_div(p->depth, FW_PANEL_DEPTH)), FW_CODE_RUN) * FW_CODE_RUN;
    for (int64_t k = 0; k < p->depth; k += step) {
        fw_tile tile = {.a = fw_matrix_corner(simd, p->a, 0, k).data,
                        .depth = FW_MIN(step, p->depth - k),
                        .a_stride = p->a.row_stride,
                        .out_stride = p->out_stride};
        if (!reads_rows) {
            pack(simd, packing->rows, step, fw_matrix_corner(simd, p->a, 0, k), p->rows, tile.depth,
                 packing->decoded);
            tile.a = packing->rows;
            tile.a_stride = step;
        }
        for (int64_t column = 0; column < p->columns; column += width) {
            tile.panel = find_panel(simd, p, packing, fw_matrix_corner(simd, p->b, k, column), tile.depth,
                                    FW_MIN(width, p->columns - column));
            multiply_panel(simd, p, tile, k, column);
        }
    }
}
