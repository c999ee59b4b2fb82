// Lets one thread see the arguments of its calls of chosen native callables, and make other calls in their
// place.
//
// A profiler is told only of calls that bytecode makes, and never of their arguments. But nearly every native
// callable holds the pointer through which Python calls it (PEP 590), so that is pointed at a trampoline for
// a while. The object stays the same, in the same places, and for every other thread does just what it did.
#include "python/interpreter.h"

typedef PyObject *vectorcall(PyObject *callable, PyObject *const *args, size_t count, PyObject *names);

// How every type has begun since Python 3.8.
typedef struct {
    PyVarObject head;
    const char *name;
    Py_ssize_t basic_size, item_size;
    void (*destroy)(PyObject *);
    Py_ssize_t vectorcall_offset;
} type_start;

enum { HAS_VECTORCALL = 1 << 11 };

typedef struct {
    PyObject *callable;
    vectorcall *original; // NULL if it was called through its type.
    size_t users;
} redirection;

// A trampoline has no argument for its state. The GIL guards it.
// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
static struct {
    redirection *at;
    size_t count, capacity;
} redirections;

static struct {
    PyObject *method; // `set.__iter__`
    getiterfunc iterate;
    size_t users;
} sets;

static _Thread_local PyObject *handlers; // A dict, by the identity of the callable. NULL for most threads.
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

static redirection *redirection_of(const PyObject *callable) {
    for (size_t n = 0; n < redirections.count; n++) {
        if (redirections.at[n].callable == callable) {
            redirection found = redirections.at[n]; // Those that are called most move to the front.
            redirections.at[n] = redirections.at[n / 2];
            redirections.at[n / 2] = found;
            return &redirections.at[n / 2];
        }
    }
    return NULL;
}

static vectorcall **pointer_of(PyObject *callable) {
    PyTypeObject *type = Py_TYPE(callable);
    Py_ssize_t offset = PyType_GetFlags(type) & HAS_VECTORCALL ? ((type_start *)type)->vectorcall_offset : 0;
    return offset > 0 ? (vectorcall **)((char *)callable + offset) : NULL;
}

// The callable, a tuple of its positional arguments and a dict of the others.
static PyObject *describe_call(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *names) {
    Py_ssize_t count = (Py_ssize_t)(flagged & (SIZE_MAX >> 1));
    PyObject *positional = PyTuple_New(count);
    PyObject *named = PyDict_New();
    for (Py_ssize_t n = 0; positional && n < count; n++) {
        PyTuple_SetItem(positional, n, Py_NewRef(args[n]));
    }
    for (Py_ssize_t n = 0; named && names && n < PyTuple_Size(names); n++) {
        if (PyDict_SetItem(named, PyTuple_GetItem(names, n), args[count + n])) {
            Py_CLEAR(named);
        }
    }
    return Py_BuildValue("ONN", callable, positional, named);
}

// Makes a described call, and takes over the reference to it, which may be NULL.
static PyObject *make_call(PyObject *call, const redirection *intercepted) {
    PyObject *parts[3];
    PyObject *result = NULL;
    if (call &&
        PyArg_ParseTuple(call, "OO!O!", &parts[0], &PyTuple_Type, &parts[1], &PyDict_Type, &parts[2])) {
        union {
            void *slot;
            ternaryfunc function;
        } of_type = {PyType_GetSlot(Py_TYPE(parts[0]), Py_tp_call)};
        bool is_same = parts[0] == intercepted->callable && !intercepted->original;
        result = (is_same ? of_type.function : PyObject_Call)(parts[0], parts[1],
                                                              PyDict_Size(parts[2]) ? parts[2] : NULL);
    }
    Py_XDECREF(call);
    return result;
}

// A handler may come with the only classes of a first argument that it wants to hear of.
static PyObject *handler_for(PyObject *entry, PyObject *const *args, size_t flagged) {
    if (!entry || !PyTuple_Check(entry)) {
        return entry;
    }
    for (Py_ssize_t n = 1; flagged & (SIZE_MAX >> 1) && n < PyTuple_Size(entry); n++) {
        if (PyTuple_GetItem(entry, n) == (PyObject *)Py_TYPE(args[0])) {
            return PyTuple_GetItem(entry, 0);
        }
    }
    return NULL;
}

