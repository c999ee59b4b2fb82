#include "python/overlaps.h"

#include <stdlib.h>
#include <string.h>

void fw_add_span(fw_memory_span *spans, uint32_t *count, const fw_tensor_facts *facts, int64_t element_bytes,
                 fw_sharing sharing) {
    int64_t elements = 1;
    for (int dim = 0; dim < facts->rank; dim++) {
        if (facts->sizes[dim] == 0) {
            return;
        }
        elements += (facts->sizes[dim] - 1) * facts->strides[dim];
    }
    intptr_t start = (intptr_t)facts->data;
    spans[(*count)++] = (fw_memory_span){sharing, start, start + elements * element_bytes, 0};
}

static int by_start(const void *a, const void *b) {
    return (((const fw_memory_span *)a)->start > ((const fw_memory_span *)b)->start) -
           (((const fw_memory_span *)a)->start < ((const fw_memory_span *)b)->start);
}

// Whether a span meets one of the written ones, which are sorted, that is not of its own group.
static bool meets_another(const fw_memory_span *written, uint32_t count, const fw_memory_span *other) {
    uint32_t low = 0;
    for (uint32_t high = count; low < high;) {
        uint32_t middle = (low + high) / 2;
        *(written[middle].start < other->end ? &low : &high) = middle + (written[middle].start < other->end);
    }
    for (; low > 0 && written[low - 1].reach > other->start; low--) {
        if (written[low - 1].end > other->start && written[low - 1].sharing.group != other->sharing.group) {
            return true;
        }
    }
    return false;
}

bool fw_spans_hold(fw_memory_span *spans, uint32_t count) {
    uint32_t written = 0;
    for (uint32_t n = 0; n < count; n++) {
        if (spans[n].sharing.is_written) {
            fw_memory_span moved = spans[written];
            spans[written++] = spans[n];
            spans[n] = moved;
        }
    }
    qsort(spans, written, sizeof *spans, by_start);
    for (uint32_t n = 0; n < written; n++) {
        spans[n].reach = FW_MAX(spans[n].end, n ? spans[n - 1].reach : 0);
    }
    for (const fw_memory_span *other = spans; other < spans + count; other++) {
        for (const fw_memory_span *mate = spans; other->sharing.has_mates && mate < spans + written; mate++) {
            if (mate->sharing.group == other->sharing.group &&
                mate->start - mate->sharing.place != other->start - other->sharing.place) {
                return false;
            }
        }
        if (meets_another(spans, written, other)) {
            return false;
        }
    }
    return true;
}

PyObject *fw_overlaps_hold(PyObject *module, PyObject *args) {
    const fw_tensors *tensors = &((const fw_module *)PyModule_GetState(module))->tensors;
    PyObject *inputs = NULL;
    const char *rules = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "O!y#", &PyTuple_Type, &inputs, &rules, &length)) {
        return NULL;
    }
    struct {
        int64_t position, element_bytes, is_written, has_mates, group, place;
    } rule;
    size_t rule_count = (size_t)length / sizeof rule;
    fw_memory_span *spans = PyMem_Malloc(rule_count * sizeof *spans);
    if (!spans) {
        return PyErr_NoMemory();
    }
    uint32_t count = 0;
    bool hold = true;
    for (size_t n = 0; hold && n < rule_count; n++) {
        memcpy(&rule, rules + n * sizeof rule, sizeof rule);
        PyObject *tensor = PyTuple_GetItem(inputs, rule.position);
        fw_tensor_facts facts;
        hold = tensor && fw_read_tensor(tensors, tensor, &facts);
        if (hold) {
            fw_add_span(spans, &count, &facts, rule.element_bytes,
                        (fw_sharing){rule.is_written, rule.has_mates, (uint32_t)rule.group, rule.place});
        }
    }
    hold = hold && fw_spans_hold(spans, count);
    PyMem_Free(spans);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(hold);
}
