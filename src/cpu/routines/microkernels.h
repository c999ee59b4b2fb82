// A micro-kernel multiplies a few rows of the left operand by a panel, a packed strip of the right operand's
// columns, with its sums in registers. tiles.c has the loops around it.
//
// Each is one row of the table in microkernels.c. That row is all it needs to be chosen, to be tested by
// tests/c/test_microkernels.c and to be timed by bench/microkernels.c.
#ifndef FW_CPU_ROUTINES_MICROKERNELS_H
#define FW_CPU_ROUTINES_MICROKERNELS_H

#include "cpu/features.h"
#include "cpu/routines/fetch.h"
#include "cpu/routines/routines.h"

enum {
    FW_TILE_ROWS = 6, // In float32.
    FW_MAX_TILE_COLUMNS = 64,
    FW_MAX_TILE_BYTES = 4096, // Of its sums.

    // The most that a worker's memory has room for, in float32. An `fw_tiling` says how much the caches do.
    FW_PANEL_DEPTH = 384,
    FW_BLOCK_ROWS = 192,
    FW_BLOCK_COLUMNS = 384
};

// Some rows of `a` times a panel. The product is added to `initial`, which may be NULL. All the columns of
// the micro-kernel are read and written.
typedef struct {
    const void *a, *panel, *initial;
    void *out;
    int64_t rows, depth;                // The depth is padded to the micro-kernel's.
    int64_t a_stride;                   // In bytes.
    int64_t initial_stride, out_stride; // In elements.

    // It stands for so many tiles, which lie these steps apart. A call for each would cost a twelfth of the
    // time at a depth of 64.
    int64_t count;
    int64_t a_step, panel_step;     // In bytes.
    int64_t initial_step, out_step; // In elements.

    fw_fetch *fetch, *claim; // What will be read next, and what will be written.
} fw_tile;

// For sums of float32.
static inline void fw_next_tile(fw_tile *tile) {
    tile->a = (const char *)tile->a + tile->a_step;
    tile->panel = (const char *)tile->panel + tile->panel_step;
    tile->initial = tile->initial ? (const float *)tile->initial + tile->initial_step : NULL;
    tile->out = (float *)tile->out + tile->out_step;
    tile->count--;
}

typedef struct fw_matrix fw_matrix;

// A part of an operand to be packed. The depth is padded with zeros.
typedef struct {
    void *to;
    int64_t stride; // For the left operand, the bytes between its rows. For a panel, its full width.
    const fw_matrix *from;
    int64_t rows, columns;
    float *spare; // Room for a panel of floats, FW_PANEL_DEPTH * FW_MAX_TILE_COLUMNS.
} fw_packing_job;

typedef struct fw_format_loops fw_format_loops;
typedef void fw_packer(const fw_simd *simd, const fw_packing_job *job);
typedef void fw_tile_loop(const fw_tile *tile);

typedef struct {
    const char *name;
    uint32_t features;
    fw_dtype operands, sums;  // What its instructions multiply, and the type of a tile's `initial` and `out`.
    int rows, columns, depth; // Of a tile. It takes the depth so many elements at a time,
    int left_bytes, right_bytes; // which fill so many bytes of a packed row, and of one column of a panel.
    fw_packer *pack_rows, *pack_panel;
    fw_tile_loop *multiply;
    bool reads_in_place; // Whether dense rows of its type need no packing, unless they need padding.

    // A row for i8 multiplies quantized weights, and has these in place of the packers and the loop.
    const fw_format_loops *formats;

    // If not 0, the loop takes rows only so many at a time, a power of two. It then reads packed rows past
    // the last, and its `initial` and `out` must have room for them.
    int rows_together;

    // If set, the loop may run only between these two, on the same thread.
    void (*begin)(void), (*end)(void);
} fw_microkernel;

// For each type, from the best down. A row with no name ends it.
extern const fw_microkernel fw_microkernels[];

// A micro-kernel, and the most of each dimension that a block should have on this processor. The depth
// decides the order of sums, so the number of threads has no say in it.
typedef struct {
    const fw_microkernel *kernel;
    int64_t depth, rows, columns;
} fw_tiling;

fw_tiling fw_tiling_for(const fw_microkernel *kernel, fw_caches caches);
void fw_choose_microkernels(fw_simd *simd, uint32_t features, fw_caches caches);

// For a whole product of this type and size. That of float32 widens the half types.
const fw_tiling *fw_tiling_of(const fw_simd *simd, fw_dtype dtype, int64_t rows, int64_t depth);

// What the rows are made of.
fw_packer fw_pack_float_rows, fw_pack_float_panel, fw_pack_pair_rows, fw_pack_pair_panel;
fw_tile_loop fw_multiply_f32_avx512, fw_multiply_f32_avx2, fw_multiply_f32_neon, fw_multiply_f32_portable;
fw_tile_loop fw_multiply_bf16_amx, fw_multiply_bf16_avx512;
void fw_configure_tiles(void);
void fw_release_tiles(void);

#endif
