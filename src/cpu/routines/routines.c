#include "cpu/routines/simd.h"

bool fw_cpu_perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    switch (routine->op) {
    case FW_OP_MATMUL:
    case FW_OP_QUANTIZED: return fw_cpu_matmul(simd, routine, arrays, hook, queue);
    case FW_OP_ATTENTION: return fw_cpu_attention(simd, routine, arrays, queue);
    case FW_OP_ATTENTION_GRADIENT: return fw_cpu_attention_gradient(simd, routine, arrays, queue);
    case FW_OP_CONVOLVE: return fw_cpu_convolve(simd, routine, arrays, hook, queue);
    case FW_OP_PACK: fw_cpu_pack(simd, arrays); return true;
    case FW_OP_BUCKETS: return fw_cpu_buckets(arrays, queue);
    case FW_OP_SCAN: return fw_cpu_scan(routine, arrays, queue);
    default: return fw_cpu_argsort(routine, arrays, queue);
    }
}
