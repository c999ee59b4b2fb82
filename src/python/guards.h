// Guards as a tree of checks. python/fatwood/_capture/guard/guards.py describes them, and keeps alive every
// object that they name.
#ifndef FW_PYTHON_GUARDS_H
#define FW_PYTHON_GUARDS_H

#include "python/interpreter.h"
#include "python/overlaps.h"

// How a check gets its object from its parent's.
typedef enum {
    FW_FETCH_CONSTANT, // `key` itself.
    FW_FETCH_INDEX,    // The item at `position` of a list or a tuple.
    FW_FETCH_ENTRY, // The value at `position` of a dict, which must be under `key` unless that is `absent`.
    FW_FETCH_ENTRY_KEY, // The key at `position` of a dict.
    FW_FETCH_KEY,       // What a dict has under `key`, or the guards' `absent`.
    FW_FETCH_ATTRIBUTE, // Likewise, the attribute `key`.
    FW_FETCH_DICT,      // The dict that holds an object's attributes.
    FW_FETCH_CALL,      // `key(parent)`.
    FW_FETCH_MEMBER,    // What the descriptor `key` gives for it, which spares looking that up.
    FW_FETCH_RESULT,    // `key(*arguments)`, for a pair of them.
} fw_fetch;

typedef enum {
    FW_TEST_NOTHING,
    FW_TEST_IDENTITY,
    FW_TEST_EQUALITY, // With the type of `expected`. Floats are equal if their bits are, in tuples too.
    FW_TEST_TYPE,     // `expected` is its type, and `number` its length unless that is negative.
    FW_TEST_ALIAS,    // It is the object in register `number`.
    FW_TEST_SYMBOL,   // An int, which is the value of the symbol in register `number`.
    FW_TEST_TENSOR,   // `expected` is its type.
} fw_test;

// A size or a stride.
typedef struct {
    enum {
        FW_EXTENT_ANY,
        FW_EXTENT_CONSTANT,
        FW_EXTENT_SYMBOL, // That of register `number`.
        FW_EXTENT_BEYOND, // The size times the stride of dimension `number`.
    } kind;
    int64_t number;
} fw_extent;

typedef struct {
    int32_t dtype;
    fw_device device;
    int rank, element_bytes;
    PyObject *requires_grad; // Or None, for either.
    bool may_be_negated;
    fw_sharing sharing;
    fw_extent *extents; // The sizes, and then the strides.
} fw_tensor_check;

typedef struct fw_check {
    uint8_t fetch, test;
    bool is_dict;   // Its expected type is a dict's.
    bool is_unique; // Its object is that of no other check with this flag.
    int32_t position, number;
    int32_t kept; // The register that gets its object, unless this is negative.
    uint32_t child_count;
    PyObject *key, *expected;
    PyObject *keys; // Unless it is None, a tuple of all the keys of a dict, in their order.
    struct fw_check *children;
    fw_tensor_check *tensor;
    struct fw_shortcut *shortcut;
} fw_check;

// What is left of the checks of a large object, such as a model, while none of the dicts in it changes.
typedef struct fw_shortcut {
    PyObject *root; // Borrowed, like the objects of the stops. NULL while it leads nowhere.
    fw_dict_watch dicts;
    struct fw_stop {
        const fw_check *check;
        PyObject *object;
        bool is_parent; // If so, the check's own object is fetched from it, and its children are checked too.
    } *stops;
    uint32_t stop_count, users, misses;
} fw_shortcut;

// shortcuts.c
void fw_add_shortcuts(fw_context *context, fw_check *root);
bool fw_lay_shortcut(const fw_check *check, PyObject *object, PyObject *absent); // Sets all but the root.

// What a dict, a list or a tuple holds for a check. It is borrowed, or NULL.
PyObject *fw_item_of(const fw_check *check, PyObject *parent, PyObject *absent);

typedef struct {
    fw_context *context;
    fw_check root;
    PyObject *absent;
    uint32_t register_count, unique_count, tensor_count;
    bool has_writes;
} fw_guards;

extern const char fw_guards_name[];

#endif
