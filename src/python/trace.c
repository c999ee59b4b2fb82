// Python's description of sizes, tensors and calls, read into a trace.
#include "python/extension.h"

#include <string.h>

enum { WRITTEN_TENSOR = FW_ARG_OTHER + 1 };

static void require(const fw_request *request, bool holds) {
    fw_check_python(request);
    if (!holds) {
        fw_fail(request->context, FW_ERROR_INVALID, "the description of a graph is malformed");
    }
}

// A constant is an int, and any other size a pair of FW_ARG_SIZE and its id.
static fw_expr read_size(const fw_request *request, PyObject *object) {
    fw_arg arg = fw_read_arg(request, object);
    require(request, arg.kind == FW_ARG_INT || arg.kind == FW_ARG_SIZE);
    return arg.kind == FW_ARG_INT ? fw_expr_int(request->session->algebra, arg.integer) : arg.size;
}

static fw_dims read_dims(const fw_request *request, PyObject *list) {
    fw_dims dims = {.rank = (int)PyList_Size(list)};
    require(request, dims.rank <= FW_MAX_RANK);
    for (int dim = 0; dim < dims.rank; dim++) {
        dims.at[dim] = read_size(request, PyList_GetItem(list, dim));
    }
    return dims;
}

static fw_meta read_meta(const fw_request *request, PyObject *tuple) {
    unsigned dtype = 0;
    unsigned device = 0;
    int is_number = 0;
    PyObject *parts[3];
    require(request,
            PyArg_ParseTuple(tuple, "IIOOOp", &dtype, &device, &parts[0], &parts[1], &parts[2], &is_number) &&
                dtype < FW_DTYPE_COUNT && device < FW_MAX_DEVICES);
    return (fw_meta){dtype,
                     device,
                     read_dims(request, parts[0]),
                     read_dims(request, parts[1]),
                     read_size(request, parts[2]),
                     is_number};
}

static fw_arg read_tagged(const fw_request *request, PyObject *pair) {
    unsigned kind = 0;
    unsigned number = 0;
    require(request, PyArg_ParseTuple(pair, "II", &kind, &number));
    switch (kind) {
    case FW_ARG_SIZE: return (fw_arg){.kind = FW_ARG_SIZE, .size = number};
    case FW_ARG_DTYPE: return (fw_arg){.kind = FW_ARG_DTYPE, .dtype = number};
    case FW_ARG_TENSOR:
    case WRITTEN_TENSOR:
        return (fw_arg){.kind = FW_ARG_TENSOR, .is_written = kind == WRITTEN_TENSOR, .tensor = number};
    default: return (fw_arg){.kind = FW_ARG_OTHER};
    }
}

fw_arg fw_read_arg(const fw_request *request, PyObject *object) {
    fw_arg arg = {.kind = FW_ARG_NONE};
    if (PyTuple_Check(object)) {
        arg = read_tagged(request, object);
    } else if (PyLong_Check(object)) {
        int overflow = 0;
        arg.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
        arg.kind = PyBool_Check(object) ? FW_ARG_BOOL : FW_ARG_INT;
        arg.kind = overflow ? FW_ARG_OTHER : arg.kind;
    } else if (PyFloat_Check(object)) {
        arg = (fw_arg){.kind = FW_ARG_FLOAT, .real = PyFloat_AsDouble(object)};
    } else if (PyUnicode_Check(object)) {
        arg = (fw_arg){.kind = FW_ARG_TEXT, .text = PyUnicode_AsUTF8AndSize(object, NULL)};
    } else if (PyList_Check(object)) {
        uint32_t count = (uint32_t)PyList_Size(object);
        fw_arg *items = FW_NEW(request->session->tracing, fw_arg, count);
        for (uint32_t n = 0; n < count; n++) {
            items[n] = fw_read_arg(request, PyList_GetItem(object, n));
        }
        arg = (fw_arg){.kind = FW_ARG_LIST, .count = count, .items = items};
    }
    fw_check_python(request);
    return arg;
}

static PyObject *size_object(fw_expr size) {
    return Py_BuildValue("II", FW_ARG_SIZE, size);
}

void fw_serve_symbol(void *state) {
    fw_request *request = state;
    PyObject *session = NULL;
    long long lower = 0;
    long long hint = 0;
    require(request, PyArg_ParseTuple(request->args, "OLL", &session, &lower, &hint));
    request->result = size_object(fw_expr_symbol(request->session->algebra, lower, hint));
}

void fw_serve_arithmetic(void *state) {
    static const struct {
        const char *name;
        fw_expr (*apply)(fw_algebra *, fw_expr, fw_expr);
    } operators[] = {{"add", fw_expr_add}, {"mul", fw_expr_mul}, {"div", fw_expr_div},
                     {"mod", fw_expr_mod}, {"min", fw_expr_min}, {"max", fw_expr_max}};
    fw_request *request = state;
    PyObject *objects[3];
    const char *name = NULL;
    require(request, PyArg_ParseTuple(request->args, "OsOO", &objects[0], &name, &objects[1], &objects[2]));
    size_t n = 0;
    while (strcmp(operators[n].name, name) != 0) {
        require(request, ++n < FW_COUNT(operators));
    }
    request->result = size_object(operators[n].apply(
        request->session->algebra, read_size(request, objects[1]), read_size(request, objects[2])));
}

