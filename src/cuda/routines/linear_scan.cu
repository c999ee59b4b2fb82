// One thread follows one lane through time. No load waits for a state, so it loads several steps at once.
#define AHEAD 8

extern "C" __global__ void fw_linear_scan(float *out, const float *factors, const float *terms, i64 rows,
                                          i64 length, i64 lanes) {
    i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    await_earlier();
    if (thread >= rows * lanes) {
        return;
    }
    i64 first = thread / lanes * length * lanes + thread % lanes;
    float state = 0;
    for (i64 start = 0; start < length; start += AHEAD) {
        float factor[AHEAD], term[AHEAD];
        UNROLLED for (int n = 0; n < AHEAD; n++) {
            i64 t = start + n < length ? start + n : length - 1;
            factor[n] = factors[first + t * lanes];
            term[n] = terms[first + t * lanes];
        }
        UNROLLED for (int n = 0; n < AHEAD; n++) {
            state = start + n ? factor[n] * state + term[n] : term[n];
            if (start + n < length) {
                out[first + (start + n) * lanes] = state;
            }
        }
    }
}
