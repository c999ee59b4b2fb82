// Every x86-64 form, with random operands, against binutils' disassembler.
#include "base/text.h"
#include "check.h"
#include "cpu/x64/encode.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SAMPLES = 200, FIRST_PLAIN_PREDICATE = 32 };

static void print_register(fw_text *text, char size, int number) {
    static const char *const stems[] = {"ax", "cx", "dx", "bx", "sp", "bp", "si", "di"};
    if (size == 'k') {
        fw_print(text, "k%d", number);
    } else if (!strchr("bwdq", size)) {
        fw_print(text, "%cmm%d", size >= 'x' ? size : 'x', number);
    } else if (number >= R8) {
        fw_print(text, "r%d%.*s", number, size != 'q', &size);
    } else if (size == 'b') {
        fw_print(text, "%.*sl", number < RSP ? 1 : 2, stems[number]);
    } else {
        fw_print(text, "%.*s%s", size != 'w', size == 'q' ? "r" : "e", stems[number]);
    }
}

static void print_memory(fw_text *text, char size, fw_operand memory) {
    static const char *const widths[128] = {['b'] = "BYTE",    ['1'] = "BYTE",   ['w'] = "WORD",
                                            ['2'] = "WORD",    ['d'] = "DWORD",  ['4'] = "DWORD",
                                            ['q'] = "QWORD",   ['8'] = "QWORD",  ['x'] = "XMMWORD",
                                            ['y'] = "YMMWORD", ['z'] = "ZMMWORD"};
    fw_print(text, "%s%s[", size == '-' ? "" : widths[(int)size], size == '-' ? "" : "PTR");
    print_register(text, 'q', memory.base);
    if (memory.scale) {
        fw_print(text, "+");
        print_register(text, 'q', memory.index);
        fw_print(text, "*%d", memory.scale);
    }
    if (memory.offset || (memory.base & 7) == RBP) {
        fw_print(text, "%c0x%x", memory.offset < 0 ? '-' : '+', abs(memory.offset));
    }
    fw_print(text, "]");
}

// x, y and z are the sizes of the registers of those names.
static char absolute_size(const x64_instruction *instruction, char size) {
    const char *relative = strchr("uhy", size);
    return relative ? "zyx8"[strlen(relative) - x64_is_evex(instruction)] : size;
}

// As the disassembler would print it, without spaces. `end` is the address after it.
static const char *expected_text(fw_context *context, const x64_instruction *instruction, long end) {
    const x64_form_info *form = fw_x64_describe(instruction->form);
    fw_text text = {.context = context};
    fw_print(&text, "%s", form->mnemonic);
    for (const char *operand = form->operands; *operand; operand += 2) {
        fw_print(&text, "%s", operand == form->operands ? "" : ",");
        char size = absolute_size(instruction, operand[1]);
        switch (operand[0]) {
        case 'r': print_register(&text, size, instruction->reg); break;
        case 'v': print_register(&text, size, instruction->vvvv); break;
        case '4': print_register(&text, size, instruction->immediate); break;
        case 'i':
            fw_print(&text, "0x%lx", instruction->immediate + (form->mnemonic[0] == 'j' ? end : 0));
            break;
        default:
            if (instruction->rm.is_memory) {
                print_memory(&text, size, instruction->rm);
            } else {
                print_register(&text, size, instruction->rm.base);
            }
        }
        if (operand == form->operands && x64_is_masked(form->encoding)) {
            fw_print(&text, "{k1}%s", form->encoding == X64_ZEROING ? "{z}" : "");
        }
    }
    return fw_text_string(&text);
}

static x64_instruction random_instruction(uint64_t *random, x64_form form) {
    static const int32_t offsets[] = {0, 0, 1, 127, 128, -128, -129, 100000};
    const char *operands = fw_x64_describe(form)->operands;
    x64_instruction made = {.form = form, .is_512 = random_between(random, 0, 1)};
    int last = x64_is_evex(&made) ? 31 : 15;
    made.reg = (int)random_between(random, 0, strstr(operands, "rk") ? 7 : last);
    made.vvvv = (int)random_between(random, 0, last);
    made.rm = fw_register((int)random_between(random, 0, strstr(operands, "Rk") ? 7 : last));
    if (strchr(operands, 'M') || (!strchr(operands, 'R') && random_between(random, 0, 2))) {
        int index = (int)random_between(random, 0, 15);
        int scale = index == RSP ? 0 : (1 << random_between(random, 0, 4)) / 2;
        made.rm = fw_indexed(made.rm.base & 15, index, scale,
                             offsets[random_between(random, 0, FW_COUNT(offsets) - 1)]);
    }
    // Lower immediates would make the disassembler name a comparison's predicate.
    made.immediate =
        (int32_t)(strstr(operands, "4y") ? random_between(random, 0, 15)
                                         : random_between(random, FIRST_PLAIN_PREDICATE,
                                                          strstr(operands, "ib") ? 255 : 1 << 30));
    return made;
}

static bool read_instruction(FILE *listing, char *text, size_t capacity) {
    char line[256];
    while (fgets(line, sizeof line, listing)) {
        const char *start = strstr(line, ":\t");
        start = start && start[2] == '{' ? strchr(start, '}') - 1 : start; // It marks a needless EVEX.
        size_t length = 0;
        for (const char *at = start ? start + 2 : ""; *at && length + 1 < capacity; at++) {
            text[length] = *at;
            length += *at > ' ';
        }
        text[length] = 0;
        if (start) {
            return true;
        }
    }
    return false;
}

TEST(the_disassembler_reads_what_was_meant) {
    check_needs_program("x86_64-linux-gnu-objdump");
    char path[] = "encoded-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "wb");
    CHECK(file);
    size_t count = (size_t)(X64_FORM_COUNT - 1) * SAMPLES;
    const char **expected = FW_NEW(context, const char *, count);
    uint64_t random = 1;
    for (size_t n = 0; n < count; n++) {
        uint8_t bytes[X64_LONGEST];
        x64_instruction instruction = random_instruction(&random, (x64_form)(1 + n / SAMPLES));
        CHECK(fwrite(bytes, (size_t)fw_x64_encode(&instruction, bytes), 1, file) == 1);
        expected[n] = expected_text(context, &instruction, ftell(file));
    }
    CHECK(fclose(file) == 0);
    const char *command = fw_format(
        context, "x86_64-linux-gnu-objdump -D -b binary -m i386:x86-64 -M intel --no-show-raw-insn %s", path);
    // NOLINTNEXTLINE(bugprone-command-processor): the command is fixed, but for the name that mkstemp chose.
    FILE *listing = popen(command, "r");
    CHECK(listing);
    size_t matched = 0;
    char actual[256] = "";
    while (matched < count && read_instruction(listing, actual, sizeof actual) &&
           strcmp(actual, expected[matched]) == 0) {
        matched++;
    }
    pclose(listing);
    unlink(path);
    CHECK_THAT(matched == count, "meant %s, and got %s", expected[matched], actual);
}
