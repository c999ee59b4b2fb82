// What went wrong, as a value that travels to the caller.
#ifndef FW_BASE_ERROR_H
#define FW_BASE_ERROR_H

#include <stdarg.h>
#include <stdbool.h>

#define FW_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef enum {
    FW_OK,
    FW_ERROR_MEMORY,
    FW_ERROR_INVALID,     // The caller's input is malformed.
    FW_ERROR_UNSUPPORTED, // An operator has no lowering for these arguments.
    FW_ERROR_LIMIT,       // The input is past a stated limit.
    FW_ERROR_UNAVAILABLE, // This machine lacks an encoder, executable memory or a CUDA library.
    FW_ERROR_INDEX,       // A tensor held an index that is out of range.
    FW_ERROR_VALUE,       // A tensor held another value that its operator refuses.
    FW_ERROR_DEVICE,      // The driver or a device library failed.
    FW_ERROR_HOST,        // A callback failed, and its owner knows why.
    FW_ERROR_INTERNAL,
} fw_status;

typedef struct {
    fw_status status;
    char message[1024];
} fw_error;

// Keeps the first error. Returns false, so that a failing function can end with it.
bool fw_error_set(fw_error *error, fw_status status, const char *format, ...) FW_PRINTF(3);
void fw_error_set_list(fw_error *error, fw_status status, const char *format, va_list arguments);

// Appends context to an error on its way up.
void fw_error_add(fw_error *error, const char *format, ...) FW_PRINTF(2);

#endif
