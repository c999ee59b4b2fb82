#include "graph/routine.h"

#define POINTWISE(id, text, operands, accepted, instructions, bits) \
    [FW_OP_##id] = {.name = (text),                                 \
                    .arity = (operands),                            \
                    .types = FW_ON_##accepted,                      \
                    .cost = (instructions),                         \
                    .properties = FW_POINTWISE | FW_INLINABLE | (bits)},
#define TENSOR(id, text, bits) [FW_OP_##id] = {.name = (text), .properties = (bits)},
#define ROUTINE(id, word, bits, cpu, cuda)                 \
    [FW_OP_##id] = {.name = #word,                         \
                    .properties = FW_ROUTINE | (bits),     \
                    .definition = &fw_##word##_definition, \
                    FW_IF_##cpu(.has_cpu_kernel = true, ) FW_IF_##cuda(.has_cuda_kernel = true)},

static const fw_op_info table[FW_OP_COUNT] = {
    [FW_OP_NONE] = {.name = "none"}, FW_POINTWISE_OPS(POINTWISE) FW_TENSOR_OPS(TENSOR) FW_ROUTINES(ROUTINE)};

const fw_op_info *fw_op_describe(fw_op op) {
    return &table[op];
}
