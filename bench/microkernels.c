// Times each row of the table of micro-kernels that this processor can run, on one thread, in GFLOP/s: its
// loop alone, on operands in the nearest cache, and then whole matmuls, whose right operands rotate so that
// they come from memory. An argument picks the rows whose names contain it.
#include "cpu/processor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRIES = 7, ROTATED_BYTES = 96 << 20, OTHER_BYTES = 64 << 20 };

// N stands for an operand that lies by rows, and T for one that lies by columns.
static const struct {
    const char *layouts;
    int64_t rows, depth, columns;
} shapes[] = {
    {"NT", 128, 768, 768},  {"NT", 128, 768, 3072},   {"NT", 128, 3072, 768},   {"NN", 512, 768, 3072},
    {"NN", 512, 3072, 768}, {"NT", 1024, 1024, 1024}, {"TN", 1024, 1024, 1024}, {"NT", 1024, 1024, 16},
};

typedef struct {
    fw_simd simd;
    fw_tiling tiling;
    fw_packing packing;
    char *left, *right, *out;
    int64_t rotation;
} bench;

static double time_loop(bench *b) {
    enum { TILES = 2000, DEPTH = 128 };
    const fw_microkernel *kernel = b->tiling.kernel;
    fw_tile tile = {.a = b->left,
                    .panel = b->right,
                    .out = b->out,
                    .rows = kernel->rows,
                    .depth = DEPTH,
                    .a_stride = (int64_t)DEPTH / kernel->depth * kernel->left_bytes,
                    .out_stride = kernel->columns,
                    .count = TILES,
                    .fetch = &(fw_fetch){0},
                    .claim = &(fw_fetch){0}};
    if (kernel->begin) {
        kernel->begin();
    }
    double start = fw_seconds();
    kernel->multiply(&tile);
    double seconds = fw_seconds() - start;
    if (kernel->end) {
        kernel->end();
    }
    return 2.0 * TILES * DEPTH * kernel->rows * kernel->columns / seconds;
}

static fw_matrix matrix_of(const void *data, fw_dtype dtype, char layout, int64_t rows, int64_t columns) {
    return (fw_matrix){.data = data,
                       .dtype = dtype,
                       .row_stride = layout == 'N' ? columns : 1,
                       .column_stride = layout == 'N' ? 1 : rows};
}

static double time_matmul(bench *b, size_t shape) {
    const fw_microkernel *kernel = b->tiling.kernel;
    int64_t rows = shapes[shape].rows;
    int64_t depth = shapes[shape].depth;
    int64_t columns = shapes[shape].columns;
    int64_t bytes = depth * columns * fw_dtype_bytes(kernel->operands);
    b->rotation = b->rotation + bytes > ROTATED_BYTES ? 0 : b->rotation;
    fw_matrix left = matrix_of(b->left, kernel->operands, shapes[shape].layouts[0], rows, depth);
    fw_matrix right =
        matrix_of(b->right + b->rotation, kernel->operands, shapes[shape].layouts[1], depth, columns);
    b->rotation += bytes;
    fw_blocks blocks = fw_cut_blocks(&b->tiling, 1, rows, columns, fw_panel_unit(&b->simd), 1);
    double start = fw_seconds();
    for (int64_t task = 0; task < blocks.row_count * blocks.column_count; task++) {
        fw_block_start at = fw_find_block(&blocks, task);
        fw_product product = {.a = fw_matrix_corner(&b->simd, left, at.row, 0),
                              .b = fw_matrix_corner(&b->simd, right, 0, at.column),
                              .tiling = &b->tiling,
                              .rows = FW_MIN(blocks.rows, rows - at.row),
                              .depth = depth,
                              .columns = FW_MIN(blocks.columns, columns - at.column),
                              .out = b->out + (at.row * columns + at.column) * fw_dtype_bytes(kernel->sums),
                              .out_stride = columns,
                              .whole_rows = rows};
        fw_multiply_block(&b->simd, &product, &b->packing);
    }
    return 2.0 * (double)(rows * depth * columns) / (fw_seconds() - start);
}

static void time_row(bench *b) {
    double best[1 + FW_COUNT(shapes)] = {0};
    for (int round = 0; round < TRIES; round++) {
        for (size_t n = 0; n < FW_COUNT(best); n++) {
            double rate = n ? time_matmul(b, n - 1) : time_loop(b);
            best[n] = FW_MAX(best[n], rate / 1e9);
        }
    }
    printf("%s, in blocks of %d x %d x %d\n  the loop alone %13.1f\n", b->tiling.kernel->name,
           (int)b->tiling.rows, (int)b->tiling.depth, (int)b->tiling.columns, best[0]);
    for (size_t n = 0; n < FW_COUNT(shapes); n++) {
        printf("  %s %4d x %4d x %4d %6.1f\n", shapes[n].layouts, (int)shapes[n].rows, (int)shapes[n].depth,
               (int)shapes[n].columns, best[n + 1]);
    }
}

int main(int count, char **words) {
    static bench b;
    fw_instruction_set set;
    char *memory = fw_allocate_pages(ROTATED_BYTES + 2 * OTHER_BYTES);
    if (!memory || !fw_choose_instruction_set(&set)) {
        return 1;
    }
    memset(memory, 0x3c, ROTATED_BYTES + 2 * OTHER_BYTES); // An ordinary number in every type.
    b.simd = set.simd;
    b.left = memory;
    b.out = memory + OTHER_BYTES;
    b.right = b.out + OTHER_BYTES;
    double start = fw_seconds();
    double operations = b.simd.multiply_idly();
    printf("the limit of float32 %9.1f\n", operations / (fw_seconds() - start) / 1e9);
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (kernel->multiply && !(kernel->features & ~fw_cpu_features()) && fw_request_microkernel(kernel) &&
            (count < 2 || strstr(kernel->name, words[1]))) {
            b.tiling = fw_tiling_for(kernel, fw_cpu_caches());
            time_row(&b);
        }
    }
    return 0;
}
