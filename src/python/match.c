// Checks a call against guards, and gathers the objects and sizes that its replay needs. The guards are a
// tree, as guards.h describes. Each check fetches an object from its parent's and tests it. A shortcut, from
// shortcuts.c, skips the checks of dicts that are known not to have changed.
#include "python/guards.h"

typedef struct {
    const fw_module *module;
    const fw_guards *guards;
    PyObject *registers;
    bool explains;
    const fw_check *failed;
    PyObject **unique; // A hash set.
    size_t unique_mask;
    fw_memory_span *spans;
    uint32_t span_count;
} matcher;

static bool are_equal(PyObject *found, PyObject *expected) {
    if (found == expected || Py_TYPE(found) != Py_TYPE(expected)) {
        return found == expected;
    }
    if (PyTuple_CheckExact(found)) { // To `==`, (1,) is (1.0,) and (True,).
        bool is_equal = PyTuple_Size(found) == PyTuple_Size(expected);
        for (Py_ssize_t n = PyTuple_Size(found); is_equal && n-- > 0;) {
            is_equal = are_equal(PyTuple_GetItem(found, n), PyTuple_GetItem(expected, n));
        }
        return is_equal;
    }
    if (PyFloat_Check(found)) {
        union {
            double real;
            uint64_t bits;
        } a = {PyFloat_AsDouble(found)}, b = {PyFloat_AsDouble(expected)};
        return a.bits == b.bits;
    }
    return PyObject_RichCompareBool(found, expected, Py_EQ) == 1;
}

static PyObject *attribute_or(PyObject *object, PyObject *name, PyObject *absent) {
    PyObject *found = PyObject_GetAttr(object, name);
    if (!found && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        return Py_NewRef(absent);
    }
    return found;
}

static PyObject *member_of(PyObject *object, PyObject *descriptor) {
    union {
        void *slot;
        descrgetfunc function;
    } get = {PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get)};
    return get.function(descriptor, object, NULL);
}

// A dict's cursor is the position, unless something has been deleted from it.
static PyObject *entry_of(PyObject *dict, const fw_check *check, PyObject *absent) {
    PyObject *key = NULL;
    PyObject *found = NULL;
    Py_ssize_t cursor = check->position;
    if (PyDict_Next(dict, &cursor, &key, &found) && key == check->key && key != absent) {
        return found;
    }
    cursor = 0;
    for (int32_t n = 0; n <= check->position; n++) {
        if (!PyDict_Next(dict, &cursor, &key, &found)) {
            return NULL;
        }
    }
    if (check->fetch == FW_FETCH_ENTRY_KEY) {
        return key;
    }
    return check->key == absent || are_equal(key, check->key) ? found : NULL;
}

static bool has_keys(PyObject *dict, PyObject *keys) {
    PyObject *key = NULL;
    Py_ssize_t cursor = 0;
    bool holds = true;
    for (Py_ssize_t n = 0; holds && PyDict_Next(dict, &cursor, &key, NULL); n++) {
        PyObject *expected = PyTuple_GetItem(keys, n);
        holds = expected && are_equal(key, expected);
    }
    return holds;
}

PyObject *fw_item_of(const fw_check *check, PyObject *parent, PyObject *absent) {
    PyObject *found = NULL;
    switch (check->fetch) {
    case FW_FETCH_ENTRY:
    case FW_FETCH_ENTRY_KEY: return entry_of(parent, check, absent);
    case FW_FETCH_INDEX:
        return (PyList_Check(parent) ? PyList_GetItem : PyTuple_GetItem)(parent, check->position);
    case FW_FETCH_KEY:
        found = PyDict_GetItemWithError(parent, check->key);
        return found || PyErr_Occurred() ? found : absent;
    case FW_FETCH_WORD:
        found = *(PyObject **)((char *)parent + check->position);
        return found ? found : check->key;
    default: return check->key;
    }
}

// Returns a new reference, or NULL.
static PyObject *result_of(const matcher *m, const fw_check *check, PyObject *parent) {
    switch (check->fetch) {
    case FW_FETCH_ATTRIBUTE: return attribute_or(parent, check->key, m->guards->absent);
    case FW_FETCH_MEMBER: return member_of(parent, check->key);
    case FW_FETCH_DICT: return PyObject_GenericGetDict(parent, NULL);
    case FW_FETCH_CALL: return PyObject_CallFunctionObjArgs(check->key, parent, NULL);
    default: return PyObject_CallObject(PyTuple_GetItem(check->key, 0), PyTuple_GetItem(check->key, 1));
    }
}

static bool bind_symbol(const matcher *m, int64_t number, int64_t value) {
    PyObject *known = PyList_GetItem(m->registers, number);
    if (known) {
        return PyLong_AsLongLong(known) == value;
    }
    PyObject *bound = PyLong_FromLongLong(value);
    return bound && !PyList_SetItem(m->registers, number, bound);
}

