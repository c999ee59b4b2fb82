// Convolution as an implicit matmul: the loader that gives the tiled matmul the windows of an image. The left
// operand has a row for each pixel of the result, and the depth goes through the taps and then the channels.
// It comes between tile.cu and the kernel, and convolve.c defines these.
//
//     CHANNELS, TAPS_ACROSS, TAPS      Of the weights.
//     STRIDE_X, PADDING_X, DILATION_X  Along the width, and those with _Y along the height.
#define HAS_OWN_LOADER
#define fw_matmul fw_convolve

// As in convolve.c. Strides count chunks.
struct geometry {
    u32 height, width, result_height, result_width;
    i64 batch_stride, row_stride, pixel_stride;
};

// Where the first tap of a row's window lies. Left of the image or above it, that wraps around.
struct window {
    u32 batch, y, x;

    __device__ window(const geometry &g, u32 row) {
        u32 line = row / g.result_width;
        batch = line / g.result_height;
        y = (line - batch * g.result_height) * STRIDE_Y - PADDING_Y;
        x = (row - line * g.result_width) * STRIDE_X - PADDING_X;
    }
};

#if USES_WGMMA

// A step has one tap of some channels. TMA fills both operands with zeros past the last channel.
enum { CHANNEL_STEPS = (CHANNELS + STEP - 1) / STEP };

struct operands {
    tensor_map right[1], left;
    geometry image;
};

template <class Copy>
INLINE void for_right_boxes(const operands &o, const problem &, tile t, int abreast, u32 step, Copy copy) {
    int first = abreast * RIGHT_BOX;
    copy(LEFT_BYTES + first * LINE_BYTES, o.right[0], step % CHANNEL_STEPS * STEP, t.column + first,
         step / CHANNEL_STEPS);
}

INLINE void load_left(const operands &o, const problem &, tile t, u32 step, u32 to, u32 barrier) {
    window first(o.image, t.row);
    u32 tap = step / CHANNEL_STEPS;
    copy_windows(to, o.left, barrier, step % CHANNEL_STEPS * STEP, first.x, first.y, first.batch,
                 tap % TAPS_ACROSS * DILATION_X, tap / TAPS_ACROSS * DILATION_Y);
}

#else

struct alignas(64) operand {
    const T *data;
    i64 leading, batch_stride, unused[13];
};

struct alignas(64) image {
    const uint4 *chunks;
    u64 unused[15];
    geometry sizes;
};

struct operands {
    operand right[1];
    image left;
};

// Each chunk lies within one tap, so the depth has no gaps, however few the channels are.
struct left_copier {
    enum { LINES_AT_ONCE = THREADS / 8, LINES = ROWS / LINES_AT_ONCE, TAP_CHUNKS = CHANNELS / CHUNK };
    const image &from;
    u32 batches[LINES], ys[LINES], xs[LINES];

    // Rows past the end repeat the last one.
    __device__ left_copier(const image &from, int, int first, int rows) : from(from) {
        UNROLLED for (int n = 0; n < LINES; n++) {
            window own(from.sizes, min(first + n * LINES_AT_ONCE + (int)threadIdx.x / 8, rows - 1));
            batches[n] = own.batch, ys[n] = own.y, xs[n] = own.x;
        }
    }

    __device__ void copy(u32 to, int step, int) const {
        const geometry &g = from.sizes;
        u32 chunk = step * 8 + threadIdx.x % 8, tap = chunk / TAP_CHUNKS;
        const uint4 *channels = from.chunks + chunk % TAP_CHUNKS;
        to += swizzled(threadIdx.x / 8, threadIdx.x % 8);
        UNROLLED for (int n = 0; n < LINES; n++) {
            u32 y = ys[n] + tap / TAPS_ACROSS * DILATION_Y, x = xs[n] + tap % TAPS_ACROSS * DILATION_X;
            bool is_inside = tap < TAPS && y < g.height && x < g.width;
            offset place =
                batches[n] * (offset)g.batch_stride + y * (offset)g.row_stride + x * (offset)g.pixel_stride;
            copy_chunk(to + n * LINES_AT_ONCE * LINE_BYTES, channels + (is_inside ? place : 0),
                       is_inside ? CHUNK_BYTES : 0);
        }
    }
};

#endif
