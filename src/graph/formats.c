#include "graph/formats.h"

const fw_block_format fw_block_formats[FW_FORMAT_COUNT] = {
#define X(name, ...) [FW_FORMAT_##name] = {__VA_ARGS__},
    FW_BLOCK_FORMATS(X)
#undef X
};

const char *const fw_format_names[FW_FORMAT_COUNT] = {
#define X(name, ...) [FW_FORMAT_##name] = #name,
    FW_BLOCK_FORMATS(X)
#undef X
};
