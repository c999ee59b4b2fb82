// The micro-kernel for AVX512-BF16, and the packing that it shares with the one for AMX.
//
// Both multiply pairs: two bfloat16 that are neighbours along the depth, in the 32 bits of one lane. A packed
// row is its pairs in order. A panel has a line for each pair of the depth, with one lane for each column.
#include "cpu/routines/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")))
#define LANES 16
#include "cpu/routines/vectors.h"

INLINE vector splat_pair(const char *from) {
    int32_t pair = 0;
    memcpy(&pair, from, sizeof pair);
    return (vector)_mm512_set1_epi32(pair);
}

#define TILE_LOOP fw_multiply_bf16_avx512
#define TILE_VECTORS 4
#define STEP_DEPTH 2
#define SPLAT_FACTOR(from, step) splat_pair((from) + 4 * (step))
#define MULTIPLY_ADD(a, b, sums) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#include "cpu/routines/tile_loop.h"

// Some lines of an operand, each of which lies together in memory. Floats are rounded as they are read.
typedef struct {
    const char *data;
    int64_t stride, lines, length; // The first is in bytes.
    bool has_floats, runs_along_depth;
} source;

// Lines of pairs. All of them are written, with zeros where the source has ended.
typedef struct {
    char *data;
    int64_t stride, lines, length;
    bool runs_along_depth;
} destination;

// A mask of up to 32 lanes.
INLINE uint32_t first_lanes(int64_t count) {
    return count >= 32 ? UINT32_MAX : (1U << FW_MAX(count, 0)) - 1;
}

// The instruction that rounds two vectors at once is not used, since the emulator Bochs gets it wrong.
INLINE __m256i read_rounded(const char *floats, uint32_t mask) {
    return (__m256i)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps((__mmask16)mask, floats));
}

// Sixteen elements of a line, each in the low half of a lane.
INLINE words read_singles(source from, int64_t line, int64_t start) {
    if (line >= from.lines || start >= from.length) {
        return (words){0};
    }
    const char *at = from.data + line * from.stride;
    uint32_t mask = first_lanes(from.length - start);
    return (words)_mm512_cvtepu16_epi32(from.has_floats
                                            ? read_rounded(at + 4 * start, mask)
                                            : _mm256_maskz_loadu_epi16((__mmask16)mask, at + 2 * start));
}

// Sixteen pairs. If the source runs along the depth they lie in one of its lines, and otherwise in two.
INLINE vector read_pairs(source from, int64_t line, int64_t start) {
    if (!from.runs_along_depth) {
        return (vector)(read_singles(from, 2 * line, start) | read_singles(from, 2 * line + 1, start) << 16);
    }
    if (line >= from.lines || 2 * start >= from.length) {
        return (vector){0};
    }
    const char *at = from.data + line * from.stride;
    uint32_t mask = first_lanes(from.length - 2 * start);
    if (!from.has_floats) {
        return (vector)_mm512_maskz_loadu_epi16(mask, at + 4 * start);
    }
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(read_rounded(at + 8 * start, mask)),
                                      read_rounded(at + 8 * start + 64, mask >> 16), 1);
}

INLINE void write_pairs(destination to, int64_t line, int64_t start, vector pairs) {
    if (line < to.lines) {
        _mm512_mask_storeu_ps(to.data + line * to.stride + 4 * start,
                              (__mmask16)first_lanes(to.length - start), pairs);
    }
}

// Sixteen lines of sixteen pairs.
INLINE void transpose_pairs(destination to, source from) {
    vector square[LANES];
    UNROLLED for (int n = 0; n < LANES; n++) {
        square[n] = read_pairs(from, n, 0);
    }
    transpose_square(square);
    UNROLLED for (int n = 0; n < LANES; n++) {
        write_pairs(to, n, 0, square[n]);
    }
}

// The same in less code, for the square from `line` and `start` of the destination on.
TARGET __attribute__((noinline)) static void transpose_edge(destination to, source from, int64_t line,
                                                            int64_t start) {
    vector square[LANES];
    NOT_UNROLLED for (int n = 0; n < LANES; n++) {
        square[n] = read_pairs(from, start + n, line);
    }
    transpose_square(square);
    NOT_UNROLLED for (int n = 0; n < LANES; n++) {
        write_pairs(to, line + n, start, square[n]);
    }
}

