// What CPython offers only in some versions, and outside its stable interface.
#ifndef FW_PYTHON_INTERPRETER_H
#define FW_PYTHON_INTERPRETER_H

#include "python/extension.h"

// Stops this thread's interception of calls, and from 3.11 on its profiler too. Pauses nest.
void fw_pause_watching(bool pauses);
bool fw_is_watching_paused(void);

// Tells whether dicts have changed, without looking at their entries.
typedef struct {
    struct fw_stamp {
        PyObject *dict, *owner;
        uint64_t version;
    } *stamps;
    PyObject **sorted;
    uint32_t count, capacity;
    bool is_sorted;
    uint64_t changes_seen;
} fw_dict_watch;

fw_dict_watch fw_dict_watch_new(fw_context *context, uint32_t capacity);

// Forgets all dicts, and keeps the memory.
void fw_restart_watch(fw_dict_watch *watch);

// It holds no reference. A dict must come after the one that it, or the `owner` whose attributes it holds,
// was found in. False if it cannot be watched.
bool fw_watch_dict(fw_dict_watch *watch, PyObject *dict, PyObject *owner);

// True only if none has changed, nor left its owner. The first owner must be alive, and then so is the rest.
bool fw_dicts_are_unchanged(fw_dict_watch *watch);

#endif
