"""Totals for the process."""

import copy
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    """`fallbacks` counts the steps of compiled plans that call ATen for want of a lowering, by operator.

    `library_calls` counts those that have a lowering, and call ATen because its kernel is quicker.
    `uncompiled` counts the calls that `fatwood.compile` ran as Python, by their reason.
    """

    graphs: int = 0
    runs: int = 0
    kernels: int = 0
    fallbacks: dict[str, int] = field(default_factory=Counter)
    library_calls: dict[str, int] = field(default_factory=Counter)
    uncompiled: dict[str, int] = field(default_factory=Counter)
    compile_seconds: float = 0.0
    cache_hits: int = 0


totals = Stats()


def stats() -> Stats:
    """A snapshot of the totals since the process began, or since `reset`."""
    snapshot = copy.copy(totals)
    snapshot.fallbacks = dict(totals.fallbacks)
    snapshot.library_calls = dict(totals.library_calls)
    snapshot.uncompiled = dict(totals.uncompiled)
    return snapshot


def clear() -> None:
    vars(totals).update(vars(Stats()))
