// One step of a recurrent layer, after its matmul, with a thread for each unit of each row. With no inputs,
// it copies the state. The number of GATES tells the cell, and one that RECTIFIES has ReLU in place of tanh.
INLINE f32 gate_of(f32 x) {
    return 1 / (1 + expf(-x));
}

extern "C" __global__ void fw_recur(f32 *later, const f32 *earlier, const f32 *inputs, const f32 *products,
                                    const f32 *bias, i64 batch, i64 units) {
    i64 point = ((i64)blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    i64 row = point / units, unit = point % units;
    if (row >= batch) {
        return;
    }
    f32 state[2], x[4], p[4];
    UNROLLED for (int part = 0; part < PARTS; part++) {
        state[part] = earlier[(row * PARTS + part) * units + unit];
    }
    if (inputs) {
        UNROLLED for (int gate = 0; gate < GATES; gate++) {
            i64 place = (row * GATES + gate) * units + unit;
            x[gate] = inputs[place];
            p[gate] = products[place] + bias[gate * units + unit];
        }
        if constexpr (GATES == 4) {
            state[1] = gate_of(x[1] + p[1]) * state[1] + gate_of(x[0] + p[0]) * tanhf(x[2] + p[2]);
            state[0] = gate_of(x[3] + p[3]) * tanhf(state[1]);
        } else if constexpr (GATES == 3) {
            f32 fresh = tanhf(x[2] + gate_of(x[0] + p[0]) * p[2]);
            state[0] = fresh + gate_of(x[1] + p[1]) * (state[0] - fresh);
        } else {
            state[0] = RECTIFIES ? fw_max<f32>(x[0] + p[0], 0) : tanhf(x[0] + p[0]);
        }
    }
    UNROLLED for (int part = 0; part < PARTS; part++) {
        later[(row * PARTS + part) * units + unit] = state[part];
    }
}
