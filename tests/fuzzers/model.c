// The loader, and runs of what it loads. An input is a file as it is, or else a graph and an interface with a
// form feed between them, which get a header with the right checksums.
#include "artifact/model.h"

#include <stdlib.h>
#include <string.h>

enum { DATA_BYTES = 1 << 14, MOST_ELEMENTS = 1 << 12, MOST_PORTS = 16 };

static uint8_t *wrap(fw_bytes text, size_t *bytes) {
    const uint8_t *feed = memchr(text.at, '\f', text.count);
    size_t first = feed ? (size_t)(feed - text.at) : text.count;
    size_t second = feed ? text.count - first - 1 : 0;
    size_t starts[] = {sizeof(fw_header), sizeof(fw_header) + first,
                       fw_aligned(sizeof(fw_header) + first + second)};
    fw_header header = {.version = FW_FORMAT_VERSION, .sections = {{first, 0}, {second, 0}, {DATA_BYTES, 0}}};
    *bytes = starts[FW_SECTION_DATA] + DATA_BYTES;
    uint8_t *file = memset(aligned_alloc(FW_DATA_ALIGNMENT, *bytes), 0, *bytes);
    memcpy(file + starts[0], text.at, first);
    memcpy(file + starts[1], text.at + text.count - second, second);
    memset(file + starts[2], 0x3e, DATA_BYTES); // As an index, this is far out of range.
    for (int n = 0; n < FW_SECTION_COUNT; n++) {
        header.sections[n].checksum =
            fw_checksum((fw_bytes){file + starts[n], header.sections[n].bytes}, NULL);
    }
    memcpy(header.magic, FW_MAGIC, sizeof header.magic);
    header.checksum = fw_checksum((fw_bytes){(const uint8_t *)&header, offsetof(fw_header, checksum)}, NULL);
    return memcpy(file, &header, sizeof header);
}

static void run(const fw_model *model, fw_instance *instance, int64_t change, int filling) {
    fw_ndarray arrays[2][MOST_PORTS] = {0};
    for (size_t n = 0; n < fw_model_input_count(model); n++) {
        const fw_port *port = fw_model_input(model, n);
        size_t bytes = fw_type_bytes(port->type);
        arrays[0][n] = (fw_ndarray){.type = port->type, .rank = port->rank};
        for (int dim = 0; dim < port->rank; dim++) {
            arrays[0][n].sizes[dim] = FW_MAX(port->example[dim] + (port->sizes[dim] < 0 ? change : 0), 0);
            bytes = FW_MIN(bytes * (size_t)arrays[0][n].sizes[dim], 16 * MOST_ELEMENTS); // More is refused.
        }
        arrays[0][n].data =
            memset(malloc(bytes + !bytes), port->type == FW_TYPE_BOOL ? filling & 1 : filling, bytes);
    }
    fw_instance_run(instance, arrays[0], fw_model_input_count(model), arrays[1], fw_model_output_count(model),
                    NULL);
    for (size_t n = 0; n < MOST_PORTS; n++) {
        free(arrays[0][n].data);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t bytes = size;
    uint8_t *file = size && *data == (uint8_t)*FW_MAGIC
                        ? memcpy(aligned_alloc(FW_DATA_ALIGNMENT, fw_aligned(size)), data, size)
                        : wrap((fw_bytes){data, size}, &bytes);
    fw_model *model = fw_model_from_bytes(
        (fw_bytes){file, bytes}, &(fw_load_options){.threads = 1, .most_elements = MOST_ELEMENTS}, NULL);
    fw_instance *instance = model ? fw_instance_new(model, NULL) : NULL;
    if (instance && FW_MAX(fw_model_input_count(model), fw_model_output_count(model)) <= MOST_PORTS) {
        run(model, instance, 0, 0);
        run(model, instance, 3, 0x41);
        run(model, instance, -2, 0xfe);
        fw_instance_generate(instance, &(fw_generation){(int64_t[]){0, 1, 0}, 3, .max_new_tokens = 4}, NULL);
    }
    fw_instance_free(instance);
    fw_model_free(model);
    free(file);
    return 0;
}
