#include "cpu/processor.h"

#include <stdlib.h>
#include <string.h>

// From the best down. `portable` keeps the encoder, and has the routines in plain C.
static const struct {
    const char *name;
    const fw_isa *isa;
    const fw_simd *simd;
    uint32_t needs, allows; // Features. The latter are those that its micro-kernels may use.
} choices[] = {
#ifdef __x86_64__
    {"amx", &fw_isa_avx512, &fw_simd_avx512, FW_HAS_AVX512 | FW_HAS_AMX_BF16, UINT32_MAX},
    {"avx512", &fw_isa_avx512, &fw_simd_avx512, FW_HAS_AVX512, ~(uint32_t)FW_AMX_FEATURES},
    {"avx2", &fw_isa_avx2, &fw_simd_avx2, FW_HAS_AVX2, FW_HAS_AVX2 | FW_HAS_AVX_VNNI},
    {"portable", &fw_isa_avx2, &fw_simd_portable, FW_HAS_AVX2, 0},
#elif defined(__aarch64__)
    {"neon", &fw_isa_neon, &fw_simd_neon, FW_HAS_NEON, UINT32_MAX},
    {"portable", &fw_isa_neon, &fw_simd_portable, FW_HAS_NEON, 0},
#endif
    {"none", NULL, &fw_simd_portable, 0, 0},
};

// Intel's recent Xeons multiply more slowly with AVX512-BF16 than in float32, so there it only packs for AMX.
static uint32_t worthwhile(uint32_t features) {
    return features & FW_IS_INTEL && !(features & FW_HAS_AMX_BF16) ? features & ~FW_HAS_AVX512_BF16
                                                                   : features;
}

bool fw_instruction_set_for(fw_instruction_set *set, uint32_t features, fw_caches caches) {
    const char *limit = getenv("FATWOOD_CPU_ISA");
    bool is_allowed = !limit || !*limit;
    for (size_t n = 0; n < FW_COUNT(choices); n++) {
        is_allowed = is_allowed || strcmp(limit, choices[n].name) == 0;
        if (is_allowed && !(choices[n].needs & ~features)) {
            *set = (fw_instruction_set){choices[n].name, choices[n].isa, *choices[n].simd};
            fw_choose_microkernels(&set->simd, worthwhile(features & choices[n].allows), caches);
            return true;
        }
    }
    return false;
}

bool fw_choose_instruction_set(fw_instruction_set *set) {
    return fw_instruction_set_for(set, fw_cpu_features(), fw_cpu_caches());
}

bool fw_request_microkernel(const fw_microkernel *kernel) {
    return !(kernel->features & FW_AMX_FEATURES) || fw_request_amx();
}

uint32_t fw_hardware_halves(void) {
    uint32_t features = fw_cpu_features();
    return (features & (FW_HAS_AVX512_BF16 | FW_HAS_NEON_BF16) ? 1U << FW_BF16 : 0) |
           (features & FW_HAS_AMX_F16 ? 1U << FW_F16 : 0);
}
