// What the files of the stand-in share.
#ifndef FW_TESTS_MOCK_WORK_H
#define FW_TESTS_MOCK_WORK_H

#include "mock.h"

#include "cuda/nvrtc.h"
#include "cuda/routines/cublas.h"

// Declared as Fatwood declares them, which another test compares with CUDA's headers.
#define X(result, name, parameters) MOCK_API result name parameters;
FW_DRIVER_FUNCTIONS(X)
FW_EDGE_FUNCTIONS(X)
FW_NVRTC_FUNCTIONS(X)
FW_CUBLAS_FUNCTIONS(X)
#undef X

enum { MOST_POINTERS = 16 };

typedef struct {
    int device;
    uint64_t identity;
    int read_count, write_count;
    const void *reads[MOST_POINTERS];
    void *writes[MOST_POINTERS];
    void *scratch;
    uint32_t *cleared;
    bool checks, heeds, is_memset;
    uint32_t *failed, *faults;
} work;

uint64_t mix(uint64_t hash, const void *bytes, size_t count);

// Runs it, or adds it to the stream's capture.
fw_cu_enum submit(fw_cu_stream stream, work launch);

int current_device(void); // Or -1.
void expect(bool holds, const char *complaint);

#endif
