"""Steps of a plan that check what only its run shows. Each raises `Miss` if the recording does not apply."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fatwood._capture.refusal import Miss
from fatwood._capture.watch.changes import is_same
from fatwood._pytorch.values import flatten

Formula = Callable[[Sequence[Any]], Any]


class _Running(threading.local):
    symbols: list[Any]  # The values of the symbols of the plan that this thread runs.


running = _Running()


@dataclass
class ValueCheck:
    read: Callable[..., Any]
    expected: Any

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        found, expected = flatten(self.read(*args, **kwargs)), flatten(self.expected)
        if not (len(found) == len(expected) and all(map(is_same, found, expected))):
            raise Miss


@dataclass
class SizeCheck:
    """An operator whose results' sizes depend on data. A size is a result's position and a dimension."""

    target: Callable[..., Any]
    constants: dict[tuple[int, int], int] = field(default_factory=dict)
    symbols: dict[tuple[int, int], int] = field(default_factory=dict)
    holds: Formula | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.target(*args, **kwargs)
        self._check([getattr(item, "shape", ()) for item in flatten(result)])
        return result

    def _check(self, sizes: Sequence[Sequence[int]]) -> None:
        if any(sizes[n][dim] != size for (n, dim), size in self.constants.items()):
            raise Miss
        for (n, dim), symbol in self.symbols.items():
            running.symbols[symbol] = sizes[n][dim]
        if self.holds and not self.holds(running.symbols):
            raise Miss


class ValueRead(SizeCheck):
    """Its target reads an int or a list of them, which count as the sizes of one result."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        values = flatten(self.target(*args, **kwargs))
        if len(values) != len(self.constants) + len(self.symbols):
            raise Miss
        self._check([values])


@dataclass
class Derived:
    """A number that Python worked out from sizes."""

    formula: Formula

    def __call__(self) -> Any:
        return self.formula(running.symbols)
