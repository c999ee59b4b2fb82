// The operands of a skinny matmul. skinny.c says what the node means.
#ifndef FW_GRAPH_ROUTINES_SKINNY_H
#define FW_GRAPH_ROUTINES_SKINNY_H

#include "graph/routines/quantized.h"

enum { FW_SKINNY_BIASED = 1, FW_SKINNY_NORMED = 2 };

// How many operands come before the bias and the gain: the factor, and the weight or its parts.
static inline uint32_t fw_skinny_product_operands(uint32_t operand_count, uint32_t flags) {
    return operand_count - !!(flags & FW_SKINNY_BIASED) - !!(flags & FW_SKINNY_NORMED);
}

#endif
