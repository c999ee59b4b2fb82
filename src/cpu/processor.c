#include "cpu/processor.h"

#include "base/os.h"
#include "cpu/routines/simd.h"

#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>

// An extension also needs the system to save its registers, which are these bits of XCR0.
static bool has_extension(unsigned features, unsigned saved_registers) {
    enum { BASICS = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C };
    unsigned bits[4] = {0};
    if (!__get_cpuid(1, &bits[0], &bits[1], &bits[2], &bits[3]) || (bits[2] & BASICS) != BASICS) {
        return false;
    }
    unsigned saved = 0;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return (saved & saved_registers) == saved_registers &&
           __get_cpuid_count(7, 0, &bits[0], &bits[1], &bits[2], &bits[3]) &&
           (bits[1] & features) == features;
}

static bool has_avx2(void) {
    return has_extension(bit_AVX2, 0x06);
}

static bool has_avx512(void) {
    return has_extension(bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL, 0xe6);
}

uint32_t fw_hardware_halves(void) {
    enum { FEATURES = 7, AVX512_BF16 = 1 << 5, AMX_FP16 = 1 << 21 };
    unsigned bits[4] = {0};
    __get_cpuid_count(FEATURES, 1, &bits[0], &bits[1], &bits[2], &bits[3]);
    return (bits[0] & AVX512_BF16 ? 1U << FW_BF16 : 0) | (bits[0] & AMX_FP16 ? 1U << FW_F16 : 0);
}
#elif defined(__aarch64__)
uint32_t fw_hardware_halves(void) {
    return fw_arm_has_bf16() ? 1U << FW_BF16 : 0;
}
#else
uint32_t fw_hardware_halves(void) {
    return 0;
}
#endif

// From the best down. `portable` keeps the encoder, and has the routines in plain C.
static const struct {
    fw_instruction_set set;
    bool (*is_present)(void); // NULL if it always is.
} choices[] = {
#ifdef __x86_64__
    {{"avx512", &fw_isa_avx512, &fw_simd_avx512}, has_avx512},
    {{"avx2", &fw_isa_avx2, &fw_simd_avx2}, has_avx2},
    {{"portable", &fw_isa_avx2, &fw_simd_portable}, has_avx2},
#elif defined(__aarch64__)
    {{"neon", &fw_isa_neon, &fw_simd_neon}, NULL},
    {{"portable", &fw_isa_neon, &fw_simd_portable}, NULL},
#endif
    {{"none", NULL, &fw_simd_portable}, NULL},
};

const fw_instruction_set *fw_choose_instruction_set(void) {
    const char *limit = getenv("FATWOOD_CPU_ISA");
    bool is_allowed = !limit || !*limit;
    for (size_t n = 0; n < FW_COUNT(choices); n++) {
        is_allowed = is_allowed || strcmp(limit, choices[n].set.name) == 0;
        if (is_allowed && (!choices[n].is_present || choices[n].is_present())) {
            return &choices[n].set;
        }
    }
    return NULL;
}
