// What codes.cu is for bitsandbytes' weights, for a weight with a format. It follows tile.cu and formats.cu.
//
// A thread takes runs of 16 elements, each of which fills a quarter of a line.
enum { RUN = 16, RUNS = 4 * COLUMNS / DECODERS };

// How far ahead a weight is fetched into the L2 cache. Its way from there takes less than a step.
enum { STEPS_AHEAD = 8 };

struct runs {
    loaded_run<RUN> at[RUNS];
};

// One thread's share of a tile. Its lines lie 8 apart, and all belong to one sibling.
//
// Past an edge of the weight it repeats the last run. That only meets the zeros of the left operand, or makes
// columns that are not stored.
struct decoder {
    enum { RUNS_IN_ROW = WEIGHT_COLUMNS / RUN };
    int line, quarter;
    const weight_parts &weight;
    u32 column, rows;
    runs next;

    template <class Operand>
    __device__ decoder(const Operand *operands, const problem &p, tile t, int thread, int first_step)
        : line(thread / 32 * 8 * RUNS + thread % 32 / 4), quarter(thread % 4),
          weight(*(const weight_parts *)&operands[t.sibling + line / PART_COLUMNS]),
          column(t.column + line % PART_COLUMNS),
          rows(IS_RIGHT_TRANSPOSED ? p.depth : p.products[t.sibling].columns) {
        load(first_step);
        for (int ahead = 1; ahead < STEPS_AHEAD; ahead++) {
            fetch(first_step + ahead);
        }
    }

    __device__ u32 number_of(int n, int step) const {
        u32 row = IS_RIGHT_TRANSPOSED ? step * STEP + line % STEP + 8 * n : column + 8 * n;
        u32 run = 4 * (IS_RIGHT_TRANSPOSED ? column / STEP : step) + quarter;
        return min(row, rows - 1) * RUNS_IN_ROW + min(run, (u32)RUNS_IN_ROW - 1);
    }

    // The four threads of a line take its runs in turn.
    __device__ void fetch(int step) const {
        if (quarter < RUNS) {
            u64 byte = (u64)number_of(quarter, step) * (RUN * BLOCK_BYTES) / BLOCK_ELEMENTS;
            asm volatile("prefetch.global.L2 [%0];" ::"l"((const u8 *)weight.codes + byte));
        }
    }

    __device__ void load(int step) {
        UNROLLED for (int n = 0; n < RUNS; n++) {
            next.at[n].load(weight, number_of(n, step), rows);
        }
    }

    // Gives the elements of each step in turn, and starts to load those of the one after it.
    __device__ pack<u32, RUNS * RUN / 2> take(int step) {
        pack<u32, RUNS * RUN / 2> pairs;
        UNROLLED for (int n = 0; n < RUNS * RUN / 2; n++) {
            const loaded_run<RUN> &own = next.at[n / (RUN / 2)];
            pairs.at[n] = own.pair(own.factors.open(), n % (RUN / 2));
        }
        load(step + 1);
        fetch(step + STEPS_AHEAD);
        return pairs;
    }

    __device__ void decode(const pack<u32, RUNS * RUN / 2> &pairs, u32 to) const {
        UNROLLED for (int n = 0; n < 2 * RUNS; n++) {
            const u32 *chunk = pairs.at + 4 * n;
            asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(
                             to + swizzled(line, 2 * quarter + n % 2) + n / 2 * 8 * LINE_BYTES),
                         "r"(chunk[0]), "r"(chunk[1]), "r"(chunk[2]), "r"(chunk[3])
                         : "memory");
        }
    }
};

#define fw_matmul fw_quantized
