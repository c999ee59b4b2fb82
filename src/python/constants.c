// The enumerations and numbers that Python needs. They are written only in C, and become attributes of the
// module here: an `enum.IntEnum` for each X-macro, and plain values for the rest.
#include "python/guards.h"

#include "artifact/format.h"
#include "cuda/cuda.h"
#include "runtime/replay.h"

typedef struct {
    const char *name;
    long long value;
} constant;

#define X(id) {#id, FW_TAG_##id},
static const constant tags[] = {FW_TAGS(X)};
#undef X
#define X(id) {#id, FW_ROUTE_##id},
static const constant routes[] = {FW_ROUTES(X)};
#undef X
#define X(id, word) {#id, FW_ROLE_##id},
static const constant roles[] = {FW_ROLES(X)};
#undef X
#define X(id) {#id, FW_FETCH_##id},
static const constant fetches[] = {FW_FETCHES(X)};
#undef X
#define X(id) {#id, FW_TEST_##id},
static const constant tests[] = {FW_TESTS(X)};
#undef X
#define X(id) {#id, FW_EXTENT_##id},
static const constant extents[] = {FW_EXTENTS(X)};
#undef X

#define NUMBER(id) {#id, FW_##id}
static const constant numbers[] = {
    {"CPU_DEVICE", FW_CPU},          {"OPAQUE_DTYPE", FW_OPAQUE}, NUMBER(MAX_RANK),
    NUMBER(MOST_VARIANTS),           NUMBER(UNBOUNDED),           NUMBER(DATA_ALIGNMENT),
    NUMBER(FEWEST_STEPS_IN_A_GRAPH), NUMBER(RUN_WITHOUT_TF32),    NUMBER(RUN_DETERMINISTIC),
    NUMBER(RUN_FIRST_HOST_BIT),
};

// Takes over a new reference, which may be NULL.
static bool add(PyObject *module, const char *name, PyObject *value) {
    bool is_added = value && PyModule_AddObjectRef(module, name, value) == 0;
    Py_XDECREF(value);
    return is_added;
}

static bool add_enum(PyObject *module, const char *name, const constant *members, size_t count) {
    PyObject *library = PyImport_ImportModule("enum");
    PyObject *pairs = library ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t n = 0; pairs && n < count; n++) {
        PyList_SetItem(pairs, (Py_ssize_t)n, Py_BuildValue("sL", members[n].name, members[n].value));
    }
    PyObject *made = PyErr_Occurred() ? NULL : PyObject_CallMethod(library, "IntEnum", "sO", name, pairs);
    PyObject *owner = made ? PyModule_GetNameObject(module) : NULL;
    if (!owner || PyObject_SetAttrString(made, "__module__", owner) != 0) {
        Py_CLEAR(made);
    }
    Py_XDECREF(owner);
    Py_XDECREF(pairs);
    Py_XDECREF(library);
    return add(module, name, made);
}

static PyObject *dtype_name(uint32_t dtype) {
    return PyUnicode_FromString(fw_type_name((fw_type)dtype));
}

static PyObject *short_dtype_name(uint32_t dtype) {
    return PyUnicode_FromString(fw_dtype_name((fw_dtype)dtype));
}

static PyObject *device_name(fw_device device) {
    return device == FW_CPU ? PyUnicode_FromString("cpu") : PyUnicode_FromFormat("cuda:%u", device - 1);
}

// A tuple with a name for each number below the count.
static PyObject *names(PyObject *(*name_of)(uint32_t), uint32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (uint32_t n = 0; tuple && n < count; n++) {
        PyObject *name = name_of(n);
        if (!name || PyTuple_SetItem(tuple, n, name) != 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

bool fw_add_constants(PyObject *module) {
    for (size_t n = 0; n < FW_COUNT(numbers); n++) {
        if (!add(module, numbers[n].name, PyLong_FromLongLong(numbers[n].value))) {
            return false;
        }
    }
    return add_enum(module, "Tag", tags, FW_COUNT(tags)) &&
           add_enum(module, "Route", routes, FW_COUNT(routes)) &&
           add_enum(module, "Role", roles, FW_COUNT(roles)) &&
           add_enum(module, "Fetch", fetches, FW_COUNT(fetches)) &&
           add_enum(module, "Test", tests, FW_COUNT(tests)) &&
           add_enum(module, "Extent", extents, FW_COUNT(extents)) &&
           add(module, "DTYPE_NAMES", names(dtype_name, FW_ELEMENT_TYPES)) &&
           add(module, "SHORT_DTYPE_NAMES", names(short_dtype_name, FW_ELEMENT_TYPES)) &&
           add(module, "DEVICE_NAMES", names(device_name, FW_MAX_DEVICES)) &&
           add(module, "CUDA_LIMIT_VARIABLE", PyUnicode_FromString(FW_CUDA_LIMIT_VARIABLE));
}
