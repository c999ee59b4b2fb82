// Winograd's F(2x2, 3x3): a tile of four pixels takes 16 multiplications for each channel and filter, instead
// of 36.
//
// Its sums and differences would turn an infinity into NaN, so a block whose result is not finite is done
// again directly.
#include "cpu/routines/convolution.h"

#include <string.h>

enum {
    POINTS = 16,
    BLOCK_TILES = 60,
    FEWEST_TILES = 40,
    CHUNK_FILTERS = 128,
    MOST_CHANNELS = 1024,
    LINE = 16
};

typedef struct {
    const convolution *c;
    int64_t across, down, tiles, block_tiles;
    int64_t padded_filters;
    float *weights; // A pack for each point.
    char *memories; // Each is a worker_memory, the transformed tiles, their products, zeros, and room to
                    // discard.
    size_t bench_bytes;
} winograd;

static int64_t count_tiles(const convolution *c) {
    return c->out->sizes[0] * fw_ceil_div(c->out->sizes[1], 2) * fw_ceil_div(c->out->sizes[2], 2);
}

// With few tiles, transforming the weights costs more than is saved.
bool fw_suits_winograd(const convolution *c) {
    const int64_t *window = c->routine->window;
    bool is_plain = c->weights->sizes[0] == 3 && c->weights->sizes[1] == 3 && c->filters == c->out->sizes[3];
    for (int dim = 0; dim < 2; dim++) {
        is_plain = is_plain && window[FW_WINDOW_STRIDE + dim] == 1 && window[FW_WINDOW_DILATION + dim] == 1;
    }
    return is_plain && c->channels % LINE == 0 && c->filters % LINE == 0 &&
           FW_MIN(c->channels, c->filters) > LINE && FW_MAX(c->channels, c->filters) <= MOST_CHANNELS &&
           count_tiles(c) >= FEWEST_TILES && c->pixels >= 3 * count_tiles(c);
}

// The points lie an odd count of cache lines apart.
static int64_t point_distance(int64_t floats) {
    return floats | LINE;
}

static void transform_panel(void *state, int64_t panel, int worker) {
    (void)worker;
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t width = c->simd->tile_columns;
    int64_t columns = FW_MIN(width, c->filters - panel * width);
    const int64_t *strides = c->weights->strides;
    bool is_packed = c->routine->flags & FW_PACKED_WEIGHTS;
    const float *from =
        (const float *)c->weights->data + panel * width * (is_packed ? 9 * c->channels : strides[3]);
    int64_t channel_step = is_packed ? columns : strides[2];
    int64_t tap_step = is_packed ? columns * c->channels : strides[1];
    float taps[9 * FW_MAX_TILE_COLUMNS] = {0};
    for (int64_t channel = 0; channel < c->channels; channel++, from += channel_step) {
        if (strides[3] == 1) {
            c->simd->copy(taps, width, from, tap_step, 9, columns);
        } else if (tap_step == 1) {
            c->simd->transpose(taps, width, from, strides[3], columns, 9);
        } else {
            for (int64_t n = 0; n < 9 * columns; n++) {
                taps[n % 9 * width + n / 9] = from[n % 9 * tap_step + n / 9 * strides[3]];
            }
        }
        c->simd->spread_taps(w->weights + (panel * c->channels + channel) * width,
                             point_distance(c->channels * w->padded_filters), taps);
    }
}

// The pixels of a square whose corner is so far from a tile's. Those outside the array are `outside`.
static void find_pixels(const winograd *w, const fw_array *array, int64_t tile, const int64_t *padding,
                        int side, float *outside, float **pixels) {
    const int64_t *sizes = array->sizes;
    int64_t image = tile / w->across / w->down;
    int64_t top = tile / w->across % w->down * 2 - padding[0];
    int64_t left = tile % w->across * 2 - padding[1];
    for (int64_t y = top; y < top + side; y++) {
        for (int64_t x = left; x < left + side; x++) {
            bool is_inside = y >= 0 && y < sizes[1] && x >= 0 && x < sizes[2];
            *pixels++ = is_inside ? (float *)array->data + ((image * sizes[1] + y) * sizes[2] + x) * sizes[3]
                                  : outside;
        }
    }
}

