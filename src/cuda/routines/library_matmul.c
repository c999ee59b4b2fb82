// Runs a matmul group through cuBLASLt. An epilogue's scale is the library's alpha, its addend is the matrix
// C, and its bias and GELU are the library's own epilogue. Two siblings run as a batch of two.
//
// cuBLASLt counts by columns, so it is asked for the transposed result, from the operands in reverse. Asking
// it for a kernel is slow, so each answer is cached under everything that it depends on.
#include "cuda/routines/library_matmul.h"

#include "base/map.h"
#include "cuda/routines/cublas.h"
#include "cuda/tuning.h"
#include "graph/routines/matmul.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CACHED_ALGORITHMS = 1024,
    WAYS = 4,
    CHOICES = 8,
    WORKSPACE_BYTES = 32 << 20,
    MAX_BATCH = 65535,
    ALIGNED_HALVES = 8,
    DEEPEST_PAIR = 4096,
    FARTHEST_PAIR = 1 << 30,
    LARGE_SIDE = 256
};

enum { TUNES = 1 << 30, WITHOUT_WORKSPACE = 1 << 29 }; // Among the flags of a routine.

typedef struct {
    int64_t rows, columns, leading, batch_stride, is_transposed, alignment;
} matrix;

// Everything that the choice of a kernel depends on.
typedef struct {
    matrix matrices[4]; // The two operands, the addend, and the result.
    int64_t batch, dtype, operands_dtype, flags, epilogue, bias_stride;
} problem;

typedef struct {
    problem key;
    fw_lt_operation operation;
    fw_lt_layout layouts[4];
    fw_lt_choice choices[CHOICES];
    int choice_count, chosen; // The latter is -1 until they have been timed.
} cached_algorithm;

struct fw_cuda_matmuls {
    const fw_cuda_device *device;
    const fw_cuda_compiler *compiler;
    fw_mutex lock; // An entry holds the address of its bias while it is in use.
    fw_cublas lt;
    fw_lt_handle handle;
    uint32_t evictions;
    cached_algorithm cache[CACHED_ALGORITHMS];
};

fw_cuda_matmuls *fw_cuda_matmuls_new(const fw_cuda_device *device, const fw_cuda_compiler *compiler) {
    fw_cuda_matmuls *matmuls = calloc(1, sizeof *matmuls);
    if (matmuls) {
        matmuls->device = device;
        matmuls->compiler = compiler;
        matmuls->lock = (fw_mutex)FW_MUTEX_INITIALIZER;
    }
    return matmuls;
}

static void forget(const fw_cublas *lt, cached_algorithm *known) {
    for (size_t n = 0; n < FW_COUNT(known->layouts) && known->layouts[n]; n++) {
        lt->cublasLtMatrixLayoutDestroy(known->layouts[n]);
    }
    if (known->operation) {
        lt->cublasLtMatmulDescDestroy(known->operation);
    }
    *known = (cached_algorithm){0};
}

void fw_cuda_matmuls_free(fw_cuda_matmuls *matmuls) {
    fw_cuda_caller caller;
    if (matmuls && matmuls->handle && fw_cuda_enter(matmuls->device, &caller, &(fw_error){0})) {
        for (size_t n = 0; n < CACHED_ALGORITHMS; n++) {
            forget(&matmuls->lt, &matmuls->cache[n]);
        }
        matmuls->lt.cublasLtDestroy(matmuls->handle);
        fw_cuda_leave(matmuls->device, caller);
    }
    free(matmuls);
}

static bool succeeded(const fw_cuda_matmuls *matmuls, fw_cu_enum status, fw_error *error) {
    return status == 0 || fw_error_set(error, FW_ERROR_DEVICE, "cuBLASLt could not multiply: %s",
                                       matmuls->lt.cublasLtGetStatusString(status));
}

