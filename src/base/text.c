#include "base/text.h"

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
