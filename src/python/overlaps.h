// Whether the tensors of a call share memory as they did when it was traced. That decides what a write to
// one of them does to the others, so both front ends check it at each call.
#ifndef FW_PYTHON_OVERLAPS_H
#define FW_PYTHON_OVERLAPS_H

#include "python/extension.h"

// No tensor may overlap a written one, unless they are of one group and lie at these bytes in it.
typedef struct {
    bool is_written, is_grouped;
    uint32_t group;
    int64_t place;
} fw_sharing;

// From a `Sharing` of python/fatwood/_bridge/overlaps.py. It may set an exception.
fw_sharing fw_read_sharing(PyObject *record);

typedef struct {
    fw_sharing sharing;
    intptr_t start, end;
    intptr_t reach; // The last end among the written spans that start no later.
} fw_memory_span;

// Adds a tensor's span to the `count` that there are, unless it is empty.
void fw_add_span(fw_memory_span *spans, uint32_t *count, const fw_tensor_facts *facts, int64_t element_bytes,
                 fw_sharing sharing);

// Reorders the spans.
bool fw_spans_hold(fw_memory_span *spans, uint32_t count);

#endif
