// A radix selection, by BLOCKS blocks of THREADS for each row. WEIGHS is whether the cutoff has a mass.
//
// Each element has a key, of its value and then its position, that compares as an unsigned integer. The
// candidates are the elements in a range of keys that is known to hold the cutoff.
//
// 1. One pass over the row finds a first range.
// 2. While it has many candidates, a round counts and weighs them in bins, and keeps the cutoff's bin.
// 3. The few that are left go to the first block, where each one adds up those that are greater.
//
// Several blocks are a cluster, and read each other's shared memory. All come to the same decisions.
enum { WARPS = THREADS / 32, TEAM = BLOCKS * THREADS, BATCH = 32, BINS = THREADS, FEW = THREADS / 4 };

#define INFINITE __uint_as_float(0x7f800000)

#if BLOCKS > 1
#define CLUSTERED __cluster_dims__(BLOCKS, 1, 1)

INLINE void meet() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <class T> INLINE T *in_block(u32 block, T *own) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}
#else
#define CLUSTERED

INLINE void meet() {
    __syncthreads();
}

template <class T> INLINE T *in_block(u32 block, T *own) {
    return own;
}
#endif

// An unsigned number in the same order, in which the two zeros tie and NaN is greatest.
INLINE u32 key_of(f32 x) {
    u32 bits = __float_as_uint(x + 0.0f);
    return x != x ? ~0U : bits ^ (-(bits >> 31) | 1U << 31);
}

INLINE f32 value_of(u32 key) {
    return __uint_as_float(key ^ (-(~key >> 31) | 1U << 31));
}

struct alignas(16) tally {
    u64 weight;
    u32 count;

    __device__ tally operator+(tally other) const {
        return {WEIGHS ? weight + other.weight : 0, count + other.count};
    }

    __device__ bool reaches(tally wanted) const {
        return count >= wanted.count && (!WEIGHS || weight >= wanted.weight);
    }

    __device__ tally of_lane(int lane) const {
        return {WEIGHS ? __shfl_sync(~0U, weight, lane) : 0, __shfl_sync(~0U, count, lane)};
    }

    // Shared memory only adds 32 bits at a time quickly, so the carry is passed on by hand.
    __device__ void add_element(u64 more) {
        atomicAdd(&count, 1);
        if (WEIGHS) {
            u32 *halves = (u32 *)&weight, low = more;
            u32 high = (more >> 32) + (atomicAdd(halves, low) + low < low);
            if (high) {
                atomicAdd(halves + 1, high);
            }
        }
    }
};

// The sum over this lane and those before it.
INLINE tally running_sum(tally x) {
    int lane = threadIdx.x % 32;
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
        tally earlier = x.of_lane(lane - distance);
        x = lane >= distance ? x + earlier : x;
    }
    return x;
}

// What the first pass learns about some elements, as keys of values.
struct alignas(16) summary {
    u32 greatest;
    u32 least, count; // Of those above minus infinity.
    u32 floor;        // Enough elements reach it, if the summary is of the whole row.

    __device__ summary operator+(summary other) const {
        return {max(greatest, other.greatest), min(least, other.least), count + other.count,
                min(floor, other.floor)};
    }

    __device__ summary over_warp() const {
#if __CUDA_ARCH__ >= 800
        return {__reduce_max_sync(~0U, greatest), __reduce_min_sync(~0U, least),
                __reduce_add_sync(~0U, count), __reduce_min_sync(~0U, floor)};
#else
        return {join_along<32, u32, fw_max>(greatest), join_along<32, u32, fw_min>(least),
                join_along<32, u32, fw_add>(count), join_along<32, u32, fw_min>(floor)};
#endif
    }
};

// One thread's elements of a row, which lie TEAM apart.
struct share {
    const f32 *row;
    u32 first, length;
    int position_bits;
    u32 greatest;

    __device__ void load(f32 (&x)[BATCH], u32 start) const {
        const f32 *from = row + start;
        const int left = length - start;
        UNROLLED for (int n = 0; n < BATCH; n++) {
            x[n] = n * TEAM < left ? from[n * TEAM] : -INFINITE;
        }
    }

    // Cut into `count` groups or more, a row has that many elements that reach the least of their maxima.
    __device__ summary summarize(u32 count) {
        f32 most = -INFINITE, least = INFINITE;
        u32 present = 0;
        _Pragma("unroll 1") for (u32 start = first; start < length; start += BATCH * TEAM) {
            f32 x[BATCH];
            load(x, start);
            UNROLLED for (int n = 0; n < BATCH; n++) {
                most = fw_max(most, x[n]);
                if (x[n] != -INFINITE) {
                    least = fminf(least, x[n]);
                    present++;
                }
            }
        }
        u32 floor = greatest = key_of(most);
        for (int lanes = 2; !WEIGHS && lanes <= 32 && count <= TEAM / lanes; lanes *= 2) {
            floor = max(floor, __shfl_xor_sync(~0U, floor, lanes / 2));
        }
        return {greatest, key_of(least), present, WEIGHS || count > TEAM ? 0 : floor};
    }

    // Calls `visit(key, value)` for each element whose key is in a range, with both its ends.
    template <class Visit> __device__ void for_each_between(u64 low, u64 high, Visit visit) const {
        u32 floor = low >> position_bits;
        f32 lowest = value_of(floor), highest = value_of(high >> position_bits);
        _Pragma("unroll 1") for (u32 start = first; start < length && greatest >= floor;
                                 start += BATCH * TEAM) {
            f32 x[BATCH];
            load(x, start);
            u32 near = 0;
            UNROLLED for (int n = 0; n < BATCH; n++) {
                near |= (u32) !(x[n] < lowest || x[n] > highest) << n;
            }
            for (; near; near &= near - 1) {
                u32 position = start + (__ffs(near) - 1) * TEAM;
                if (position < length) {
                    f32 value = row[position];
                    u64 key = (u64)key_of(value) << position_bits | position;
                    if (key >= low && key <= high) {
                        visit(key, value);
                    }
                }
            }
        }
    }
};

