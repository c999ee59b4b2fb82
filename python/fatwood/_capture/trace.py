"""All that one run of a call has shown, whether it was real or rehearsed."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node as Value

from fatwood._capture.changes import Change
from fatwood._capture.checks import Formula
from fatwood._capture.recipe import Recipe
from fatwood._capture.state import Node
from fatwood._capture.symbols import Symbols
from fatwood._capture.tape import Tape


@dataclass
class Trace:
    tape: Tape
    recipe: Recipe
    changes: list[Change]
    outline: list[Any]
    symbols: Symbols = field(default_factory=Symbols)
    symbol_count: int = 0  # With those that only a run gives a value.
    holds: Formula | None = None  # What the others must satisfy.
    differentiable: list[bool] = field(default_factory=list)  # For each output, if any has a gradient.
    gradients: dict[Node, Value | None] = field(default_factory=dict)
