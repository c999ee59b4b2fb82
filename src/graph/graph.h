// The pure tensor graph. Nodes never change, and each comes after its operands.
#ifndef FW_GRAPH_GRAPH_H
#define FW_GRAPH_GRAPH_H

#include "base/map.h"
#include "graph/choice.h"
#include "graph/ops.h"
#include "shape/dims.h"

enum { FW_MAX_NODES = 2000000 };

typedef uint32_t fw_value;

// In the map of a view or scatter, variable FW_FIRST_INDIRECT + k is the element of index operand k.
enum { FW_FIRST_INDIRECT = FW_MAX_RANK, FW_MAX_VARIABLES = 2 * FW_MAX_RANK };

// The operands of a pointwise node have its shape.
//
// input                      The caller's argument `input`, with `strides`.
// constant                   `scalar` everywhere.
// undefined                  Any values.
// iota                       The i64 value of `map[0]`, over the node's own index variables.
// parameter                  Values that a routine makes itself, and that only its inlined operands may read
//                            (routine.h), each at its own point.
// view(x, indices...)        out[i] = x[map(i, indices[i])]. Indices are i64, in range, and of its shape.
// scatter(x, v, indices...)  x, with out[map(i, indices[i])] set to v[i] for each index i of v, or joined
//                            with it by `combine`. Of two plain writes to one element either may win. If it
//                            `is_piece`, v is a piece of a whole that starts undefined: no other meets it.
// reduce(x)                  Joins by `combine` over the `reduced_dims`, which become 1.
// segments(x, begin, end)    [N, 1, F] from x [1, E, F]: joins by `combine` rows begin[n] up to end[n].
// pin(x)                     x in a tensor of its own that the host can see, with dense `strides`.
//                            Nodes that differ in `pin` never share memory. Those of 0 are only read.
//                            One of FW_INNER_PIN lies in the workspace, and only keeps x from being inlined.
// transfer(x)                x on another device.
// choice(forms...)           Any one of them, since each computes the same. It has no text form, and lasts
//                            only until the target has been asked (choice.h).
// call(tensors...)           The host's operator `calls[call]`, on inputs, pins and results. Has no value.
// result(call)               Its result number `result`, with `strides`.
//
// Each routine, such as a matmul, is described at the top of its file in graph/routines.
typedef struct {
    fw_op op, combine;
    fw_dtype dtype;
    fw_device device;
    fw_dims shape;

    // An operator has at most one attribute of each union, and the rest is zero. The first member of each is
    // for code that copies, hashes or prints the attributes of any operator.
    union {
        uint32_t attribute;
        uint32_t input;        // input: its position in the graph's `inputs`
        uint32_t fault;        // check: an `fw_fault`
        uint32_t is_loose;     // cast: as in `fw_loose_cast`
        uint32_t is_piece;     // scatter
        uint32_t reduced_dims; // reduce: a bit for each dimension
        uint32_t pin;          // pin: which one it is
        uint32_t flags;        // routines
        uint32_t choice;       // choice: its position in the graph's `choices`
        uint32_t call;         // call: its position in the graph's `calls`
        uint32_t result;       // result: which one of its call
    };
    union {
        fw_scalar scalar;  // constant
        double scale;      // attention, cutoff, matmul, skinny
        double block_size; // dequantize, quantized
    };
    union {
        fw_dims exprs;
        fw_dims strides; // input, pin, result
        fw_dims map;     // iota, view, scatter
        fw_dims window;  // convolve, cutoff, skinny
    };

    uint32_t operand_count;
    const fw_value *operands;
    uint32_t origin; // In the graph's `origins`, or FW_NONE.
} fw_node;

// The operator and the user's source line that a node came from. They last as long as the algebra.
typedef struct {
    const char *name, *source;
    uint32_t checkpoint; // The same for the calls that one `torch.utils.checkpoint` runs. Else 0.
    uint32_t passes;     // How many backward passes have begun by then,
    bool is_backward;    // and whether it is a part of the last of them.
} fw_origin;

// Where the value of a symbol is read: an input's or a result's own value, one of its sizes, or a stride.
typedef enum { FW_MEASURE_VALUE = 0, FW_MEASURE_SIZE, FW_MEASURE_STRIDE } fw_measure;

typedef struct {
    uint32_t symbol, source;
    fw_measure measure;
    int dim;
} fw_binding;

typedef FW_VECTOR(fw_binding) fw_bindings;

// How the host sees a tensor: as it is, or as a strided view at an offset from its first element.
typedef struct {
    bool is_view;
    fw_dims sizes, strides;
    fw_expr offset;

    // Of a call's operand: 0, or else the call writes to that tensor, which is then its result `target - 1`.
    // The host gives nothing for that result. The operand's value is the same afterwards, as any value is.
    uint32_t target;
} fw_window;

