// Writes the file of an exported model. docs/format.md describes it.
#include "artifact/format.h"
#include "graph/text.h"
#include "passes/rewrite.h"

#include <string.h>

// A file names no device, since its loader puts the whole graph on one. It holds the first form of a choice,
// which any target can run.
static fw_graph *without_devices(const fw_graph *graph) {
    fw_graph *changed = fw_duplicate(graph->context, graph, 1, sizeof *graph);
    FW_MOVE(graph->context, changed->nodes);
    for (fw_node *node = changed->nodes.at; node < changed->nodes.at + changed->nodes.count; node++) {
        node->device = 0;
        node->operand_count = node->op == FW_OP_CHOICE ? 1 : node->operand_count;
    }
    return fw_rewrite(changed, NULL, NULL);
}

// Also without its dead code, and without the lines of the user's source.
static const fw_graph *portable_graph(const fw_graph *graph) {
    fw_graph *live = without_devices(graph);
    for (const fw_node *node = live->nodes.at; node < live->nodes.at + live->nodes.count; node++) {
        if (node->op == FW_OP_CALL && live->calls.at[node->call].id != FW_SEED_CALL) {
            const fw_origin *from = &live->origins.at[node->origin];
            fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "%s cannot run without PyTorch. It is called at %s",
                    from->name, from->source);
        }
    }
    live->origins.at =
        fw_duplicate(graph->context, live->origins.at, live->origins.count, sizeof *live->origins.at);
    for (uint32_t n = 0; n < live->origins.count; n++) {
        live->origins.at[n].source = "";
    }
    return live;
}

static void print_interface(fw_text *text, const fw_artifact *artifact) {
    for (const fw_role *role = artifact->roles.at; role < artifact->roles.at + artifact->roles.count;
         role++) {
        fw_print(text, "%s ", fw_role_word(role->kind));
        fw_print_quoted(text, role->name);
        if (role->offset >= 0) {
            fw_print(text, " at %lld", (long long)role->offset);
        }
        fw_print(text, "\n");
    }
    for (uint32_t n = 0; n < artifact->output_names.count; n++) {
        fw_print(text, "output ");
        fw_print_quoted(text, artifact->output_names.at[n]);
        fw_print(text, "\n");
    }
    for (uint32_t n = 0; n < artifact->conditions.count; n++) {
        fw_print(text, "require ");
        fw_expr_print(text, artifact->graph->algebra, artifact->conditions.at[n].margin);
        fw_print(text, " ");
        fw_print_quoted(text, artifact->conditions.at[n].text);
        fw_print(text, "\n");
    }
}

// Of the section that these make up. They do not end where its pieces do.
static uint64_t joint_checksum(fw_context *context, const fw_bytes *parts, size_t count) {
    uint8_t *piece = FW_NEW(context, uint8_t, FW_PIECE_BYTES);
    uint64_t sum = 0;
    uint64_t number = 0;
    size_t filled = 0;
    for (const fw_bytes *part = parts; part < parts + count; part++) {
        for (size_t done = 0; done < part->count;) {
            size_t step = FW_MIN(part->count - done, FW_PIECE_BYTES - filled);
            (void)(part->at ? memcpy(piece + filled, part->at + done, step)
                            : memset(piece + filled, 0, step));
            done += step;
            filled = (filled + step) % FW_PIECE_BYTES;
            sum += filled ? 0 : fw_piece_checksum((fw_bytes){piece, FW_PIECE_BYTES}, number++);
        }
    }
    return sum + (filled ? fw_piece_checksum((fw_bytes){piece, filled}, number) : 0);
}

void fw_artifact_write(const fw_artifact *artifact, const fw_bytes *blobs, size_t count, const char *path) {
    enum { BEFORE_DATA = 4 }; // The header, the two texts, and padding.
    fw_context *context = artifact->graph->context;
    fw_text texts[] = {{.context = context}, {.context = context}};
    fw_graph_print(&texts[FW_SECTION_GRAPH], portable_graph(artifact->graph));
    print_interface(&texts[FW_SECTION_INTERFACE], artifact);
    fw_header header = {.version = FW_FORMAT_VERSION};
    memcpy(header.magic, FW_MAGIC, sizeof header.magic);
    fw_bytes *parts = FW_NEW(context, fw_bytes, BEFORE_DATA + 2 * count);
    parts[0] = (fw_bytes){(const uint8_t *)&header, sizeof header};
    size_t end = sizeof header;
    for (size_t n = 0; n < FW_COUNT(texts); n++) {
        parts[1 + n] = (fw_bytes){(const uint8_t *)texts[n].at, texts[n].count};
        header.sections[n].bytes = texts[n].count;
        header.sections[n].checksum = fw_checksum(parts[1 + n], NULL);
        end += texts[n].count;
    }
    parts[BEFORE_DATA - 1].count = fw_aligned(end) - end;
    for (size_t n = 0; n < count; n++) {
        parts[BEFORE_DATA + 2 * n] = blobs[n];
        parts[BEFORE_DATA + 2 * n + 1].count = fw_aligned(blobs[n].count) - blobs[n].count;
        header.sections[FW_SECTION_DATA].bytes += fw_aligned(blobs[n].count);
    }
    fw_artifact_parse(context, fw_text_string(&texts[0]), fw_text_string(&texts[1]),
                      header.sections[FW_SECTION_DATA].bytes);
    header.sections[FW_SECTION_DATA].checksum = joint_checksum(context, parts + BEFORE_DATA, 2 * count);
    header.checksum = fw_checksum((fw_bytes){parts[0].at, offsetof(fw_header, checksum)}, NULL);
    fw_replace_file(context, path, parts, BEFORE_DATA + 2 * count);
}
