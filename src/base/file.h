// Whole files, read by mapping and written all at once.
#ifndef FW_BASE_FILE_H
#define FW_BASE_FILE_H

#include "base/context.h"
#include "base/os.h"

// Read-only, for as long as the context lasts. Fails with FW_ERROR_FILE.
fw_bytes fw_map_file(fw_context *context, const char *path);

// Pieces without data are zeros. If it fails, with FW_ERROR_FILE, an earlier file is as it was.
void fw_replace_file(fw_context *context, const char *path, const fw_bytes *pieces, size_t count);

#endif
