// The cache on disk, for its folder's sake and for kept recordings.
#include "python/extension.h"

#include "base/cache.h"
#include "base/os.h"

#include <stdlib.h>

PyObject *fw_cache_directory(PyObject *module, PyObject *home) {
    (void)module;
    char path[FW_PATH_BYTES];
    const char *text = PyBytes_AsString(home);
    return text ? Py_BuildValue("y", fw_disk_cache_directory(text, path, sizeof path)) : NULL;
}

PyObject *fw_is_cache_entry(PyObject *module, PyObject *name) {
    (void)module;
    const char *text = PyBytes_AsString(name);
    return text ? PyBool_FromLong(fw_disk_cache_owns(text)) : NULL;
}

static fw_disk_cache cache_in(const char *directory) {
    return (fw_disk_cache){directory, FW_DISK_CACHE_BYTES, "recording", FW_CACHED_RECORDING};
}

PyObject *fw_read_cached(PyObject *module, PyObject *args) {
    (void)module;
    const char *directory = NULL;
    const char *key = NULL;
    if (!PyArg_ParseTuple(args, "ys", &directory, &key)) {
        return NULL;
    }
    fw_disk_cache cache = cache_in(directory);
    fw_blob found = {0};
    PyObject *contents = fw_disk_cache_read(&cache, key, &found)
                             ? PyBytes_FromStringAndSize(found.at, (Py_ssize_t)found.count)
                             : Py_NewRef(Py_None);
    free(found.at);
    return contents;
}

PyObject *fw_write_cached(PyObject *module, PyObject *args) {
    (void)module;
    const char *directory = NULL;
    const char *key = NULL;
    char *contents = NULL;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(args, "ysy#", &directory, &key, &contents, &count)) {
        return NULL;
    }
    fw_disk_cache cache = cache_in(directory);
    fw_disk_cache_write(&cache, key, (fw_blob){contents, (size_t)count});
    fw_disk_cache_trim(&cache);
    return Py_NewRef(Py_None);
}
