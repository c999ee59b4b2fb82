// Convolution as a matmul, whose left operand is gathered from the image a block at a time.
#include "cpu/routines/convolution.h"

#include <string.h>

_Static_assert((int)FW_MOST_TAPS <= (int)FW_PANEL_DEPTH, "one channel's taps fit a panel");

enum { TASKS_PER_WORKER = 4 };

// The positions n below a count, for which `start + n * step` is inside the image.
typedef struct {
    int64_t begin, end;
} span;

static span inside(int64_t start, int64_t step, int64_t count, int64_t size) {
    int64_t begin = FW_MIN(start < 0 ? fw_ceil_div(-start, step) : 0, count);
    int64_t end = start + (count - 1) * step < size ? count : fw_ceil_div(FW_MAX(size - start, 0), step);
    return (span){begin, FW_MAX(begin, end)};
}

// Of the first tap of a pixel's window, along a dimension.
static int64_t origin(const convolution *c, int dim, int64_t position) {
    return position * c->routine->window[FW_WINDOW_STRIDE + dim] -
           c->routine->window[FW_WINDOW_PADDING + dim];
}

static void clear(float *to, int64_t stride, span lines, int64_t length) {
    for (int64_t line = lines.begin; line < lines.end; line++) {
        memset(to + line * stride, 0, (size_t)length * sizeof *to);
    }
}

typedef struct {
    int64_t first_tap, taps, first_channel, channels;
} depth_step;

// The windows of a row of pixels: the corner of the first, and the floats of each window and of each tap.
typedef struct {
    const float *image;
    int64_t top, left, depth, channels;
} window_row;

// A run of taps that lie side by side in the image, for those of the pixels that see all of it.
static span gather_taps(const convolution *c, const window_row *row, span pixels, int64_t tap, int64_t taps,
                        float *to) {
    const int64_t *sizes = c->image->sizes;
    const int64_t *window = c->routine->window;
    int64_t stride = window[FW_WINDOW_STRIDE + 1];
    int64_t y = row->top + tap / c->weights->sizes[1] * window[FW_WINDOW_DILATION];
    int64_t x = row->left + tap % c->weights->sizes[1] * window[FW_WINDOW_DILATION + 1];
    span seen = y >= 0 && y < sizes[1] ? inside(x, stride, pixels.end, sizes[2] - taps + 1) : (span){0};
    seen = (span){FW_MAX(seen.begin, pixels.begin), FW_MAX(seen.end, pixels.begin)};
    if (seen.begin < seen.end) {
        c->simd->copy(to + seen.begin * row->depth, row->depth,
                      row->image + (y * sizes[2] + x + seen.begin * stride) * sizes[3], stride * sizes[3],
                      seen.end - seen.begin, taps * row->channels);
    }
    return seen;
}

// The pixels that see only a part of a run take its taps one by one, with zeros for those outside.
static void gather_run(const convolution *c, const window_row *row, span pixels, int64_t tap, int64_t taps,
                       float *to) {
    span seen = gather_taps(c, row, pixels, tap, taps, to);
    span others[] = {{pixels.begin, seen.begin}, {seen.end, pixels.end}};
    for (const span *other = others; other < others + FW_COUNT(others); other++) {
        for (int64_t n = 0; taps > 1 && other->begin < other->end && n < taps; n++) {
            gather_run(c, row, *other, tap + n, 1, to + n * row->channels);
        }
        if (taps == 1) {
            clear(to, row->depth, *other, row->channels);
        }
    }
}

// The windows of some pixels of one row.
static void gather_row(const convolution *c, float *to, int64_t pixel, int64_t count, depth_step step) {
    const int64_t *sizes = c->image->sizes;
    int64_t width = c->out->sizes[2];
    int64_t across = c->weights->sizes[1];
    window_row row = {.image = (const float *)c->image->data +
                               pixel / width / c->out->sizes[1] * sizes[1] * sizes[2] * sizes[3] +
                               step.first_channel,
                      .top = origin(c, 0, pixel / width % c->out->sizes[1]),
                      .left = origin(c, 1, pixel % width),
                      .depth = step.taps * step.channels,
                      .channels = step.channels};
    bool has_runs = step.channels == sizes[3] && c->routine->window[FW_WINDOW_DILATION + 1] == 1;
    for (int64_t n = 0, taps = 0; n < step.taps; n += taps) {
        int64_t tap = step.first_tap + n;
        taps = has_runs ? FW_MIN(step.taps - n, across - tap % across) : 1;
        gather_run(c, &row, (span){0, count}, tap, taps, to + n * step.channels);
    }
}

