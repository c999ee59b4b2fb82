// What kernels for tensor cores share: copies into shared memory that run beside the arithmetic, the barriers
// that tell when they have ended, and moves of whole matrices. It follows the prelude, and needs sm_80.
//
// Shared memory is addressed by 32-bit offsets. A tile lies there in lines of 128 bytes, each of whose
// 16-byte chunks has moved to `chunk ^ line % 8`, so that a column of chunks meets every bank once. TMA and
// `wgmma` call that the 128-byte swizzle. Such a tile starts at a multiple of 1024 bytes.
enum { LINE_BYTES = 128, CHUNK_BYTES = 16 };

INLINE u32 shared_address(const void *place) {
    return (u32)__cvta_generic_to_shared(place);
}

INLINE u32 swizzled(u32 line, u32 chunk) {
    return line * LINE_BYTES + (chunk ^ line % 8) * CHUNK_BYTES;
}

// Starts to copy the first `bytes` of a chunk, and fills the rest with zeros.
INLINE void copy_chunk(u32 to, const void *from, int bytes = CHUNK_BYTES) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// The chunks that a thread has started since its last call become one group.
INLINE void commit_chunks() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING_GROUPS> INLINE void await_chunks() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// A warp loads four matrices of 8 by 8 halves. Lane n gives the address of row n % 8 of matrix n / 8.
template <bool TRANSPOSES = false> INLINE void load_matrices(u32 (&words)[4], u32 row) {
#define LOAD(suffix)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
                 : "r"(row)                                                                \
                 : "memory")
    if constexpr (TRANSPOSES) {
        LOAD(".trans");
    } else {
        LOAD("");
    }
#undef LOAD
}

// A pack that has been loaded ahead of its use. The compiler would take a pack of halves apart as soon as it
// is loaded, and so wait for it there. This one stays in whole words until it is opened.
template <class Pack> struct sealed {
    u32 words[(sizeof(Pack) + 3) / 4];

    sealed() = default;
    __device__ sealed(Pack whole) {
        if constexpr (sizeof(Pack) < 4) {
            words[0] = sizeof(Pack) == 1 ? fw_bitcast<u8>(whole) : fw_bitcast<unsigned short>(whole);
        } else {
            *this = fw_bitcast<sealed>(whole);
        }
    }
    __device__ Pack open() {
        UNROLLED for (u32 &word : words) {
            asm volatile("" : "+r"(word));
        }
        return fw_bitcast<Pack>(*this);
    }
};

