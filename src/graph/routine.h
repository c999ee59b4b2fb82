// What the compiler needs to know about a routine: an operator whose kernels are written by hand.
//
// Each file of graph/routines fills in one `fw_definition`, and the routine's row of FW_ROUTINES in ops.h
// points to it. The verifier, the interpreter, the text form, the choice of layouts and the reports all work
// from that, and name no routine. "Adding a routine" in CONTRIBUTING.md walks through one.
//
// The tensors of a node are numbered as a kernel gets them: the result is 0, and operand n is 1 + n.
#ifndef FW_GRAPH_ROUTINE_H
#define FW_GRAPH_ROUTINE_H

#include "graph/build.h"
#include "graph/interpret.h"
#include "graph/traits.h"
#include "graph/verify.h"

// One attribute in the text form. A routine's attributes are printed and read in the order of its list.
typedef struct {
    const char *word;
    enum {
        FW_TEXT_FLAG,          // The word alone, if `flags` has the `flag`.
        FW_TEXT_REAL,          // The word and `scale`.
        FW_TEXT_OPTIONAL_REAL, // The same, left out if that is 0.
        FW_TEXT_WHOLE,         // The word and `block_size`.
        FW_TEXT_COUNT,  // The word and the lowest bits of `flags`, which `flag` masks, unless they are 0.
        FW_TEXT_FORMAT, // The word and the name of the format in `flags`, if there is one (formats.h).
        FW_TEXT_DIMS,   // The word and `window`.
    } kind;
    uint32_t flag;
} fw_attribute;

enum { FW_MOST_ATTRIBUTES = 10 };

// A node at particular sizes: the values of the symbols, or their hints if `symbols` is NULL.
typedef struct {
    const fw_graph *graph;
    const fw_node *node;
    const int64_t *symbols;
} fw_sized;

int64_t fw_sized_extent(const fw_sized *at, uint32_t tensor, int dim);
double fw_sized_elements(const fw_sized *at, uint32_t tensor);

// A routine must have `verify`, and `interpret` or `decompose`. The rest may be left out.
typedef struct fw_definition {
    fw_attribute attributes[FW_MOST_ATTRIBUTES];

    // Holds the node's operands, type, shape and attributes to the routine's rules.
    void (*verify)(const fw_verifier *check);

    // Fills in the result in the plainest way. By default the interpreter runs the decomposition.
    void (*interpret)(const fw_evaluation *at);

    // Builds the same value from simpler operators, for a target that does not cover the node. It may use
    // other routines. The node itself need not be in the graph, and `traits` is NULL if there is no target.
    fw_value (*decompose)(fw_graph *graph, const fw_node *node, const fw_traits *traits);

    // Whether every kernel can use one of the node's tensors at these strides. An operand that lies otherwise
    // is copied first. By default each must be row-major.
    bool (*allows_strides)(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides);

    // The order of such a copy, which must be allowed. By default it is row-major.
    fw_order (*operand_order)(const fw_node *node, uint32_t position);

    // If set, the result's dimensions lie in this order, unless a routine that reads it needs another.
    const fw_order *result_order;

    // A bit for each operand that is never stored. They have one shape, and become one generated kernel,
    // which the routine runs on the parts of rows that it needs. One of them is the `parameter` of the
    // others.
    uint32_t inlined_operands;

    // Whether it may write its result straight into a part of a larger tensor, as of a concatenation.
    bool (*writes_pieces)(const fw_graph *graph, const fw_node *node);

    // Whether its second operand, if that is a frozen weight, should be packed once: see routines/pack.h.
    bool (*packs_weights)(const fw_graph *graph, const fw_node *node);

    // The arithmetic of the textbook method, for reports, with a multiply-add as two. By default the routine
    // is taken to be bound by memory.
    double (*operations)(const fw_sized *at);

    // Whether an exported file may hold this verified node. By default none may. A file is not trusted, so no
    // kernel may leave its tensors for such a node, whatever they hold, at any sizes that `allows_sizes`.
    bool (*is_exportable)(const fw_graph *graph, const fw_node *node);
    bool (*allows_sizes)(const fw_sized *at);
} fw_definition;

#define X(id, name, ...) extern const fw_definition fw_##name##_definition;
FW_ROUTINES(X)
#undef X

// For an operator that is no routine, one with every default.
const fw_definition *fw_definition_of(fw_op op);

// Whether the device's target has a kernel for any node of this routine.
bool fw_has_kernel(fw_op op, fw_device device);

static inline bool fw_inlines_operand(const fw_node *node, uint32_t position) {
    return position < FW_MAX_RANK && fw_definition_of(node->op)->inlined_operands >> position & 1;
}

// These apply the defaults.
fw_order fw_operand_order(const fw_node *node, uint32_t position);
bool fw_allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides);
double fw_operations(const fw_sized *at);

// What follows is for writing definitions.

static inline fw_dims fw_tensor_shape(const fw_graph *graph, const fw_node *node, uint32_t tensor) {
    return tensor ? fw_shape_of(graph, node->operands[tensor - 1]) : node->shape;
}

// Whether the strides are dense in this order. Those of dimensions of size 1 do not matter.
bool fw_has_order(fw_algebra *algebra, fw_dims shape, fw_dims strides, fw_order order);

// An `is_exportable` that accepts every node.
bool fw_is_always_exportable(const fw_graph *graph, const fw_node *node);

// Builds a routine that takes one matrix of rows and keeps its shape, along any dimension of x. The node only
// needs its operator, type and attributes.
fw_value fw_along_rows(fw_graph *graph, fw_node node, fw_value x, int dim);
void fw_require_rows(const fw_verifier *check);

#endif
