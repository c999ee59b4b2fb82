// Shared libraries bound through a table. A library lists its functions once, as X(result, name,
// (parameters)):
//
//     typedef struct { FUNCTIONS(FW_LIBRARY_FIELD) } table;
//     static const char *const names[] = {FUNCTIONS(FW_LIBRARY_NAME) NULL};
#ifndef FW_CUDA_LIBRARY_H
#define FW_CUDA_LIBRARY_H

#include "base/error.h"
#include "base/os.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declarator.
#define FW_LIBRARY_FIELD(result, name, parameters) result(*name) parameters;
#define FW_LIBRARY_NAME(result, name, parameters) #name,

// Opens `path`, or if that is NULL the first of `sonames` that loads, and fills `table` with a function for
// each of `names`. Both lists end with NULL. The library stays loaded for the life of the process. Fails
// with FW_ERROR_UNAVAILABLE.
bool fw_library_bind(const char *path, const char *const *sonames, const char *const *names, void *table,
                     fw_error *error);

#endif
