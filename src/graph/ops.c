#include "graph/ops.h"

const fw_op_info *fw_op_describe(fw_op op) {
    static const fw_op_info table[FW_OP_COUNT] = {[FW_OP_NONE] = {.name = "none"},
#define POINTWISE(id, name, arity, types, cost) [FW_OP_##id] = {name, arity, FW_ON_##types, cost},
#define TENSOR(id, text) [FW_OP_##id] = {.name = (text)},
                                                  FW_POINTWISE_OPS(POINTWISE) FW_TENSOR_OPS(TENSOR)
#undef POINTWISE
#undef TENSOR
    };
    return &table[op];
}
