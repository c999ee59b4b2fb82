// The one owner of executable memory. No thread can ever both write and run a page.
#ifndef FW_CPU_EXECUTABLE_H
#define FW_CPU_EXECUTABLE_H

#include "base/context.h"
#include "base/os.h"

// A page-aligned copy that lasts as long as the context, as `functions` must. Fails with FW_ERROR_UNAVAILABLE
// if it is denied.
const uint8_t *fw_executable_copy(fw_context *context, fw_bytes code, fw_function_entry *functions,
                                  uint32_t function_count);

#endif
