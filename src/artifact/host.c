// The host of an exported model, which does for the runtime what PyTorch otherwise does. Its memory comes in
// blocks that are counted and reused from run to run. The only call that it serves draws a random seed.
#include "artifact/host.h"

#include "base/os.h"

#include <stdlib.h>

enum { PAGE = 4096 };

void fw_own_free_blocks(fw_own_host *own, bool frees_all) {
    for (fw_own_block **link = &own->blocks; *link;) {
        fw_own_block *block = *link;
        if (block->users && !frees_all) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        fw_device_free(own->device, block->data, block->bytes);
        free(block);
    }
}

fw_own_block *fw_own_take(fw_own_host *own, size_t bytes) {
    fw_own_block *best = NULL;
    for (fw_own_block *block = own->blocks; block; block = block->next) {
        if (!block->users && block->bytes >= bytes && block->bytes <= 2 * bytes + PAGE &&
            (!best || block->bytes <= best->bytes)) {
            best = block;
        }
    }
    if (!best) {
        if (!own->keeps_blocks) {
            fw_own_free_blocks(own, false);
        }
        best = malloc(sizeof *best);
        void *data = best ? fw_device_allocate(own->device, bytes, own->error) : NULL;
        if (!data) {
            free(best);
            fw_error_set(own->error, FW_ERROR_MEMORY, "out of memory");
            return NULL;
        }
        *best = (fw_own_block){own->blocks, data, bytes, 0};
        own->blocks = best;
    }
    best->users = 1;
    return best;
}

static bool lease(fw_host *host, fw_device device, size_t bytes, fw_object *memory) {
    (void)device;
    fw_own_block *block = fw_own_take((fw_own_host *)host, bytes);
    *memory = (fw_object){block, block ? block->data : NULL};
    return block;
}

// Every tensor that a run makes is dense.
static bool allocate(fw_host *host, const fw_layout *layout, uint32_t output, fw_object *tensor) {
    (void)output;
    size_t bytes = (size_t)fw_dtype_bytes(layout->dtype);
    for (int dim = 0; dim < layout->rank; dim++) {
        bytes *= (size_t)layout->sizes[dim];
    }
    return lease(host, layout->device, bytes, tensor);
}

static void release(fw_host *host, void *handle) {
    (void)host;
    ((fw_own_block *)handle)->users--;
}

static void give_back(fw_host *host, fw_device device, fw_object memory) {
    (void)device;
    release(host, memory.handle);
}

// The only call that a model may make is for a random key.
static bool draw_key(fw_host *host, uint32_t id, const fw_reference *operands, uint32_t operand_count,
                     const int64_t *sizes, uint32_t size_count, fw_object *results, uint32_t result_count) {
    (void)id, (void)operands, (void)operand_count, (void)sizes, (void)size_count, (void)result_count;
    const fw_own_host *own = (fw_own_host *)host;
    int64_t key = 0;
    if (!fw_random_bytes(&key, sizeof key)) {
        return fw_error_set(own->error, FW_ERROR_UNAVAILABLE, "the system gives no random numbers");
    }
    return lease(host, own->device->number, sizeof key, results) &&
           fw_device_copy(own->device, results->data, &key, sizeof key, own->error) &&
           fw_device_wait(own->device, own->error);
}

static bool adopt(fw_host *host, const fw_layout *traced, fw_object *tensor) {
    (void)host, (void)traced, (void)tensor;
    return true;
}

static bool measure(fw_host *host, void *handle, fw_measure what, int dim, int64_t *value) {
    (void)host, (void)what, (void)dim;
    *value = *(const int64_t *)handle;
    return true;
}

static bool find_stream(fw_host *host, fw_device device, void **stream) {
    (void)device;
    *stream = ((fw_own_host *)host)->device->stream;
    return true;
}

static bool deliver(fw_host *host, uint32_t output, const fw_reference *tensor, const int64_t *integer) {
    (void)integer;
    (((fw_own_host *)host)->delivered[output] = tensor->handle)->users++;
    return true;
}

// Nothing can pause the threads of a program in C, so a library is captured only if there are none.
static fw_capture_scope pause_others(fw_host *host) {
    const fw_pauser *pauser = ((fw_own_host *)host)->pauser;
    if (pauser) {
        return pauser->pause(pauser->state);
    }
    return fw_has_foreign_threads() ? FW_CAPTURE_NOTHING : FW_CAPTURE_LIBRARIES;
}

static bool resume_others(fw_host *host) {
    const fw_pauser *pauser = ((fw_own_host *)host)->pauser;
    return !pauser || pauser->resume(pauser->state);
}

fw_own_host fw_own_host_new(const fw_own_device *device, const fw_pool *pool) {
    return (fw_own_host){.host = {pool, allocate, lease, give_back, draw_key, adopt, measure, find_stream,
                                  release, deliver, .pause_others = pause_others,
                                  .resume_others = resume_others},
                         .device = device};
}
