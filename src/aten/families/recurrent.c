// The loops over time of recurrent layers. A front end writes LSTM, GRU and RNN with these two operators, and
// with ordinary ones for all that does not wait for an earlier step: see _bridge/recurrent.py.
#include "aten/families/common.h"
#include "graph/routines/linear_scan.h"
#include "graph/routines/recur.h"

static void read_operands(fw_lowering *l, fw_value *operands, uint32_t count) {
    for (uint32_t n = 0; n < count; n++) {
        operands[n] = fw_arg_tensor(l, n);
        if (dtype_of(l, operands[n]) != FW_F32) {
            fw_decline(l, "its type is not float32");
        }
    }
}

static fw_value lower_recur(fw_lowering *l) {
    fw_value operands[4];
    read_operands(l, operands, FW_COUNT(operands));
    uint32_t cell = fw_arg_is_text(l, 4, "lstm")   ? FW_CELL_LSTM
                    : fw_arg_is_text(l, 4, "gru")  ? FW_CELL_GRU
                    : fw_arg_is_text(l, 4, "relu") ? FW_CELL_RELU
                                                   : FW_CELL_TANH;
    return fw_recur(l->graph, operands, cell | (fw_product_flags(l) & FW_MATMUL_TF32));
}

static fw_value lower_recur_gradient(fw_lowering *l) {
    fw_value operands[3];
    read_operands(l, operands, FW_COUNT(operands));
    return fw_recur_gradient(l->graph, operands, fw_product_flags(l) & FW_MATMUL_TF32);
}

// See _bridge/linear_scan.py.
static fw_value lower_linear_scan(fw_lowering *l) {
    fw_value operands[2];
    read_operands(l, operands, FW_COUNT(operands));
    return fw_linear_scan(l->graph, operands[0], operands[1], fw_arg_dim(l, 2, l->out->sizes.rank));
}

const fw_rule fw_recurrent_rules[] = {
    {"fatwood.recur.default", lower_recur, 0, NULL},
    {"fatwood.recur_gradient.default", lower_recur_gradient, 0, NULL},
    {"fatwood.linear_scan.default", lower_linear_scan, 0, NULL},
    {0},
};
