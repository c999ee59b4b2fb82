// A hash map from bytes to 32-bit ids, in a context's arena. A zeroed map is empty.
#ifndef FW_BASE_MAP_H
#define FW_BASE_MAP_H

#include "base/context.h"

typedef struct {
    struct fw_map_entry **slots;
    uint32_t count, capacity;
} fw_map;

uint64_t fw_hash(const void *bytes, size_t size);

// The id stored under a key, or FW_NONE. A key must have no padding bytes.
uint32_t fw_map_find(const fw_map *map, const void *key, size_t size);

// Where a key's id is stored: FW_NONE for a new key, which is copied. The address never changes.
uint32_t *fw_map_slot(fw_context *context, fw_map *map, const void *key, size_t size);

#endif