static fw_matrix weights_of(const convolution *c, depth_step step, int64_t filter, int32_t *places) {
    int64_t row = c->are_taps_innermost ? step.first_channel * c->taps
                                        : step.first_tap * c->channels + step.first_channel;
    if (c->routine->flags & FW_PACKED_WEIGHTS) {
        return fw_packed_matrix(c->weights, row, filter);
    }
    bool is_by_rows = c->weights->strides[3] == 1 && c->weights->sizes[3] > 1;
    fw_matrix matrix = {.dtype = FW_F32,
                        .row_stride = is_by_rows ? c->weights->sizes[3] : 1,
                        .column_stride = is_by_rows ? 1 : c->taps * c->channels};
    matrix.data = (const float *)c->weights->data + row * matrix.row_stride + filter * matrix.column_stride;
    for (int64_t channel = 0; c->are_taps_innermost && channel < step.channels; channel++) {
        for (int64_t tap = 0; tap < c->taps; tap++) {
            places[channel * c->taps + tap] = (int32_t)(tap * step.channels + channel);
        }
        matrix.places = places;
    }
    return matrix;
}

void fw_convolve_directly(const convolution *c, worker_memory *memory, int64_t first, int64_t pixels,
                          int64_t filter, int64_t filters) {
    int64_t group = filter / c->filters;
    int64_t width = c->out->sizes[2];
    fw_product product = {.rows = pixels,
                          .columns = filters,
                          .initial = c->bias ? c->bias + filter : NULL,
                          .out = (float *)c->out->data + first * c->out->sizes[3] + filter,
                          .out_stride = c->out->sizes[3],
                          .whole_rows = c->pixels,
                          .further = c->taps * c->channels};
    for (int64_t tap = 0; tap < c->taps; tap += c->step_taps) {
        for (int64_t channel = 0; channel < c->channels; channel += c->step_channels) {
            depth_step step = {tap, FW_MIN(c->step_taps, c->taps - tap), channel,
                               FW_MIN(c->step_channels, c->channels - channel)};
            int32_t places[FW_PANEL_DEPTH];
            product.depth = step.taps * step.channels;
            product.further -= product.depth;
            product.a = (fw_matrix){
                .data = memory->windows, .dtype = FW_F32, .row_stride = product.depth, .column_stride = 1};
            product.b = weights_of(c, step, filter, places);
            step.first_channel += group * c->channels;
            for (int64_t row = 0, count = 0; row < product.rows; row += count) {
                count = FW_MIN(product.rows - row, width - (first + row) % width);
                gather_row(c, memory->windows + row * product.depth, first + row, count, step);
            }
            fw_multiply_block(c->simd, &product, &memory->packing);
            product.initial = product.out;
            product.initial_stride = product.out_stride;
        }
    }
}

static void multiply_block(void *state, int64_t task, int worker) {
    const convolution *c = state;
    fw_block_start start = fw_find_block(&c->blocks, task);
    int64_t first = start.row;
    int64_t filter = start.batch * c->filters + start.column;
    int64_t pixels = FW_MIN(c->blocks.rows, c->pixels - first);
    int64_t filters = FW_MIN(c->blocks.columns, c->filters - start.column);
    fw_convolve_directly(c, &c->memories[worker], first, pixels, filter, filters);
    if (c->hook) {
        c->hook->run(c->hook->state, first, pixels, filter, filters);
    }
}

// A part of one row of a convolution that filters each channel alone, or each small group of them.
static void filter_row(void *state, int64_t task, int worker) {
    (void)worker;
    const convolution *c = state;
    const int64_t *sizes = c->image->sizes;
    const int64_t *kernel = c->weights->sizes;
    const int64_t *dilation = c->routine->window + FW_WINDOW_DILATION;
    int64_t width = c->out->sizes[2];
    int64_t row = task / c->row_parts;
    int64_t begin = width * (task % c->row_parts) / c->row_parts;
    int64_t end = width * (task % c->row_parts + 1) / c->row_parts;
    int64_t top = origin(c, 0, row % c->out->sizes[1]);
    span down = inside(top, dilation[0], kernel[0], sizes[1]);
    int64_t line = row / c->out->sizes[1] * sizes[1] + top + down.begin * dilation[0];
    fw_pixel pixel = {.bias = c->bias,
                      .channels = sizes[3],
                      .group = c->channels,
                      .image_row_step = dilation[0] * sizes[2] * sizes[3],
                      .image_column_step = dilation[1] * sizes[3],
                      .weight_row_step = kernel[1] * c->channels * sizes[3]};
    for (int64_t x = begin; x < end; x++) {
        int64_t left = origin(c, 1, x);
        span across = inside(left, dilation[1], kernel[1], sizes[2]);
        pixel.columns = across.end - across.begin;
        pixel.rows = pixel.columns ? down.end - down.begin : 0;
        if (pixel.rows) {
            pixel.image = (const float *)c->image->data +
                          (line * sizes[2] + left + across.begin * dilation[1]) * sizes[3];
            pixel.weights =
                c->filter_weights + (down.begin * kernel[1] + across.begin) * c->channels * sizes[3];
        }
        pixel.out = (float *)c->out->data + (row * width + x) * sizes[3];
        c->simd->filter_channels(&pixel);
    }
    if (c->hook) {
        c->hook->run(c->hook->state, row * width + begin, end - begin, 0, sizes[3]);
    }
}

