// Building graphs. Every function simplifies as it builds, so it may return an existing node.
#ifndef FW_GRAPH_BUILD_H
#define FW_GRAPH_BUILD_H

#include "graph/graph.h"

// Any node, simplified. The functions below fill one in.
fw_value fw_build(fw_graph *graph, fw_node node);

// Appends an input, and binds each of its sizes and strides that is a symbol not yet bound.
fw_value fw_input_tensor(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape, fw_dims strides);

fw_value fw_constant(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape, fw_scalar scalar);
fw_value fw_undefined(fw_graph *graph, fw_dtype dtype, fw_device device, fw_dims shape);

// `expr` is over `fw_dims_index(shape)`.
fw_value fw_iota(fw_graph *graph, fw_device device, fw_dims shape, fw_expr expr);

// Constants with no dimensions, in the type and on the device of `like`.
fw_value fw_real(fw_graph *graph, fw_value like, double real);
fw_value fw_integer(fw_graph *graph, fw_value like, int64_t integer);
fw_value fw_size(fw_graph *graph, fw_value like, fw_expr size);

// Pointwise operators. Operands broadcast as in NumPy, and must already have the same type and device.
fw_value fw_unary(fw_graph *graph, fw_op op, fw_value x);
fw_value fw_binary(fw_graph *graph, fw_op op, fw_value x, fw_value y);
fw_value fw_fma(fw_graph *graph, fw_value x, fw_value y, fw_value addend);
fw_value fw_philox_stream(fw_graph *graph, fw_value key, fw_value stream, fw_value position);
fw_value fw_select(fw_graph *graph, fw_value condition, fw_value x, fw_value y);
fw_value fw_check(fw_graph *graph, fw_fault fault, fw_value ok, fw_value x);
fw_value fw_cast(fw_graph *graph, fw_value x, fw_dtype dtype);
fw_value fw_bitcast(fw_graph *graph, fw_value x, fw_dtype dtype);
fw_value fw_widen(fw_graph *graph, fw_value x);                  // A cast to its register type.
fw_value fw_narrow(fw_graph *graph, fw_value x, fw_dtype dtype); // A cast whose rounding is optional.

// A cast of the terms of a sum to a wider type. A target may add a few of them before it widens them.
fw_value fw_loose_cast(fw_graph *graph, fw_value x, fw_dtype dtype);

// `map` is an index into x, over `fw_dims_index(shape)`. It must be in range for every element.
fw_value fw_view(fw_graph *graph, fw_value x, fw_dims shape, fw_dims map);

// The variable that stands in a map for the element of index operand k, which is below `extent`.
fw_expr fw_indirect(fw_graph *graph, uint32_t k, fw_expr extent);

// A view whose map also uses index operands, which broadcast to `shape`.
fw_value fw_gather(fw_graph *graph, fw_value x, fw_dims shape, fw_dims map, const fw_value *indices,
                   uint32_t count);

// The elements of a vector at some integers.
fw_value fw_look_up(fw_graph *graph, fw_value table, fw_value places);

// `map` is an index into x, over the index of `values`. `combine` is FW_OP_NONE for a plain write, and
// otherwise needs a register type.
fw_value fw_scatter(fw_graph *graph, fw_op combine, fw_value x, fw_value values, fw_dims map,
                    const fw_value *indices, uint32_t count);

// x, which began as undefined, with one more piece that no other meets, from `start` along a dimension.
fw_value fw_put_piece(fw_graph *graph, fw_value x, fw_value piece, int dim, fw_expr start);

// The same whole, of this shape, as selects between the pieces. Each has elements, provably.
enum { FW_MOST_SELECTED_PIECES = 4 }; // More are slower this way.
fw_value fw_select_pieces(fw_graph *graph, const fw_value *pieces, uint32_t count, fw_dims shape, int dim);

fw_value fw_broadcast(fw_graph *graph, fw_value x, fw_dims shape);
fw_dims fw_broadcast_shape(fw_graph *graph, fw_dims a, fw_dims b);
fw_value fw_reshape(fw_graph *graph, fw_value x, fw_dims shape);
fw_value fw_permute(fw_graph *graph, fw_value x, fw_order order); // Dimension n is x's `order.at[n]`.
fw_value fw_transpose(fw_graph *graph, fw_value x, int first, int second);
fw_value fw_slice(fw_graph *graph, fw_value x, int dim, fw_expr start, fw_expr length);

// The value of which this one is only a reshape, or else itself.
fw_value fw_before_reshape(const fw_graph *graph, fw_value value);

// `combine` is `add`, `mul`, `min` or `max`, on a register type that it accepts. Bit n of `dims` reduces
// dimension n, which stays with size 1.
fw_value fw_reduce(fw_graph *graph, fw_op combine, fw_value x, uint32_t dims);

fw_value fw_pin(fw_graph *graph, fw_value x, fw_dims strides, uint32_t number);

// The same for a tensor that the host only reads, which may be an input or a result as it is.
fw_value fw_expose(fw_graph *graph, fw_value x, fw_dims strides);

fw_value fw_transfer(fw_graph *graph, fw_value x, fw_device device);

#endif
