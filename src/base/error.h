// What went wrong, as a value that travels to the caller.
#ifndef FW_BASE_ERROR_H
#define FW_BASE_ERROR_H

#include <fatwood.h>
#include <stdarg.h>

#define FW_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Keeps the first error. Returns false, so that a failing function can end with it.
bool fw_error_set(fw_error *error, fw_status status, const char *format, ...) FW_PRINTF(3);
void fw_error_set_list(fw_error *error, fw_status status, const char *format, va_list arguments);

// Appends context to an error on its way up.
void fw_error_add(fw_error *error, const char *format, ...) FW_PRINTF(2);

#endif