// Each is one instruction, which is off by up to two units in the last place and flushes subnormal numbers.
INLINE f32 hardware_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE f32 hardware_inverse(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Each `/` has a branch for extreme operands, so a warp would do its divisions one after the other, and the
// few warps of an epilogue cannot hide that. This takes the same steps, and so rounds the same, with one
// branch.
template <int WIDTH, class Left, class Right>
INLINE void divide_lanes(f32 (&quotients)[WIDTH], Left left, Right right) {
    f32 least = 1, most = 1;
    EACH {
        f32 x = left(v), y = right(v), inverse = hardware_inverse(y);
        inverse = fmaf(inverse, fmaf(-y, inverse, 1), inverse);
        quotients[v] = fmaf(inverse, fmaf(-y, x * inverse, x), x * inverse);
        least = fminf(least, fminf(fabsf(x), fabsf(y)));
        most = fmaxf(most, fmaxf(fabsf(x), fabsf(y)));
    }
    if (least < 0x1p-60f || most > 0x1p60f) {
        EACH { // Gradients have many zeros, which are the slowest of all to divide.
            bool has_zero = left(v) == 0 && right(v) != 0 && isfinite(right(v));
            quotients[v] = has_zero ? left(v) * right(v) : left(v) / right(v);
        }
    }
}

// Waits until so many threads have come to this barrier. Number 0 is that of `__syncthreads`.
INLINE void meet(int barrier, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts as having come, but does not wait.
INLINE void pass_by(int barrier, int threads) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The reverse of `load_matrices`.
INLINE void store_matrices(u32 row, u32 first, u32 second, u32 third, u32 fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(first),
                 "r"(second), "r"(third), "r"(fourth)
                 : "memory");
}

INLINE u32 rank_in_cluster() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Where an address of this block's shared memory lies in another block of its cluster.
INLINE u32 in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// Like `__syncthreads`, for every thread of the cluster.
INLINE void meet_cluster() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// An mbarrier takes 8 bytes of shared memory. A phase of it ends once so many threads have arrived, and all
// the bytes that they expect have been copied.
INLINE void init_barrier(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Comes after `init_barrier`, and before the threads meet.
INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_in_block(u32 barrier, u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

INLINE void arrive_expecting(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Waits for the end of an even or an odd phase. The first is even, and the one before it counts as ended.
INLINE void await_phase(u32 barrier, u32 parity) {
    asm volatile("{\n.reg .pred has_ended;\nagain:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 has_ended, [%0], %1;\n"
                 "@!has_ended bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// What `fw_cuda_map_tensor` makes. A kernel takes it in a `const __grid_constant__` argument.
struct alignas(64) tensor_map {
    u64 words[16];
};

INLINE void prefetch_map(const tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// TMA copies the box that starts at these positions, innermost first, and counts its bytes at the barrier.
// Elements outside the tensor become zeros, and count too.
INLINE void copy_box(u32 to, const tensor_map &map, u32 barrier, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3,%4,%5}], [%2];" ::"r"(to),
                 "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

INLINE void copy_box(u32 to, const tensor_map &map, u32 barrier, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3,%4,%5,%6}], [%2];" ::"r"(to),
                 "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

INLINE void copy_box(u32 to, const tensor_map &map, u32 barrier, int x, int y, int z, int w, int v) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3,%4,%5,%6,%7}], [%2];" ::"r"(to),
                 "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
                 : "memory");
}

// TMA's im2col mode copies some channels of one tap of consecutive windows, going on from row to row and from
// image to image. The first window starts at (x, y), and the tap lies so far within each.
INLINE void copy_windows(u32 to, const tensor_map &map, u32 barrier, int channel, int x, int y, int image,
                         unsigned short across, unsigned short down) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};" ::"r"(to),
                 "l"(&map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(across), "h"(down)
                 : "memory");
}

// Copies a box to the same place in each of the cluster's first blocks, and counts at the barrier of each.
template <int BLOCKS> INLINE void share_box(u32 to, const tensor_map &map, u32 barrier, int x, int y, int z) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%3,%4,%5}], [%2], %6;" ::"r"(to),
                 "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"((unsigned short)((1 << BLOCKS) - 1))
                 : "memory");
}

// Into the L2 cache.
INLINE void prefetch_box(const tensor_map &map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map), "r"(x), "r"(y),
                 "r"(z)
                 : "memory");
}

// Lets `wgmma` and TMA see what this thread has stored to shared memory, once the threads have met.
INLINE void publish_stores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Every warp of a warpgroup calls one of these, in a branch that no other warpgroup takes.
template <int COUNT> INLINE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> INLINE void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Describes a swizzled tile to `wgmma`. If its lines run along the depth, the next product starts 32 bytes
// on. Otherwise it starts 16 lines on, and each further 64 columns lie `panel_bytes` after the last. Adding n
// to a descriptor moves it by n chunks.
INLINE u64 describe_tile(u32 address, u32 panel_bytes = CHUNK_BYTES) {
    const u64 swizzle = 1, eight_lines = 8 * LINE_BYTES / CHUNK_BYTES;
    return (address & 0x3ffff) / CHUNK_BYTES | panel_bytes / CHUNK_BYTES << 16 | eight_lines << 32 |
           swizzle << 62;
}

// Comes before a warpgroup's first product, and after anything else has touched the registers that it uses.
INLINE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING_GROUPS> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// The compiler does not know that products write their sums late. No use of them moves across this.
template <int N> INLINE void pin_sums(f32 (&sums)[N]) {
    UNROLLED for (int n = 0; n < N; n++) {
        asm volatile("" : "+f"(sums[n])::"memory");
    }
}

#endif
