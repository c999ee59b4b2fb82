"""Whether a custom backward formula is linear in its tangents, as a true derivative is.

In a second derivative, eager calls the formula once, on the sum of what comes from the results and what comes
from the first derivative. A compiled call has these in separate graphs, and calls it once for each. The two
agree if it is linear, and not if it clips the gradient, for example.
"""

from typing import Any

from fatwood import _pytorch
from fatwood._autograd.operators import Call, Custom, Slot
from fatwood._pytorch.values import flatten

# These are linear in their first operand, and the next in any one operand, while the others stay as they are.
IN_FIRST = frozenset(
    """_to_copy _unsafe_view clone convolution_backward cumsum div flip gather index index_select mean neg
    repeat roll sum tril triu _softmax_backward_data _log_softmax_backward_data gelu_backward sigmoid_backward
    silu_backward tanh_backward threshold_backward recur_gradient""".split()
)
IN_ANY_ONE = frozenset("bmm dot mm mul mv".split())

# These are linear in the operands at these positions together, each of which may also be zero.
JOINTLY = {
    "add": (0, 1),
    "cat": (0,),
    "copy": (0, 1),
    "index_add": (0, 3),
    "index_put": (0, 2),
    "masked_fill": (0, 2),
    "scatter_add": (0, 3),
    "stack": (0,),
    "sub": (0, 1),
    "where": (1, 2),
}
ZEROS = frozenset("new_zeros zero zeros zeros_like".split())


def is_linear(custom: Custom) -> bool:
    """False where it cannot tell."""
    linear: set[int | None] = set(custom.tangents.values())
    zeros: set[int | None] = set()
    for call in custom.calls:
        name = getattr(call.target, "__name__", "").partition(".")[0].removesuffix("_")
        made = [call.reads[0] if slot is None and call.reads else slot for slot in call.results]
        writes = None in call.results  # Which tensors share that memory is not known.
        if name in ZEROS and not writes:
            zeros.update(made)
        elif not linear.isdisjoint(call.reads):
            if name not in ZEROS and not _keeps_linear(name, call, linear, zeros):
                return False
            linear.update(made)
            if writes and not zeros.isdisjoint(made):
                linear, zeros = linear | zeros, set()
        elif _gives_zeros(name, call, zeros):
            zeros.update(made)
        elif writes and not zeros.isdisjoint(made):
            zeros.clear()
    return set(custom.gradients) <= {None} | linear | zeros


def _gives_zeros(name: str, call: Call, zeros: set[int | None]) -> bool:
    """`gradient[mask] = 0` and `where(mask, gradient, 0)` make a tensor of the number first."""
    if name in ZEROS or call.is_zero or (name == "scalar_tensor" and call.args[0] == 0):
        return True
    return not zeros.isdisjoint(call.reads) and _keeps_linear(name, call, zeros, zeros)


def _keeps_linear(name: str, call: Call, linear: set[int | None], zeros: set[int | None]) -> bool:
    def count(operands: Any) -> int:
        return sum(isinstance(x, Slot) and x.number in linear for x in flatten(operands))

    total = sum(slot in linear for slot in call.reads)
    if name in JOINTLY:
        terms = flatten([call.args[n] for n in JOINTLY[name]])
        are_terms = (
            x.number in linear or x.number in zeros if isinstance(x, Slot) else x == 0 for x in terms
        )
        return count(terms) == total and all(are_terms)
    if name in IN_FIRST or _pytorch.describe_operator(call.target).is_view:
        return count(call.args[:1]) == total and not call.kwargs.get("rounding_mode")
    return name in IN_ANY_ONE and total == 1
