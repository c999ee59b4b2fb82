// The formats of quantized weights that are described by a table, and not by code: GGUF's, and those of
// torchao and compressed-tensors. graph/routines/dequantize.c gives the table its meaning. Each target has
// one decoder, which is compiled with a row of it as constants.
#ifndef FW_GRAPH_FORMATS_H
#define FW_GRAPH_FORMATS_H

#include "base/dtype.h"

// Numbers of 1, 2, 4 or 8 bits, from a byte of a block on. The first `width` of them take the lowest bits of
// so many bytes, the next `width` the bits above those, and so on until those bytes are full.
typedef struct {
    uint8_t offset, bits, width;
} fw_bit_field;

// Which of a field's bytes has its number n, and where in the byte that starts.
static inline unsigned fw_field_byte(fw_bit_field field, unsigned n) {
    return n / (field.width * 8U / field.bits) * field.width + n % field.width;
}

static inline unsigned fw_field_shift(fw_bit_field field, unsigned n) {
    return n / field.width % (8U / field.bits) * field.bits;
}

// Each is `((low | high << low.bits) ^ flip) - bias`. So signed bytes have 128 for both of those.
typedef struct {
    fw_bit_field low, high;
    uint8_t bias, flip;
} fw_packed_integers;

typedef enum {
    // A block starts its row's next elements, and holds its own scale. An element is `scale * code`, plus the
    // minimum if there is one.
    FW_SCALED_BLOCKS,
    // Each `group` of a block's elements has an integer that multiplies the scale, and likewise for the
    // minimum, which is subtracted. The minimum's integers follow the scale's.
    FW_SCALED_GROUPS,
    // The same, with eight integers of six bits for each. Bytes 0 to 3 hold the first four of the scale, and
    // bytes 4 to 7 those of the minimum. Their top bits, above a half of bytes 8 to 11, are the other four.
    FW_SIX_BIT_GROUPS,
    // An element is `(code - zero) * scale`, where those two are tensors of their own, and optional.
    FW_PLAIN_INTEGERS,
    FW_PLAIN_E4M3, // The same with floats of eight bits as codes, and no zeros.
    // As ATen's `_convert_weight_to_int4pack` arranges them on a GPU, with eight inner tiles. An element is
    // `code * scale + offset`, and the pairs of those two lie as [columns / group, rows].
    FW_TILED_INTEGERS,
} fw_format_kind;

enum { FW_NOWHERE = -1, FW_LARGEST_BLOCK = 256, FW_SMALLEST_GROUP = 16 };

typedef struct {
    fw_format_kind kind;
    int elements, bytes; // Of a block.
    fw_packed_integers codes;
    int scale_at, minimum_at; // The places of these float16 in a block, or FW_NOWHERE.
    int group;
    fw_packed_integers multipliers;
} fw_block_format;

