// The text form of a graph. It parses back, so a pass is tested from a few lines:
//
//     symbol s0 >= 2 hint 8                    # Symbols are numbered in order.
//     x = input 0 : f32[s0, 4] strides [4, 1]
//     bind s0 = size(x, 0)
//     two = constant 2 : f32[s0, 4]
//     y = mul(x, two)                          # The type may be left out where it is the last operand's.
//     t = view(y) [i1, i0] : f32[4, s0]
//     r = reduce add(t) over [1] : f32[4, 1]
//     p = pin(r)
//     output p
//
// Each statement takes one line. Parts in braces are optional, and a type is `f32[2, s0]{@cuda0}`.
//
//     symbol sN {>= LOWER | any} {hint N}      The defaults are 0, and the larger of LOWER and 8.
//     argument {N} {ROLE}                      An integer input. ROLE is `tangent` or `saved`.
//     bind sN = value(x) | size(x, DIM) | stride(x, DIM) {of CALL}
//     output x {window [SIZES] [STRIDES] OFFSET} | output size EXPR | output none
//     update N = x {strides [..]}
//
//     x = input N {ROLE} : TYPE {strides [..]}                Strides are row-major unless given.
//     x = constant VALUE : TYPE
//     x = undefined : TYPE
//     x = parameter : TYPE
//     x = iota [EXPR] : TYPE
//     x = POINTWISE(a, ..) {: TYPE}
//     x = cast(a) {loose} : TYPE
//     x = check(ok, a) fault N {: TYPE}
//     x = view(a, indices..) [MAP] {within [EXTENTS]} : TYPE
//     x = scatter {COMBINE}(a, v, indices..) [MAP] {within [EXTENTS]} {piece} {: TYPE}
//     x = reduce COMBINE(a) over [DIMS] : TYPE
//     x = segments COMBINE(a, begin, end) : TYPE
//     x = pin(a) {number N} {: TYPE} {strides [..]}
//     x = transfer(a) : TYPE
//     x = ROUTINE {COMBINE}(a, ..) ATTRIBUTES {: TYPE}        As the top of routines/ROUTINE.c shows.
//     x = call(a {window ..} {becomes RESULT}, ..) id N {results N} {sizes [..]} {effects} {backward} {guard}
//     x = result(call) {number N} : TYPE {strides [..]}
//
// In a map, `i0` is the index and `j0` an index operand, which is below the first of the EXTENTS. A `bind`
// reads an input or a result by name, or by number: an input's, or with `of` that of a result of the call.
// A node may end with `from "OPERATOR" "SOURCE"`. The printer names node N `vN`.
//
// Exported models hold this form, so whatever src/artifact accepts of it must keep its meaning.
#ifndef FW_GRAPH_TEXT_H
#define FW_GRAPH_TEXT_H

#include "graph/graph.h"

void fw_graph_print(fw_text *text, const fw_graph *graph);

// Builds the nodes as written, with a new algebra, and does not verify them. Fails with FW_ERROR_INVALID,
// naming the line.
fw_graph *fw_graph_parse(fw_context *context, const char *source);

#endif
