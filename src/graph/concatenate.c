// Concatenation as a chain of pointwise selects between views of the pieces. It needs no memory of its own,
// and so fuses with whatever reads it.
#include "graph/build.h"

// Pieces of one length are read at the same place, so that a loop over it needs no clamp. Otherwise 1.
static fw_expr common_length(const fw_graph *graph, const fw_value *pieces, uint32_t count, int dim) {
    fw_expr length = fw_shape_of(graph, pieces[0]).at[dim];
    for (uint32_t n = 1; n < count; n++) {
        length = fw_shape_of(graph, pieces[n]).at[dim] == length ? length : FW_ONE;
    }
    return length;
}

fw_value fw_select_pieces(fw_graph *graph, const fw_value *pieces, uint32_t count, fw_dims shape, int dim) {
    fw_algebra *algebra = graph->algebra;
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr run = common_length(graph, pieces, count, dim);
    fw_expr start = FW_ZERO;
    fw_value joined = FW_NONE;
    for (uint32_t n = 0; n < count; n++) {
        fw_expr length = fw_shape_of(graph, pieces[n]).at[dim];
        fw_expr place = fw_expr_sub(algebra, fw_expr_div(algebra, index.at[dim], run),
                                    fw_expr_exact_div(algebra, start, run));
        fw_expr within = run == length ? fw_expr_mod(algebra, index.at[dim], run)
                                       : fw_expr_min(algebra, fw_expr_max(algebra, place, FW_ZERO),
                                                     fw_expr_offset(algebra, length, -1));
        fw_value piece = fw_view(graph, pieces[n], shape, fw_dims_with(index, dim, within));
        if (n) {
            fw_value places = fw_iota(graph, fw_node_of(graph, piece)->device, shape, place);
            fw_value is_earlier = fw_binary(graph, FW_OP_LT, places, fw_integer(graph, places, 0));
            piece = fw_select(graph, is_earlier, joined, piece);
        }
        joined = piece;
        start = fw_expr_add(algebra, start, length);
    }
    return joined;
}
