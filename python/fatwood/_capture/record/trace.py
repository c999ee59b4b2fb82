"""All that one run of a call has shown, whether it was real or rehearsed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node as Value

from fatwood._autograd.histories import Histories
from fatwood._autograd.operators import Operators
from fatwood._capture.record.checks import Formula
from fatwood._capture.record.recorder import Read
from fatwood._capture.record.results import Results
from fatwood._capture.record.step import Step
from fatwood._capture.record.symbols import Symbols
from fatwood._capture.record.tape import Tape
from fatwood._capture.watch.changes import Change
from fatwood._capture.watch.late_reads import Place
from fatwood._capture.watch.nodes import Node


@dataclass
class Gradients:
    values: list[Value]  # One for each of `histories.users`.
    histories: Histories
    operators: Operators
    leaves: list[int]  # The outputs that collect gradients. `histories` numbers them after the inputs.


@dataclass
class Trace:
    tape: Tape
    results: Results
    changes: list[Change]
    fingerprint: list[Any]
    warnings: list[Callable[[], None]] = field(default_factory=list)  # Each gives one again.
    symbols: Symbols = field(default_factory=Symbols)
    symbol_count: int = 0  # With those that only a run gives a value.
    holds: Formula | None = None  # What the others must satisfy.
    unrolling: Callable[[list[int], int], list[int]] | None = None  # See recurrence.py,
    obstacle: str = "changes no int, or has one that is still below 2"  # or why there is none.
    has_varying_guards: bool = False  # Whether each repetition must check them.
    gradients: Gradients | None = None
    step: Step | None = None  # If the call is a training step.
    tables: Callable[[list[Any]], list[Any]] | None = None  # Makes those of floats.py from the symbols.
    checks: list[Read] = field(default_factory=list)  # The guards that measures.py has needed.
    generators: list[Node] = field(default_factory=list)  # Those of generators.py.
    appends: list[Change] = field(default_factory=list)  # To the lists of logs.py.
    free_reads: set[int] = field(
        default_factory=set
    )  # The positions of the reads that counts.py leaves open.
    late_reads: list[Place] = field(default_factory=list)
