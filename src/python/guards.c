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
    uint32_t count = 0;
    PyObject *extents = fw_list_field(description, "extents", &count);
    require(in, fw_read_tensor(&in->module->tensors, fw_field(description, "sample"), &facts));
    *check = (fw_tensor_check){.dtype = facts.dtype,
                               .device = facts.device,
                               .rank = (int)count / 2,
                               .element_bytes = (int)fw_integer_field(description, "element_bytes"),
                               .requires_grad = fw_field(description, "requires_grad"),
                               .may_be_negated = fw_flag_field(description, "may_be_negated"),
                               .sharing = fw_read_sharing(fw_field(description, "sharing"))};
    require(in, !PyErr_Occurred());
    check->extents = FW_NEW(in->context, fw_extent, count);
    for (uint32_t n = 0; n < count; n++) {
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
    *check = (fw_check){.fetch = (uint8_t)fw_integer_field(description, "fetch"),
                        .test = (uint8_t)fw_integer_field(description, "test"),
                        .is_unique = fw_flag_field(description, "is_unique"),
                        .position = (int32_t)fw_integer_field(description, "position"),
                        .number = (int32_t)fw_integer_field(description, "number"),
                        .kept = (int32_t)fw_integer_field(description, "kept"),
                        .key = fw_field(description, "key"),
                        .expected = fw_field(description, "expected"),
                        .keys = fw_field(description, "keys")};
    PyObject *children = fw_list_field(description, "children", &check->child_count);
    require(in, !PyErr_Occurred());
    check->is_dict =
        check->test == FW_TEST_TYPE && PyType_IsSubtype((PyTypeObject *)check->expected, &PyDict_Type);
    in->guards->unique_count += check->is_unique;
    check->tensor = check->test == FW_TEST_TENSOR ? read_tensor(in, fw_field(description, "tensor")) : NULL;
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
