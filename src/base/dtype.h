// Element types, devices, and single values in memory.
#ifndef FW_BASE_DTYPE_H
#define FW_BASE_DTYPE_H

#include <fatwood.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// X(id, name, bytes, the type that holds it in a register)
// An opaque value (complex, sparse, a Python object) only travels between the host's operators.
#define FW_DTYPES(X)         \
    X(BOOL, "bool", 1, BOOL) \
    X(U8, "u8", 1, I32)      \
    X(I8, "i8", 1, I32)      \
    X(I16, "i16", 2, I32)    \
    X(I32, "i32", 4, I32)    \
    X(I64, "i64", 8, I64)    \
    X(F16, "f16", 2, F32)    \
    X(BF16, "bf16", 2, F32)  \
    X(F32, "f32", 4, F32)    \
    X(F64, "f64", 8, F64)    \
    X(OPAQUE, "opaque", 0, OPAQUE)

// The element types have the numbers that fatwood.h gives them, which run from 0, so a cast converts between
// `fw_dtype` and `fw_type`.
#define FW_ELEMENT_TYPES 10
#define FW_TYPE_OPAQUE FW_ELEMENT_TYPES
#define FW_DTYPE_COUNT (FW_ELEMENT_TYPES + 1)

typedef enum {
#define X(id, ...) FW_##id = FW_TYPE_##id,
    FW_DTYPES(X)
#undef X
} fw_dtype;

const char *fw_dtype_name(fw_dtype dtype);
int fw_dtype_bytes(fw_dtype dtype);

// One of bool, i32, i64, f32 and f64: the only types that arithmetic is done in.
fw_dtype fw_dtype_register(fw_dtype dtype);

static inline bool fw_is_float(fw_dtype dtype) {
    return dtype == FW_F16 || dtype == FW_BF16 || dtype == FW_F32 || dtype == FW_F64;
}

static inline bool fw_is_half(fw_dtype dtype) {
    return dtype == FW_F16 || dtype == FW_BF16;
}

static inline bool fw_is_integer(fw_dtype dtype) {
    return dtype == FW_U8 || dtype == FW_I8 || dtype == FW_I16 || dtype == FW_I32 || dtype == FW_I64;
}

// The CPU is 0, and CUDA device n is 1 + n.
typedef uint32_t fw_device;
enum { FW_CPU = 0, FW_MAX_DEVICES = 65 };

// One element: `real` for the float types, `integer` for the others.
typedef union {
    int64_t integer;
    double real;
} fw_scalar;

fw_scalar fw_scalar_load(fw_dtype dtype, const void *data, int64_t index);
void fw_scalar_store(fw_dtype dtype, void *data, int64_t index, fw_scalar value);

// PyTorch's conversion. Floats round to nearest even, and reach the half types through f32. A float becomes
// an integer by truncation to i64 (i32 for the narrower signed types) and wrapping; what does not fit there
// converts as this processor has it.
fw_scalar fw_scalar_cast(fw_dtype to, fw_dtype from, fw_scalar value);

float fw_f16_to_float(uint16_t bits);
uint16_t fw_f16_from_float(float value);
float fw_bf16_to_float(uint16_t bits);
uint16_t fw_bf16_from_float(float value);
float fw_e4m3_to_float(uint8_t bits);
uint8_t fw_e4m3_from_float(float value); // It saturates.

#endif
