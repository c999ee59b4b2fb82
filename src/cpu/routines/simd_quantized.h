// The inner loops for quantized weights, which simd_body.h includes. The file that includes that defines:
//
//     WIDEN_U8(bytes), WIDEN_I8(bytes)   LANES bytes in memory as integers
//     LOOK_UP(table, codes)              for each lane, the one of 16 floats that its low four bits name

// Two vectors, interleaved.
#if LANES == 4
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#elif LANES == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#endif

enum { CODES = 16, TABLE_VECTORS = CODES / LANES };

typedef struct {
    vector at[TABLE_VECTORS];
} code_table;

INLINE code_table read_table(const fw_codes *weight) {
    code_table table = {0};
    if (weight->table) {
        memcpy(&table, weight->table, sizeof table);
    }
    return table;
}

INLINE float scale_at(const fw_codes *weight, int64_t block) {
    if (!weight->scale_table) {
        return ((const float *)weight->scales)[block];
    }
    float scale = weight->scale_table[((const uint8_t *)weight->scales)[block]];
    return scale * weight->scale_factors[block / FW_SCALE_BLOCK] + weight->scale_offset;
}

// The PAIR elements from a position on: the even ones and the odd ones, or of bytes the earlier and the
// later.
INLINE void decode(vector values[2], const fw_codes *weight, code_table table, int64_t position, float scale,
                   bool is_bytes) {
    if (is_bytes) {
        UNROLLED for (int n = 0; n < 2; n++) {
            values[n] =
                __builtin_convertvector((integers)WIDEN_I8(weight->codes + position + n * LANES), vector) *
                scale;
        }
        return;
    }
    UNROLLED for (int n = 0; n < TABLE_VECTORS; n++) {
        table.at[n] *= scale;
    }
    integers codes = (integers)WIDEN_U8(weight->codes + (position >> 1));
    values[0] = LOOK_UP(table.at, codes >> 4);
    values[1] = LOOK_UP(table.at, codes);
}

// A walk along a row, which knows its scale without dividing.
typedef struct {
    int64_t block, end;
    float scale;
} cursor;

INLINE cursor start_at(const fw_codes *weight, int64_t position) {
    int64_t block =
        weight->table ? position >> __builtin_ctzll((uint64_t)weight->block) : position / weight->block;
    return (cursor){block, (block + 1) * weight->block, scale_at(weight, block)};
}

INLINE void advance(cursor *at, const fw_codes *weight, int64_t position) {
    if (position == at->end) {
        *at = (cursor){at->block + 1, at->end + weight->block, scale_at(weight, at->block + 1)};
    }
}

TARGET static void expand(float *to, int64_t to_stride, const fw_codes *given, int64_t first, int64_t lines,
                          int64_t length) {
    const fw_codes weight = *given;
    code_table table = read_table(&weight);
    for (int64_t line = 0; line < lines; line++, to += to_stride, first += weight.columns) {
        cursor at = start_at(&weight, first);
        for (int64_t n = 0; n < length; n += PAIR) {
            vector values[2];
            advance(&at, &weight, first + n);
            decode(values, &weight, table, first + n, at.scale, !weight.table);
            store(to + n, weight.table ? SHUFFLE(values[0], values[1], LOW_HALVES) : values[0]);
            store(to + n + LANES, weight.table ? SHUFFLE(values[0], values[1], HIGH_HALVES) : values[1]);
        }
    }
}

