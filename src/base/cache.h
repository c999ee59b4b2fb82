// Cubins and recordings on disk, one to a file. Whatever goes wrong with the disk only makes a miss, and any
// number of threads and processes may share a directory.
#ifndef FW_BASE_CACHE_H
#define FW_BASE_CACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FW_DISK_CACHE_BYTES = 256 << 20 };

typedef enum { FW_CACHED_KERNEL, FW_CACHED_RECORDING } fw_cached_kind;

typedef struct {
    char *at; // From malloc, if it has been read.
    size_t count;
} fw_blob;

typedef struct {
    const char *directory;
    uint64_t bound;       // On the bytes of its files.
    const char *identity; // The compiler's. It and a source make a key.
    fw_cached_kind kind;
} fw_disk_cache;

// Writes to `path` the folder that the environment names, or else the system's usual one in `home`. That may
// be NULL, for the user's. Returns the path, or NULL if there is none that fits.
const char *fw_disk_cache_directory(const char *home, char *path, size_t bytes);

// Whether a file of this name is the cache's. The folder may hold others, which are the user's.
bool fw_disk_cache_owns(const char *name);

bool fw_disk_cache_read(const fw_disk_cache *cache, const char *source, fw_blob *value);
void fw_disk_cache_write(const fw_disk_cache *cache, const char *source, fw_blob value);

// Removes the files that were used longest ago, until the rest are within the bound.
void fw_disk_cache_trim(const fw_disk_cache *cache);

#endif
