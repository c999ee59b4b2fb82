// Transposes a block of elements in memory.
#ifndef FW_CPU_TRANSPOSE_H
#define FW_CPU_TRANSPOSE_H

#include <stdint.h>

// `from` has so many rows and columns, of elements of 1, 2, 4 or 8 bytes. A pitch is in elements.
void fw_transpose_block(int bytes, void *to, int64_t to_pitch, const void *from, int64_t from_pitch,
                        int64_t rows, int64_t columns);

#endif
