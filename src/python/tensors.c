// Reads tensors through the C interface that libtorch keeps stable, found at run time so that nothing links
// to it. Asking Python for the same facts takes twenty times as long.
#include "python/extension.h"

#include <string.h>

enum { MOST_WORDS_BEFORE_HANDLE = 6 };

static bool find(void *library, const char *family, const char *name, void *function) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "aoti_torch_%s_%s", family, name);
    void *found = fw_find_function(library, symbol);
    memcpy(function, (const void *)&found, sizeof found);
    return found;
}

static bool find_code(void *library, const char *family, const char *name, int32_t *code) {
    int32_t (*get)(void) = NULL;
    *code = find(library, family, name, (void *)&get) ? get() : -1;
    return get;
}

// A handle is the address of a pointer to the tensor's implementation, and the Python object holds one.
static bool find_handle(fw_tensors *tensors, PyObject *sample, void *implementation) {
    void *const *words = (void *const *)sample;
    for (size_t n = sizeof(PyObject) / sizeof *words; n < MOST_WORDS_BEFORE_HANDLE; n++) {
        if (words[n] == implementation) {
            tensors->handle_offset = n * sizeof *words;
            return true;
        }
    }
    return false;
}

bool fw_open_tensors(fw_tensors *tensors, const char *path, PyObject *sample, void *implementation) {
    void *library = fw_loaded_library(path);
    bool is_open = library && find_handle(tensors, sample, implementation) &&
                   find_code(library, "device_type", "cpu", &tensors->cpu) &&
                   find_code(library, "device_type", "cuda", &tensors->cuda);
#define X(name, type) is_open = is_open && find(library, "get", #name, (void *)&tensors->name);
    FW_TENSOR_GETTERS(X)
#undef X
    for (fw_dtype dtype = 0; is_open && dtype < FW_ELEMENT_TYPES; dtype++) {
        is_open = find_code(library, "dtype", fw_type_name((fw_type)dtype), &tensors->dtypes[dtype]);
    }
    if (!is_open) {
        PyErr_Format(PyExc_RuntimeError, "Fatwood does not recognize the tensors of the PyTorch in %s", path);
        return false;
    }
    if (find_code(library, "layout", "strided", &tensors->strided_code)) {
        find(library, "get", "layout", (void *)&tensors->layout);
    }
    tensors->type = (PyTypeObject *)PyObject_Type(sample);
    tensors->layout_name = PyUnicode_InternFromString("layout");
    tensors->is_neg_name = PyUnicode_InternFromString("is_neg");
    tensors->strided = PyErr_Occurred() ? NULL : PyObject_GetAttr(sample, tensors->layout_name);
    return tensors->strided;
}

// Takes over a new reference, which may be NULL after an exception.
static bool is_object(PyObject *found, PyObject *wanted) {
    Py_XDECREF(found);
    if (!found) {
        PyErr_Clear();
    }
    return found == wanted;
}

static bool is_strided(const fw_tensors *tensors, PyObject *tensor, void *handle) {
    int32_t layout = 0;
    return tensors->layout ? !tensors->layout(handle, &layout) && layout == tensors->strided_code
                           : is_object(PyObject_GetAttr(tensor, tensors->layout_name), tensors->strided);
}

bool fw_read_tensor(const fw_tensors *tensors, PyObject *tensor, fw_tensor_facts *facts) {
    void *handle = (char *)tensor + tensors->handle_offset;
    int32_t kind = 0;
    int32_t index = 0;
    if (!PyObject_TypeCheck(tensor, tensors->type) || !is_strided(tensors, tensor, handle) ||
        tensors->dim(handle, &facts->rank) || tensors->sizes(handle, &facts->sizes) ||
        tensors->strides(handle, &facts->strides) || tensors->dtype(handle, &facts->dtype) ||
        tensors->device_type(handle, &kind) || tensors->data_ptr(handle, &facts->data) ||
        (kind != tensors->cpu && tensors->device_index(handle, &index))) {
        return false;
    }
    facts->device = kind == tensors->cpu ? FW_CPU : kind == tensors->cuda ? 1 + (fw_device)index : FW_NONE;
    return true;
}

bool fw_read_address(const fw_tensors *tensors, PyObject *tensor, void **data) {
    *data = NULL;
    return PyObject_TypeCheck(tensor, tensors->type) &&
           !tensors->data_ptr((char *)tensor + tensors->handle_offset, data);
}

bool fw_is_unnegated(const fw_tensors *tensors, PyObject *tensor) {
    return is_object(PyObject_CallMethodObjArgs(tensor, tensors->is_neg_name, NULL), Py_False);
}

bool fw_has_layout(const fw_tensors *tensors, const fw_tensor_facts *facts, const fw_layout *layout) {
    bool is_alike = facts->rank == layout->rank && facts->device == layout->device &&
                    facts->dtype == tensors->dtypes[layout->dtype];
    for (int dim = 0; is_alike && dim < layout->rank; dim++) {
        is_alike = facts->sizes[dim] == layout->sizes[dim] &&
                   (layout->sizes[dim] == 1 || facts->strides[dim] == layout->strides[dim]);
    }
    return is_alike;
}
