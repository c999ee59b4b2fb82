// NVRTC, which turns CUDA C into machine code and needs no GPU. The interface is the same in CUDA 12 and 13.
#ifndef FW_CUDA_NVRTC_H
#define FW_CUDA_NVRTC_H

#include "base/cache.h"
#include "cuda/device.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the tag is NVRTC's own, as in driver.h.
typedef struct _nvrtcProgram *fw_nvrtc_program;

#define FW_NVRTC_FUNCTIONS(X)                                                                          \
    X(const char *, nvrtcGetErrorString, (fw_cu_enum))                                                 \
    X(fw_cu_enum, nvrtcVersion, (int *, int *))                                                        \
    X(fw_cu_enum, nvrtcGetNumSupportedArchs, (int *))                                                  \
    X(fw_cu_enum, nvrtcGetSupportedArchs, (int *))                                                     \
    X(fw_cu_enum, nvrtcCreateProgram,                                                                  \
      (fw_nvrtc_program *, const char *, const char *, int, const char *const *, const char *const *)) \
    X(fw_cu_enum, nvrtcDestroyProgram, (fw_nvrtc_program *))                                           \
    X(fw_cu_enum, nvrtcCompileProgram, (fw_nvrtc_program, int, const char *const *))                   \
    X(fw_cu_enum, nvrtcGetProgramLogSize, (fw_nvrtc_program, size_t *))                                \
    X(fw_cu_enum, nvrtcGetProgramLog, (fw_nvrtc_program, char *))                                      \
    X(fw_cu_enum, nvrtcGetPTXSize, (fw_nvrtc_program, size_t *))                                       \
    X(fw_cu_enum, nvrtcGetPTX, (fw_nvrtc_program, char *))                                             \
    X(fw_cu_enum, nvrtcGetCUBINSize, (fw_nvrtc_program, size_t *))                                     \
    X(fw_cu_enum, nvrtcGetCUBIN, (fw_nvrtc_program, char *))

typedef struct {
    FW_NVRTC_FUNCTIONS(FW_LIBRARY_FIELD)
} fw_nvrtc_library;

// It points into itself, and so must not move once it is open.
typedef struct {
    fw_nvrtc_library library;
    char architecture_option[32];
    const char *options[8];
    int option_count;
    bool gives_ptx; // In place of the cubin, which it still makes, so that the architecture's limits apply.
    char identity[256]; // The version and the options: all but the source that affects the code.
} fw_nvrtc;

// Memory from `malloc`.
typedef fw_blob fw_cubin;

// `path` is NULL for the usual sonames.
bool fw_nvrtc_open(fw_nvrtc *nvrtc, const fw_cuda_device *device, const char *path, fw_error *error);

// Any number of threads may compile at once.
bool fw_nvrtc_compile(const fw_nvrtc *nvrtc, const char *source, fw_cubin *cubin, fw_error *error);

#endif
