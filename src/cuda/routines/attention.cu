// Attention for a few queries, as in decoding. Needs T, MASK, and WIDTH, HAS_MASK, IS_CAUSAL and THREADS.
//
// A block takes one query of one head. TEAM neighbouring threads share a key, 16 bytes each, and keep a
// running softmax over their share of the keys. The shares are joined at the end.
enum { PIECE = 16 / sizeof(T), TEAM = WIDTH / PIECE, TEAMS = THREADS / TEAM, TOGETHER = 4 };

template <class U> struct tensor {
    U *data;
    i64 strides[4];

    __device__ U *row(i64 batch, i64 head, i64 position) const {
        return data + batch * strides[0] + head * strides[1] + position * strides[2];
    }
};

INLINE pack<T, PIECE> piece_at(const T *from, bool is_aligned) {
    if (is_aligned) {
        return *(const pack<T, PIECE> *)from;
    }
    pack<T, PIECE> piece;
    UNROLLED for (int n = 0; n < PIECE; n++) {
        piece.at[n] = from[n];
    }
    return piece;
}

INLINE f32 bias_of(bool attends) {
    return attends ? 0 : -fw_bitcast<f32>(0x7f800000U);
}

INLINE f32 bias_of(T value) {
    return value;
}

// A peak of minus infinity means that no key has been seen, and all the weights are zero.
INLINE f32 weight_of(f32 score, f32 peak) {
    return __expf(score - (peak == bias_of(false) ? 0 : peak));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fw_attention(tensor<T> out, tensor<const T> query, tensor<const T> key, tensor<const T> value,
                 tensor<const MASK> mask, i64 heads, i64 groups, i64 queries, i64 keys, f32 scale,
                 i32 is_aligned) {
    __shared__ f32 peaks[TEAMS], totals[TEAMS], mixes[TEAMS][WIDTH];
    i64 position = blockIdx.x % queries, head = blockIdx.x / queries % heads,
        batch = blockIdx.x / queries / heads;
    i64 group = head / (heads / groups), end = IS_CAUSAL ? min(keys, position + 1) : keys;
    int team = threadIdx.x / TEAM, first = threadIdx.x % TEAM * PIECE;
    for (i64 at = team; at < min(end, (i64)TEAMS * TOGETHER); at += TEAMS) {
        prefetch(key.row(batch, group, at) + first);
        prefetch(value.row(batch, group, at) + first);
    }
    await_earlier();
    auto q = piece_at(query.row(batch, head, position) + first, is_aligned);
    f32 peak = bias_of(false), total = 0, mix[PIECE] = {};
    for (i64 start = 0; start < end; start += TEAMS * TOGETHER) {
        pack<T, PIECE> ks[TOGETHER], vs[TOGETHER];
        f32 scores[TOGETHER], highest = peak;
        UNROLLED for (int j = 0; j < TOGETHER; j++) {
            i64 at = min(start + j * TEAMS + team, end - 1);
            ks[j] = piece_at(key.row(batch, group, at) + first, is_aligned);
            vs[j] = piece_at(value.row(batch, group, at) + first, is_aligned);
            scores[j] = HAS_MASK ? bias_of(mask.row(batch, head, position)[at * mask.strides[3]]) : 0;
        }
        UNROLLED for (int j = 0; j < TOGETHER; j++) {
            f32 dot = 0;
            UNROLLED for (int n = 0; n < PIECE; n++) {
                dot = fmaf(q.at[n], ks[j].at[n], dot);
            }
            dot = join_along<TEAM, f32, fw_add<f32>>(dot);
            scores[j] = start + j * TEAMS + team < end ? dot * scale + scores[j] : bias_of(false);
            highest = fmaxf(highest, scores[j]);
        }
        f32 shrink = weight_of(peak, highest);
        peak = highest;
        total *= shrink;
        UNROLLED for (int n = 0; n < PIECE; n++) {
            mix[n] *= shrink;
        }
        UNROLLED for (int j = 0; j < TOGETHER && start + j * TEAMS + team < end; j++) {
            f32 weight = weight_of(scores[j], peak);
            total += weight;
            UNROLLED for (int n = 0; n < PIECE; n++) {
                mix[n] = fmaf(weight, vs[j].at[n], mix[n]);
            }
        }
    }
    peaks[team] = peak;
    __syncthreads();
    f32 highest = peak;
    for (int other = 0; other < TEAMS; other++) {
        highest = fmaxf(highest, peaks[other]);
    }
    totals[team] = total * weight_of(peak, highest);
    UNROLLED for (int n = 0; n < PIECE; n++) {
        mixes[team][first + n] = mix[n] * weight_of(peak, highest);
    }
    __syncthreads();
    if (threadIdx.x < WIDTH) {
        f32 sum = total = 0;
        for (int other = 0; other < TEAMS; other++) {
            sum += mixes[other][threadIdx.x];
            total += totals[other];
        }
        out.row(batch, head, position)[threadIdx.x] = T(total == 0 ? 0 : sum / total);
    }
}