typedef struct {
    uint32_t id;              // The host's name for it.
    const fw_window *windows; // One for each operand.
    fw_ids sizes;             // Expressions whose values the operator takes.
    uint32_t result_count;
    fw_bindings bindings; // The data-dependent sizes that its results reveal.
    bool has_effects;     // It keeps its place among the steps.
    bool is_backward;     // In a joint graph, its effects belong to the backward half.
    bool is_guard;        // It may end the run, and no input has been written by then.
    bool is_alternative;  // It is a form of a choice, and so runs only if it is chosen.
} fw_call;

#define FW_INNER_PIN (FW_NONE - 1)

// Whether it runs even if nothing reads its results.
static inline bool fw_always_runs(const fw_call *call) {
    return (call->has_effects && !call->is_alternative) || call->bindings.count;
}

// The id of the call that draws an exported model's Philox key. It takes nothing, and returns an i64 tensor
// with no dimensions.
#define FW_SEED_CALL 0x80000000U

// Plus a device, the id of a call that takes a count, and reserves numbers of PyTorch's generator for that
// device. A GPU's gives Philox's key and offset, for so many words of each stream. The CPU's gives a vector
// of so many i64.
#define FW_RESERVE_CALL 0x80000001U

typedef enum {
    FW_INPUT_PLAIN = 0,
    FW_INPUT_TANGENT, // Of a joint graph: known only when the backward half runs.
    FW_INPUT_SAVED,   // Of a backward graph: released after its last use.
    // Of a joint graph: whatever the memory of an input or a forward output holds when the backward half
    // runs.
    FW_INPUT_KEPT_INPUT,
    FW_INPUT_KEPT_OUTPUT,
} fw_input_role;

typedef struct {
    fw_value value; // An input node, or FW_NONE for an integer.
    fw_input_role role;
    bool is_volatile; // The caller overwrites it between the forward and the backward half.
    bool is_flat;     // The host's tensor is not dense, and the node spans its memory.
    uint32_t kept;    // The number of the input or output that is kept.
} fw_input;

// A tensor (an input, pin or result, through a window), or else an integer, or else nothing.
typedef struct {
    fw_value value;
    fw_window window;
    fw_expr size;
    bool shows_choice; // The pin only copies a choice, so if the host computes that, its tensor will do.
} fw_output;

// After the run, the memory of an input holds `value` at these strides.
typedef struct {
    uint32_t input;
    fw_value value;
    fw_dims strides;
    bool is_backward; // As in `fw_call`.
} fw_update;

typedef struct {
    fw_context *context;
    fw_algebra *algebra;
    FW_VECTOR(fw_node) nodes;
    FW_VECTOR(fw_input) inputs;
    FW_VECTOR(fw_output) outputs;
    FW_VECTOR(fw_update) updates;
    FW_VECTOR(fw_call) calls;
    FW_VECTOR(fw_choice) choices;
    FW_VECTOR(fw_origin) origins;
    fw_bindings bindings;
    fw_map known;    // Finds a node that was built before.
    uint32_t origin; // Given to new nodes.
} fw_graph;

fw_graph *fw_graph_new(fw_context *context, fw_algebra *algebra);

// A copy that shares only the algebra, and takes no more memory than it needs. Nothing may be built in it.
const fw_graph *fw_graph_keep(fw_context *context, const fw_graph *graph);

// Appends a node as it is, or finds its twin. The functions of build.h also simplify.
fw_value fw_graph_add(fw_graph *graph, fw_node node);

static inline const fw_node *fw_node_of(const fw_graph *graph, fw_value value) {
    return &graph->nodes.at[value];
}

static inline fw_dims fw_shape_of(const fw_graph *graph, fw_value value) {
    return graph->nodes.at[value].shape;
}

static inline fw_dtype fw_dtype_of(const fw_graph *graph, fw_value value) {
    return graph->nodes.at[value].dtype;
}

// How many elements it has at the sizes that the graph was traced with.
static inline int64_t fw_count_of(const fw_graph *graph, fw_value value) {
    return fw_dims_hint(graph->algebra, fw_shape_of(graph, value));
}

static inline bool fw_is_plain_view(const fw_node *node) {
    return node->op == FW_OP_VIEW && node->operand_count == 1;
}

// Whether a kernel can compute any element of the node on the spot.
static inline bool fw_is_inlinable(const fw_node *node) {
    return fw_op_is(node->op, FW_INLINABLE);
}

// If `expr` is a lone symbol that `bindings` lacks, adds that it is read at `place`.
void fw_bind_symbol(const fw_graph *graph, fw_bindings *bindings, fw_expr expr, fw_binding place);

// A bit for each dimension of `index`, that of a scatter's values, along which it may meet one element twice.
uint32_t fw_colliding_dims(fw_algebra *algebra, const fw_node *scatter, fw_dims index);

// Marks each node that an output, an update, or a call with effects or bindings needs.
bool *fw_graph_live(const fw_graph *graph);

// Fails with FW_ERROR_INVALID, naming the node, unless the graph follows the rules above.
void fw_graph_verify(const fw_graph *graph);

#endif