static bool bind_item(const matcher *m, int64_t number, PyObject *item) {
    PyObject *known = PyList_GetItem(m->registers, number);
    return known ? are_equal(item, known) : !PyList_SetItem(m->registers, number, Py_NewRef(item));
}

static bool has_extent(const matcher *m, const fw_tensor_facts *facts, fw_extent extent, int64_t value) {
    switch (extent.kind) {
    case FW_EXTENT_CONSTANT: return value == extent.number;
    case FW_EXTENT_SYMBOL: return bind_symbol(m, extent.number, value);
    case FW_EXTENT_BEYOND: return value == facts->sizes[extent.number] * facts->strides[extent.number];
    default: return true;
    }
}

static bool is_like_tensor(matcher *m, const fw_tensor_check *check, PyObject *tensor) {
    fw_tensor_facts facts;
    bool is_alike = fw_read_tensor(&m->module->tensors, tensor, &facts) && facts.rank == check->rank &&
                    facts.dtype == check->dtype && facts.device == check->device;
    bool is_empty = false;
    for (int dim = 0; is_alike && dim < check->rank; dim++) {
        is_empty |= facts.sizes[dim] == 0;
        is_alike = has_extent(m, &facts, check->extents[dim], facts.sizes[dim]) &&
                   has_extent(m, &facts, check->extents[check->rank + dim], facts.strides[dim]);
    }
    if (is_alike && m->guards->has_writes) {
        fw_add_span(m->spans, &m->span_count, &facts, check->element_bytes, check->sharing);
    }
    is_alike = is_alike && (facts.data || is_empty);
    if (is_alike && check->requires_grad != Py_None) {
        PyObject *requires_grad = PyObject_GetAttr(tensor, m->module->requires_grad_name);
        is_alike = requires_grad == check->requires_grad;
        Py_XDECREF(requires_grad);
    }
    return is_alike && (!check->may_be_negated || fw_is_unnegated(&m->module->tensors, tensor));
}

static Py_ssize_t length_of(const fw_check *check, PyObject *object) {
    if (check->is_dict) {
        return PyDict_Size(object);
    }
    if (PyList_Check(object)) {
        return PyList_Size(object);
    }
    return PyTuple_Check(object) ? PyTuple_Size(object) : PySet_Size(object);
}

