// cuBLASLt counts by columns, so it is asked for the transposed result, from the factors in reverse.
#include "cuda/routines/matmul.h"

#include "base/map.h"
#include "cuda/routines/cublas.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    RECIPES = 1024,
    WAYS = 4,
    WORKSPACE_BYTES = 32 << 20,
    MAX_BATCH = 65535,
    ALIGNED_HALVES = 8,
    LARGE_SIDE = 256
};

typedef struct {
    int64_t rows, columns, leading, batch_stride, is_transposed, alignment;
} matrix;

// Everything that the choice of a kernel depends on.
typedef struct {
    matrix matrices[4]; // The two factors, the addend, and the result.
    int64_t batch, dtype, factors_dtype, flags, has_bias;
} problem;

typedef struct {
    problem key;
    fw_lt_operation operation;
    fw_lt_layout layouts[4];
    fw_lt_choice choice;
} recipe;

struct fw_cuda_matmuls {
    const fw_cuda_device *device;
    pthread_mutex_t lock; // A recipe holds the address of its bias while it is in use.
    fw_cublas lt;
    fw_lt_handle handle;
    uint32_t evictions;
    recipe recipes[RECIPES];
};

fw_cuda_matmuls *fw_cuda_matmuls_new(const fw_cuda_device *device) {
    fw_cuda_matmuls *matmuls = calloc(1, sizeof *matmuls);
    if (matmuls) {
        matmuls->device = device;
        pthread_mutex_init(&matmuls->lock, NULL);
    }
    return matmuls;
}

static void forget(const fw_cublas *lt, recipe *known) {
    for (size_t n = 0; n < FW_COUNT(known->layouts) && known->layouts[n]; n++) {
        lt->cublasLtMatrixLayoutDestroy(known->layouts[n]);
    }
    if (known->operation) {
        lt->cublasLtMatmulDescDestroy(known->operation);
    }
    *known = (recipe){0};
}

void fw_cuda_matmuls_free(fw_cuda_matmuls *matmuls) {
    if (matmuls && matmuls->handle) {
        for (size_t n = 0; n < RECIPES; n++) {
            forget(&matmuls->lt, &matmuls->recipes[n]);
        }
        matmuls->lt.cublasLtDestroy(matmuls->handle);
    }
    free(matmuls);
}

static bool succeeded(const fw_cuda_matmuls *matmuls, fw_cu_enum status, fw_error *error) {
    return status == 0 || fw_error_set(error, FW_ERROR_DEVICE, "cuBLASLt could not multiply: %s",
                                       matmuls->lt.cublasLtGetStatusString(status));
}

