// x = buckets(keys) : TYPE
//
// A counting sort of E i64 keys that are below N. The result has E + N + 1 elements: the positions that sort
// the keys, stably; and then for each key up to N inclusive, how many are less. Kernels trust the keys to be
// in range, so no exported file may hold it.
#include "graph/routine.h"

static void verify(const fw_verifier *check) {
    fw_require_operands(check, 1, 1);
    fw_require_tensor(check, fw_operand(check, 0), FW_I64, FW_DIMS(fw_operand(check, 0)->shape.at[0]));
    fw_require_tensor(check, check->node, FW_I64, FW_DIMS(check->node->shape.at[0]));
}

static void interpret(const fw_evaluation *at) {
    const fw_dense *keys = fw_dense_operand(at, 0);
    int64_t placed = 0;
    for (int64_t key = 0; keys->count + key < at->result->count; key++) {
        fw_dense_store(at->result, keys->count + key, (fw_scalar){.integer = placed});
        for (int64_t i = 0; i < keys->count; i++) {
            if (fw_dense_load(keys, i).integer == key) {
                fw_dense_store(at->result, placed++, (fw_scalar){.integer = i});
            }
        }
    }
}

const fw_definition fw_buckets_definition = {
    .verify = verify,
    .interpret = interpret,
};
