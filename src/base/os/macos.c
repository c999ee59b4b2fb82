// macOS on Apple silicon.
#include "base/os/posix.h"

#include <libkern/OSCacheControl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysctl.h>

const char fw_caches_in_home[] = "Library/Caches";

static int system_number(const char *name) {
    int value = 0;
    size_t bytes = sizeof value;
    return sysctlbyname(name, &value, &bytes, NULL, 0) ? 0 : value;
}

// Only the fast cores, as PyTorch counts them: a step would wait for a slow one's task.
int fw_usable_cpus(void) {
    int count = system_number("hw.perflevel0.logicalcpu");
    count = count ? count : system_number("hw.activecpu");
    return count ? count : 1;
}

fw_arm_extensions fw_find_arm_extensions(void) {
    return (fw_arm_extensions){system_number("hw.optional.arm.FEAT_DotProd"),
                               system_number("hw.optional.arm.FEAT_BF16")};
}

bool fw_request_amx(void) {
    return false;
}

// Of the fast cores, a few of which share each second level.
fw_caches fw_find_arm_caches(void) {
    int sharing = system_number("hw.perflevel0.cpusperl2");
    return (fw_caches){system_number("hw.perflevel0.l1dcachesize"),
                       sharing ? system_number("hw.perflevel0.l2cachesize") / sharing : 0};
}

void fw_advise_huge_pages(void *start, size_t bytes) {
    (void)start, (void)bytes; // There are none.
}

// Pages of MAP_JIT are writable or executable for each thread, as it chooses.
fw_status fw_map_code(fw_code_pages *pages, const uint8_t *code) {
    void *start = mmap(NULL, pages->bytes, PROT_READ | PROT_WRITE | PROT_EXEC,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_JIT, -1, 0);
    if (start == MAP_FAILED) {
        void *plain = fw_allocate_pages(pages->bytes);
        if (plain) {
            fw_free_pages(plain, pages->bytes);
        }
        return plain ? FW_ERROR_UNAVAILABLE : FW_ERROR_MEMORY;
    }
    pthread_jit_write_protect_np(false);
    pages->start = memcpy(start, code, pages->bytes);
    pthread_jit_write_protect_np(true);
    sys_icache_invalidate(start, pages->bytes);
    return FW_OK;
}

// A thread could only name itself, and nothing here reads names.
bool fw_create_thread(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name) {
    enum { STACK_BYTES = 8 << 20 }; // As on Linux. The default is 512 KiB.
    (void)name;
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) {
        return false;
    }
    bool has_started = !pthread_attr_setstacksize(&attributes, STACK_BYTES) &&
                       !pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return has_started;
}

int64_t fw_system_thread_id(void) {
    uint64_t id = 0;
    pthread_threadid_np(NULL, &id);
    return (int64_t)id;
}

// These two are asked only about CUDA, which macOS lacks.
bool fw_has_foreign_threads(void) {
    return true;
}

bool fw_thread_is_asleep(int64_t id) {
    (void)id;
    return false;
}

struct timespec fw_modification_time(const struct stat *status) {
    return status->st_mtimespec;
}
