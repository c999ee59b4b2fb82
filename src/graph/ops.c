#include "graph/ops.h"

#define POINTWISE(id, name, arity, types, cost, properties) \
    [FW_OP_##id] = {name, arity, FW_ON_##types, cost, FW_POINTWISE | FW_INLINABLE | (properties)},
#define TENSOR(id, text, bits) [FW_OP_##id] = {.name = (text), .properties = (bits)},

static const fw_op_info table[FW_OP_COUNT] = {[FW_OP_NONE] = {.name = "none"},
                                              FW_POINTWISE_OPS(POINTWISE) FW_TENSOR_OPS(TENSOR)};

const fw_op_info *fw_op_describe(fw_op op) {
    return &table[op];
}