static bool open_library(fw_cuda_matmuls *matmuls, fw_error *error) {
    static const char *const sonames[] = {FW_CUBLASLT_FILE(13), FW_CUBLASLT_FILE(12), NULL};
    static const char *const names[] = {FW_CUBLAS_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    bool driver_is_12 = matmuls->device->driver_version < 13000;
    fw_cuda_caller caller;
    if (matmuls->handle || !fw_cuda_enter(matmuls->device, &caller, error)) { // It may be inside a capture.
        return matmuls->handle;
    }
    bool is_open =
        fw_library_bind(matmuls->device->cublaslt_path, sonames + driver_is_12, names, &matmuls->lt, error) &&
        succeeded(matmuls, matmuls->lt.cublasLtCreate(&matmuls->handle), error);
    fw_cuda_leave(matmuls->device, caller);
    return is_open;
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

static fw_cu_enum choose_algorithm(const fw_cuda_matmuls *matmuls, cached_algorithm *made, const void *bias) {
    static const fw_cu_enum types[FW_DTYPE_COUNT] = {[FW_U8] = FW_CUDA_R_8F_E4M3,
                                                     [FW_F16] = FW_CUDA_R_16F,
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
    if (key->epilogue) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, (uint32_t)key->epilogue);
    }
    if (key->operands_dtype == FW_U8) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t, 1);
    }
    if (bias) {
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
        SET(MatmulDesc, made->operation, FW_CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, int64_t,
            key->bias_stride);
    }
    for (uint32_t n = 0; n < FW_COUNT(key->matrices); n++) {
        const matrix *m = &key->matrices[n];
        status = status ? status
                        : lt->cublasLtMatrixLayoutCreate(&made->layouts[n],
                                                         types[n < 2 ? key->operands_dtype : key->dtype],
                                                         (uint64_t)m->rows, (uint64_t)m->columns, m->leading);
        SET(MatrixLayout, made->layouts[n], FW_CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
            (int32_t)key->batch);
        SET(MatrixLayout, made->layouts[n], FW_CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
            m->batch_stride);
        SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + n, uint32_t,
            (uint32_t)m->alignment);
    }
    SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
        key->flags &WITHOUT_WORKSPACE ? 0 : WORKSPACE_BYTES);
    SET(MatmulPreference, preference, FW_CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
        FW_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    status = status ? status
                    : lt->cublasLtMatmulAlgoGetHeuristic(matmuls->handle, made->operation, made->layouts[0],
                                                         made->layouts[1], made->layouts[2], made->layouts[3],
                                                         preference, key->flags & TUNES ? CHOICES : 1,
                                                         made->choices, &made->choice_count);
    made->chosen = made->choice_count > 1 ? -1 : 0;
    if (preference) {
        lt->cublasLtMatmulPreferenceDestroy(preference);
    }
    return status || made->choice_count ? status : FW_CUBLAS_STATUS_NOT_SUPPORTED;
}

static cached_algorithm *find_algorithm(fw_cuda_matmuls *matmuls, const problem *key, const void *bias,
                                        fw_error *error) {
    cached_algorithm *ways = &matmuls->cache[fw_hash(key, sizeof *key) % (CACHED_ALGORITHMS / WAYS) * WAYS];
    for (int way = 0; way < WAYS; way++) {
        if (memcmp(&ways[way].key, key, sizeof *key) == 0) {
            return &ways[way];
        }
    }
    cached_algorithm *made = &ways[matmuls->evictions++ % WAYS];
    forget(&matmuls->lt, made);
    made->key = *key;
    if (!succeeded(matmuls, choose_algorithm(matmuls, made, bias), error)) {
        forget(&matmuls->lt, made);
        return NULL;
    }
    return made;
}

typedef struct {
    const fw_cuda_matmuls *matmuls;
    const cached_algorithm *known;
    const fw_array *arrays, *addend;
    double scale;
    void *workspace;
    size_t workspace_bytes;
} call;

static bool call_with(void *state, int choice, fw_queue *queue) {
    const call *c = state;
    const cached_algorithm *known = c->known;
    double wide[] = {c->scale, c->addend != c->arrays};
    float narrow[] = {(float)wide[0], (float)wide[1]};
    bool is_wide = known->key.dtype == FW_F64;
    fw_cu_enum status = c->matmuls->lt.cublasLtMatmul(
        c->matmuls->handle, known->operation, is_wide ? (void *)wide : narrow, c->arrays[2].data,
        known->layouts[0], c->arrays[1].data, known->layouts[1], is_wide ? (void *)&wide[1] : &narrow[1],
        c->addend->data, known->layouts[2], c->arrays[0].data, known->layouts[3],
        known->choices[choice].algorithm, c->workspace, c->workspace_bytes, queue->stream);
    return succeeded(c->matmuls, status, queue->error);
}