// A square that lies wholly inside the source gets constant sizes, so that its checks and masks compile away.
INLINE void transpose_all(destination to, source from) {
    int64_t lines = from.runs_along_depth ? LANES : 2 * LANES;
    int64_t length = from.runs_along_depth ? 2 * LANES : LANES;
    for (int64_t i = 0; i * LANES < to.length; i++) {
        for (int64_t j = 0; j * LANES < to.lines; j++) {
            if ((i + 1) * lines > from.lines || (j + 1) * length > from.length) {
                transpose_edge(to, from, j * LANES, i * LANES);
                continue;
            }
            const char *corner = from.data + i * lines * from.stride + j * length * (from.has_floats ? 4 : 2);
            transpose_pairs(
                (destination){to.data + (j * to.stride + 4 * i) * LANES, to.stride, LANES, LANES,
                              to.runs_along_depth},
                (source){corner, from.stride, lines, length, from.has_floats, from.runs_along_depth});
        }
    }
}

// The two facts are constants, so that each kind of source gets loops of its own.
INLINE void pack_as(destination to, source from, bool has_floats, bool runs_along_depth) {
    from.has_floats = has_floats;
    from.runs_along_depth = runs_along_depth;
    if (to.runs_along_depth != runs_along_depth) {
        transpose_all(to, from);
        return;
    }
    for (int64_t line = 0; line < to.lines; line++) {
        for (int64_t start = 0; start < to.length; start += LANES) {
            write_pairs(to, line, start, read_pairs(from, line, start));
        }
    }
}

// A matrix has a stride of 1, unless that dimension has one element. The depth runs along the rows of a left
// operand, and so along those of its destination, and down the columns of a right one.
TARGET static void pack(destination to, const fw_matrix *matrix, int64_t rows, int64_t columns) {
    bool is_by_rows = matrix->column_stride == 1 || (columns == 1 && matrix->row_stride != 1);
    source from = {.data = matrix->data,
                   .stride = fw_matrix_bytes(matrix, is_by_rows ? matrix->row_stride : matrix->column_stride),
                   .lines = is_by_rows ? rows : columns,
                   .length = is_by_rows ? columns : rows};
    bool runs_along_depth = is_by_rows == to.runs_along_depth;
    if (matrix->dtype == FW_F32 && runs_along_depth) {
        pack_as(to, from, true, true);
    } else if (matrix->dtype == FW_F32) {
        pack_as(to, from, true, false);
    } else if (runs_along_depth) {
        pack_as(to, from, false, true);
    } else {
        pack_as(to, from, false, false);
    }
}

void fw_pack_pair_rows(const fw_simd *simd, const fw_packing_job *job) {
    (void)simd;
    pack((destination){job->to, job->stride, job->rows, job->stride / 4, true}, job->from, job->rows,
         job->columns);
}

// From row `k` of a panel on, up to a whole vector of pairs, which is as deep as AMX reads.
static destination part_of_panel(const fw_packing_job *job, int64_t k, int64_t rows) {
    return (destination){(char *)job->to + k * 2 * job->stride, 4 * job->stride,
                         fw_ceil_div(rows, 2 * LANES) * LANES, job->stride, false};
}

// A quantized weight is decoded to floats, which already have the values of bfloat16. A panel of pairs may be
// deeper than the room for those.
void fw_pack_pair_panel(const fw_simd *simd, const fw_packing_job *job) {
    if (!job->from->codes) {
        pack(part_of_panel(job, 0, job->rows), job->from, job->rows, job->columns);
        return;
    }
    for (int64_t k = 0; k < job->rows; k += FW_PANEL_DEPTH) {
        int64_t rows = FW_MIN(FW_PANEL_DEPTH, job->rows - k);
        fw_matrix decoded =
            fw_decode_matrix(simd, job->spare, fw_matrix_corner(simd, *job->from, k, 0), rows, job->columns);
        pack(part_of_panel(job, k, rows), &decoded, rows, job->columns);
    }
}
#endif
