// What the files of the extension share. python/fatwood/_core.pyi describes what Python sees.
#ifndef FW_PYTHON_EXTENSION_H
#define FW_PYTHON_EXTENSION_H

#include <Python.h>

#include "aten/trace.h"
#include "runtime/program.h"

#include <stdatomic.h>

enum { FW_SPARE_BLOCKS = 4 };

// What PyTorch does for a run: the functions of python/fatwood/_host.py.
#define FW_CALLBACKS(X) X(allocate) X(window) X(adopt) X(stream) X(threads) X(seed) X(cuda_options)

typedef struct {
#define X(name) PyObject *name;
    FW_CALLBACKS(X)
#undef X
    PyObject *data_ptr; // The name of that method.
    PyObject *unsupported_error, *unavailable_error;
    fw_pool pool;
    fw_target *targets[FW_MAX_DEVICES];
    _Atomic(struct fw_block *) spare_blocks[FW_SPARE_BLOCKS];
} fw_module;

// A trace, and then the programs made from it.
typedef struct {
    fw_context *context;
    fw_algebra *algebra;
    fw_trace *trace;
    fw_program *programs[2];
} fw_session;

// module.c. Both return NULL with an exception set, if they fail.
fw_session *fw_session_of(PyObject *capsule);
PyObject *fw_raise(const fw_module *module, const fw_error *error);

// Runs `work` on the session that is the first argument. It may unwind, with or without a Python exception.
typedef struct {
    fw_module *module;
    fw_session *session;
    fw_context *context;
    PyObject *args, *result;
} fw_request;

PyObject *fw_serve(PyObject *module, PyObject *args, void (*work)(void *request));

// Unwinds if a Python exception is set.
void fw_check_python(const fw_request *request);

// trace.c
fw_arg fw_read_arg(const fw_request *request, PyObject *object);
void fw_serve_symbol(void *state);
void fw_serve_arithmetic(void *state);
void fw_serve_input(void *state);
void fw_serve_view(void *state);
void fw_serve_call(void *state);

// compile.c
void fw_serve_compile(void *state);

// host.c
PyObject *fw_run(PyObject *module, PyObject *args);

// threads.c. Leaves the pool without `fork` if the library offers no threads.
void fw_borrow_threads(fw_pool *pool, const char *library);

// blocks.c. Memory for workspaces on the CPU. A few blocks are kept, since fresh pages are slow to touch.
bool fw_take_block(fw_module *module, size_t bytes, fw_object *memory);
void fw_return_block(fw_module *module, fw_object memory);
void fw_free_blocks(fw_module *module);

#endif
