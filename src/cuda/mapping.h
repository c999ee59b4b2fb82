// How the points of a kernel are shared out among threads.
#ifndef FW_CUDA_MAPPING_H
#define FW_CUDA_MAPPING_H

#include "cuda/device.h"

typedef struct {
    bool is_general; // It has 64-bit addresses, and needs no alignment.
    int width;       // How many neighbouring points of the vector loop a thread takes at once.
    int team;        // How many threads share the inner loops of a row.
    int rows;        // How many teams a block has.
    int iterations;  // How many rows a team takes, one after another.
    bool overlaps;   // It starts while earlier kernels run,
    bool prefetches; // and fetches what it will read meanwhile.
} fw_mapping;

fw_mapping fw_map_kernel(const fw_kernel *kernel, bool is_general, const fw_cuda_device *device);

// Each thread takes whole rows alone, one element at a time.
fw_mapping fw_plainest_mapping(const fw_kernel *kernel);

// The shared memory in which the teams of a block join. A kernel's reductions use it one after another.
typedef struct {
    int partial_bytes, joined_bytes;
} fw_shared_memory;

fw_shared_memory fw_shared_memory_of(const fw_kernel *kernel, fw_mapping mapping);

// Whether a second run changes nothing, so that it can be timed.
bool fw_may_be_repeated(const fw_kernel *kernel);

enum { FW_MOST_MAPPINGS = 5, FW_MAX_WIDTH = 8 };

// Adds others after the first that are worth timing, if the kernel may be repeated. Returns how many there
// are.
int fw_vary_mapping(const fw_kernel *kernel, fw_mapping mappings[FW_MOST_MAPPINGS]);

// Whether a load or a store moves its `width` elements as one.
bool fw_is_packed(const fw_kernel *kernel, const fw_inst *access, int width);

// For each buffer, the bytes to which its packed accesses need it aligned, or 0.
uint8_t *fw_alignments(fw_context *context, const fw_kernel *kernel, int width);

// For each load whose lanes take their elements from one aligned pack, their places in it, as a list in C.
const char **fw_find_shuffles(fw_context *context, const fw_kernel *kernel, int width);

#endif
