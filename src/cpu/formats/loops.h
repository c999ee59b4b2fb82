// The inner loops of product.h, written once for every instruction set. The including file defines:
//
//     LOOPS_NAME                 the table to define
//     TARGET, LANES, MULTIPLY_ADD(a, b, c)   as for routines/simd_body.h
//     LOAD_RUNS(starts, offset)  16 bytes from this offset of every fourth of `starts`
//     WIDEN_LOW_HALVES(words)    the float16 in the low half of each
//     LARGER(x, y)               of signed words
//     DOT(sums, codes, x)        adds the four products of each lane's bytes, with a sign for those of `x`
//     HAS_SIGNED_CODES           whether `codes` have one too
//
// AVX2 has no such instruction. Its DOT adds two products into each half of a lane, and it also defines:
//
//     JOIN_HALVES(sums, factor)  the sum of each lane's halves, times a constant
//
// A set may define TOP_BYTE(words, n), which moves byte n of each lane to its top and clears the others, if
// one instruction does that. A set that only adds a DOT to another names that one's table as BASE_LOOPS, and
// leaves floats to it.
#include "cpu/formats/product.h"

#include "cpu/routines/vectors.h"

// The portable loops, and those of a build that is not made for speed, read the format at run time, to be
// small.
#if defined(__OPTIMIZE__) && !defined(FW_SANITIZE) && !defined(IS_PORTABLE)
enum { IS_SPECIALIZED = true };
#else
enum { IS_SPECIALIZED = false };
#undef UNROLLED
#define UNROLLED
#endif

#ifndef TOP_BYTE
#define TOP_BYTE(x, n) ((x) >> 8 * (n) << 24)
#endif

#ifdef BASE_LOOPS
enum { TAKES_FLOATS = false };
#else
enum { TAKES_FLOATS = true };
#define BASE_LOOPS LOOPS_NAME
#endif

enum { TILE_ROWS = 4, TILE_VECTORS = 2, WIDTH = TILE_VECTORS * LANES, LINE_BYTES = 64 };

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));

// What the loops are compiled for.
typedef struct {
    int groups;       // In a stretch.
    int planes;       // Of the codes. Floats have none.
    bool has_offsets; // Each group adds a multiple of the sum of its elements in the left operand.
    bool has_zeros;   // Each code has the stretch's `zero` taken from it, as a float.
} shape;

#include "cpu/formats/unpack.h"

#include "cpu/formats/float_sums.h"
#include "cpu/formats/integer_sums.h"

// A panel has TILE_VECTORS of these for each stretch.
typedef union {
    stretch for_floats;
    planes for_integers;
} unpacked;

_Static_assert(sizeof(unpacked) == sizeof(planes) && sizeof(planes) == LANES * FW_UNPACKED_BYTES,
               "an array of either is a panel, whose size the table of micro-kernels knows");

INLINE shape shape_of(const fw_block_format *format, const fw_codes *weight, bool is_rounded) {
    bool has_minimum = format->minimum_at != FW_NOWHERE;
    bool has_zeros = format->kind == FW_PLAIN_INTEGERS && weight->zeros;
    int groups = fw_groups_in_stretch(format);
    return is_rounded ? (shape){groups, planes_of(format), has_minimum || has_zeros, false}
                      : (shape){groups, 0, has_minimum, has_zeros && format->codes.low.bits == 8};
}

// Does CALL with the weight's format, as a constant if it can.
#define FOR_FORMAT(name, ...)                                \
    case FW_FORMAT_##name: {                                 \
        static const fw_block_format format = {__VA_ARGS__}; \
        if (IS_SPECIALIZED && fw_holds_integers(&format)) {  \
            CALL(&format);                                   \
            return;                                          \
        }                                                    \
        break;                                               \
    }
#define WITH_FORMAT(weight)                                      \
    switch (fw_format_in((weight)->format)) {                    \
        FW_BLOCK_FORMATS(FOR_FORMAT)                             \
    default: break;                                              \
    }                                                            \
    if (!IS_SPECIALIZED) {                                       \
        CALL(&fw_block_formats[fw_format_in((weight)->format)]); \
    }

