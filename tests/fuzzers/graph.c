// The parser, the verifier and the printer of graphs.
#include "graph/text.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    fw_context *context;
    const char *text;
} parsing;

static void parse(void *state) {
    parsing *from = state;
    fw_graph *graph = fw_graph_parse(from->context, from->text);
    fw_graph_verify(graph);
    fw_text text = {.context = from->context};
    fw_graph_print(&text, graph);
    fw_graph_parse(from->context, fw_text_string(&text));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    parsing from = {fw_context_new(), text};
    fw_context_limit_bytes(from.context, 128 << 20);
    fw_guard(from.context, parse, &from);
    fw_context_free(from.context);
    free(text);
    return 0;
}
