// Reading a call's arguments, and PyTorch's type promotion.
#include "aten/lower.h"

#include <string.h>

static const fw_arg *require(fw_lowering *l, const fw_arg *arg, bool is_right) {
    if (!is_right) {
        fw_decline(l, "an argument is of a kind that its lowering does not take");
    }
    return arg;
}

const fw_arg *fw_arg_at(const fw_lowering *l, uint32_t position) {
    static const fw_arg none = {.kind = FW_ARG_NONE};
    return position < l->arg_count ? &l->args[position] : &none;
}

bool fw_arg_given(const fw_lowering *l, uint32_t position) {
    return fw_arg_at(l, position)->kind != FW_ARG_NONE;
}

static int64_t item_int(fw_lowering *l, const fw_arg *item) {
    return require(l, item, item->kind == FW_ARG_INT || item->kind == FW_ARG_BOOL)->integer;
}

int64_t fw_arg_int(fw_lowering *l, uint32_t position) {
    return item_int(l, fw_arg_at(l, position));
}

bool fw_arg_bool(fw_lowering *l, uint32_t position) {
    return fw_arg_given(l, position) && fw_arg_int(l, position);
}

double fw_arg_real(fw_lowering *l, uint32_t position) {
    const fw_arg *arg = fw_arg_at(l, position);
    return arg->kind == FW_ARG_FLOAT ? arg->real : (double)item_int(l, arg);
}

fw_expr fw_item_size(fw_lowering *l, const fw_arg *item) {
    return item->kind == FW_ARG_SIZE ? item->size : fw_expr_int(l->algebra, item_int(l, item));
}

fw_expr fw_arg_size(fw_lowering *l, uint32_t position) {
    return fw_item_size(l, fw_arg_at(l, position));
}

fw_dims fw_arg_sizes(fw_lowering *l, uint32_t position) {
    const fw_arg *list = fw_arg_at(l, position);
    if (list->kind != FW_ARG_LIST) {
        return FW_DIMS(fw_item_size(l, list));
    }
    fw_dims sizes = {0};
    for (uint32_t n = 0; n < list->count; n++) {
        sizes = fw_dims_append(l->algebra, sizes, fw_item_size(l, &list->items[n]));
    }
    return sizes;
}

bool fw_arg_is_text(const fw_lowering *l, uint32_t position, const char *text) {
    const fw_arg *arg = fw_arg_at(l, position);
    return arg->kind == FW_ARG_TEXT && strcmp(arg->text, text) == 0;
}

int fw_item_dim(fw_lowering *l, const fw_arg *item, int rank) {
    int64_t dim = item_int(l, item);
    rank = FW_MAX(rank, 1);
    require(l, item, dim >= -rank && dim < rank);
    return (int)(dim < 0 ? dim + rank : dim);
}

int fw_arg_dim(fw_lowering *l, uint32_t position, int rank) {
    return fw_item_dim(l, fw_arg_at(l, position), rank);
}

uint32_t fw_arg_dim_bits(fw_lowering *l, uint32_t position, int rank) {
    const fw_arg *arg = fw_arg_at(l, position);
    uint32_t all = (1U << rank) - 1;
    uint32_t bits =
        arg->kind == FW_ARG_NONE || arg->kind == FW_ARG_LIST ? 0 : 1U << fw_item_dim(l, arg, rank);
    for (uint32_t n = 0; arg->kind == FW_ARG_LIST && n < arg->count; n++) {
        bits |= 1U << fw_item_dim(l, &arg->items[n], rank);
    }
    return bits ? bits & all : all;
}

const fw_meta *fw_arg_meta(fw_lowering *l, uint32_t position) {
    const fw_arg *arg = fw_arg_at(l, position);
    return fw_tensor_meta(l->trace, require(l, arg, arg->kind == FW_ARG_TENSOR)->tensor);
}

fw_value fw_item_tensor(fw_lowering *l, const fw_arg *item) {
    return fw_transfer(
        l->graph, fw_tensor_read(l->trace, require(l, item, item->kind == FW_ARG_TENSOR)->tensor), l->device);
}

fw_value fw_arg_tensor(fw_lowering *l, uint32_t position) {
    return fw_item_tensor(l, fw_arg_at(l, position));
}

fw_value fw_arg_wide(fw_lowering *l, uint32_t position) {
    return fw_widen(l->graph, fw_arg_tensor(l, position));
}

fw_value fw_item_as(fw_lowering *l, const fw_arg *item, fw_dtype dtype) {
    fw_value value;
    bool is_number = item->kind != FW_ARG_TENSOR || fw_tensor_meta(l->trace, item->tensor)->is_number;
    if (item->kind == FW_ARG_TENSOR) {
        value = fw_item_tensor(l, item);
    } else if (item->kind == FW_ARG_FLOAT) {
        value = fw_constant(l->graph, FW_F64, l->device, FW_SCALAR_SHAPE, (fw_scalar){.real = item->real});
    } else {
        value = fw_iota(l->graph, l->device, FW_SCALAR_SHAPE, fw_item_size(l, item));
    }
    return fw_widen(l->graph, fw_cast(l->graph, value, is_number && fw_is_half(dtype) ? FW_F32 : dtype));
}

fw_value fw_arg_as(fw_lowering *l, uint32_t position, fw_dtype dtype) {
    return fw_item_as(l, fw_arg_at(l, position), dtype);
}

static int category_of(fw_dtype dtype) {
    return fw_is_float(dtype) ? 2 : dtype != FW_BOOL;
}

// The higher category wins, and then the wider type. Of two that are as wide, neither holds the other.
fw_dtype fw_promote(fw_dtype a, fw_dtype b) {
    if (category_of(a) != category_of(b)) {
        return category_of(a) > category_of(b) ? a : b;
    }
    if (a == b || fw_dtype_bytes(a) != fw_dtype_bytes(b)) {
        return fw_dtype_bytes(a) > fw_dtype_bytes(b) ? a : b;
    }
    return fw_is_float(a) ? FW_F32 : FW_I16;
}

// Tensors with dimensions decide first, then those without, then numbers. A later class only counts if it is
// of a higher category.
fw_dtype fw_common_dtype(fw_lowering *l, uint32_t count) {
    fw_dtype classes[3] = {FW_BOOL, FW_BOOL, FW_BOOL};
    for (uint32_t n = 0; n < count; n++) {
        const fw_arg *arg = fw_arg_at(l, n);
        const fw_meta *meta = arg->kind == FW_ARG_TENSOR ? fw_arg_meta(l, n) : NULL;
        int tier = !meta || meta->is_number ? 2 : meta->sizes.rank == 0;
        fw_dtype dtype = arg->kind == FW_ARG_BOOL ? FW_BOOL : FW_I64;
        dtype = meta ? meta->dtype : dtype;
        if (tier == 2 && (arg->kind == FW_ARG_FLOAT || fw_is_float(dtype))) {
            dtype = l->options->default_float;
        }
        classes[tier] = fw_promote(classes[tier], dtype);
    }
    fw_dtype common = classes[0];
    for (int tier = 1; tier < 3; tier++) {
        common = category_of(classes[tier]) > category_of(common) ? classes[tier] : common;
    }
    return common;
}
