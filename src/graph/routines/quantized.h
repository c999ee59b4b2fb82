// Weights that are held as small codes, with a scale for each block of them.
#ifndef FW_GRAPH_ROUTINES_QUANTIZED_H
#define FW_GRAPH_ROUTINES_QUANTIZED_H

#include "graph/formats.h"
#include "graph/routines/matmul.h"

// Its flags, beside FW_MATMUL_TF32, FW_MATMUL_BACKWARD and FW_FORMAT_FLAGS.
enum { FW_QUANTIZED_UNTRANSPOSED = 4, FW_QUANTIZED_INTERLEAVED = 8, FW_QUANTIZED_INT8 = 1024 };

enum {
    FW_SCALE_BLOCK = 256,         // How many scales share a factor, if they are codes themselves.
    FW_INTERLEAVED_ROWS = 32,     // How many rows lie side by side in that layout.
    FW_CODE_RUN = 32,             // A kernel needs rows of a multiple of this length,
    FW_LONGEST_CODE_ROW = 1 << 16 // and of no more than this.
};

// The operands of a quantized matmul, of which it has the first three, four or seven. All but the first are
// flat. These are bitsandbytes' weights. One with a format has the parts that dequantize.c describes.
enum {
    FW_QUANTIZED_FACTOR = 0,
    FW_QUANTIZED_CODES =
        1, // i8, which are their own values; or u8, of which the high half is the earlier code.
    FW_QUANTIZED_SCALES = 2, // f32, u8, or bf16 if interleaved.
    FW_QUANTIZED_TABLE = 3,  // The f32 value of each of the 16 codes.
    FW_QUANTIZED_ZEROS = 3,  // In its place, with a format.
    FW_QUANTIZED_SCALE_TABLE =
        4, // Scale n is then `scale_table[scales[n]] * scale_factors[n / FW_SCALE_BLOCK]`,
    FW_QUANTIZED_SCALE_FACTORS = 5, // rounded, plus
    FW_QUANTIZED_SCALE_OFFSET = 6,  // the one element of this.
    FW_QUANTIZED_OPERANDS = 7
};

// A matrix, whose blocks follow each other through its rows.
//
// If it is interleaved, as bitsandbytes repacks it on some CPUs, the codes are [rows / 32, columns / 2, 16,
// 2]: a byte has row r in its low half and row r + 16 in its high half. The scales are [columns / block,
// rows].
typedef struct {
    fw_value parts[FW_QUANTIZED_OPERANDS]; // The first is not used.
    uint32_t count;
    fw_expr rows, columns;
    int64_t block;
    bool is_interleaved;
    uint32_t format; // Its FW_FORMAT_FLAGS, or 0.
} fw_quantized;

// The matrix itself, in f32, if it has no format.
fw_value fw_dequantize(fw_graph *graph, const fw_quantized *weight);

// `factor` is [1, M, columns], and the result [1, M, rows]. With FW_QUANTIZED_UNTRANSPOSED it is the other
// way round.
fw_value fw_quantized_product(fw_graph *graph, fw_value factor, const fw_quantized *weight, uint32_t flags);

fw_quantized fw_weight_of(const fw_graph *graph, const fw_node *product);

// Whether the weight's sizes are constants, and its rows of a length that kernels take.
bool fw_has_regular_weight(const fw_graph *graph, const fw_node *product);

// `table[codes] * scales`, for flat u8 codes in blocks.
fw_value fw_decode_blocks(fw_graph *graph, fw_value codes, fw_value table, fw_value scales, int64_t block);

#endif
