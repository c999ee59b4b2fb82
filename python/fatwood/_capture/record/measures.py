"""Floats that a training step reads from its own results with `.item()`, such as its loss or a norm.

Such a float is new at every step, and to wait for it would cut the plan in two. So in a rehearsal it stays on
the tape, as a tensor of float64, and so does the arithmetic on it, which is exact there as in Python. It may
go to an operator, or leave the call, and is then read after the plan has run. A comparison becomes a guard on
its outcome, and any other use a guard on the value. The numbers that effects.py draws are measures too, and
some of those are ints.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood._bridge.encoding import Spec
from fatwood._capture.record.checks import ValueCheck
from fatwood._capture.record.floats import Floats
from fatwood._capture.record.numbers import Arithmetic, Measure, is_number, present_value
from fatwood._capture.record.operators import aten
from fatwood._capture.record.tape import Tape
from fatwood._pytorch import eager

ARITHMETIC: dict[Any, Any] = {
    **{getattr(operator, name): getattr(aten, name).Tensor for name in ("add", "sub", "mul")},
    operator.truediv: aten.div.Tensor,
    operator.neg: aten.neg.default,
    abs: aten.abs.default,
}
COMPARISONS = {getattr(operator, name): getattr(aten, name).Tensor for name in "eq ne lt le gt ge".split()}
CLASSES: dict[Any, Callable[[Any], bool]] = {
    math.isfinite: lambda x: abs(x) < math.inf,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isnan: lambda x: not abs(x) <= math.inf,
}
LARGEST_EXACT_INT = 2**53


class Measures:
    def __init__(
        self, tape: Tape, floats: Floats, arithmetic: Arithmetic, on_guard: Callable[[Value, Any], None]
    ) -> None:
        self._tape, self._floats, self._arithmetic, self._on_guard = tape, floats, arithmetic, on_guard
        self._positive: set[Value] = set()  # Those that are known to be at least 1, and so can be divided by.

    def read(self, tensor: Value, item: float) -> Measure:
        spec = Spec.of(torch.float64, tensor.meta["val"].device)
        copy = self._tape.add(eager.CONVERSION, (tensor,), {"dtype": torch.float64}, spec)
        return Measure(self._arithmetic, item, copy)

    def constant(self, measure: Measure) -> Any:
        return self._guard(measure.place, present_value(measure))

    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """At least one operand is a measure."""
        values = list(map(present_value, operands))
        device = next(x for x in operands if type(x) is Measure).place.meta["val"].device
        chooses = function in (max, min) and all(type(value) is float for value in values)
        is_known = function in ARITHMETIC or function in COMPARISONS or chooses
        if function is float:
            return Measure(self._arithmetic, float(values[0]), operands[0].place)
        if all(type(value) is int for value in values):  # Only these stay exact, and give no negative zero.
            is_small = all(type(x) is Measure or (type(x) is int and abs(x) < 1 << 32) for x in operands)
            is_known &= function not in (operator.mul, operator.neg) and is_small
            if function in (int, operator.index):
                return operands[0]
        if function in CLASSES and len(operands) == 1:
            return CLASSES[function](operands[0])
        if not is_known or not all(map(self._can_be_placed, operands)):
            return function(*map(self._arithmetic.constant, operands))
        places = [self._place(operand, device) for operand in operands]
        if function in COMPARISONS:
            return self._guard(self._add(COMPARISONS[function], places, torch.bool), function(*values))
        if function is operator.truediv and not self._is_surely_nonzero(operands[1]):
            self._arithmetic.apply(operator.eq, operands[1], 0)  # Python raises if it is.
        if chooses:  # Python keeps the first, unless the second is beyond it.
            is_second = self._add(
                aten.gt.Tensor if function is max else aten.lt.Tensor, places[::-1], torch.bool
            )
            place = self._add(aten.where.self, [is_second, *places[::-1]])
            is_positive = function is max and self._is_at_least_one(operands[0])
        else:
            place, is_positive = self._add(ARITHMETIC[function], places), False
        if is_positive:
            self._positive.add(place)
        return Measure(self._arithmetic, function(*values), place)

    def _is_at_least_one(self, number: Any) -> bool:
        return (
            number.place in self._positive
            if type(number) is Measure
            else type(number) is float and number >= 1
        )

    def _is_surely_nonzero(self, number: Any) -> bool:
        return self._is_at_least_one(number) or not is_number(number)  # A constant 0 raises here too.

    def _can_be_placed(self, number: Any) -> bool:
        if type(number) is int:
            return abs(number) <= LARGEST_EXACT_INT
        return type(number) in (float, Measure) or self._arithmetic.suits_a_table(number, math.inf)

    def _place(self, number: Any, device: torch.device) -> Value:
        if type(number) is Measure and number.place.meta["val"].device == device:
            return number.place
        filling = self._floats.element(number, device) if is_number(number) else float(number)
        options = {"dtype": torch.float64, "device": device}
        return self._tape.add(aten.full.default, ([], filling), options, Spec.of(torch.float64, device))

    def _add(self, target: Any, places: list[Value], dtype: torch.dtype = torch.float64) -> Value:
        return self._tape.add(target, places, {}, Spec.of(dtype, places[0].meta["val"].device))

    def _guard(self, place: Value, expected: Any) -> Any:
        check = ValueCheck(torch.Tensor.item, expected)
        self._on_guard(self._tape.add_step(check, (place,), None, is_guard=True), expected)
        return expected
