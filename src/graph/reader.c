#include "graph/reader.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NESTING = 256 };

static fw_context *context_of(const fw_reader *reader) {
    return fw_algebra_context(reader->algebra);
}

void fw_read_fail(const fw_reader *reader, const char *problem) {
    int length = (int)strcspn(reader->at, "\n");
    if (!length) {
        fw_fail(context_of(reader), FW_ERROR_INVALID, "line %d: %s at its end", reader->line, problem);
    }
    fw_fail(context_of(reader), FW_ERROR_INVALID, "line %d: %s at `%.*s`", reader->line, problem, length,
            reader->at);
}

char fw_read_peek(fw_reader *reader) {
    reader->at += strspn(reader->at, " \t\r");
    if (*reader->at == '#') {
        reader->at += strcspn(reader->at, "\n");
    }
    return (char)(*reader->at ? *reader->at : '\n');
}

static bool is_word_character(char character) {
    return isalnum((unsigned char)character) || character == '_';
}

bool fw_read_accept(fw_reader *reader, const char *token) {
    fw_read_peek(reader);
    size_t length = strlen(token);
    if (strncmp(reader->at, token, length) != 0 ||
        (is_word_character(*token) && is_word_character(reader->at[length]))) {
        return false;
    }
    reader->at += length;
    return true;
}

void fw_read_expect(fw_reader *reader, const char *token) {
    if (!fw_read_accept(reader, token)) {
        fw_read_fail(reader, fw_format(context_of(reader), "expected `%s`", token));
    }
}

bool fw_read_item(fw_reader *reader, const char *closing, size_t items_read) {
    if (fw_read_accept(reader, closing)) {
        return false;
    }
    if (items_read) {
        fw_read_expect(reader, ",");
    }
    return true;
}

uint32_t fw_read_numbered(fw_reader *reader, const char *prefix, uint32_t limit) {
    fw_read_peek(reader);
    size_t length = strlen(prefix);
    if (strncmp(reader->at, prefix, length) != 0 || !isdigit((unsigned char)reader->at[length])) {
        return FW_NONE;
    }
    char *end = NULL;
    unsigned long number = strtoul(reader->at + length, &end, 10);
    if (number >= limit) {
        fw_read_fail(reader, "an undeclared name");
    }
    reader->at = end;
    return (uint32_t)number;
}

const char *fw_read_word(fw_reader *reader) {
    fw_read_peek(reader);
    const char *start = reader->at;
    while (is_word_character(*reader->at)) {
        reader->at++;
    }
    if (reader->at == start) {
        fw_read_fail(reader, "expected a name");
    }
    return fw_format(context_of(reader), "%.*s", (int)(reader->at - start), start);
}

const char *fw_read_string(fw_reader *reader) {
    fw_read_expect(reader, "\"");
    fw_text string = {.context = context_of(reader)};
    for (; *reader->at != '"'; reader->at++) {
        bool is_escaped = *reader->at == '\\';
        reader->at += is_escaped;
        if (!*reader->at || *reader->at == '\n') {
            fw_read_fail(reader, "an open string");
        }
        fw_print(&string, "%c", is_escaped && *reader->at == 'n' ? '\n' : *reader->at);
    }
    reader->at++;
    return fw_text_string(&string);
}

int64_t fw_read_integer(fw_reader *reader) {
    bool is_negative = fw_read_peek(reader) == '-';
    char *end = NULL;
    errno = 0;
    int64_t value = strtoll(reader->at, &end, 10);
    if (!isdigit((unsigned char)reader->at[is_negative]) || errno) {
        fw_read_fail(reader, "expected an integer");
    }
    reader->at = end;
    return value;
}

uint32_t fw_read_below(fw_reader *reader, uint32_t limit) {
    fw_read_peek(reader);
    const fw_reader start = *reader;
    int64_t value = fw_read_integer(reader);
    if (value < 0 || value >= limit) {
        fw_read_fail(&start, "a number out of range");
    }
    return (uint32_t)value;
}

double fw_read_real(fw_reader *reader) {
    bool is_line_over = fw_read_peek(reader) == '\n';
    char *end = NULL;
    double value = strtod(reader->at, &end);
    if (is_line_over || end == reader->at) {
        fw_read_fail(reader, "expected a number");
    }
    reader->at = end;
    return value;
}

static fw_expr read_function(fw_reader *reader) {
    static const struct {
        const char *name;
        fw_expr (*build)(fw_algebra *, fw_expr, fw_expr);
    } functions[] = {{"div", fw_expr_div}, {"mod", fw_expr_mod}, {"min", fw_expr_min}, {"max", fw_expr_max}};
    for (size_t i = 0; i < FW_COUNT(functions); i++) {
        if (fw_read_accept(reader, functions[i].name)) {
            fw_read_expect(reader, "(");
            fw_expr left = fw_read_expr(reader);
            fw_read_expect(reader, ",");
            fw_expr right = fw_read_expr(reader);
            fw_read_expect(reader, ")");
            return functions[i].build(reader->algebra, left, right);
        }
    }
    fw_read_fail(reader, "expected an expression");
}

static fw_expr read_factor(fw_reader *reader) {
    fw_algebra *algebra = reader->algebra;
    bool is_negative = fw_read_peek(reader) == '-';
    if (isdigit((unsigned char)reader->at[is_negative])) {
        return fw_expr_int(algebra, fw_read_integer(reader));
    }
    if (fw_read_accept(reader, "(")) {
        fw_expr expr = fw_read_expr(reader);
        fw_read_expect(reader, ")");
        return expr;
    }
    uint32_t number = fw_read_numbered(reader, "s", fw_symbol_count(algebra));
    if (number != FW_NONE) {
        return fw_symbol_expr(algebra, number);
    }
    number = fw_read_numbered(reader, "i", (uint32_t)reader->direct.rank);
    if (number != FW_NONE) {
        return fw_expr_variable(algebra, number, reader->direct.at[number]);
    }
    number = fw_read_numbered(reader, "j", (uint32_t)reader->indirect.rank);
    if (number != FW_NONE) {
        return fw_expr_variable(algebra, FW_FIRST_INDIRECT + number, reader->indirect.at[number]);
    }
    return read_function(reader);
}

static fw_expr read_term(fw_reader *reader) {
    // The sign of a number stays with it, so that the lowest integer can be written.
    bool is_negated = fw_read_peek(reader) == '-' && !isdigit((unsigned char)reader->at[1]);
    reader->at += is_negated;
    fw_expr term = read_factor(reader);
    while (fw_read_accept(reader, "*")) {
        term = fw_expr_mul(reader->algebra, term, read_factor(reader));
    }
    return is_negated ? fw_expr_scale(reader->algebra, term, -1) : term;
}

fw_expr fw_read_expr(fw_reader *reader) {
    if (++reader->depth > MAX_NESTING) {
        fw_read_fail(reader, "an expression nested too deeply");
    }
    fw_expr sum = read_term(reader);
    while (fw_read_accept(reader, "+") || fw_read_peek(reader) == '-') {
        sum = fw_expr_add(reader->algebra, sum, read_term(reader));
    }
    reader->depth--;
    return sum;
}

fw_dims fw_read_dims(fw_reader *reader) {
    fw_dims dims = {0};
    fw_read_expect(reader, "[");
    while (fw_read_item(reader, "]", (size_t)dims.rank)) {
        if (dims.rank == FW_MAX_RANK) {
            fw_read_fail(reader, "too many dimensions");
        }
        dims.at[dims.rank++] = fw_read_expr(reader);
    }
    return dims;
}
