"""Works out, before a plan runs, the values that a call reads from its counters.

An optimizer keeps its count of steps in a tensor, adds 1 to that, and reads it with `.item()`. A guard on the
result would fail at every step. So for a tensor with one element this keeps a formula of the inputs, as long
as only simple arithmetic has touched it. The guards then read those inputs, and the result is a number of
numbers.py. The plan still does the arithmetic on the tensor itself.

Outside a training step it follows only an integer input that the call counts on in place, as batch norm does.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node as Value

from fatwood._bridge.encoding import Spec
from fatwood._capture.record.tape import Tape
from fatwood._capture.watch.nodes import Node
from fatwood._pytorch import eager
from fatwood._pytorch.values import flatten

ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
FLOAT32 = struct.Struct("f")


def _in_float32(number: float) -> float:
    """A sum or a product of two such is exact enough in a double that rounding it again does no harm."""
    rounded: float = FLOAT32.unpack(FLOAT32.pack(number))[0]
    return rounded


def _in_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


ROUNDINGS: dict[torch.dtype, Callable[[Any], Any]] = {
    torch.float32: _in_float32,
    torch.float64: float,
    torch.int64: _in_int64,
}


class Term(NamedTuple):
    """A call. Each operand is a term, the node of an input, or a number."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


class Scalars:
    def __init__(self, tape: Tape, real: "Scalars | None" = None) -> None:
        """A rehearsal takes the inputs' first values from the real call."""
        self._tape, self._is_real = tape, real is None
        self._copies: dict[Node, torch.Tensor] = real._copies if real else {}  # A GPU need not be waited for.
        self._terms: dict[Value, Any] = {}  # By root.

    def first_value(self, node: Node) -> Any:
        with eager.outside_modes():
            return self._copies[node].item()

    def term_of(self, tensor: torch.Tensor) -> Any:
        """None if its value is not known."""
        tape = self._tape
        if (value := tape.value_of(tensor)) is None:
            return None
        spec = (root := tape.root_of(value)).meta["val"]
        if not isinstance(spec, Spec) or spec.dtype is not tensor.dtype or not _is_single(spec, tensor):
            return None
        if root in self._terms or root in tape.written or not (node := tape.source_of(root)):
            return self._terms.get(root)
        if self._is_real and node not in self._copies and spec.dtype in ROUNDINGS:
            with eager.outside_modes():
                self._copies[node] = tensor.detach().clone()
        return node if node in self._copies else None

    def has_counted(self, tensor: torch.Tensor) -> bool:
        """Whether it is an input that the call has changed, and has a formula all the same."""
        value = self._tape.value_of(tensor)
        return bool(value and self._tape.is_input(value) and type(self.term_of(tensor)) is Term)

    def note_constant(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu and not tensor.dim() and tensor.dtype in ROUNDINGS:
            with eager.outside_modes():
                self.after([tensor], [tensor.item()])

    def before(
        self, target: Any, args: Any, kwargs: dict[str, Any], number: Callable[[Any], Any]
    ) -> list[Any]:
        """A term or None for each tensor that the operator will give or write, or else an empty list."""
        name = target.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        name, args = ("mul", (*args, -1)) if name == "neg" else (name, args)
        is_simple = name in ARITHMETIC or name in COMPARISONS
        if target.namespace != "aten" or not is_simple or len(args) != 2 or kwargs not in ({}, {"alpha": 1}):
            return []
        firsts, seconds = flatten(args[0]), flatten(args[1])
        pairs = zip(firsts, seconds * len(firsts) if len(seconds) == 1 else seconds, strict=False)
        return [self._combined(name, first, number(second)) for first, second in pairs]

    def _combined(self, name: str, first: Any, second: Any) -> Term | None:
        if not isinstance(first, torch.Tensor) or not (rounding := ROUNDINGS.get(first.dtype)):
            return None
        if isinstance(second, torch.Tensor):
            second = self.term_of(second) if second.dtype is first.dtype else None
        elif second.__class__ not in ((int, float) if first.is_floating_point() else (int,)):
            return None
        if second is None or (term := self.term_of(first)) is None:
            return None
        operands = term, Term(rounding, (second,))
        if name in COMPARISONS:
            return Term(COMPARISONS[name], operands)
        return Term(rounding, (Term(ARITHMETIC[name], operands),))

    def after(self, tensors: Sequence[torch.Tensor], terms: Sequence[Any]) -> None:
        """The operator has given or written these."""
        roots = [self._tape.root_of(value) for value in map(self._tape.value_of, tensors) if value]
        are_apart = len(terms) == len(tensors) == len(set(roots))  # One that is listed twice changes twice.
        for n, root in enumerate(roots):
            self._terms[root] = terms[n] if are_apart else None


def may_count(written: Sequence[torch.Tensor]) -> bool:
    return len(written) == 1 and written[0].dtype is torch.int64 and not written[0].dim()


def _is_single(*tensors: Any) -> bool:
    return all(type(size) is int and size == 1 for tensor in tensors for size in tensor.shape)
