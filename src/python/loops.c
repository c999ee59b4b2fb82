// The loop of a run, from the fields of a `Repetition` in python/fatwood/_run/program.py. Its callbacks take
// the GIL only if Python has something to do.
#include "python/extension.h"

static void enter(const fw_python_loop *loop) {
    PyEval_RestoreThread(loop->gil->thread);
}

static bool leave(const fw_python_loop *loop) {
    bool is_sound = !PyErr_Occurred();
    loop->gil->thread = PyEval_SaveThread();
    return is_sound;
}

static bool prepare(fw_repetition *callbacks) {
    const fw_python_loop *loop = (fw_python_loop *)callbacks;
    enter(loop);
    Py_XDECREF(PyObject_CallNoArgs(loop->prepare));
    return leave(loop);
}

static bool tell_python(fw_repetition *callbacks, uint32_t iteration) {
    const fw_python_loop *loop = (fw_python_loop *)callbacks;
    enter(loop);
    Py_XDECREF(PyObject_CallFunction(loop->tell, "II", iteration, callbacks->started));
    return leave(loop);
}

static int64_t *read_table(const fw_module *module, PyObject *tensor, int64_t *rows, uint32_t *columns) {
    fw_tensor_facts facts;
    if (!fw_read_tensor(&module->tensors, tensor, &facts) || facts.device != FW_CPU || facts.rank != 2 ||
        facts.dtype != module->tensors.dtypes[FW_I64] ||
        (facts.sizes[1] && (facts.strides[0] != facts.sizes[1] || facts.strides[1] != 1))) {
        PyErr_SetString(PyExc_TypeError, "the tables of a loop are dense matrices of int64 on the CPU");
        return NULL;
    }
    *rows = FW_MIN(*rows, facts.sizes[0]);
    *columns = (uint32_t)facts.sizes[1];
    return facts.data;
}

bool fw_read_loop(const fw_module *module, PyObject *record, fw_gil *gil, fw_python_loop *made) {
    fw_repetition *loop = &made->loop;
    *made = (fw_python_loop){
        .gil = gil, .prepare = fw_field(record, "prepare"), .tell = fw_field(record, "tell")};
    int64_t count = UINT32_MAX;
    loop->report = (uint32_t)fw_integer_field(record, "report");
    loop->runs_ahead = fw_flag_field(record, "runs_ahead");
    loop->integers = read_table(module, fw_field(record, "integers"), &count, &loop->width);
    loop->reports = read_table(module, fw_field(record, "reports"), &count, &loop->report_length);
    loop->count = (uint32_t)count;
    loop->prepare = made->prepare == Py_None ? NULL : prepare;
    loop->tell = made->tell == Py_None ? NULL : tell_python;
    return !PyErr_Occurred();
}

void fw_write_progress(const fw_repetition *loop, PyObject *record) {
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    PyObject *progress = Py_BuildValue("II", loop->started, loop->reported);
    if (progress) {
        PyObject_SetAttrString(record, "progress", progress);
        Py_DECREF(progress);
    }
    if (raised[0]) {
        PyErr_Restore(raised[0], raised[1], raised[2]);
    }
}
