#include "cuda/library.h"

#include <string.h>

bool fw_library_bind(const char *path, const char *const *sonames, const char *const *names, void *table,
                     fw_error *error) {
    const char *const only[] = {path, NULL};
    const char *const *file = path ? only : sonames;
    const char *problem = NULL;
    void *library = fw_open_library(*file, &problem);
    while (!library && file[1]) {
        library = fw_open_library(*++file, &problem);
    }
    if (!library) {
        return fw_error_set(error, FW_ERROR_UNAVAILABLE, "a CUDA library could not be opened: %s", problem);
    }
    for (size_t n = 0; names[n]; n++) {
        void *function = fw_find_function(library, names[n]);
        if (!function) {
            return fw_error_set(error, FW_ERROR_UNAVAILABLE, "%s has no function %s", *file, names[n]);
        }
        memcpy((char *)table + n * sizeof function, (const void *)&function, sizeof function);
    }
    return true;
}
