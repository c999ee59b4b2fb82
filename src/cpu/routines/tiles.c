// The loops around a micro-kernel. A panel of `b` is packed and then meets every row of `a`, while the next
// panel is fetched from memory. Rows of `a` are read where they lie, if they can be.
//
// Where `b` is the larger operand and lies by columns, as the weight of a Linear does, packing would
// transpose it. The transpose of the product is then computed, so that only `a` and the result are. Each sum
// has the same terms in the same order either way.
#include "cpu/routines/simd.h"

#include <string.h>

// The rows that the micro-kernel reads and writes when it is asked for so many.
static int64_t touched_rows(const fw_microkernel *kernel, int64_t rows) {
    return kernel->rows_together ? (rows + kernel->rows_together - 1) & -kernel->rows_together : rows;
}

// A tile that hangs over the last row or column goes through memory of its own.
static void multiply_edge(const fw_simd *simd, const fw_microkernel *kernel, fw_tile *tile, int64_t columns) {
    _Alignas(64) float edge[FW_MAX_TILE_BYTES / sizeof(float)];
    int64_t floats = fw_dtype_bytes(kernel->sums) / (int64_t)sizeof(float); // In each sum.
    int64_t stride = kernel->columns * floats;
    fw_tile whole = *tile;
    if (tile->initial) {
        memset(edge, 0, (size_t)(touched_rows(kernel, tile->rows) * stride) * sizeof(float));
        simd->copy(edge, stride, tile->initial, tile->initial_stride * floats, tile->rows, columns * floats);
        whole.initial = edge;
    }
    whole.out = edge;
    whole.initial_stride = whole.out_stride = kernel->columns;
    kernel->multiply(&whole);
    simd->copy(tile->out, tile->out_stride * floats, edge, stride, tile->rows, columns * floats);
}

// So many tiles share the fetching. Runs that touch are one run.
static fw_fetch fetch_of(const char *start, int64_t runs, int64_t run_bytes, int64_t stride, int64_t tiles) {
    int64_t run_lines = fw_ceil_div(run_bytes == stride ? runs * run_bytes : run_bytes, FW_LINE_BYTES);
    int64_t lines = run_bytes == stride ? run_lines : runs * run_lines;
    return (fw_fetch){start, 0, run_lines * FW_LINE_BYTES, stride, lines, fw_ceil_div(lines, tiles)};
}

// The part of `b` that follows these columns: the next ones, or else the first of the next stretch.
// After the last comes whatever the caller will read next.
static fw_fetch fetch_after(const fw_simd *simd, const fw_product *p, int64_t k, int64_t depth,
                            int64_t column, int64_t width, int64_t tiles) {
    bool wraps = column + width >= p->columns;
    k += wraps ? depth : 0;
    column = wraps ? 0 : column + width;
    if (k >= p->depth + p->further) {
        return fetch_of(p->next, 1, p->next_bytes, 0, tiles);
    }
    depth = FW_MIN(depth, p->depth + p->further - k);
    width = FW_MIN(width, p->columns - column);
    fw_matrix next = fw_matrix_corner(simd, p->b, k, column);
    bool is_by_rows = next.column_stride == 1;
    return fetch_of(fw_matrix_element(&next, 0, 0), is_by_rows ? depth : width,
                    fw_matrix_bytes(&next, is_by_rows ? width : depth),
                    fw_matrix_bytes(&next, is_by_rows ? next.row_stride : next.column_stride), tiles);
}