// A group with fewer filters than a tile has columns would waste most of a matmul.
static bool has_small_groups(const convolution *c) {
    int64_t group = c->channels;
    return c->filters == group && !(c->routine->flags & FW_PACKED_WEIGHTS) &&
           (group == 1 ||
            (!(group & (group - 1)) && group <= FW_LARGEST_SMALL_GROUP && group < c->simd->tile_columns &&
             c->out->sizes[3] % FW_LARGEST_SMALL_GROUP == 0 && c->out->sizes[3] > group));
}

// With the filters side by side. NULL if there is no memory for a copy.
static const float *weights_by_rows(const fw_array *weights, fw_queue *queue) {
    const int64_t *sizes = weights->sizes;
    const int64_t *strides = weights->strides;
    if (sizes[2] == 1 || strides[3] == 1) {
        return weights->data;
    }
    int64_t rows = sizes[0] * sizes[1] * sizes[2];
    float *copy = queue->scratch(queue, (size_t)(rows * sizes[3]) * sizeof *copy);
    for (int64_t row = 0; copy && row < rows; row++) {
        const float *from = (const float *)weights->data + row / sizes[2] / sizes[1] * strides[0] +
                            row / sizes[2] % sizes[1] * strides[1] + row % sizes[2] * strides[2];
        for (int64_t filter = 0; filter < sizes[3]; filter++) {
            copy[row * sizes[3] + filter] = from[filter * strides[3]];
        }
    }
    return copy;
}

// The largest even share of a count that is at most `most`, and a multiple of 8 if it can be.
static int64_t even_step(int64_t count, int64_t most) {
    most = most > 8 && count > most ? most / 8 * 8 : most;
    return FW_MIN(FW_MIN(most, count), fw_ceil_div(fw_ceil_div(count, fw_ceil_div(count, most)), 8) * 8);
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    const int64_t *sizes = arrays[0].sizes;
    const fw_array *weights = &arrays[2];
    int64_t groups = arrays[1].sizes[3] / weights->sizes[2];
    convolution c = {.simd = simd,
                     .routine = routine,
                     .out = &arrays[0],
                     .image = &arrays[1],
                     .weights = weights,
                     .bias = routine->array_count > 3 ? arrays[3].data : NULL,
                     .hook = hook,
                     .pixels = sizes[0] * sizes[1] * sizes[2],
                     .taps = weights->sizes[0] * weights->sizes[1],
                     .channels = weights->sizes[2],
                     .filters = sizes[3] / groups};
    int workers = fw_workers_for(queue, (double)c.pixels * (double)(c.taps * c.channels * sizes[3]));
    if (has_small_groups(&c)) {
        c.filter_weights = weights_by_rows(weights, queue);
        c.row_parts = FW_MIN(sizes[2], fw_ceil_div(TASKS_PER_WORKER * workers, sizes[0] * sizes[1]));
        if (c.filter_weights) {
            fw_parallel_for_some(queue->pool, workers, sizes[0] * sizes[1] * c.row_parts, filter_row, &c);
        }
        return c.filter_weights;
    }
    c.are_taps_innermost = c.channels > 1 && c.taps > 1 && weights->strides[2] == c.taps &&
                           weights->strides[weights->sizes[1] > 1] == 1;
    c.step_channels = even_step(c.channels, FW_PANEL_DEPTH / (c.are_taps_innermost ? c.taps : 1));
    c.step_taps = c.are_taps_innermost || c.step_channels == c.channels
                      ? FW_MIN(c.taps, FW_PANEL_DEPTH / c.step_channels)
                      : 1;
    if (fw_suits_winograd(&c)) {
        return fw_convolve_by_winograd(&c, workers, queue);
    }
    c.blocks =
        fw_cut_blocks(&simd->tilings[FW_F32], groups, c.pixels, c.filters, fw_panel_unit(simd), workers);
    c.memories = queue->scratch(queue, (size_t)workers * sizeof(worker_memory));
    if (c.memories) {
        fw_parallel_for_some(queue->pool, workers, groups * c.blocks.row_count * c.blocks.column_count,
                             multiply_block, &c);
    }
    return c.memories;
}

const fw_cpu_implementation fw_convolve_on_cpu = {.perform = perform};
