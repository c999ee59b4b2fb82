// The CPU's hand-written routines: products, convolution, attention and sorting, among others.
//
// No result depends on the number of threads.
#ifndef FW_CPU_ROUTINES_ROUTINES_H
#define FW_CPU_ROUTINES_ROUTINES_H

#include "plan/target.h"

// Work on a matmul's result while it is still in cache. Workers call `run` once on each finished tile,
// several at a time. The tiles cover the result, and rows are counted through the whole batch.
typedef struct {
    void (*run)(void *state, int64_t row, int64_t rows, int64_t column, int64_t columns);
    void *state;
} fw_tile_hook;

// The inner loops of the routines, for one instruction set.
typedef struct fw_simd fw_simd;

// `hook` may be NULL, and only a product calls it. Returns false after setting the queue's error.
bool fw_cpu_perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue);

// As in `fw_traits`.
bool fw_cpu_has_attention(fw_dtype dtype, int64_t queries, int64_t key_width, int64_t value_width);
bool fw_cpu_has_quantized(fw_dtype dtype, uint32_t flags, int64_t rows);

#endif
