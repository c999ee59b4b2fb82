#include "cuda/library.h"

#include <dlfcn.h>
#include <string.h>

bool fw_library_bind(const char *path, const char *const *sonames, const char *const *names, void *table,
                     fw_error *error) {
    const char *const only[] = {path, NULL};
    const char *const *file = path ? only : sonames;
    void *library = dlopen(*file, RTLD_LAZY | RTLD_LOCAL);
    while (!library && file[1]) {
        library = dlopen(*++file, RTLD_LAZY | RTLD_LOCAL);
    }
    if (!library) {
        return fw_error_set(error, FW_ERROR_UNAVAILABLE, "a CUDA library could not be opened: %s", dlerror());
    }
    for (size_t n = 0; names[n]; n++) {
        void *function = dlsym(library, names[n]);
        if (!function) {
            return fw_error_set(error, FW_ERROR_UNAVAILABLE, "%s has no function %s", *file, names[n]);
        }
        memcpy((char *)table + n * sizeof function, (const void *)&function, sizeof function);
    }
    return true;
}
