// What attention and its gradient share.
#ifndef FW_CPU_ROUTINES_SCORES_H
#define FW_CPU_ROUTINES_SCORES_H

#include "cpu/routines/simd.h"
#include "graph/routines/flex_attention.h"

#include <math.h>
#include <string.h>

static inline void *row_at(const fw_array *array, int64_t batch, int64_t head, int64_t row) {
    return fw_element(array, batch * array->strides[0] + head * array->strides[1] + row * array->strides[2]);
}

// A head from some row on.
static inline fw_matrix head_at(const fw_array *array, int64_t batch, int64_t head, int64_t row) {
    return (fw_matrix){.data = row_at(array, batch, head, row),
                       .dtype = array->dtype,
                       .row_stride = array->strides[2],
                       .column_stride = 1};
}

static inline fw_matrix floats(const float *data, int64_t stride) {
    return (fw_matrix){.data = data, .dtype = FW_F32, .row_stride = stride, .column_stride = 1};
}

// What flex_attention.c adds to the tiles of attention.c. Both functions take keys that lie in one block.
typedef struct fw_scorer {
    bool has_blocks, has_sums;
    bool (*hides)(const struct fw_scorer *scorer, int64_t batch, int64_t head, int64_t query, int64_t key);

    // Turns a part of a row of products into masked scores.
    void (*score)(const struct fw_scorer *scorer, int64_t batch, int64_t head, int64_t query, int64_t key,
                  float *row, int64_t count);
} fw_scorer;

enum { FW_TILE_KEYS = 384 }; // No part of a row is longer.

// The widths are those of a key and of a value.
bool fw_cpu_attends(fw_algebra *algebra, fw_dtype dtype, fw_expr key_width, fw_expr width);

// With a scorer, it reads no array after the values.
bool fw_cpu_attend(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                   const fw_scorer *scorer, fw_queue *queue);

// `fill` may be NULL.
static inline void apply_mask(const fw_simd *simd, const fw_array *mask, const fw_array *fill,
                              const void *row, int64_t first, float *scores, int64_t count) {
    int64_t step = mask->strides[3];
    if (mask->dtype == FW_BOOL && step == 1 && !fill) { // The compiler can vectorize this.
        const uint8_t *restrict attends = (const uint8_t *)row + first;
        for (int64_t n = 0; n < count; n++) {
            uint32_t bits = attends[n] ? 0 : 0xff800000; // Minus infinity.
            float bias = 0;
            memcpy(&bias, &bits, sizeof bias);
            scores[n] += bias;
        }
    } else if (mask->dtype == FW_BOOL) {
        const uint8_t *attends = (const uint8_t *)row + first * step;
        float filler = fill ? *(const float *)fill->data : 0;
        for (int64_t n = 0; n < count; n++) {
            float hidden = fill ? filler : scores[n] - INFINITY;
            scores[n] = attends[n * step] ? scores[n] : hidden;
        }
    } else if (mask->dtype == FW_F32 && step == 1) {
        for (int64_t n = 0; n < count; n++) {
            scores[n] += ((const float *)row)[first + n];
        }
    } else if (fw_is_half(mask->dtype) && step == 1) {
        for (int64_t start = 0; start < count; start += FW_TILE_KEYS) {
            float biases[FW_TILE_KEYS];
            int64_t length = FW_MIN(count - start, FW_TILE_KEYS);
            simd->widen(biases, (const uint16_t *)row + first + start, mask->dtype, length);
            for (int64_t n = 0; n < length; n++) {
                scores[start + n] += biases[n];
            }
        }
    } else {
        for (int64_t n = 0; n < count; n++) {
            scores[n] += (float)fw_scalar_load(mask->dtype, row, (first + n) * step).real;
        }
    }
}

#endif
