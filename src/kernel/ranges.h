// Which values the integers and bools of a kernel can have.
#ifndef FW_KERNEL_RANGES_H
#define FW_KERNEL_RANGES_H

#include "kernel/ir.h"

// Both ends are included. They are exact as doubles, or else infinite.
typedef struct {
    double low, high;
} fw_range;

// One for each instruction. A loop whose extent only the launch knows must be at most `longest_loop` long.
const fw_range *fw_kernel_ranges(fw_context *context, const fw_kernel *kernel, int64_t longest_loop);

static inline bool fw_fits_32_bits(fw_range range) {
    return range.low > INT32_MIN && range.high <= INT32_MAX;
}

#endif
