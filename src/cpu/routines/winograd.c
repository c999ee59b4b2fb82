// Winograd's F(2x2, 3x3): a tile of four pixels takes 16 multiplications for each channel and filter, instead
// of 36.
//
// Its sums and differences would turn an infinity into NaN, so results that are not finite are done again
// directly.
#include "cpu/routines/convolution.h"

#include <string.h>

enum {
    POINTS = 16,
    TAPS = 9,
    BLOCK_TILES = 66,
    FEWEST_BLOCK_TILES = 12,
    FEWEST_TILES = 40,
    CHUNK_FILTERS = 128,
    MOST_CHANNELS = 1024,
    LINE = 16
};

typedef struct {
    const convolution *c;
    int64_t across, down, tiles, block_tiles;
    int64_t padded_filters, block_filters;
    float *weights; // A pack for each point, or NULL if each block transforms its own.
    char *memories; // Each is a worker_memory, the transformed tiles, their products, a line of zeros or of
                    // what is discarded, and a panel of its own weights.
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

static int64_t tile_distance(const winograd *w) {
    return point_distance(w->block_tiles * w->c->channels);
}

static int64_t sum_distance(const winograd *w) {
    return point_distance(w->block_tiles * CHUNK_FILTERS);
}

// The weights of a panel's filters, from some channel on.
typedef struct {
    const float *data;
    int64_t filters, filter_step, channel_step, tap_step;
} panel_taps;

static panel_taps find_taps(const convolution *c, int64_t filter, int64_t channel) {
    const int64_t *strides = c->weights->strides;
    const float *data = c->weights->data;
    int64_t filters = FW_MIN(c->simd->tile_columns, c->filters - filter);
    panel_taps taps =
        c->routine->flags & FW_PACKED_WEIGHTS
            ? (panel_taps){data + filter * TAPS * c->channels, filters, 1, filters, filters * c->channels}
            : (panel_taps){data + filter * strides[3], filters, strides[3], strides[2], strides[1]};
    taps.data += channel * taps.channel_step;
    return taps;
}

// The weights are dense, so either the filters, the channels or the taps lie side by side.
static void gather_taps(const fw_simd *simd, float *to, panel_taps from) {
    int64_t width = simd->tile_columns;
    if (from.filters < width) {
        memset(to, 0, (size_t)(LINE * TAPS * width) * sizeof *to);
    }
    for (int64_t tap = 0; tap < (from.tap_step == 1 ? 1 : TAPS); tap++) {
        const float *data = from.data + tap * from.tap_step;
        if (from.filter_step == 1) {
            simd->copy(to + tap * width, TAPS * width, data, from.channel_step, LINE, from.filters);
        } else if (from.tap_step == 1) {
            simd->transpose(to, width, data, from.filter_step, from.filters, LINE * TAPS);
        } else {
            simd->transpose(to + tap * width, TAPS * width, data, from.filter_step, from.filters, LINE);
        }
    }
}

// Some channels of the panel that starts at this filter. Its points lie so far apart.
static void transform_weights(const convolution *c, float *points, int64_t distance, int64_t filter,
                              int64_t first, int64_t end) {
    _Alignas(64) float taps[LINE * TAPS * FW_MAX_TILE_COLUMNS];
    int64_t width = c->simd->tile_columns;
    for (int64_t channel = first; channel < end; channel += LINE) {
        gather_taps(c->simd, taps, find_taps(c, filter, channel));
        for (int64_t n = 0; n < LINE; n++) {
            c->simd->spread_taps(points + (channel + n) * width, distance, taps + n * TAPS * width);
        }
    }
}

static void transform_shared_weights(void *state, int64_t task, int worker) {
    (void)worker;
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t filter = task / (c->channels / LINE) * c->simd->tile_columns;
    int64_t channel = task % (c->channels / LINE) * LINE;
    transform_weights(c, w->weights + filter * c->channels, point_distance(c->channels * w->padded_filters),
                      filter, channel, channel + LINE);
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
    int64_t distance = sum_distance(w);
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

// The sums of a block at each point. Its weights are the shared ones, or else this one panel. Meanwhile it
// fetches the next point's weights, or what the next panel will be made from.
static void multiply_points(const winograd *w, block b, worker_memory *memory, float *sums,
                            const float *panel) {
    const convolution *c = w->c;
    int64_t width = c->simd->tile_columns;
    int64_t columns = panel ? width : w->padded_filters;
    int64_t distance = point_distance(c->channels * columns);
    const float *weights = panel ? panel : w->weights + b.filter * c->channels;
    const float *next = weights + distance;
    int64_t next_floats = c->channels * width;
    int64_t next_step = distance;
    if (panel) {
        panel_taps taps = find_taps(c, FW_MIN(b.filter + width, w->padded_filters - width), 0);
        bool is_dense = taps.filter_step > 1 || taps.channel_step == taps.filters;
        next = taps.data;
        next_floats = next_step = is_dense ? taps.filters * TAPS * c->channels / POINTS : 0;
    }
    for (int64_t point = 0; point < POINTS; point++) {
        fw_product product = {
            .a = {.data = (float *)(memory + 1) + point * tile_distance(w),
                  .dtype = FW_F32,
                  .row_stride = c->channels,
                  .column_stride = 1},
            .b = {.data = weights + point * distance, .dtype = FW_F32, .pack = {c->channels, columns, 0, 0}},
            .rows = b.end - b.first,
            .depth = c->channels,
            .columns = fw_ceil_div(b.filters, width) * width,
            .out = sums + point * sum_distance(w),
            .out_stride = CHUNK_FILTERS,
            .next = next + point * next_step,
            .next_bytes = next_floats * (int64_t)sizeof(float)};
        fw_multiply_block(c->simd, &product, &memory->packing);
    }
}

static void run_block(void *state, int64_t task, int worker) {
    const winograd *w = state;
    const convolution *c = w->c;
    int64_t width = c->simd->tile_columns;
    int64_t parts = fw_ceil_div(c->filters, w->block_filters);
    int64_t first = task / parts * w->block_tiles;
    int64_t count = FW_MIN(w->block_tiles, w->tiles - first);
    int64_t start = task % parts * w->block_filters;
    int64_t end = FW_MIN(start + w->block_filters, c->filters);
    worker_memory *memory = (void *)(w->memories + (size_t)worker * w->bench_bytes);
    float *tiles = (float *)(memory + 1);
    float *sums = tiles + POINTS * tile_distance(w);
    float *spare = memset(sums + POINTS * sum_distance(w), 0, MOST_CHANNELS * sizeof(float));
    float *panel = spare + MOST_CHANNELS;
    float *pixels[POINTS];
    for (int64_t n = 0; n < count; n++) {
        find_pixels(w, c->image, first + n, c->routine->window + FW_WINDOW_PADDING, 4, spare, pixels);
        c->simd->spread_pixels(tiles + n * c->channels, tile_distance(w), pixels, c->channels);
    }
    for (int64_t filter = start; filter < end; filter += CHUNK_FILTERS) {
        block chunk = {first, first + count, filter, FW_MIN(CHUNK_FILTERS, end - filter)};
        if (w->weights) {
            multiply_points(w, chunk, memory, sums, NULL);
        }
        for (int64_t n = 0; !w->weights && n < chunk.filters; n += width) {
            transform_weights(c, panel, point_distance(c->channels * width), filter + n, 0, c->channels);
            multiply_points(w, (block){first, first + count, filter + n, width}, memory, sums + n, panel);
        }
        write_pixels(w, chunk, memory, sums, spare);
    }
    if (c->hook) {
        each_run(w, (block){first, first + count, start, end - start}, memory, run_epilogue);
    }
}

// Blocks that share their weights get fewer tiles for many workers, and only then fewer filters, since each
// transforms its tiles for itself. Those with their own get fewer filters first. Returns the count of blocks.
static int64_t cut_blocks(winograd *w, bool shares_weights, int workers) {
    int64_t width = w->c->simd->tile_columns;
    int64_t panels = w->padded_filters / width;
    int64_t count =
        shares_weights ? 2 * fw_ceil_div(w->tiles, 2 * BLOCK_TILES) : fw_ceil_div(w->tiles, BLOCK_TILES);
    int64_t wanted = shares_weights ? workers : fw_ceil_div(workers, panels);
    count = FW_MAX(count, FW_MIN(wanted, fw_ceil_div(w->tiles, FEWEST_BLOCK_TILES)));
    w->block_tiles = fw_ceil_div(w->tiles, count);
    count = fw_ceil_div(w->tiles, w->block_tiles);
    w->block_filters = fw_ceil_div(panels, FW_MAX(workers / count, 1)) * width;
    return count * fw_ceil_div(w->c->filters, w->block_filters);
}

// Transformed weights are 16/9 of their size. If few tiles meet them, they are made a panel at a time by the
// worker that needs them, and never leave its cache.
bool fw_convolve_by_winograd(const convolution *c, int workers, fw_queue *queue) {
    int64_t width = c->simd->tile_columns;
    winograd w = {.c = c,
                  .across = fw_ceil_div(c->out->sizes[2], 2),
                  .down = fw_ceil_div(c->out->sizes[1], 2),
                  .tiles = count_tiles(c),
                  .padded_filters = fw_ceil_div(c->filters, width) * width};
    bool shares_weights = w.tiles > 2 * BLOCK_TILES;
    int64_t blocks = cut_blocks(&w, shares_weights, workers);
    int64_t weights = POINTS * point_distance(c->channels * (shares_weights ? w.padded_filters : width));
    int64_t own =
        POINTS * (tile_distance(&w) + sum_distance(&w)) + MOST_CHANNELS + (shares_weights ? 0 : weights);
    w.bench_bytes = sizeof(worker_memory) + (size_t)own * sizeof(float);
    size_t bytes = (size_t)FW_MIN(workers, blocks) * w.bench_bytes;
    w.memories = queue->scratch(queue, bytes + (shares_weights ? (size_t)weights * sizeof(float) : 0));
    if (!w.memories) {
        return false;
    }
    if (shares_weights) {
        w.weights = (float *)(w.memories + bytes);
        fw_parallel_for_some(queue->pool, workers, w.padded_filters / width * (c->channels / LINE),
                             transform_shared_weights, &w);
    }
    fw_parallel_for_some(queue->pool, workers, blocks, run_block, &w);
    return true;
}
