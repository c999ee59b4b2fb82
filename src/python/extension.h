// What the files of the extension share. python/fatwood/_core.pyi describes what Python sees.
#ifndef FW_PYTHON_EXTENSION_H
#define FW_PYTHON_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "aten/trace.h"
#include "runtime/loop.h"

#include <stdatomic.h>

enum { FW_SPARE_BLOCKS = 4 };

// What PyTorch does for a run: the functions of python/fatwood/_run/host.py.
#define FW_CALLBACKS(X) \
    X(allocate)         \
    X(placements)       \
    X(garbage)          \
    X(window) X(adopt) X(stream) X(threads) X(reserve) X(divert) X(is_deterministic) X(cuda_options)

// The functions `aoti_torch_get_NAME` of libtorch, which return 0 if they succeed.
#define FW_TENSOR_GETTERS(X)    \
    X(dim, int64_t)             \
    X(sizes, const int64_t *)   \
    X(strides, const int64_t *) \
    X(dtype, int32_t) X(device_type, int32_t) X(device_index, int32_t) X(data_ptr, void *)

typedef struct {
#define X(name, type) int32_t (*name)(void *handle, __typeof__(type) *found);
    FW_TENSOR_GETTERS(X)
#undef X
    int32_t (*layout)(void *handle, int32_t *found); // NULL in older versions.
    int32_t cpu, cuda, strided_code, dtypes[FW_ELEMENT_TYPES];
    size_t handle_offset;
    PyTypeObject *type;
    PyObject *strided, *layout_name, *is_neg_name;
} fw_tensors;

typedef struct {
    int32_t dtype; // PyTorch's code for it.
    fw_device device;
    int64_t rank;
    const int64_t *sizes, *strides;
    void *data;
} fw_tensor_facts;

// The attributes that events.c reads.
#define FW_EVENT_NAMES(X) \
    X(blind_depth)        \
    X(skipped)            \
    X(idle)               \
    X(own) X(reflective) X(on_event) X(state) X(special_methods) X(calls) X(harmless) X(f_back) X(f_globals)

typedef struct {
#define X(name) PyObject *name;
    FW_EVENT_NAMES(X)
#undef X
    PyObject *name;
} fw_event_names;

typedef struct {
#define X(name) PyObject *name;
    FW_CALLBACKS(X)
#undef X
    fw_tensors tensors;
    fw_event_names event_names;
    PyObject *requires_grad_name, *record_type;
    PyObject *unsupported_error, *unavailable_error;
    fw_pool pool;
    fw_target *targets[FW_MAX_DEVICES];
    _Atomic(struct fw_block *) spare_blocks[FW_SPARE_BLOCKS];
} fw_module;

// A trace, and then the programs made from it.
typedef struct {
    fw_context *context;
    fw_algebra *algebra;
    fw_context *tracing; // Holds the trace, until that is compiled.
    fw_trace *trace;
    fw_settings settings;
    const fw_graph *unfrozen, *backward; // Each only if it will be compiled later.
    FW_VECTOR(fw_program *) programs;    // In the order in which they were compiled.
} fw_session;

// module.c. These return NULL with an exception set, if they fail.
fw_session *fw_session_of(PyObject *capsule);
const fw_program *fw_program_of(PyObject *capsule, uint32_t number);
PyObject *fw_raise(const fw_module *module, const fw_error *error);

// Runs `work` on the session that is the first argument. It may unwind, with or without a Python exception.
typedef struct {
    fw_module *module;
    fw_session *session;
    fw_context *context;
    PyObject *args, *keywords, *result;
    PyThreadState *thread; // Set while the work does not hold the GIL.
} fw_request;

PyObject *fw_serve(PyObject *module, PyObject *args, PyObject *keywords, void (*work)(void *request));

// Unwinds if a Python exception is set.
void fw_check_python(const fw_request *request);

// constants.c
bool fw_add_constants(PyObject *module);

// records.c. A record is a dict of keyword arguments, or an object with attributes, and what is read from it
// is borrowed. Once an exception is set, these give None, 0 or NULL, so one check after the last is enough.
PyObject *fw_field(PyObject *record, const char *name);
int64_t fw_integer_field(PyObject *record, const char *name);
double fw_real_field(PyObject *record, const char *name);
bool fw_flag_field(PyObject *record, const char *name);
const char *fw_text_field(PyObject *record, const char *name); // NULL for None.
PyObject *fw_list_field(PyObject *record, const char *name, uint32_t *count);

// A new record, from what `Py_BuildValue` takes for a dict.
PyObject *fw_record(const fw_module *module, const char *format, ...);

// trace.c. None, bools, ints, floats, strings and lists stand for themselves in the description of a call.
// Any other value is a pair of one of these tags and a number.
#define FW_TAGS(X) X(SIZE) X(DTYPE) X(TENSOR) X(WRITTEN_TENSOR) X(OTHER)

typedef enum {
#define X(id) FW_TAG_##id,
    FW_TAGS(X)
#undef X
} fw_tag;

