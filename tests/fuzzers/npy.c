// The reader of .npy files.
#include "npy.h"

#include <string.h>

typedef struct {
    fw_context *context;
    fw_bytes file;
} reading;

static void read_all(void *state) {
    const reading *from = state;
    fw_ndarray array = npy_read(from->context, from->file);
    memset(array.data, 0, npy_element_count(&array) * fw_type_bytes(array.type));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    reading from = {fw_context_new(), {data, size}};
    fw_guard(from.context, read_all, &from);
    fw_context_free(from.context);
    return 0;
}
