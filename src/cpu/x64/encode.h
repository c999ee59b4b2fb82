// Instructions to bytes.
#ifndef FW_CPU_X64_ENCODE_H
#define FW_CPU_X64_ENCODE_H

#include "cpu/x64/forms.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    X64_NONE,
#define X(id, ...) X64_##id,
    FW_X64_FORMS(X)
#undef X
        X64_FORM_COUNT
} x64_form;

typedef struct {
    const char *mnemonic, *operands;
    uint8_t prefix, map, wide, opcode, extension;
} x64_form_info;

const x64_form_info *fw_x64_describe(x64_form form);

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
enum { X64_LONGEST = 15 };

// A register, or the memory at `base + index * scale + offset`. A scale of 0 means no index.
typedef struct {
    bool is_memory;
    uint8_t base, index, scale;
    int32_t offset;
} x64_operand;

static inline x64_operand x64_register(int number) {
    return (x64_operand){.base = (uint8_t)number};
}

static inline x64_operand x64_memory(int base, int64_t offset) {
    return (x64_operand){.is_memory = true, .base = (uint8_t)base, .offset = (int32_t)offset};
}

static inline x64_operand x64_indexed(int base, int index, int scale, int64_t offset) {
    return (x64_operand){true, (uint8_t)base, (uint8_t)index, (uint8_t)scale, (int32_t)offset};
}

// Fields that the form lacks are ignored. A fourth register goes in `immediate`.
typedef struct {
    x64_form form;
    int reg, vvvv;
    x64_operand rm;
    int32_t immediate;
} x64_instruction;

// Returns how many bytes it wrote. An immediate comes last.
int fw_x64_encode(const x64_instruction *instruction, uint8_t *out);

#endif
