#include "cpu/executable.h"

static void unmap(void *resource) {
    fw_unmap_code(resource);
}

const uint8_t *fw_executable_copy(fw_context *context, fw_bytes code, fw_function_entry *functions,
                                  uint32_t function_count) {
    fw_code_pages *pages = FW_NEW(context, fw_code_pages, 1);
    *pages = (fw_code_pages){NULL, code.count, functions, function_count};
    fw_status status = fw_map_code(pages, code.at);
    if (status == FW_ERROR_MEMORY) {
        fw_fail(context, status, "out of memory for machine code");
    }
    if (status) {
        fw_fail(context, status, "this system denies executable memory");
    }
    fw_defer(context, unmap, pages);
    return pages->start;
}
