// Instructions to words.
#ifndef FW_CPU_ARM64_ENCODE_H
#define FW_CPU_ARM64_ENCODE_H

#include "cpu/arm64/forms.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    ARM64_NONE = 0,
#define X(id, ...) ARM64_##id,
    FW_ARM64_FORMS(X)
#undef X
        ARM64_FORM_COUNT
} arm64_form;

// An immediate is a multiple of `unit`, which takes `width` bits from `position` up.
typedef struct {
    int position, width, unit;
} arm64_immediate;

typedef struct {
    const char *syntax;
    uint32_t bits;
    arm64_immediate immediate;
} arm64_form_info;

const arm64_form_info *fw_arm64_describe(arm64_form form);

// Registers that the form lacks are 0.
typedef struct {
    arm64_form form;
    int d, n, m;
    int32_t immediate;
} arm64_instruction;

// Whether the form's immediate can be this offset.
bool fw_arm64_reaches(arm64_form form, int32_t offset);

uint32_t fw_arm64_encode(const arm64_instruction *instruction);

#endif
