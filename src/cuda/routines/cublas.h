// The part of cuBLASLt's interface that Fatwood uses. It is the same in CUDA 12 and 13.
#ifndef FW_CUDA_ROUTINES_CUBLAS_H
#define FW_CUDA_ROUTINES_CUBLAS_H

#include "cuda/device.h"

typedef struct cublasLtContext *fw_lt_handle;
typedef struct fw_lt_operation *fw_lt_operation;
typedef struct fw_lt_layout *fw_lt_layout;
typedef struct fw_lt_preference *fw_lt_preference;

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    fw_cu_enum state;
    float waves;
    int reserved[4];
} fw_lt_choice;

#define FW_CUBLAS_FUNCTIONS(X)                                                                              \
    X(const char *, cublasLtGetStatusString, (fw_cu_enum))                                                  \
    X(fw_cu_enum, cublasLtCreate, (fw_lt_handle *))                                                         \
    X(fw_cu_enum, cublasLtDestroy, (fw_lt_handle))                                                          \
    X(fw_cu_enum, cublasLtMatmulDescCreate, (fw_lt_operation *, fw_cu_enum, fw_cu_enum))                    \
    X(fw_cu_enum, cublasLtMatmulDescDestroy, (fw_lt_operation))                                             \
    X(fw_cu_enum, cublasLtMatmulDescSetAttribute, (fw_lt_operation, fw_cu_enum, const void *, size_t))      \
    X(fw_cu_enum, cublasLtMatrixLayoutCreate, (fw_lt_layout *, fw_cu_enum, uint64_t, uint64_t, int64_t))    \
    X(fw_cu_enum, cublasLtMatrixLayoutDestroy, (fw_lt_layout))                                              \
    X(fw_cu_enum, cublasLtMatrixLayoutSetAttribute, (fw_lt_layout, fw_cu_enum, const void *, size_t))       \
    X(fw_cu_enum, cublasLtMatmulPreferenceCreate, (fw_lt_preference *))                                     \
    X(fw_cu_enum, cublasLtMatmulPreferenceDestroy, (fw_lt_preference))                                      \
    X(fw_cu_enum, cublasLtMatmulPreferenceSetAttribute,                                                     \
      (fw_lt_preference, fw_cu_enum, const void *, size_t))                                                 \
    X(fw_cu_enum, cublasLtMatmulAlgoGetHeuristic,                                                           \
      (fw_lt_handle, fw_lt_operation, fw_lt_layout, fw_lt_layout, fw_lt_layout, fw_lt_layout,               \
       fw_lt_preference, int, fw_lt_choice *, int *))                                                       \
    X(fw_cu_enum, cublasLtMatmul,                                                                           \
      (fw_lt_handle, fw_lt_operation, const void *, const void *, fw_lt_layout, const void *, fw_lt_layout, \
       const void *, const void *, fw_lt_layout, void *, fw_lt_layout, const void *, void *, size_t,        \
       fw_cu_stream))

// X(CUDA's name, its value). Ours has the prefix FW_.
#define FW_CUBLAS_CONSTANTS(X)                        \
    X(CUDA_R_32F, 0)                                  \
    X(CUDA_R_64F, 1)                                  \
    X(CUDA_R_16F, 2)                                  \
    X(CUDA_R_16BF, 14)                                \
    X(CUDA_R_8F_E4M3, 28)                             \
    X(CUBLASLT_EPILOGUE_GELU, 32)                     \
    X(CUBLASLT_MATMUL_DESC_FAST_ACCUM, 25)            \
    X(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, 10)     \
    X(CUBLAS_OP_T, 1)                                 \
    X(CUBLAS_STATUS_NOT_SUPPORTED, 15)                \
    X(CUBLAS_COMPUTE_32F, 68)                         \
    X(CUBLAS_COMPUTE_64F, 70)                         \
    X(CUBLAS_COMPUTE_32F_FAST_TF32, 77)               \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3)                 \
    X(CUBLASLT_MATMUL_DESC_TRANSB, 4)                 \
    X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7)               \
    X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)           \
    X(CUBLASLT_EPILOGUE_BIAS, 4)                      \
    X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)          \
    X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)    \
    X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)  \
    X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)      \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)  \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)  \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)  \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

enum {
#define X(name, value) FW_##name = (value),
    FW_CUBLAS_CONSTANTS(X)
#undef X
};

typedef struct {
    FW_CUBLAS_FUNCTIONS(FW_LIBRARY_FIELD)
} fw_cublas;

#endif