static int quickest_choice(call *c, fw_queue *queue) {
    char name[2 * (sizeof(problem) + CHOICES * sizeof c->known->choices->algorithm) + 1];
    char *end = name;
    for (size_t n = 0; n < sizeof(problem); n++) {
        end += snprintf(end, 3, "%02x", ((const uint8_t *)&c->known->key)[n]);
    }
    for (int n = 0; n < c->known->choice_count; n++) { // Another version of the library offers other ones.
        end += snprintf(end, 17, "%016llx",
                        (unsigned long long)fw_hash(c->known->choices[n].algorithm,
                                                    sizeof c->known->choices[n].algorithm));
    }
    return fw_cuda_quickest(c->matmuls->compiler, c->matmuls->device,
                            &(fw_cuda_candidates){name, c->known->choice_count, call_with, c}, queue);
}

static size_t workspace_of(const cached_algorithm *known) {
    return known->chosen < 0 ? WORKSPACE_BYTES : known->choices[known->chosen].workspace_bytes;
}

// Which kernel is the quickest may differ from one process to the next, and so would its rounding.
static uint32_t flags_of(const fw_routine *routine, const fw_queue *queue) {
    return routine->flags & ((queue->settings & FW_RUN_WITHOUT_TF32 ? 0 : FW_MATMUL_TF32) |
                             (queue->settings & FW_RUN_DETERMINISTIC ? 0 : TUNES) | WITHOUT_WORKSPACE);
}

static bool multiply(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
                     fw_queue *queue) {
    const fw_cublas *lt = &matmuls->lt;
    const fw_epilogue *epilogue = &routine->epilogue;
    const void *bias = epilogue->has_bias ? arrays[3].data : NULL;
    const fw_array *addend = epilogue->has_addend ? &arrays[routine->array_count - 1] : arrays;
    problem key = {{describe_matrix(&arrays[2]), describe_matrix(&arrays[1]), describe_matrix(addend),
                    describe_matrix(&arrays[0])},
                   arrays[0].sizes[0],
                   arrays[0].dtype,
                   arrays[1].dtype,
                   flags_of(routine, queue),
                   (bias ? FW_CUBLASLT_EPILOGUE_BIAS : 0) |
                       (epilogue->has_gelu ? FW_CUBLASLT_EPILOGUE_GELU : 0),
                   bias ? arrays[3].strides[1] : 0};
    key.matrices[2].alignment = key.matrices[3].alignment =
        alignment_of((uint64_t)(key.matrices[2].alignment | key.matrices[3].alignment) | (uintptr_t)bias);

    cached_algorithm *known = NULL;
    void *workspace = NULL;
    size_t bytes = 0;
    for (;;) {
        fw_mutex_lock(&matmuls->lock);
        known =
            open_library(matmuls, queue->error) ? find_algorithm(matmuls, &key, bias, queue->error) : NULL;
        if (!known || workspace_of(known) <= bytes) {
            break;
        }
        // The host may run Python to lend memory, so that happens outside the lock.
        bytes = workspace_of(known);
        fw_mutex_unlock(&matmuls->lock);
        workspace = queue->scratch(queue, bytes);
        if (!workspace) {
            return false;
        }
    }
    fw_cu_enum status = 0;
    if (known && bias) {
        SET(MatmulDesc, known->operation, FW_CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
    }
    bool is_sound = known && succeeded(matmuls, status, queue->error);
    call c = {matmuls, known, arrays, addend, epilogue->scale, workspace, bytes};
    if (is_sound && known->chosen < 0) {
        known->chosen = quickest_choice(&c, queue);
    }
    is_sound = is_sound && call_with(&c, FW_MAX(known->chosen, 0), queue);
    fw_mutex_unlock(&matmuls->lock);
    return is_sound;
}

bool fw_cuda_inner_matmul(fw_cuda_matmuls *matmuls, const fw_array arrays[3], uint32_t flags,
                          fw_queue *queue) {
    fw_routine plain = {
        .flags = (flags & FW_MATMUL_TF32) | WITHOUT_WORKSPACE, .array_count = 3, .epilogue = {.scale = 1}};
    return multiply(matmuls, &plain, arrays, queue);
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

// The quick kernels need aligned rows, which a matmul with a vocabulary often lacks. But every eighth row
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

static bool multiply_alone(fw_cuda_matmuls *matmuls, const fw_routine *routine, const fw_array *arrays,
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
            part[n] = arrays[n].rank == 1
                          ? arrays[n]
                          : part_of(arrays[n], 0, first, FW_MIN(MAX_BATCH, out->sizes[0] - first));
        }
        is_sound = multiply(matmuls, routine, part, queue);
    }
    return is_sound;
}

