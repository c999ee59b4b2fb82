// Windows 10 and later. Paths arrive as UTF-8, and reach the system as absolute UTF-16 of any length.
#include "base/os.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <aclapi.h>
#include <bcrypt.h>
#include <locale.h>
#include <malloc.h>
#include <math.h>
#include <process.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define SHARE_ALL (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE)

enum { ROOM_FOR_ENDING = 32, LONGEST_TRANSFER = 1 << 30 };

typedef struct {
    wchar_t at[FW_PATH_BYTES + ROOM_FOR_ENDING];
} wide_path;

static bool widen(const char *text, wide_path *wide) {
    return MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide->at, FW_PATH_BYTES);
}

static bool narrow(const wchar_t *wide, char *text, size_t bytes) {
    return WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, (int)bytes, NULL, NULL);
}

// The prefix \\?\ lifts the limit of 260 characters, but takes the rest as it is, so that must be in order.
static bool system_path(const char *path, wide_path *out) {
    wide_path given;
    wide_path full;
    DWORD length = widen(path, &given) ? GetFullPathNameW(given.at, FW_PATH_BYTES, full.at, NULL) : 0;
    if (length == 0 || length + wcslen(L"\\\\?\\UNC") >= FW_PATH_BYTES) {
        SetLastError(length ? ERROR_FILENAME_EXCED_RANGE : ERROR_INVALID_NAME);
        return false;
    }
    bool is_shared = wcsncmp(full.at, L"\\\\", 2) == 0;
    bool is_prefixed = is_shared && (full.at[2] == L'?' || full.at[2] == L'.');
    wcscpy(out->at, is_prefixed ? L"" : is_shared ? L"\\\\?\\UNC" : L"\\\\?\\");
    wcscat(out->at, full.at + (is_shared && !is_prefixed));
    return true;
}

// The system's words for the last error, in the user's language, without their full stop.
static const char *last_problem(void) {
    static _Thread_local char text[1024];
    wchar_t words[256];
    DWORD code = GetLastError();
    DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, NULL, code, 0,
                                  words, ARRAYSIZE(words), NULL);
    while (length && wcschr(L". \r\n", words[length - 1])) {
        words[--length] = 0;
    }
    if (!length || !narrow(words, text, sizeof text)) {
        (void)snprintf(text, sizeof text, "error %lu of Windows", code);
    }
    return text;
}

