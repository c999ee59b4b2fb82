"""Brings the floats that change from step to step, such as a learning rate, to the kernels that use them.

They reach a plan as one table for each device, which takes one copy that nothing waits for. PyTorch turns a
symbol into a constant wherever a schema says `float`. So in a rehearsal, a function that only hands its
numbers to an operator gets a marker in the place of each: a float that no program would have. The recorder
finds the marker among the operator's arguments, and puts an element of the table there.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood._bridge.encoding import Spec
from fatwood._bridge.steps import number_at
from fatwood._capture.record.numbers import Measure
from fatwood._capture.record.tape import Tape
from fatwood._pytorch.values import tensors_in

FIRST_MARKER, MARKER_STEP = 0.7310585786300049, 2.0**-44

ONLY_HANDS_ON = re.compile(
    r"_fused_(adamw?|sgd|adagrad)_|__[ir]?(add|sub|mul|div|truediv)__"
    r"|(_foreach_)?(add|sub|mul|div|addcmul|addcdiv|lerp|clamp|clamp_min|clamp_max|fill)_?"
)
MAKERS = (torch.tensor, torch.as_tensor)
BATCH_NORM = torch.nn.functional.batch_norm  # It only hands on its momentum, which no gradient depends on.


def native_batch_norm(x: torch.Tensor, mean: Any, variance: Any, **named: Any) -> torch.Tensor:
    """cuDNN's operator would be decomposed, and that does arithmetic on the marker."""
    settings = (named[name] for name in ("training", "momentum", "eps"))
    return torch.native_batch_norm(x, named["weight"], named["bias"], mean, variance, *settings)[0]


def largest_for(function: Callable[..., Any], operands: list[Any]) -> float | None:
    """The largest number that this call takes without an error. None if it cannot take markers."""
    if function in MAKERS:
        return torch.finfo(torch.float16).max if operands[:1] and operands[0].__class__ is float else None
    tensors = tensors_in(operands)
    is_pytorchs = getattr(function, "__module__", None) in (None, "torch", "torch._tensor")
    if not tensors or not is_pytorchs or not ONLY_HANDS_ON.fullmatch(getattr(function, "__name__", "")):
        return None
    is_followed = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)  # Formulas would get one.
    dtypes = {x.dtype for x in tensors}
    if is_followed or not all(dtype.is_floating_point for dtype in dtypes):
        return None
    return min(torch.finfo(dtype).max for dtype in dtypes)


class Floats:
    def __init__(self, tape: Tape) -> None:
        self.tables: dict[torch.device, list[Any]] = {}  # Their numbers, in the order of the tape's tables.
        self.marked: dict[float, Any] = {}  # The number for each marker in the call that is under way.
        self.unseen: set[float] = set()  # Those that have not reached an operator.
        self._tape = tape
        self._placeholders: dict[torch.device, Value] = {}
        self._elements: dict[tuple[torch.device, int], Value] = {}

    def mark(self, number: Any) -> float:
        marker = FIRST_MARKER + len(self.marked) * MARKER_STEP
        self.marked[marker] = number
        self.unseen.add(marker)
        return marker

    def original(self, value: Any) -> Any:
        return self.marked.get(value, value) if type(value) is float else value

    def operand(self, value: Any, device: torch.device) -> Any:
        """What the tape has for an argument of an operator on this device."""
        if (number := self.original(value)) is value:
            return value
        self.unseen.discard(value)
        return self.element(number, device)

    def element(self, number: Any, device: torch.device) -> Value:
        if type(number) is Measure:
            return self._tape.add(number_at, (number.place, 0), {}, None)
        if device not in self.tables:
            self.tables[device], self._placeholders[device] = [], self._tape.add_table()
        if (key := (device, id(number))) not in self._elements:
            numbers, table = self.tables[device], self._placeholders[device]
            numbers.append(number)
            table.meta["val"] = Spec.of(torch.float64, device, len(numbers))
            self._elements[key] = self._tape.add(number_at, (table, len(numbers) - 1), {}, None)
        return self._elements[key]
