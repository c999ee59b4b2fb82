"""Counts: the ints that only a run's data decide, such as how many elements a mask selects.

In a rehearsal each is a symbol, to which a step of the plan gives its value. Such a step starts a stage: it
also checks whatever has been assumed of the symbols that are known by then.

A count that is 0 or 1 in the real call is traced as 2, while Python sees its real value. That is kept only if
emptiness.py and all the assumptions agree. Otherwise there is another rehearsal, in which it is a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fatwood import _pytorch
from fatwood._capture.record.checks import Formula, SizeCheck
from fatwood._capture.record.tape import Tape
from fatwood._capture.refusal import UnreplayableError
from fatwood._pytorch.values import LARGEST_INT

if TYPE_CHECKING:
    from fatwood._pytorch.fakes import World


@dataclass
class Wishes:
    """What the rehearsals of one call try. A count is known by its number, in the order of the call."""

    reads: set[int] = field(default_factory=set)  # The positions of the reads that have given several ints.
    may_use_library: bool = True
    fixed: set[int] = field(default_factory=set)  # Those that are constants if they are below 2.
    suspects: set[int] = field(default_factory=set)  # Those that may be why the last rehearsal has failed.

    def retreat(self) -> bool:
        """Asks for less after a failure. False if nothing is left to give up."""
        if self.suspects:
            self.fixed |= self.suspects
            self.suspects = set()
            return True
        had_reads, self.reads, self.fixed = bool(self.reads), set(), set()
        return had_reads


class Counts:
    def __init__(self, world: "World", tape: Tape, wishes: Wishes) -> None:
        self.checks: list[SizeCheck] = []  # Those that give symbols their values.
        self.wishes = wishes
        self._world, self._tape = world, tape
        self._values: list[int] = []  # As in the real call.
        self._symbols: dict[int, Any] = {}  # By number.
        self._sizes: list[Any] = []  # The same, as PyTorch has them.
        self._sizes_of_layouts: list[Any] = []
        self._reads: dict[int, list[Any]] = {}  # By position.

    def add(self, check: SizeCheck, place: tuple[int, int], value: int) -> Any:
        """A symbol or a constant, for what the check finds at that place."""
        number = len(self._values)
        self._values.append(value)
        if not 0 <= value < LARGEST_INT or (value < 2 and number in self.wishes.fixed):
            check.constants[place] = value
            return value
        if not check.symbols:
            self.checks.append(check)
        symbol = self._world.new_symbol(max(value, 2), len(self.checks))
        self._symbols[number] = _pytorch.expression(symbol)
        self._sizes.append(symbol)
        check.symbols[place] = self._world.place_of(symbol)
        if value < 2:
            self._world.show_as(symbol, value)
            self.wishes.suspects.add(number)
        return symbol

    def read(self, position: int, check: SizeCheck, values: Sequence[int]) -> list[Any]:
        self._reads[position] = [self.add(check, (0, n), value) for n, value in enumerate(values)]
        return self._reads[position]

    def parts_of(self, expression: Any) -> list[Any]:
        """The counts that it is worked out from, unless it is just one."""
        symbols = () if expression.is_Symbol else expression.free_symbols
        return [size for size in self._sizes if _pytorch.expression(size) in symbols]

    def note_layout(self, tensor: torch.Tensor) -> None:
        """Python has asked about its strides, which follow other rules where a size is 0 or 1."""
        self._sizes_of_layouts += [size for size in tensor.shape if self._symbols and type(size) is not int]

    def free_reads(self) -> set[int]:
        """Those that Python has not turned into constants, as `range` would."""
        return {
            position
            for position, counts in self._reads.items()
            if any(isinstance(n, torch.SymInt) and _pytorch.expression(n).free_symbols for n in counts)
        }

    def widen(self) -> None:
        """Comes after the rehearsal, and before its assumptions are listed."""
        from fatwood._capture.record.emptiness import indexings, needing_two

        narrow = needing_two(self._tape, set(self._symbols.values()))
        narrow.update(*(_pytorch.expression(size).free_symbols for size in self._sizes_of_layouts))
        for symbol in (wide := set(self._symbols.values()) - narrow):
            self._world.allow_zero(symbol)
        for small, large in indexings(self._tape, wide):
            self._world.assume_at_most(small, large)
        if wrong := {n for n in self.wishes.suspects if self._symbols[n] in narrow}:
            self.wishes.suspects = wrong
            raise UnreplayableError("has a size of 0 or 1 that an operator treats specially")

    def confirm(self, programs: Sequence[Formula], early: list[Any]) -> None:
        """Gives each check the program of its stage. The real call's counts must pass them all."""
        symbols = early + [None] * (len(self._world.symbols) - len(early))
        for number, symbol in self._symbols.items():
            symbols[self._world.symbols[symbol][0]] = self._values[number]
        for check, program in zip(self.checks, programs, strict=True):
            check.holds = program
            if self.wishes.suspects and not program(symbols):
                raise UnreplayableError("assumes something of a size that is 0 or 1")
        self.wishes.suspects = set()