// One row meets the codes in registers. Each lane takes its own run of the weight's rows, since one
// stream does not keep memory busy. If the rows do not come out even, the last runs overlap.
INLINE void multiply_row_as(const fw_block_format *format, const fw_format_product *p, bool is_rounded) {
    int64_t count = fw_ceil_div(p->columns, LANES);
    const fw_codes weight = *p->weight;
    shape kind = shape_of(format, &weight, is_rounded);
    lines from;
    find_lines(&from, format, &weight, p->first, count, p->first + p->columns - count);
    for (int64_t start = 0; from.row < count; from.row++) {
        const fw_rounded_stretch *rounded = p->rounded;
        const fw_float_stretch *floats = p->floats;
        vector total = {0};
        block fields = {0};
        for (int64_t k = 0, group = 0; k < weight.columns; k += format->elements, start += format->bytes) {
            read_block(&fields, format, &weight, &from, start, k, &group);
            UNROLLED for (int first = 0; first < format->elements; first += FW_STRETCH) {
                stretch raw;
                unpack_stretch(&raw, format, &fields, (unsigned)first);
                if (is_rounded) {
                    planes ready;
                    to_planes(&ready, format, &raw);
                    add_integers(&total, 1, 1, kind, &ready, rounded++, 0);
                } else {
                    center_codes(&raw, format);
                    if (kind.has_zeros) {
                        add_floats(&total, 1, (shape){.groups = 1, .has_zeros = true}, &raw, floats++, 0);
                    } else {
                        add_floats(&total, 1, kind, &raw, floats++, 0);
                    }
                }
            }
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            p->out[from.firsts[lane] - p->first + from.row] = total[lane];
        }
    }
}

TARGET static void multiply_rounded_row(const fw_format_product *p){
#define CALL(format) multiply_row_as(format, p, true)
    WITH_FORMAT(p -> weight)
#undef CALL
}

TARGET static void multiply_float_row(const fw_format_product *p) {
#define CALL(format) multiply_row_as(format, p, false)
    WITH_FORMAT(p->weight)
#undef CALL
}

// A panel, the rows that meet it, and the sums that their products are added to. Meanwhile `pace` bytes of
// the weight are fetched for each stretch of each tile.
typedef struct {
    unpacked *panel;
    vector *totals;
    int64_t column, begin, end; // The last two count stretches.
    const uint8_t *ahead;
    int64_t pace;
} panel_work;

INLINE void fill_panel_as(const fw_block_format *format, const fw_format_product *p, panel_work w) {
    const fw_codes weight = *p->weight;
    bool is_rounded = !TAKES_FLOATS || p->rounded;
    NOT_UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        lines from;
        find_lines(&from, format, &weight, p->first + w.column + j * LANES, 1, p->first + p->columns - 1);
        unpacked *to = w.panel + j;
        block fields = {0};
        int64_t k = w.begin * FW_STRETCH;
        int64_t group = format->kind == FW_PLAIN_INTEGERS ? k / weight.block : 0;
        for (int64_t start = bytes_in(format, k); k < w.end * FW_STRETCH;
             k += format->elements, start += format->bytes) {
            read_block(&fields, format, &weight, &from, start, k, &group);
            UNROLLED for (int first = 0; first < format->elements; first += FW_STRETCH, to += TILE_VECTORS) {
                stretch raw;
                if (is_rounded) {
                    unpack_stretch(&raw, format, &fields, (unsigned)first);
                    to_planes(&to->for_integers, format, &raw);
                } else {
                    unpack_stretch(&to->for_floats, format, &fields, (unsigned)first);
                    center_codes(&to->for_floats, format);
                }
            }
        }
    }
}

TARGET static void fill_panel(const fw_format_product *p, const panel_work *w){
#define CALL(format) fill_panel_as(format, p, *w)
    WITH_FORMAT(p -> weight)
#undef CALL
}

INLINE void multiply_tile(const fw_format_product *p, panel_work *w, int64_t row, int rows, int vectors,
                          shape kind) {
    int64_t stride = p->weight->columns / FW_STRETCH;
    const fw_rounded_stretch *rounded = p->rounded;
    const fw_float_stretch *floats = p->floats;
    NOT_UNROLLED for (int j = 0; j < TILE_VECTORS; j += vectors) {
        const unpacked *weights = w->panel + j;
        vector *totals = w->totals + row * TILE_VECTORS + j;
        for (int64_t k = w->begin; k < w->end; k++, weights += TILE_VECTORS, w->ahead += w->pace) {
            NOT_UNROLLED for (int64_t n = 0; n < w->pace; n += LINE_BYTES) {
                __builtin_prefetch(w->ahead + n, 0, 2);
            }
            if (kind.planes) {
                add_integers(totals, rows, vectors, kind, &weights->for_integers, rounded + row * stride + k,
                             stride);
            } else {
                add_floats(totals, rows, kind, &weights->for_floats, floats + row * stride + k, stride);
            }
        }
    }
}

