// Guards as a tree of checks. python/fatwood/_capture/guard/guards.py describes them, and keeps alive every
// object that they name.
#ifndef FW_PYTHON_GUARDS_H
#define FW_PYTHON_GUARDS_H

#include "python/interpreter.h"
#include "python/overlaps.h"

// How a check gets its object from its parent's.
#define FW_FETCHES(X)                                                                                        \
    X(CONSTANT)  /* `key` itself. */                                                                         \
    X(INDEX)     /* The item at `position` of a list or a tuple. */                                          \
    X(ENTRY)     /* The value at `position` of a dict, which must be under `key` unless that is `absent`. */ \
    X(ENTRY_KEY) /* The key at `position` of a dict. */                                                      \
    X(KEY)       /* What a dict has under `key`, or the guards' `absent`. */                                 \
    X(ATTRIBUTE) /* Likewise, the attribute `key`. */                                                        \
    X(DICT)      /* The dict that holds an object's attributes. */                                           \
    X(CALL)      /* `key(parent)`. */                                                                        \
    X(MEMBER)    /* What the descriptor `key` gives for it, which spares looking that up. */                 \
    X(WORD)      /* The pointer at `position` bytes into the object, or `key` if that is NULL. */            \
    X(RESULT)    /* `key(*arguments)`, for a pair of them. */

typedef enum {
#define X(id) FW_FETCH_##id,
    FW_FETCHES(X)
#undef X
} fw_fetch;

// What a check requires of its object.
#define FW_TESTS(X)                                                                                   \
    X(NOTHING)                                                                                        \
    X(IDENTITY)                                                                                       \
    X(EQUALITY) /* With the type of `expected`. Floats are equal if their bits are, in tuples too. */ \
    X(TYPE)     /* `expected` is its type, and `number` its length unless that is negative. */        \
    X(ALIAS)    /* It is the object in register `number`. */                                          \
    X(ITEM)     /* A number, which equals any other that is put in register `number`. */              \
    X(SYMBOL)   /* An int, which is the value of the symbol in register `number`. */                  \
    X(TENSOR)   /* `expected` is its type. */

typedef enum {
#define X(id) FW_TEST_##id,
    FW_TESTS(X)
#undef X
} fw_test;

// Whether the object `expected` itself always passes.
static inline bool fw_is_settled_by_identity(fw_test test) {
    return test == FW_TEST_NOTHING || test == FW_TEST_IDENTITY || test == FW_TEST_EQUALITY;
}

// What a size or a stride must be.
#define FW_EXTENTS(X)                          \
    X(ANY)                                     \
    X(CONSTANT)                                \
    X(SYMBOL) /* That of register `number`. */ \
    X(BEYOND) /* The size times the stride of dimension `number`. */

typedef enum {
#define X(id) FW_EXTENT_##id,
    FW_EXTENTS(X)
#undef X
} fw_extent_kind;

typedef struct {
    fw_extent_kind kind;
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
