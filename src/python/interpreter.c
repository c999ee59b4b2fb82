// Finds CPython's optional functions by name, so that one build serves every version. To tell whether a
// dict has changed, it compares the dict's version up to Python 3.11. From 3.12 on, a dict watcher writes
// each changed dict to a ring buffer, which is searched instead.
#include "python/interpreter.h"

#include "base/os.h"

#include <stdlib.h>
#include <string.h>

enum { LOG_LENGTH = 1024 };

typedef int dict_callback(int event, PyObject *dict, PyObject *key, PyObject *value);

// A callback has no argument for its state. The GIL guards it.
static struct {
    bool has_versions; // Up to 3.11, every change gives a dict a new version. Later ones tell their watchers.
    int (*watch)(int watcher, PyObject *dict);
    int watcher;
    uint64_t changes;
    PyObject *log[LOG_LENGTH];
    void (*enter_tracing)(PyThreadState *thread), (*leave_tracing)(PyThreadState *thread);
    void (*set_profiler)(void *function, PyObject *object);
} python; // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

static _Thread_local int pause_depth; // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

static void find(const char *name, void *function) {
    void *found = fw_find_function_beside(Py_None, name);
    memcpy(function, (const void *)&found, sizeof found);
}

static int log_change(int event, PyObject *dict, PyObject *key, PyObject *value) {
    (void)event, (void)key, (void)value;
    python.log[python.changes++ % LOG_LENGTH] = dict;
    return 0;
}

static bool is_version(const char *start) {
    return !strncmp(Py_GetVersion(), start, strlen(start));
}

void fw_meet_interpreter(void) {
    int (*add_watcher)(dict_callback *) = NULL;
    find("PyDict_AddWatcher", (void *)&add_watcher);
    find("PyThreadState_EnterTracing", (void *)&python.enter_tracing);
    find("PyThreadState_LeaveTracing", (void *)&python.leave_tracing);
    find("PyEval_SetProfile", (void *)&python.set_profiler);
    python.has_versions = is_version("3.10.") || is_version("3.11.");
    // 3.13.0 does not tell them when an attribute is set.
    python.watcher = add_watcher && !is_version("3.13.0") ? add_watcher(log_change) : -1;
    if (python.watcher >= 0) {
        find("PyDict_Watch", (void *)&python.watch);
    }
    PyErr_Clear(); // Other libraries may have taken every watcher.
}

void fw_pause_watching(bool pauses) {
    pause_depth += pauses ? 1 : -1;
    if (python.enter_tracing && python.leave_tracing) {
        (pauses ? python.enter_tracing : python.leave_tracing)(PyThreadState_Get());
    }
}

bool fw_is_watching_paused(void) {
    return pause_depth;
}

PyObject *fw_pause(PyObject *module, PyObject *pauses) {
    (void)module;
    fw_pause_watching(pauses == Py_True);
    return Py_NewRef(Py_None);
}

// Python tells only a profiler's object. A thread's state holds the profiler's function, the tracer's, and
// then their objects, at a place that depends on the version.
PyObject *fw_profiler_function(PyObject *module, PyObject *profiler) {
    enum { MOST_WORDS = 24 };
    (void)module;
    void *const *words = (void *const *)PyThreadState_Get();
    for (int n = 2; n < MOST_WORDS; n++) {
        if (words[n] == profiler) {
            return PyLong_FromVoidPtr(words[n - 2]);
        }
    }
    return PyLong_FromLong(0);
}

PyObject *fw_restore_profiler(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *address = NULL;
    PyObject *profiler = NULL;
    if (!PyArg_ParseTuple(args, "OO", &address, &profiler)) {
        return NULL;
    }
    void *function = PyLong_AsVoidPtr(address);
    python.set_profiler(function, function ? profiler : NULL);
    return Py_NewRef(Py_None);
}

static uint64_t version_of(PyObject *dict) {
    return python.has_versions ? ((const uint64_t *)((const PyVarObject *)dict + 1))[0] : 0;
}

fw_dict_watch fw_dict_watch_new(fw_context *context, uint32_t capacity) {
    return (fw_dict_watch){.stamps = FW_NEW(context, struct fw_stamp, capacity),
                           .sorted = FW_NEW(context, PyObject *, capacity),
                           .capacity = capacity};
}

void fw_restart_watch(fw_dict_watch *watch) {
    *watch = (fw_dict_watch){watch->stamps, watch->sorted, 0, watch->capacity, false, python.changes};
}

bool fw_watch_dict(fw_dict_watch *watch, PyObject *dict, PyObject *owner) {
    if (watch->count == watch->capacity ||
        !(python.has_versions || (python.watch && python.watch(python.watcher, dict) == 0))) {
        return false;
    }
    watch->sorted[watch->count] = dict;
    watch->stamps[watch->count++] = (struct fw_stamp){dict, owner, version_of(dict)};
    return true;
}

static int by_address(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)*(PyObject *const *)a;
    uintptr_t second = (uintptr_t)*(PyObject *const *)b;
    return (first > second) - (first < second);
}

static bool is_absent_from_log(fw_dict_watch *watch) {
    if (watch->changes_seen < python.changes && !watch->is_sorted) {
        qsort((void *)watch->sorted, watch->count, sizeof *watch->sorted, by_address);
        watch->is_sorted = true;
    }
    for (; watch->changes_seen < python.changes; watch->changes_seen++) {
        if (python.changes - watch->changes_seen > LOG_LENGTH ||
            bsearch((const void *)&python.log[watch->changes_seen % LOG_LENGTH], (const void *)watch->sorted,
                    watch->count, sizeof *watch->sorted, by_address)) {
            return false;
        }
    }
    return true;
}

bool fw_dicts_are_unchanged(fw_dict_watch *watch) {
    enum { AHEAD = 16 };
    bool holds = is_absent_from_log(watch);
    for (uint32_t n = 0; holds && n < watch->count; n++) {
        const struct fw_stamp *stamp = &watch->stamps[n];
        const struct fw_stamp *later = &watch->stamps[FW_MIN(n + AHEAD, watch->count - 1)];
        if (later->owner || python.has_versions) {
            __builtin_prefetch(later->owner);
            __builtin_prefetch(later->dict);
        }
        PyObject *dict = stamp->owner ? PyObject_GenericGetDict(stamp->owner, NULL) : NULL;
        holds = (!stamp->owner || dict == stamp->dict) && version_of(stamp->dict) == stamp->version;
        Py_XDECREF(dict);
    }
    PyErr_Clear(); // The first owner may be another object by now, with no dict.
    return holds;
}
