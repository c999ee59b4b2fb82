#include "system.h"

#include "base/text.h"
#include "check.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void set_variable(const char *name, const char *value) {
    CHECK((value ? setenv(name, value, true) : unsetenv(name)) == 0);
}

size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

bool forbid_pages(void *start, size_t bytes) {
    return mprotect(start, bytes, PROT_NONE) == 0;
}

bool share_file(const char *path) {
    return chmod(path, DEFFILEMODE) == 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH);
}

const char *temporary_folder(fw_context *context) {
    char *path = (char *)fw_format(context, "/tmp/fatwood-XXXXXX");
    CHECK(mkdtemp(path));
    fw_defer(context, remove_folder, path);
    return path;
}
