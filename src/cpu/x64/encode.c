#include "cpu/x64/encode.h"

const x64_form_info *fw_x64_describe(x64_form form) {
    static const x64_form_info table[X64_FORM_COUNT] = {
#define X(id, ...) [X64_##id] = {__VA_ARGS__},
        FW_X64_FORMS(X)
#undef X
    };
    return &table[form];
}

static uint8_t *put_integer(uint8_t *out, int32_t value, int bytes) {
    for (int n = 0; n < bytes; n++) {
        *out++ = (uint8_t)((uint32_t)value >> 8 * n);
    }
    return out;
}

static uint8_t *put_address(uint8_t *out, int reg, x64_operand rm) {
    int base = rm.base & 7;
    if (!rm.is_memory) {
        *out++ = (uint8_t)(0xc0 | (reg & 7) << 3 | base);
        return out;
    }
    // As a base, the number of rbp needs an offset, and that of rsp needs an index byte.
    int mode = rm.offset == (int8_t)rm.offset ? rm.offset != 0 || base == RBP : 2;
    bool has_index_byte = rm.scale || base == RSP;
    *out++ = (uint8_t)(mode << 6 | (reg & 7) << 3 | (has_index_byte ? RSP : base));
    if (has_index_byte) {
        *out++ = (uint8_t)((rm.scale ? __builtin_ctz(rm.scale) << 6 | (rm.index & 7) << 3 : RSP << 3) | base);
    }
    return put_integer(out, rm.offset, mode == 2 ? 4 : mode);
}

int fw_x64_encode(const x64_instruction *instruction, uint8_t *out) {
    const x64_form_info *form = fw_x64_describe(instruction->form);
    int reg = form->extension;
    int vvvv = 0;
    int immediate_bytes = 0;
    int32_t immediate = instruction->immediate;
    x64_operand rm = {0};
    bool has_rm = false;
    bool is_long = false;
    bool has_byte_register = false;
    for (const char *operand = form->operands; *operand; operand += 2) {
        is_long |= operand[1] == 'y';
        switch (operand[0]) {
        case 'r':
            reg = instruction->reg;
            has_byte_register = operand[1] == 'b' && reg >= RSP;
            break;
        case 'v': vvvv = instruction->vvvv; break;
        case 'i': immediate_bytes = operand[1] == 'b' ? 1 : 4; break;
        case '4':
            immediate_bytes = 1;
            immediate <<= 4;
            break;
        default:
            rm = instruction->rm;
            has_rm = true;
            break;
        }
    }
    uint8_t *at = out;
    int high_bits = (reg >> 3) << 2 | (rm.scale ? rm.index >> 3 : 0) << 1 | rm.base >> 3;
    if (form->mnemonic[0] == 'v') {
        int common = (~vvvv & 15) << 3 | is_long << 2 | form->prefix;
        bool is_short = form->map == 1 && !form->wide && !(high_bits & 3);
        *at++ = is_short ? 0xc5 : 0xc4;
        if (!is_short) {
            *at++ = (uint8_t)((~high_bits & 7) << 5 | form->map);
        }
        *at++ = (uint8_t)((is_short ? !(high_bits >> 2) : form->wide) << 7 | common);
    } else {
        at = put_integer(at, 0x66, form->prefix);
        at =
            put_integer(at, 0x40 | form->wide << 3 | high_bits, form->wide || high_bits || has_byte_register);
        at = put_integer(at, 0x0f, form->map);
    }
    *at++ = form->opcode;
    at = has_rm ? put_address(at, reg, rm) : at;
    return (int)(put_integer(at, immediate, immediate_bytes) - out);
}