static bool open_library(fw_cuda_matmuls *matmuls, fw_error *error) {
    static const char *const sonames[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    static const char *const names[] = {FW_CUBLAS_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    bool driver_is_12 = matmuls->device->driver_version < 13000;
    return matmuls->handle || (fw_library_bind(matmuls->device->cublaslt_path, sonames + driver_is_12, names,
                                               &matmuls->lt, error) &&
                               succeeded(matmuls, matmuls->lt.cublasLtCreate(&matmuls->handle), error));
}

static int64_t alignment_of(uint64_t bits) {
    bits |= 256;
    return (int64_t)(bits & -bits);
}

static matrix describe_matrix(const fw_array *array) {
    const int64_t *sizes = array->sizes;
    const int64_t *strides = array->strides;
    bool is_by_rows = (sizes[2] == 1 || strides[2] == 1) && (sizes[1] == 1 || strides[1] >= sizes[2]);
    int inner = is_by_rows ? 2 : 1;
    int outer = 3 - inner;
    matrix m = {sizes[inner],
                sizes[outer],
                sizes[outer] == 1 ? sizes[inner] : strides[outer],
                sizes[0] == 1 ? 0 : strides[0],
                !is_by_rows,
                0};
    m.alignment =
        alignment_of((uintptr_t)array->data | (uint64_t)(m.batch_stride * fw_dtype_bytes(array->dtype)));
    return m;
}

#define SET(kind, object, attribute, type, value) \
    (status = status ? status                     \
                     : lt->cublasLt##kind##SetAttribute(object, attribute, &(type){value}, sizeof(type)))

static fw_cu_enum write_recipe(const fw_cuda_matmuls *matmuls, recipe *made, const void *bias) {
    static const fw_cu_enum types[FW_DTYPE_COUNT] = {[FW_U8] = FW_CUDA_R_8F_E4M3, [FW_F16] = FW_CUDA_R_16F,
                                                     [FW_BF16] = FW_CUDA_R_16BF,
                                                     [FW_F32] = FW_CUDA_R_32F,
                                                     [FW_F64] = FW_CUDA_R_64F};
    const fw_cublas *lt = &matmuls->lt;
    const problem *key = &made->key;
    fw_cu_enum precision = key->dtype == FW_F32 && key->flags & FW_MATMUL_TF32
                               ? FW_CUBLAS_COMPUTE_32F_FAST_TF32
                               : FW_CUBLAS_COMPUTE_32F;
    fw_lt_preference preference = NULL;
    fw_cu_enum status = lt->cublasLtMatmulDescCreate(&made->operation,
                                                     key->dtype == FW_F64 ? FW_CUBLAS_COMPUTE_64F : precision,
                                                     types[fw_dtype_register(key->dtype)]);
    status = status ? status : lt->cublasLtMatmulPreferenceCreate(&preference);
    SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
        key->matrices[0].is_transposed ? FW_CUBLAS_OP_T : 0);
    SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
        key->matrices[1].is_transposed ? FW_CUBLAS_OP_T : 0);
    uint32_t epilogue = (bias ? FW_CUBLASLT_EPILOGUE_BIAS : 0) | (key->flags & FW_MATMUL_GELU ? FW_CUBLASLT_EPILOGUE_GELU : 0);
    if (epilogue) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, epilogue);
    }
    if (key->factors_dtype == FW_U8) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t, 1);
    }
    if (bias) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
    }
    for (uint32_t n = 0; n < FW_COUNT(key->matrices); n++) {
        const matrix *m = &key->matrices[n];
        status = status ? status
                        : lt->cublasLtMatrixLayoutCreate(&made->layouts[n], types[n < 2 ? key->factors_dtype : key->dtype],
                                                         (uint64_t)m->rows, (uint64_t)m->columns, m->leading);
        SET(MatrixLayout, made->layouts[n], FW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
            (int32_t)key->batch);
        SET(MatrixLayout, made->layouts[n], FW_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
            m->batch_stride);
        SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + n, uint32_t,
            (uint32_t)m->alignment);
    }
    SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, WORKSPACE_BYTES);
    SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
        FW_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    int found = 0;
    status = status ? status
                    : lt->cublasLtMatmulAlgoGetHeuristic(matmuls->handle, made->operation, made->layouts[0],
                                                         made->layouts[1], made->layouts[2], made->layouts[3],
                                                         preference, 1, &made->choice, &found);
    if (preference) {
        lt->cublasLtMatmulPreferenceDestroy(preference);
    }
    return status || found ? status : FW_CUBLAS_STATUS_NOT_SUPPORTED;
}

static recipe *find_recipe(fw_cuda_matmuls *matmuls, const problem *key, const void *bias, fw_error *error) {
    recipe *ways = &matmuls->recipes[fw_hash(key, sizeof *key) % (RECIPES / WAYS) * WAYS];
    for (int way = 0; way < WAYS; way++) {
        if (memcmp(&ways[way].key, key, sizeof *key) == 0) {
            return &ways[way];
        }
    }
    recipe *made = &ways[matmuls->evictions++ % WAYS];
    forget(&matmuls->lt, made);
    made->key = *key;
    if (!succeeded(matmuls, write_recipe(matmuls, made, bias), error)) {
        forget(&matmuls->lt, made);
        return NULL;
    }
    return made;
}

