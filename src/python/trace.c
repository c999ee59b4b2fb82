// Python's description of sizes, tensors and calls, read into a trace.
#include "python/extension.h"

#include <string.h>

static void require(const fw_request *request, bool holds) {
    fw_check_python(request);
    if (!holds) {
        fw_fail(request->context, FW_ERROR_INVALID, "the description of a graph is malformed");
    }
}

// A constant is an int, and any other size a pair of FW_TAG_SIZE and its id.
static fw_expr read_size(const fw_request *request, PyObject *object) {
    fw_arg arg = fw_read_arg(request, object);
    require(request, arg.kind == FW_ARG_INT || arg.kind == FW_ARG_SIZE);
    return arg.kind == FW_ARG_INT ? fw_expr_int(request->session->algebra, arg.integer) : arg.size;
}

static fw_dims read_dims(const fw_request *request, PyObject *meta, const char *name) {
    uint32_t rank = 0;
    PyObject *list = fw_list_field(meta, name, &rank);
    require(request, rank <= FW_MAX_RANK);
    fw_dims dims = {.rank = (int)rank};
    for (int dim = 0; dim < dims.rank; dim++) {
        dims.at[dim] = read_size(request, PyList_GetItem(list, dim));
    }
    return dims;
}

static fw_meta read_meta(const fw_request *request, PyObject *given) {
    fw_meta meta = {.dtype = (fw_dtype)fw_integer_field(given, "dtype"),
                    .device = (fw_device)fw_integer_field(given, "device"),
                    .is_number = fw_flag_field(given, "is_number"),
                    .is_complex = fw_flag_field(given, "is_complex"),
                    .is_conjugate = fw_flag_field(given, "is_conjugate")};
    require(request, meta.dtype < FW_DTYPE_COUNT && meta.device < FW_MAX_DEVICES);
    meta.sizes = read_dims(request, given, "sizes");
    meta.strides = read_dims(request, given, "strides");
    meta.offset = read_size(request, fw_field(given, "offset"));
    return meta;
}

static fw_arg read_tagged(const fw_request *request, PyObject *pair) {
    unsigned kind = 0;
    unsigned number = 0;
    require(request, PyArg_ParseTuple(pair, "II", &kind, &number));
    switch (kind) {
    case FW_TAG_SIZE: return (fw_arg){.kind = FW_ARG_SIZE, .size = number};
    case FW_TAG_DTYPE: return (fw_arg){.kind = FW_ARG_DTYPE, .dtype = number};
    case FW_TAG_TENSOR:
    case FW_TAG_WRITTEN_TENSOR:
        return (fw_arg){.kind = FW_ARG_TENSOR, .is_written = kind == FW_TAG_WRITTEN_TENSOR, .tensor = number};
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
    return Py_BuildValue("II", FW_TAG_SIZE, size);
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
    return object != Py_None && !PyLong_Check(object) && !PyTuple_Check(object);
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
    PyObject *given = request->keywords;
    fw_arg args = fw_read_arg(request, fw_field(given, "args"));
    fw_aten_call call = {.name = fw_text_field(given, "name"),
                         .source = fw_text_field(given, "source"),
                         .id = (uint32_t)fw_integer_field(given, "step"),
                         .checkpoint = (uint32_t)fw_integer_field(given, "checkpoint"),
                         .args = args.items,
                         .arg_count = args.count,
                         .has_effects = fw_flag_field(given, "has_effects"),
                         .is_backward = fw_flag_field(given, "is_backward"),
                         .is_guard = fw_flag_field(given, "is_guard"),
                         .is_hosts = fw_flag_field(given, "is_hosts"),
                         .writes_in_place = fw_flag_field(given, "writes_in_place")};
    PyObject *generator = fw_field(given, "generator");
    fw_generator_facts facts = {0};
    if (generator != Py_None) {
        facts.threads = fw_integer_field(generator, "threads");
        facts.half_run = (int)fw_integer_field(generator, "half_run");
        call.generator = &facts;
    }
    PyObject *results = fw_list_field(given, "results", &call.result_count);
    require(request, call.name && call.source);
    call.results = FW_NEW(request->session->tracing, fw_aten_result, call.result_count);
    for (uint32_t n = 0; n < call.result_count; n++) {
        call.results[n] = read_result(request, PyList_GetItem(results, n));
    }
    fw_route route = fw_trace_call(request->session->trace, &call);
    PyObject *tensors = PyList_New(call.result_count);
    for (uint32_t n = 0; tensors && n < call.result_count; n++) {
        PyList_SetItem(tensors, n, PyLong_FromUnsignedLong(call.results[n].tensor));
    }
    request->result = fw_record(request->module, "{si sN sI sz}", "route", route, "tensors", tensors,
                                "dropped_arg", call.dropped_arg, "reason", call.reason);
}