INLINE void dot_codes_of(const fw_code_product *p, const fw_codes *weight, int rows, bool is_bytes) {
    enum { FETCH_AHEAD = 1024 };
    code_table table = read_table(weight);
    int64_t depth = weight->columns;
    int64_t position = p->first * depth;
    cursor at = start_at(weight, position);
    for (int64_t column = 0; column < p->columns; column++) {
        vector sums[FW_CODE_ROWS][2] = {0};
        for (int64_t k = 0; k < depth; k += PAIR, position += PAIR) {
            vector values[2];
            __builtin_prefetch(weight->codes + (is_bytes ? position : position >> 1) + FETCH_AHEAD);
            advance(&at, weight, position);
            decode(values, weight, table, position, at.scale, is_bytes);
            UNROLLED for (int i = 0; i < 2 * rows; i++) {
                sums[i / 2][i % 2] = MULTIPLY_ADD(
                    values[i % 2], load(p->x + i / 2 * depth + k + i % 2 * LANES), sums[i / 2][i % 2]);
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            p->out[i * p->out_stride + column] = sum_lanes(sums[i][0] + sums[i][1]);
        }
    }
}

// A lane has one row of the weight, and the even or the odd columns.
INLINE void dot_interleaved_of(const fw_code_product *p, const fw_codes *weight, int rows) {
    enum { HALF = FW_INTERLEAVED_ROWS / LANES, FETCH_AHEAD = 1024 };
    code_table table = read_table(weight);
    int64_t depth = weight->columns;
    const uint8_t *codes = weight->codes + p->first * depth / 2;
    for (int64_t column = 0; column < p->columns; column += FW_INTERLEAVED_ROWS) {
        vector sums[FW_CODE_ROWS][2 * HALF] = {0};
        const uint8_t *halves = (const uint8_t *)weight->scales + 2 * (p->first + column);
        for (int64_t start = 0; start < depth; start += weight->block, halves += 2 * weight->rows) {
            vector scales[2 * HALF];
            __builtin_prefetch(halves + 2 * FW_INTERLEAVED_ROWS);
            UNROLLED for (int j = 0; j < HALF; j++) {
                vector wide = load_as(FW_BF16, halves, j * LANES);
                scales[2 * j] = SHUFFLE(wide, wide, LOW_HALVES);
                scales[2 * j + 1] = SHUFFLE(wide, wide, HIGH_HALVES);
            }
            for (int64_t k = start; k < start + weight->block; k += 2, codes += FW_INTERLEAVED_ROWS) {
                __builtin_prefetch(codes + FETCH_AHEAD);
                UNROLLED for (int j = 0; j < 2 * HALF; j++) {
                    integers bytes = (integers)WIDEN_U8(codes + j % HALF * LANES);
                    vector values = LOOK_UP(table.at, j < HALF ? bytes : bytes >> 4) * scales[j];
                    UNROLLED for (int i = 0; i < rows; i++) {
                        sums[i][j] = MULTIPLY_ADD(values, splat_pair(p->x + i * depth + k), sums[i][j]);
                    }
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            float lanes[2 * FW_INTERLEAVED_ROWS];
            UNROLLED for (int j = 0; j < 2 * HALF; j++) {
                store(lanes + j * LANES, sums[i][j]);
            }
            for (int n = 0; n < FW_INTERLEAVED_ROWS; n++) {
                p->out[i * p->out_stride + column + n] = lanes[2 * n] + lanes[2 * n + 1];
            }
        }
    }
}

INLINE void dot_codes_in_rows(const fw_code_product *p, const fw_codes *weight, int rows) {
    if (weight->is_interleaved) {
        dot_interleaved_of(p, weight, rows);
    } else if (weight->table) {
        dot_codes_of(p, weight, rows, false);
    } else {
        dot_codes_of(p, weight, rows, true);
    }
}

TARGET static void dot_codes(const fw_code_product *product, const fw_codes *given) {
    const fw_codes weight = *given;
    fw_code_product p = *product;
    float *unzipped = p.spare;
    for (int64_t n = 0; weight.table && !weight.is_interleaved && n < p.rows * weight.columns; n += PAIR) {
        for (int lane = 0; lane < LANES; lane++) {
            unzipped[n + lane] = product->x[n + 2 * lane];
            unzipped[n + LANES + lane] = product->x[n + 2 * lane + 1];
        }
        p.x = unzipped;
    }
    switch (p.rows) {
    case 1: dot_codes_in_rows(&p, &weight, 1); break;
    case 2: dot_codes_in_rows(&p, &weight, 2); break;
    case 3: dot_codes_in_rows(&p, &weight, 3); break;
    default: dot_codes_in_rows(&p, &weight, FW_CODE_ROWS); break;
    }
}