double fw_seconds(void) {
    LARGE_INTEGER now;
    LARGE_INTEGER rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

int64_t fw_process_id(void) {
    return GetCurrentProcessId();
}

bool fw_random_bytes(void *bytes, size_t count) {
    return BCryptGenRandom(NULL, bytes, (ULONG)count, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}

// A mask covers one group of 64 processors, and is empty if the process spans several. A job, such as a
// container, may cap its share of the whole machine.
int fw_usable_cpus(void) {
    enum {
        WHOLE = 10000,
        IS_CAPPED = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP
    };
    int all = (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    DWORD_PTR allowed = 0;
    DWORD_PTR present = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
    int count = allowed ? __builtin_popcountll(allowed) : all;
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job = {0};
    if (QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &job, sizeof job, NULL) &&
        (job.ControlFlags & IS_CAPPED) == IS_CAPPED) {
        count = min(count, (int)((job.CpuRate * (DWORD)all + WHOLE - 1) / WHOLE));
    }
    return max(count, 1);
}

// Fatwood is built only for x86-64 here.
fw_arm_extensions fw_find_arm_extensions(void) {
    return (fw_arm_extensions){0};
}

fw_caches fw_find_arm_caches(void) {
    return (fw_caches){0};
}

// A Windows that saves the tiles lets any thread use them.
bool fw_request_amx(void) {
    return true;
}

bool fw_path_variable(const char *name, char *path, size_t bytes) {
    wide_path key;
    wide_path value;
    DWORD length = widen(name, &key) ? GetEnvironmentVariableW(key.at, value.at, FW_PATH_BYTES) : 0;
    if (!length || length >= FW_PATH_BYTES || !narrow(value.at, path, bytes)) {
        *path = '\0';
    }
    return length;
}

void fw_in_c_locale(void (*work)(void *state), void *state) {
    int sharing = _configthreadlocale(_ENABLE_PER_THREAD_LOCALE);
    wchar_t *before = _wcsdup(_wsetlocale(LC_ALL, NULL));
    // A C library that has no locales for threads would change the whole program's.
    bool changes = sharing != -1 && before && wcscmp(before, L"C") != 0;
    if (changes) {
        _wsetlocale(LC_ALL, L"C");
    }
    work(state);
    if (changes) {
        _wsetlocale(LC_ALL, before);
    }
    free(before);
    if (sharing != -1) {
        _configthreadlocale(sharing);
    }
}

double fw_log_gamma(double x) {
    return lgamma(x);
}

// The C runtime's, which older headers of MinGW do not declare.
enum { WITHOUT_WILDCARDS = 1 };
int split_wide_arguments(int mode) __asm__("_configure_wide_argv");

// `main` gets its arguments in the system's code page, which has lost the letters of other scripts.
int fw_run_main(int (*run)(int count, const char **words), int count, const char **words) {
    char *texts = calloc((size_t)count, FW_PATH_BYTES);
    bool has_wide = texts && split_wide_arguments(WITHOUT_WILDCARDS) == 0 && __argc == count;
    for (int n = 0; has_wide && n < count; n++) {
        char *text = texts + (size_t)n * FW_PATH_BYTES;
        words[n] = narrow(__wargv[n], text, FW_PATH_BYTES) ? text : words[n];
    }
    UINT page = GetConsoleOutputCP(); // The console outlasts the program.
    SetConsoleOutputCP(CP_UTF8);
    int status = run(count, words);
    (void)fflush(NULL);
    SetConsoleOutputCP(page);
    free(texts);
    return status;
}

void *fw_allocate_pages(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void fw_free_pages(void *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}

void fw_advise_huge_pages(void *start, size_t bytes) {
    (void)start, (void)bytes; // They take a privilege that users lack.
}

void *fw_allocate_aligned(size_t alignment, size_t bytes) {
    return _aligned_malloc(bytes, alignment);
}

void fw_free_aligned(void *memory) {
    _aligned_free(memory);
}

_Static_assert(sizeof(fw_function_entry) == sizeof(RUNTIME_FUNCTION), "They have the same fields.");

fw_status fw_map_code(fw_code_pages *pages, const uint8_t *code) {
    pages->start = fw_allocate_pages(pages->bytes);
    if (!pages->start) {
        return FW_ERROR_MEMORY;
    }
    memcpy(pages->start, code, pages->bytes);
    DWORD before = 0;
    fw_status status = FW_OK;
    if (!VirtualProtect(pages->start, pages->bytes, PAGE_EXECUTE_READ, &before)) {
        status = FW_ERROR_UNAVAILABLE;
    } else if (!RtlAddFunctionTable((RUNTIME_FUNCTION *)pages->functions, pages->function_count,
                                    (uintptr_t)pages->start)) {
        status = FW_ERROR_MEMORY;
    }
    if (status) {
        fw_free_pages(pages->start, pages->bytes);
    } else {
        FlushInstructionCache(GetCurrentProcess(), pages->start, pages->bytes);
    }
    return status;
}

void fw_unmap_code(const fw_code_pages *pages) {
    RtlDeleteFunctionTable((RUNTIME_FUNCTION *)pages->functions);
    fw_free_pages(pages->start, pages->bytes);
}

typedef struct {
    void *(*run)(void *argument);
    void *argument;
} thread_work;

static unsigned run_thread(void *state) {
    thread_work work = *(thread_work *)state;
    free(state);
    work.run(work.argument);
    return 0;
}

bool fw_thread_start(fw_thread *thread, void *(*run)(void *argument), void *argument, const char *name) {
    enum { STACK_BYTES = 8 << 20 }; // As on Linux. The default is the program's, which may be 1 MiB.
    thread_work *work = malloc(sizeof *work);
    if (!work) {
        return false;
    }
    *work = (thread_work){run, argument};
    *thread =
        (HANDLE)_beginthreadex(NULL, STACK_BYTES, run_thread, work, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    wide_path wide;
    HRESULT (*describe)(HANDLE, const wchar_t *) = // Early releases of Windows 10 lack it.
        fw_find_function(GetModuleHandleW(L"kernel32.dll"), "SetThreadDescription");
    if (!*thread) {
        free(work);
    } else if (name && describe && widen(name, &wide)) {
        describe(*thread, wide.at);
    }
    return *thread;
}

void fw_thread_join(fw_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

void fw_thread_yield(void) {
    SwitchToThread();
}

uintptr_t fw_thread_identity(void) {
    return GetCurrentThreadId();
}

// The loader and CUDA's driver start threads that nothing tells from the program's own.
bool fw_has_foreign_threads(void) {
    return true;
}

// No documented function tells whether a thread waits.
bool fw_thread_is_asleep(int64_t id) {
    (void)id;
    return false;
}

void fw_mutex_lock(fw_mutex *mutex) {
    AcquireSRWLockExclusive((SRWLOCK *)mutex);
}

void fw_mutex_unlock(fw_mutex *mutex) {
    ReleaseSRWLockExclusive((SRWLOCK *)mutex);
}

void fw_wakeup_wait(fw_wakeup *condition, fw_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void fw_wakeup_broadcast(fw_wakeup *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

// A library's own folder is searched for those that it needs.
static HMODULE load_from(const wchar_t *path) {
    wide_path full;
    DWORD length = GetFullPathNameW(path, FW_PATH_BYTES, full.at, NULL);
    return length && length < FW_PATH_BYTES
               ? LoadLibraryExW(full.at, NULL,
                                LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)
               : NULL;
}

// Beside the program, in the system's folder and on PATH, but never in the current folder, which is anyone's.
static HMODULE load_by_name(const wchar_t *name) {
    enum { LONGEST_VARIABLE = 32768 };
    HMODULE library = LoadLibraryExW(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    wchar_t *folders = library ? NULL : calloc(LONGEST_VARIABLE, sizeof *folders);
    wide_path found = {0};
    if (folders && GetEnvironmentVariableW(L"PATH", folders, LONGEST_VARIABLE)) {
        SearchPathW(folders, name, NULL, FW_PATH_BYTES, found.at, NULL);
    }
    free(folders);
    SetLastError(ERROR_MOD_NOT_FOUND);
    return *found.at ? load_from(found.at) : library;
}

void *fw_open_library(const char *path, const char **problem) {
    static _Thread_local char text[1024];
    wide_path wide;
    HMODULE library = NULL;
    if (widen(path, &wide)) {
        library = strpbrk(path, "/\\") ? load_from(wide.at) : load_by_name(wide.at);
    }
    *problem = library ? NULL : text;
    if (!library) {
        (void)snprintf(text, sizeof text, "%s: %s", path, last_problem());
    }
    return library;
}

void *fw_loaded_library(const char *name) {
    wide_path wide;
    return widen(name, &wide) ? GetModuleHandleW(wide.at) : NULL;
}

void *fw_find_function(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

static HMODULE library_with(const void *known) {
    HMODULE library = NULL;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                       known, &library);
    return library;
}

void *fw_find_function_beside(const void *known, const char *name) {
    HMODULE library = library_with(known);
    return library ? fw_find_function(library, name) : NULL;
}

void fw_open_nvrtc_builtins(const void *function_of_nvrtc, int major, int minor) {
    wide_path path = {0};
    GetModuleFileNameW(library_with(function_of_nvrtc), path.at, FW_PATH_BYTES);
    wchar_t *slash = wcsrchr(path.at, L'\\');
    if (slash && swprintf(slash, ROOM_FOR_ENDING, L"\\nvrtc-builtins64_%d%d.dll", major, minor) > 0) {
        load_from(path.at);
    }
}

// NULL, rather than INVALID_HANDLE_VALUE, if it fails.
static HANDLE open_file(const wide_path *path, DWORD access, DWORD creation, DWORD flags, void *descriptor) {
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, descriptor, FALSE};
    HANDLE file = CreateFileW(path->at, access, SHARE_ALL, &attributes, creation, flags, NULL);
    return file == INVALID_HANDLE_VALUE ? NULL : file;
}

static HANDLE open_existing(const char *path, DWORD access, DWORD flags) {
    wide_path wide;
    return system_path(path, &wide) ? open_file(&wide, access, OPEN_EXISTING, flags, NULL) : NULL;
}

// False for a folder, a device or a pipe.
static bool measure_regular(HANDLE file, uint64_t *bytes) {
    BY_HANDLE_FILE_INFORMATION facts = {0};
    bool is_known = GetFileType(file) == FILE_TYPE_DISK && GetFileInformationByHandle(file, &facts);
    *bytes = (uint64_t)facts.nFileSizeHigh << 32 | facts.nFileSizeLow;
    return is_known && !(facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY);
}

const char *fw_map_whole_file(const char *path, fw_bytes *mapped) {
    *mapped = (fw_bytes){0};
    HANDLE file = open_existing(path, GENERIC_READ, FILE_FLAG_BACKUP_SEMANTICS);
    if (!file) {
        return last_problem();
    }
    uint64_t bytes = 0;
    const char *problem = measure_regular(file, &bytes) ? NULL : "it is not a regular file";
    if (!problem && bytes) {
        HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
        *mapped = (fw_bytes){section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, bytes) : NULL, bytes};
        problem = mapped->at ? NULL : last_problem();
        if (section) {
            CloseHandle(section);
        }
    }
    CloseHandle(file);
    return problem;
}

void fw_unmap_whole_file(fw_bytes mapped) {
    UnmapViewOfFile(mapped.at);
}

static bool write_pieces(HANDLE file, const fw_bytes *pieces, size_t count) {
    static const uint8_t zeros[4096];
    for (const fw_bytes *piece = pieces; piece < pieces + count; piece++) {
        DWORD written = 0;
        for (size_t done = 0; done < piece->count; done += written) {
            size_t part = min(piece->count - done, piece->at ? LONGEST_TRANSFER : sizeof zeros);
            if (!WriteFile(file, piece->at ? piece->at + done : zeros, (DWORD)part, &written, NULL)) {
                return false;
            }
        }
    }
    return true;
}

// With POSIX's semantics, NTFS replaces a file that others have open. Other file systems refuse that.
static bool rename_open_file(HANDLE file, const wide_path *target) {
    enum { REPLACES = 1, AS_POSIX_DOES = 2, FILE_RENAME_INFO_EX = 22 };
    union {
        FILE_RENAME_INFO head;
        char room[sizeof(FILE_RENAME_INFO) + sizeof(wide_path)];
    } request = {0};
    request.head.FileNameLength = (DWORD)(wcslen(target->at) * sizeof(wchar_t));
    memcpy(request.room + offsetof(FILE_RENAME_INFO, FileName), target->at,
           request.head.FileNameLength + sizeof(wchar_t)); // The system also looks for the final zero.
    request.head.Flags = REPLACES | AS_POSIX_DOES;
    if (SetFileInformationByHandle(file, (FILE_INFO_BY_HANDLE_CLASS)FILE_RENAME_INFO_EX, &request,
                                   sizeof request)) {
        return true;
    }
    request.head.Flags = REPLACES;
    return SetFileInformationByHandle(file, FileRenameInfo, &request, sizeof request);
}

// Elsewhere a file that is mapped cannot be replaced, but it can be moved aside, to end with its last view.
static bool take_place_of_mapped(HANDLE file, const wide_path *draft, const wide_path *target) {
    wide_path aside = *draft;
    wcscat(aside.at, L".old");
    HANDLE earlier = open_file(target, DELETE, OPEN_EXISTING, 0, NULL);
    if (!earlier) {
        return false;
    }
    bool is_aside = rename_open_file(earlier, &aside);
    bool is_done = is_aside && rename_open_file(file, target);
    DWORD problem = GetLastError();
    if (is_aside && !is_done) {
        rename_open_file(earlier, target);
    }
    CloseHandle(earlier);
    earlier = is_done ? open_file(&aside, DELETE, OPEN_EXISTING, FILE_FLAG_DELETE_ON_CLOSE, NULL) : NULL;
    if (earlier) {
        CloseHandle(earlier);
    }
    SetLastError(problem);
    return is_done;
}

static bool take_place(HANDLE file, const wide_path *draft, const wide_path *target) {
    return rename_open_file(file, target) || (!(GetFileAttributesW(target->at) & FILE_ATTRIBUTE_READONLY) &&
                                              take_place_of_mapped(file, draft, target));
}

static const char *replace(const wide_path *target, void *descriptor, bool waits, const fw_bytes *pieces,
                           size_t count) {
    uint32_t number = GetCurrentThreadId();
    fw_random_bytes(&number, sizeof number);
    wide_path draft;
    (void)swprintf(draft.at, ARRAYSIZE(draft.at), L"%ls.%06x", target->at, number >> 8);
    HANDLE file = open_file(&draft, GENERIC_WRITE | DELETE, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, descriptor);
    if (!file) {
        return last_problem();
    }
    bool is_done = write_pieces(file, pieces, count) && (!waits || FlushFileBuffers(file)) &&
                   take_place(file, &draft, target);
    const char *problem = is_done ? NULL : last_problem();
    CloseHandle(file);
    if (problem) {
        DeleteFileW(draft.at);
    }
    return problem;
}

static const char *write_directly(const wide_path *target, const fw_bytes *pieces, size_t count) {
    HANDLE file = open_file(target, GENERIC_WRITE, OPEN_EXISTING, 0, NULL);
    const char *problem = file && write_pieces(file, pieces, count) ? NULL : last_problem();
    if (file) {
        CloseHandle(file);
    }
    return problem;
}

const char *fw_write_whole_file(const char *path, const fw_bytes *pieces, size_t count) {
    wide_path target;
    if (!system_path(path, &target)) {
        return last_problem();
    }
    if (wcsncmp(target.at, L"\\\\.\\", 4) == 0) { // A device, such as NUL, or a pipe.
        return write_directly(&target, pieces, count);
    }
    HANDLE earlier = open_file(&target, READ_CONTROL | FILE_READ_ATTRIBUTES, OPEN_EXISTING, 0, NULL);
    void *descriptor = NULL;
    if (earlier) {
        wide_path real;
        DWORD length = GetFinalPathNameByHandleW(earlier, real.at, FW_PATH_BYTES, 0);
        target = length && length < FW_PATH_BYTES ? real : target;
        GetSecurityInfo(earlier, SE_FILE_OBJECT, DACL_SECURITY_INFORMATION, NULL, NULL, NULL, NULL,
                        &descriptor);
        CloseHandle(earlier);
    }
    const char *problem = replace(&target, descriptor, true, pieces, count);
    LocalFree(descriptor);
    return problem;
}

bool fw_user_cache_directory(const char *home, char *path, size_t bytes) {
    char folder[FW_PATH_BYTES];
    if (fw_path_variable("LOCALAPPDATA", folder, sizeof folder)) {
        return *folder && (size_t)snprintf(path, bytes, "%s\\fatwood", folder) < bytes;
    }
    home = !home && fw_path_variable("USERPROFILE", folder, sizeof folder) ? folder : home;
    return home && *home && (size_t)snprintf(path, bytes, "%s\\AppData\\Local\\fatwood", home) < bytes;
}

typedef struct {
    TOKEN_USER token;
    char room[SECURITY_MAX_SID_SIZE];
} user;

static bool find_user(user *me) {
    HANDLE token = NULL;
    DWORD bytes = 0;
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token)) {
        return false;
    }
    bool is_found = GetTokenInformation(token, TokenUser, me, sizeof *me, &bytes);
    CloseHandle(token);
    return is_found;
}

// The system and its administrators can write anything anyway.
static bool is_trusted(PSID account, const user *me) {
    return EqualSid(account, me->token.User.Sid) || IsWellKnownSid(account, WinLocalSystemSid) ||
           IsWellKnownSid(account, WinBuiltinAdministratorsSid);
}

static bool is_private(HANDLE file) {
    const DWORD writes =
        FILE_WRITE_DATA | FILE_APPEND_DATA | WRITE_DAC | WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
    user me;
    PSID owner = NULL;
    ACL *rights = NULL; // With none, everyone has them all.
    void *descriptor = NULL;
    bool holds = find_user(&me) &&
                 GetSecurityInfo(file, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION,
                                 &owner, NULL, &rights, NULL, &descriptor) == ERROR_SUCCESS &&
                 owner && rights && is_trusted(owner, &me);
    for (DWORD n = 0; holds && n < rights->AceCount; n++) {
        ACCESS_ALLOWED_ACE *entry = NULL;
        holds = GetAce(rights, n, (void **)&entry) &&
                (entry->Header.AceType == ACCESS_DENIED_ACE_TYPE || !(entry->Mask & writes) ||
                 (entry->Header.AceType == ACCESS_ALLOWED_ACE_TYPE && is_trusted(&entry->SidStart, &me)));
    }
    LocalFree(descriptor);
    return holds;
}

char *fw_read_private_file(const char *path, uint64_t most_bytes, size_t *count) {
    HANDLE file = open_existing(path, GENERIC_READ, FILE_FLAG_OPEN_REPARSE_POINT);
    if (!file) {
        return NULL;
    }
    uint64_t bytes = 0;
    bool is_wanted =
        measure_regular(file, &bytes) && bytes <= min(most_bytes, LONGEST_TRANSFER) && is_private(file);
    char *contents = is_wanted ? malloc(bytes) : NULL;
    DWORD got = 0;
    if (contents && (!ReadFile(file, contents, (DWORD)bytes, &got, NULL) || got != bytes)) {
        free(contents);
        contents = NULL;
    }
    *count = got;
    CloseHandle(file);
    return contents;
}

// The file inherits no rights from its folder, and only the user has any.
void fw_write_private_file(const char *path, const fw_bytes *pieces, size_t count) {
    wide_path target;
    user me;
    struct {
        ACL head;
        ACCESS_ALLOWED_ACE entry;
        char room[SECURITY_MAX_SID_SIZE];
    } rights;
    SECURITY_DESCRIPTOR descriptor;
    if (!system_path(path, &target) || !find_user(&me) ||
        !InitializeAcl(&rights.head, sizeof rights, ACL_REVISION) ||
        !AddAccessAllowedAce(&rights.head, ACL_REVISION, FILE_ALL_ACCESS, me.token.User.Sid) ||
        !InitializeSecurityDescriptor(&descriptor, SECURITY_DESCRIPTOR_REVISION) ||
        !SetSecurityDescriptorDacl(&descriptor, TRUE, &rights.head, FALSE) ||
        !SetSecurityDescriptorControl(&descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED)) {
        return;
    }
    for (wchar_t *slash = wcschr(target.at, L'\\'); slash; slash = wcschr(slash + 1, L'\\')) {
        *slash = 0;
        CreateDirectoryW(target.at, NULL);
        *slash = L'\\';
    }
    replace(&target, &descriptor, false, pieces, count);
}

void fw_list_folder(const char *path, void (*visit)(void *state, const fw_folder_entry *entry), void *state) {
    enum { TICKS_PER_MILLISECOND = 10000 };
    wide_path pattern;
    WIN32_FIND_DATAW found;
    if (!system_path(path, &pattern)) {
        return;
    }
    wcscat(pattern.at, pattern.at[wcslen(pattern.at) - 1] == L'\\' ? L"*" : L"\\*");
    HANDLE search = FindFirstFileW(pattern.at, &found);
    if (search == INVALID_HANDLE_VALUE) {
        return;
    }
    do {
        char name[3 * MAX_PATH];
        int64_t ticks =
            (int64_t)found.ftLastWriteTime.dwHighDateTime << 32 | found.ftLastWriteTime.dwLowDateTime;
        if (narrow(found.cFileName, name, sizeof name)) {
            visit(state, &(fw_folder_entry){name, (uint64_t)found.nFileSizeHigh << 32 | found.nFileSizeLow,
                                            ticks / TICKS_PER_MILLISECOND});
        }
    } while (FindNextFileW(search, &found));
    FindClose(search);
}

void fw_touch_file(const char *path) {
    HANDLE file = open_existing(path, FILE_WRITE_ATTRIBUTES, FILE_FLAG_OPEN_REPARSE_POINT);
    if (file) {
        FILETIME now;
        GetSystemTimeAsFileTime(&now);
        SetFileTime(file, NULL, NULL, &now);
        CloseHandle(file);
    }
}

void fw_remove_file(const char *path) {
    wide_path wide;
    if (system_path(path, &wide)) {
        DeleteFileW(wide.at);
    }
}
