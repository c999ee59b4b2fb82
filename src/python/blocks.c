// The CPU's workspaces. Touching fresh pages is slow, so the module keeps a few spare blocks between runs,
// which threads take and return by atomic exchange. It also has a remedy for fragments in glibc's heap.
#include "python/extension.h"

#include <stdlib.h>

enum { HEADER_BYTES = 256, HUGE_PAGE = 2 << 20 };

struct fw_block {
    size_t bytes;
};

// A fault for each small page of new memory takes longer than most kernels that fill it.
void fw_ask_for_huge_pages(void *start, size_t bytes) {
    size_t lead = -(uintptr_t)start % HUGE_PAGE;
    if (bytes >= lead + HUGE_PAGE) {
        fw_advise_huge_pages((char *)start + lead, (bytes - lead) / HUGE_PAGE * HUGE_PAGE);
    }
}

static struct fw_block *new_block(size_t bytes) {
    size_t alignment = bytes < HUGE_PAGE ? HEADER_BYTES : HUGE_PAGE;
    if (bytes > SIZE_MAX / 2) {
        return NULL;
    }
    // With room to spare, sizes that creep upward do not take a new block each time.
    size_t total = (HEADER_BYTES + bytes + bytes / 8 + alignment - 1) / alignment * alignment;
    struct fw_block *block = fw_allocate_aligned(alignment, total);
    if (block) {
        fw_ask_for_huge_pages(block, bytes); // The rest may never be touched.
        block->bytes = total - HEADER_BYTES;
    }
    return block;
}

// Blocks come back in the reverse of the order in which they were taken, so the last spare one is the
// likeliest.
bool fw_take_block(fw_module *module, size_t bytes, fw_object *memory) {
    struct fw_block *block = NULL;
    for (int n = FW_SPARE_BLOCKS; n-- > 0 && !block;) {
        block = atomic_exchange(&module->spare_blocks[n], NULL);
    }
    if (!block || block->bytes < bytes) {
        fw_free_aligned(block);
        block = new_block(bytes);
    }
    *memory = (fw_object){block, block ? (char *)block + HEADER_BYTES : NULL};
    return block;
}

void fw_return_block(fw_module *module, fw_object memory) {
    for (int n = 0; n < FW_SPARE_BLOCKS; n++) {
        struct fw_block *vacant = NULL;
        if (atomic_compare_exchange_strong(&module->spare_blocks[n], &vacant, memory.handle)) {
            return;
        }
    }
    fw_free_aligned(memory.handle);
}

void fw_free_blocks(fw_module *module) {
    for (int n = 0; n < FW_SPARE_BLOCKS; n++) {
        fw_free_aligned(atomic_exchange(&module->spare_blocks[n], NULL));
    }
}

// To align a tensor, glibc cuts slivers off both ends of its memory. While those wait in its cache for small
// blocks, the hole that the tensor leaves is too short for the next one, and the heap grows at each call.
void fw_rejoin_slivers(void) {
    enum { GRAIN = 16, LONGEST = 128, CACHED = 16 };
    for (size_t bytes = GRAIN; bytes <= LONGEST; bytes += GRAIN) {
        void *volatile taken[2 * CACHED];
        for (int n = 0; n < 2 * CACHED; n++) {
            taken[n] = malloc(bytes);
        }
        for (int n = 2 * CACHED; n-- > 0;) { // The later ones fill the cache.
            free(taken[n]);
        }
    }
}
