// One expression for each dimension: a shape, its strides, or an index into it.
#ifndef FW_SHAPE_DIMS_H
#define FW_SHAPE_DIMS_H

#include "shape/expr.h"

enum { FW_MAX_RANK = 16 };

typedef struct {
    int rank;
    fw_expr at[FW_MAX_RANK];
} fw_dims;

// The dimensions of a tensor from outermost in memory to innermost.
typedef struct {
    uint8_t at[FW_MAX_RANK];
} fw_order;

#define FW_DIMS(...) ((fw_dims){sizeof((fw_expr[]){__VA_ARGS__}) / sizeof(fw_expr), {__VA_ARGS__}})
#define FW_SCALAR_SHAPE ((fw_dims){0})

bool fw_dims_equal(fw_dims a, fw_dims b);
fw_dims fw_dims_with(fw_dims dims, int position, fw_expr value);
fw_dims fw_dims_remove(fw_dims dims, int position);
fw_dims fw_dims_range(fw_dims dims, int begin, int end);

// These fail with FW_ERROR_UNSUPPORTED past FW_MAX_RANK.
fw_dims fw_dims_insert(fw_algebra *algebra, fw_dims dims, int position, fw_expr value);
fw_dims fw_dims_append(fw_algebra *algebra, fw_dims dims, fw_expr value);
fw_dims fw_dims_join(fw_algebra *algebra, fw_dims first, fw_dims second);

fw_expr fw_dims_product(fw_algebra *algebra, fw_dims dims);
int64_t fw_dims_hint(const fw_algebra *algebra, fw_dims shape); // Of the product.
bool fw_is_empty(fw_dims shape);                                // Whether a size is the constant 0.
uint64_t fw_dims_variables(const fw_algebra *algebra, fw_dims dims);
fw_expr fw_variable_extent(const fw_algebra *algebra, fw_dims map, uint32_t number); // 1 if it is absent.
fw_dims fw_dims_substitute(fw_algebra *algebra, fw_dims dims, const fw_expr *values, uint32_t count);

// The general index into a shape: variable n ranges over dimension n.
fw_dims fw_dims_index(fw_algebra *algebra, fw_dims shape);

fw_order fw_row_major(void);
fw_order fw_order_by(const int64_t *keys, int rank); // Largest first, and ties in row-major order.
fw_dims fw_dense_strides(fw_algebra *algebra, fw_dims shape, fw_order order);

// Whether the strides provably cover one block of memory without gaps or overlap, and in which order.
bool fw_is_dense(fw_algebra *algebra, fw_dims shape, fw_dims strides, fw_order *order);

// The number of elements from the first of a strided tensor to its last.
fw_expr fw_span(fw_algebra *algebra, fw_dims shape, fw_dims strides);

fw_expr fw_address(fw_algebra *algebra, fw_dims index, fw_dims strides);

// The index of the element at `position` in a dense tensor, given its strides or not.
fw_dims fw_locate(fw_algebra *algebra, fw_expr position, fw_dims shape, fw_dims strides, fw_order order);
fw_dims fw_unflatten(fw_algebra *algebra, fw_expr position, fw_dims shape, fw_order order);

void fw_dims_print(fw_text *text, const fw_algebra *algebra, fw_dims dims); // As in `[s0, 64]`.

#endif
