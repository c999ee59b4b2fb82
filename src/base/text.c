#include "base/text.h"

#include "base/os.h"
#include "base/vector.h"

#include <stdio.h>

// Reads the arguments twice, to measure and then to write. A list is open only while nothing can unwind.
#define APPEND(text, format)                                                                          \
    do {                                                                                              \
        va_list arguments;                                                                            \
        va_start(arguments, format);                                                                  \
        size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);                                \
        va_end(arguments);                                                                            \
        FW_RESERVE((text).context, text, (text).count + length + 1);                                  \
        va_start(arguments, format);                                                                  \
        (text).count += (uint32_t)vsnprintf((text).at + (text).count, length + 1, format, arguments); \
        va_end(arguments);                                                                            \
    } while (0)

void fw_print(fw_text *text, const char *format, ...) {
    APPEND(*text, format);
}

const char *fw_text_string(const fw_text *text) {
    return text->count ? text->at : "";
}

const char *fw_format(fw_context *context, const char *format, ...) {
    fw_text text = {.context = context};
    APPEND(text, format);
    return text.at;
}

void fw_print_quoted(fw_text *text, const char *string) {
    fw_print(text, "\"");
    for (const char *at = string; at && *at; at++) {
        bool is_escaped = *at == '"' || *at == '\\' || *at == '\n';
        fw_print(text, "%s%c", is_escaped ? "\\" : "", *at == '\n' ? 'n' : *at);
    }
    fw_print(text, "\"");
}

typedef struct {
    fw_context *context;
    void (*work)(void *);
    void *state;
    bool is_sound;
} guarded_work;

static void run_guarded(void *state) {
    guarded_work *guarded = state;
    guarded->is_sound = fw_guard(guarded->context, guarded->work, guarded->state);
}

bool fw_guard_in_c_locale(fw_context *context, void (*work)(void *), void *state) {
    guarded_work guarded = {context, work, state, false};
    fw_in_c_locale(run_guarded, &guarded);
    return guarded.is_sound;
}
