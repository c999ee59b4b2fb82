#include "cpu/arm64/encode.h"

#define NO {0, 0, 1}
#define OFFSET_1 {10, 12, 1}
#define OFFSET_2 {10, 12, 2}
#define OFFSET_4 {10, 12, 4}
#define OFFSET_8 {10, 12, 8}
#define OFFSET_16 {10, 12, 16}
#define HALFWORD {5, 16, 1}
#define SHIFT {10, 6, 1}
#define BYTE {11, 4, 1}
#define DISTANCE {0, 26, 4}
#define LEFT_32 {16, 5, 1}
#define LEFT_64 {16, 6, 1}
#define RIGHT_32 {16, 5, -1}
#define RIGHT_64 {16, 6, -1}

const arm64_form_info *fw_arm64_describe(arm64_form form) {
    static const arm64_form_info table[ARM64_FORM_COUNT] = {
#define X(id, syntax, bits, immediate) [ARM64_##id] = {syntax, bits, immediate},
        FW_ARM64_FORMS(X)
#undef X
    };
    return &table[form];
}

bool fw_arm64_reaches(arm64_form form, int32_t offset) {
    arm64_immediate field = fw_arm64_describe(form)->immediate;
    return offset >= 0 && offset % field.unit == 0 && offset / field.unit < 1 << field.width;
}

uint32_t fw_arm64_encode(const arm64_instruction *instruction) {
    const arm64_form_info *form = fw_arm64_describe(instruction->form);
    arm64_immediate field = form->immediate;
    uint32_t immediate = (uint32_t)(instruction->immediate / field.unit) & ((1U << field.width) - 1);
    return form->bits | (uint32_t)(instruction->d | instruction->n << 5 | instruction->m << 16) |
           immediate << field.position;
}
