// A kernel keeps its values in a frame that its caller gives it, so every kernel has the same prologue. That
// takes far less than a page of the stack, and needs no probe. The C compiler probes for the frame.
#include "cpu/x64/linkage.h"

#include "base/os.h"
#include "cpu/x64/encode.h"

#include <string.h>

// Microsoft's convention also preserves the low 16 bytes of ten vector registers, and a caller leaves room
// for its callee to store four arguments. The last 8 bytes align the stack.
enum { FIRST_KEPT_VECTOR = 6, KEPT_VECTORS = 10, VECTOR_BYTES = 16, HOME_BYTES = 32 };
enum { STACK_BYTES = HOME_BYTES + KEPT_VECTORS * VECTOR_BYTES + 8 };

static const uint8_t microsoft_preserved[] = {RBX, RBP, RSI, RDI, R12, R13, R14, R15};
static const uint8_t system_v_preserved[] = {RBX, RBP, R12, R13,
                                             R14, R15, RAX}; // The last one aligns the stack.
static const uint8_t arguments[][2] = {{RDI, RSI}, {RCX, RDX}};

// The operations of unwind codes. The second and the third are followed by a slot that holds a number.
enum { UWOP_PUSH_NONVOL = 0, UWOP_ALLOC_LARGE = 1, UWOP_SAVE_XMM128 = 8 };
enum { UNWIND_SLOTS = sizeof microsoft_preserved + 2 + 2 * KEPT_VECTORS };

// Windows reads the codes from the prologue's last instruction to its first, so they are filled in backward.
typedef struct {
    const uint8_t *start;
    uint16_t slots[UNWIND_SLOTS];
    int first;
} unwind_codes;

static uint8_t *put(uint8_t *at, x64_form form, int reg, fw_operand rm, int32_t immediate) {
    return at +
           fw_x64_encode(&(x64_instruction){.form = form, .reg = reg, .rm = rm, .immediate = immediate}, at);
}

static void add_code(unwind_codes *codes, const uint8_t *end, int operation, int reg, int number) {
    if (operation != UWOP_PUSH_NONVOL) {
        codes->slots[--codes->first] = (uint16_t)number;
    }
    codes->slots[--codes->first] = (uint16_t)((end - codes->start) | operation << 8 | reg << 12);
}

static fw_operand place_of_vector(int n) {
    return fw_memory(RSP, HOME_BYTES + n * VECTOR_BYTES);
}

static uint8_t *put_microsoft_prologue(uint8_t *at, unwind_codes *codes) {
    *codes = (unwind_codes){.start = at, .first = UNWIND_SLOTS};
    for (size_t n = 0; n < sizeof microsoft_preserved; n++) {
        at = put(at, X64_PUSH, 0, fw_register(microsoft_preserved[n]), 0);
        add_code(codes, at, UWOP_PUSH_NONVOL, microsoft_preserved[n], 0);
    }
    at = put(at, X64_ADD_NUMBER, 0, fw_register(RSP), -STACK_BYTES);
    add_code(codes, at, UWOP_ALLOC_LARGE, 0, STACK_BYTES / 8);
    for (int n = 0; n < KEPT_VECTORS; n++) {
        at = put(at, X64_VSTORE_HALF, FIRST_KEPT_VECTOR + n, place_of_vector(n), 0);
        add_code(codes, at, UWOP_SAVE_XMM128, FIRST_KEPT_VECTOR + n,
                 place_of_vector(n).offset / VECTOR_BYTES);
    }
    return at;
}

// Windows knows an epilogue by its instructions: an addition to rsp, pops in their short form, and a return.
static uint8_t *put_microsoft_epilogue(uint8_t *at) {
    enum { REX_B = 0x41, SHORT_POP = 0x58 };
    at = put(at, X64_VZEROUPPER, 0, fw_register(0), 0);
    for (int n = 0; n < KEPT_VECTORS; n++) {
        at = put(at, X64_VLOAD_HALF, FIRST_KEPT_VECTOR + n, place_of_vector(n), 0);
    }
    at = put(at, X64_ADD_NUMBER, 0, fw_register(RSP), STACK_BYTES);
    for (size_t n = sizeof microsoft_preserved; n-- > 0;) {
        if (microsoft_preserved[n] >= R8) {
            *at++ = REX_B;
        }
        *at++ = SHORT_POP + microsoft_preserved[n] % R8;
    }
    return put(at, X64_RET, 0, fw_register(0), 0);
}

uint8_t *fw_x64_put_prologue(uint8_t *at) {
    if (FW_HAS_MICROSOFT_ABI) {
        return put_microsoft_prologue(at, &(unwind_codes){0});
    }
    for (size_t n = 0; n < sizeof system_v_preserved; n++) {
        at = put(at, X64_PUSH, 0, fw_register(system_v_preserved[n]), 0);
    }
    return at;
}

uint8_t *fw_x64_put_epilogue(uint8_t *at) {
    if (FW_HAS_MICROSOFT_ABI) {
        return put_microsoft_epilogue(at);
    }
    for (size_t n = sizeof system_v_preserved; n-- > 0;) {
        at = put(at, X64_POP, 0, fw_register(system_v_preserved[n]), 0);
    }
    return put(put(at, X64_VZEROUPPER, 0, fw_register(0), 0), X64_RET, 0, fw_register(0), 0);
}

uint8_t *fw_x64_take_argument(uint8_t *at, int to, int number) {
    return put(at, X64_LOAD64, to, fw_register(arguments[FW_HAS_MICROSOFT_ABI][number]), 0);
}

uint8_t *fw_x64_pass_argument(uint8_t *at, int from) {
    return put(at, X64_LOAD64, arguments[FW_HAS_MICROSOFT_ABI][0], fw_register(from), 0);
}

int fw_x64_describe_prologue(uint8_t *out) {
    enum { VERSION = 1, NO_FRAME_POINTER = 0 };
    if (!FW_HAS_MICROSOFT_ABI) {
        return 0;
    }
    uint8_t code[FW_LONGEST_ACTION];
    unwind_codes codes;
    uint8_t length = (uint8_t)(put_microsoft_prologue(code, &codes) - code);
    const uint8_t header[] = {VERSION, length, UNWIND_SLOTS, NO_FRAME_POINTER};
    memcpy(out, header, sizeof header);
    memcpy(out + sizeof header, codes.slots, sizeof codes.slots);
    return sizeof header + sizeof codes.slots;
}
