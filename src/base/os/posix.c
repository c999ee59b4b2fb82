// What Linux and macOS share.
#include "base/os/posix.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include <locale.h>
#if __has_include(<xlocale.h>)
#include <xlocale.h>
#endif

double fw_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int64_t fw_process_id(void) {
    return getpid();
}

bool fw_random_bytes(void *bytes, size_t count) {
    return getentropy(bytes, count) == 0;
}

bool fw_path_variable(const char *name, char *path, size_t bytes) {
    const char *value = getenv(name);
    if (value && (size_t)snprintf(path, bytes, "%s", value) >= bytes) {
        *path = '\0';
    }
    return value && *value;
}

void fw_in_c_locale(void (*work)(void *state), void *state) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t before = uselocale(plain);
    work(state);
    uselocale(before);
    if (plain) {
        freelocale(plain);
    }
}

double fw_log_gamma(double x) {
    int sign = 0;
    return lgamma_r(x, &sign);
}

int fw_run_main(int (*run)(int count, const char **words), int count, const char **words) {
    return run(count, words);
}

void *fw_allocate_pages(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void fw_free_pages(void *start, size_t bytes) {
    munmap(start, bytes);
}

void *fw_allocate_aligned(size_t alignment, size_t bytes) {
    return aligned_alloc(alignment, bytes);
}

void fw_free_aligned(void *memory) {
    free(memory);
}

void fw_unmap_code(const fw_code_pages *pages) {
    munmap(pages->start, pages->bytes);
}

bool fw_thread_start(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, name ? &all : NULL, &before);
    bool has_started = fw_create_thread(thread, run, argument, name);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

void fw_thread_join(fw_thread thread) {
    pthread_join(thread, NULL);
}

void fw_thread_yield(void) {
    sched_yield();
}

uintptr_t fw_thread_identity(void) {
    return (uintptr_t)pthread_self();
}

void fw_mutex_lock(fw_mutex *mutex) {
    pthread_mutex_lock(mutex);
}

void fw_mutex_unlock(fw_mutex *mutex) {
    pthread_mutex_unlock(mutex);
}

void fw_wakeup_wait(fw_wakeup *condition, fw_mutex *mutex) {
    pthread_cond_wait(condition, mutex); // NOLINT(bugprone-spuriously-wake-up-functions): the caller loops.
}

void fw_wakeup_broadcast(fw_wakeup *condition) {
    pthread_cond_broadcast(condition);
}

void *fw_open_library(const char *path, const char **problem) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    *problem = library ? NULL : dlerror();
    return library;
}

