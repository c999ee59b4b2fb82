#include "cpu/executable.h"

#include <string.h>
#include <sys/mman.h>

typedef struct {
    void *start;
    size_t bytes;
} mapping;

static void unmap(void *resource) {
    const mapping *pages = resource;
    munmap(pages->start, pages->bytes);
}

const uint8_t *fw_executable_copy(fw_context *context, const uint8_t *bytes, size_t count) {
    mapping *pages = FW_NEW(context, mapping, 1);
    *pages = (mapping){mmap(NULL, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), count};
    if (pages->start == MAP_FAILED) {
        fw_fail(context, FW_ERROR_MEMORY, "out of memory for machine code");
    }
    fw_defer(context, unmap, pages);
    memcpy(pages->start, bytes, count);
    if (mprotect(pages->start, count, PROT_READ | PROT_EXEC) != 0) {
        fw_fail(context, FW_ERROR_UNAVAILABLE, "this system denies executable memory");
    }
    __builtin___clear_cache(pages->start, (char *)pages->start + count);
    return pages->start;
}
