// NVRTC, whose code is the source itself, and cuBLASLt, whose descriptions are hashes of what they were told.
#include "work.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int architectures[] = {75, 80, 86, 87, 89, 90, 100, 101, 120}; // Those of CUDA 12.8.

const char *nvrtcGetErrorString(fw_cu_enum result) {
    return result ? "it was told to fail" : "no error";
}

fw_cu_enum nvrtcVersion(int *major, int *minor) {
    *major = 12;
    *minor = 8;
    return 0;
}

fw_cu_enum nvrtcGetNumSupportedArchs(int *count) {
    *count = FW_COUNT(architectures);
    return 0;
}

fw_cu_enum nvrtcGetSupportedArchs(int *known) {
    memcpy(known, architectures, sizeof architectures);
    return 0;
}

fw_cu_enum nvrtcCreateProgram(fw_nvrtc_program *program, const char *source, const char *name,
                              int header_count, const char *const *headers, const char *const *header_names) {
    *program = (fw_nvrtc_program)source;
    return !name || header_count || headers || header_names;
}

fw_cu_enum nvrtcDestroyProgram(fw_nvrtc_program *program) {
    return !program;
}

fw_cu_enum nvrtcCompileProgram(fw_nvrtc_program program, int count, const char *const *options) {
    (void)snprintf(mock()->architecture_option, sizeof mock()->architecture_option, "%s", options[0]);
    return !count || (mock()->uncompilable && strstr((const char *)program, mock()->uncompilable));
}

fw_cu_enum nvrtcGetCUBINSize(fw_nvrtc_program program, size_t *bytes) {
    *bytes = strlen((const char *)program) + 1;
    return 0;
}

fw_cu_enum nvrtcGetCUBIN(fw_nvrtc_program program, char *code) {
    memcpy(code, program, strlen((const char *)program) + 1);
    return 0;
}

fw_cu_enum nvrtcGetPTXSize(fw_nvrtc_program program, size_t *bytes) {
    return nvrtcGetCUBINSize(program, bytes);
}

fw_cu_enum nvrtcGetPTX(fw_nvrtc_program program, char *code) {
    return nvrtcGetCUBIN(program, code);
}

fw_cu_enum nvrtcGetProgramLogSize(fw_nvrtc_program program, size_t *bytes) {
    *bytes = 1;
    return !program;
}

fw_cu_enum nvrtcGetProgramLog(fw_nvrtc_program program, char *log) {
    *log = '\0';
    return !program;
}

struct cublasLtContext {
    int device;
};

struct fw_lt_operation {
    uint64_t hash;
    bool uses_tf32;
    const void *bias;
    uint32_t epilogue;
};

struct fw_lt_layout {
    uint64_t hash;
    int32_t batch;
};

const char *cublasLtGetStatusString(fw_cu_enum status) {
    return nvrtcGetErrorString(status);
}

fw_cu_enum cublasLtCreate(fw_lt_handle *handle) {
    *handle = malloc(sizeof **handle);
    (*handle)->device = current_device();
    return 0;
}

fw_cu_enum cublasLtDestroy(fw_lt_handle handle) {
    expect(handle->device == current_device(), "cuBLASLt was closed outside its context");
    free(handle);
    return 0;
}

fw_cu_enum cublasLtMatmulDescCreate(fw_lt_operation *operation, fw_cu_enum precision, fw_cu_enum type) {
    *operation = malloc(sizeof **operation);
    **operation = (struct fw_lt_operation){precision << 8 | type,
                                           precision == FW_CUBLAS_COMPUTE_32F_FAST_TF32, NULL, 0};
    return 0;
}

fw_cu_enum cublasLtMatmulDescDestroy(fw_lt_operation operation) {
    free(operation);
    return 0;
}

