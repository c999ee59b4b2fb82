// What the routines are built from.
#ifndef FW_CPU_ROUTINES_SIMD_H
#define FW_CPU_ROUTINES_SIMD_H

#include "cpu/routines/microkernels.h"
#include "graph/routines/quantized.h"

// A few rows of `x` times a matrix that is read where it lies. The product is added to `out`.
typedef struct {
    const float *x;
    const void *matrix;
    float *out, *spare; // The latter has room for three more rows than `x`, of its depth rounded up to 32.
    fw_dtype dtype;     // Of the matrix.
    int64_t rows, depth, columns, x_stride, stride, out_stride;
} fw_thin_product;

// A quantized weight in memory. The pointers that its format lacks are NULL.
typedef struct {
    const uint8_t *codes;
    const void *scales;
    const float *table, *scale_table, *scale_factors;
    float scale_offset;
    int64_t rows, columns, block;
    bool is_interleaved;

    // If it has a format: the flags of that, and the types of its scales and of the matrix that it stands
    // for.
    uint32_t format;
    fw_dtype scale_dtype, dtype;
    const void *zeros;
} fw_codes;

// The zero of a group, in a format whose blocks hold no scales. Each row has so many groups.
static inline int fw_plain_zero(const fw_block_format *format, const fw_codes *weight, int64_t row,
                                int64_t groups, int64_t group) {
    if (!weight->zeros || format->codes.flip) {
        return weight->zeros ? (int)((const int8_t *)weight->zeros)[row * groups + group] : 0;
    }
    uint32_t bits = format->codes.low.bits;
    uint32_t word = ((const uint32_t *)weight->zeros)[(uint32_t)row / (32 / bits) * groups + group];
    return (int)(word >> (uint32_t)row % (32 / bits) * bits & ((1U << bits) - 1)) - format->codes.bias;
}

// Decodes `length` elements from each of some rows of a weight, starting at element `first` of them all.
typedef void fw_expansion(float *to, int64_t to_stride, const fw_codes *weight, int64_t first, int64_t lines,
                          int64_t length);

enum { FW_CODE_ROWS = 4 };
enum { FW_LARGEST_SMALL_GROUP = 16 };

// Up to FW_CODE_ROWS dense rows of `x`, times the transpose of `columns` rows of a weight from its row
// `first`.
typedef struct {
    const float *x;
    float *out, *spare; // The latter has room for those rows of `x`.
    int64_t rows, first, columns, out_stride;
} fw_code_product;

// One pixel of a convolution that filters each channel alone, or each small group of them: the taps of its
// window that are inside the image.
typedef struct {
    const float *image, *weights, *bias; // The last may be NULL.
    float *out;
    int64_t rows, columns, channels;
    int64_t
        group; // 1, or a power of two up to FW_LARGEST_SMALL_GROUP if the channels are a multiple of that.
    int64_t image_row_step, image_column_step, weight_row_step;
} fw_pixel;

struct fw_simd {
    int tile_columns; // In float32.

    // Copies `lines` lines of `length` floats, as they are or transposed.
    void (*copy)(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t lines,
                 int64_t length);
    void (*transpose)(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t lines,
                      int64_t length);

    // The same, where line n of the transpose goes to line `places[n]`.
    void (*transpose_to)(float *to, int64_t to_stride, const int32_t *places, const float *from,
                         int64_t stride, int64_t lines, int64_t length);

    // Between floats and a half type, for one line.
    void (*widen)(float *to, const void *from, fw_dtype dtype, int64_t length);
    void (*narrow)(void *to, fw_dtype dtype, const float *from, int64_t length);

    // For a matrix whose lines are its columns, or else its rows.
    void (*dot_columns)(const fw_thin_product *product);
    void (*add_rows)(const fw_thin_product *product);

    void (*filter_channels)(const fw_pixel *pixel);

    // Winograd's transforms, to and from 16 points that lie so far apart: of 9 lines of a panel, of 16
    // pixels, and of some filters of 4 pixels. The last tells whether they are finite. Counts are multiples
    // of 16.
    void (*spread_taps)(float *points, int64_t distance, const float *taps);
    void (*spread_pixels)(float *points, int64_t distance, float *const *pixels, int64_t channels);
    bool (*gather_sums)(float *const *pixels, int64_t first, int64_t count, const float *points,
                        int64_t distance, const float *bias);

    // The largest of the values and `start`, ignoring NaN.
    float (*peak)(const float *values, int64_t count, float start);

    // Replaces each value by `exp(value - peak)`, and returns their sum.
    float (*exponentiate)(float *values, int64_t count, float peak);

    void (*scale)(float *to, const float *from, int64_t count, float factor);

    // Turns the gradients of a softmax's results, `weights`, into those of its operands, times a factor.
    void (*through_softmax)(float *gradients, const float *weights, int64_t count, float factor);

    // Each replaces the values by that function of them.
    void (*sigmoid)(float *values, int64_t count);
    void (*tanh)(float *values, int64_t count);

    // For one of bitsandbytes' weights, and for one with a format.
    fw_expansion *expand;
    void (*dot_codes)(const fw_code_product *product, const fw_codes *weight);
    fw_expansion *expand_format;
    void (*dot_format)(const fw_code_product *product, const fw_codes *weight);

