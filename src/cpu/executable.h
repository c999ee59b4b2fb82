// The one owner of executable memory. No page is ever writable and executable at once.
#ifndef FW_CPU_EXECUTABLE_H
#define FW_CPU_EXECUTABLE_H

#include "base/context.h"

// A page-aligned copy that lasts as long as the context. Fails with FW_ERROR_UNAVAILABLE if it is denied.
const uint8_t *fw_executable_copy(fw_context *context, const uint8_t *bytes, size_t count);

#endif
