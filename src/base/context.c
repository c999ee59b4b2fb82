// The arena takes zeroed blocks from `calloc` and hands out pieces of them, and a large piece gets a block of
// its own. Nothing is freed until the context ends or is cleared. A guard is a `setjmp`, and guards nest.
#include "base/context.h"

#include <setjmp.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

// Under AddressSanitizer each allocation is its own block, so that overruns are seen.
#ifdef FW_SANITIZE
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 1 << 16 };
#endif

typedef struct block {
    struct block *next;
    max_align_t bytes[];
} block;

typedef struct deferred {
    struct deferred *next;
    void (*cleanup)(void *);
    void *resource;
} deferred;

struct fw_context {
    fw_context *owner; // Of a scratch context.
    fw_error error;
    jmp_buf *guard;
    block *blocks;
    char *free_at;
    size_t free_bytes;
    uint64_t allocations_left;
    size_t bytes_taken, most_bytes;
    deferred *cleanups;
};

static fw_context *root_of(fw_context *context) {
    return context->owner ? context->owner : context;
}

fw_context *fw_context_new(void) {
    fw_context *context = calloc(1, sizeof *context);
    if (context) {
        context->allocations_left = UINT64_MAX;
        context->most_bytes = SIZE_MAX;
    }
    return context;
}

void fw_context_free(fw_context *context) {
    if (!context) {
        return;
    }
    for (deferred *entry = context->cleanups; entry; entry = entry->next) {
        entry->cleanup(entry->resource);
    }
    fw_scratch_clear(context);
    free(context);
}

static void free_scratch(void *scratch) {
    fw_context_free(scratch);
}

fw_context *fw_scratch_new(fw_context *owner) {
    fw_context *scratch = fw_context_new();
    if (!scratch) {
        fw_fail(owner, FW_ERROR_MEMORY, "out of memory while compiling");
    }
    fw_defer(owner, free_scratch, scratch);
    scratch->owner = root_of(owner);
    scratch->most_bytes = owner->most_bytes;
    return scratch;
}

void fw_scratch_clear(fw_context *scratch) {
    while (scratch->blocks) {
        block *next = scratch->blocks->next;
        free(scratch->blocks);
        scratch->blocks = next;
    }
    scratch->free_bytes = scratch->bytes_taken = 0;
}

const fw_error *fw_context_error(const fw_context *context) {
    return &context->error;
}

void fw_context_limit_bytes(fw_context *context, size_t bytes) {
    context->most_bytes = bytes;
}

void fw_context_limit_allocations(fw_context *context, uint64_t count) {
    context->allocations_left = count;
}

bool fw_guard(fw_context *context, void (*work)(void *), void *state) {
    context = root_of(context);
    if (context->error.status == FW_OK) {
        jmp_buf here;
        jmp_buf *outer = context->guard;
        context->guard = &here;
        if (!setjmp(here)) {
            work(state);
        }
        context->guard = outer;
    }
    return context->error.status == FW_OK;
}

bool fw_attempt(fw_context *context, void (*work)(void *), void *state, fw_status tolerated,
                fw_error *reason) {
    context = root_of(context);
    if (fw_guard(context, work, state)) {
        return true;
    }
    if (context->error.status != tolerated) {
        longjmp(*context->guard, 1);
    }
    *reason = context->error;
    context->error.status = FW_OK;
    return false;
}

void fw_fail(fw_context *context, fw_status status, const char *format, ...) {
    context = root_of(context);
    va_list arguments;
    va_start(arguments, format);
    fw_error_set_list(&context->error, status, format, arguments);
    va_end(arguments);
    longjmp(*context->guard, 1);
}

static void *try_allocate(fw_context *context, size_t count, size_t size) {
    size_t bytes = 0;
    uint64_t *allowed = &root_of(context)->allocations_left;
    if (*allowed == 0 || __builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) {
        return NULL;
    }
    --*allowed;
    context->bytes_taken += bytes;
    if (context->bytes_taken > context->most_bytes) {
        return NULL;
    }
    bool alone = bytes + 1 > BLOCK_BYTES / 4; // With >=, GCC warns where BLOCK_BYTES is 0.
    if (!alone) {
        bytes = (FW_MAX(bytes, 1) + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    }
    if (alone || bytes > context->free_bytes) {
        size_t capacity = alone ? bytes : BLOCK_BYTES;
        block *fresh = calloc(1, sizeof(block) + capacity);
        if (!fresh) {
            return NULL;
        }
        fresh->next = context->blocks;
        context->blocks = fresh;
        if (alone) {
            return fresh->bytes;
        }
        context->free_at = (char *)fresh->bytes;
        context->free_bytes = capacity;
    }
    context->free_at += bytes;
    context->free_bytes -= bytes;
    return context->free_at - bytes;
}

static _Noreturn void run_out(fw_context *context) {
    if (context->bytes_taken > context->most_bytes) {
        fw_fail(context, FW_ERROR_LIMIT, "compiling it takes more than %zu MiB", context->most_bytes >> 20);
    }
    fw_fail(context, FW_ERROR_MEMORY, "out of memory while compiling");
}

void *fw_allocate(fw_context *context, size_t count, size_t size) {
    void *memory = try_allocate(context, count, size);
    if (!memory) {
        run_out(context);
    }
    return memory;
}

void *fw_duplicate(fw_context *context, const void *source, size_t count, size_t size) {
    void *copy = fw_allocate(context, count, size);
    return count ? memcpy(copy, source, count * size) : copy;
}

void fw_defer(fw_context *context, void (*cleanup)(void *), void *resource) {
    context = root_of(context);
    deferred *entry = try_allocate(context, 1, sizeof *entry);
    if (!entry) {
        cleanup(resource);
        run_out(context);
    }
    *entry = (deferred){context->cleanups, cleanup, resource};
    context->cleanups = entry;
}
