#include "base/error.h"

#include <stdio.h>
#include <string.h>

void fw_error_set_list(fw_error *error, fw_status status, const char *format, va_list arguments) {
    if (error->status == FW_OK) {
        error->status = status;
        (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    }
}

bool fw_error_set(fw_error *error, fw_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fw_error_set_list(error, status, format, arguments);
    va_end(arguments);
    return false;
}

void fw_error_add(fw_error *error, const char *format, ...) {
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}
