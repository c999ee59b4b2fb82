// Float32 with all its precision, on Hopper's tensor cores. It follows tile.cu.
//
// Three bfloat16 numbers add up to any ordinary float32 exactly, and each is under 2^-8 of the one before. So
// of the nine products of such thirds, six reach the precision of float32. Tensor cores round their sums
// toward zero, so they only add a few products at a time, and the long sum is left to ordinary additions.
//
// A block makes one tile after another. While a step of the depth is multiplied from one stage, its threads
// split the next step into the other stage, and load the one after that into registers.
enum {
    DEPTH = LINE_BYTES / sizeof(bf16), // Of a step.
    SLICE_DEPTH = DEPTH / SLICES,
    PANEL_BYTES = DEPTH * LINE_BYTES,
    THIRDS_BYTES = 3 * STAGE_BYTES, // Each third lies as a stage of wgmma_matmul.cu does.
    SUMS = COLUMNS / 2,
};

// As in tiled.c.
struct alignas(64) operand {
    const f32 *data;
    i64 leading, batch_stride, unused[13];
};

struct operands {
    operand left, right[3];
};

INLINE f32 first_of(u32 pair) {
    return __uint_as_float(pair << 16);
}

INLINE f32 second_of(u32 pair) {
    return __uint_as_float(pair & 0xffff0000);
}

INLINE int depth_of(const problem &p, tile t) {
    return p.whole_depth ? min(p.depth, p.whole_depth - t.batch * p.depth) : p.depth;
}

// A thread's part of one step, for EXTENT rows of the left operand or columns of the right one: four elements
// of every 16th line. The operand may lie anywhere.
template <int EXTENT, bool IS_TRANSPOSED> struct part_of_step {
    enum { LINES_AT_ONCE = THREADS / 16, LINES = EXTENT / LINES_AT_ONCE };
    float4 at[LINES];

    __device__ void load(const operand &o, int batch, int first, int extent, int start, int depth) {
        int line = threadIdx.x / 16, along = threadIdx.x % 16 * 4;
        int lines = IS_TRANSPOSED ? depth - start : extent - first;
        int length = IS_TRANSPOSED ? extent - first : depth - start;
        const f32 *corner = o.data + batch * o.batch_stride + (IS_TRANSPOSED ? start : first) * o.leading +
                            (IS_TRANSPOSED ? first : start);
        bool has_chunks = ((u64)corner / sizeof(f32) | o.leading | min(length, max(EXTENT, DEPTH))) % 4 == 0;
        const f32 *own = corner + line * o.leading + along;
        auto for_lines = [&](auto load_line) {
            UNROLLED for (int n = 0; n < LINES; n++) {
                int down = IS_TRANSPOSED ? n * LINES_AT_ONCE % DEPTH : n * LINES_AT_ONCE;
                int panel = n * LINES_AT_ONCE - down;
                at[n] = load_line(own + down * o.leading + panel,
                                  line + down < lines ? length - panel - along : 0);
            }
        };
        if (has_chunks) {
            for_lines([](const f32 *from, int count) {
                return count > 0 ? __ldcg((const float4 *)from) : float4{};
            });
        } else {
            for_lines([](const f32 *from, int count) {
                return float4{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
                              count > 3 ? from[3] : 0};
            });
        }
    }

    // What the last third cannot hold is left in the low half of `lost`: the end of a number under 2^-110, or
    // the NaN that comes of an infinity.
    __device__ void split(u32 to, int quarter, u32 &lost) const {
        to += swizzled(threadIdx.x / 16, threadIdx.x % 16 / 2) + threadIdx.x % 2 * CHUNK_BYTES / 2;
        UNROLLED for (int n = quarter * LINES / SLICES; n < (quarter + 1) * LINES / SLICES; n++) {
            f32 rest[] = {at[n].x, at[n].y, at[n].z, at[n].w};
            pin_sums(rest); // So that no quarter is split before its turn.
            UNROLLED for (int third = 0; third < 3; third++) {
                u32 pairs[2];
                UNROLLED for (int pair = 0; pair < 2; pair++) {
                    f32 &x = rest[2 * pair], &y = rest[2 * pair + 1];
                    if (third < 2) {
                        pairs[pair] = pair_of<bf16>(x, y);
                        x -= first_of(pairs[pair]);
                        y -= second_of(pairs[pair]);
                    } else {
                        pairs[pair] = __byte_perm(__float_as_uint(x), __float_as_uint(y), 0x7632);
                        lost |= __float_as_uint(x) | __float_as_uint(y);
                    }
                }
                asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to + third * STAGE_BYTES +
                                                                      n * LINES_AT_ONCE * LINE_BYTES),
                             "r"(pairs[0]), "r"(pairs[1])
                             : "memory");
            }
        }
    }
};

