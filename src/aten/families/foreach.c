// Operators on lists of tensors, as optimizers use them: each is its namesake, once for each position.
#include "aten/families/common.h"

#include <string.h>

static fw_value lower_each(fw_lowering *l) {
    enum { MAX_ARGS = 4 };
    const char *suffix = l->name + strlen("_foreach_");
    const char *name = fw_format(l->graph->context, "%.*s", (int)strcspn(suffix, "."), suffix);
    name = strcmp(name, "norm") == 0 ? "linalg_vector_norm" : name;
    uint32_t count = FW_MIN(l->arg_count, MAX_ARGS);
    for (uint32_t n = 0; n < l->result_count; n++) {
        fw_arg args[MAX_ARGS];
        for (uint32_t i = 0; i < count; i++) {
            args[i] = l->args[i].kind == FW_ARG_LIST ? l->args[i].items[n] : l->args[i];
        }
        if (fw_wants_result(l, n)) {
            l->results[n] = fw_lower_as(l, name, args, count, &l->expected[n].meta);
        }
    }
    return l->results[0];
}

#define ONE(name) "_foreach_" name ".default "
#define SCALARS(name) "_foreach_" name ".Scalar _foreach_" name ".ScalarList "
#define TWO(name) SCALARS(name) "_foreach_" name ".List "

const fw_rule fw_foreach_rules[] = {
    {ONE("abs") ONE("neg") ONE("sign") ONE("reciprocal") ONE("sqrt") ONE("rsqrt") ONE("sigmoid"), lower_each,
     0, NULL},
    {ONE("exp") ONE("expm1") ONE("log") ONE("log2") ONE("log10") ONE("log1p") ONE("erf") ONE("erfc"),
     lower_each, 0, NULL},
    {ONE("sin") ONE("cos") ONE("tan") ONE("asin") ONE("acos") ONE("atan") ONE("sinh") ONE("cosh"), lower_each,
     0, NULL},
    {ONE("tanh") ONE("lgamma") ONE("floor") ONE("ceil") ONE("trunc") ONE("round") ONE("max"), lower_each, 0,
     NULL},
    {ONE("copy") ONE("zero") "_foreach_norm.Scalar _foreach_pow.ScalarAndTensor", lower_each, 0, NULL},
    {TWO("add") TWO("sub") TWO("mul") TWO("div") TWO("pow") TWO("lerp"), lower_each, 0, NULL},
    {TWO("maximum") TWO("minimum") TWO("clamp_min") TWO("clamp_max"), lower_each, 0, NULL},
    {"_foreach_add.Tensor _foreach_mul.Tensor _foreach_div.Tensor", lower_each, 0, NULL},
    {SCALARS("addcmul") SCALARS("addcdiv"), lower_each, 0, NULL},
    {0},
};
