// Encodes one instruction from its row in forms.h. The row's string of operands says which fields are
// present. It writes a legacy, VEX or EVEX prefix, the opcode, the ModRM and SIB bytes with any offset, and
// the immediate.
#include "cpu/x64/encode.h"

#include "base/context.h"

const x64_form_info *fw_x64_describe(x64_form form) {
    static const x64_form_info table[X64_FORM_COUNT] = {
#define X(id, mnemonic, operands, encoding, ...) \
    [X64_##id] = {mnemonic, operands, X64_##encoding, __VA_ARGS__},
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

// EVEX scales an offset of one byte, so it takes the long form instead.
static uint8_t *put_address(uint8_t *out, int reg, fw_operand rm, bool is_evex) {
    int base = rm.base & 7;
    if (!rm.is_memory) {
        *out++ = (uint8_t)(0xc0 | (reg & 7) << 3 | base);
        return out;
    }
    // As a base, the number of rbp needs an offset, and that of rsp needs an index byte.
    int mode =
        (is_evex ? rm.offset == 0 : rm.offset == (int8_t)rm.offset) ? rm.offset != 0 || base == RBP : 2;
    bool has_index_byte = rm.scale || base == RSP;
    *out++ = (uint8_t)(mode << 6 | (reg & 7) << 3 | (has_index_byte ? RSP : base));
    if (has_index_byte) {
        *out++ = (uint8_t)((rm.scale ? __builtin_ctz(rm.scale) << 6 | (rm.index & 7) << 3 : RSP << 3) | base);
    }
    return put_integer(out, rm.offset, mode == 2 ? 4 : mode);
}

// The fields of an instruction that its operands set.
typedef struct {
    int reg, vvvv;
    fw_operand rm;
    int32_t immediate;
    int immediate_bytes;
    int halvings; // Of a whole vector, to get its largest operand.
    bool has_rm, has_byte_register;
} fields;

static fields fields_of(const x64_instruction *instruction, const x64_form_info *form) {
    fields found = {.reg = form->extension, .immediate = instruction->immediate, .halvings = 2};
    for (const char *operand = form->operands; *operand; operand += 2) {
        found.halvings = FW_MIN(found.halvings, operand[1] == 'y' ? 0 : 2 - (operand[1] == 'h'));
        switch (operand[0]) {
        case 'r':
            found.reg = instruction->reg;
            found.has_byte_register = operand[1] == 'b' && found.reg >= RSP;
            break;
        case 'v': found.vvvv = instruction->vvvv; break;
        case 'i': found.immediate_bytes = operand[1] == 'b' ? 1 : 4; break;
        case '4':
            found.immediate_bytes = 1;
            found.immediate <<= 4;
            break;
        default:
            found.rm = instruction->rm;
            found.has_rm = true;
            break;
        }
    }
    return found;
}

int fw_x64_encode(const x64_instruction *instruction, uint8_t *out) {
    const x64_form_info *form = fw_x64_describe(instruction->form);
    fields f = fields_of(instruction, form);
    uint8_t *at = out;
    int index_bit = f.rm.scale ? f.rm.index >> 3 : f.rm.base >> 4;
    int high_bits = (f.reg >> 3 & 1) << 2 | index_bit << 1 | (f.rm.base >> 3 & 1);
    if (x64_is_evex(instruction)) {
        *at++ = 0x62;
        *at++ = (uint8_t)((~high_bits & 7) << 5 | (~f.reg & 16) | form->map);
        *at++ = (uint8_t)((form->wide != 0) << 7 | (~f.vvvv & 15) << 3 | 4 | form->prefix);
        *at++ = (uint8_t)((form->encoding == X64_ZEROING) << 7 | (2 - f.halvings) << 5 | (~f.vvvv & 16) >> 1 |
                          x64_is_masked(form->encoding));
    } else if (form->encoding != X64_LEGACY) {
        int common = (~f.vvvv & 15) << 3 | (f.halvings == 0) << 2 | form->prefix;
        bool is_short = form->map == 1 && form->wide != 1 && !(high_bits & 3);
        *at++ = is_short ? 0xc5 : 0xc4;
        if (!is_short) {
            *at++ = (uint8_t)((~high_bits & 7) << 5 | form->map);
        }
        *at++ = (uint8_t)((is_short ? !(high_bits >> 2) : form->wide == 1) << 7 | common);
    } else {
        at = put_integer(at, 0x66, form->prefix);
        at = put_integer(at, 0x40 | form->wide << 3 | high_bits,
                         form->wide || high_bits || f.has_byte_register);
        at = put_integer(at, 0x0f, form->map);
    }
    *at++ = form->opcode;
    at = f.has_rm ? put_address(at, f.reg, f.rm, x64_is_evex(instruction)) : at;
    return (int)(put_integer(at, f.immediate, f.immediate_bytes) - out);
}
