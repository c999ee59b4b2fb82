// Turns a sequence of ATen calls, with their views and writes, into a pure graph.
//
// A front end states what eager gives for each result: type, sizes and strides. A tensor is then a strided
// window on a storage, so every view operator is the same index map, and a write makes a new value of the
// whole storage. Calls are lowered as they arrive. All functions here unwind on failure.
#ifndef FW_ATEN_TRACE_H
#define FW_ATEN_TRACE_H

#include "graph/graph.h"

typedef struct fw_trace fw_trace;
typedef uint32_t fw_tensor;

// An opaque value is described by its type alone.
typedef struct {
    fw_dtype dtype;
    fw_device device;
    fw_dims sizes, strides;
    fw_expr offset;
    bool is_number; // A Python number known only at run time, held as a CPU tensor with no dimensions.

    // A complex tensor is described as a real one, whose last dimension has its two parts. The memory of a
    // conjugate holds the negated imaginary parts.
    bool is_complex, is_conjugate;
} fw_meta;

typedef enum {
    FW_ARG_NONE = 0,
    FW_ARG_BOOL,   // `integer`
    FW_ARG_INT,    // `integer`
    FW_ARG_SIZE,   // `size`: an integer that is symbolic
    FW_ARG_FLOAT,  // `real`
    FW_ARG_TEXT,   // `text`
    FW_ARG_DTYPE,  // `dtype`
    FW_ARG_TENSOR, // `tensor`
    FW_ARG_LIST,   // `items` and `count`. A complex number is a list of two floats.
    FW_ARG_OTHER,  // A device, layout, memory format or generator.
} fw_arg_kind;

typedef struct fw_arg {
    fw_arg_kind kind;
    bool is_written; // The operator writes to this tensor.
    uint32_t count;
    union {
        int64_t integer;
        fw_expr size;
        double real;
        const char *text;
        fw_dtype dtype;
        fw_tensor tensor;
        const struct fw_arg *items;
    };
} fw_arg;

// One result, after lists are flattened: a tensor, a size, or none. After the first, one that nothing uses
// may be given as none.
typedef struct {
    fw_arg_kind kind;
    fw_meta meta;
    fw_expr size;
    fw_tensor tensor; // Going in: the written argument that it returns, or FW_NONE. Coming out: the result.
} fw_aten_result;

// How ATen draws on a device, as far as draws.c needs to know.
typedef struct {
    int64_t
        threads;  // The most that one of its kernels has. 0 if nothing is known, and ATen itself must draw.
    int half_run; // How many neighbouring halves a thread takes in dropout.
} fw_generator_facts;

typedef struct {
    const char *name;   // As in "aten.add.Tensor".
    const char *source; // The user's line.
    uint32_t id;        // Given back to the host if the call becomes one of its steps.
    const fw_arg *args; // Every argument in the schema's order, with defaults filled in.
    uint32_t arg_count;
    fw_aten_result *results;
    uint32_t result_count;
    bool has_effects, is_backward, is_guard; // As in `fw_call`.
    uint32_t checkpoint;                     // As in `fw_origin`.
    bool is_hosts; // Python arithmetic, an assertion, or whatever else the front end wants left to the host.
    bool writes_in_place; // If it falls back, its step writes to the very tensors that it is given.
    const char *reason;   // Coming out: why it falls back, if it does or may.
    uint32_t dropped_arg; // Coming out, unless it is 0: the library's step must pass None in its place.

    // Set if it is a random operator that must draw what eager would. Any other has a key of Fatwood's own.
    const fw_generator_facts *generator;
} fw_aten_call;

// A step of the host takes the call's tensors, and its FW_ARG_SIZE values, in the order in which they appear.
// It must not write to them, unless they are opaque: it works on copies, and returns those after the results.
// With `writes_in_place` it must write to them, and return nothing in the place of each copy.
//
// A call with the route LIBRARY and a `reason` has arguments that its lowering declines. A target that does
// not want the library then gets a fallback, which has the next id.
#define FW_ROUTES(X)                                                                    \
    X(NATIVE)                                                                           \
    X(HOST)     /* The front end asked for that. */                                     \
    X(LIBRARY)  /* It has a lowering, but the target may find ATen's kernel quicker. */ \
    X(FALLBACK) /* It has no lowering for these arguments. */

typedef enum {
#define X(id) FW_ROUTE_##id,
    FW_ROUTES(X)
#undef X
} fw_route;

typedef struct {
    bool allow_fallback; // If false, a fallback is FW_ERROR_UNSUPPORTED and only draws go to the library.
    bool allow_tf32;
    fw_dtype default_float;
    bool allow_stable_ties;          // An unstable sort may leave ties in stable order, and not in ATen's.
    bool allow_int8;                 // A forward pass may round the rows that meet a quantized weight.
    bool is_guarded[FW_MAX_DEVICES]; // Whether its target may prefer ATen to a slow path of its own.
} fw_trace_options;

fw_trace *fw_trace_new(fw_context *context, fw_algebra *algebra, fw_trace_options options);

// Inputs are numbered in the order of these two calls. Each lone symbol that is not yet bound, here or in
// the results of a call, gets its value from that place.
fw_tensor fw_trace_input(fw_trace *trace, const fw_meta *meta, fw_input_role role, bool is_volatile);
// A dense input or forward output, as the backward half will find it.
fw_tensor fw_trace_kept(fw_trace *trace, const fw_meta *meta, fw_input_role role, uint32_t number);
void fw_trace_size_input(fw_trace *trace, fw_expr size);

const fw_meta *fw_tensor_meta(const fw_trace *trace, fw_tensor tensor);

// A view, of the same type, on the storage of `base`.
fw_tensor fw_trace_view(fw_trace *trace, fw_tensor base, const fw_meta *meta);

// Whether such a view provably stays within the memory that the trace knows of.
bool fw_trace_contains(fw_trace *trace, fw_tensor base, const fw_meta *meta);

fw_route fw_trace_call(fw_trace *trace, fw_aten_call *call);

// Each output is a tensor, an int, a size, or none.
fw_graph *fw_trace_finish(fw_trace *trace, const fw_arg *outputs, uint32_t count);

// The name of every overload that has a lowering, one on each line.
const char *fw_lowered_operators(fw_context *context);

// For each stretch of calls that are a backward pass, the origin of the first.
fw_ids fw_trace_passes(const fw_trace *trace);

#endif
