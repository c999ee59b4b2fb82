// What base/os.h promises on every system.
#include "base/cache.h"
#include "base/file.h"
#include "base/text.h"
#include "check.h"
#include "system.h"

#include <stdlib.h>
#include <string.h>

#define FOREIGN_NAME "松 明 Ωé"

static fw_bytes bytes_of(const char *text) {
    return (fw_bytes){(const uint8_t *)text, strlen(text)};
}

static bool holds(fw_bytes found, const char *wanted, size_t count) {
    return found.count == count && memcmp(found.at, wanted, count) == 0;
}

static void note_name(void *names, const fw_folder_entry *entry) {
    if (*entry->name != '.') {
        fw_print(names, "%s;", entry->name);
    }
}

static const char *names_in(fw_context *context, const char *folder) {
    fw_text names = {.context = context};
    fw_list_folder(folder, note_name, &names);
    return fw_text_string(&names);
}

TEST(a_file_is_replaced_whole_under_a_name_in_any_script) {
    const char *folder = temporary_folder(context);
    const char *path = fw_format(context, "%s/" FOREIGN_NAME, folder);
    fw_replace_file(context, path, (fw_bytes[]){bytes_of("earlier")}, 1);
    fw_replace_file(context, path, (fw_bytes[]){bytes_of("a"), {NULL, 2}, bytes_of("b")}, 3);
    CHECK(holds(fw_map_file(context, path), "a\0\0b", 4));
    CHECK(strcmp(names_in(context, folder), FOREIGN_NAME ";") == 0);
}

TEST(a_mapped_file_keeps_its_contents_when_it_is_replaced) {
    const char *folder = temporary_folder(context);
    const char *path = fw_format(context, "%s/model", folder);
    fw_replace_file(context, path, (fw_bytes[]){bytes_of("old")}, 1);
    fw_bytes mapped;
    CHECK(!fw_map_whole_file(path, &mapped));
    fw_replace_file(context, path, (fw_bytes[]){bytes_of("new")}, 1);
    CHECK(holds(mapped, "old", 3) && holds(fw_map_file(context, path), "new", 3));
    fw_unmap_whole_file(mapped);
    CHECK(strcmp(names_in(context, folder), "model;") == 0);
}

TEST(only_a_regular_file_is_mapped) {
    const char *folder = temporary_folder(context);
    const char *path = fw_format(context, "%s/empty", folder);
    fw_bytes mapped;
    CHECK(strstr(fw_map_whole_file(folder, &mapped), "not a regular file"));
    CHECK(fw_map_whole_file(path, &mapped));
    CHECK(fw_write_whole_file(fw_format(context, "%s/file", path), NULL, 0));
    fw_replace_file(context, path, NULL, 0);
    CHECK(fw_map_file(context, path).count == 0);
}

static bool is_cached(const fw_disk_cache *cache, const char *source) {
    fw_blob found = {0};
    bool is_hit =
        fw_disk_cache_read(cache, source, &found) && found.count == 4 && !memcmp(found.at, "code", 4);
    free(found.at);
    return is_hit;
}

TEST(the_cache_works_in_a_long_path_of_any_script) {
    const char *folder =
        fw_format(context, "%s/" FOREIGN_NAME "/%0200d/%0200d", temporary_folder(context), 1, 2);
    char path[FW_PATH_BYTES];
    set_variable("FATWOOD_CACHE_DIR", folder);
    fw_disk_cache cache = {fw_disk_cache_directory(NULL, path, sizeof path), 1000, "compiler",
                           FW_CACHED_KERNEL};
    CHECK(cache.directory && strcmp(cache.directory, folder) == 0 && !is_cached(&cache, "source"));
    fw_disk_cache_write(&cache, "source", (fw_blob){"code", 4});
    fw_disk_cache_trim(&cache);
    CHECK(is_cached(&cache, "source") && !is_cached(&cache, "other"));
    cache.bound = 1;
    fw_disk_cache_trim(&cache);
    CHECK(*names_in(context, folder) == '\0');
    CHECK(!fw_disk_cache_directory(NULL, path, 100));
}

TEST(a_file_that_others_can_write_is_not_private) {
    const char *path = fw_format(context, "%s/entry", temporary_folder(context));
    size_t count = 0;
    fw_write_private_file(path, (fw_bytes[]){bytes_of("code")}, 1);
    char *contents = fw_read_private_file(path, 4, &count);
    free(contents);
    CHECK(count == 4 && !fw_read_private_file(path, 3, &count));
    CHECK(share_file(path) && fw_map_file(context, path).count == 4 &&
          !fw_read_private_file(path, 4, &count));
}

TEST(a_missing_library_is_named) {
    const char *problem = NULL;
    CHECK(!fw_open_library("fatwood-lacks-this", &problem) && strstr(problem, "fatwood-lacks-this"));
    CHECK(!fw_loaded_library("fatwood-lacks-this"));
}
