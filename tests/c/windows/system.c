#include "system.h"

#include "base/os.h"
#include "base/text.h"
#include "check.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <sddl.h>
#include <stdio.h>
#include <stdlib.h>

static const wchar_t *widen(const char *text, wchar_t wide[FW_PATH_BYTES]) {
    CHECK(MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, FW_PATH_BYTES));
    return wide;
}

void set_variable(const char *name, const char *value) {
    wchar_t wide[2][FW_PATH_BYTES];
    CHECK(_wputenv_s(widen(name, wide[0]), widen(value ? value : "", wide[1])) == 0);
}

size_t page_bytes(void) {
    return 4096;
}

bool forbid_pages(void *start, size_t bytes) {
    DWORD before = 0;
    return VirtualProtect(start, bytes, PAGE_NOACCESS, &before);
}

bool share_file(const char *path) {
    wchar_t wide[FW_PATH_BYTES];
    void *descriptor = NULL;
    bool is_shared = ConvertStringSecurityDescriptorToSecurityDescriptorW(L"D:(A;;FA;;;WD)", SDDL_REVISION_1,
                                                                          &descriptor, NULL) &&
                     SetFileSecurityW(widen(path, wide), DACL_SECURITY_INFORMATION, descriptor);
    LocalFree(descriptor);
    return is_shared;
}

static void remove_tree(void *path);

static void remove_entry(void *folder, const fw_folder_entry *entry) {
    char path[FW_PATH_BYTES];
    if (entry->name[strspn(entry->name, ".")]) {
        (void)snprintf(path, sizeof path, "%s\\%s", (const char *)folder, entry->name);
        remove_tree(path);
    }
}

static void remove_tree(void *path) {
    wchar_t wide[FW_PATH_BYTES + 4] = L"\\\\?\\";
    widen(path, wide + 4);
    fw_list_folder(path, remove_entry, path);
    DeleteFileW(wide);
    RemoveDirectoryW(wide);
}

const char *temporary_folder(fw_context *context) {
    char parent[FW_PATH_BYTES];
    wchar_t wide[FW_PATH_BYTES];
    uint32_t number = 0;
    CHECK(fw_path_variable("TEMP", parent, sizeof parent) && fw_random_bytes(&number, sizeof number));
    const char *path = fw_format(context, "%s\\fatwood-%08x", parent, number);
    CHECK(CreateDirectoryW(widen(path, wide), NULL));
    fw_defer(context, remove_tree, (char *)path);
    return path;
}

// Wine 8's gives +inf for -0, which would mislead the interpreter. Zig links one of its own.
#ifndef __clang__
double log2(double x) {
    static double (*systems)(double);
    systems = systems ? systems : fw_find_function(fw_loaded_library("ucrtbase.dll"), "log2");
    return systems(x == 0 ? 0 : x);
}
#endif
