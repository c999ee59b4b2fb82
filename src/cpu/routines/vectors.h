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
