// Text built in a context's arena.
#ifndef FW_BASE_TEXT_H
#define FW_BASE_TEXT_H

#include "base/context.h"

// Starts as `{.context = context}`.
typedef struct {
    fw_context *context;
    char *at;
    uint32_t count, capacity;
} fw_text;

void fw_print(fw_text *text, const char *format, ...) FW_PRINTF(2);
void fw_print_quoted(fw_text *text, const char *string); // With `\"`, `\\` and `\n` as escapes.
const char *fw_text_string(const fw_text *text);
const char *fw_format(fw_context *context, const char *format, ...) FW_PRINTF(2);

// Runs `work` as `fw_guard` does, with numbers printed and read the same way in any locale.
bool fw_guard_in_c_locale(fw_context *context, void (*work)(void *), void *state);

#endif
