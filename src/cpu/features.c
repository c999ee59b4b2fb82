// On x86-64 the instruction CPUID answers. On Arm only the system may ask the processor.
#include "cpu/features.h"

#ifdef __x86_64__
#include <cpuid.h>

typedef struct {
    unsigned a, b, c, d;
} answer;

// Zeros if there is no such leaf.
static answer ask(unsigned leaf, unsigned subleaf) {
    answer x = {0};
    __get_cpuid_count(leaf, subleaf, &x.a, &x.b, &x.c, &x.d);
    return x;
}

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

enum { EXTENSIONS = 7 };

uint32_t fw_cpu_features(void) {
    enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6, SAVES_AMX = 3 << 17 }; // Bits of XCR0.
    enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5, AMX_F16 = 1 << 21 };
    enum { AMX_BF16 = 1 << 22, AMX_TILES = 1 << 24, AMX_INT8 = 1 << 25 };
    if (!has_all(ask(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return 0;
    }
    unsigned saved = 0;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    answer older = ask(EXTENSIONS, 0);
    unsigned newer = older.a ? ask(EXTENSIONS, 1).a : 0;
    if (!has_all(saved, SAVES_AVX) || !(older.b & bit_AVX2)) {
        return 0;
    }
    uint32_t features = FW_HAS_AVX2 | (newer & AVX_VNNI ? FW_HAS_AVX_VNNI : 0) |
                        (ask(0, 0).b == signature_INTEL_ebx ? FW_IS_INTEL : 0);
    if (!has_all(saved, SAVES_AVX512) ||
        !has_all(older.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) {
        return features;
    }
    features |= FW_HAS_AVX512 | (older.c & bit_AVX512VNNI ? FW_HAS_AVX512_VNNI : 0) |
                (newer & AVX512_BF16 ? FW_HAS_AVX512_BF16 : 0);
    if (!has_all(saved, SAVES_AMX) || !(older.d & AMX_TILES)) {
        return features;
    }
    return features | (older.d & AMX_BF16 ? FW_HAS_AMX_BF16 : 0) |
           (older.d & AMX_INT8 ? FW_HAS_AMX_INT8 : 0) | (newer & AMX_F16 ? FW_HAS_AMX_F16 : 0);
}

// Intel and AMD each have a leaf that lists the caches, in the same form. A processor with two kinds of core
// is not asked: the answer, and so the order of sums, would depend on which core happened to ask.
static fw_caches reported_caches(void) {
    enum { IS_HYBRID = 1 << 15, INSTRUCTIONS = 2, MOST_CACHES = 8 };
    static const unsigned leaves[] = {4, 0x8000001d};
    fw_caches caches = {0};
    bool is_hybrid = ask(EXTENSIONS, 0).d & IS_HYBRID;
    for (int n = 0; n < 2 && !caches.first && !is_hybrid; n++) {
        for (unsigned number = 0; number < MOST_CACHES && !caches.second; number++) {
            answer x = ask(leaves[n], number);
            unsigned kind = x.a & 31;
            unsigned level = x.a >> 5 & 7;
            if (!kind) {
                break;
            }
            int64_t ways = (x.b >> 22) + 1;
            int64_t bytes = ways * ((x.b >> 12 & 1023) + 1) * ((x.b & 4095) + 1) * ((int64_t)x.c + 1);
            if (kind != INSTRUCTIONS && level <= 2) {
                *(level == 1 ? &caches.first : &caches.second) = bytes;
            }
        }
    }
    return caches;
}
#elif defined(__aarch64__)
uint32_t fw_cpu_features(void) {
    fw_arm_extensions has = fw_find_arm_extensions();
    return FW_HAS_NEON | (has.dot ? FW_HAS_NEON_DOT : 0) | (has.bf16 ? FW_HAS_NEON_BF16 : 0);
}

static fw_caches reported_caches(void) {
    return fw_find_arm_caches();
}
#else
uint32_t fw_cpu_features(void) {
    return 0;
}

static fw_caches reported_caches(void) {
    return (fw_caches){0};
}
#endif

fw_caches fw_cpu_caches(void) {
    fw_caches caches = reported_caches();
    return (fw_caches){caches.first ? caches.first : 32 << 10, caches.second ? caches.second : 512 << 10};
}
