// Building the loop over time of a recurrent layer, and that of its gradient. recur.c and recur_gradient.c
// say what the nodes mean.
#ifndef FW_GRAPH_ROUTINES_RECUR_H
#define FW_GRAPH_ROUTINES_RECUR_H

#include "graph/routines/matmul.h"

// Flags, beside FW_MATMUL_TF32. A node has one cell.
enum {
    FW_CELL_TANH = 1 << 8,
    FW_CELL_RELU = 1 << 9,
    FW_CELL_GRU = 1 << 10,
    FW_CELL_LSTM = 1 << 11,
    FW_ANY_CELL = FW_CELL_TANH | FW_CELL_RELU | FW_CELL_GRU | FW_CELL_LSTM,
};

static inline int fw_gate_count(uint32_t flags) {
    return flags & FW_CELL_LSTM ? 4 : flags & FW_CELL_GRU ? 3 : 1;
}

// Of the state: its output, and for an LSTM its memory.
static inline int fw_part_count(uint32_t flags) {
    return flags & FW_CELL_LSTM ? 2 : 1;
}

// The operands are in the order of the text form.
fw_value fw_recur(fw_graph *graph, const fw_value operands[4], uint32_t flags);
fw_value fw_recur_gradient(fw_graph *graph, const fw_value operands[3], uint32_t flags);

#endif
