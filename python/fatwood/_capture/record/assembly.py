"""Expressions that make Python values out of a replay's inputs, outputs and symbols, and how they are run."""

import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fatwood._capture.watch.nodes import Node


class Source(enum.Enum):
    KEPT = enum.auto()  # A node, whose object the guards hand over.
    OUTPUT = enum.auto()
    SYMBOLS = enum.auto()
    CONSTANT = enum.auto()
    CALL = enum.auto()


@dataclass(eq=False)
class Part:
    source: Source
    detail: Any = None
    operands: Sequence["Part"] = field(default_factory=tuple)


def evaluate(part: Part, symbols: Sequence[Any]) -> Any:
    """For a part that is made of numbers alone."""
    if part.source is Source.CALL:
        return part.detail(*[evaluate(operand, symbols) for operand in part.operands])
    return symbols if part.source is Source.SYMBOLS else part.detail


def constant(value: Any) -> Part:
    return Part(Source.CONSTANT, value)


def call(function: Callable[..., Any], *operands: Part) -> Part:
    return Part(Source.CALL, function, operands)


def tuple_of(*items: Any) -> tuple[Any, ...]:
    return items


def assemble(
    roots: list[Part], registers: Mapping[Node, int], register_count: int, output_count: int
) -> Callable[..., Any]:
    """A function of the registers, the outputs and the symbols. It makes every root, and gives the last."""
    if len(roots) == 1 and roots[0].source is Source.OUTPUT:
        return functools.partial(output_at, roots[0].detail)
    assembly = _Assembly(registers, register_count, register_count + output_count)
    result = [assembly.place(root) for root in roots][-1]
    return functools.partial(make, assembly.table, assembly.steps, result)


def output_at(position: int, _registers: list[Any], outputs: list[Any], _symbols: list[Any]) -> Any:
    return outputs[position]


def make(
    table: list[Any], steps: Any, result: int, registers: list[Any], outputs: list[Any], symbols: list[Any]
) -> Any:
    values = [*registers, *outputs, symbols, *table]
    for target, function, operands in steps:
        values[target] = function(*operands(values))
    return values[result]


class _Assembly:
    """Gives each part its place in a list of the registers, the outputs, the symbols and then the table."""

    def __init__(self, registers: Mapping[Node, int], outputs_at: int, symbols_at: int) -> None:
        self.table: list[Any] = []  # Constants, and room for what is made.
        self.steps: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        self._registers, self._outputs_at, self._symbols_at = registers, outputs_at, symbols_at
        self._places: dict[Part, int] = {}

    def place(self, part: Part) -> int:
        if part.source is Source.KEPT:
            return self._registers[part.detail]
        if part.source is not Source.CONSTANT and part.source is not Source.CALL:
            return self._symbols_at if part.source is Source.SYMBOLS else self._outputs_at + int(part.detail)
        if part not in self._places:
            is_constant = part.detail is tuple_of and all(o.source is Source.CONSTANT for o in part.operands)
            if is_constant:
                part.source, part.detail = Source.CONSTANT, tuple(o.detail for o in part.operands)
            operands = [] if is_constant else [self.place(operand) for operand in part.operands]
            self._places[part] = self._symbols_at + 1 + len(self.table)
            self.table.append(part.detail)
            if part.source is Source.CALL:
                taken = operands if len(operands) > 1 else [slice(operands[0], operands[0] + 1)]
                self.steps.append((self._places[part], part.detail, operator.itemgetter(*taken)))
        return self._places[part]