static void finish_block(const winograd *w, worker_memory *memory, int64_t first, int64_t end,
                         bool is_finite) {
    const convolution *c = w->c;
    const int64_t *sizes = c->out->sizes;
    for (int64_t tile = first, count = 0; tile < end; tile += count) {
        count = FW_MIN(end - tile, w->across - tile % w->across);
        int64_t top = tile / w->across % w->down * 2;
        int64_t left = tile % w->across * 2;
        int64_t pixels = FW_MIN(2 * count, sizes[2] - left);
        for (int64_t y = top; y < FW_MIN(top + 2, sizes[1]); y++) {
            int64_t pixel = (tile / w->across / w->down * sizes[1] + y) * sizes[2] + left;
            if (!is_finite) {
                fw_convolve_directly(c, memory, pixel, pixels, 0, c->filters);
            }
            if (c->hook) {
                c->hook->run(c->hook->state, pixel, 1, 0, pixels * c->filters);
            }
        }
    }
}

static void run_block(void *state, int64_t block, int worker) {
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t first = block * w->block_tiles;
    int64_t count = FW_MIN(w->block_tiles, w->tiles - first);
    int64_t tile_distance = point_distance(BLOCK_TILES * c->channels);
    int64_t sum_distance = point_distance(BLOCK_TILES * CHUNK_FILTERS);
    worker_memory *memory = (void *)(w->memories + (size_t)worker * w->bench_bytes);
    float *tiles = (float *)(memory + 1);
    float *sums = tiles + POINTS * tile_distance;
    float *spare = memset(sums + POINTS * sum_distance, 0, MOST_CHANNELS * sizeof(float));
    float *pixels[POINTS];
    for (int64_t n = 0; n < count; n++) {
        find_pixels(w, c->image, first + n, c->routine->window + FW_WINDOW_PADDING, 4, spare, pixels);
        c->simd->spread_pixels(tiles + n * c->channels, tile_distance, pixels, c->channels);
    }
    bool is_finite = true;
    for (int64_t filter = 0; filter < c->filters; filter += CHUNK_FILTERS) {
        for (int64_t point = 0; point < POINTS; point++) {
            fw_product product = {
                .a = {.data = tiles + point * tile_distance,
                      .dtype = FW_F32,
                      .row_stride = c->channels,
                      .column_stride = 1},
                .b = {.data = w->weights + point * point_distance(c->channels * w->padded_filters),
                      .dtype = FW_F32,
                      .pack = {c->channels, w->padded_filters, 0, filter}},
                .rows = count,
                .depth = c->channels,
                .columns = FW_MIN(CHUNK_FILTERS, w->padded_filters - filter),
                .out = sums + point * sum_distance,
                .out_stride = CHUNK_FILTERS};
            fw_multiply_block(c->simd, &product, &memory->packing);
        }
        for (int64_t n = 0; n < count; n++) {
            find_pixels(w, c->out, first + n, (const int64_t[]){0, 0}, 2, spare, pixels);
            is_finite &= c->simd->gather_sums(pixels, filter, FW_MIN(CHUNK_FILTERS, c->filters - filter),
                                              sums + n * CHUNK_FILTERS, sum_distance, c->bias);
        }
    }
    finish_block(w, memory, first, first + count, is_finite);
}

bool fw_convolve_by_winograd(const convolution *c, int workers, fw_queue *queue) {
    int64_t panels = fw_ceil_div(c->filters, c->simd->tile_columns);
    winograd w = {.c = c,
                  .across = fw_ceil_div(c->out->sizes[2], 2),
                  .down = fw_ceil_div(c->out->sizes[1], 2),
                  .tiles = count_tiles(c),
                  .padded_filters = panels * c->simd->tile_columns};
    w.block_tiles = fw_ceil_div(w.tiles, 2 * fw_ceil_div(w.tiles, 2 * BLOCK_TILES));
    int64_t blocks = fw_ceil_div(w.tiles, w.block_tiles);
    size_t weight_bytes = POINTS * sizeof(float) * (size_t)point_distance(c->channels * w.padded_filters);
    w.bench_bytes = sizeof(worker_memory) +
                    sizeof(float) * (size_t)(POINTS * (point_distance(BLOCK_TILES * c->channels) +
                                                       point_distance(BLOCK_TILES * CHUNK_FILTERS)) +
                                             MOST_CHANNELS);
    w.weights = queue->scratch(queue, weight_bytes + (size_t)FW_MIN(workers, blocks) * w.bench_bytes);
    if (w.weights) {
        w.memories = (char *)w.weights + weight_bytes;
        fw_parallel_for_some(queue->pool, workers, panels, transform_panel, &w);
        fw_parallel_for_some(queue->pool, workers, blocks, run_block, &w);
    }
    return w.weights;
}