static bool passes_test(matcher *m, const fw_check *check, PyObject *object) {
    bool has_type = (PyObject *)Py_TYPE(object) == check->expected;
    int overflow = 0;
    switch (check->test) {
    case FW_TEST_IDENTITY: return object == check->expected;
    case FW_TEST_EQUALITY: return are_equal(object, check->expected);
    case FW_TEST_TYPE:
        return has_type && (check->number < 0 || length_of(check, object) == check->number) &&
               (check->keys == Py_None || has_keys(object, check->keys));
    case FW_TEST_ALIAS: return object == PyList_GetItem(m->registers, check->number);
    case FW_TEST_ITEM: return bind_item(m, check->number, object);
    case FW_TEST_SYMBOL:
        return PyLong_CheckExact(object) &&
               bind_symbol(m, check->number, PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
    case FW_TEST_TENSOR: return has_type && is_like_tensor(m, check->tensor, object);
    default: return true;
    }
}

static bool is_new(const matcher *m, PyObject *object) {
    size_t slot = ((uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15)) >> 32;
    for (; m->unique[slot & m->unique_mask]; slot++) {
        if (m->unique[slot & m->unique_mask] == object) {
            return false;
        }
    }
    m->unique[slot & m->unique_mask] = Py_NewRef(object); // Or another could come to have its address.
    return true;
}

// Most checks are of an empty dict or of an object that is the recorded one.
static bool passes_at_a_glance(const fw_check *check, PyObject *object) {
    if (check->child_count || check->kept >= 0 || check->is_unique) {
        return false;
    }
    return check->is_dict
               ? (PyObject *)Py_TYPE(object) == check->expected && PyDict_Size(object) == check->number &&
                     (!check->number || check->keys == Py_None)
               : check->test == FW_TEST_NOTHING ||
                     (fw_is_settled_by_identity(check->test) && object == check->expected);
}

static bool passes_alone(matcher *m, const fw_check *check, PyObject *object) {
    if (!passes_test(m, check, object) || (check->is_unique && !is_new(m, object))) {
        return false;
    }
    if (check->kept >= 0) {
        PyList_SetItem(m->registers, check->kept, Py_NewRef(object));
    }
    return true;
}

static bool passes(matcher *m, const fw_check *check, PyObject *object);

static inline bool passes_within(matcher *m, const fw_check *check, PyObject *parent) {
    bool is_item = check->fetch == FW_FETCH_CONSTANT || check->fetch == FW_FETCH_INDEX ||
                   check->fetch == FW_FETCH_ENTRY || check->fetch == FW_FETCH_ENTRY_KEY ||
                   check->fetch == FW_FETCH_KEY || check->fetch == FW_FETCH_WORD;
    PyObject *found = is_item ? fw_item_of(check, parent, m->guards->absent) : result_of(m, check, parent);
    if (is_item && found && passes_at_a_glance(check, found)) {
        return true;
    }
    if (is_item) {
        Py_XINCREF(found); // Python code may run while it is looked into.
    }
    bool holds = found && passes(m, check, found);
    Py_XDECREF(found);
    m->failed = holds || m->failed ? m->failed : check;
    return holds;
}

static bool passes_whole(matcher *m, const fw_check *check, PyObject *object) {
    bool holds = passes_alone(m, check, object);
    for (uint32_t n = 0; holds && n < check->child_count; n++) {
        holds = passes_within(m, &check->children[n], object);
    }
    return holds;
}

static bool passes_at_stops(matcher *m, const fw_shortcut *shortcut) {
    enum { AHEAD = 12 };
    const struct fw_stop *end = shortcut->stops + shortcut->stop_count;
    bool holds = true;
    for (const struct fw_stop *stop = shortcut->stops; stop < end; stop++) {
        __builtin_prefetch(stop->check);
        __builtin_prefetch(stop[stop + AHEAD < end ? AHEAD : 0].object);
        Py_INCREF(stop->object);
    }
    for (const struct fw_stop *stop = shortcut->stops; stop < end; stop++) {
        const struct fw_stop *later = stop + AHEAD < end ? stop + AHEAD : stop;
        if (later->check->tensor && !later->is_parent) { // Between two calls, all this leaves the cache.
            const char *implementation = *(char **)((char *)later->object + m->module->tensors.handle_offset);
            for (int line = 0; line < 3; line++) {
                __builtin_prefetch(implementation + 64 * line);
            }
            __builtin_prefetch(later->check->tensor);
        }
        holds = holds && (stop->is_parent ? passes_within : passes_alone)(m, stop->check, stop->object);
        Py_DECREF(stop->object);
    }
    return holds;
}

static bool passes(matcher *m, const fw_check *check, PyObject *object) {
    fw_shortcut *shortcut = check->shortcut;
    if (!shortcut || m->explains || shortcut->users) {
        return passes_whole(m, check, object);
    }
    bool holds = false;
    shortcut->users++;
    if (shortcut->root == object && fw_dicts_are_unchanged(&shortcut->dicts)) {
        shortcut->misses = 0;
        holds = passes_at_stops(m, shortcut);
    } else {
        // It is laid first, so that a change made during the checks is not missed; and ever more rarely.
        shortcut->misses++;
        bool is_laid =
            !(shortcut->misses & (shortcut->misses - 1)) && fw_lay_shortcut(check, object, m->guards->absent);
        holds = passes_whole(m, check, object);
        shortcut->root = holds && is_laid ? object : NULL;
    }
    shortcut->users--;
    return holds;
}

// How many checks come before `wanted`, parents first. Returns whether it was met.
static bool count_until(const fw_check *check, const fw_check *wanted, long *count) {
    bool is_met = check == wanted;
    *count += !is_met;
    for (uint32_t n = 0; !is_met && n < check->child_count; n++) {
        is_met = count_until(&check->children[n], wanted, count);
    }
    return is_met;
}

static PyObject *run_checks(matcher *m, PyObject *call) {
    if (passes(m, &m->guards->root, call) && fw_spans_hold(m->spans, m->span_count)) {
        // Python works some symbols out from others.
        for (uint32_t n = 0; n < m->guards->register_count; n++) {
            if (!PyList_GetItem(m->registers, n)) {
                PyList_SetItem(m->registers, n, Py_NewRef(Py_None));
            }
        }
        return Py_NewRef(m->registers);
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        return NULL;
    }
    PyErr_Clear(); // State that cannot even be read is not the recorded state.
    long position = 0;
    if (m->explains && m->failed) {
        count_until(&m->guards->root, m->failed, &position);
    }
    return m->explains ? PyLong_FromLong(position) : Py_NewRef(Py_None);
}

PyObject *fw_match(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 2) {
        return PyErr_Format(PyExc_TypeError, "match takes guards and a call");
    }
    matcher m = {.module = PyModule_GetState(module),
                 .guards = PyCapsule_GetPointer(args[0], fw_guards_name),
                 .explains = count > 2};
    if (!m.guards) {
        return NULL;
    }
    size_t slots = 4;
    while (slots < 2 * (size_t)m.guards->unique_count) {
        slots *= 2;
    }
    m.unique_mask = slots - 1;
    m.unique = (PyObject **)PyMem_Calloc(slots, sizeof *m.unique);
    m.spans = PyMem_Malloc(m.guards->has_writes ? m.guards->tensor_count * sizeof *m.spans : 0);
    m.registers = m.unique && m.spans ? PyList_New(m.guards->register_count) : PyErr_NoMemory();
    PyObject *result = m.registers ? run_checks(&m, args[1]) : NULL;
    Py_XDECREF(m.registers);
    for (size_t n = 0; m.unique && n < slots; n++) {
        Py_XDECREF(m.unique[n]);
    }
    PyMem_Free((void *)m.unique);
    PyMem_Free(m.spans);
    return result;
}
