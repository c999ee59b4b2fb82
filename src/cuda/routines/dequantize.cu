// Expands a weight. It follows formats.cu, and needs RUN, TURNS and THREADS.
//
// Neighbouring threads take neighbouring runs, so that a warp stores whole lines.
extern "C" __global__ void __launch_bounds__(THREADS) fw_dequantize(T *out, weight_parts weight, u32 rows) {
    u32 count = rows * (WEIGHT_COLUMNS / RUN), first = blockIdx.x * TURNS * THREADS + threadIdx.x;
    await_earlier();
    loaded_run<RUN> runs[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; turn++) {
        runs[turn].load(weight, min(first + turn * THREADS, count - 1), rows);
    }
    UNROLLED for (int turn = 0; turn < TURNS; turn++) {
        run_factors factors = runs[turn].factors.open();
        pack<u32, RUN * sizeof(T) / 4> words;
        UNROLLED for (int n = 0; n < sizeof words / 4; n++) {
            words.at[n] =
                sizeof(T) == 2 ? runs[turn].pair(factors, n) : __float_as_uint(runs[turn].value(factors, n));
        }
        if (first + turn * THREADS < count) {
            ((decltype(words) *)out)[first + turn * THREADS] = words;
        }
    }
}