fw_arg fw_read_arg(const fw_request *request, PyObject *object);
void fw_serve_symbol(void *state);
void fw_serve_arithmetic(void *state);
void fw_serve_input(void *state);
void fw_serve_kept(void *state);
void fw_serve_view(void *state);
void fw_serve_call(void *state);

// compile.c
void fw_serve_compile(void *state);
void fw_serve_compile_variant(void *state);
void fw_serve_compile_backward(void *state);
void fw_serve_backward_reads(void *state);
void fw_serve_freeze(void *state);

// models.c
void fw_serve_export(void *state);
PyObject *fw_load_model(PyObject *module, PyObject *args);
PyObject *fw_new_instance(PyObject *module, PyObject *of_model);
PyObject *fw_run_instance(PyObject *module, PyObject *args);
PyObject *fw_generate(PyObject *module, PyObject *args);

// tensors.c. Only opening sets an exception. Reading fails for anything but a strided tensor.
bool fw_open_tensors(fw_tensors *tensors, const char *path, PyObject *sample, void *implementation);
bool fw_read_tensor(const fw_tensors *tensors, PyObject *tensor, fw_tensor_facts *facts);
bool fw_read_address(const fw_tensors *tensors, PyObject *tensor, void **data);
bool fw_is_unnegated(const fw_tensors *tensors, PyObject *tensor);
bool fw_has_layout(const fw_tensors *tensors, const fw_tensor_facts *facts, const fw_layout *layout);

// guards.c and match.c
PyObject *fw_new_guards(PyObject *module, PyObject *args);
PyObject *fw_match(PyObject *module, PyObject *const *args, Py_ssize_t count);

// interpreter.c
void fw_meet_interpreter(void);
PyObject *fw_pause(PyObject *module, PyObject *pauses);
PyObject *fw_profiler_function(PyObject *module, PyObject *profiler);
PyObject *fw_restore_profiler(PyObject *module, PyObject *args);

// intercept.c
PyObject *fw_intercept(PyObject *module, PyObject *callable);
PyObject *fw_stop_intercepting(PyObject *module, PyObject *callable);
PyObject *fw_set_handlers(PyObject *module, PyObject *given);

// host.c
PyObject *fw_run(PyObject *module, PyObject *args);
PyObject *fw_repeat(PyObject *module, PyObject *args);
PyObject *fw_find_variant(PyObject *module, PyObject *args);
PyObject *fw_integers(const int64_t *values, int count); // As a tuple.

// overlaps.c
PyObject *fw_overlap_rules(PyObject *module, PyObject *inputs);
PyObject *fw_overlaps_hold(PyObject *module, PyObject *args);

// inspect.c
PyObject *fw_describe(PyObject *module, PyObject *args);
PyObject *fw_instruction_set_name(PyObject *module, PyObject *unused);
PyObject *fw_multiply_rate(PyObject *module, PyObject *unused);

// cache.c
PyObject *fw_read_cached(PyObject *module, PyObject *args);
PyObject *fw_write_cached(PyObject *module, PyObject *args);
PyObject *fw_cache_directory(PyObject *module, PyObject *home);
PyObject *fw_is_cache_entry(PyObject *module, PyObject *name);

// replays.c
PyObject *fw_new_replays(PyObject *module, PyObject *args);
fw_replays *fw_replays_of(PyObject *capsule);
PyObject *fw_check_faults(PyObject *module, PyObject *args);

// pause.c. `pause_others` and `resume_others` of a host, whose state is that of a run without the GIL.
typedef struct {
    PyThreadState *thread; // NULL while the others are paused, when this thread keeps the GIL.
    bool collects, was_interrupted;
} fw_gil;

fw_capture_scope fw_pause_others(void *state);
bool fw_resume_others(void *state);

// loops.c
typedef struct {
    fw_repetition loop; // First, so that its callbacks lead back here.
    fw_gil *gil;
    PyObject *prepare, *tell;
} fw_python_loop;

bool fw_read_loop(const fw_module *module, PyObject *record, fw_gil *gil, fw_python_loop *made);
void fw_write_progress(const fw_repetition *loop, PyObject *record); // An exception may be set.

// events.c
void fw_intern_event_names(fw_event_names *names); // An exception may be set.
PyObject *fw_identity(PyObject *module, PyObject *object);
PyObject *fw_filter_event(PyObject *module, PyObject *const *args, Py_ssize_t count);

// generators.c
PyObject *fw_philox_word(PyObject *module, PyObject *args);
PyObject *fw_twist(PyObject *module, PyObject *args);

// threads.c. Leaves the pool without `fork` if the library offers no threads.
void fw_borrow_threads(fw_pool *pool, const char *library);

// blocks.c. Memory for workspaces on the CPU. A few blocks are kept, since fresh pages are slow to touch.
bool fw_take_block(fw_module *module, size_t bytes, fw_object *memory);
void fw_return_block(fw_module *module, fw_object memory);
void fw_free_blocks(fw_module *module);
void fw_rejoin_slivers(void); // Before PyTorch allocates a large tensor.
void fw_ask_for_huge_pages(void *start, size_t bytes);

#endif
