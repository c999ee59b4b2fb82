// All that Fatwood asks of the operating system. os/ has a file for each system, and posix.c has what Linux
// and macOS share. No other file tests which system it is on. Paths are UTF-8 on Windows too.
#ifndef FW_BASE_OS_H
#define FW_BASE_OS_H

#include <fatwood.h>

#ifdef _WIN32
typedef void *fw_thread;
typedef struct {
    void *word;
} fw_mutex, fw_wakeup;
#define FW_MUTEX_INITIALIZER {0}
#define FW_WAKEUP_INITIALIZER {0}

enum { FW_HAS_MICROSOFT_ABI = true };
#define FW_CUDA_DRIVER_FILE "nvcuda.dll"
#define FW_NVRTC_FILE(major) "nvrtc64_" #major "0_0.dll"
#define FW_CUBLASLT_FILE(major) "cublasLt64_" #major ".dll"
#else
#include <pthread.h>
typedef pthread_t fw_thread;
typedef pthread_mutex_t fw_mutex;
typedef pthread_cond_t fw_wakeup;
#define FW_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define FW_WAKEUP_INITIALIZER PTHREAD_COND_INITIALIZER

enum { FW_HAS_MICROSOFT_ABI = false };
#define FW_CUDA_DRIVER_FILE "libcuda.so.1"
#define FW_NVRTC_FILE(major) "libnvrtc.so." #major
#define FW_CUBLASLT_FILE(major) "libcublasLt.so." #major
#endif

enum { FW_PATH_BYTES = 4096 };

typedef struct {
    const uint8_t *at;
    size_t count;
} fw_bytes;

// The process and the machine.

double fw_seconds(void); // On a clock that is never set.
int64_t fw_process_id(void);
bool fw_random_bytes(void *bytes, size_t count);

// The CPUs that the process may run on, or fewer if it has a quota of time, as in a container.
int fw_usable_cpus(void);

// The bytes of the first two levels of data cache that one core has to itself, or 0 where that is unknown.
typedef struct {
    int64_t first, second;
} fw_caches;

typedef struct {
    bool dot, bf16;
} fw_arm_extensions;

// Unlike on x86-64, only the system may ask an Arm processor about itself.
fw_arm_extensions fw_find_arm_extensions(void);
fw_caches fw_find_arm_caches(void);

// Asks that every thread of the process may use AMX's tile registers, on a processor that has them. Linux
// refuses if a thread has a stack for signals that is too small for them, and afterward refuses such stacks.
bool fw_request_amx(void);

// Copies a variable of the environment that holds a path. False if it is unset or empty. It leaves `path`
// empty if it does not fit.
bool fw_path_variable(const char *name, char *path, size_t bytes);

// Calls `work` while this thread reads and writes numbers as the "C" locale does.
void fw_in_c_locale(void (*work)(void *state), void *state);

double fw_log_gamma(double x); // `lgamma`, which under POSIX writes a global.

// Runs a program's `main` with its arguments in UTF-8, and a console that shows that.
int fw_run_main(int (*run)(int count, const char **words), int count, const char **words);

// Memory.

void *fw_allocate_pages(size_t bytes); // Zeroed, or NULL.
void fw_free_pages(void *start, size_t bytes);
void fw_advise_huge_pages(void *start, size_t bytes); // It starts at a page.

void *fw_allocate_aligned(size_t alignment, size_t bytes); // A multiple of the alignment. It may be NULL.
void fw_free_aligned(void *memory);

// Where a function lies in machine code, and what describes its prologue, as offsets.
typedef struct {
    uint32_t begin, end, unwind_info;
} fw_function_entry;

// Machine code in memory. No thread can ever both write and run it.
typedef struct {
    uint8_t *start;
    size_t bytes;
    fw_function_entry *functions; // In order. Only Windows reads them, to walk a stack, while the code lasts.
    uint32_t function_count;
} fw_code_pages;

// Sets `start` to a copy of `code`. Fails with FW_ERROR_MEMORY, or FW_ERROR_UNAVAILABLE if it is denied.
fw_status fw_map_code(fw_code_pages *pages, const uint8_t *code);
void fw_unmap_code(const fw_code_pages *pages);

// Threads.

// A thread with a name serves in the background, so it gets none of the program's signals.
bool fw_thread_start(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name);
void fw_thread_join(fw_thread thread);
void fw_thread_yield(void);
uintptr_t fw_thread_identity(void); // Not 0, and no other living thread's.

#define FW_THREAD_NAME "fatwood-pool"

// Whether the process has any but the caller, those of Fatwood's pools and those of CUDA's driver, or nothing
// tells.
bool fw_has_foreign_threads(void);

// Whether the thread with this id of the system's is known to wait for something, or to have ended.
bool fw_thread_is_asleep(int64_t id);

void fw_mutex_lock(fw_mutex *mutex);
void fw_mutex_unlock(fw_mutex *mutex);
void fw_wakeup_wait(fw_wakeup *condition, fw_mutex *mutex); // A condition variable.
void fw_wakeup_broadcast(fw_wakeup *condition);

// Shared libraries, which stay for the life of the process. Each of these returns NULL if it finds none.

void *fw_open_library(const char *path, const char **problem); // A bare name is searched for.
void *fw_loaded_library(const char *name);
void *fw_find_function(void *library, const char *name);
void *fw_find_function_beside(const void *known, const char *name); // Another that its library exports.

// NVRTC asks for its second library by name alone, which on Windows finds it only if it is loaded already.
void fw_open_nvrtc_builtins(const void *function_of_nvrtc, int major, int minor);

// Files. A problem is a phrase for people, which lasts until the thread's next one, or NULL for success.

const char *fw_map_whole_file(const char *path, fw_bytes *mapped); // An empty file needs no unmapping.
void fw_unmap_whole_file(fw_bytes mapped);

// Pieces without data are zeros. They go to a temporary file beside it, which is then renamed, so that no
// reader sees half of them. An earlier file keeps its permissions, a link keeps pointing to it, and a device
// or a pipe is written to as it is.
const char *fw_write_whole_file(const char *path, const fw_bytes *pieces, size_t count);

// Writes to `path` the folder where this system has programs keep Fatwood's caches. `home` is the user's
// folder, or NULL to ask the environment. False if there is none that fits.
bool fw_user_cache_directory(const char *home, char *path, size_t bytes);

// The contents, from `malloc`, of a regular file that nobody else could have written, or else NULL.
char *fw_read_private_file(const char *path, uint64_t most_bytes, size_t *count);

// It makes the folders too, and does not wait for the disk. The temporary file's name has a longer ending.
#define FW_TEMPORARY_ENDING ".XXXXXX"
void fw_write_private_file(const char *path, const fw_bytes *pieces, size_t count);

typedef struct {
    const char *name;
    uint64_t bytes;
    int64_t touched_at; // In milliseconds.
} fw_folder_entry;

void fw_list_folder(const char *path, void (*visit)(void *state, const fw_folder_entry *entry), void *state);
void fw_touch_file(const char *path);
void fw_remove_file(const char *path);

#endif
