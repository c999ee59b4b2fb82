#include "sample.h"

#include "check.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

fw_scalar draw_ordinary(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)input;
    (void)position;
    if (fw_is_float(dtype)) {
        return (fw_scalar){.real = random_real(random, -2, 2)};
    }
    return (fw_scalar){.integer =
                           dtype == FW_BOOL ? random_between(random, 0, 1) : random_between(random, -9, 9)};
}

fw_scalar draw_extreme(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    static const double reals[] = {NAN, INFINITY, -INFINITY, 0.0, -0.0, 1, -1, 0.5, -2.5, 3e9, -1e20, 1e-30};
    static const int64_t integers[] = {0,        1,         -1,        31,        32,        63,       64,
                                       INT8_MIN, INT16_MIN, INT32_MIN, INT32_MAX, INT64_MIN, INT64_MAX};
    if (dtype == FW_BOOL || random_between(random, 0, 1)) {
        return draw_ordinary(random, dtype, input, position);
    }
    if (fw_is_float(dtype)) {
        return (fw_scalar){.real = reals[random_bits(random) % FW_COUNT(reals)]};
    }
    return (fw_scalar){.integer = integers[random_bits(random) % FW_COUNT(integers)]};
}

fw_layout layout_of(const fw_graph *graph, fw_value value, fw_dims strides, const int64_t *symbols) {
    const fw_node *node = fw_node_of(graph, value);
    fw_layout layout = {.dtype = node->dtype, .device = node->device, .rank = node->shape.rank};
    for (int dim = 0; dim < layout.rank; dim++) {
        layout.sizes[dim] = fw_expr_evaluate(graph->algebra, node->shape.at[dim], symbols, NULL);
        layout.strides[dim] = fw_expr_evaluate(graph->algebra, strides.at[dim], symbols, NULL);
    }
    return layout;
}

int64_t layout_count(const fw_layout *layout) {
    int64_t count = 1;
    for (int dim = 0; dim < layout->rank; dim++) {
        count *= layout->sizes[dim];
    }
    return count;
}

int64_t layout_address(const fw_layout *layout, int64_t position) {
    int64_t address = layout->offset;
    for (int dim = layout->rank - 1; dim >= 0; dim--) {
        address += position % layout->sizes[dim] * layout->strides[dim];
        position /= layout->sizes[dim];
    }
    return address;
}

size_t layout_bytes(const fw_layout *layout) {
    int64_t count = layout_count(layout);
    return count ? (size_t)(layout_address(layout, count - 1) + 1) * fw_dtype_bytes(layout->dtype) : 0;
}

fw_dense gather_dense(fw_context *context, const fw_layout *layout, const void *memory) {
    fw_dense dense = {.dtype = layout->dtype, .rank = layout->rank, .count = layout_count(layout)};
    int width = fw_dtype_bytes(layout->dtype);
    memcpy(dense.sizes, layout->sizes, sizeof dense.sizes);
    dense.data = fw_allocate(context, dense.count, width);
    for (int64_t i = 0; i < dense.count; i++) {
        memcpy((char *)dense.data + i * width, (const char *)memory + layout_address(layout, i) * width,
               width);
    }
    return dense;
}

sample sample_inputs(const fw_graph *graph, const int64_t *symbols, uint64_t seed, sample_draw *draw) {
    fw_context *context = graph->context;
    const fw_algebra *algebra = graph->algebra;
    uint32_t count = graph->inputs.count;
    sample inputs = {FW_NEW(context, int64_t, fw_symbol_count(algebra)), FW_NEW(context, fw_layout, count),
                     FW_NEW(context, void *, count), FW_NEW(context, const void *, count)};
    for (uint32_t n = 0; n < fw_symbol_count(algebra); n++) {
        inputs.symbols[n] = symbols ? symbols[n] : fw_expr_hint(algebra, fw_symbol_expr(algebra, n));
    }
    draw = draw ? draw : draw_ordinary;
    for (uint32_t n = 0; n < count; n++) {
        fw_value value = graph->inputs.at[n].value;
        if (value == FW_NONE) {
            continue;
        }
        fw_layout layout = layout_of(graph, value, fw_node_of(graph, value)->strides, inputs.symbols);
        int64_t span = (int64_t)layout_bytes(&layout) / fw_dtype_bytes(layout.dtype);
        inputs.layouts[n] = layout;
        inputs.memories[n] = fw_allocate(context, layout_bytes(&layout), 1);
        for (int64_t i = 0; i < span; i++) {
            fw_scalar_store(layout.dtype, inputs.memories[n], i, draw(&seed, layout.dtype, n, i));
        }
        inputs.elements[n] = gather_dense(context, &layout, inputs.memories[n]).data;
    }
    return inputs;
}

static bool reals_match(fw_dtype dtype, double actual, double expected, double tolerance) {
    static const double of_type[] = {[FW_F16] = 4e-3, [FW_BF16] = 3e-2, [FW_F32] = 2e-5, [FW_F64] = 1e-12};
    if (isnan(expected)) {
        return isnan(actual);
    }
    if (tolerance < 0 || isinf(expected)) {
        return actual == expected && !signbit(actual) == !signbit(expected);
    }
    return fabs(actual - expected) <= (tolerance > 0 ? tolerance : of_type[dtype]) * fmax(1, fabs(expected));
}

const char *dense_difference(fw_context *context, const fw_dense *actual, const fw_dense *expected,
                             double tolerance) {
    fw_dtype dtype = expected->dtype;
    if (actual->dtype != dtype) {
        return fw_format(context, "the type is %s, not %s", fw_dtype_name(actual->dtype),
                         fw_dtype_name(dtype));
    }
    if (actual->rank != expected->rank ||
        memcmp(actual->sizes, expected->sizes, expected->rank * sizeof(int64_t)) != 0) {
        return "the shape differs";
    }
    for (int64_t i = 0; i < expected->count; i++) {
        fw_scalar got = fw_scalar_load(dtype, actual->data, i);
        fw_scalar wanted = fw_scalar_load(dtype, expected->data, i);
        if (fw_is_float(dtype) && !reals_match(dtype, got.real, wanted.real, tolerance)) {
            return fw_format(context, "element %" PRId64 " is %.17g, not %.17g", i, got.real, wanted.real);
        }
        // A bool that is neither 0 nor 1 would load as true.
        int width = fw_dtype_bytes(dtype);
        if (!fw_is_float(dtype) &&
            memcmp((char *)actual->data + i * width, (char *)expected->data + i * width, width) != 0) {
            return fw_format(context, "element %" PRId64 " is %" PRId64 ", not the bytes of %" PRId64, i,
                             got.integer, wanted.integer);
        }
    }
    return NULL;
}
