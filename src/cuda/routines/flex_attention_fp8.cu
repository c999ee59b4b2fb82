// Attention in FP8, which Hopper multiplies at twice the rate. It follows flex_attention_wgmma.cu, and gives
// that another `attend`.
//
// A first kernel rounds the keys and the values to E4M3, with a scale for each tile. It also transposes the
// values, which `wgmma` cannot do in 8 bits. Each warp rounds its own queries, with a scale for each.
//
// At this rate the exponentials would take as long as the products, so there are none. The bits of a float
// grow almost as its logarithm does, and E4M3 has eight codes from one power of two to the next. So a
// weight's code is eight times its exponent of two, rounded. Its error is then 3.1%, where exact rounding
// leaves 2.7%.
//
// Tensor cores keep only about 14 bits of a sum of FP8 products, and drop the rest. A mix of thousands of
// keys would lose a tenth of its size. So each tile has a mix of its own, which is then added in float32.
enum { HIGHEST_CODE = 126, CODE_OF_A_QUARTER = 0x28, CODES_PER_DOUBLING = 8 };
enum { FP8_STEP = 32, TILE_SUMS = VALUE_LINES / 2 };

// A power of two, by which that size becomes less than 256.
INLINE f32 scale_for(f32 largest) {
    return __uint_as_float(__float_as_uint(fmaxf(largest, 0x1p-40f)) & 0x7f800000) * 0x1p-7f;
}

template <int N> INLINE f32 largest_of(const pack<T, 8> (&chunks)[N]) {
    f32 largest = 0;
    UNROLLED for (int n = 0; n < 8 * N; n++) {
        largest = fmaxf(largest, fabsf(chunks[n / 8].at[n % 8]));
    }
    return largest;
}

// The codes of four numbers, from the lowest byte up.
INLINE u32 encoded(f32 factor, f32 first, f32 second, f32 third, f32 fourth) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(first * factor), "f"(second * factor), "f"(third * factor), "f"(fourth * factor));
    return word;
}

INLINE pack<u32, 2> encoded(f32 factor, pack<T, 8> x) {
    return {encoded(factor, x.at[0], x.at[1], x.at[2], x.at[3]),
            encoded(factor, x.at[4], x.at[5], x.at[6], x.at[7])};
}

// A block rounds one tile of keys or of values, and each thread 8 columns of 16 rows.
//
// A line of the values has one column of a tile. Its keys lie in the order in which threads hold their
// scores, so that weights need no shuffles. Eight more lines give each thread a quarter of its rows' totals.
extern "C" __global__ void __launch_bounds__(128, 4)
    fw_flex_attention_round(const __grid_constant__ problem p, u8 *keys, u8 *values) {
    __shared__ f32 partial[4];
    u32 tile = blockIdx.x / 2, tiles = (p.keys + KEYS - 1) / KEYS, groups = p.heads / p.group_heads;
    bool is_value = blockIdx.x % 2;
    int row = threadIdx.x % 8 * 16, column = threadIdx.x / 8 * 8, first = tile % tiles * KEYS + row;
    const tensor<const T> &source = p.operands[KEY + is_value];
    const T *from = source.row(tile / tiles / groups, tile / tiles % groups, first) + column;
    sealed<pack<T, 8>> loaded[16]; // Or the compiler would keep them as floats.
    pack<T, 8> x[16];
    await_earlier();
    UNROLLED for (int n = 0; n < 16; n++) {
        bool exists = first + n < (int)p.keys && column < (is_value ? VALUE_WIDTH : KEY_WIDTH);
        loaded[n] = x[n] =
            fw_bitcast<pack<T, 8>>(exists ? *(const uint4 *)(from + n * source.strides[2]) : uint4{});
    }
    f32 scale = scale_for(join_along<128, f32, higher>(largest_of(x), partial)), inverse = 1 / scale;
    if (threadIdx.x == 0) {
        p.tile_scales[tile].at[is_value] = scale;
    }
    UNROLLED for (int n = 0; n < 16; n++) {
        x[n] = loaded[n].open();
    }
    if (!is_value) {
        UNROLLED for (int n = 0; n < 16; n++) {
            *(pack<u32, 2> *)(keys + ((i64)tile * KEYS + row + n) * LINE_BYTES + column) =
                encoded(inverse, x[n]);
        }
        return;
    }
    u8 *lines = values + (i64)tile * VALUE_LINES * LINE_BYTES + row;
    UNROLLED for (int n = 0; n < 8 && column < MIX_WIDTH; n++) {
        pack<u32, 4> chunk;
        UNROLLED for (int key = 0; key < 8; key += 2) {
            chunk.at[key / 2] =
                encoded(inverse, x[key].at[n], x[key + 1].at[n], x[key + 8].at[n], x[key + 9].at[n]);
        }
        *(pack<u32, 4> *)(lines + (column + n) * LINE_BYTES) = chunk;
    }
    if (threadIdx.x < 64) {
        u32 quarters = CODE_OF_A_QUARTER * 0x01010101U;
        *(uint4 *)(lines + (MIX_WIDTH + threadIdx.x / 8) * LINE_BYTES) = {quarters, quarters, quarters,
                                                                          quarters};
    }
}