static bool is_meta(PyObject *object) {
    return PyTuple_Check(object) && PyTuple_Size(object) > 2;
}

void fw_serve_input(void *state) {
    fw_request *request = state;
    PyObject *session = NULL;
    PyObject *described = NULL;
    int is_tangent = 0;
    int is_volatile = 0;
    require(request,
            PyArg_ParseTuple(request->args, "OOpp", &session, &described, &is_tangent, &is_volatile));
    fw_tensor tensor = FW_NONE;
    if (is_meta(described)) {
        fw_meta meta = read_meta(request, described);
        tensor = fw_trace_input(request->session->trace, &meta,
                                is_tangent ? FW_INPUT_TANGENT : FW_INPUT_PLAIN, is_volatile);
    } else {
        fw_trace_size_input(request->session->trace, read_size(request, described));
    }
    request->result = PyLong_FromUnsignedLong(tensor);
}

void fw_serve_kept(void *state) {
    fw_request *request = state;
    PyObject *session = NULL;
    PyObject *described = NULL;
    int is_output = 0;
    uint32_t number = 0;
    require(request, PyArg_ParseTuple(request->args, "OOpI", &session, &described, &is_output, &number));
    fw_meta meta = read_meta(request, described);
    fw_input_role role = is_output ? FW_INPUT_KEPT_OUTPUT : FW_INPUT_KEPT_INPUT;
    request->result = PyLong_FromUnsignedLong(fw_trace_kept(request->session->trace, &meta, role, number));
}

void fw_serve_view(void *state) {
    fw_request *request = state;
    PyObject *session = NULL;
    PyObject *described = NULL;
    fw_tensor base = 0;
    int may_escape = 0;
    require(request, PyArg_ParseTuple(request->args, "OIOp", &session, &base, &described, &may_escape));
    fw_meta meta = read_meta(request, described);
    fw_trace *trace = request->session->trace;
    request->result = may_escape && !fw_trace_contains(trace, base, &meta)
                          ? Py_NewRef(Py_None)
                          : PyLong_FromUnsignedLong(fw_trace_view(trace, base, &meta));
}

static fw_aten_result read_result(const fw_request *request, PyObject *object) {
    fw_aten_result result = {.kind = FW_ARG_TENSOR, .tensor = FW_NONE};
    if (is_meta(object)) {
        result.meta = read_meta(request, object);
        return result;
    }
    fw_arg arg = fw_read_arg(request, object);
    if (arg.kind == FW_ARG_TENSOR) {
        result.tensor = arg.tensor;
        result.meta = *fw_tensor_meta(request->session->trace, arg.tensor);
    } else {
        result.kind = arg.kind == FW_ARG_SIZE ? FW_ARG_SIZE : FW_ARG_NONE;
        result.size = arg.size;
    }
    return result;
}

void fw_serve_call(void *state) {
    fw_request *request = state;
    fw_aten_call call = {0};
    PyObject *objects[3];
    PyObject *generator = NULL;
    int flags[4];
    require(request, PyArg_ParseTuple(request->args, "OssIO!O!ppppO", &objects[0], &call.name, &call.source,
                                      &call.id, &PyList_Type, &objects[1], &PyList_Type, &objects[2],
                                      &flags[0], &flags[1], &flags[2], &flags[3], &generator));
    long long threads = 0;
    int half_run = 0;
    require(request, generator == Py_None || PyArg_ParseTuple(generator, "Li", &threads, &half_run));
    fw_generator_facts facts = {threads, half_run};
    fw_arg args = fw_read_arg(request, objects[1]);
    call = (fw_aten_call){
        call.name, call.source, call.id,  args.items, args.count, NULL, (uint32_t)PyList_Size(objects[2]),
        flags[0],  flags[1],    flags[2], flags[3],   NULL,       0,    generator == Py_None ? NULL : &facts};
    call.results = FW_NEW(request->session->tracing, fw_aten_result, call.result_count);
    for (uint32_t n = 0; n < call.result_count; n++) {
        call.results[n] = read_result(request, PyList_GetItem(objects[2], n));
    }
    fw_route route = fw_trace_call(request->session->trace, &call);
    PyObject *tensors = PyList_New(call.result_count);
    for (uint32_t n = 0; tensors && n < call.result_count; n++) {
        PyList_SetItem(tensors, n, PyLong_FromUnsignedLong(call.results[n].tensor));
    }
    request->result = Py_BuildValue("iNIz", route, tensors, call.dropped_arg, call.reason);
}
