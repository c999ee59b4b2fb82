// Finishes the gradient of the state at one `time`, with a thread for each unit of each row. `products` are
// the later step's `gates` times the weights. It then makes the gates of the step that led to this state.
extern "C" __global__ void fw_recur_gradient(f32 *states, f32 *gates, const f32 *gradients,
                                             const f32 *factors, const f32 *products, i64 time, i64 steps,
                                             i64 batch, i64 units) {
    enum { LAST = PARTS - 1, FACTORS = GATES + PARTS };
    i64 point = ((i64)blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    i64 row = point / units, unit = point % units;
    if (row >= batch) {
        return;
    }
    i64 own = (time * batch + row) * PARTS * units + unit;
    i64 later_factors = (time * batch + row) * FACTORS * units + unit;
    f32 state[PARTS];
    UNROLLED for (int part = 0; part < PARTS; part++) {
        state[part] = gradients[own + part * units];
    }
    if (time < steps) {
        state[0] += products[point];
        state[LAST] += states[own + (batch * PARTS + LAST) * units] * factors[later_factors + GATES * units];
    }
    if (time) {
        const f32 *earlier = factors + later_factors - batch * FACTORS * units;
        if constexpr (PARTS == 2) {
            state[LAST] += state[0] * earlier[(GATES + 1) * units];
        }
        UNROLLED for (int gate = 0; gate < GATES; gate++) {
            gates[(row * GATES + gate) * units + unit] =
                state[gate == GATES - 1 ? 0 : LAST] * earlier[gate * units];
        }
    }
    UNROLLED for (int part = 0; part < PARTS; part++) {
        states[own + part * units] = state[part];
    }
}
