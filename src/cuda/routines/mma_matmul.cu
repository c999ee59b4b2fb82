// The matmul for sm_80 and later. A block makes one tile: all its threads keep a ring of stages filled with
// asynchronous copies, and each warp multiplies its own part of the tile with `mma.sync`. The stages' memory
// then holds the staged sums. It follows tile.cu.
enum {
    WARPS_ACROSS = THREADS / 32 / WARPS_DOWN,
    STRIPS = ROWS / WARPS_DOWN / 16,
    WARP_COLUMNS = COLUMNS / WARPS_ACROSS,
    SUMS = WARP_COLUMNS / 2,
    COPIED = CHUNK_BYTES / sizeof(T),
    LINES_AT_ONCE = THREADS / 8,
};

#ifndef HAS_OWN_LOADER
// As in tiled.c.
struct alignas(64) operand {
    const T *data;
    i64 leading, batch_stride, unused[13];
};

struct operands {
    operand left, right[3];
};

template <int, bool> struct copier;
using left_copier = copier<ROWS, IS_LEFT_TRANSPOSED>;
#endif

// A thread's part in copying EXTENT rows of the left operand, or columns of the right one. A transposed
// operand lies in square panels, each with a line for each position in the depth.
template <int EXTENT, bool IS_TRANSPOSED> struct copier {
    const T *corner;
    i64 leading;
    int inside; // How many of the rows or columns the operand has.

    __device__ copier(const operand &o, int batch, int first, int extent)
        : corner(o.data + batch * o.batch_stride + first * (IS_TRANSPOSED ? 1 : o.leading)),
          leading(o.leading), inside(extent - first) {
    }

    __device__ void copy(u32 to, int step, int depth) const {
        int line = threadIdx.x / 8, along = threadIdx.x % 8 * COPIED, deep = depth - step * STEP;
        const T *from = corner + step * STEP * (IS_TRANSPOSED ? leading : 1) + line * leading + along;
        to += swizzled(line, threadIdx.x % 8);
        if (inside >= EXTENT && deep >= STEP) { // Checking each chunk would take as long as the products.
            UNROLLED for (int first = 0; first < EXTENT; first += LINES_AT_ONCE) {
                int down = IS_TRANSPOSED ? first % STEP : first;
                copy_chunk(to + first * LINE_BYTES, from + down * leading + (first - down));
            }
            return;
        }
        _Pragma("unroll 1") for (int first = 0; first < EXTENT; first += LINES_AT_ONCE) {
            int down = IS_TRANSPOSED ? first % STEP : first, panel = first - down;
            int length = (IS_TRANSPOSED ? inside - panel : deep) - along;
            bool has_line = line + down < (IS_TRANSPOSED ? deep : inside);
            copy_chunk(to + first * LINE_BYTES, from + down * leading + panel,
                       has_line ? min(max(length, 0), (int)COPIED) * sizeof(T) : 0);
        }
    }
};

// 16 rows or columns of a slice. The words have the first eight and the last eight, for each half of its
// depth.
template <bool IS_TRANSPOSED> INLINE void load_fragment(u32 (&words)[4], u32 operand, int first, int slice) {
    int lane = threadIdx.x % 32;
    if constexpr (!IS_TRANSPOSED) {
        load_matrices(words, operand + swizzled(first + lane % 16, 2 * slice + lane / 16));
    } else if constexpr (sizeof(T) == 2) {
        int line = first / STEP * STEP + 16 * slice + lane / 16 * 8 + lane % 8;
        load_matrices<true>(words, operand + swizzled(line, first % STEP / 8 + lane / 8 % 2));
    } else {
        UNROLLED for (int n = 0; n < 4; n++) {
            int along = first % STEP + n % 2 * 8 + lane / 4;
            int line = first / STEP * STEP + 8 * slice + n / 2 * 4 + lane % 4;
            asm volatile("ld.shared.b32 %0, [%1];"
                         : "=r"(words[n])
                         : "r"(operand + swizzled(line, along / 4) + along % 4 * 4)
                         : "memory");
        }
    }
    UNROLLED for (int n = 0; sizeof(T) == 4 && n < 4; n++) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[n]) : "f"(__uint_as_float(words[n])));
    }
}

template <class Operand> INLINE void multiply_fragments(f32 *first, const u32 (&left)[4], u32 near, u32 far) {
    auto &sums = *(f32(*)[4])first;
#define MMA(shape, type)                                             \
    asm("mma.sync.aligned.m16n8" shape ".row.col.f32." type "." type \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(near), "r"(far))
    if constexpr (sizeof(Operand) == 1) {
        MMA("k32", "e4m3");
    } else if constexpr (sizeof(Operand) == 4) {
        MMA("k8", "tf32");
    } else {
        mma<Operand>(sums, left[0], left[1], left[2], left[3], near, far);
    }
#undef MMA
}