static bool multiply(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
                     fw_queue *queue) {
    const fw_cublas *lt = &matmuls->lt;
    const void *bias = routine->array_count > 3 && arrays[3].rank == 1 ? arrays[3].data : NULL;
    const fw_array *addend = routine->array_count > 3 && arrays[routine->array_count - 1].rank == 3 ? &arrays[routine->array_count - 1] : arrays;
    problem key = {{describe_matrix(&arrays[2]), describe_matrix(&arrays[1]), describe_matrix(addend), describe_matrix(&arrays[0])},
                   arrays[0].sizes[0],
                   arrays[0].dtype,
                   arrays[1].dtype,
                   routine->flags & (FW_MATMUL_TF32 | FW_MATMUL_GELU),
                   bias != NULL};
    key.matrices[2].alignment = key.matrices[3].alignment =
        alignment_of((uint64_t)(key.matrices[2].alignment | key.matrices[3].alignment) | (uintptr_t)bias);

    // The host may run Python to lend memory, so that happens outside the lock.
    void *workspace = queue->scratch(queue, WORKSPACE_BYTES);
    if (!workspace) {
        return false;
    }
    pthread_mutex_lock(&matmuls->lock);
    const recipe *known =
        open_library(matmuls, queue->error) ? find_recipe(matmuls, &key, bias, queue->error) : NULL;
    fw_cu_enum status = 0;
    if (known && bias) {
        SET(MatmulDesc, known->operation, FW_CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
    }
    if (known && status == 0) {
        double factors[] = {routine->scale != 0 ? routine->scale : 1, addend != arrays};
        float narrow[] = {(float)factors[0], (float)factors[1]};
        bool is_wide = key.dtype == FW_F64;
        status = lt->cublasLtMatmul(matmuls->handle, known->operation, is_wide ? (void *)factors : narrow, arrays[2].data, known->layouts[0],
                                    arrays[1].data, known->layouts[1], is_wide ? (void *)&factors[1] : &narrow[1], addend->data,
                                    known->layouts[2], arrays[0].data, known->layouts[3],
                                    known->choice.algorithm, workspace, WORKSPACE_BYTES, queue->stream);
    }
    pthread_mutex_unlock(&matmuls->lock);
    return known && succeeded(matmuls, status, queue->error);
}

static fw_array part_of(fw_array array, int dim, int64_t first, int64_t count) {
    array.data = (char *)array.data + first * array.strides[dim] * fw_dtype_bytes(array.dtype);
    array.sizes[dim] = count;
    return array;
}

// The rows of the result, or else its columns, from `first` up to `end`.
static bool multiply_part(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
                          int dim, int64_t first, int64_t end, fw_queue *queue) {
    fw_array part[] = {arrays[0], arrays[1], arrays[2]};
    part[0] = part_of(part[0], dim, first, end - first);
    part[dim] = part_of(part[dim], dim, first, end - first);
    return first == end || multiply(matmuls, routine, part, queue);
}

static bool has_odd_rows(const fw_routine *routine, const fw_array *arrays) {
    const fw_array *out = &arrays[0];
    return fw_is_half(arrays[1].dtype) && routine->array_count == 3 && out->sizes[0] == 1 &&
           out->strides[1] % ALIGNED_HALVES && FW_MIN(out->sizes[1], out->sizes[2]) >= LARGE_SIDE &&
           arrays[1].strides[2] == 1 && arrays[2].strides[1] == 1;
}

// The quick kernels need aligned rows, which a product with a vocabulary often lacks. But every eighth row
// lies alike, so those are one matrix of a batch, which starts at its first aligned column. The edges follow.
static bool multiply_odd_rows(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
                              fw_queue *queue) {
    const int64_t *sizes = arrays[0].sizes;
    int64_t shift = ALIGNED_HALVES - arrays[0].strides[1] % ALIGNED_HALVES;
    int64_t margin = (ALIGNED_HALVES - 1) * shift;
    int64_t rows = sizes[1] / ALIGNED_HALVES;
    int64_t columns = (sizes[2] - margin) / ALIGNED_HALVES * ALIGNED_HALVES;
    fw_array batch[] = {arrays[0], arrays[1], arrays[2]};
    for (int n = 0; n < 3; n++) {
        bool has_rows = n != 2;
        bool has_columns = n != 1;
        batch[n].sizes[0] = ALIGNED_HALVES;
        batch[n].strides[0] = has_rows * arrays[n].strides[1] + has_columns * shift * arrays[n].strides[2];
        batch[n].sizes[1] = has_rows ? rows : arrays[n].sizes[1];
        batch[n].strides[1] *= has_rows ? ALIGNED_HALVES : 1;
        batch[n].sizes[2] = has_columns ? columns : arrays[n].sizes[2];
    }
    return multiply(matmuls, routine, batch, queue) &&
           multiply_part(matmuls, routine, arrays, 2, 0, margin, queue) &&
           multiply_part(matmuls, routine, arrays, 2, columns, sizes[2], queue) &&
           multiply_part(matmuls, routine, arrays, 1, rows * ALIGNED_HALVES, sizes[1], queue);
}

bool fw_cuda_matmul(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
                    fw_queue *queue) {
    const fw_array *out = &arrays[0];
    int bytes = fw_dtype_bytes(out->dtype);
    if (arrays[1].sizes[2] == 0) {
        int64_t span =
            (out->sizes[0] - 1) * out->strides[0] + (out->sizes[1] - 1) * out->strides[1] + out->sizes[2];
        fw_cu_enum result = matmuls->device->driver.cuMemsetD8Async((uintptr_t)out->data, 0,
                                                                    (size_t)(span * bytes), queue->stream);
        return fw_cuda_succeeded(matmuls->device, result, "clear a tensor", queue->error);
    }
    if (has_odd_rows(routine, arrays)) {
        return multiply_odd_rows(matmuls, routine, arrays, queue);
    }
    bool is_sound = true;
    for (int64_t first = 0; first < out->sizes[0] && is_sound; first += MAX_BATCH) {
        fw_array part[FW_ROUTINE_ARRAYS] = {0};
        for (uint32_t n = 0; n < routine->array_count; n++) {
            part[n] = arrays[n].rank == 1 ? arrays[n] : part_of(arrays[n], 0, first, FW_MIN(MAX_BATCH, out->sizes[0] - first));
        }
        is_sound = multiply(matmuls, routine, part, queue);
    }
    return is_sound;
}