    // Does nothing but multiply and add for some milliseconds, and tells how many operations that was.
    double (*multiply_idly)(void);

    // These are set only in a target's copy: the features that it may use, and for each type of operands the
    // best micro-kernel, if there is any.
    uint32_t features;
    fw_tiling tilings[FW_DTYPE_COUNT];
};

extern const fw_simd fw_simd_portable, fw_simd_avx2, fw_simd_avx512, fw_simd_neon;

struct fw_matrix {
    const void *data;
    fw_dtype dtype;
    int64_t row_stride, column_stride;

    // If set, the matrix starts at this element of a weight, and has no `data`.
    const fw_codes *codes;
    int64_t first;

    // If set, it lies in a `pack` of so many rows and columns at `data`, from this row and a panel's column.
    struct {
        int64_t rows, columns, row, column;
    } pack;

    const int32_t *places; // If set, row k stands for row `places[k]`. It is no deeper than a panel.
};

typedef struct {
    fw_matrix a, b;
    const fw_tiling *tiling;      // NULL for float32's.
    int64_t rows, depth, columns; // At most FW_BLOCK_ROWS rows.
    const void *initial;          // May be `out`, a bias with stride 0, or NULL.
    void *out;                    // Both have the type of the micro-kernel's sums.
    int64_t initial_stride, out_stride;
    int64_t whole_rows; // If this is a block of more. How those are cut must not change their sums.
    int64_t further;    // Rows of `b` past the depth that will be needed next.
    const void *next;   // Or else these bytes will.
    int64_t next_bytes;
} fw_product;

// One worker's memory for packing.
typedef struct {
    _Alignas(64) float panel[FW_PANEL_DEPTH * FW_MAX_TILE_COLUMNS];
    float rows[FW_BLOCK_ROWS * FW_PANEL_DEPTH];
    float decoded[FW_PANEL_DEPTH * FW_MAX_TILE_COLUMNS];
    float sums[FW_BLOCK_COLUMNS * FW_BLOCK_ROWS]; // Of a product that is computed transposed.
} fw_packing;

// On the calling thread. The second always uses the micro-kernel, and needs a tiling and some depth.
void fw_multiply_block(const fw_simd *simd, const fw_product *product, fw_packing *packing);
void fw_multiply_tiles(const fw_simd *simd, const fw_product *product, fw_packing *packing);

// How a result is cut into blocks, each of which one worker makes.
typedef struct {
    int64_t rows, columns, row_count, column_count;
    bool is_tall;
} fw_blocks;

typedef struct {
    int64_t batch, row, column;
} fw_block_start;

// A block is no larger than the tiling allows, and has a multiple of `unit` columns. With that of
// `fw_panel_unit`, it starts at a panel of a pack and at a run of codes.
int64_t fw_panel_unit(const fw_simd *simd);
fw_blocks fw_cut_blocks(const fw_tiling *tiling, int64_t batch, int64_t rows, int64_t columns, int64_t unit,
                        int workers);
fw_block_start fw_find_block(const fw_blocks *blocks, int64_t task);

// Where an element lies, or its code, and how many bytes so many elements take.
const char *fw_matrix_element(const fw_matrix *matrix, int64_t row, int64_t column);
int64_t fw_matrix_bytes(const fw_matrix *matrix, int64_t elements);

// The part of a matrix from this row and column on.
fw_matrix fw_matrix_corner(const fw_simd *simd, fw_matrix matrix, int64_t row, int64_t column);

// Some rows and columns of a quantized matrix, as dense floats at `to` that lie as its codes do.
fw_matrix fw_decode_matrix(const fw_simd *simd, float *to, fw_matrix matrix, int64_t rows, int64_t columns);

// Not for a pack.
static inline fw_matrix fw_transposed(fw_matrix matrix) {
    fw_matrix turned = matrix;
    turned.row_stride = matrix.column_stride;
    turned.column_stride = matrix.row_stride;
    return turned;
}

// As a matrix, from a column at which a block starts.
fw_matrix fw_packed_matrix(const fw_array *pack, int64_t row, int64_t column);

static inline void *fw_element(const fw_array *array, int64_t offset) {
    return array->data ? (char *)array->data + offset * fw_dtype_bytes(array->dtype) : NULL;
}

static inline int64_t fw_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int fw_workers(const fw_queue *queue) {
    return queue->pool ? queue->pool->threads : 1;
}

// No more than have enough to do, for so many multiply-adds.
static inline int fw_workers_for(const fw_queue *queue, double work) {
    enum { WORTH_A_THREAD = 1 << 16 };
    return (int)FW_MAX(1, FW_MIN(work / WORTH_A_THREAD, fw_workers(queue)));
}

// small_matmul.c
bool fw_is_small_matmul(const fw_routine *routine, const fw_array *arrays);
void fw_multiply_small(const fw_routine *routine, const fw_array *arrays, const fw_tile_hook *hook,
                       const fw_queue *queue);

// A whole matmul, on the queue's workers. If `codes` are given, they stand for the right operand.
bool fw_cpu_multiply(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                     const fw_codes *codes, const fw_tile_hook *hook, fw_queue *queue);

#endif
