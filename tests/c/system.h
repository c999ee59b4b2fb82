// What only the tests ask of the operating system. posix/ and windows/ each have a system.c.
#ifndef FW_TESTS_SYSTEM_H
#define FW_TESTS_SYSTEM_H

#include "base/context.h"

void set_variable(const char *name, const char *value); // NULL unsets it.

size_t page_bytes(void);
bool forbid_pages(void *start, size_t bytes); // Any access then traps.

// Lets every user write to a file.
bool share_file(const char *path);

// A new folder for temporary files. It is removed, with all that it holds, when the context ends.
const char *temporary_folder(fw_context *context);

#endif
