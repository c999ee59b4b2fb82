// Growable arrays in a context's arena. A zeroed vector is empty.
//
// Growing leaves the old storage in place, so a pointer taken earlier still reads what it read then.
#ifndef FW_BASE_VECTOR_H
#define FW_BASE_VECTOR_H

#include "base/context.h"

#define FW_VECTOR(type)           \
    struct {                      \
        type *at;                 \
        uint32_t count, capacity; \
    }

typedef FW_VECTOR(uint32_t) fw_ids;

// Returns storage with room for `wanted` items, holding the first `count` of `items`.
void *fw_vector_reserve(fw_context *context, void *items, uint32_t count, uint32_t *capacity, size_t wanted,
                        size_t size);

#define FW_RESERVE(context, vector, wanted)                                                            \
    ((vector).at = fw_vector_reserve(context, (vector).at, (vector).count, &(vector).capacity, wanted, \
                                     sizeof *(vector).at))

// Appends an item, which is computed first and so may itself push.
#define FW_PUSH(context, vector, ...)                            \
    do {                                                         \
        __typeof__(*(vector).at) pushed_item = __VA_ARGS__;      \
        FW_RESERVE(context, vector, (size_t)(vector).count + 1); \
        (vector).at[(vector).count++] = pushed_item;             \
    } while (0)

// Copies the items into a context, with no room to spare.
#define FW_MOVE(context, vector)                                                            \
    ((vector).at = fw_duplicate(context, (vector).at, (vector).count, sizeof *(vector).at), \
     (vector).capacity = (vector).count)

#define FW_LAST(vector) ((vector).at[(vector).count - 1])

// `count` ids, each FW_NONE.
uint32_t *fw_ids_none(fw_context *context, size_t count);
uint32_t fw_ids_find(const fw_ids *ids, uint32_t id);                   // Its position, or FW_NONE.
uint32_t fw_ids_include(fw_context *context, fw_ids *ids, uint32_t id); // Its position, appended if absent.

#endif
