// The owner of one compilation: an arena, cleanups, and the first error.
//
// The compiler never checks for failure. `fw_fail` unwinds to the nearest `fw_guard`, and nothing leaks
// because the context owns everything. One thread uses a context at a time.
#ifndef FW_BASE_CONTEXT_H
#define FW_BASE_CONTEXT_H

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

#define FW_COUNT(array) (sizeof(array) / sizeof *(array))
#define FW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FW_MAX(a, b) ((a) > (b) ? (a) : (b))

// The absent id, for every kind of 32-bit id.
#define FW_NONE UINT32_MAX

typedef struct fw_context fw_context;

fw_context *fw_context_new(void); // NULL when memory is out.
void fw_context_free(fw_context *context);
const fw_error *fw_context_error(const fw_context *context);

// A context for memory that is needed only briefly. Its failures and cleanups are its owner's, and it ends
// with its owner.
fw_context *fw_scratch_new(fw_context *owner);
void fw_scratch_clear(fw_context *scratch);

// Its own allocations fail with FW_ERROR_LIMIT once they add up to more.
void fw_context_limit_bytes(fw_context *context, size_t bytes);

// For tests: the allocation after `count` more fails.
void fw_context_limit_allocations(fw_context *context, uint64_t count);

// Runs `work` unless the context has failed already. Returns whether the context is still sound.
bool fw_guard(fw_context *context, void (*work)(void *), void *state);

// Runs `work`, and recovers from a failure of the kind `tolerated`, which it moves to `reason`.
// Any other failure keeps unwinding.
bool fw_attempt(fw_context *context, void (*work)(void *), void *state, fw_status tolerated,
                fw_error *reason);

_Noreturn void fw_fail(fw_context *context, fw_status status, const char *format, ...) FW_PRINTF(3);

#define FW_ASSERT(context, condition) \
    ((condition) ? (void)0 : fw_fail(context, FW_ERROR_INTERNAL, "%s: expected %s", __func__, #condition))

// Zeroed memory that lasts as long as the context.
void *fw_allocate(fw_context *context, size_t count, size_t size);
void *fw_duplicate(fw_context *context, const void *source, size_t count, size_t size);

#define FW_NEW(context, type, count) ((type *)fw_allocate(context, count, sizeof(type)))

// Calls `cleanup` when the context is freed, latest first; or at once, if this call fails.
void fw_defer(fw_context *context, void (*cleanup)(void *), void *resource);

#endif
