#include "base/file.h"

static void unmap(void *resource) {
    fw_unmap_whole_file(*(const fw_bytes *)resource);
}

fw_bytes fw_map_file(fw_context *context, const char *path) {
    fw_bytes *mapped = FW_NEW(context, fw_bytes, 1);
    const char *problem = fw_map_whole_file(path, mapped);
    if (problem) {
        fw_fail(context, FW_ERROR_FILE, "it cannot be read: %s", problem);
    }
    if (mapped->count) {
        fw_defer(context, unmap, mapped);
    }
    return *mapped;
}

void fw_replace_file(fw_context *context, const char *path, const fw_bytes *pieces, size_t count) {
    const char *problem = fw_write_whole_file(path, pieces, count);
    if (problem) {
        fw_fail(context, FW_ERROR_FILE, "%s cannot be written: %s", path, problem);
    }
}
