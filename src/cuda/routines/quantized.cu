// A few rows of x times the transposes of up to three quantized weights, which are decoded in registers.
// This is for float32, and for GPUs whose tensor cores skinny.cu cannot use.
// Needs T, and DEPTH, BLOCK, WARPS, TOKENS, HAS_TABLE and IS_NESTED, and formats.cu for a weight with a
// format.
//
// A block makes 16 columns of the result for TOKENS rows, and its warps share out the depth. A thread takes
// 32 neighbouring codes from each of two rows of the weight.
enum { FEATURES = 16, RUN = 32 };

struct product {
    const T *x;
    const u8 *codes;
    const void *scales;
    const f32 *table, *scale_table, *scale_factors, *scale_offset;
    T *out;
    i64 columns;
};

#ifdef HAS_FORMAT
typedef loaded_run<RUN / 2> half_of_run;

struct run_of_codes {
    half_of_run at[2];
};

// A format's zeros lie where a table would.
INLINE run_of_codes load_run(const product &w, i64 position) {
    run_of_codes codes;
    UNROLLED for (int n = 0; n < 2; n++) {
        codes.at[n].load({w.codes, w.scales, w.table}, position / (RUN / 2) + n, w.columns);
    }
    return codes;
}

// Its values have their scales already.
INLINE f32 scale_at(const product &, i64) {
    return 1;
}

INLINE f32 value_at(const run_of_codes &codes, const f32 *, int n) {
    const half_of_run &own = codes.at[n / (RUN / 2)];
    return as_type<T>(own.value(own.factors.open(), n % (RUN / 2)));
}

INLINE void prefetch_rows(const product &, i64, i64) {
}
#else
typedef pack<u32, HAS_TABLE ? RUN / 8 : RUN / 4> run_of_codes;

INLINE run_of_codes load_run(const product &w, i64 position) {
    return *(const run_of_codes *)(w.codes + (HAS_TABLE ? position / 2 : position));
}

INLINE f32 scale_at(const product &w, i64 block) {
    if constexpr (IS_NESTED) {
        return w.scale_table[((const u8 *)w.scales)[block]] * w.scale_factors[block / 256] + *w.scale_offset;
    }
    return ((const f32 *)w.scales)[block];
}

INLINE f32 value_at(const run_of_codes &codes, const f32 *table, int n) {
    if constexpr (HAS_TABLE) {
        return table[codes.at[n / 8] >> 4 * (n % 8 ^ 1) & 15];
    }
    return (f32)(i8)(codes.at[n / 4] >> 8 * (n % 4));
}

INLINE void prefetch_rows(const product &w, i64 first, i64 end) {
    constexpr int LINE = HAS_TABLE ? 256 : 128; // In codes.
    for (i64 position = first * DEPTH + threadIdx.x * LINE; position < end * DEPTH;
         position += 32 * WARPS * LINE) {
        prefetch(w.codes + (HAS_TABLE ? position / 2 : position));
        prefetch((const u8 *)w.scales + (u64)position / BLOCK * (IS_NESTED ? 1 : 4));
    }
}
#endif

INLINE void add_run(f32 (&sums)[TOKENS][2], const run_of_codes (&codes)[2], const f32 (&scales)[2],
                    const f32 *table, const T *x, int first, int rows) {
    UNROLLED for (int token = 0; token < TOKENS; token++) {
        auto factors = *(const pack<T, RUN> *)(x + (i64)min(first + token, rows - 1) * DEPTH);
        UNROLLED for (int n = 0; n < 2 * RUN; n++) {
            sums[token][n % 2] = fmaf(value_at(codes[n % 2], table, n / 2) * scales[n % 2], factors.at[n / 2],
                                      sums[token][n % 2]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fw_quantized(product p0, product p1, product p2, i64 rows, u32 tiles) {
    __shared__ f32 table[16], partial[WARPS][TOKENS][FEATURES];
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    int column = blockIdx.x % tiles * FEATURES, first = blockIdx.x / tiles * TOKENS;
    int second = (p0.columns + FEATURES - 1) & -FEATURES,
        third = second + ((p1.columns + FEATURES - 1) & -FEATURES);
    const product w = column < second ? p0 : column < third ? p1 : p2;
    column -= column < second ? 0 : column < third ? second : third;
    const T *x = w.x;
    i64 columns = w.columns;
    prefetch_rows(w, column, min((i64)column + FEATURES, columns));
    await_earlier();
    f32 sums[TOKENS][2] = {};
    f32 entry = HAS_TABLE && threadIdx.x < 16 ? w.table[threadIdx.x] : 0;
    _Pragma("unroll 3") for (int step = 0; step < (DEPTH - 1) / (4 * RUN * WARPS) + 1; step++) {
        int k = ((step * WARPS + warp) * 4 + quarter) * RUN;
        bool is_inside = k < DEPTH;
        run_of_codes codes[2];
        f32 scales[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            i64 position = min((i64)column + group + 8 * half, columns - 1) * DEPTH + (is_inside ? k : 0);
            codes[half] = load_run(w, position);
            scales[half] = is_inside ? scale_at(w, (u64)position / BLOCK) : 0;
        }
        if (step == 0) { // Not sooner, so that the table and the first codes are fetched together.
            if (threadIdx.x < 16) {
                table[threadIdx.x] = entry;
            }
            __syncthreads();
        }
        if (is_inside) {
            add_run(sums, codes, scales, table, x + k, first, rows);
        }
    }
    UNROLLED for (int n = 0; n < TOKENS; n++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            partial[warp][n][group + 8 * half] = join_along<4, f32, fw_add<f32>>(sums[n][half]);
        }
    }
    __syncthreads();
    for (int n = threadIdx.x; n < TOKENS * FEATURES; n += 32 * WARPS) {
        f32 sum = 0;
        UNROLLED for (int other = 0; other < WARPS; other++) {
            sum += partial[other][n / FEATURES][n % FEATURES];
        }
        if (first + n / FEATURES < rows && column + n % FEATURES < columns) {
            w.out[(first + n / FEATURES) * columns + column + n % FEATURES] = T(sum);
        }
    }
}
