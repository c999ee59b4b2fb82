// Prints what this machine can do on all its cores: GFLOP/s of float32 FMA, and GB/s of reads from memory.
// Build it with -O2 -march=native -ffp-contract=fast -fopenmp.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 16 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#endif

enum { TRIES = 12, STEPS = 1 << 23, STREAMS = 8, MEMORY_BYTES = 1 << 30 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

static volatile float sink = 1;

static double multiply(void) {
    vector sums[CHAINS];
    vector factor = sink - (vector){0};
    for (int n = 0; n < CHAINS; n++) {
        sums[n] = factor * (float)n;
    }
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int n = 0; n < CHAINS; n++) {
            sums[n] = sums[n] * factor + factor;
        }
    }
    for (int n = 0; n < CHAINS; n++) {
        sink = sums[n][0] > 0;
    }
    return 2.0 * STEPS * CHAINS * VECTOR_BYTES / sizeof(float);
}

static double read_share(const vector *memory) {
    size_t length = MEMORY_BYTES / VECTOR_BYTES / STREAMS / (size_t)omp_get_num_threads();
    memory += (size_t)omp_get_thread_num() * STREAMS * length;
    vector sum = {0};
    for (size_t n = 0; n < length; n++) {
        vector part = {0};
        for (size_t stream = 0; stream < STREAMS; stream++) {
            part += memory[stream * length + n];
        }
        sum += part;
    }
    sink = sum[0] >= 0;
    return (double)length * STREAMS * VECTOR_BYTES;
}

int main(void) {
    vector *memory = aligned_alloc(VECTOR_BYTES, MEMORY_BYTES);
    if (!memory) {
        return 1;
    }
    memset(memory, 0x3f, MEMORY_BYTES);
    double best[2] = {0};
    for (int n = 0; n < 2 * TRIES; n++) {
        double work = 0;
        double start = omp_get_wtime();
#pragma omp parallel reduction(+ : work)
        work += n % 2 ? read_share(memory) : multiply();
        double rate = work / (omp_get_wtime() - start) / 1e9;
        best[n % 2] = rate > best[n % 2] ? rate : best[n % 2];
    }
    printf("%.1f %.1f\n", best[0], best[1]);
    free(memory);
    return 0;
}
