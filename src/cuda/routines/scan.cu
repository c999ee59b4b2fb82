// One warp for each row. T is the type, JOIN the operator, and IDENTITY where it starts.
extern "C" __global__ void fw_scan(T *out, const T *in, i64 rows, i64 length) {
    i64 row = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    int lane = threadIdx.x % 32;
    T before = IDENTITY;
    await_earlier();
    for (i64 start = 0; start < length && row < rows; start += 32) {
        bool is_inside = start + lane < length;
        T x = is_inside ? in[row * length + start + lane] : IDENTITY;
        UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
            T earlier = __shfl_up_sync(~0U, x, distance);
            x = lane >= distance ? JOIN(earlier, x) : x;
        }
        x = JOIN(before, x);
        if (is_inside) {
            out[row * length + start + lane] = x;
        }
        before = __shfl_sync(~0U, x, 31);
    }
}