// Goes through the steps of all this block's tiles, ahead of their products.
struct supplier {
    u32 number = blockIdx.x;
    int start = 0;
    tile t;
    part_of_step<ROWS, IS_LEFT_TRANSPOSED> left;
    part_of_step<COLUMNS, IS_RIGHT_TRANSPOSED> right;

    __device__ void load(const operands &o, const problem &p) {
        if (number >= p.tiles) {
            return;
        }
        if (start == 0) {
            t = locate(p, number);
        }
        int depth = depth_of(p, t);
        left.load(o.left, t.batch, t.row, p.rows, start, depth);
        right.load(o.right[0], t.batch, t.column, p.products[0].columns, start, depth);
        start = start + DEPTH < depth ? start + DEPTH : 0;
        number += start ? 0 : gridDim.x;
    }

    // Fills a quarter of a stage with what has been loaded. After the last, it loads the next step.
    __device__ void supply(const operands &o, const problem &p, u32 stage, int quarter, u32 &lost) {
        left.split(stage, quarter, lost);
        right.split(stage + LEFT_BYTES, quarter, lost);
        if (quarter == SLICES - 1) {
            publish_stores();
            load(o, p);
        }
    }
};

// One warpgroup begins with the five lesser products, and the other with the greatest, which it must wait for
// slice by slice. So one of them always has work for the tensor cores. `meanwhile` runs beside each slice of
// the lesser ones.
template <class Work> INLINE void multiply_step(f32 (&sums)[SUMS], u32 stage, int slices, Work meanwhile) {
    enum { ALONG = LINE_BYTES / SLICES / CHUNK_BYTES, ACROSS = SLICE_DEPTH * LINE_BYTES / CHUNK_BYTES };
    f32 few[SUMS]; // The first product of each group ignores what it holds.
    int warpgroup = __shfl_sync(~0U, threadIdx.x / 128, 0);
    u64 lefts = describe_tile(stage + warpgroup * PANEL_BYTES, PANEL_BYTES);
    u64 rights = describe_tile(stage + LEFT_BYTES, PANEL_BYTES);
    auto multiply = [&](int slice, int left, int right, bool adds) {
        wgmma(few, lefts + (left * STAGE_BYTES / CHUNK_BYTES + slice * (IS_LEFT_TRANSPOSED ? ACROSS : ALONG)),
              rights + (right * STAGE_BYTES / CHUNK_BYTES + slice * (IS_RIGHT_TRANSPOSED ? ACROSS : ALONG)),
              adds);
    };
    auto add_few = [&] {
        await_products<0>();
        pin_sums(few);
        UNROLLED for (int n = 0; n < SUMS; n++) {
            sums[n] += few[n];
        }
        pin_sums(sums);
    };
    auto add_greatest = [&] {
        _Pragma("unroll 1") for (int slice = 0; slice < slices; slice++) {
            begin_products();
            multiply(slice, 0, 0, false);
            commit_products();
            add_few();
        }
    };
    if (warpgroup == 1) {
        add_greatest();
    }
    UNROLLED for (int slice = 0; slice < SLICES; slice++) {
        if (slice < slices) {
            begin_products();
            multiply(slice, 2, 0, slice > 0);
            multiply(slice, 0, 2, true);
            multiply(slice, 1, 1, true);
            multiply(slice, 1, 0, true);
            multiply(slice, 0, 1, true);
            commit_products();
        }
        meanwhile(slice);
    }
    add_few();
    if (warpgroup == 0) {
        add_greatest();
    }
}

// Makes a tile again without tensor cores, through some free shared memory.
INLINE void multiply_plainly(f32 (&sums)[SUMS], const operands &o, const problem &p, tile t, f32 *room) {
    enum { SIDES = ROWS + COLUMNS };
    int depth = depth_of(p, t);
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = ROWS + threadIdx.x % 4 * 2;
    UNROLLED for (f32 &sum : sums) {
        sum = 0;
    }
    _Pragma("unroll 1") for (int start = 0; start < depth; start += DEPTH) {
        int count = min(depth - start, DEPTH);
        if (threadIdx.x < SIDES) {
            bool is_left = threadIdx.x < ROWS,
                 is_transposed = is_left ? IS_LEFT_TRANSPOSED : IS_RIGHT_TRANSPOSED;
            const operand &own = is_left ? o.left : o.right[0];
            int place = is_left ? min(t.row + (int)threadIdx.x, p.rows - 1)
                                : min(t.column + (int)threadIdx.x - ROWS, p.products[0].columns - 1);
            const f32 *from =
                own.data + t.batch * own.batch_stride + place * (is_transposed ? 1 : own.leading);
            _Pragma("unroll 8") for (int k = 0; k < count; k++) {
                room[k * SIDES + threadIdx.x] = from[(start + k) * (is_transposed ? own.leading : 1)];
            }
        }
        __syncthreads();
        _Pragma("unroll 1") for (const f32 *line = room; line < room + count * SIDES; line += SIDES) {
            UNROLLED for (int n = 0; n < SUMS; n++) {
                sums[n] = fmaf(line[row + n / 2 % 2 * 8], line[column + n / 4 * 8 + n % 2], sums[n]);
            }
        }
        __syncthreads();
    }
}