// A new reference to None, or to the call that the thread's handler wants in place of this one.
static PyObject *ask_handler(PyObject *callable, PyObject *const *args, size_t count, PyObject *names) {
    PyObject *identity = PyLong_FromVoidPtr(callable);
    PyObject *entry = identity ? PyDict_GetItemWithError(handlers, identity) : NULL;
    PyObject *handler = Py_XNewRef(handler_for(entry, args, count));
    Py_XDECREF(identity);
    if (!handler) {
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    PyObject *call = describe_call(callable, args, count, names);
    fw_pause_watching(true);
    PyObject *answer = call ? PyObject_CallObject(handler, call) : NULL;
    fw_pause_watching(false);
    Py_XDECREF(call);
    Py_DECREF(handler);
    return answer;
}

static PyObject *trampoline(PyObject *callable, PyObject *const *args, size_t count, PyObject *names) {
    redirection intercepted = *redirection_of(callable); // The handler may end the interception.
    if (handlers && !fw_is_watching_paused()) {
        PyObject *answer = ask_handler(callable, args, count, names);
        if (answer != Py_None) {
            return make_call(answer, &intercepted);
        }
        Py_DECREF(answer);
    }
    return intercepted.original ? intercepted.original(callable, args, count, names)
                                : make_call(describe_call(callable, args, count, names), &intercepted);
}

// No call shows that a set is iterated over, so its class's slot for that is redirected.
static PyObject *iterate_over_set(PyObject *set) {
    if (handlers && !fw_is_watching_paused()) {
        PyObject *answer = ask_handler(sets.method, &set, 1, NULL);
        if (!answer) {
            return NULL;
        }
        Py_DECREF(answer);
    }
    return sets.iterate(set);
}

static void replace_iteration(getiterfunc before, getiterfunc after) {
    enum { MOST_WORDS = 40 };
    PyTypeObject *types[] = {&PySet_Type, &PyFrozenSet_Type};
    for (size_t n = 0; n < FW_COUNT(types) * MOST_WORDS; n++) {
        getiterfunc *slot = (getiterfunc *)types[n / MOST_WORDS] + n % MOST_WORDS;
        if (*slot == before) {
            *slot = after;
        }
    }
}

static bool is_iteration_of_sets(PyObject *callable) {
    if (!sets.method) {
        union {
            void *slot;
            getiterfunc function;
        } of_type = {PyType_GetSlot(&PySet_Type, Py_tp_iter)};
        sets.iterate = of_type.function;
        sets.method = PyObject_GetAttrString((PyObject *)&PySet_Type, "__iter__");
    }
    return callable == sets.method;
}

PyObject *fw_intercept(PyObject *module, PyObject *callable) {
    (void)module;
    if (is_iteration_of_sets(callable)) {
        sets.users++;
        replace_iteration(sets.iterate, iterate_over_set);
        return Py_NewRef(Py_True);
    }
    redirection *known = redirection_of(callable);
    vectorcall **pointer = pointer_of(callable);
    // Only these two kinds are known to have a way in that does not look at the pointer again.
    if (!pointer || !(*pointer || PyCFunction_Check(callable) || PyType_Check(callable))) {
        return Py_NewRef(Py_False);
    }
    if (!known && redirections.count == redirections.capacity) {
        size_t capacity = 2 * redirections.capacity + 64;
        redirection *grown = PyMem_Realloc(redirections.at, capacity * sizeof *grown);
        if (!grown) {
            return PyErr_NoMemory();
        }
        redirections.at = grown;
        redirections.capacity = capacity;
    }
    if (!known) {
        known = &redirections.at[redirections.count++];
        *known = (redirection){Py_NewRef(callable), *pointer, 0};
        *pointer = trampoline;
    }
    known->users++;
    return Py_NewRef(Py_True);
}

PyObject *fw_stop_intercepting(PyObject *module, PyObject *callable) {
    (void)module;
    if (is_iteration_of_sets(callable) && sets.users) {
        sets.users--;
    }
    if (callable == sets.method && !sets.users) {
        replace_iteration(iterate_over_set, sets.iterate);
    }
    redirection *known = redirection_of(callable);
    if (known && !--known->users) {
        *pointer_of(callable) = known->original;
        *known = redirections.at[--redirections.count];
        Py_DECREF(callable);
    }
    return Py_NewRef(Py_None);
}

PyObject *fw_set_handlers(PyObject *module, PyObject *given) {
    (void)module;
    if (given != Py_None && !PyDict_Check(given)) {
        return PyErr_Format(PyExc_TypeError, "handlers are a dict or None");
    }
    PyObject *before = handlers ? handlers : Py_NewRef(Py_None);
    handlers = given == Py_None ? NULL : Py_NewRef(given);
    return before;
}
