#include "cpu/routines/simd.h"

#include <string.h>

const fw_simd *fw_choose_simd(const char *limit) {
#ifdef __x86_64__
    bool allows_all = !limit || !*limit || strcmp(limit, "avx512") == 0;
    if (allows_all && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
        return &fw_simd_avx512;
    }
    if ((allows_all || strcmp(limit, "avx2") == 0) && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma")) {
        return &fw_simd_avx2;
    }
#endif
    (void)limit;
    return &fw_simd_portable;
}

bool fw_cpu_perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    switch (routine->op) {
    case FW_OP_MATMUL:
    case FW_OP_QUANTIZED: return fw_cpu_matmul(simd, routine, arrays, hook, queue);
    case FW_OP_ATTENTION: return fw_cpu_attention(simd, routine, arrays, queue);
    case FW_OP_SCAN: return fw_cpu_scan(routine, arrays, queue);
    default: return fw_cpu_argsort(routine, arrays, queue);
    }
}
