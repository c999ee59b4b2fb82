// x = pack(w)
//
// The f32 weights of a matmul or a convolution, in an order that only the target's own kernels can read. It
// keeps w's shape, and to the interpreter it is w.
#include "graph/routines/pack.h"

#include "graph/routine.h"

fw_value fw_pack(fw_graph *graph, fw_value weights) {
    return fw_build(graph, (fw_node){.op = FW_OP_PACK,
                                     .dtype = FW_F32,
                                     .device = fw_node_of(graph, weights)->device,
                                     .shape = fw_shape_of(graph, weights),
                                     .operand_count = 1,
                                     .operands = &weights});
}

bool fw_wants_packing(const fw_graph *graph, const fw_node *node) {
    const fw_definition *routine = fw_definition_of(node->op);
    return routine->packs_weights && node->dtype == FW_F32 && fw_has_kernel(FW_OP_PACK, node->device) &&
           routine->packs_weights(graph, node);
}

static void verify(const fw_verifier *check) {
    fw_require_operands(check, 1, 1);
    fw_require_tensor(check, fw_operand(check, 0), FW_F32, check->node->shape);
    fw_require_dtype(check, check->node, FW_F32);
    fw_require(check, check->node->shape.rank == 3 || check->node->shape.rank == 4,
               "it needs the weights of a product");
}

static void interpret(const fw_evaluation *at) {
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_dense_store(at->result, i, fw_dense_load(fw_dense_operand(at, 0), i));
    }
}

const fw_definition fw_pack_definition = {
    .verify = verify,
    .interpret = interpret,
};
