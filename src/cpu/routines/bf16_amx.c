// The micro-kernel for AMX, whose eight tile registers each hold 16 lines of 64 bytes. One instruction
// multiplies 16 rows by 16 columns over a depth of 32. bf16_avx512.c packs its operands.
//
//                   panel
//                   6   7
//     rows  4       0   1
//           5       2   3      the sums
//
// This is assembly because GCC's intrinsics do not tell the compiler which memory they read.
#include "cpu/routines/simd.h"

#ifdef __x86_64__
enum { LINES = 16, LINE_BYTES = 64, STEP_DEPTH = 32, PANEL_STRIDE = 2 * LINE_BYTES };

#define READ(instruction, tile, from, stride) \
    __asm__ volatile(instruction " (%0,%1,1), %%tmm" #tile::"r"(from), "r"((int64_t)(stride)) : "memory")
#define LOAD(...) READ("tileloadd", __VA_ARGS__)
#define STREAM(...) READ("tileloaddt1", __VA_ARGS__) // This leaves the first cache to the panel.
#define STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define CLEAR(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define MULTIPLY_ADD(sums, left, right) \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::)

#define EIGHT(x) x, x, x, x, x, x, x, x

// The shapes of the tiles belong to a thread, and other libraries that run on it, such as oneDNN, set their
// own. So each block sets them anew.
void fw_configure_tiles(void) {
    static const struct {
        uint8_t palette, start_line, reserved[14];
        uint16_t line_bytes[16];
        uint8_t lines[16];
    } shapes = {.palette = 1, .line_bytes = {EIGHT(LINE_BYTES)}, .lines = {EIGHT(LINES)}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

// Until then, the system saves their 8 KiB at each switch of threads.
void fw_release_tiles(void) {
    __asm__ volatile("tilerelease" ::);
}

static void start_sums(const fw_tile *tile, bool is_tall) {
    const float *initial = tile->initial;
    int64_t stride = tile->initial_stride * (int64_t)sizeof(float);
    if (!initial) {
        CLEAR(0);
        CLEAR(1);
        CLEAR(2);
        CLEAR(3);
        return;
    }
    STREAM(0, initial, stride);
    STREAM(1, initial + LINES, stride);
    if (is_tall) {
        STREAM(2, initial + LINES * tile->initial_stride, stride);
        STREAM(3, initial + LINES * tile->initial_stride + LINES, stride);
    }
}

static void store_sums(const fw_tile *tile, bool is_tall) {
    float *out = tile->out;
    int64_t stride = tile->out_stride * (int64_t)sizeof(float);
    STORE(0, out, stride);
    STORE(1, out + LINES, stride);
    if (is_tall) {
        STORE(2, out + LINES * tile->out_stride, stride);
        STORE(3, out + LINES * tile->out_stride + LINES, stride);
    }
}

// Tile registers are not renamed, so each is loaded just before its first use, while others are multiplied.
static void multiply_tile(const fw_tile *tile) {
    bool is_tall = tile->rows > LINES;
    int64_t steps = tile->depth / STEP_DEPTH;
    int64_t lines = fw_take_share(tile->fetch);
    int64_t lines_per_step = fw_ceil_div(lines, steps);
    start_sums(tile, is_tall);
    for (int64_t step = 0; step < steps; step++) {
        const char *a = (const char *)tile->a + step * LINE_BYTES;
        const char *panel = (const char *)tile->panel + step * LINES * PANEL_STRIDE;
        STREAM(4, a, tile->a_stride);
        LOAD(6, panel, PANEL_STRIDE);
        MULTIPLY_ADD(0, 4, 6);
        LOAD(7, panel + LINE_BYTES, PANEL_STRIDE);
        MULTIPLY_ADD(1, 4, 7);
        if (is_tall) {
            STREAM(5, a + LINES * tile->a_stride, tile->a_stride);
            MULTIPLY_ADD(2, 5, 6);
            MULTIPLY_ADD(3, 5, 7);
        }
        for (int64_t n = 0; n < lines_per_step && lines > 0; n++, lines--) {
            fw_fetch_line(tile->fetch);
        }
    }
    store_sums(tile, is_tall);
}

// It claims nothing, since its sums go to the worker's own memory.
void fw_multiply_bf16_amx(const fw_tile *given) {
    for (fw_tile tile = *given; tile.count > 0; fw_next_tile(&tile)) {
        multiply_tile(&tile);
    }
}
#endif
