// Instructions to bytes.
#ifndef FW_CPU_X64_ENCODE_H
#define FW_CPU_X64_ENCODE_H

#include "cpu/isa.h"
#include "cpu/x64/forms.h"

typedef enum {
    X64_NONE,
#define X(id, ...) X64_##id,
    FW_X64_FORMS(X)
#undef X
        X64_FORM_COUNT
} x64_form;

// The last two are EVEX under mask register 1.
typedef enum { X64_LEGACY, X64_VEX, X64_EITHER, X64_EVEX, X64_MERGING, X64_ZEROING } x64_encoding;

typedef struct {
    const char *mnemonic, *operands;
    x64_encoding encoding;
    uint8_t prefix, map, wide, opcode, extension;
} x64_form_info;

const x64_form_info *fw_x64_describe(x64_form form);

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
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
    return encoding > X64_EITHER || (encoding == X64_EITHER && instruction->is_512);
}

// Returns how many bytes it wrote. An immediate comes last.
int fw_x64_encode(const x64_instruction *instruction, uint8_t *out);

#endif
