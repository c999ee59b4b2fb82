// Each tensor is a span of addresses, from its first element to its last. The written spans are sorted, and
// every span is looked up among them by binary search.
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
        for (const fw_memory_span *member = spans; other->sharing.is_grouped && member < spans + written;
             member++) {
            if (member->sharing.group == other->sharing.group &&
                member->start - member->sharing.place != other->start - other->sharing.place) {
                return false;
            }
        }
        if (meets_another(spans, written, other)) {
            return false;
        }
    }
    return true;
}

fw_sharing fw_read_sharing(PyObject *record) {
    return (fw_sharing){.is_written = fw_flag_field(record, "is_written"),
                        .is_grouped = fw_flag_field(record, "is_grouped"),
                        .group = (uint32_t)fw_integer_field(record, "group"),
                        .place = fw_integer_field(record, "place")};
}

// Python keeps an array of these as bytes, so that a call need not read its description again.
typedef struct {
    int64_t position, element_bytes;
    fw_sharing sharing;
} input_rule;

PyObject *fw_overlap_rules(PyObject *module, PyObject *inputs) {
    (void)module;
    Py_ssize_t count = PyList_Size(inputs);
    input_rule *rules = count < 0 ? NULL : PyMem_Calloc((size_t)count, sizeof *rules);
    if (!rules) {
        return count < 0 ? NULL : PyErr_NoMemory();
    }
    for (Py_ssize_t n = 0; n < count; n++) {
        PyObject *input = PyList_GetItem(inputs, n);
        rules[n].position = fw_integer_field(input, "position");
        rules[n].element_bytes = fw_integer_field(input, "element_bytes");
        rules[n].sharing = fw_read_sharing(fw_field(input, "sharing"));
    }
    PyObject *packed =
        PyErr_Occurred() ? NULL
                         : PyBytes_FromStringAndSize((const char *)rules, count * (Py_ssize_t)sizeof *rules);
    PyMem_Free(rules);
    return packed;
}

PyObject *fw_overlaps_hold(PyObject *module, PyObject *args) {
    const fw_tensors *tensors = &((const fw_module *)PyModule_GetState(module))->tensors;
    PyObject *inputs = NULL;
    const char *rules = NULL;
    Py_ssize_t length = 0;
    if (!PyArg_ParseTuple(args, "O!y#", &PyTuple_Type, &inputs, &rules, &length)) {
        return NULL;
    }
    input_rule rule;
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
            fw_add_span(spans, &count, &facts, rule.element_bytes, rule.sharing);
        }
    }
    hold = hold && fw_spans_hold(spans, count);
    PyMem_Free(spans);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(hold);
}
