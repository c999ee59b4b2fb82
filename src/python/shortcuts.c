// Nearly all the checks of a model are of entries in dicts that never change. A shortcut lists the others.
#include "python/guards.h"

enum { FEWEST_CHECKS = 256 };

static bool is_instance(const fw_check *check) {
    return check->test == FW_TEST_TYPE && check->child_count &&
           check->children[check->child_count - 1].fetch == FW_FETCH_DICT;
}

static uint32_t count_checks(const fw_check *check) {
    uint32_t count = 1;
    for (uint32_t n = 0; n < check->child_count; n++) {
        count += count_checks(&check->children[n]);
    }
    return count;
}

// A large instance gets one, and so does the namespace of a module or a class, and the group of all those.
// Where one is no use, as for a script's globals, the ones inside it still are.
void fw_add_shortcuts(fw_context *context, fw_check *root) {
    bool is_large = is_instance(root) && !root->is_dict && count_checks(root) >= FEWEST_CHECKS;
    if (is_large ||
        (root->fetch == FW_FETCH_CONSTANT && root->test != FW_TEST_NOTHING && root->child_count)) {
        uint32_t count = count_checks(root);
        root->shortcut = FW_NEW(context, fw_shortcut, 1);
        root->shortcut->dicts = fw_dict_watch_new(context, count);
        root->shortcut->stops = FW_NEW(context, struct fw_stop, count);
    }
    for (uint32_t n = 0; !is_large && n < root->child_count; n++) {
        fw_add_shortcuts(context, &root->children[n]);
    }
}

// Whether the check could fail although its object is the same, with the same entries.
static bool needs_a_stop(const fw_check *check, PyObject *object) {
    bool may_change_type = PyType_GetFlags(Py_TYPE(object)) & Py_TPFLAGS_HEAPTYPE;
    return check->kept >= 0 || check->is_unique ||
           !(fw_is_settled_by_identity(check->test) || check->test == FW_TEST_TYPE) ||
           (check->test == FW_TEST_TYPE && (may_change_type || PyList_Check(object) || PySet_Check(object)));
}

static bool is_held_fast(const fw_check *check, PyObject *parent) {
    return check->fetch == FW_FETCH_CONSTANT || check->fetch == FW_FETCH_ENTRY ||
           check->fetch == FW_FETCH_ENTRY_KEY || check->fetch == FW_FETCH_KEY ||
           check->fetch == FW_FETCH_DICT || (check->fetch == FW_FETCH_INDEX && PyTuple_CheckExact(parent));
}

// Nothing has been checked yet, so the objects may be anything.
static bool lay(fw_shortcut *shortcut, const fw_check *check, PyObject *object, PyObject *owner,
                PyObject *absent) {
    bool is_typed = check->test == FW_TEST_TYPE || check->test == FW_TEST_TENSOR;
    if (!object || (is_typed && (PyObject *)Py_TYPE(object) != check->expected) ||
        (check->child_count && !is_typed && object != check->expected) ||
        (check->is_dict && !fw_watch_dict(&shortcut->dicts, object, owner)) || (owner && !check->is_dict)) {
        return false;
    }
    if (needs_a_stop(check, object)) {
        shortcut->stops[shortcut->stop_count++] = (struct fw_stop){check, object, false};
    }
    bool is_laid = true;
    for (const fw_check *child = check->children; is_laid && child < check->children + check->child_count;
         child++) {
        if (!is_held_fast(child, object) || (child->fetch == FW_FETCH_DICT && !child->is_dict)) {
            shortcut->stops[shortcut->stop_count++] = (struct fw_stop){child, object, true};
        } else if (child->fetch == FW_FETCH_DICT) {
            PyObject *dict = PyObject_GenericGetDict(object, NULL);
            is_laid = lay(shortcut, child, dict, object, absent);
            Py_XDECREF(dict);
        } else {
            is_laid = lay(shortcut, child, fw_item_of(child, object, absent), NULL, absent);
        }
    }
    return is_laid;
}

bool fw_lay_shortcut(const fw_check *check, PyObject *object, PyObject *absent) {
    fw_shortcut *shortcut = check->shortcut;
    shortcut->stop_count = 0;
    fw_restart_watch(&shortcut->dicts);
    bool is_laid = lay(shortcut, check, object, NULL, absent);
    PyErr_Clear();
    return is_laid;
}