void *fw_loaded_library(const char *name) {
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

void *fw_find_function(void *library, const char *name) {
    return dlsym(library, name);
}

void *fw_find_function_beside(const void *known, const char *name) {
    (void)known; // The process has one table of names, in which it was found too.
    return dlsym(RTLD_DEFAULT, name);
}

void fw_open_nvrtc_builtins(const void *function_of_nvrtc, int major, int minor) {
    (void)function_of_nvrtc, (void)major, (void)minor; // NVRTC finds them itself.
}

const char *fw_map_whole_file(const char *path, fw_bytes *mapped) {
    struct stat facts = {0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int problem = file < 0 || fstat(file, &facts) ? errno : 0;
    *mapped = (fw_bytes){0};
    if (!problem && S_ISREG(facts.st_mode) && facts.st_size) {
        *mapped = (fw_bytes){mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, file, 0),
                             (size_t)facts.st_size};
        problem = mapped->at == MAP_FAILED ? errno : 0;
    }
    if (file >= 0) {
        close(file);
    }
    return problem ? strerror(problem) : S_ISREG(facts.st_mode) ? NULL : "it is not a regular file";
}

void fw_unmap_whole_file(fw_bytes mapped) {
    munmap((void *)mapped.at, mapped.count);
}

static bool write_pieces(FILE *file, const fw_bytes *pieces, size_t count) {
    for (const fw_bytes *piece = pieces; piece < pieces + count; piece++) {
        for (size_t n = 0; !piece->at && n < piece->count; n++) {
            (void)fputc(0, file);
        }
        if (piece->at && fwrite(piece->at, 1, piece->count, file) != piece->count) {
            return false;
        }
    }
    return !fflush(file) && !ferror(file);
}

const char *fw_write_whole_file(const char *path, const fw_bytes *pieces, size_t count) {
    char real[PATH_MAX];
    char draft[PATH_MAX];
    const char *target = realpath(path, real) ? real : path;
    struct stat earlier;
    bool exists = stat(path, &earlier) == 0;
    bool is_direct = exists && !S_ISREG(earlier.st_mode);
    if (snprintf(draft, sizeof draft, "%s.%" PRId64 ".part", target, fw_system_thread_id()) >= PATH_MAX) {
        return strerror(ENAMETOOLONG);
    }
    FILE *file = fopen(is_direct ? path : draft, "wbe");
    bool is_written = file && (is_direct || !exists || !fchmod(fileno(file), earlier.st_mode & ALLPERMS)) &&
                      write_pieces(file, pieces, count) && (is_direct || !fsync(fileno(file)));
    int problem = is_written ? 0 : errno;
    if (file && fclose(file) && !problem) {
        problem = errno;
    }
    if (!problem && !is_direct && rename(draft, target)) {
        problem = errno;
    }
    if (problem && file && !is_direct) {
        unlink(draft);
    }
    return problem ? strerror(problem) : NULL;
}

bool fw_user_cache_directory(const char *home, char *path, size_t bytes) {
    const char *chosen = getenv("XDG_CACHE_HOME");
    if (chosen && *chosen) {
        return (size_t)snprintf(path, bytes, "%s/fatwood", chosen) < bytes;
    }
    home = home ? home : getenv("HOME");
    return home && *home && (size_t)snprintf(path, bytes, "%s/%s/fatwood", home, fw_caches_in_home) < bytes;
}

char *fw_read_private_file(const char *path, uint64_t most_bytes, size_t *count) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0) {
        return NULL;
    }
    struct stat status;
    char *contents = NULL;
    if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
        !(status.st_mode & (S_IWGRP | S_IWOTH)) && (uint64_t)status.st_size <= most_bytes) {
        *count = (size_t)status.st_size;
        contents = malloc(*count);
    }
    if (contents && read(file, contents, *count) != (ssize_t)*count) {
        free(contents);
        contents = NULL;
    }
    close(file);
    return contents;
}

void fw_write_private_file(const char *path, const fw_bytes *pieces, size_t count) {
    char temporary[PATH_MAX];
    if (snprintf(temporary, sizeof temporary, "%s" FW_TEMPORARY_ENDING, path) >= PATH_MAX) {
        return;
    }
    for (char *slash = strchr(temporary + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        (void)mkdir(temporary, S_IRWXU);
        *slash = '/';
    }
    int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) {
        return;
    }
    bool is_whole = true;
    for (size_t n = 0; is_whole && n < count; n++) {
        is_whole = write(file, pieces[n].at, pieces[n].count) == (ssize_t)pieces[n].count;
    }
    if (close(file) != 0 || !is_whole || rename(temporary, path) != 0) {
        unlink(temporary);
    }
}

void fw_list_folder(const char *path, void (*visit)(void *state, const fw_folder_entry *entry), void *state) {
    DIR *folder = opendir(path);
    if (!folder) {
        return;
    }
    for (const struct dirent *found = readdir(folder); found; found = readdir(folder)) {
        struct stat status;
        if (fstatat(dirfd(folder), found->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
            struct timespec time = fw_modification_time(&status);
            visit(state, &(fw_folder_entry){found->d_name, (uint64_t)status.st_size,
                                            time.tv_sec * 1000 + time.tv_nsec / 1000000});
        }
    }
    closedir(folder);
}

void fw_touch_file(const char *path) {
    (void)utimensat(AT_FDCWD, path, NULL, AT_SYMLINK_NOFOLLOW);
}

void fw_remove_file(const char *path) {
    unlink(path);
}
