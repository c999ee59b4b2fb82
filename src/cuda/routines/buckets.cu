// A stable radix sort of keys with their positions, and then where each key starts. Needs the stages, WARPS,
// CHUNK and MOST_DIGITS. A warp owns a chunk of neighbouring keys, and moves them in their order.
struct pass {
    const i64 *given;  // The keys, for the first pass.
    const uint2 *from; // Or else each key with its position.
    uint2 *to;
    u32 *counts, *totals; // For each digit: its keys in each chunk, later in all earlier ones; and in all.
    i64 *out;
    u32 length, key_count, shift, digits;
};

INLINE uint2 entry_at(const pass &p, u32 n) {
    return p.from ? p.from[n] : make_uint2((u32)p.given[n], n);
}

// Replaces `count` numbers by the sums of those before them, and returns the sum of all.
INLINE u32 add_up(u32 *to, const u32 *from, u32 count) {
    enum { AHEAD = 16 }; // So many loads are under way at once.
    u32 before = 0, lane = threadIdx.x % 32;
    for (u32 first = lane; first - lane < count; first += 32 * AHEAD) {
        u32 owns[AHEAD];
        UNROLLED for (int n = 0; n < AHEAD; n++) {
            owns[n] = first + 32 * n < count ? from[first + 32 * n] : 0;
        }
        UNROLLED for (int n = 0; n < AHEAD; n++) {
            u32 sum = owns[n];
            UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
                u32 earlier = __shfl_up_sync(~0U, sum, distance);
                sum += lane >= distance ? earlier : 0;
            }
            if (first + 32 * n < count) {
                to[first + 32 * n] = before + sum - owns[n];
            }
            before += __shfl_sync(~0U, sum, 31);
        }
    }
    return before;
}

INLINE void finish(const pass &p, u32 n) {
    if (n < p.length) {
        p.out[n] = p.from[n].y;
    }
    u32 low = 0, high = n <= p.key_count ? p.length : 0;
    while (low < high) {
        u32 middle = low + (high - low) / 2;
        *(p.from[middle].x < n ? &low : &high) = middle + (p.from[middle].x < n);
    }
    if (n <= p.key_count) {
        p.out[(i64)p.length + n] = low;
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fw_buckets(pass p, int stage) {
    __shared__ u32 tallies[WARPS][MOST_DIGITS];
    u32 lane = threadIdx.x % 32, warp = blockIdx.x * WARPS + threadIdx.x / 32,
        chunks = (p.length + CHUNK - 1) / CHUNK;
    u32 *tally = tallies[threadIdx.x / 32];
    if (stage == FINISH) {
        finish(p, warp * 32 + lane);
    }
    if (stage == ADD_UP && warp < p.digits) {
        p.totals[warp] = add_up(p.counts + (u64)warp * chunks, p.counts + (u64)warp * chunks, chunks);
    }
    if (stage == FINISH || stage == ADD_UP || warp >= chunks) {
        return;
    }
    uint2 entries[CHUNK / 32];
    UNROLLED for (int n = 0; n < CHUNK / 32; n++) {
        entries[n] = entry_at(p, min(warp * CHUNK + 32 * n + lane, p.length - 1));
    }
    if (stage == MOVE) {
        add_up(tally, p.totals, p.digits);
    }
    for (u32 digit = lane; digit < p.digits; digit += 32) {
        tally[digit] = stage == MOVE ? tally[digit] + p.counts[(u64)digit * chunks + warp] : 0;
    }
    __syncwarp();
    UNROLLED for (int n = 0; n < CHUNK / 32; n++) {
        bool is_inside = warp * CHUNK + 32 * n + lane < p.length;
        u32 digit = entries[n].x >> p.shift & (p.digits - 1);
        if (stage == COUNT) {
            atomicAdd(&tally[digit], is_inside);
            continue;
        }
        u32 alike = __match_any_sync(~0U, is_inside ? digit : ~0U);
        __syncwarp();
        u32 place = tally[digit] + __popc(alike & ((1U << lane) - 1));
        __syncwarp();
        if (is_inside && alike >> lane == 1) {
            tally[digit] = place + 1;
        }
        if (is_inside) {
            p.to[place] = entries[n];
        }
    }
    __syncwarp();
    for (u32 digit = lane; stage == COUNT && digit < p.digits; digit += 32) {
        p.counts[(u64)digit * chunks + warp] = tally[digit];
    }
}
