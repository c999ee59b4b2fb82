// A block is transposed in squares, each of whose rows is a vector of 16 bytes, which every processor has.
// Interleaving the first half of a square's rows with the second, log2(side) times over, transposes it.
#include "cpu/transpose.h"

#include "base/context.h"

#include <string.h>

enum { VECTOR_BYTES = 16, LINE_BYTES = 64, LONGEST_SHORT_RUN = 1024 };

typedef uint8_t vector __attribute__((vector_size(VECTOR_BYTES)));

#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (vector){__VA_ARGS__})
#endif

// Where byte n comes from, as elements of x and y take turns from the byte `first` of each.
#define SOURCE(n, bytes, first) \
    ((first) + (n) / (2 * (bytes)) * (bytes) + (n) % (bytes) + (n) / (bytes) % 2 * VECTOR_BYTES)
#define FOUR(n, ...) \
    SOURCE(n, __VA_ARGS__), SOURCE(n + 1, __VA_ARGS__), SOURCE(n + 2, __VA_ARGS__), SOURCE(n + 3, __VA_ARGS__)
#define ZIP(x, y, ...) \
    SHUFFLE(x, y, FOUR(0, __VA_ARGS__), FOUR(4, __VA_ARGS__), FOUR(8, __VA_ARGS__), FOUR(12, __VA_ARGS__))
#define ZIP_HALF(x, y, bytes, is_high) ((is_high) ? ZIP(x, y, bytes, VECTOR_BYTES / 2) : ZIP(x, y, bytes, 0))

#define INLINED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINED vector zip(int bytes, vector x, vector y, bool is_high) {
    switch (bytes) {
    case 1: return ZIP_HALF(x, y, 1, is_high);
    case 2: return ZIP_HALF(x, y, 2, is_high);
    case 4: return ZIP_HALF(x, y, 4, is_high);
    default: return ZIP_HALF(x, y, 8, is_high);
    }
}

// From here on, a pitch is in bytes.
INLINED void transpose_square(int bytes, char *to, int64_t to_pitch, const char *from, int64_t from_pitch) {
    int side = VECTOR_BYTES / bytes;
    vector rows[2][VECTOR_BYTES];
    int last = __builtin_ctz((unsigned)side);
    UNROLLED for (int n = 0; n < side; n++) {
        memcpy(&rows[0][n], from + n * from_pitch, VECTOR_BYTES);
    }
    UNROLLED for (int round = 0; round < last; round++) {
        UNROLLED for (int n = 0; n < side; n++) {
            rows[!(round % 2)][n] =
                zip(bytes, rows[round % 2][n / 2], rows[round % 2][(n + side) / 2], n % 2);
        }
    }
    UNROLLED for (int n = 0; n < side; n++) {
        memcpy(to + n * to_pitch, &rows[last % 2][n], VECTOR_BYTES);
    }
}

INLINED void copy_elements(int bytes, char *to, int64_t to_step, const char *from, int64_t from_step,
                           int64_t count) {
    _Pragma("GCC unroll 4") for (int64_t n = 0; n < count; n++) {
        memcpy(to + n * to_step, from + n * from_step, (size_t)bytes);
    }
}

// Short runs end before the processor has begun to fetch ahead. A later block goes on where they end.
INLINED void fetch_sequels(const char *start, int64_t pitch, int runs, int64_t length) {
    for (int run = 0; run < runs && length <= LONGEST_SHORT_RUN; run++) {
        for (int64_t offset = length; offset < 2 * length; offset += LINE_BYTES) {
            __builtin_prefetch(start + run * pitch + offset, 0, 2);
        }
    }
}

// The last square of a row or a column overlaps the one before.
INLINED void transpose(int bytes, char *to, int64_t to_pitch, const char *from, int64_t from_pitch,
                       int64_t rows, int64_t columns) {
    int side = VECTOR_BYTES / bytes;
    if (FW_MIN(rows, columns) < side) {
        bool is_flat = rows < columns;
        for (int64_t n = 0; n < FW_MIN(rows, columns); n++) {
            copy_elements(bytes, to + n * (is_flat ? bytes : to_pitch), is_flat ? to_pitch : bytes,
                          from + n * (is_flat ? from_pitch : bytes), is_flat ? bytes : from_pitch,
                          FW_MAX(rows, columns));
        }
        return;
    }
    // The inner loop runs along the side whose rows are further apart, to use up each of its lines of cache.
    bool follows_source = from_pitch > to_pitch;
    int64_t outer = follows_source ? rows : columns;
    int64_t inner = follows_source ? columns : rows;
    int64_t to_steps[] = {follows_source ? bytes : to_pitch, follows_source ? to_pitch : bytes};
    int64_t from_steps[] = {follows_source ? from_pitch : bytes, follows_source ? bytes : from_pitch};
    for (int64_t i = 0; i < outer; i += side) {
        char *target = to + FW_MIN(i, outer - side) * to_steps[0];
        const char *source = from + FW_MIN(i, outer - side) * from_steps[0];
        fetch_sequels(follows_source ? source : target, FW_MAX(from_pitch, to_pitch), side, inner * bytes);
        int64_t k = 0;
        for (; k + side <= inner; k += side) {
            transpose_square(bytes, target + k * to_steps[1], to_pitch, source + k * from_steps[1],
                             from_pitch);
        }
        if (k < inner) {
            k = inner - side;
            transpose_square(bytes, target + k * to_steps[1], to_pitch, source + k * from_steps[1],
                             from_pitch);
        }
    }
}

void fw_transpose_block(int bytes, void *to, int64_t to_pitch, const void *from, int64_t from_pitch,
                        int64_t rows, int64_t columns) {
    switch (bytes) {
    case 1: transpose(1, to, to_pitch, from, from_pitch, rows, columns); break;
    case 2: transpose(2, to, 2 * to_pitch, from, 2 * from_pitch, rows, columns); break;
    case 4: transpose(4, to, 4 * to_pitch, from, 4 * from_pitch, rows, columns); break;
    default: transpose(8, to, 8 * to_pitch, from, 8 * from_pitch, rows, columns); break;
    }
}
