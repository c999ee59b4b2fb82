// Matmuls by a weight with a format of graph/formats.h that never compute its elements. They sum the products
// with its codes, and scale each sum once.
//
// The weight is read where it lies, and transposed in registers so that each lane of a vector holds four
// codes of another of its rows. No sum ever crosses lanes. The left operand is taken in stretches of 32
// elements, which are either rounded to eight bits and multiplied in integers, or kept as floats.
#ifndef FW_CPU_FORMATS_PRODUCT_H
#define FW_CPU_FORMATS_PRODUCT_H

#include "cpu/routines/simd.h"

enum { FW_STRETCH = FW_CODE_RUN, FW_STRETCH_WORDS = FW_STRETCH / 4 };

// The weight has a scale for each stretch, or for each half of one. That is a group, and the members with two
// entries have one for each.
typedef struct {
    float values[FW_STRETCH], sums[2];
} fw_float_stretch;

// Element n is `codes[n] * scale`.
typedef struct {
    int8_t codes[FW_STRETCH];
    float scale; // NaN if an element was not finite.
    float sums[2];
    uint32_t starts[2]; // What a sum of products starts from, to take the middle out of the weight's codes.
} fw_rounded_stretch;

// What a stretch of one row of the weight takes in a panel: codes in up to two planes, scales and offsets.
enum { FW_UNPACKED_BYTES = 2 * FW_STRETCH + 4 * sizeof(float) };

// Some rows, times the transpose of `columns` rows of a weight from its row `first`.
typedef struct {
    const fw_codes *weight;
    const fw_rounded_stretch *rounded; // One of these two is NULL.
    const fw_float_stretch *floats;
    float *out;
    int64_t rows, first, columns, out_stride;
    int64_t panel_depth;
    fw_packing *packing;
} fw_format_product;

// The inner loops, for one instruction set.
struct fw_format_loops {
    void (*round)(fw_rounded_stretch *to, const float *from, int64_t stretches,
                  const fw_block_format *format);
    void (*multiply)(const fw_format_product *product);
};

extern const fw_format_loops fw_formats_avx512_vnni, fw_formats_avx_vnni, fw_formats_avx2,
    fw_formats_neon_dot, fw_formats_neon, fw_formats_portable;

static inline bool fw_holds_integers(const fw_block_format *format) {
    return format->kind != FW_PLAIN_E4M3 && format->kind != FW_TILED_INTEGERS;
}

static inline int fw_groups_in_stretch(const fw_block_format *format) {
    return format->group == FW_STRETCH / 2 ? 2 : 1;
}

// Whether neighbours share a byte. Of each eight elements, the even ones then come first, in both operands.
static inline bool fw_splits_pairs(const fw_block_format *format) {
    return format->codes.low.bits == 4 && format->codes.low.width == 1;
}

// Whether the next function takes a quantized matmul with these flags and this left operand.
bool fw_scales_sums(uint32_t flags, const fw_array *x, const fw_codes *weight);

// On the queue's workers. It rounds if the flags allow that.
bool fw_multiply_format(const fw_simd *simd, uint32_t flags, const fw_array *arrays, const fw_codes *weight,
                        const fw_tile_hook *hook, fw_queue *queue);

#endif