// A long sum moves its leading bits to shared memory now and then. That is exact, and leaves it small, so
// that its rounding errors do not grow with the depth.
struct leading_bits {
    enum { STEPS = 8 }; // Between two moves.
    u32 *own = (u32 *)(shared_memory + 2 * THIRDS_BYTES) + threadIdx.x;
    bool has_any = false;

    __device__ void take_from(f32 (&sums)[SUMS]) {
        UNROLLED for (int n = 0; n < SUMS; n += 2) {
            u32 old = has_any ? own[n / 2 * THREADS] : 0;
            u32 pair = own[n / 2 * THREADS] =
                pair_of<bf16>(first_of(old) + sums[n], second_of(old) + sums[n + 1]);
            sums[n] += first_of(old) - first_of(pair);
            sums[n + 1] += second_of(old) - second_of(pair);
        }
        has_any = true;
    }

    __device__ void return_to(f32 (&sums)[SUMS]) const {
        UNROLLED for (int n = 0; has_any && n < SUMS; n += 2) {
            sums[n] += first_of(own[n / 2 * THREADS]);
            sums[n + 1] += second_of(own[n / 2 * THREADS]);
        }
    }
};

// Whether a sum has overflowed, or is so small that its lesser products may have underflowed.
INLINE bool has_extremes(const f32 (&sums)[SUMS]) {
    u32 least = ~0U, most = 0;
    UNROLLED for (f32 sum : sums) {
        u32 size = __float_as_uint(fabsf(sum));
        least = min(least, size - 1); // Zero wraps around.
        most = max(most, size);
    }
    return least < __float_as_uint(0x1p-110f) || !isfinite(__uint_as_float(most));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fw_matmul(const __grid_constant__ operands o, const __grid_constant__ problem p,
              const __grid_constant__ epilogue_arguments words) {
    const u32 start = shared_address(shared_memory);
    const share all = {0, ROWS, (int)threadIdx.x, THREADS};
    u32 stage = 0; // In bytes.
    supplier next;
    await_earlier();
    next.load(o, p);
    u32 lost = 0;
    UNROLLED for (int quarter = 0; quarter < SLICES; quarter++) {
        next.supply(o, p, start, quarter, lost);
    }
    bool stage_has_lost = __syncthreads_or(lost & 0xffff);
    _Pragma("unroll 1") for (u32 number = blockIdx.x; number < p.tiles; number += gridDim.x) {
        tile t = locate(p, number);
        prefetch_epilogue(p, words, t, all);
        warp_bias<COLUMNS> bias(p, t, 0);
        f32 sums[1][SUMS] = {};
        bool has_lost = false;
        leading_bits leading;
        _Pragma("unroll 1") for (int step = 0, rest = depth_of(p, t); rest > 0; step++, rest -= DEPTH) {
            if (step && step % leading.STEPS == 0) {
                leading.take_from(sums[0]);
            }
            has_lost |= stage_has_lost;
            lost = 0;
            multiply_step(sums[0], start + stage, (min(rest, DEPTH) - 1) / SLICE_DEPTH + 1, [&](int quarter) {
                next.supply(o, p, start + THIRDS_BYTES - stage, quarter, lost);
            });
            stage_has_lost = __syncthreads_or(lost & 0xffff);
            stage = THIRDS_BYTES - stage;
        }
        leading.return_to(sums[0]);
        f32 *room = (f32 *)(shared_memory + THIRDS_BYTES - stage);
        if (__syncthreads_or(has_lost || has_extremes(sums[0]))) {
            multiply_plainly(sums[0], o, p, t, room);
        }
        stage_sums(sums, bias, p.scale, room + threadIdx.x / 32 * 16 * PITCH, 0);
        __syncthreads();
        finish_tile(p, words, t, room, all, [] {});
        __syncthreads();
    }
}

// Adds the results of the batches into which tiled.c has cut a great depth.
extern "C" __global__ void fw_add_batches(f32 *result, const f32 *batches, u32 elements, int count) {
    await_earlier();
    u32 n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n < elements) {
        f64 sum = 0;
        _Pragma("unroll 16") for (int batch = 0; batch < count; batch++) {
            sum += batches[batch * elements + n];
        }
        result[n] = sum;
    }
}