fw_cu_enum cublasLtMatmulDescSetAttribute(fw_lt_operation operation, fw_cu_enum attribute, const void *value,
                                          size_t bytes) {
    if (attribute == FW_CUBLASLT_MATMUL_DESC_BIAS_POINTER) {
        memcpy((void *)&operation->bias, value, bytes);
    } else {
        operation->hash = mix(operation->hash, value, bytes);
    }
    if (attribute == FW_CUBLASLT_MATMUL_DESC_EPILOGUE) {
        memcpy(&operation->epilogue, value, bytes);
    }
    return 0;
}

fw_cu_enum cublasLtMatrixLayoutCreate(fw_lt_layout *layout, fw_cu_enum type, uint64_t rows, uint64_t columns,
                                      int64_t leading) {
    *layout = malloc(sizeof **layout);
    **layout = (struct fw_lt_layout){mix(type, (uint64_t[]){rows, columns, (uint64_t)leading}, 24), 1};
    return 0;
}

fw_cu_enum cublasLtMatrixLayoutDestroy(fw_lt_layout layout) {
    free(layout);
    return 0;
}

fw_cu_enum cublasLtMatrixLayoutSetAttribute(fw_lt_layout layout, fw_cu_enum attribute, const void *value,
                                            size_t bytes) {
    if (attribute == FW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) {
        memcpy(&layout->batch, value, bytes);
    }
    return 0;
}

fw_cu_enum cublasLtMatmulPreferenceCreate(fw_lt_preference *preference) {
    *preference = malloc(1);
    return 0;
}

fw_cu_enum cublasLtMatmulPreferenceDestroy(fw_lt_preference preference) {
    free(preference);
    return 0;
}

fw_cu_enum cublasLtMatmulPreferenceSetAttribute(fw_lt_preference preference, fw_cu_enum attribute,
                                                const void *value, size_t bytes) {
    return !preference || !attribute || !value || !bytes;
}

fw_cu_enum cublasLtMatmulAlgoGetHeuristic(fw_lt_handle handle, fw_lt_operation operation, fw_lt_layout a,
                                          fw_lt_layout b, fw_lt_layout c, fw_lt_layout d,
                                          fw_lt_preference preference, int most, fw_lt_choice *choices,
                                          int *count) {
    expect(handle->device == current_device(), "cuBLASLt was asked outside its context");
    *choices = (fw_lt_choice){.workspace_bytes = mock()->library_workspace};
    *count = 1;
    return !operation || !a || !b || !c || !d || !preference || !most;
}

fw_cu_enum cublasLtMatmul(fw_lt_handle handle, fw_lt_operation operation, const void *alpha, const void *a,
                          fw_lt_layout of_a, const void *b, fw_lt_layout of_b, const void *beta,
                          const void *c, fw_lt_layout of_c, void *d, fw_lt_layout of_d, const void *algorithm,
                          void *workspace, size_t bytes, fw_cu_stream stream) {
    expect(handle->device == current_device(), "cuBLASLt multiplied outside its context");
    expect(bytes >= mock()->library_workspace && (workspace || !bytes), "cuBLASLt lacks its workspace");
    uint64_t hash = mix(operation->hash, (uint64_t[]){of_a->hash, of_b->hash, of_c->hash, of_d->hash}, 32);
    work launch = {handle->device,      mix(mix(hash, alpha, 4), beta, 4), 2, 1, {a, b}, {d},
                   .scratch = workspace};
    if (c != d) {
        launch.reads[launch.read_count++] = c;
    }
    if (operation->bias) {
        launch.reads[launch.read_count++] = operation->bias;
    }
    memcpy(&mock()->last_matmul.alpha, alpha, sizeof(float));
    memcpy(&mock()->last_matmul.beta, beta, sizeof(float));
    mock()->last_matmul.epilogue = operation->epilogue;
    mock()->last_matmul.batch = of_d->batch;
    mock()->tf32_products += operation->uses_tf32;
    if (workspace) {
        cuMemsetD8Async((uintptr_t)workspace, 0, sizeof(uint32_t), stream);
    }
    return !algorithm || submit(stream, launch);
}