// X(name, the members of its `fw_block_format`). Exported files hold the names.
// clang-format off
#define FW_BLOCK_FORMATS(X) \
    X(q4_0,  FW_SCALED_BLOCKS,  32,  18,  {{2, 4, 16},  {0},          8,   0},   0,   -1, 32, {{0},         {0},         0,   0})   \
    X(q4_1,  FW_SCALED_BLOCKS,  32,  20,  {{4, 4, 16},  {0},          0,   0},   0,   2,  32, {{0},         {0},         0,   0})   \
    X(q5_0,  FW_SCALED_BLOCKS,  32,  22,  {{6, 4, 16},  {2, 1, 1},    16,  0},   0,   -1, 32, {{0},         {0},         0,   0})   \
    X(q5_1,  FW_SCALED_BLOCKS,  32,  24,  {{8, 4, 16},  {4, 1, 1},    0,   0},   0,   2,  32, {{0},         {0},         0,   0})   \
    X(q8_0,  FW_SCALED_BLOCKS,  32,  34,  {{2, 8, 1},   {0},          128, 128}, 0,   -1, 32, {{0},         {0},         0,   0})   \
    X(q2_k,  FW_SCALED_GROUPS,  256, 84,  {{16, 2, 32}, {0},          0,   0},   80,  82, 16, {{0, 4, 16},  {0},         0,   0})   \
    X(q3_k,  FW_SCALED_GROUPS,  256, 110, {{32, 2, 32}, {0, 1, 32},   4,   0},   108, -1, 16, {{96, 4, 8},  {104, 2, 4}, 32,  0})   \
    X(q4_k,  FW_SIX_BIT_GROUPS, 256, 144, {{16, 4, 32}, {0},          0,   0},   0,   2,  32, {{4, 8, 1},   {0},         0,   0})   \
    X(q5_k,  FW_SIX_BIT_GROUPS, 256, 176, {{48, 4, 32}, {16, 1, 32},  0,   0},   0,   2,  32, {{4, 8, 1},   {0},         0,   0})   \
    X(q6_k,  FW_SCALED_GROUPS,  256, 210, {{0, 4, 64},  {128, 2, 32}, 32,  0},   208, -1, 16, {{192, 8, 1}, {0},         128, 128}) \
    X(int8,  FW_PLAIN_INTEGERS, 32,  32,  {{0, 8, 1},   {0},          128, 128}, -1,  -1, 0,  {{0},         {0},         0,   0})   \
    X(uint8, FW_PLAIN_INTEGERS, 32,  32,  {{0, 8, 1},   {0},          128, 0},   -1,  -1, 0,  {{0},         {0},         0,   0})   \
    X(uint4, FW_PLAIN_INTEGERS, 32,  16,  {{0, 4, 1},   {0},          8,   0},   -1,  -1, 0,  {{0},         {0},         0,   0})   \
    X(e4m3,  FW_PLAIN_E4M3,     32,  32,  {{0, 8, 1},   {0},          0,   0},   -1,  -1, 0,  {{0},         {0},         0,   0})   \
    X(tiles, FW_TILED_INTEGERS, 128, 64,  {{0, 4, 1},   {0},          8,   0},   -1,  -1, 0,  {{0},         {0},         0,   0})
// clang-format on

typedef enum {
    FW_NO_FORMAT = 0,
#define X(name, ...) FW_FORMAT_##name,
    FW_BLOCK_FORMATS(X)
#undef X
        FW_FORMAT_COUNT
} fw_format_number;

// A routine's flags hold the number of a format, and the type to which each step of decoding rounds, unless
// that is f32.
enum {
    FW_FORMAT_UNIT = 1 << 16,
    FW_FORMAT_MASK = 255 * FW_FORMAT_UNIT,
    FW_DECODES_IN_F16 = 1 << 24,
    FW_DECODES_IN_BF16 = 1 << 25,
    FW_FORMAT_FLAGS = FW_FORMAT_MASK | FW_DECODES_IN_F16 | FW_DECODES_IN_BF16,
};

extern const fw_block_format fw_block_formats[FW_FORMAT_COUNT];
extern const char *const fw_format_names[FW_FORMAT_COUNT];

static inline fw_format_number fw_format_in(uint32_t flags) {
    return (fw_format_number)((flags & FW_FORMAT_MASK) / FW_FORMAT_UNIT);
}

static inline uint32_t fw_format_flags(fw_format_number format, fw_dtype arithmetic) {
    return (uint32_t)format * FW_FORMAT_UNIT | (arithmetic == FW_F16 ? FW_DECODES_IN_F16 : 0) |
           (arithmetic == FW_BF16 ? FW_DECODES_IN_BF16 : 0);
}

static inline fw_dtype fw_arithmetic_in(uint32_t flags) {
    return flags & FW_DECODES_IN_F16 ? FW_F16 : flags & FW_DECODES_IN_BF16 ? FW_BF16 : FW_F32;
}

#endif
