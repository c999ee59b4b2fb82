// The words of PyTorch's random generators. That of the CPU is the Mersenne Twister, from which PyTorch takes
// one word at a time. This takes them in bulk, with loops that the C compiler can vectorize. That of a GPU is
// Philox, whose words Python asks for in order to check that ATen draws as Fatwood's kernels will.
#include "python/extension.h"

enum { WORDS = 624, SHIFT = 397 };

// How `Generator.get_state` starts. python/fatwood/_pytorch/generators.py checks that before relying on it.
typedef struct {
    uint64_t seed;
    int32_t left, is_seeded; // One more word is left than can be taken without a twist.
    uint64_t next, words[WORDS];
} saved_state;

static uint32_t mixed(uint32_t high, uint32_t low, uint32_t far) {
    return far ^ ((high & 0x80000000U) | (low & 0x7fffffffU)) >> 1 ^ (-(low & 1) & 0x9908b0dfU);
}

static void twist(uint32_t *words) {
    for (int n = 0; n < WORDS - SHIFT; n++) {
        words[n] = mixed(words[n], words[n + 1], words[n + SHIFT]);
    }
    for (int n = WORDS - SHIFT; n < WORDS - 1; n++) {
        words[n] = mixed(words[n], words[n + 1], words[n + SHIFT - WORDS]);
    }
    words[WORDS - 1] = mixed(words[WORDS - 1], words[0], words[SHIFT - 1]);
}

static void temper(uint32_t *restrict out, const uint32_t *restrict words, size_t count) {
    for (size_t n = 0; n < count; n++) {
        uint32_t y = words[n] ^ words[n] >> 11;
        y ^= y << 7 & 0x9d2c5680U;
        y ^= y << 15 & 0xefc60000U;
        out[n] = y ^ y >> 18;
    }
}

static void draw(saved_state *state, uint32_t *out, size_t count) {
    uint32_t words[WORDS];
    for (int n = 0; n < WORDS; n++) {
        words[n] = (uint32_t)state->words[n];
    }
    size_t next = WORDS + 1 - (size_t)state->left;
    for (size_t done = 0, ordered = 0; done < count;) {
        if (next == WORDS) {
            twist(words);
            next = 0;
        }
        size_t taken = FW_MIN(WORDS - next, count - done);
        temper(out + done, words + next, taken);
        next += taken;
        done += taken;
        for (; ordered + 1 < done; ordered += 2) { // The first word of a pair is its upper half.
            uint32_t upper = out[ordered];
            out[ordered] = out[ordered + 1];
            out[ordered + 1] = upper;
        }
    }
    state->left = (int32_t)(WORDS + 1 - next);
    state->next = next;
    for (int n = 0; n < WORDS; n++) {
        state->words[n] = words[n];
    }
}

static int64_t length_of(const fw_module *module, PyObject *tensor, fw_dtype dtype, fw_tensor_facts *facts) {
    bool is_vector = fw_read_tensor(&module->tensors, tensor, facts) && facts->device == FW_CPU &&
                     facts->dtype == module->tensors.dtypes[dtype] && facts->rank == 1 &&
                     facts->strides[0] == 1;
    return is_vector ? facts->sizes[0] : -1;
}

PyObject *fw_twist(PyObject *module, PyObject *args) {
    PyObject *tensors[2];
    fw_tensor_facts state;
    fw_tensor_facts out;
    if (!PyArg_ParseTuple(args, "OO", &tensors[0], &tensors[1])) {
        return NULL;
    }
    int64_t count = length_of(PyModule_GetState(module), tensors[1], FW_I64, &out);
    bool is_known = count > 0 && length_of(PyModule_GetState(module), tensors[0], FW_U8, &state) >=
                                     (int64_t)sizeof(saved_state);
    saved_state *saved = is_known ? state.data : NULL;
    if (!saved || saved->left < 1 || saved->left > WORDS) {
        return Py_NewRef(Py_False);
    }
    draw(saved, out.data, 2 * (size_t)count);
    return Py_NewRef(Py_True);
}

PyObject *fw_philox_word(PyObject *module, PyObject *args) {
    (void)module;
    unsigned long long key = 0;
    unsigned long long stream = 0;
    unsigned long long position = 0;
    if (!PyArg_ParseTuple(args, "KKK", &key, &stream, &position)) {
        return NULL;
    }
    uint32_t words[4];
    fw_philox(key, stream, position / FW_COUNT(words), words);
    return PyLong_FromUnsignedLong(words[position % FW_COUNT(words)]);
}
