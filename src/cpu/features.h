// What this processor reports of itself: the extensions that it has, and the sizes of its caches.
#ifndef FW_CPU_FEATURES_H
#define FW_CPU_FEATURES_H

#include "base/os.h"

// A feature counts only if the system saves its registers. AMX also needs `fw_request_amx`.
enum {
    FW_HAS_AVX2 = 1 << 0,   // With FMA and F16C.
    FW_HAS_AVX512 = 1 << 1, // F, DQ, BW and VL.
    FW_HAS_AVX_VNNI = 1 << 2,
    FW_HAS_AVX512_VNNI = 1 << 3,
    FW_HAS_AVX512_BF16 = 1 << 4,
    FW_HAS_AMX_BF16 = 1 << 5,
    FW_HAS_AMX_INT8 = 1 << 6,
    FW_HAS_AMX_F16 = 1 << 7,
    FW_HAS_NEON = 1 << 8,
    FW_HAS_NEON_DOT = 1 << 9,
    FW_HAS_NEON_BF16 = 1 << 10,
    FW_IS_INTEL = 1 << 11,

    FW_AMX_FEATURES = FW_HAS_AMX_BF16 | FW_HAS_AMX_INT8 | FW_HAS_AMX_F16
};

uint32_t fw_cpu_features(void);

// The same on every core, and never 0: where it cannot tell, it gives sizes that most processors reach.
fw_caches fw_cpu_caches(void);

#endif
