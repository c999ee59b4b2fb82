// What the system tells of the threads of this process.
#ifndef FW_BASE_THREADS_H
#define FW_BASE_THREADS_H

#include <stdbool.h>

// Whether it has any but the caller, those of Fatwood's pools and those of CUDA's driver, or nothing tells.
bool fw_has_foreign_threads(void);

// Whether the thread with this id of the system's waits for something, or has ended.
bool fw_thread_is_asleep(long id);

#endif
