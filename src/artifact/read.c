// The container: a header, two texts and the data.
#include "artifact/format.h"

#include <string.h>

static fw_header read_header(fw_context *context, fw_bytes file) {
    fw_header header = {0};
    if (file.count) {
        memcpy(&header, file.at, FW_MIN(file.count, sizeof header));
    }
    if (memcmp(header.magic, FW_MAGIC, FW_MIN(file.count, sizeof header.magic)) != 0) {
        fw_fail(context, FW_ERROR_INVALID, "it is not a Fatwood model");
    }
    if (file.count < sizeof header) {
        fw_fail(context, FW_ERROR_INVALID, "it is truncated: it has only %zu bytes", file.count);
    }
    if (header.version > FW_FORMAT_VERSION) {
        fw_fail(context, FW_ERROR_UNSUPPORTED,
                "it has format version %llu, and this Fatwood reads up to version %d: use a newer one",
                (unsigned long long)header.version, FW_FORMAT_VERSION);
    }
    if (!header.version ||
        header.checksum != fw_checksum((fw_bytes){file.at, offsetof(fw_header, checksum)}, NULL)) {
        fw_fail(context, FW_ERROR_INVALID, "it is corrupted: the checksum of its header is wrong");
    }
    return header;
}

static const char *text_of(fw_context *context, fw_bytes section) {
    if (memchr(section.at, 0, section.count)) {
        fw_fail(context, FW_ERROR_INVALID, "it has a zero byte in its text");
    }
    return memcpy(FW_NEW(context, char, section.count + 1), section.at, section.count);
}

fw_artifact fw_artifact_read(fw_context *context, fw_bytes file, const fw_pool *pool) {
    static const char *const names[] = {
        [FW_SECTION_GRAPH] = "graph", [FW_SECTION_INTERFACE] = "interface", [FW_SECTION_DATA] = "weights"};
    fw_header header = read_header(context, file);
    size_t starts[FW_SECTION_COUNT];
    size_t end = sizeof header;
    for (int n = 0; n < FW_SECTION_COUNT; n++) {
        uint64_t limit = n == FW_SECTION_DATA ? (uint64_t)FW_MOST_ELEMENTS : FW_MOST_TEXT_BYTES;
        if (header.sections[n].bytes > limit) {
            fw_fail(context, FW_ERROR_LIMIT, "its %s are past the limit of %llu MiB",
                    n == FW_SECTION_DATA ? "weights" : "texts", (unsigned long long)limit >> 20);
        }
        starts[n] = n == FW_SECTION_DATA ? fw_aligned(end) : end;
        end = starts[n] + header.sections[n].bytes;
    }
    if (end != file.count) {
        fw_fail(context, FW_ERROR_INVALID, "it is %s: it has %zu bytes, and should have %zu",
                end > file.count ? "truncated" : "corrupted", file.count, end);
    }
    for (size_t n = starts[FW_SECTION_INTERFACE] + header.sections[FW_SECTION_INTERFACE].bytes;
         n < starts[FW_SECTION_DATA]; n++) {
        if (file.at[n]) {
            fw_fail(context, FW_ERROR_INVALID, "it is corrupted: its padding is not zero");
        }
    }
    fw_bytes sections[FW_SECTION_COUNT];
    for (int n = 0; n < FW_SECTION_COUNT; n++) {
        sections[n] = (fw_bytes){file.at + starts[n], header.sections[n].bytes};
        if (fw_checksum(sections[n], pool) != header.sections[n].checksum) {
            fw_fail(context, FW_ERROR_INVALID, "it is corrupted: the checksum of its %s is wrong", names[n]);
        }
    }
    fw_artifact artifact =
        fw_artifact_parse(context, text_of(context, sections[FW_SECTION_GRAPH]),
                          text_of(context, sections[FW_SECTION_INTERFACE]), sections[FW_SECTION_DATA].count);
    artifact.data = sections[FW_SECTION_DATA];
    return artifact;
}