struct alignas(16) candidate {
    u64 key, weight;
};

// What a round decides: the cutoff's bin, its candidates, and all that lies above them.
struct decision {
    tally above;
    u32 bin, count;
};

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1024 / THREADS)
    fw_cutoff(i64 *out, const f32 *in, u32 length, u32 count, int position_bits, f32 units, f64 spare,
              const f64 *limit) {
    __shared__ summary summaries[BLOCKS * WARPS];
    __shared__ tally bins[2][BINS], of_warp[WARPS]; // Rounds take the two sets of bins in turn.
    __shared__ decision decided;
    __shared__ candidate finalists[FEW];
    __shared__ u32 finalist_count;
    const u32 block = blockIdx.x % BLOCKS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    bins[0][threadIdx.x] = {};
    finalist_count = 0;
    meet(); // No block may write to another before that has started.
    await_earlier();
    if (limit && WEIGHS) { // As `fw_bound_cutoff` and `fw_cutoff_spare` do on the host.
        f32 rest = 1 - fmin(fmax(*limit, 0.0), 1.0);
        spare = ((f64)rest + nextafterf(rest, 2)) / 2;
    } else if (limit) {
        count = fmin(fmax(*limit, 1.0), (f64)length);
    }

    share own = {in + (u64)(blockIdx.x / BLOCKS) * length, block * THREADS + threadIdx.x, length,
                 position_bits};
    summary whole = own.summarize(count).over_warp();
    if (lane < BLOCKS) {
        *in_block(lane, &summaries[block * WARPS + warp]) = whole;
    }
    meet();
    whole = {0, ~0U, 0, ~0U};
    for (int n = lane; n < BLOCKS * WARPS; n += 32) {
        whole = whole + summaries[n];
    }
    whole = whole.over_warp();

    const f32 peak = value_of(whole.greatest);
    const bool has_softmax = fabsf(peak) < INFINITE;
    auto weight_of = [&](f32 x) {
        return WEIGHS && has_softmax ? __float2ull_ru(expf(x - peak) * units) : 0;
    };
    // The first candidates have all the weight, so their sum tells how much of it is wanted.
    tally above = {}, wanted = {0, WEIGHS && !has_softmax ? length : count};
    auto want_share_of = [&](u64 total) { wanted.weight = total - min((u64)(total * spare), total); };
    const bool has_enough = whole.count >= wanted.count;
    u64 low = (u64)(has_enough ? max(whole.least, whole.floor) : key_of(-INFINITE)) << position_bits;
    u64 high = (u64)whole.greatest << position_bits | length - 1;
    u32 candidates = has_enough ? whole.count : length;

    int round = 0;
    for (;; round++) {
        const int shift = max(__clzll(BINS - 1) - __clzll(high - low), 0);
        own.for_each_between(low, high, [&](u64 key, f32 x) {
            const u64 weight = weight_of(x);
            if (candidates > FEW) {
                bins[round % 2][(high - key) >> shift].add_element(weight);
            } else {
                *in_block(0, &finalists[atomicAdd(in_block(0, &finalist_count), 1) % FEW]) = {key, weight};
            }
        });
        meet();
        if (candidates <= FEW) {
            break;
        }
        bins[1 - round % 2][threadIdx.x] = {};
        tally bin = {};
        UNROLLED for (int other = 0; other < BLOCKS; other++) {
            bin = bin + *in_block(other, &bins[round % 2][threadIdx.x]);
        }
        tally with = running_sum(bin);
        if (lane == 31) {
            of_warp[warp] = with;
        }
        __syncthreads();
        tally warps = running_sum(lane < WARPS ? of_warp[lane] : tally{});
        tally earlier = warps.of_lane(warp - 1);
        with = above + (warp ? with + earlier : with);
        if (round == 0) {
            want_share_of(warps.of_lane(31).weight);
        }
        tally without = {with.weight - bin.weight, with.count - bin.count};
        if (with.reaches(wanted) && !without.reaches(wanted)) {
            decided = {without, threadIdx.x, bin.count};
        }
        __syncthreads();
        above = decided.above;
        candidates = decided.count;
        high -= (u64)decided.bin << shift;
        low = high - min(high - low, (1ULL << shift) - 1);
    }

    candidates = finalist_count;
    if (warp * 8 >= candidates) {
        return;
    }
    // Four lanes share the work of each finalist.
    const candidate mine = finalists[min(threadIdx.x / 4, candidates - 1)];
    tally greater = {};
    u64 total = 0;
    _Pragma("unroll 4") for (u32 n = lane % 4; n < candidates; n += 4) {
        candidate other = finalists[n];
        greater = other.key > mine.key ? greater + tally{other.weight, 1} : greater;
        total += other.weight;
    }
    greater = greater + greater.of_lane(lane ^ 1);
    above = above + greater + greater.of_lane(lane ^ 2);
    if (round == 0) {
        want_share_of(join_along<4, u64, fw_add>(total));
    }
    if ((above + tally{mine.weight, 1}).reaches(wanted) && !above.reaches(wanted)) {
        out[blockIdx.x / BLOCKS] = mine.key & (1ULL << position_bits) - 1;
    }
}
