// The table of micro-kernels, and the sizes of the blocks that each takes in a processor's caches.
#include "cpu/routines/simd.h"

#define FLOATS 4, 4, fw_pack_float_rows, fw_pack_float_panel

// clang-format off
const fw_microkernel fw_microkernels[] = {
    // Name          Features       Operands, sums  Tile       Packing Loop                      In place
#ifdef __x86_64__
    {"f32_avx512",   FW_HAS_AVX512, FW_F32, FW_F32, 6, 64, 1,  FLOATS, fw_multiply_f32_avx512,   true},
    {"f32_avx2",     FW_HAS_AVX2,   FW_F32, FW_F32, 6, 16, 1,  FLOATS, fw_multiply_f32_avx2,     true},
#elif defined(__aarch64__)
    {"f32_neon",     FW_HAS_NEON,   FW_F32, FW_F32, 6, 16, 1,  FLOATS, fw_multiply_f32_neon,     true},
#endif
    {"f32_portable", 0,             FW_F32, FW_F32, 6, 8, 1,   FLOATS, fw_multiply_f32_portable, true},
    {0},
};
// clang-format on

// The largest multiple of `unit` up to `wanted` and `most`, but at least one.
static int64_t fit(int64_t wanted, int64_t most, int64_t unit) {
    return FW_MAX(FW_MIN(wanted, most) / unit, 1) * unit;
}

// A panel meets every row of a block, so it should stay in the first cache. If that would leave it so shallow
// that adding up its tiles took long, it streams from the second. That one holds the block's rows, which meet
// every panel.
fw_tiling fw_tiling_for(const fw_microkernel *kernel, fw_caches caches) {
    enum { SHALLOWEST = 192 };
    const fw_packing *room = NULL;
    int64_t panel_bytes = (int64_t)kernel->columns * kernel->right_bytes;
    int64_t near = caches.first * 3 / 4 / panel_bytes * kernel->depth;
    int64_t far = caches.second / 4 / panel_bytes * kernel->depth;
    int64_t deepest = FW_MIN((int64_t)sizeof room->panel / panel_bytes,
                             (int64_t)sizeof room->rows / FW_BLOCK_ROWS / kernel->left_bytes) *
                      kernel->depth;
    int64_t depth = fit(near >= SHALLOWEST ? near : far, deepest, FW_MAX(FW_CODE_RUN, kernel->depth));
    int64_t row_bytes = depth / kernel->depth * kernel->left_bytes;
    int64_t rows = fit(caches.second * 9 / 16 / row_bytes, FW_BLOCK_ROWS, kernel->rows);
    return (fw_tiling){kernel, depth, rows, FW_BLOCK_COLUMNS};
}

void fw_choose_microkernels(fw_simd *simd, uint32_t features, fw_caches caches) {
    for (const fw_microkernel *kernel = fw_microkernels; kernel->name; kernel++) {
        if (!(kernel->features & ~features) && !simd->tilings[kernel->operands].kernel) {
            simd->tilings[kernel->operands] = fw_tiling_for(kernel, caches);
        }
    }
    simd->features = features;
}
