// Where POSIX leaves it open: what posix.c needs of linux.c or macos.c.
#ifndef FW_BASE_OS_POSIX_H
#define FW_BASE_OS_POSIX_H

#include "base/os.h"

#include <sys/stat.h>

// Like pthread_create. `name` may be NULL.
bool fw_create_thread(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name);

int64_t fw_system_thread_id(void);
struct timespec fw_modification_time(const struct stat *status);

extern const char fw_caches_in_home[];

#endif
