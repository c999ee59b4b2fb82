// Cubins on disk, one to a file. Whatever goes wrong with the disk only makes a miss, and any number of
// threads and processes may share a directory.
#ifndef FW_CUDA_CACHE_H
#define FW_CUDA_CACHE_H

#include "cuda/nvrtc.h"

typedef struct {
    const char *directory;
    uint64_t bound;       // On the bytes of its files.
    const char *identity; // The compiler's. It and a source make a key.
} fw_cubin_cache;

// Writes to `path` the folder that the environment names, or else the system's usual one in `home`. That may
// be NULL, for the user's. Returns the path, or NULL if there is none that fits.
const char *fw_cubin_cache_directory(const char *home, char *path, size_t bytes);

// Whether a file of this name is the cache's. The folder may hold others, which are the user's.
bool fw_cubin_cache_owns(const char *name);

bool fw_cubin_cache_read(const fw_cubin_cache *cache, const char *source, fw_cubin *cubin);
void fw_cubin_cache_write(const fw_cubin_cache *cache, const char *source, fw_cubin cubin);

// Removes the files that were used longest ago, until the rest are within the bound.
void fw_cubin_cache_trim(const fw_cubin_cache *cache);

#endif
