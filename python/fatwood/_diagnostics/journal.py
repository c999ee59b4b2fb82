"""What happens that a user may want to change. It is logged, and kept while a report is being made."""

import enum
import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

log = logging.getLogger("fatwood")


class Kind(enum.Enum):
    FALLBACK = "fallback"
    BREAK = "break"
    RECOMPILE = "recompile"
    PARTS = "split"  # A call that is meant to run as Python, around compiled modules.


class Event(NamedTuple):
    kind: Kind
    subject: str  # An operator or a function.
    cause: str
    line: str


@dataclass
class Timing:
    """The runs of one program. The symbols and the times are those of the last that was timed."""

    runs: int = 0
    symbols: bytes = b""
    seconds: list[float] = field(default_factory=list)
    splits: list[tuple[int, int, int]] = field(default_factory=list)  # For each step, as in `plans.Split`.


@dataclass(eq=False)
class Journal:
    events: Counter[Event] = field(default_factory=Counter)
    timings: dict[object, Timing] = field(default_factory=dict)  # By program.


kept: list[Journal] = []  # Those that are open.


def note(event: Event, *, is_new: bool = True) -> None:
    if is_new:
        log.info("%s in %s: %s, at %s", event.kind.value, *event[1:])
    for journal in kept:
        journal.events[event] += 1
