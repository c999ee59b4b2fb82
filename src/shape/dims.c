#include "shape/dims.h"

#include <string.h>

bool fw_dims_equal(fw_dims a, fw_dims b) {
    return a.rank == b.rank && memcmp(a.at, b.at, (size_t)a.rank * sizeof *a.at) == 0;
}

fw_dims fw_dims_with(fw_dims dims, int position, fw_expr value) {
    dims.at[position] = value;
    return dims;
}

fw_dims fw_dims_remove(fw_dims dims, int position) {
    dims.rank--;
    for (int d = position; d < dims.rank; d++) {
        dims.at[d] = dims.at[d + 1];
    }
    return dims;
}

fw_dims fw_dims_range(fw_dims dims, int begin, int end) {
    fw_dims part = {0};
    for (int d = begin; d < end; d++) {
        part.at[part.rank++] = dims.at[d];
    }
    return part;
}

fw_dims fw_dims_insert(fw_algebra *algebra, fw_dims dims, int position, fw_expr value) {
    if (dims.rank == FW_MAX_RANK) {
        fw_fail(fw_algebra_context(algebra), FW_ERROR_UNSUPPORTED, "it needs more than %d dimensions",
                FW_MAX_RANK);
    }
    for (int d = dims.rank++; d > position; d--) {
        dims.at[d] = dims.at[d - 1];
    }
    return fw_dims_with(dims, position, value);
}

fw_dims fw_dims_append(fw_algebra *algebra, fw_dims dims, fw_expr value) {
    return fw_dims_insert(algebra, dims, dims.rank, value);
}

fw_dims fw_dims_join(fw_algebra *algebra, fw_dims first, fw_dims second) {
    for (int d = 0; d < second.rank; d++) {
        first = fw_dims_append(algebra, first, second.at[d]);
    }
    return first;
}

fw_expr fw_dims_product(fw_algebra *algebra, fw_dims dims) {
    fw_expr product = FW_ONE;
    for (int d = 0; d < dims.rank; d++) {
        product = fw_expr_mul(algebra, product, dims.at[d]);
    }
    return product;
}

bool fw_is_empty(fw_dims shape) {
    for (int d = 0; d < shape.rank; d++) {
        if (shape.at[d] == FW_ZERO) {
            return true;
        }
    }
    return false;
}

fw_dims fw_dims_substitute(fw_algebra *algebra, fw_dims dims, const fw_expr *values, uint32_t count) {
    for (int d = 0; d < dims.rank; d++) {
        dims.at[d] = fw_expr_substitute(algebra, dims.at[d], values, count);
    }
    return dims;
}

uint64_t fw_dims_variables(const fw_algebra *algebra, fw_dims dims) {
    uint64_t variables = 0;
    for (int d = 0; d < dims.rank; d++) {
        variables |= fw_expr_variables(algebra, dims.at[d]);
    }
    return variables;
}

static bool is_variable(const fw_atom *atom, void *number) {
    return atom->kind == FW_ATOM_VARIABLE && atom->number == *(uint32_t *)number;
}

fw_expr fw_variable_extent(const fw_algebra *algebra, fw_dims map, uint32_t number) {
    for (int d = 0; d < map.rank; d++) {
        const fw_atom *variable = fw_expr_find(algebra, map.at[d], is_variable, &number);
        if (variable) {
            return variable->left;
        }
    }
    return FW_ONE;
}

int64_t fw_dims_hint(const fw_algebra *algebra, fw_dims shape) {
    double count = 1;
    for (int d = 0; d < shape.rank; d++) {
        count *= (double)fw_expr_hint(algebra, shape.at[d]);
    }
    return (int64_t)FW_MIN(FW_MAX(count, 0), 0x1p48);
}

fw_order fw_order_by(const int64_t *keys, int rank) {
    fw_order order = fw_row_major();
    for (int d = 1; d < rank; d++) {
        for (int i = d; i > 0 && keys[order.at[i - 1]] < keys[d]; i--) {
            order.at[i] = order.at[i - 1];
            order.at[i - 1] = (uint8_t)d;
        }
    }
    return order;
}

