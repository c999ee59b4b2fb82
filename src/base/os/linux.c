// Linux. It reads a process's quota of time from /sys/fs/cgroup, and its threads from /proc/self/task.
#include "base/os/linux.h"

#include "base/context.h"
#include "base/os/posix.h"

#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

const char fw_caches_in_home[] = ".cache";

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

// The first two numbers of a file, or zeros. A word such as "max" reads as 0.
static void read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char line[64] = "";
    FILE *file = open_in(folder, name);
    char *rest = file && fgets(line, sizeof line, file) ? line : "";
    numbers[0] = strtoll(rest, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
    if (file) {
        (void)fclose(file);
    }
}

// Version 2 of control groups has both numbers in one file, and version 1 has a file for each.
static int quota_of(const char *folder) {
    long long quota[2];
    long long period[2];
    read_numbers(folder, "cpu.max", quota);
    period[0] = quota[1];
    if (quota[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
    }
    return quota[0] > 0 && period[0] > 0 ? (int)FW_MIN((quota[0] - 1) / period[0] + 1, INT_MAX) : INT_MAX;
}

// Each group above it limits it too. Inside a container the deeper folders may be absent.
static int least_quota(const char *root, const char *mount, const char *group) {
    char folder[PATH_MAX];
    int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, mount);
    int least = INT_MAX;
    if (top + strlen(group) + 2 > sizeof folder) {
        return least;
    }
    (void)snprintf(folder + top, sizeof folder - (size_t)top, "%s/", group);
    for (char *slash = strrchr(folder, '/'); slash && slash >= folder + top; slash = strrchr(folder, '/')) {
        *slash = '\0';
        int quota = quota_of(folder);
        least = FW_MIN(least, quota);
    }
    return least;
}

// The CPUs in the affinity mask, or the least quota of the process's control group and its ancestors.
int fw_usable_cpus_under(const char *root) {
    cpu_set_t allowed;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    char line[PATH_MAX];
    FILE *groups = open_in(root, "proc/self/cgroup");
    while (groups && fgets(line, sizeof line, groups)) { // Each is NUMBER:CONTROLLERS:PATH.
        line[strcspn(line, "\n")] = '\0';
        const char *controllers = strchr(line, ':');
        const char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        bool is_unified = group && group == controllers + 1;
        if (is_unified || (group && (strstr(controllers, "cpu,") || strstr(controllers, "cpu:")))) {
            int quota = least_quota(root, is_unified ? "" : "/cpu", group + 1);
            count = FW_MIN(count, quota);
        }
    }
    if (groups) {
        (void)fclose(groups);
    }
    return count;
}

int fw_usable_cpus(void) {
    return fw_usable_cpus_under("");
}

fw_arm_extensions fw_find_arm_extensions(void) {
    enum { DOT = 1 << 20, BF16 = 1 << 14 };
    return (fw_arm_extensions){getauxval(AT_HWCAP) & DOT, getauxval(AT_HWCAP2) & BF16};
}

bool fw_request_amx(void) {
#ifdef __x86_64__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

// The first core's, which Linux lists in KiB as data, instructions and the second level.
fw_caches fw_find_arm_caches(void) {
    long long first[2];
    long long second[2];
    read_numbers("/sys/devices/system/cpu/cpu0/cache", "index0/size", first);
    read_numbers("/sys/devices/system/cpu/cpu0/cache", "index2/size", second);
    return (fw_caches){first[0] * 1024, second[0] * 1024};
}

void fw_advise_huge_pages(void *start, size_t bytes) {
    madvise(start, bytes, MADV_HUGEPAGE);
}

fw_status fw_map_code(fw_code_pages *pages, const uint8_t *code) {
    pages->start = fw_allocate_pages(pages->bytes);
    if (!pages->start) {
        return FW_ERROR_MEMORY;
    }
    memcpy(pages->start, code, pages->bytes);
    if (mprotect(pages->start, pages->bytes, PROT_READ | PROT_EXEC) != 0) {
        fw_unmap_code(pages);
        return FW_ERROR_UNAVAILABLE;
    }
    __builtin___clear_cache((char *)pages->start, (char *)pages->start + pages->bytes);
    return FW_OK;
}

bool fw_create_thread(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name) {
    bool has_started = !pthread_create(thread, NULL, run, argument);
    if (has_started && name) {
        pthread_setname_np(*thread, name);
    }
    return has_started;
}

int64_t fw_system_thread_id(void) {
    return syscall(SYS_gettid);
}

enum { LINE = 128 };

// The line starts "ID (NAME) STATE". It is empty if the thread has ended.
static void read_status(int64_t id, char line[LINE]) {
    (void)snprintf(line, LINE, "/proc/self/task/%" PRId64 "/stat", id);
    FILE *file = fopen(line, "re");
    if (!file || !fgets(line, LINE, file)) {
        line[0] = '\0';
    }
    if (file) {
        (void)fclose(file);
    }
}

// The threads of Fatwood's pools and of CUDA's driver are known by their names.
bool fw_has_foreign_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks) {
        return true;
    }
    bool is_found = false;
    for (const struct dirent *task = readdir(tasks); task && !is_found; task = readdir(tasks)) {
        char line[LINE];
        long id = strtol(task->d_name, NULL, 10);
        read_status(id, line);
        is_found = *line && id != fw_system_thread_id() && !strstr(line, "(" FW_THREAD_NAME ")") &&
                   !strstr(line, "(cuda-EvtHandlr)") && !strstr(line, "(cuda0");
    }
    closedir(tasks);
    return is_found;
}

bool fw_thread_is_asleep(int64_t id) {
    char line[LINE];
    read_status(id, line);
    const char *name_end = strrchr(line, ')');
    return !name_end || strncmp(name_end, ") S", 3) == 0;
}

struct timespec fw_modification_time(const struct stat *status) {
    return status->st_mtim;
}
