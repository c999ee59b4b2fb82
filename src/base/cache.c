// A file holds a header, the whole key and the value, so two keys that share a file name only evict each
// other. It is written under another name and then renamed, so that a reader sees all of it or none.
#include "base/cache.h"

#include "base/map.h"
#include "base/os.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char extensions[][sizeof ".cubin"] = {[FW_CACHED_KERNEL] = ".cubin",
                                                   [FW_CACHED_RECORDING] = ".trace"};

enum { NAME_DIGITS = 16, NAME_BYTES = NAME_DIGITS + sizeof *extensions - 1 + sizeof FW_TEMPORARY_ENDING };

typedef struct {
    uint64_t identity_bytes, source_bytes, value_bytes, checksum;
} header;

const char *fw_disk_cache_directory(const char *home, char *path, size_t bytes) {
    if (fw_path_variable("FATWOOD_CACHE_DIR", path, bytes)) {
        return *path ? path : NULL;
    }
    return fw_user_cache_directory(home, path, bytes) ? path : NULL;
}

static bool locate(const fw_disk_cache *cache, const char *source, char *path) {
    uint64_t hash = fw_hash(cache->identity, strlen(cache->identity)) ^ fw_hash(source, strlen(source));
    return snprintf(path, FW_PATH_BYTES, "%s/%0*" PRIx64 "%s", cache->directory, NAME_DIGITS, hash,
                    extensions[cache->kind]) < FW_PATH_BYTES;
}

// Moves the value to the start of a file's contents, if they are whole and have this key.
static bool unpack(const fw_disk_cache *cache, const char *source, fw_blob *contents) {
    header wanted = {strlen(cache->identity), strlen(source), 0, 0};
    size_t offset = sizeof wanted + wanted.identity_bytes + wanted.source_bytes;
    if (contents->count <= offset) {
        return false;
    }
    wanted.value_bytes = contents->count - offset;
    wanted.checksum = fw_hash(contents->at + offset, wanted.value_bytes);
    const char *key = contents->at + sizeof wanted;
    if (memcmp(contents->at, &wanted, sizeof wanted) != 0 ||
        memcmp(key, cache->identity, wanted.identity_bytes) != 0 ||
        memcmp(key + wanted.identity_bytes, source, wanted.source_bytes) != 0) {
        return false;
    }
    memmove(contents->at, contents->at + offset, wanted.value_bytes);
    contents->count = wanted.value_bytes;
    return true;
}

// A cubin is code, so only a file that nobody else could have written is believed.
bool fw_disk_cache_read(const fw_disk_cache *cache, const char *source, fw_blob *value) {
    char path[FW_PATH_BYTES];
    fw_blob contents = {0};
    contents.at =
        locate(cache, source, path) ? fw_read_private_file(path, cache->bound, &contents.count) : NULL;
    if (!contents.at || !unpack(cache, source, &contents)) {
        free(contents.at);
        return false;
    }
    fw_touch_file(path);
    *value = contents;
    return true;
}

void fw_disk_cache_write(const fw_disk_cache *cache, const char *source, fw_blob value) {
    char path[FW_PATH_BYTES];
    header head = {strlen(cache->identity), strlen(source), value.count, fw_hash(value.at, value.count)};
    const fw_bytes pieces[] = {
        {(const uint8_t *)&head, sizeof head},
        {(const uint8_t *)cache->identity, head.identity_bytes},
        {(const uint8_t *)source, head.source_bytes},
        {(const uint8_t *)value.at, value.count},
    };
    if (locate(cache, source, path)) {
        fw_write_private_file(path, pieces, FW_COUNT(pieces));
    }
}

typedef struct {
    char name[NAME_BYTES];
    int64_t used_at;
    uint64_t bytes;
} entry;

// Temporary files count too, so that what a killed writer left is removed like any old file.
bool fw_disk_cache_owns(const char *name) {
    if (strspn(name, "0123456789abcdef") != NAME_DIGITS) {
        return false;
    }
    const char *ending = name + NAME_DIGITS;
    size_t length = sizeof *extensions - 1;
    for (size_t n = 0; n < FW_COUNT(extensions); n++) {
        if (strncmp(ending, extensions[n], length) == 0) {
            return !ending[length] || (strlen(name) == NAME_BYTES - 1 && ending[length] == '.');
        }
    }
    return false;
}

typedef struct {
    entry *at;
    size_t count, capacity;
} entry_list;

static void add_entry(void *state, const fw_folder_entry *found) {
    entry_list *entries = state;
    if (!fw_disk_cache_owns(found->name)) {
        return;
    }
    if (entries->count == entries->capacity) {
        size_t capacity = 2 * entries->capacity + 64;
        entry *grown = realloc(entries->at, capacity * sizeof *grown);
        if (!grown) {
            return;
        }
        *entries = (entry_list){grown, entries->count, capacity};
    }
    entry *added = &entries->at[entries->count++];
    *added = (entry){.used_at = found->touched_at, .bytes = found->bytes};
    memcpy(added->name, found->name, strlen(found->name) + 1);
}

static int latest_first(const void *a, const void *b) {
    int64_t first = ((const entry *)a)->used_at;
    int64_t second = ((const entry *)b)->used_at;
    return (first < second) - (first > second);
}

void fw_disk_cache_trim(const fw_disk_cache *cache) {
    entry_list entries = {0};
    fw_list_folder(cache->directory, add_entry, &entries);
    if (entries.count) {
        qsort(entries.at, entries.count, sizeof *entries.at, latest_first);
    }
    uint64_t kept = 0;
    for (size_t n = 0; n < entries.count; n++) {
        char path[FW_PATH_BYTES];
        kept += entries.at[n].bytes;
        if (kept > cache->bound &&
            snprintf(path, sizeof path, "%s/%s", cache->directory, entries.at[n].name) < FW_PATH_BYTES) {
            fw_remove_file(path);
        }
    }
    free(entries.at);
}
