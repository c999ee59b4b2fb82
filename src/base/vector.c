#include "base/vector.h"

#include <string.h>

void *fw_vector_reserve(fw_context *context, void *items, uint32_t count, uint32_t *capacity, size_t wanted,
                        size_t size) {
    if (wanted <= *capacity) {
        return items;
    }
    if (wanted > UINT32_MAX / 4) {
        fw_fail(context, FW_ERROR_LIMIT, "a table of %zu entries is too large", wanted);
    }
    size_t grown = FW_MAX(FW_MAX(wanted, 4), 2 * (size_t)*capacity);
    void *storage = fw_allocate(context, grown, size);
    *capacity = (uint32_t)grown;
    return count ? memcpy(storage, items, count * size) : storage;
}

uint32_t *fw_ids_none(fw_context *context, size_t count) {
    return memset(FW_NEW(context, uint32_t, count), 0xff, count * sizeof(uint32_t));
}

uint32_t fw_ids_find(const fw_ids *ids, uint32_t id) {
    for (uint32_t i = 0; i < ids->count; i++) {
        if (ids->at[i] == id) {
            return i;
        }
    }
    return FW_NONE;
}

uint32_t fw_ids_include(fw_context *context, fw_ids *ids, uint32_t id) {
    uint32_t position = fw_ids_find(ids, id);
    if (position != FW_NONE) {
        return position;
    }
    FW_PUSH(context, *ids, id);
    return ids->count - 1;
}
