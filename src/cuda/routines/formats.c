#include "cuda/routines/formats.h"

#include "graph/formats.h"

extern const char fw_formats_source[];

static void print_field(fw_text *text, const char *name, fw_bit_field field) {
    fw_print(text, "struct %s { enum { OFFSET = %d, BITS = %d, WIDTH = %d }; };\n", name, field.offset,
             field.bits, FW_MAX(field.width, 1));
}

static void print_integers(fw_text *text, const char *name, const fw_packed_integers *integers) {
    fw_print(text, "struct %s {\nenum { BIAS = %d, FLIP = %d };\n", name, integers->bias, integers->flip);
    print_field(text, "low", integers->low);
    print_field(text, "high", integers->high);
    fw_print(text, "};\n");
}

// A is the type of the arithmetic, and S that of the scales.
const char *fw_cuda_format_source(fw_context *context, uint32_t flags, const fw_array *parts, uint32_t count,
                                  int64_t group, int64_t columns) {
    if (!fw_format_in(flags)) {
        return "";
    }
    const fw_block_format *format = &fw_block_formats[fw_format_in(flags)];
    fw_text text = {.context = context};
    fw_print(&text, "typedef %s A;\ntypedef %s S;\n", fw_dtype_name(fw_arithmetic_in(flags)),
             fw_dtype_name(count > 1 ? parts[1].dtype : FW_F16));
    fw_print(&text,
             "enum { BLOCK_ELEMENTS = %d, BLOCK_BYTES = %d, SCALE_AT = %d, MINIMUM_AT = %d, GROUP = %d, "
             "WEIGHT_COLUMNS = %d,\nHAS_SCALES = %d, ZERO_BYTES = %d, HAS_SIX_BITS = %d, IS_E4M3 = %d, "
             "IS_TILED = %d };\n",
             format->elements, format->bytes, format->scale_at, format->minimum_at, (int)group, (int)columns,
             count > 1, count > 2 ? fw_dtype_bytes(parts[2].dtype) : 0, format->kind == FW_SIX_BIT_GROUPS,
             format->kind == FW_PLAIN_E4M3, format->kind == FW_TILED_INTEGERS);
    print_integers(&text, "code_format", &format->codes);
    print_integers(&text, "multiplier_format", &format->multipliers);
    fw_print(&text, "%s", fw_formats_source);
    return fw_text_string(&text);
}