// Up to `width` columns of the result.
static fw_fetch claim_of(const fw_product *p, int64_t column, int64_t width, int64_t tiles) {
    int64_t bytes = fw_dtype_bytes(p->tiling->kernel->sums);
    if (column >= p->columns) {
        return (fw_fetch){0};
    }
    return fetch_of((const char *)p->out + column * bytes, p->rows,
                    FW_MIN(width, p->columns - column) * bytes, p->out_stride * bytes, tiles);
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
    int64_t tiles = FW_MAX(p->rows / kernel->rows, 1);
    fw_fetch fetch = fetch_after(simd, p, k, tile.depth, column, kernel->columns, tiles);
    fw_fetch claim = claim_of(p, column + kernel->columns, kernel->columns, tiles);
    const char *a = tile.a;
    const char *initial = k ? p->out : p->initial;
    tile.fetch = &fetch;
    tile.claim = &claim;
    tile.initial_stride = k ? p->out_stride : p->initial_stride;
    tile.a_step = kernel->rows * tile.a_stride;
    tile.initial_step = kernel->rows * tile.initial_stride;
    tile.out_step = kernel->rows * tile.out_stride;
    for (int64_t row = 0; row < p->rows; row += tile.count * tile.rows) {
        int64_t left = p->rows - row;
        tile.rows = next_tile_rows(kernel, left);
        bool is_edge = columns < kernel->columns || touched_rows(kernel, tile.rows) != tile.rows;
        tile.count = is_edge ? 1 : FW_MAX(left / kernel->rows - (left % kernel->rows != 0), 1);
        tile.a = a + row * tile.a_stride;
        tile.out = (char *)p->out + (row * p->out_stride + column) * bytes;
        tile.initial = initial ? initial + (row * tile.initial_stride + column) * bytes : NULL;
        if (is_edge) {
            multiply_edge(simd, kernel, &tile, columns);
        } else {
            kernel->multiply(&tile);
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

// The rows of `a` fill whole panels.
static int64_t padded_rows(const fw_product *p) {
    return fw_ceil_div(p->rows, p->tiling->kernel->columns) * p->tiling->kernel->columns;
}

// Transposing the result costs about twice as much for each element as transposing an operand does.
static bool gains_by_transposing(const fw_product *p) {
    enum { ROWS_PER_IDLE_ROW = 32 };
    return p->tiling->kernel->operands == FW_F32 && p->b.row_stride == 1 && p->b.column_stride > 1 &&
           !p->b.places && p->columns <= FW_BLOCK_COLUMNS &&
           (padded_rows(p) - p->rows) * ROWS_PER_IDLE_ROW <= p->rows &&
           (p->columns - p->rows) * p->depth > 2 * p->rows * p->columns;
}

// One stretch of the transposed product. A few columns of `b` stay in the first cache and meet every panel.
// In the last stretch their sums go to the result, a group of columns at a time.
static void multiply_transposed(const fw_simd *simd, const fw_product *p, fw_packing *packing, int64_t k,
                                int64_t depth) {
    enum { GROUP = 48 };
    const fw_microkernel *kernel = p->tiling->kernel;
    int64_t stride = padded_rows(p);
    fw_fetch fetch = {0};
    fw_fetch claim = {0};
    fw_tile tile = {.panel = packing->rows,
                    .depth = depth,
                    .initial_stride = stride,
                    .out_stride = stride,
                    .count = stride / kernel->columns,
                    .panel_step = depth * kernel->columns * (int64_t)sizeof(float),
                    .initial_step = kernel->columns,
                    .out_step = kernel->columns,
                    .fetch = &fetch,
                    .claim = &claim};
    for (int64_t row = 0; row < p->rows; row += kernel->columns) {
        fw_matrix from = fw_transposed(fw_matrix_corner(simd, p->a, row, k));
        int64_t rows = FW_MIN(kernel->columns, p->rows - row);
        if (rows < kernel->columns) {
            memset(packing->rows + row * depth, 0, (size_t)tile.panel_step);
        }
        fw_pack_float_panel(simd, &(fw_packing_job){packing->rows + row * depth, kernel->columns, &from,
                                                    depth, rows, packing->decoded});
    }
    for (int64_t first = 0; first < p->columns; first += GROUP) {
        int64_t end = FW_MIN(first + GROUP, p->columns);
        float *sums = packing->sums + first * stride;
        if (k == 0 && p->initial) {
            for (int64_t n = 0; n < end - first;
                 n++) { // The padding must not hold subnormals, which are slow.
                memset(sums + n * stride + p->rows, 0, (size_t)(stride - p->rows) * sizeof *sums);
            }
            simd->transpose(sums, stride, (const float *)p->initial + first, p->initial_stride, p->rows,
                            end - first);
        }
        if (k + depth == p->depth) {
            claim = claim_of(p, first, GROUP, tile.count * (GROUP / kernel->rows));
        }
        for (int64_t column = first; column < end; column += tile.rows) {
            fw_matrix from = fw_transposed(fw_matrix_corner(simd, p->b, k, column));
            tile.rows = next_tile_rows(kernel, end - column);
            tile.a = from.data;
            tile.a_stride = from.row_stride * (int64_t)sizeof(float);
            if (from.codes || from.dtype != FW_F32) {
                fw_pack_float_panel(simd,
                                    &(fw_packing_job){packing->panel, depth, &from, tile.rows, depth, NULL});
                tile.a = packing->panel;
                tile.a_stride = depth * (int64_t)sizeof(float);
            }
            tile.out = packing->sums + column * stride;
            tile.initial = k || p->initial ? tile.out : NULL;
            fetch = fetch_after(simd, p, k, depth, column, tile.rows, tile.count);
            kernel->multiply(&tile);
        }
        if (k + depth == p->depth) {
            simd->transpose((float *)p->out + first, p->out_stride, sums, stride, end - first, p->rows);
        }
    }
}

void fw_multiply_tiles(const fw_simd *simd, const fw_product *p, fw_packing *packing) {
    const fw_microkernel *kernel = p->tiling->kernel;
    int64_t unit = FW_MAX(FW_CODE_RUN, kernel->depth);
    int64_t deepest = p->b.places ? p->depth : p->tiling->depth;
    int64_t step = fw_ceil_div(fw_ceil_div(p->depth, fw_ceil_div(p->depth, deepest)), unit) * unit;
    bool is_transposed = gains_by_transposing(p);
    if (kernel->begin) {
        kernel->begin();
    }
    for (int64_t k = 0; k < p->depth; k += step) {
        (is_transposed ? multiply_transposed : multiply_stretch)(simd, p, packing, k,
                                                                 FW_MIN(step, p->depth - k));
    }
    if (kernel->end) {
        kernel->end();
    }
}
