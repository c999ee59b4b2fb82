// The table of micro-kernels, and the sizes of the blocks that each takes in a processor's caches.
#include "cpu/formats/product.h"

#define FLOATS 1, 4, 4, fw_pack_float_rows, fw_pack_float_panel
#define PAIRS(depth) depth, 2 * (depth), 2 * (depth), fw_pack_pair_rows, fw_pack_pair_panel
#define INTEGERS(columns, loops) \
    FW_I8, FW_F32, 4, columns, FW_STRETCH, sizeof(fw_rounded_stretch), FW_UNPACKED_BYTES, .formats = &(loops)

// clang-format off
const fw_microkernel fw_microkernels[] = {
    // Name          Features       Operands, sums  Tile   Packing Loop
#ifdef __x86_64__
    {"f32_avx512",   FW_HAS_AVX512, FW_F32, FW_F32, 6, 64, FLOATS, fw_multiply_f32_avx512,   .reads_in_place = true},
    {"f32_avx2",     FW_HAS_AVX2,   FW_F32, FW_F32, 6, 16, FLOATS, fw_multiply_f32_avx2,     .reads_in_place = true},
#elif defined(__aarch64__)
    {"f32_neon",     FW_HAS_NEON,   FW_F32, FW_F32, 6, 16, FLOATS, fw_multiply_f32_neon,     .reads_in_place = true},
#endif
    {"f32_portable", 0,             FW_F32, FW_F32, 6, 8,  FLOATS, fw_multiply_f32_portable, .reads_in_place = true},
#ifdef __x86_64__
    {"bf16_amx",     FW_HAS_AVX512_BF16 | FW_HAS_AMX_BF16, FW_BF16, FW_F32, 32, 32, PAIRS(32), fw_multiply_bf16_amx,
     .rows_together = 16, .begin = fw_configure_tiles, .end = fw_release_tiles},
    {"bf16_avx512",  FW_HAS_AVX512_BF16,                   FW_BF16, FW_F32, 6, 64,  PAIRS(2),  fw_multiply_bf16_avx512,
     .reads_in_place = true},

    {"i8_avx512_vnni", FW_HAS_AVX512_VNNI, INTEGERS(32, fw_formats_avx512_vnni)},
    {"i8_avx_vnni",    FW_HAS_AVX_VNNI,    INTEGERS(16, fw_formats_avx_vnni)},
    {"i8_avx2",        FW_HAS_AVX2,        INTEGERS(16, fw_formats_avx2)},
#elif defined(__aarch64__)
    {"i8_neon_dot",    FW_HAS_NEON_DOT,    INTEGERS(8, fw_formats_neon_dot)},
    {"i8_neon",        FW_HAS_NEON,        INTEGERS(8, fw_formats_neon)},
#endif
    {"i8_portable",    0,                  INTEGERS(8, fw_formats_portable)},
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

// A thin product waits for memory, and a shallow one for its result, so neither gains from quicker
// multipliers.
const fw_tiling *fw_tiling_of(const fw_simd *simd, fw_dtype dtype, int64_t rows, int64_t depth) {
    enum { SHALLOWEST = 16 };
    bool gains = simd->tilings[dtype].kernel && rows > FW_THIN_ROWS && depth >= SHALLOWEST;
    return &simd->tilings[gains ? dtype : FW_F32];
}