// Replaces the first panel of a warp's queries by their codes, and gives the scales of this thread's rows.
INLINE void round_queries(f32 (&scales)[2], const rings &r, int warpgroup) {
    u8 *tile = (u8 *)__cvta_shared_to_generic(r.queries.tile());
    UNROLLED for (int half = 0; half < 2; half++) {
        u32 line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half, member = threadIdx.x % 4;
        pack<T, 8> x[2 * KEY_PANELS];
        UNROLLED for (int n = 0; n < 2 * KEY_PANELS; n++) {
            u32 place = n / 2 * r.queries.PANEL_BYTES + swizzled(line, 2 * member + n % 2);
            x[n] = fw_bitcast<pack<T, 8>>(*(const uint4 *)(tile + place));
        }
        scales[half] = scale_for(join_along<4, f32, higher>(largest_of(x)));
        f32 inverse = __fdividef(1, scales[half]);
        __syncwarp();
        UNROLLED for (int n = 0; n < KEY_PANELS; n++) {
            pack<u32, 2> low = encoded(inverse, x[2 * n]), high = encoded(inverse, x[2 * n + 1]);
            *(uint4 *)(tile + swizzled(line, 4 * n + member)) = {low.at[0], low.at[1], high.at[0],
                                                                 high.at[1]};
        }
    }
    publish_stores();
    meet(FIRST_OWN_BARRIER + warpgroup, 128);
}

// What the mix of a tile is worth.
struct worth {
    f32 peaks[2] = {HIDDEN, HIDDEN}; // The weights of each row are relative to these exponents of two.
    f32 value_scale = 0;
};

// Turns products into the codes of their weights, two in a word. They are relative to the highest of their
// row in this tile, and so use E4M3's whole range. `factors` turn each row's products into exponents of two.
INLINE void weigh(u32 (&pairs)[KEYS / 4], worth &own, const f32 (&products)[KEYS / 2],
                  const f32 (&factors)[2]) {
    const f32 least_half = 0x1p-24f;
    f32 tops[2], slopes[2], offsets[2];
    find_tops(tops, products);
    UNROLLED for (int r = 0; r < 2; r++) {
        own.peaks[r] = tops[r] * factors[r];
        slopes[r] = factors[r] * (CODES_PER_DOUBLING * least_half);
        // Rounded down, since the code after the highest is NaN.
        offsets[r] = __fmaf_rd(tops[r] == HIDDEN ? 0 : -tops[r], slopes[r], HIGHEST_CODE * least_half);
    }
    // The conversion clamps and rounds two codes at once, as the bits of subnormal halves. A NaN stays one.
    UNROLLED for (int n = 0; n < KEYS / 4; n++) {
        asm volatile("cvt.rn.relu.f16x2.f32 %0, %2, %1;"
                     : "=r"(pairs[n])
                     : "f"(fmaf(products[2 * n], slopes[n % 2], offsets[n % 2])),
                       "f"(fmaf(products[2 * n + 1], slopes[n % 2], offsets[n % 2])));
    }
}

