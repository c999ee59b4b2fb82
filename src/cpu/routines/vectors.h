// Vectors of LANES lanes, for inner loops that are compiled once for each instruction set. The including file
// defines LANES, and TARGET as the attribute that allows its instructions.
#include <string.h>

#define INLINE TARGET __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

INLINE vector load(const void *from) {
    vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vector x) {
    memcpy(to, &x, sizeof x);
}

INLINE vector splat(float x) {
    return x - (vector){0};
}

INLINE vector choose(integers mask, vector x, vector y) {
    return (vector)((mask & (integers)x) | (~mask & (integers)y));
}

// The same picks in each group of four lanes. From 4 up they are the second vector's.
#define PICK(n, group) ((n) % 4 + 4 * (group) + (n) / 4 * LANES)
#define PICKS(a, b, c, d, group) PICK(a, group), PICK(b, group), PICK(c, group), PICK(d, group)
#if LANES == 4
#define IN_FOURS(...) PICKS(__VA_ARGS__, 0)
#elif LANES == 8
#define IN_FOURS(...) PICKS(__VA_ARGS__, 0), PICKS(__VA_ARGS__, 1)
#else
#define IN_FOURS(...) \
    PICKS(__VA_ARGS__, 0), PICKS(__VA_ARGS__, 1), PICKS(__VA_ARGS__, 2), PICKS(__VA_ARGS__, 3)
#endif

#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (integers){__VA_ARGS__})
#endif

#if LANES == 16
#define FOUR_OF(group) 4 * (group), 4 * (group) + 1, 4 * (group) + 2, 4 * (group) + 3
#define GROUPS(a, b, c, d) FOUR_OF(a), FOUR_OF(b), FOUR_OF(c), FOUR_OF(d)

// Sixteen vectors: first within each group of four lanes, and then the groups themselves.
INLINE void transpose_square(vector *x) {
    vector y[LANES];
    UNROLLED for (int n = 0; n < LANES; n += 2) {
        y[n] = SHUFFLE(x[n], x[n + 1], IN_FOURS(0, 4, 1, 5));
        y[n + 1] = SHUFFLE(x[n], x[n + 1], IN_FOURS(2, 6, 3, 7));
    }
    UNROLLED for (int n = 0; n < LANES; n += 2) {
        int first = n / 4 * 4 + n % 4 / 2;
        x[n] = SHUFFLE(y[first], y[first + 2], IN_FOURS(0, 1, 4, 5));
        x[n + 1] = SHUFFLE(y[first], y[first + 2], IN_FOURS(2, 3, 6, 7));
    }
    UNROLLED for (int n = 0; n < LANES / 2; n++) {
        int first = n / 4 * 8 + n % 4;
        y[first] = SHUFFLE(x[first], x[first + 4], GROUPS(0, 2, 4, 6));
        y[first + 4] = SHUFFLE(x[first], x[first + 4], GROUPS(1, 3, 5, 7));
    }
    UNROLLED for (int n = 0; n < LANES / 2; n++) {
        x[n] = SHUFFLE(y[n], y[n + 8], GROUPS(0, 2, 4, 6));
        x[n + 8] = SHUFFLE(y[n], y[n + 8], GROUPS(1, 3, 5, 7));
    }
}
#endif
