#include "npy.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"

enum { MAGIC_BYTES = 6, LONGEST_HEADER = 1 << 20, HEADER_ALIGNMENT = 64 };

static const char *const codes[] = {[FW_TYPE_BOOL] = "b1", [FW_TYPE_U8] = "u1",  [FW_TYPE_I8] = "i1",
                                    [FW_TYPE_I16] = "i2",  [FW_TYPE_I32] = "i4", [FW_TYPE_I64] = "i8",
                                    [FW_TYPE_F16] = "f2",  [FW_TYPE_BF16] = "",  [FW_TYPE_F32] = "f4",
                                    [FW_TYPE_F64] = "f8"};

size_t npy_element_count(const fw_ndarray *array) {
    size_t count = 1;
    for (int dim = 0; dim < array->rank; dim++) {
        if (__builtin_mul_overflow(count, (size_t)array->sizes[dim], &count)) {
            return SIZE_MAX;
        }
    }
    return count;
}

// The header is a Python dict with three known keys, in any order.
static const char *value_of(fw_context *context, const char *header, const char *key) {
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    if (!at) {
        fw_fail(context, FW_ERROR_INVALID, "its header lacks %s", key);
    }
    return at + 1 + strspn(at + 1, " ");
}

static void read_shape(fw_context *context, const char *at, fw_ndarray *array) {
    bool is_tuple = *at == '(';
    for (at += is_tuple;
         is_tuple && *(at += strspn(at, ", L")) >= '0' && *at <= '9';) { // Python 2 wrote the L.
        if (array->rank == FW_MOST_DIMENSIONS) {
            fw_fail(context, FW_ERROR_LIMIT, "it has more than %d dimensions", FW_MOST_DIMENSIONS);
        }
        char *end = NULL;
        array->sizes[array->rank++] = strtoll(at, &end, 10);
        at = end;
    }
    if (!is_tuple || *at != ')') {
        fw_fail(context, FW_ERROR_INVALID, "its header has a malformed shape");
    }
}

// Returns whether it is big-endian.
static bool read_type(fw_context *context, const char *at, fw_ndarray *array) {
    const char *code = *at == '\'' || *at == '"' ? at + 1 + strspn(at + 1, "<>|=") : "";
    for (size_t n = 0; n < FW_COUNT(codes); n++) {
        if (*codes[n] && strncmp(code, codes[n], 2) == 0 && code[2] == *at) {
            array->type = (fw_type)n;
            return at[1] == '>';
        }
    }
    fw_fail(context, FW_ERROR_UNSUPPORTED, "its dtype %.*s is not bool, uint8, a signed integer or a float",
            (int)FW_MIN(strcspn(at, ",\n"), 40), at);
}

static void copy_elements(const fw_ndarray *array, const uint8_t *from, bool is_fortran, bool is_swapped) {
    size_t bytes = fw_type_bytes(array->type);
    size_t count = npy_element_count(array);
    uint8_t *to = array->data;
    if (!is_fortran && !is_swapped) {
        memcpy(to, from, count * bytes);
        return;
    }
    for (size_t n = 0; n < count; n++) {
        size_t place = is_fortran ? 0 : n;
        for (size_t dim = 0, rest = n; is_fortran && dim < (size_t)array->rank; dim++) {
            place = place * (size_t)array->sizes[dim] + rest % (size_t)array->sizes[dim];
            rest /= (size_t)array->sizes[dim];
        }
        for (size_t k = 0; k < bytes; k++) {
            to[place * bytes + k] = from[n * bytes + (is_swapped ? bytes - 1 - k : k)];
        }
    }
}

fw_ndarray npy_read(fw_context *context, fw_bytes file) {
    if (file.count < MAGIC_BYTES + 2 || memcmp(file.at, MAGIC, MAGIC_BYTES) != 0) {
        bool is_zip = file.count > 2 && memcmp(file.at, "PK", 2) == 0;
        fw_fail(context, FW_ERROR_INVALID, "it is not a .npy file%s",
                is_zip ? ", but an archive such as .npz" : "");
    }
    int version = file.at[MAGIC_BYTES];
    if (version < 1 || version > 3) {
        fw_fail(context, FW_ERROR_UNSUPPORTED,
                "it has version %d of the .npy format, and only 1 to 3 are known", version);
    }
    size_t start = MAGIC_BYTES + 2 + (version == 1 ? 2 : 4);
    size_t length = 0;
    memcpy(&length, file.at + MAGIC_BYTES + 2, FW_MIN(start, file.count) - MAGIC_BYTES - 2);
    if (start + length > file.count || length > LONGEST_HEADER) {
        fw_fail(context, FW_ERROR_INVALID, "its header is truncated, or longer than 1 MiB");
    }
    const char *header = memcpy(FW_NEW(context, char, length + 1), file.at + start, length);
    fw_ndarray array = {0};
    bool is_swapped = read_type(context, value_of(context, header, "descr"), &array);
    bool is_fortran = strncmp(value_of(context, header, "fortran_order"), "True", 4) == 0;
    read_shape(context, value_of(context, header, "shape"), &array);
    size_t available = (file.count - start - length) / fw_type_bytes(array.type);
    if (npy_element_count(&array) > available) {
        fw_fail(context, FW_ERROR_INVALID, "it is truncated: it has only %zu of its elements", available);
    }
    array.data = fw_allocate(context, npy_element_count(&array) + 1, fw_type_bytes(array.type));
    copy_elements(&array, file.at + start + length, is_fortran, is_swapped);
    return array;
}

void npy_write(fw_context *context, const char *path, const fw_ndarray *array) {
    uint8_t start[MAGIC_BYTES + 4] = MAGIC "\1";
    fw_text header = {.context = context};
    fw_print(&header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
             fw_type_bytes(array->type) > 1 ? '<' : '|', codes[array->type]);
    for (int dim = 0; dim < array->rank; dim++) {
        fw_print(&header, "%lld,", (long long)array->sizes[dim]);
    }
    fw_print(&header, "), }");
    fw_print(&header, "%*s\n", (int)(-(sizeof start + header.count + 1) % HEADER_ALIGNMENT), "");
    memcpy(start + MAGIC_BYTES + 2, &header.count, 2);
    fw_bytes pieces[] = {{start, sizeof start},
                         {(const uint8_t *)header.at, header.count},
                         {array->data, npy_element_count(array) * fw_type_bytes(array->type)}};
    fw_replace_file(context, path, pieces, FW_COUNT(pieces));
}
