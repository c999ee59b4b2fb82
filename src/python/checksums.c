// Notices writes to frozen weights that nothing has counted, by reading a part of them at each call.
//
// Memory is cut into lines, and line n belongs to class n % CLASSES. Each class of each weight has a
// checksum. A call recomputes a few classes, and the next call the following ones. So any CLASSES lines in a
// row are checked at once, and every line within CLASSES calls.
#include "python/extension.h"

#include <string.h>

// The number of classes is prime, so that none keeps to one column of a matrix.
enum { LINE = 64, WORDS = LINE / sizeof(uint64_t), CLASSES = 251 };

// For a given word, each step maps sums one to one, so a change to a single word always shows.
static uint64_t add_line(uint64_t sum, const char *line) {
    uint64_t words[WORDS];
    memcpy(words, line, LINE);
    for (size_t n = 0; n < WORDS; n++) {
        sum = (sum ^ words[n]) * UINT64_C(0x9e3779b97f4a7c15);
        sum ^= sum >> 32;
    }
    return sum;
}

typedef struct {
    const char *memory;
    size_t bytes;
} span;

// The checksums of `count` classes, from `first` on.
static void find_sums(span weight, size_t first, size_t count, uint64_t *sums) {
    memset(sums, 0, count * sizeof *sums);
    for (size_t round = 0; round < weight.bytes; round += (size_t)CLASSES * LINE) {
        for (size_t n = 0; n < count; n++) {
            size_t start = round + (first + n) % CLASSES * LINE;
            if (start + LINE <= weight.bytes) {
                sums[n] = add_line(sums[n], weight.memory + start);
            } else if (start < weight.bytes) {
                char last[LINE] = {0};
                memcpy(last, weight.memory + start, weight.bytes - start);
                sums[n] = add_line(sums[n], last);
            }
        }
    }
}

typedef struct {
    span weight;
    uint64_t sums[CLASSES];
} record;

PyObject *fw_checksums(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *address = NULL;
    Py_ssize_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O!n", &PyLong_Type, &address, &bytes)) {
        return NULL;
    }
    record made = {.weight = {PyLong_AsVoidPtr(address), (size_t)bytes}};
    find_sums(made.weight, 0, CLASSES, made.sums);
    return PyBytes_FromStringAndSize((const char *)&made, sizeof made);
}

PyObject *fw_checksums_hold(PyObject *module, PyObject *args) {
    (void)module;
    const char *records = NULL;
    Py_ssize_t length = 0;
    unsigned long long call = 0;
    unsigned long long least_bytes = 0;
    if (!PyArg_ParseTuple(args, "y#KK", &records, &length, &call, &least_bytes)) {
        return NULL;
    }
    bool hold = true;
    for (size_t at = 0; hold && at + sizeof(record) <= (size_t)length; at += sizeof(record)) {
        record known;
        uint64_t sums[CLASSES];
        memcpy(&known, records + at, sizeof known);
        size_t bytes = known.weight.bytes;
        size_t count = bytes <= least_bytes ? CLASSES : 1 + least_bytes * CLASSES / bytes;
        size_t first = call % CLASSES * count;
        find_sums(known.weight, first, count, sums);
        for (size_t n = 0; n < count; n++) {
            hold = hold && sums[n] == known.sums[(first + n) % CLASSES];
        }
    }
    return PyBool_FromLong(hold);
}
