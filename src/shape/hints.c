// Decisions that rest on hints, and the conditions on sizes under which they stay the right ones.
#include "shape/algebra.h"

bool fw_decide_le(fw_algebra *algebra, fw_expr size, int64_t limit) {
    bool holds = fw_expr_hint(algebra, size) <= limit;
    fw_expr margin = holds ? fw_expr_sub(algebra, fw_expr_int(algebra, limit), size)
                           : fw_expr_offset(algebra, size, -limit - 1);
    if (!fw_expr_proves_le(algebra, FW_ZERO, margin)) {
        FW_PUSH(algebra->context, algebra->conditions, margin);
    }
    return holds;
}

fw_ids *fw_size_conditions(fw_algebra *algebra) {
    return &algebra->conditions;
}

void fw_set_hints(fw_algebra *algebra, const int64_t *symbols) {
    for (fw_expr expr = 0; expr < algebra->exprs.count; expr++) {
        if (!fw_expr_is_int(algebra, expr, NULL)) { // A run in another thread may be reading a constant's.
            fw_polynomial_of(algebra, expr)->samples[FW_AT_HINT] =
                fw_expr_evaluate(algebra, expr, symbols, NULL);
        }
    }
}