// As the left operands of products.
INLINE void pack_codes(u32 (&codes)[KEYS / FP8_STEP][4], const u32 (&pairs)[KEYS / 4]) {
    UNROLLED for (int n = 0; n < KEYS / 8; n++) {
        const u32 *own = pairs + n / 2 * 4 + n % 2;
        codes[n / 4][n % 4] = __byte_perm(own[0], own[2], 0x6420);
        asm volatile("" : "+r"(codes[n / 4][n % 4])::"memory"); // Or this would wait until the mix has begun.
    }
}

INLINE void start_mix(f32 (&sums)[TILE_SUMS], const u32 (&codes)[KEYS / FP8_STEP][4], const rings &r) {
    u64 right = describe_tile(r.values.tile());
    r.values.await();
    begin_products();
    UNROLLED for (int step = 0; step < KEYS / FP8_STEP; step++) {
        multiply_values(sums, codes[step], right + step * FP8_STEP / CHUNK_BYTES, step > 0);
    }
    commit_products();
}

INLINE void await_mix(f32 (&sums)[TILE_SUMS], rings &r) {
    await_products<0>();
    pin_sums(sums);
    r.values.release();
}

INLINE void add_mix(band &b, const f32 (&sums)[TILE_SUMS], const worth &own) {
    f32 shares[2], shrinks[2];
    UNROLLED for (int r = 0; r < 2; r++) {
        shares[r] = power_of_two(own.peaks[r] - b.rise(r, own.peaks[r], shrinks[r]));
        b.totals[r] = fmaf(sums[MIX_WIDTH / 2 + 2 * r], shares[r], b.totals[r] * shrinks[r]);
    }
    b.shrink(shrinks);
    UNROLLED for (int n = 0; n < MIX_WIDTH / 2; n++) {
        b.mix[n] = fmaf(sums[n], shares[n / 2 % 2] * own.value_scale, b.mix[n]);
    }
    pin_sums(b.mix);
}

// A warpgroup starts the products of one tile together with the mix of the tile before, and weighs them while
// that mix is under way.
INLINE void attend(band &b, const problem &p, const inlined_arguments &words, const task &t, tile_walk &walk,
                   rings &r, int warpgroup) {
    f32 products[KEYS / 2], sums[TILE_SUMS], query_scales[2];
    u32 pairs[KEYS / 4], codes[KEYS / FP8_STEP][4];
    worth of_codes;
    round_queries(query_scales, r, warpgroup);
    u32 first_tile = (t.batch * (p.heads / p.group_heads) + t.group) * ((p.keys + KEYS - 1) / KEYS);
    auto load_scales = [&] { return p.tile_scales[first_tile + (u32)walk.start / KEYS]; };
    auto weigh_tile = [&](pack<f32, 2> scales) {
        pin_sums(products);
        r.keys.release();
        b.score(products, p, words, t, walk.start, walk.is_partial);
        f32 factor = scales.at[0] * (p.scale * LOG2_E);
        weigh(pairs, of_codes, products, {query_scales[0] * factor, query_scales[1] * factor});
        of_codes.value_scale = scales.at[1];
    };
    pack<f32, 2> scales = load_scales();
    r.keys.await();
    start_products(products, r, warpgroup);
    await_products<0>();
    weigh_tile(scales);
    pack_codes(codes, pairs);
    for (bool has_tile = await_keys(walk, p, r); has_tile;) {
        scales = load_scales();
        start_products(products, r, warpgroup);
        start_mix(sums, codes, r);
        worth of_sums = of_codes;
        await_products<1>();
        weigh_tile(scales);
        // The branch in this keeps the assembler from waiting for the mix any sooner.
        has_tile = await_keys(walk, p, r);
        await_mix(sums, r);
        pack_codes(codes, pairs);
        add_mix(b, sums, of_sums);
    }
    r.queries.release();
    start_mix(sums, codes, r);
    await_mix(sums, r);
    add_mix(b, sums, of_codes);
}