// As many as there are registers for.
INLINE int tile_rows(shape kind) {
    return kind.planes ? TILE_ROWS : 2;
}

INLINE int tile_vectors(shape kind) {
    return kind.planes == 1 ? TILE_VECTORS : 1;
}

INLINE void multiply_panel_as(const fw_format_product *p, panel_work *given, shape kind) {
    panel_work w = *given;
    int64_t row = 0;
    for (; row + tile_rows(kind) <= p->rows; row += tile_rows(kind)) {
        multiply_tile(p, &w, row, tile_rows(kind), tile_vectors(kind), kind);
    }
    for (; row < p->rows; row++) {
        multiply_tile(p, &w, row, 1, tile_vectors(kind), kind);
    }
    given->ahead = w.ahead;
}

INLINE void multiply_integers(const fw_format_product *p, panel_work *w, shape kind, bool has_offsets) {
    if (kind.groups == 2) {
        multiply_panel_as(p, w, (shape){2, 1, has_offsets, false});
    } else if (SUMS_IN_HALVES && kind.planes == 2) {
        multiply_panel_as(p, w, (shape){1, 2, has_offsets, false});
    } else {
        multiply_panel_as(p, w, (shape){1, 1, has_offsets, false});
    }
}

TARGET __attribute__((noinline)) static void multiply_panel(const fw_format_product *p, panel_work *w,
                                                            shape kind) {
    if (!IS_SPECIALIZED) {
        multiply_panel_as(p, w, kind);
    } else if (TAKES_FLOATS && !kind.planes && kind.groups == 2) {
        multiply_panel_as(p, w, (shape){.groups = 2, .has_offsets = true});
    } else if (TAKES_FLOATS && kind.has_zeros) {
        multiply_panel_as(p, w, (shape){.groups = 1, .has_zeros = true});
    } else if (TAKES_FLOATS && !kind.planes) {
        multiply_panel_as(p, w, (shape){.groups = 1, .has_offsets = true});
    } else if (kind.has_offsets) {
        multiply_integers(p, w, kind, true);
    } else {
        multiply_integers(p, w, kind, false);
    }
}

TARGET static void multiply_panels(const fw_format_product *p) {
    const fw_codes *weight = p->weight;
    const fw_block_format *format = &fw_block_formats[fw_format_in(weight->format)];
    shape kind = shape_of(format, weight, p->rounded);
    int64_t stretches = weight->columns / FW_STRETCH;
    int64_t blocks = weight->columns / format->elements;
    int64_t parts = fw_ceil_div(blocks, FW_MAX(p->panel_depth / format->elements, 1));
    int64_t step = fw_ceil_div(blocks, parts) * format->elements / FW_STRETCH;
    int64_t tiles =
        (p->rows / tile_rows(kind) + p->rows % tile_rows(kind)) * TILE_VECTORS / tile_vectors(kind);
    panel_work w = {.panel = (unpacked *)p->packing->panel,
                    .totals = (vector *)p->packing->decoded,
                    .pace = fw_ceil_div(WIDTH * blocks * format->bytes, tiles * stretches)};
    _Static_assert(FW_BLOCK_ROWS * WIDTH <= FW_COUNT(p->packing->decoded), "the totals fit");
    for (; w.column < p->columns; w.column += WIDTH) {
        memset(w.totals, 0, (size_t)p->rows * WIDTH * sizeof(float));
        w.ahead = weight->codes + (p->first + w.column + WIDTH) * blocks * format->bytes;
        for (w.begin = 0; w.begin < stretches; w.begin = w.end) {
            w.end = FW_MIN(w.begin + step, stretches);
            fill_panel(p, &w);
            multiply_panel(p, &w, kind);
        }
        for (int64_t i = 0; i < p->rows; i++) {
            float *out = p->out + i * p->out_stride + w.column;
            if (w.column + WIDTH <= p->columns) { // A constant size needs no call.
                memcpy(out, w.totals + i * TILE_VECTORS, WIDTH * sizeof(float));
            } else {
                memcpy(out, w.totals + i * TILE_VECTORS, (size_t)(p->columns - w.column) * sizeof(float));
            }
        }
    }
}

// A result is summed in the same order, whichever loop takes it.
static void multiply(const fw_format_product *p) {
    if (!TAKES_FLOATS && p->floats) {
        BASE_LOOPS.multiply(p);
    } else if (p->rows > 1) {
        multiply_panels(p);
    } else if (TAKES_FLOATS && p->floats) {
        multiply_float_row(p);
    } else {
        multiply_rounded_row(p);
    }
}

const fw_format_loops LOOPS_NAME = {round_stretches, multiply};
