// What every CUDA source starts with. It includes no header, since NVRTC may have none.
typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define EACH UNROLLED for (int v = 0; v < WIDTH; v++)

// The half types are only held in memory.
struct f16 {
    unsigned short bits;
    f16() = default;
    __device__ explicit f16(f32 x) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    }
    __device__ operator f32() const {
        f32 x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct bf16 {
    unsigned short bits;
    bf16() = default;
    __device__ explicit bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        u32 word = __float_as_uint(x);
        bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    }
    __device__ operator f32() const {
        return __uint_as_float((u32)bits << 16);
    }
};

template <class T> constexpr bool is_bf16 = false;
template <> constexpr bool is_bf16<bf16> = true;

// Two halves in one word, as tensor cores take them. It needs sm_80.
template <class Half> INLINE u32 pair_of(f32 first, f32 second) {
    u32 pair;
    if constexpr (is_bf16<Half>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

// The conversion of a pair is the quicker instruction, and needs no shift.
template <class Half> INLINE f32 rounded(f32 x) {
#if __CUDA_ARCH__ >= 800
    if constexpr (is_bf16<Half>) {
        return __uint_as_float(pair_of<bf16>(0, x));
    }
#endif
    return Half(x);
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) pack {
    T at[N];
};

template <class T> INLINE T fw_add(T x, T y) {
    if constexpr ((T)0.5 == 0) {
        return (T)((u64)x + (u64)y);
    } else {
        return x + y;
    }
}

template <class T> INLINE T fw_sub(T x, T y) {
    if constexpr ((T)0.5 == 0) {
        return (T)((u64)x - (u64)y);
    } else {
        return x - y;
    }
}

template <class T> INLINE T fw_mul(T x, T y) {
    if constexpr ((T)0.5 == 0) {
        return (T)((u64)x * (u64)y);
    } else {
        return x * y;
    }
}

template <class T> INLINE T fw_min(T x, T y) {
    return x < y || x != x ? x : y;
}

template <class T> INLINE T fw_max(T x, T y) {
    return x > y || x != x ? x : y;
}

#if __CUDA_ARCH__ >= 800
template <> __device__ __forceinline__ f32 fw_min(f32 x, f32 y) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

template <> __device__ __forceinline__ f32 fw_max(f32 x, f32 y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}
#endif

template <class T> INLINE T fw_neg(T x) {
    return fw_sub((T)0, x);
}

template <class T> INLINE T fw_abs(T x) {
    return x < 0 ? fw_neg(x) : x;
}

template <class T> INLINE T fw_not(T x) {
    return sizeof(T) == 1 ? !x : ~x;
}

template <class T> INLINE T fw_div(T x, T y) {
    return y == 0 || y == -1 ? fw_mul(x, y) : x / y;
}

template <class T> INLINE T fw_rem(T x, T y) {
    return y == 0 || y == -1 ? 0 : x % y;
}

template <class T> INLINE T fw_shl(T x, T y) {
    return (u64)y < 8 * sizeof(T) ? (T)((u64)x << y) : 0;
}

template <class T> INLINE T fw_shr(T x, T y) {
    return x >> ((u64)y < 8 * sizeof(T) ? y : 8 * sizeof(T) - 1);
}

template <class T> INLINE T fw_pow(T x, T y) {
    T power = y >= 0 || x == 1 || x == -1;
    for (u64 bits = y; bits && power; bits >>= 1, x = fw_mul(x, x)) {
        power = bits & 1 ? fw_mul(power, x) : power;
    }
    return power;
}

INLINE i64 fw_philox_stream(u64 key, u64 stream, u64 position) {
    u32 a = position >> 2, b = position >> 34, c = stream, d = stream >> 32, low = key, high = key >> 32;
    UNROLLED for (int round = 0; round < 10; round++, low += 0x9E3779B9U, high += 0xBB67AE85U) {
        u64 first = 0xD2511F53ULL * a, second = 0xCD9E8D57ULL * c;
        a = (u32)(second >> 32) ^ b ^ low;
        b = second;
        c = (u32)(first >> 32) ^ d ^ high;
        d = first;
    }
    return position & 2 ? (position & 1 ? d : c) : (position & 1 ? b : a);
}

INLINE i32 fw_philox(u64 key, u64 position) {
    return fw_philox_stream(key, 0, position);
}

INLINE i32 fw_e4m3(f32 x) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return pair & 255;
#else
    f32 size = fminf(fabsf(x), 448);
    int exponent = ilogbf(fmaxf(size, 0x1p-6f));
    i32 bits = (__float_as_uint(x) >> 24 & 128) + 8 * (exponent + 6) + (i32)rintf(ldexpf(size, 3 - exponent));
    return x != x ? 127 : bits;
#endif
}

INLINE f32 rough_tanhf(f32 x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

template <class To, class From> INLINE To fw_bitcast(From x) {
    union {
        From from;
        To to;
    } both = {x};
    return both.to;
}

// One instruction takes either half of a word, where the conversion of an element would need two for the
// upper.
template <int N> INLINE f32 widened(pack<bf16, N> x, int n) {
    u32 word = fw_bitcast<pack<u32, N / 2>>(x).at[n / 2];
    return __uint_as_float(n % 2 ? word & 0xffff0000 : word << 16);
}

// `failed` keeps the later kernels of this run from writing to the caller's tensors, if it has any that do.
// `fault` lies in the memory of the host, which is too far away for them to read.
template <class T> INLINE T fw_check(bool ok, T x, volatile u32 *failed, volatile u32 *fault) {
    if (!ok) {
        *fault = 1;
        if (failed) {
            *failed = 1;
        }
    }
    return ok ? x : (T)0;
}

// A kernel that overlaps may write no memory before this, and what it reads may be out of date. The next
// one may then start. Any sooner, and a queue of waiting kernels would slow the one that works.
INLINE void await_earlier() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start, without a wait.
INLINE void admit_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void prefetch(const void *address) {
#if __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Joins over the TEAM neighbouring threads that share a row, and gives each of them the result. The
// shared memory is as large as mapping.c says.
template <int TEAM, class T, T (*join)(T, T)> INLINE T join_along(T x, void *partial = nullptr) {
    UNROLLED for (int distance = (TEAM < 32 ? TEAM : 32) / 2; distance; distance /= 2) {
        x = join(x, (T)__shfl_xor_sync(~0U, x, distance));
    }
    if constexpr (TEAM > 32) {
        T *of_warp = (T *)partial;
        __syncthreads();
        of_warp[threadIdx.x / 32] = __shfl_sync(~0U, x, 0);
        __syncthreads();
        x = join_along<TEAM / 32, T, join>(of_warp[threadIdx.x % (TEAM / 32)], partial);
    }
    return x;
}

// The same where neighbouring threads have neighbouring rows, ROWS of them.
template <int TEAM, int ROWS, class T, T (*join)(T, T), int WIDTH>
INLINE void join_across(T (&x)[WIDTH], void *partial, void *joined) {
    enum { SPAN = ROWS > 32 ? ROWS : 32, SPANS = TEAM * ROWS / SPAN };
    UNROLLED for (int distance = 16; distance >= ROWS; distance /= 2) {
        EACH x[v] = join(x[v], (T)__shfl_xor_sync(~0U, x[v], distance));
    }
    if constexpr (SPANS > 1) {
        auto of_span = (T(*)[WIDTH * ROWS]) partial;
        T *whole = (T *)joined;
        if (threadIdx.x % SPAN < ROWS) {
            EACH of_span[threadIdx.x / SPAN][v * ROWS + threadIdx.x % ROWS] = x[v];
        }
        __syncthreads();
        for (int n = threadIdx.x; n < WIDTH * ROWS; n += TEAM * ROWS) {
            T total = of_span[0][n];
            UNROLLED for (int span = 1; span < SPANS; span++) {
                total = join(total, of_span[span][n]);
            }
            whole[n] = total;
        }
        __syncthreads();
        EACH x[v] = whole[v * ROWS + threadIdx.x % ROWS];
    }
}

template <class T, class Bits, T (*join)(T, T)> INLINE void join_by_exchange(T *place, T x) {
    Bits seen = *(Bits *)place, expected;
    do {
        expected = seen;
        seen = atomicCAS((Bits *)place, expected, fw_bitcast<Bits>(join(fw_bitcast<T>(expected), x)));
    } while (seen != expected);
}

template <class T, T (*join)(T, T)> INLINE void join_at(T *place, T x) {
    if constexpr (sizeof(T) == 1) {
        if (join(x, !x) == x) {
            *place = x;
        }
    } else if constexpr (sizeof(T) == 4) {
        join_by_exchange<T, u32, join>(place, x);
    } else {
        join_by_exchange<T, u64, join>(place, x);
    }
}

template <class T> INLINE void add_at(T *place, T x) {
    atomicAdd(place, x);
}

INLINE void add_at(i64 *place, i64 x) {
    atomicAdd((u64 *)place, (u64)x);
}

template <class T, int N> INLINE void add_pack_at(T *place, pack<T, N> x) {
#if __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201
    if constexpr (sizeof(T) == 4 && (T)0.5 != 0 && N % 4 == 0) {
        UNROLLED for (int n = 0; n < N; n += 4) {
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place + n), "f"(x.at[n]),
                         "f"(x.at[n + 1]), "f"(x.at[n + 2]), "f"(x.at[n + 3]));
        }
        return;
    }
#endif
    UNROLLED for (int n = 0; n < N; n++) {
        add_at(place + n, x.at[n]);
    }
}

// Adds a product of 16 by 16 and 16 by 8 halves, which a warp holds, on tensor cores. It needs sm_80.
template <class T> INLINE void mma(f32 (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (is_bf16<T>) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
#undef MMA
}
