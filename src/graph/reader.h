// The words, numbers and expressions of the graph's text form. Nothing here reads past the end of a line.
#ifndef FW_GRAPH_READER_H
#define FW_GRAPH_READER_H

#include "graph/graph.h"

typedef struct {
    fw_algebra *algebra;
    const char *at;
    int line, depth;
    fw_dims direct, indirect; // The extents of the variables `i` and `j` that are in scope.
} fw_reader;

// Fails with FW_ERROR_INVALID, quoting where the reader stands.
_Noreturn void fw_read_fail(const fw_reader *reader, const char *problem);

// Skips blanks and a comment, and returns the next character: '\n' at the end of a line or of the text.
char fw_read_peek(fw_reader *reader);

// `token` is a whole word or punctuation.
bool fw_read_accept(fw_reader *reader, const char *token);
void fw_read_expect(fw_reader *reader, const char *token);

// For `while (fw_read_item(reader, "]", count))`: reads the comma before an item, or else the closing token.
bool fw_read_item(fw_reader *reader, const char *closing, size_t items_read);

// A word such as `s12`: the prefix and then a number, which must be below `limit`. FW_NONE if it is absent.
uint32_t fw_read_numbered(fw_reader *reader, const char *prefix, uint32_t limit);

const char *fw_read_word(fw_reader *reader);
const char *fw_read_string(fw_reader *reader);
int64_t fw_read_integer(fw_reader *reader);
uint32_t fw_read_below(fw_reader *reader, uint32_t limit);
double fw_read_real(fw_reader *reader);
fw_expr fw_read_expr(fw_reader *reader);
fw_dims fw_read_dims(fw_reader *reader);

#endif
