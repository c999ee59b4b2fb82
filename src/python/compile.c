// Ends a trace, and compiles it to one program, or to a forward and a backward one.
#include "python/extension.h"

#include "cpu/cpu.h"
#include "cuda/cuda.h"

static fw_target *open_gpu(const fw_request *request, int ordinal) {
    fw_cuda_options options = {.ordinal = ordinal};
    fw_error error = {0};
    PyObject *given = PyObject_CallNoArgs(request->module->cuda_options);
    bool is_read = given && PyArg_ParseTuple(given, "zzzi", &options.cache_directory, &options.nvrtc_path,
                                             &options.cublaslt_path, &options.offline);
    fw_target *target = is_read ? fw_cuda_target_new(&options, &error) : NULL;
    Py_XDECREF(given);
    fw_check_python(request);
    if (!target) {
        fw_fail(request->context, error.status, "%s", error.message);
    }
    return target;
}

static fw_target *find_target(void *state, fw_context *context, fw_device device) {
    const fw_request *request = state;
    fw_target **target = &request->module->targets[device];
    if (!*target) {
        *target = device == FW_CPU ? fw_cpu_target_new() : open_gpu(request, (int)device - 1);
    }
    if (!*target) {
        fw_fail(context, FW_ERROR_MEMORY, "out of memory while opening a device");
    }
    return *target;
}

static PyObject *describe(const fw_program *program) {
    if (!program) {
        return Py_NewRef(Py_None);
    }
    const fw_program_facts *facts = fw_program_describe(program);
    PyObject *calls = PyList_New(facts->calls.count);
    for (uint32_t n = 0; calls && n < facts->calls.count; n++) {
        PyList_SetItem(calls, n, PyLong_FromUnsignedLong(facts->calls.at[n]));
    }
    return Py_BuildValue("IIN", facts->kernels, facts->cache_hits, calls);
}

void fw_serve_compile(void *state) {
    fw_request *request = state;
    fw_session *session = request->session;
    fw_settings settings = {0};
    fw_text *log = FW_NEW(request->context, fw_text, 1);
    PyObject *objects[2];
    int forward_outputs = 0;
    int verifies = 0;
    int logs = 0;
    PyArg_ParseTuple(request->args, "OO!ispp", &objects[0], &PyList_Type, &objects[1], &forward_outputs,
                     &settings.disabled, &verifies, &logs);
    fw_check_python(request);
    log->context = request->context;
    settings.verify = verifies;
    settings.log = logs ? log : NULL;
    fw_arg outputs = fw_read_arg(request, objects[1]);
    fw_partition halves = {.forward = fw_trace_finish(session->trace, outputs.items, outputs.count)};
    if (forward_outputs >= 0) {
        halves = fw_partition_graph(halves.forward, (uint32_t)forward_outputs);
        session->programs[1] = fw_program_compile(halves.backward, settings, find_target, request);
    }
    session->programs[0] = fw_program_compile(halves.forward, settings, find_target, request);
    request->result = Py_BuildValue("NNIIs", describe(session->programs[0]), describe(session->programs[1]),
                                    halves.saved.count, halves.sizes.count, fw_text_string(log));
}
