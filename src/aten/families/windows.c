// Sliding windows are a view of the image with more dimensions. An index that would fall in the padding is
// clamped, and a mask tells which elements are really inside. Adding windows back is a scatter with the same
// map.
#include "aten/families/windows.h"

fw_dims fw_same_dims(int rank, fw_expr value) {
    fw_dims dims = {.rank = rank};
    for (int dim = 0; dim < rank; dim++) {
        dims.at[dim] = value;
    }
    return dims;
}

fw_dims fw_arg_per_dim(fw_lowering *l, uint32_t position, int rank, fw_dims otherwise) {
    fw_dims given = fw_arg_sizes(l, position);
    if (given.rank == 0) {
        return otherwise;
    }
    return given.rank == 1 ? fw_same_dims(rank, given.at[0]) : given;
}

fw_windows fw_slide(fw_lowering *l, const fw_sliding *sliding) {
    fw_algebra *algebra = l->algebra;
    int rank = sliding->kernel.rank;
    int lead = sliding->image.rank - rank;
    fw_windows windows = {
        .is_inside = fw_constant(l->graph, FW_BOOL, l->device, FW_SCALAR_SHAPE, (fw_scalar){.integer = 1})};
    windows.shape =
        fw_dims_join(algebra, fw_dims_join(algebra, fw_dims_range(sliding->image, 0, lead), sliding->steps),
                     sliding->kernel);
    fw_dims index = fw_dims_index(algebra, windows.shape);
    windows.map = fw_dims_range(index, 0, sliding->image.rank);
    for (int n = 0; n < rank; n++) {
        fw_expr step = index.at[lead + n];
        fw_expr place = index.at[lead + rank + n];
        fw_expr size = sliding->image.at[lead + n];
        fw_expr end = size;
        if (sliding->is_adaptive) {
            fw_expr passed = fw_expr_mul(algebra, step, size);
            place = fw_expr_add(algebra, place, fw_expr_div(algebra, passed, sliding->steps.at[n]));
            end = fw_expr_ceil_div(algebra, fw_expr_add(algebra, passed, size), sliding->steps.at[n]);
        } else {
            place = fw_expr_add(algebra, fw_expr_mul(algebra, place, sliding->dilation.at[n]),
                                fw_expr_mul(algebra, step, sliding->stride.at[n]));
            place = fw_expr_sub(algebra, place, sliding->padding.at[n]);
        }
        windows.is_inside = both(l, windows.is_inside, fw_is_within(l, windows.shape, place, end));
        windows.map.at[lead + n] = fw_clamp_index(l, place, size);
    }
    return windows;
}

uint32_t fw_window_dims(const fw_sliding *sliding) {
    return all_dims(sliding->kernel.rank) << sliding->image.rank;
}

fw_value fw_unfold(fw_lowering *l, const fw_windows *windows, fw_value x, fw_value fill) {
    if (fw_is_empty(shape_of(l, x))) {
        return fw_broadcast(l->graph, fill, windows->shape);
    }
    return where(l, windows->is_inside, fw_view(l->graph, x, windows->shape, windows->map), fill);
}

fw_value fw_fold(fw_lowering *l, const fw_windows *windows, fw_value values, fw_dims image) {
    values = fw_broadcast(l->graph, zero_unless(l, windows->is_inside, values), windows->shape);
    return fw_scatter(l->graph, FW_OP_ADD, fw_zeros(l, values, image), values, windows->map, NULL, 0);
}