struct fragments {
    u32 left[STRIPS][4], right[WARP_COLUMNS / 16][4];

    __device__ void load(u32 stage, int row, int column, int slice) {
        UNROLLED for (int n = 0; n < STRIPS; n++) {
            load_fragment<IS_LEFT_TRANSPOSED>(left[n], stage, row + 16 * n, slice);
        }
        UNROLLED for (int n = 0; n < WARP_COLUMNS / 16; n++) {
            load_fragment<IS_RIGHT_TRANSPOSED>(right[n], stage + LEFT_BYTES, column + 16 * n, slice);
        }
    }

    __device__ void multiply(f32 (&sums)[STRIPS][SUMS]) const {
        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            UNROLLED for (int n = 0; n < WARP_COLUMNS / 8; n++) {
                multiply_fragments<T>(&sums[strip][4 * n], left[strip], right[n / 2][n % 2],
                                      right[n / 2][2 + n % 2]);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fw_matmul(const __grid_constant__ operands o, const __grid_constant__ problem p,
              const __grid_constant__ epilogue_arguments words) {
    await_earlier();
    if (!find_tiles(p, blockIdx.x)) {
        return;
    }
    const tile t = locate(p, blockIdx.x);
    const u32 start = shared_address(shared_memory);
    const int steps = is_blank(t) ? 0 : (p.depth + STEP - 1) / STEP, warp = threadIdx.x / 32;
    const int row = warp % WARPS_DOWN * STRIPS * 16, column = warp / WARPS_DOWN * WARP_COLUMNS;
    const left_copier left(o.left, t.batch, t.row, t.end);
#if DECODERS
    decoder right(o.right, p, t, threadIdx.x % DECODERS, 0);
#endif
    // The copies of a stage are started in two goes, so that the tensor cores have work in between.
    auto fill_left = [&](int stage, int step) {
        if (step < steps) {
            left.copy(start + stage * STAGE_BYTES, step, p.depth);
        }
    };
    auto fill_right = [&](int stage, int step) {
        if (step < steps) {
#if DECODERS
            if (threadIdx.x < DECODERS) {
                right.decode(right.take(step), start + stage * STAGE_BYTES + LEFT_BYTES);
            }
#endif
            UNROLLED for (int part = 0; !DECODERS && part < PARTS; part++) {
                copier<PART_COLUMNS, IS_RIGHT_TRANSPOSED>(o.right[t.sibling + part], t.matrix, t.column,
                                                          p.products[t.sibling].columns)
                    .copy(start + stage * STAGE_BYTES + LEFT_BYTES + part * PART_COLUMNS * LINE_BYTES, step,
                          p.depth);
            }
        }
        commit_chunks();
    };
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; stage++) {
        fill_left(stage, stage);
        fill_right(stage, stage);
    }
    const warp_bias<WARP_COLUMNS> bias(p, t, column);
    f32 sums[STRIPS][SUMS] = {};
    fragments held[2];
    await_chunks<STAGES - 2>();
    __syncthreads();
    held[0].load(start, row, column, 0);
    // Each slice is loaded while the one before it is multiplied. So a stage is free once its last slice is
    // in registers, and that slice's products hide the wait for the next stage.
    _Pragma("unroll 1") for (int step = 0, stage = 0, freed = STAGES - 1; step < steps; step++) {
        UNROLLED for (int slice = 0; slice < SLICES; slice++) {
            if (slice == SLICES - 1) {
                await_chunks<STAGES - 2>();
                __syncthreads();
                freed = stage;
                stage = stage == STAGES - 1 ? 0 : stage + 1;
            }
            held[(slice + 1) % 2].load(start + stage * STAGE_BYTES, row, column, (slice + 1) % SLICES);
            held[slice % 2].multiply(sums);
            if (slice == 0) {
                fill_left(freed, step + STAGES - 1);
            } else if (slice == 1) {
                fill_right(freed, step + STAGES - 1);
            }
        }
    }
    __syncthreads();
    stage_sums(sums, bias, p.scale, (R *)shared_memory + row * PITCH + column, 16);
    __syncthreads();
    finish_tile(p, words, t, (R *)shared_memory, {0, ROWS, (int)threadIdx.x, THREADS}, [] {});
}