fw_dims fw_dims_index(fw_algebra *algebra, fw_dims shape) {
    for (int d = 0; d < shape.rank; d++) {
        shape.at[d] = fw_expr_variable(algebra, (uint32_t)d, shape.at[d]);
    }
    return shape;
}

fw_order fw_row_major(void) {
    fw_order order;
    for (int d = 0; d < FW_MAX_RANK; d++) {
        order.at[d] = (uint8_t)d;
    }
    return order;
}

fw_dims fw_dense_strides(fw_algebra *algebra, fw_dims shape, fw_order order) {
    fw_dims strides = {.rank = shape.rank};
    fw_expr stride = FW_ONE;
    for (int i = shape.rank; i-- > 0;) {
        strides.at[order.at[i]] = stride;
        stride = fw_expr_mul(algebra, stride, shape.at[order.at[i]]);
    }
    return strides;
}

bool fw_is_dense(fw_algebra *algebra, fw_dims shape, fw_dims strides, fw_order *order) {
    *order = fw_row_major();
    if (fw_is_empty(shape)) {
        return true;
    }
    int ones = 0;
    for (int d = 0; d < shape.rank; d++) {
        if (shape.at[d] == FW_ONE) {
            order->at[ones++] = (uint8_t)d;
        }
    }
    // PyTorch counts a size that may be 0 as at least 1, which only matters to a tensor with no elements.
    fw_expr exact = FW_ONE;
    fw_expr padded = FW_ONE;
    uint32_t placed = 0;
    for (int i = shape.rank; i-- > ones;) {
        int d = shape.rank - 1;
        while (d >= 0 && (placed >> d & 1 || shape.at[d] == FW_ONE ||
                          (strides.at[d] != exact && strides.at[d] != padded))) {
            d--;
        }
        if (d < 0) {
            *order = fw_row_major();
            return false;
        }
        placed |= 1U << d;
        order->at[i] = (uint8_t)d;
        exact = fw_expr_mul(algebra, exact, shape.at[d]);
        padded = fw_expr_mul(algebra, strides.at[d], fw_expr_max(algebra, shape.at[d], FW_ONE));
    }
    return true;
}

fw_expr fw_span(fw_algebra *algebra, fw_dims shape, fw_dims strides) {
    fw_expr span = FW_ONE;
    fw_expr has_elements = FW_ONE;
    for (int d = 0; d < shape.rank; d++) {
        fw_expr last = fw_expr_offset(algebra, shape.at[d], -1);
        span = fw_expr_add(algebra, span, fw_expr_mul(algebra, last, strides.at[d]));
        has_elements = fw_expr_min(algebra, has_elements, shape.at[d]);
    }
    return fw_expr_mul(algebra, span, has_elements);
}

fw_expr fw_address(fw_algebra *algebra, fw_dims index, fw_dims strides) {
    fw_expr address = FW_ZERO;
    for (int d = 0; d < index.rank; d++) {
        address = fw_expr_add(algebra, address, fw_expr_mul(algebra, index.at[d], strides.at[d]));
    }
    return fw_expr_rejoin(algebra, address);
}

fw_dims fw_locate(fw_algebra *algebra, fw_expr position, fw_dims shape, fw_dims strides, fw_order order) {
    fw_dims index = {.rank = shape.rank};
    for (int i = 0; i < shape.rank && !fw_is_empty(shape); i++) {
        int d = order.at[i];
        if (shape.at[d] != FW_ONE) {
            index.at[d] = fw_expr_div(algebra, position, strides.at[d]);
            position = fw_expr_mod(algebra, position, strides.at[d]);
        }
    }
    return index;
}

fw_dims fw_unflatten(fw_algebra *algebra, fw_expr position, fw_dims shape, fw_order order) {
    return fw_locate(algebra, position, shape, fw_dense_strides(algebra, shape, order), order);
}

void fw_dims_print(fw_text *text, const fw_algebra *algebra, fw_dims dims) {
    fw_print(text, "[");
    for (int d = 0; d < dims.rank; d++) {
        fw_print(text, "%s", d ? ", " : "");
        fw_expr_print(text, algebra, dims.at[d]);
    }
    fw_print(text, "]");
}
