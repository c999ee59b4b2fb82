// Instructions to bytes.
#ifndef FW_CPU_X64_ENCODE_H
#define FW_CPU_X64_ENCODE_H

#include "cpu/isa.h"
#include "cpu/x64/forms.h"

typedef enum {
    X64_NONE = 0,
#define X(id, ...) X64_##id,
    FW_X64_FORMS(X)
#undef X
        X64_FORM_COUNT
} x64_form;

typedef enum { X64_LEGACY, X64_VEX, X64_EITHER, X64_EVEX, X64_MERGING, X64_ZEROING } x64_encoding;

// These two are EVEX under mask register 1.
static inline bool x64_is_masked(x64_encoding encoding) {
    return encoding == X64_MERGING || encoding == X64_ZEROING;
}

typedef struct {
    const char *mnemonic, *operands;
    x64_encoding encoding;
    uint8_t prefix, map, wide, opcode, extension;
} x64_form_info;

const x64_form_info *fw_x64_describe(x64_form form);

// The processor's own numbers.
enum {
    RAX = 0,
    RCX = 1,
    RDX = 2,
    RBX = 3,
    RSP = 4,
    RBP = 5,
    RSI = 6,
    RDI = 7,
    R8 = 8,
    R9 = 9,
    R10 = 10,
    R11 = 11,
    R12 = 12,
    R13 = 13,
    R14 = 14,
    R15 = 15
};
enum { X64_LONGEST = 15 };

// Fields that the form lacks are ignored. A fourth register goes in `immediate`.
typedef struct {
    x64_form form;
    int reg, vvvv;
    fw_operand rm;
    int32_t immediate;
    bool is_512; // Whether a whole vector has 512 bits, if the form allows either.
} x64_instruction;

static inline bool x64_is_evex(const x64_instruction *instruction) {
    x64_encoding encoding = fw_x64_describe(instruction->form)->encoding;
    return encoding == X64_EVEX || x64_is_masked(encoding) || (encoding == X64_EITHER && instruction->is_512);
}

// Returns how many bytes it wrote. An immediate comes last.
int fw_x64_encode(const x64_instruction *instruction, uint8_t *out);

#endif
