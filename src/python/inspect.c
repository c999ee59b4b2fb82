// What reports ask about a program and the processor.
#include "python/extension.h"

#include "base/os.h"
#include "cpu/processor.h"
#include "cpu/routines/simd.h"

#include <limits.h>

typedef struct {
    const fw_program *program;
    const int64_t *symbols;
    fw_text text;
} printing;

static void print_program(void *state) {
    printing *job = state;
    fw_program_print(&job->text, job->program, job->symbols);
}

PyObject *fw_describe(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL;
    unsigned number = 0;
    const void *symbols = NULL;
    Py_ssize_t length = 0;
    const fw_program *program = PyArg_ParseTuple(args, "OIy#", &capsule, &number, &symbols, &length)
                                    ? fw_program_of(capsule, number)
                                    : NULL;
    fw_context *context = program ? fw_context_new() : NULL;
    if (!context) {
        return program ? PyErr_NoMemory() : NULL;
    }
    printing job = {program, length ? symbols : NULL, {.context = context}};
    PyObject *text = fw_guard(context, print_program, &job)
                         ? PyUnicode_DecodeUTF8(job.text.at, job.text.count, "replace")
                         : fw_raise(PyModule_GetState(module), fw_context_error(context));
    fw_context_free(context);
    return text;
}

PyObject *fw_instruction_set_name(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    fw_instruction_set set;
    return Py_BuildValue("z", fw_choose_instruction_set(&set) ? set.name : NULL);
}

PyObject *fw_multiply_rate(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    fw_instruction_set set;
    bool has_set = fw_choose_instruction_set(&set);
    PyThreadState *thread = PyEval_SaveThread();
    double start = fw_seconds();
    double rate = has_set ? set.simd.multiply_idly() : 0;
    rate /= fw_seconds() - start;
    PyEval_RestoreThread(thread);
    return PyFloat_FromDouble(rate);
}
