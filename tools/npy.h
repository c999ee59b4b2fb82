// NumPy's files of one array.
#ifndef FW_TOOLS_NPY_H
#define FW_TOOLS_NPY_H

#include "base/file.h"

// In row-major order and this machine's byte order, in memory of the context.
fw_ndarray npy_read(fw_context *context, fw_bytes file);

void npy_write(fw_context *context, const char *path, const fw_ndarray *array);

size_t npy_element_count(const fw_ndarray *array);

#endif
