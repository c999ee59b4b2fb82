#include "base/dtype.h"

#include <math.h>

static const struct {
    const char *name;
    int bytes;
    fw_dtype held_in;
} dtypes[FW_DTYPE_COUNT] = {
#define X(id, name, bytes, held_in) [FW_##id] = {name, bytes, FW_##held_in},
    FW_DTYPES(X)
#undef X
};

const char *fw_dtype_name(fw_dtype dtype) {
    return dtypes[dtype].name;
}

int fw_dtype_bytes(fw_dtype dtype) {
    return dtypes[dtype].bytes;
}

fw_dtype fw_dtype_register(fw_dtype dtype) {
    return dtypes[dtype].held_in;
}

typedef union {
    float value;
    uint32_t bits;
} single;

float fw_f16_to_float(uint16_t bits) {
    int exponent = bits >> 10 & 31;
    uint32_t fraction = bits & 1023U;
    single result = {.value = (float)fraction * 0x1p-24F};
    if (exponent) {
        result.bits = (uint32_t)(exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    }
    result.bits |= (uint32_t)(bits >> 15) << 31;
    return result.value;
}

uint16_t fw_f16_from_float(float value) {
    uint32_t sign = (single){value}.bits >> 16 & 0x8000U;
    single magnitude = {fabsf(value)};
    if (!(magnitude.value < 65520.0F)) {
        return (uint16_t)(sign | (isnan(value) ? 0x7e00U : 0x7c00U));
    }
    if (magnitude.value < 0x1p-14F) {
        return (uint16_t)(sign | (uint32_t)nearbyintf(magnitude.value * 0x1p24F));
    }
    uint32_t rounded = magnitude.bits + 0xfffU + (magnitude.bits >> 13 & 1U);
    return (uint16_t)(sign | (rounded - (112U << 23)) >> 13);
}

float fw_bf16_to_float(uint16_t bits) {
    return (single){.bits = (uint32_t)bits << 16}.value;
}

uint16_t fw_bf16_from_float(float value) {
    uint32_t bits = (single){value}.bits;
    return (uint16_t)(isnan(value) ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

fw_scalar fw_scalar_load(fw_dtype dtype, const void *data, int64_t index) {
    switch (dtype) {
    case FW_BOOL: return (fw_scalar){.integer = ((const uint8_t *)data)[index] != 0};
    case FW_U8: return (fw_scalar){.integer = ((const uint8_t *)data)[index]};
    case FW_I8: return (fw_scalar){.integer = ((const int8_t *)data)[index]};
    case FW_I16: return (fw_scalar){.integer = ((const int16_t *)data)[index]};
    case FW_I32: return (fw_scalar){.integer = ((const int32_t *)data)[index]};
    case FW_I64: return (fw_scalar){.integer = ((const int64_t *)data)[index]};
    case FW_F16: return (fw_scalar){.real = fw_f16_to_float(((const uint16_t *)data)[index])};
    case FW_BF16: return (fw_scalar){.real = fw_bf16_to_float(((const uint16_t *)data)[index])};
    case FW_F32: return (fw_scalar){.real = ((const float *)data)[index]};
    case FW_F64: return (fw_scalar){.real = ((const double *)data)[index]};
    default: return (fw_scalar){0};
    }
}

void fw_scalar_store(fw_dtype dtype, void *data, int64_t index, fw_scalar value) {
    switch (dtype) {
    case FW_BOOL:
    case FW_U8:
    case FW_I8: ((uint8_t *)data)[index] = (uint8_t)value.integer; break;
    case FW_I16: ((int16_t *)data)[index] = (int16_t)value.integer; break;
    case FW_I32: ((int32_t *)data)[index] = (int32_t)value.integer; break;
    case FW_I64: ((int64_t *)data)[index] = value.integer; break;
    case FW_F16: ((uint16_t *)data)[index] = fw_f16_from_float((float)value.real); break;
    case FW_BF16: ((uint16_t *)data)[index] = fw_bf16_from_float((float)value.real); break;
    case FW_F32: ((float *)data)[index] = (float)value.real; break;
    case FW_F64: ((double *)data)[index] = value.real; break;
    default: break;
    }
}

// A float that no integer holds converts as this processor's instructions have it, as it does in eager.
static int64_t truncate_for(fw_dtype to, double value) {
    int64_t least = to == FW_I64 || to == FW_U8 ? INT64_MIN : INT32_MIN;
    if (trunc(value) >= (double)least && value < -(double)least) {
        return (int64_t)value;
    }
#ifdef __aarch64__
    return isnan(value) ? 0 : least ^ -(value > 0);
#else
    return least;
#endif
}

fw_scalar fw_scalar_cast(fw_dtype to, fw_dtype from, fw_scalar value) {
    if (to == FW_BOOL) {
        return (fw_scalar){.integer = fw_is_float(from) ? value.real != 0 : value.integer != 0};
    }
    if (fw_is_float(to) && !fw_is_float(from)) {
        value.real = to == FW_F64 ? (double)value.integer : (float)value.integer;
    } else if (!fw_is_float(to) && fw_is_float(from)) {
        value.integer = truncate_for(to, value.real);
    }
    switch (to) {
    case FW_U8: return (fw_scalar){.integer = (uint8_t)value.integer};
    case FW_I8: return (fw_scalar){.integer = (int8_t)value.integer};
    case FW_I16: return (fw_scalar){.integer = (int16_t)value.integer};
    case FW_I32: return (fw_scalar){.integer = (int32_t)value.integer};
    case FW_F16: return (fw_scalar){.real = fw_f16_to_float(fw_f16_from_float((float)value.real))};
    case FW_BF16: return (fw_scalar){.real = fw_bf16_to_float(fw_bf16_from_float((float)value.real))};
    case FW_F32: return (fw_scalar){.real = (float)value.real};
    default: return value;
    }
}

float fw_e4m3_to_float(uint8_t bits) {
    int exponent = bits >> 3 & 15;
    float size = (bits & 127) == 127
                     ? NAN
                     : ldexpf((float)((bits & 7) + (exponent ? 8 : 0)), (exponent ? exponent : 1) - 10);
    return bits & 128 ? -size : size;
}

uint8_t fw_e4m3_from_float(float value) {
    if (isnan(value)) {
        return 127;
    }
    float size = fminf(fabsf(value), 448);
    int exponent = ilogbf(fmaxf(size, 0x1p-6F));
    return (uint8_t)((signbit(value) ? 128 : 0) + 8 * (exponent + 6) +
                     (int)rintf(ldexpf(size, 3 - exponent)));
}
