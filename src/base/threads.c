// Reads each thread's name and state from /proc/self/task. The threads of Fatwood's pools and of CUDA's
// driver are known by their names.
#include "base/threads.h"

#include "base/parallel.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LINE = 128 };

// The line starts "ID (NAME) STATE". It is empty if the thread has ended.
static void read_status(long id, char line[LINE]) {
    (void)snprintf(line, LINE, "/proc/self/task/%ld/stat", id);
    FILE *file = fopen(line, "re");
    if (!file || !fgets(line, LINE, file)) {
        line[0] = '\0';
    }
    if (file) {
        (void)fclose(file);
    }
}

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
        is_found = *line && id != syscall(SYS_gettid) && !strstr(line, "(" FW_THREAD_NAME ")") &&
                   !strstr(line, "(cuda-EvtHandlr)") && !strstr(line, "(cuda0");
    }
    closedir(tasks);
    return is_found;
}

bool fw_thread_is_asleep(long id) {
    char line[LINE];
    read_status(id, line);
    const char *name_end = strrchr(line, ')');
    return !name_end || strncmp(name_end, ") S", 3) == 0;
}
