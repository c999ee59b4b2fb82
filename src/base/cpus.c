// Counts the CPUs in the affinity mask, and lowers that to the least quota of the process's control group and
// its ancestors, which it reads from /sys/fs/cgroup.
#include "base/cpus.h"

#include "base/context.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

int fw_usable_cpus(const char *root) {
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
