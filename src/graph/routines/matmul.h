// Building a matmul. matmul.c says what the node means.
#ifndef FW_GRAPH_ROUTINES_MATMUL_H
#define FW_GRAPH_ROUTINES_MATMUL_H

#include "graph/routines/pack.h"

enum {
    FW_MATMUL_TF32 = 1, // Its f32 operands may be rounded to TensorFloat-32.

    // A matmul of the backward half is never merged with its twin in the forward half, since a checkpoint
    // that repeats one means that it should not be saved.
    FW_MATMUL_BACKWARD = 2,
    FW_MATMUL_GELU = 16,
    FW_MATMUL_LOGITS = 32,    // It may be computed in chunks,
    FW_MATMUL_CHUNK = 128,    // or it is one of those.
    FW_MATMUL_LOW_RANK = 256, // Its last two operands are a second product.
    FW_MATMUL_COMPARED = 512, // A backward pass decides by its result, so it should round as eager's does.
};

#define FW_GELU_SCALE 0.7978845608028654
#define FW_GELU_CUBIC 0.044715

// `bias` may be FW_NONE.
fw_value fw_matmul(fw_graph *graph, fw_value a, fw_value b, fw_value bias, uint32_t flags);

// Whether, in each batch, one operand is a vector and the other a matrix that an index picks.
bool fw_is_gathered_matvec(const fw_graph *graph, fw_value a, fw_value b);

#endif
