// Open addressing with linear probing, at most half full. The table holds pointers to entries, so growing it
// moves no entry.
#include "base/map.h"

#include <string.h>

typedef struct fw_map_entry {
    uint32_t hash, size, id;
    unsigned char key[];
} entry;

uint64_t fw_hash(const void *bytes, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, FW_MIN(sizeof word, size - at));
        hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 29;
    }
    hash *= 0xbf58476d1ce4e5b9U;
    return hash ^ (hash >> 32);
}

static entry **probe(const fw_map *map, uint32_t hash, const void *key, size_t size) {
    for (uint32_t at = hash;; at++) {
        entry **slot = &map->slots[at & (map->capacity - 1)];
        if (!*slot ||
            ((*slot)->hash == hash && (*slot)->size == size && (!size || !memcmp((*slot)->key, key, size)))) {
            return slot;
        }
    }
}

uint32_t fw_map_find(const fw_map *map, const void *key, size_t size) {
    const entry *found = map->count ? *probe(map, (uint32_t)fw_hash(key, size), key, size) : NULL;
    return found ? found->id : FW_NONE;
}

static void grow(fw_context *context, fw_map *map) {
    fw_map grown = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
    grown.slots = FW_NEW(context, entry *, grown.capacity);
    for (uint32_t i = 0; i < map->capacity; i++) {
        entry *moved = map->slots[i];
        if (moved) {
            *probe(&grown, moved->hash, moved->key, moved->size) = moved;
        }
    }
    *map = grown;
}

uint32_t *fw_map_slot(fw_context *context, fw_map *map, const void *key, size_t size) {
    if (2 * map->count >= map->capacity) {
        grow(context, map);
    }
    uint32_t hash = (uint32_t)fw_hash(key, size);
    entry **slot = probe(map, hash, key, size);
    if (!*slot) {
        entry *fresh = fw_allocate(context, 1, sizeof(entry) + size);
        fresh->hash = hash;
        fresh->size = (uint32_t)size;
        fresh->id = FW_NONE;
        if (size) {
            memcpy(fresh->key, key, size);
        }
        *slot = fresh;
        map->count++;
    }
    return &(*slot)->id;
}
