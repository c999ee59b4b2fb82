// Python's description of guards, read into a tree of checks.
#include "python/guards.h"

const char fw_guards_name[] = "fatwood.guards";

typedef struct {
    const fw_module *module;
    fw_context *context;
    fw_guards *guards;
    PyObject *args;
} reader;

static void require(const reader *in, bool holds) {
    if (!holds || PyErr_Occurred()) {
        fw_fail(in->context, FW_ERROR_INVALID, "the description of a guard is malformed");
    }
}

static fw_tensor_check *read_tensor(const reader *in, PyObject *description) {
    fw_tensor_check *check = FW_NEW(in->context, fw_tensor_check, 1);
    fw_tensor_facts facts = {0};
    PyObject *sample = NULL;
    PyObject *extents = NULL;
    long long place = 0;
    int flags[3];
    require(in, PyArg_ParseTuple(description, "OiOpppILO!", &sample, &check->element_bytes,
                                 &check->requires_grad, &flags[0], &flags[1], &flags[2],
                                 &check->sharing.group, &place, &PyList_Type, &extents) &&
                    fw_read_tensor(&in->module->tensors, sample, &facts));
    int count = (int)PyList_Size(extents);
    *check = (fw_tensor_check){facts.dtype,
                               facts.device,
                               count / 2,
                               check->element_bytes,
                               check->requires_grad,
                               flags[0],
                               {flags[1], flags[2], check->sharing.group, place},
                               FW_NEW(in->context, fw_extent, count)};
    for (int n = 0; n < count; n++) {
        unsigned kind = 0;
        long long number = 0;
        require(in, PyArg_ParseTuple(PyList_GetItem(extents, n), "IL", &kind, &number));
        check->extents[n] = (fw_extent){kind, number};
    }
    in->guards->tensor_count++;
    in->guards->has_writes |= check->sharing.is_written;
    return check;
}

static void read_check(const reader *in, PyObject *description, fw_check *check) {
    PyObject *children = NULL;
    PyObject *tensor = NULL;
    int is_unique = 0;
    require(in, PyArg_ParseTuple(description, "bOibOOiipOO!", &check->fetch, &check->key, &check->position,
                                 &check->test, &check->expected, &check->keys, &check->number, &check->kept,
                                 &is_unique, &tensor, &PyList_Type, &children));
    check->is_unique = is_unique;
    check->is_dict =
        check->test == FW_TEST_TYPE && PyType_IsSubtype((PyTypeObject *)check->expected, &PyDict_Type);
    in->guards->unique_count += check->is_unique;
    check->tensor = check->test == FW_TEST_TENSOR ? read_tensor(in, tensor) : NULL;
    check->child_count = (uint32_t)PyList_Size(children);
    check->children = FW_NEW(in->context, fw_check, check->child_count);
    for (uint32_t n = 0; n < check->child_count; n++) {
        read_check(in, PyList_GetItem(children, n), &check->children[n]);
    }
}

static void read_guards(void *state) {
    reader *in = state;
    PyObject *root = NULL;
    in->guards = FW_NEW(in->context, fw_guards, 1);
    in->guards->context = in->context;
    require(in, PyArg_ParseTuple(in->args, "OIO", &root, &in->guards->register_count, &in->guards->absent));
    read_check(in, root, &in->guards->root);
    fw_add_shortcuts(in->context, &in->guards->root);
}

static void free_guards(PyObject *capsule) {
    const fw_guards *guards = PyCapsule_GetPointer(capsule, fw_guards_name);
    fw_context_free(guards->context);
}

PyObject *fw_new_guards(PyObject *module, PyObject *args) {
    reader in = {PyModule_GetState(module), fw_context_new(), NULL, args};
    if (!in.context) {
        return PyErr_NoMemory();
    }
    PyObject *capsule = fw_guard(in.context, read_guards, &in)
                            ? PyCapsule_New(in.guards, fw_guards_name, free_guards)
                            : fw_raise(in.module, fw_context_error(in.context));
    if (!capsule) {
        fw_context_free(in.context);
    }
    return capsule;
}
