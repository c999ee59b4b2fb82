// A matmul group is what a target runs as one step: one matmul or a few siblings, and an epilogue of
// pointwise work on the result. "Matmul" here covers `quantized`, `skinny`, `grouped` and `convolve` too.
//
// Every matmul starts as a group of its own. Code that knows no target then proposes it one addition at a
// time, and the target's `accepts_group` says yes or no. Work that it declines runs in other steps.
// passes/merge_low_rank.c and passes/fuse_epilogues.c propose the named parts of an epilogue, and
// kernel/matmul_groups.c proposes siblings and the epilogue's kernel.
#ifndef FW_GRAPH_MATMUL_GROUP_H
#define FW_GRAPH_MATMUL_GROUP_H

#include "graph/graph.h"

enum { FW_MOST_SIBLINGS = 3 };

// How many rows an epilogue joins when it reduces down the columns. Every tile holds whole runs of them.
enum { FW_RUN_ROWS = 64 };

// In full, an epilogue computes kernel(gelu(scale * (a @ b) + bias + addend)). The named parts are those that
// libraries offer. They belong to the matmul's node, which has the bias and then the addend as operands.
typedef struct {
    double scale; // Never 0. A constant multiple of either operand ends up here too.
    bool has_bias, has_addend, has_gelu;

    // In place of an addend, the node may have two more operands, as for LoRA. Their product has this depth,
    // or -1 if that varies, and is added times its own scale. The depth is 0 if there are none.
    int64_t low_rank;
    double low_rank_scale;

    // Any other work, as a generated kernel. Its points, in order, are the elements of the dense result. It
    // may load and store other buffers too. Siblings that have one are of one shape, and it reads them alike.
    bool has_kernel;

    // Each row of the result is cut into spans of this length. A point of the kernel reads only elements of
    // its own span, and reduces only over those: a head, for a rotation or a norm. It is 1 for pointwise
    // work.
    int64_t span;

    // The kernel reduces down each column instead, over runs of FW_RUN_ROWS rows, in one pass. That is the
    // first stage of a bias's gradient or of a batch norm. Its outer loops go through the runs and the
    // columns, and it reads only its own point of the result and the first one of its run. The span is 1.
    bool has_runs;
} fw_epilogue;

// Siblings read the same left operand, and have the same operator, attributes and epilogue. They may differ
// in their number of columns. None of them reads another's result.
typedef struct {
    const fw_graph *graph;
    uint32_t count;
    const fw_node *matmuls[FW_MOST_SIBLINGS];
    fw_epilogue epilogue;
} fw_matmul_group;

// The sizes of a group, with each symbol at its hint.
typedef struct {
    int64_t batches, rows, depth;
    int64_t columns[FW_MOST_SIBLINGS]; // Of each sibling, and then 0.
} fw_matmul_hints;

fw_matmul_hints fw_matmul_hints_of(const fw_matmul_group *group);

// A node that `fw_is_product` as a group of one, with the parts of an epilogue that it holds.
fw_matmul_group fw_matmul_group_of(const fw_graph *graph, const fw_node *matmul);

// Appends a node to the group if it can be a sibling, and there is room.
bool fw_add_sibling(fw_matmul_group *group, const fw_node *matmul);

#endif
