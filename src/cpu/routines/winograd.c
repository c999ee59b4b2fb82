// Winograd's F(2x2, 3x3): a tile of four pixels takes 16 multiplications for each channel and filter, instead
// of 36.
//
// Its sums and differences would turn an infinity into NaN, so results that are not finite are done again
// directly.
#include "cpu/routines/convolution.h"

#include <string.h>

enum {
    POINTS = 16,
    BLOCK_TILES = 60,
    FEWEST_BLOCK_TILES = 12,
    FEWEST_TILES = 40,
    TRANSFORMED_CHANNELS = 16,
    CHUNK_FILTERS = 128,
    MOST_CHANNELS = 1024,
    LINE = 16
};

typedef struct {
    const convolution *c;
    int64_t across, down, tiles, block_tiles;
    int64_t padded_filters, block_filters;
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

// Some channels of one panel.
static void transform_weights(void *state, int64_t task, int worker) {
    (void)worker;
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t panel = task / (c->channels / TRANSFORMED_CHANNELS);
    int64_t first = task % (c->channels / TRANSFORMED_CHANNELS) * TRANSFORMED_CHANNELS;
    int64_t width = c->simd->tile_columns;
    int64_t columns = FW_MIN(width, c->filters - panel * width);
    const int64_t *strides = c->weights->strides;
    bool is_packed = c->routine->flags & FW_PACKED_WEIGHTS;
    const float *from =
        (const float *)c->weights->data + panel * width * (is_packed ? 9 * c->channels : strides[3]);
    int64_t channel_step = is_packed ? columns : strides[2];
    int64_t tap_step = is_packed ? columns * c->channels : strides[1];
    float taps[9 * FW_MAX_TILE_COLUMNS] = {0};
    from += first * channel_step;
    for (int64_t channel = first; channel < first + TRANSFORMED_CHANNELS; channel++, from += channel_step) {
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

// Some tiles, and some filters of each.
typedef struct {
    int64_t first, end, filter, filters;
} block;

// Calls `run` with each run of neighbouring pixels in a block.
static void each_run(const winograd *w, block b, worker_memory *memory,
                     void (*run)(const convolution *, worker_memory *, int64_t, int64_t, int64_t, int64_t)) {
    const int64_t *sizes = w->c->out->sizes;
    for (int64_t tile = b.first, count = 0; tile < b.end; tile += count) {
        count = FW_MIN(b.end - tile, w->across - tile % w->across);
        int64_t top = tile / w->across % w->down * 2;
        int64_t left = tile % w->across * 2;
        for (int64_t y = top; y < FW_MIN(top + 2, sizes[1]); y++) {
            run(w->c, memory, (tile / w->across / w->down * sizes[1] + y) * sizes[2] + left,
                FW_MIN(2 * count, sizes[2] - left), b.filter, b.filters);
        }
    }
}

static void run_epilogue(const convolution *c, worker_memory *memory, int64_t pixel, int64_t pixels,
                         int64_t filter, int64_t filters) {
    (void)memory;
    c->hook->run(c->hook->state, pixel, pixels, filter, filters);
}

// Writes the pixels of a block from their sums. Which of them are done directly instead must not depend on
// how the blocks are cut, so each line of a tile that is finite is written again afterwards.
static void write_pixels(const winograd *w, block b, worker_memory *memory, const float *sums, float *spare) {
    const convolution *c = w->c;
    int64_t distance = point_distance(BLOCK_TILES * CHUNK_FILTERS);
    float *pixels[4];
    bool is_finite = true;
    for (int64_t tile = b.first; tile < b.end; tile++) {
        find_pixels(w, c->out, tile, (const int64_t[]){0, 0}, 2, spare, pixels);
        is_finite &= c->simd->gather_sums(pixels, b.filter, b.filters,
                                          sums + (tile - b.first) * CHUNK_FILTERS, distance, c->bias);
    }
    if (is_finite) {
        return;
    }
    each_run(w, b, memory, fw_convolve_directly);
    float *const nowhere[] = {spare, spare, spare, spare};
    for (int64_t tile = b.first; tile < b.end; tile++) {
        find_pixels(w, c->out, tile, (const int64_t[]){0, 0}, 2, spare, pixels);
        for (int64_t n = 0; n < b.filters; n += LINE) {
            const float *line = sums + (tile - b.first) * CHUNK_FILTERS + n;
            if (c->simd->gather_sums(nowhere, b.filter + n, LINE, line, distance, c->bias)) {
                c->simd->gather_sums(pixels, b.filter + n, LINE, line, distance, c->bias);
            }
        }
    }
}

static void run_block(void *state, int64_t task, int worker) {
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t parts = fw_ceil_div(c->filters, w->block_filters);
    int64_t first = task / parts * w->block_tiles;
    int64_t count = FW_MIN(w->block_tiles, w->tiles - first);
    int64_t start = task % parts * w->block_filters;
    int64_t end = FW_MIN(start + w->block_filters, c->filters);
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
    for (int64_t filter = start; filter < end; filter += CHUNK_FILTERS) {
        block chunk = {first, first + count, filter, FW_MIN(CHUNK_FILTERS, end - filter)};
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
                .columns = fw_ceil_div(chunk.filters, c->simd->tile_columns) * c->simd->tile_columns,
                .out = sums + point * sum_distance,
                .out_stride = CHUNK_FILTERS};
            fw_multiply_block(c->simd, &product, &memory->packing);
        }
        write_pixels(w, chunk, memory, sums, spare);
    }
    if (c->hook) {
        each_run(w, (block){first, first + count, start, end - start}, memory, run_epilogue);
    }
}

// With many workers, blocks get fewer tiles. Only then do they get fewer filters, since each transforms its
// tiles for itself. Returns the count of blocks.
static int64_t cut_blocks(winograd *w, int workers) {
    int64_t count = 2 * fw_ceil_div(w->tiles, 2 * BLOCK_TILES);
    count = FW_MAX(count, FW_MIN(workers, fw_ceil_div(w->tiles, FEWEST_BLOCK_TILES)));
    w->block_tiles = fw_ceil_div(w->tiles, count);
    count = fw_ceil_div(w->tiles, w->block_tiles);
    int64_t width = w->c->simd->tile_columns;
    w->block_filters = fw_ceil_div(w->padded_filters / width, FW_MAX(workers / count, 1)) * width;
    return count * fw_ceil_div(w->c->filters, w->block_filters);
}

bool fw_convolve_by_winograd(const convolution *c, int workers, fw_queue *queue) {
    int64_t panels = fw_ceil_div(c->filters, c->simd->tile_columns);
    winograd w = {.c = c,
                  .across = fw_ceil_div(c->out->sizes[2], 2),
                  .down = fw_ceil_div(c->out->sizes[1], 2),
                  .tiles = count_tiles(c),
                  .padded_filters = panels * c->simd->tile_columns};
    int64_t blocks = cut_blocks(&w, workers);
    size_t weight_bytes = POINTS * sizeof(float) * (size_t)point_distance(c->channels * w.padded_filters);
    w.bench_bytes = sizeof(worker_memory) +
                    sizeof(float) * (size_t)(POINTS * (point_distance(BLOCK_TILES * c->channels) +
                                                       point_distance(BLOCK_TILES * CHUNK_FILTERS)) +
                                             MOST_CHANNELS);
    w.weights = queue->scratch(queue, weight_bytes + (size_t)FW_MIN(workers, blocks) * w.bench_bytes);
    if (w.weights) {
        w.memories = (char *)w.weights + weight_bytes;
        fw_parallel_for_some(queue->pool, workers, panels * (c->channels / TRANSFORMED_CHANNELS),
                             transform_weights, &w);
        fw_parallel_for_some(queue->pool, workers, blocks, run_block, &w);
    }
    return w.weights;
}
