// The file of an exported model, which docs/format.md specifies.
#ifndef FW_ARTIFACT_FORMAT_H
#define FW_ARTIFACT_FORMAT_H

#include "base/file.h"
#include "base/parallel.h"
#include "graph/graph.h"

#define FW_MAGIC "\211FATWOOD"

enum { FW_FORMAT_VERSION = 1, FW_DATA_ALIGNMENT = 256, FW_PIECE_BYTES = 1 << 20 };
enum { FW_MOST_TEXT_BYTES = 64 << 20, FW_MOST_SYMBOLS = 256 };

#define FW_MOST_ELEMENTS (INT64_C(1) << 40)

// Their positions in the file.
typedef enum { FW_SECTION_GRAPH = 0, FW_SECTION_INTERFACE = 1, FW_SECTION_DATA = 2 } fw_section;
enum { FW_SECTION_COUNT = 3 };

typedef struct {
    char magic[8];
    uint64_t version;
    struct {
        uint64_t bytes, checksum;
    } sections[FW_SECTION_COUNT];
    uint64_t checksum; // Of all that comes before it.
} fw_header;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the file is little-endian");

static inline size_t fw_aligned(size_t bytes) {
    return (bytes + FW_DATA_ALIGNMENT - 1) / FW_DATA_ALIGNMENT * FW_DATA_ALIGNMENT;
}

// A section's checksum is the sum of those of its pieces.
uint64_t fw_piece_checksum(fw_bytes piece, uint64_t number);
uint64_t fw_checksum(fw_bytes bytes, const fw_pool *pool);

// The first inputs of a graph are the values of its symbols. Each of the others has a role.
#define FW_ROLES(X) X(INPUT, "input") X(WEIGHT, "weight") X(STATE, "state")

typedef enum {
#define X(id, ...) FW_ROLE_##id,
    FW_ROLES(X)
#undef X
        FW_ROLE_COUNT
} fw_role_kind;

static inline const char *fw_role_word(fw_role_kind kind) {
#define X(id, word) [FW_ROLE_##id] = word,
    return (const char *[]){FW_ROLES(X)}[kind];
#undef X
}

typedef struct {
    fw_role_kind kind;
    const char *name;
    // Of its first element in the data. It is -1 for an input, or for state that starts as zeros.
    int64_t offset;
} fw_role;

typedef struct {
    fw_expr margin; // The sizes of the inputs must not make it negative.
    const char *text;
} fw_condition;

typedef struct {
    const fw_graph *graph;
    FW_VECTOR(fw_role) roles;
    FW_VECTOR(const char *) output_names;
    FW_VECTOR(fw_condition) conditions;
    fw_bytes data; // When it has been read.
} fw_artifact;

// Each blob starts at the next aligned offset of the data. It writes only what `fw_artifact_read` accepts.
void fw_artifact_write(const fw_artifact *artifact, const fw_bytes *blobs, size_t count, const char *path);

// Checks the container, and that the graph is well formed and agrees with its interface.
fw_artifact fw_artifact_read(fw_context *context, fw_bytes file, const fw_pool *pool);

// The same, for the sections' texts. It does not look at the data.
fw_artifact fw_artifact_parse(fw_context *context, const char *graph, const char *interface,
                              size_t data_bytes);

static inline const fw_node *fw_role_node(const fw_graph *graph, uint32_t role) {
    return fw_node_of(graph, graph->inputs.at[graph->bindings.count + role].value);
}

#endif