// The second product is stored first, and is then the addend of the other, in place.
static bool multiply_with_low_rank(fw_cuda_matmuls *matmuls, const fw_routine *routine,
                                   const fw_array *arrays, fw_queue *queue) {
    uint32_t first = routine->array_count - 2;
    fw_routine part = *routine;
    part.array_count = 3;
    part.epilogue = (fw_epilogue){.scale = routine->epilogue.low_rank_scale};
    fw_array own[FW_ROUTINE_ARRAYS] = {arrays[0], arrays[first], arrays[first + 1]};
    if (!multiply_alone(matmuls, &part, own, queue)) {
        return false;
    }
    part.array_count = first + 1;
    part.epilogue = routine->epilogue;
    part.epilogue.has_addend = true;
    for (uint32_t n = 0; n <= first; n++) {
        own[n] = arrays[n < first ? n : 0];
    }
    return arrays[1].sizes[2] == 0 || multiply_alone(matmuls, &part, own, queue);
}

// Two siblings are a batch, if each array of the second lies a legal stride after the same one of the first.
static bool pair_up(const fw_routine *routine, const fw_array *first, const fw_array *second,
                    fw_array *pair) {
    // No kernel for a batch splits its depth.
    bool is_pair = first[1].sizes[2] > 0 && first[1].sizes[2] <= DEEPEST_PAIR && first[0].sizes[0] == 1 &&
                   first[0].sizes[2] == second[0].sizes[2];
    for (uint32_t n = 0; n < routine->array_count; n++) {
        intptr_t distance = (intptr_t)second[n].data - (intptr_t)first[n].data;
        pair[n] = first[n];
        is_pair = is_pair && (distance > 0 || (n == 1 && !distance)) && distance < FARTHEST_PAIR &&
                  distance % 16 == 0 && first[n].rank == second[n].rank &&
                  !memcmp(first[n].strides + 1, second[n].strides + 1, 2 * sizeof(int64_t));
        pair[n].sizes[0] = first[n].rank == 1 ? first[n].sizes[0] : 2;
        pair[n].strides[first[n].rank == 1] = distance / fw_dtype_bytes(first[n].dtype);
    }
    return is_pair;
}

bool fw_cuda_library_matmul(fw_cuda_matmuls *matmuls, const fw_routine *routine,
                            const fw_routine_launch *launch, bool tunes, fw_queue *queue) {
    fw_routine marked;
    if (tunes) {
        marked = *routine;
        marked.flags |= TUNES;
        routine = &marked;
    }
    const fw_array(*arrays)[FW_ROUTINE_ARRAYS] = launch->arrays;
    if (routine->epilogue.low_rank) {
        return multiply_with_low_rank(matmuls, routine, arrays[0], queue);
    }
    uint32_t count = launch->count;
    fw_array pair[FW_ROUTINE_ARRAYS] = {0};
    // A batch rounds differently, and whether there is one depends on where the weights lie.
    for (uint32_t n = 0; n < count * count && !(queue->settings & FW_RUN_DETERMINISTIC); n++) {
        uint32_t first = n / count;
        uint32_t second = n % count;
        if (first != second && arrays[0][1].dtype != FW_U8 &&
            pair_up(routine, arrays[first], arrays[second], pair)) {
            return multiply(matmuls, routine, pair, queue) &&
                   (count == 2 || multiply_alone(matmuls, routine, arrays[3 - first - second], queue));
        }
    }
    bool is_sound = true;
    for (uint32_t n = 0; n < count && is_sound; n++) {
        is_sound = multiply_alone(matmuls, routine, arrays[n], queue);
    }
    return is_sound;
}
