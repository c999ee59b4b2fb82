// A file holds a header, the whole key and the cubin, so two keys that share a file name only evict each
// other. It is written under another name and then renamed, so that a reader sees all of it or none.
#include "cuda/cache.h"

#include "base/map.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXTENSION ".cubin"
#define TEMPORARY_ENDING ".XXXXXX"

enum { NAME_DIGITS = 16, NAME_BYTES = NAME_DIGITS + sizeof EXTENSION TEMPORARY_ENDING };

typedef struct {
    uint64_t identity_bytes, source_bytes, cubin_bytes, checksum;
} header;

const char *fw_cubin_cache_directory(const char *home, char *path, size_t bytes) {
    const char *places[][2] = {
        {getenv("FATWOOD_CACHE_DIR"), ""}, {getenv("XDG_CACHE_HOME"), "/fatwood"}, {home, "/.cache/fatwood"}};
    for (size_t n = 0; n < FW_COUNT(places); n++) {
        if (places[n][0] && *places[n][0]) {
            return (size_t)snprintf(path, bytes, "%s%s", places[n][0], places[n][1]) < bytes ? path : NULL;
        }
    }
    return NULL;
}

static bool locate(const fw_cubin_cache *cache, const char *source, const char *ending, char *path) {
    uint64_t hash = fw_hash(cache->identity, strlen(cache->identity)) ^ fw_hash(source, strlen(source));
    return snprintf(path, PATH_MAX, "%s/%0*" PRIx64 EXTENSION "%s", cache->directory, NAME_DIGITS, hash,
                    ending) < PATH_MAX;
}

// A cubin is code, so only a file that nobody else could have written is believed.
static bool is_private(const struct stat *status) {
    return S_ISREG(status->st_mode) && status->st_uid == geteuid() &&
           !(status->st_mode & (S_IWGRP | S_IWOTH));
}

// Moves the cubin to the start of a file's contents, if they are whole and have this key.
static bool unpack(const fw_cubin_cache *cache, const char *source, fw_cubin *contents) {
    header wanted = {strlen(cache->identity), strlen(source), 0, 0};
    size_t offset = sizeof wanted + wanted.identity_bytes + wanted.source_bytes;
    if (contents->count <= offset) {
        return false;
    }
    wanted.cubin_bytes = contents->count - offset;
    wanted.checksum = fw_hash(contents->at + offset, wanted.cubin_bytes);
    const char *key = contents->at + sizeof wanted;
    if (memcmp(contents->at, &wanted, sizeof wanted) != 0 ||
        memcmp(key, cache->identity, wanted.identity_bytes) != 0 ||
        memcmp(key + wanted.identity_bytes, source, wanted.source_bytes) != 0) {
        return false;
    }
    memmove(contents->at, contents->at + offset, wanted.cubin_bytes);
    contents->count = wanted.cubin_bytes;
    return true;
}

bool fw_cubin_cache_read(const fw_cubin_cache *cache, const char *source, fw_cubin *cubin) {
    char path[PATH_MAX];
    int file =
        locate(cache, source, "", path) ? open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK) : -1;
    if (file < 0) {
        return false;
    }
    struct stat status;
    fw_cubin contents = {0};
    if (fstat(file, &status) == 0 && is_private(&status) && (uint64_t)status.st_size <= cache->bound) {
        contents = (fw_cubin){malloc((size_t)status.st_size), (size_t)status.st_size};
    }
    bool is_hit = contents.at && read(file, contents.at, contents.count) == (ssize_t)contents.count &&
                  unpack(cache, source, &contents);
    if (is_hit) {
        (void)futimens(file, NULL);
        *cubin = contents;
    } else {
        free(contents.at);
    }
    close(file);
    return is_hit;
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        (void)mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

void fw_cubin_cache_write(const fw_cubin_cache *cache, const char *source, fw_cubin cubin) {
    char path[PATH_MAX];
    char temporary[PATH_MAX];
    if (!locate(cache, source, "", path) || !locate(cache, source, TEMPORARY_ENDING, temporary)) {
        return;
    }
    make_parents(path);
    int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) {
        return;
    }
    header head = {strlen(cache->identity), strlen(source), cubin.count, fw_hash(cubin.at, cubin.count)};
    const struct iovec parts[] = {
        {&head, sizeof head},
        {(char *)cache->identity, head.identity_bytes},
        {(char *)source, head.source_bytes},
        {cubin.at, cubin.count},
    };
    size_t bytes = sizeof head + head.identity_bytes + head.source_bytes + cubin.count;
    bool is_whole = writev(file, parts, FW_COUNT(parts)) == (ssize_t)bytes;
    if (close(file) != 0 || !is_whole || rename(temporary, path) != 0) {
        unlink(temporary);
    }
}

typedef struct {
    char name[NAME_BYTES];
    int64_t used_at;
    uint64_t bytes;
} entry;

// Temporary files count too, so that what a killed writer left is removed like any old file.
bool fw_cubin_cache_owns(const char *name) {
    if (strspn(name, "0123456789abcdef") != NAME_DIGITS) {
        return false;
    }
    const char *ending = name + NAME_DIGITS;
    return strcmp(ending, EXTENSION) == 0 ||
           (strlen(name) == NAME_BYTES - 1 && strncmp(ending, EXTENSION ".", strlen(EXTENSION ".")) == 0);
}

static size_t list_entries(DIR *directory, entry **entries) {
    size_t count = 0;
    size_t capacity = 0;
    for (struct dirent *found = readdir(directory); found; found = readdir(directory)) {
        struct stat status;
        if (!fw_cubin_cache_owns(found->d_name) ||
            fstatat(dirfd(directory), found->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
            continue;
        }
        if (count == capacity) {
            capacity = 2 * capacity + 64;
            entry *grown = realloc(*entries, capacity * sizeof *grown);
            if (!grown) {
                break;
            }
            *entries = grown;
        }
        entry *added = &(*entries)[count++];
        memcpy(added->name, found->d_name, strlen(found->d_name) + 1);
        added->used_at = status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1000000;
        added->bytes = (uint64_t)status.st_size;
    }
    return count;
}

static int latest_first(const void *a, const void *b) {
    int64_t first = ((const entry *)a)->used_at;
    int64_t second = ((const entry *)b)->used_at;
    return (first < second) - (first > second);
}

void fw_cubin_cache_trim(const fw_cubin_cache *cache) {
    DIR *directory = opendir(cache->directory);
    if (!directory) {
        return;
    }
    entry *entries = NULL;
    size_t count = list_entries(directory, &entries);
    if (count) {
        qsort(entries, count, sizeof *entries, latest_first);
    }
    uint64_t kept = 0;
    for (size_t n = 0; n < count; n++) {
        kept += entries[n].bytes;
        if (kept > cache->bound) {
            unlinkat(dirfd(directory), entries[n].name, 0);
        }
    }
    free(entries);
    closedir(directory);
}
