// Builds a graph that tells whether the tensors that another graph reads have changed.
//
// A weight's version cannot tell: it misses fused optimizers, `.data`, inference mode and NumPy's views. So
// every element is read. Its bits are hashed with its position, and the hashes are added, in any order. The
// weights' sums are hashed in a chain. The hash is one to one, so a change to one word always shows. Any
// other is missed with a chance of 2^-32.
#include "graph/build.h"
#include "passes/rewrite.h"

static fw_value times(fw_graph *graph, fw_value x, uint32_t odd) {
    return fw_binary(graph, FW_OP_MUL, x, fw_integer(graph, x, odd));
}

// The mask clears the copies of the sign that `shr` brings in.
static fw_value xor_shifted(fw_graph *graph, fw_value x, int count) {
    fw_value shifted = fw_binary(graph, FW_OP_SHR, x, fw_integer(graph, x, count));
    return fw_binary(graph, FW_OP_XOR, x,
                     fw_binary(graph, FW_OP_AND, shifted, fw_integer(graph, x, UINT32_MAX >> count)));
}

// MurmurHash3's finalizer. With a weaker one, flipping the signs of two elements could cancel out.
static fw_value hash(fw_graph *graph, fw_value x) {
    x = times(graph, xor_shifted(graph, x, 16), 0x85ebca6b);
    x = times(graph, xor_shifted(graph, x, 13), 0xc2b2ae35);
    return xor_shifted(graph, x, 16);
}

// An i32 with one element.
static fw_value checksum(fw_graph *graph, fw_value weight) {
    fw_algebra *algebra = graph->algebra;
    fw_node node = *fw_node_of(graph, weight);
    bool has_two_words = fw_dtype_bytes(node.dtype) == sizeof(int64_t);
    fw_value bits = fw_widen(graph, weight);
    if (fw_is_float(node.dtype)) {
        bits = fw_bitcast(graph, bits, has_two_words ? FW_I64 : FW_I32);
    }
    fw_order order = fw_row_major();
    fw_order own;
    if (fw_is_dense(algebra, node.shape, node.strides, &own)) {
        order = own; // So that the kernel is one loop over memory.
    }
    fw_expr position =
        fw_address(algebra, fw_dims_index(algebra, node.shape), fw_dense_strides(algebra, node.shape, order));
    fw_value hashes = fw_cast(graph, fw_iota(graph, node.device, node.shape, position), FW_I32);
    hashes = times(graph, hashes, 0x9e3779b9);
    for (int word = 0; word <= has_two_words; word++) {
        fw_value part = word ? fw_binary(graph, FW_OP_SHR, bits, fw_integer(graph, bits, 32)) : bits;
        hashes = hash(graph, fw_binary(graph, FW_OP_ADD, hashes, fw_cast(graph, part, FW_I32)));
    }
    fw_value sum = fw_reduce(graph, FW_OP_ADD, hashes, (1U << node.shape.rank) - 1);
    return fw_reshape(graph, sum, FW_DIMS(FW_ONE));
}

// Each link of this chain is stored, so that the weights of one shape share their kernels. In a vector of
// checksums, each place would need a kernel of its own, and a large model hundreds.
static fw_value extend(fw_graph *graph, fw_value total, fw_value sum) {
    total = total == FW_NONE ? sum : fw_binary(graph, FW_OP_ADD, hash(graph, total), sum);
    return fw_pin(graph, total, FW_DIMS(FW_ONE), FW_INNER_PIN);
}

fw_graph *fw_checksums_of_inputs(const fw_graph *reader) {
    fw_context *context = reader->context;
    fw_graph *graph = fw_graph_like(reader);
    fw_value *copies = fw_ids_none(context, reader->nodes.count);
    const bool *live = fw_graph_live(reader);
    fw_value *totals = fw_ids_none(context, FW_MAX_DEVICES);
    for (fw_value value = 0; value < reader->nodes.count; value++) {
        const fw_node *node = fw_node_of(reader, value);
        if (node->op == FW_OP_INPUT) {
            copies[value] = fw_copy_node(graph, reader, value, copies);
            if (live[value]) {
                totals[node->device] = extend(graph, totals[node->device], checksum(graph, copies[value]));
            }
        }
    }
    fw_copy_inputs(graph, reader, copies);
    for (fw_device device = 0; device < FW_MAX_DEVICES; device++) {
        if (totals[device] != FW_NONE) {
            fw_value pin = fw_pin(graph, totals[device], FW_DIMS(FW_ONE), 0);
            FW_PUSH(context, graph->outputs, (fw_output){.value = pin, .size = FW_NONE});
        }
    }
    return graph;
}
