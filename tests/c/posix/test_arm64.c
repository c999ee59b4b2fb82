// Every AArch64 form, with random operands, against binutils' assembler.
#include "base/text.h"
#include "check.h"
#include "cpu/arm64/encode.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SAMPLES = 50 };

// Appends its text, and returns its word.
static uint32_t random_instruction(uint64_t *random, arm64_form form, fw_text *text) {
    const arm64_form_info *info = fw_arm64_describe(form);
    arm64_instruction made = {.form = form};
    for (const char *at = info->syntax; *at; at++) {
        if (*at != '%') {
            fw_print(text, "%c", *at);
        } else if (*++at == 'i') {
            int64_t count = INT64_C(1) << FW_MIN(info->immediate.width, 20);
            made.immediate = abs(info->immediate.unit) * (int32_t)random_between(random, 1, count - 1);
            fw_print(text, "%d", made.immediate);
        } else {
            int *fields[] = {&made.d, &made.m, &made.n};
            int number = (int)random_between(random, 0, 30);
            *fields[(*at >= 'm') + (*at == 'n')] = number;
            fw_print(text, "%d", number);
        }
    }
    return fw_arm64_encode(&made);
}

TEST(the_assembler_makes_the_same_words) {
    check_needs_program("aarch64-linux-gnu-as");
    char path[] = "assembled-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    CHECK(file);
    size_t count = (size_t)(ARM64_FORM_COUNT - 1) * SAMPLES;
    uint32_t *words = FW_NEW(context, uint32_t, count);
    const char **lines = FW_NEW(context, const char *, count);
    uint64_t random = 1;
    for (size_t n = 0; n < count; n++) {
        fw_text text = {.context = context};
        words[n] = random_instruction(&random, (arm64_form)(1 + n / SAMPLES), &text);
        CHECK(fprintf(file, "%s\n", lines[n] = fw_text_string(&text)) > 0);
    }
    CHECK(fclose(file) == 0);
    // NOLINTNEXTLINE(bugprone-command-processor): the command is fixed, but for the name that mkstemp chose.
    FILE *code = popen(fw_format(context,
                                 "f=%s; aarch64-linux-gnu-as -o $f.o $f && aarch64-linux-gnu-objcopy -O "
                                 "binary $f.o && cat $f.o; rm $f.o",
                                 path),
                       "r");
    CHECK(code);
    size_t matched = 0;
    uint32_t word = 0;
    while (matched < count && fread(&word, sizeof word, 1, code) == 1 && word == words[matched]) {
        matched++;
    }
    pclose(code);
    unlink(path);
    CHECK_THAT(matched == count, "%s is %08x, not %08x", lines[matched], word, words[matched]);
}
