// A file is written under a temporary name beside its own, and then renamed, so that no reader sees half of
// it.
#include "base/file.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void unmap(void *resource) {
    const fw_bytes *mapped = resource;
    munmap((void *)mapped->at, mapped->count);
}

fw_bytes fw_map_file(fw_context *context, const char *path) {
    fw_bytes *mapped = FW_NEW(context, fw_bytes, 1);
    struct stat facts = {0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int problem = file < 0 || fstat(file, &facts) ? errno : 0;
    if (!problem && S_ISREG(facts.st_mode) && facts.st_size) {
        *mapped = (fw_bytes){mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, file, 0),
                             (size_t)facts.st_size};
        problem = mapped->at == MAP_FAILED ? errno : 0;
    }
    if (file >= 0) {
        close(file);
    }
    if (problem || !S_ISREG(facts.st_mode)) {
        fw_fail(context, FW_ERROR_FILE, "it cannot be read: %s",
                problem ? strerror(problem) : "it is not a regular file");
    }
    if (mapped->count) {
        fw_defer(context, unmap, mapped);
    }
    return *mapped;
}

static bool write_pieces(FILE *file, const fw_bytes *pieces, size_t count) {
    for (const fw_bytes *piece = pieces; piece < pieces + count; piece++) {
        for (size_t n = 0; !piece->at && n < piece->count; n++) {
            (void)fputc(0, file);
        }
        if (piece->at && fwrite(piece->at, 1, piece->count, file) != piece->count) {
            return false;
        }
    }
    return !fflush(file) && !ferror(file);
}

void fw_replace_file(fw_context *context, const char *path, const fw_bytes *pieces, size_t count) {
    // A link keeps pointing to the file, and a device or a pipe is written to as it is.
    char *real = FW_NEW(context, char, PATH_MAX);
    const char *target = realpath(path, real) ? real : path;
    struct stat earlier;
    bool exists = stat(path, &earlier) == 0;
    bool is_direct = exists && !S_ISREG(earlier.st_mode);
    const char *draft = is_direct ? path : fw_format(context, "%s.%d.part", target, (int)syscall(SYS_gettid));
    FILE *file = fopen(draft, "wbe");
    bool is_written = file && (is_direct || !exists || !fchmod(fileno(file), earlier.st_mode & ALLPERMS)) &&
                      write_pieces(file, pieces, count) && (is_direct || !fsync(fileno(file)));
    int problem = is_written ? 0 : errno;
    if (file && fclose(file) && !problem) {
        problem = errno;
    }
    if (!problem && !is_direct && rename(draft, target)) {
        problem = errno;
    }
    if (problem) {
        if (file && !is_direct) {
            unlink(draft);
        }
        fw_fail(context, FW_ERROR_FILE, "%s cannot be written: %s", path, strerror(problem));
    }
}
