"""Totals for the process."""

import contextlib
import copy
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    """`fallbacks` counts the steps of compiled plans that call ATen for want of a lowering, by operator.

    `library_calls` counts those that have a lowering, and call ATen because its kernel is quicker.
    `uncompiled` counts the calls that ran as Python or through ATen, with no plan, by their reason.
    `in_parts` counts those that are meant to run as Python, around modules that are compiled.
    """

    graphs: int = 0
    runs: int = 0
    kernels: int = 0
    fallbacks: dict[str, int] = field(default_factory=Counter)
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    library_calls: dict[str, int] = field(default_factory=Counter)
    uncompiled: dict[str, int] = field(default_factory=Counter)
    compile_seconds: float = 0.0
    cache_hits: int = 0
    cuda_graph_runs: int = 0
    quantized_products: int = 0
    loop_runs: int = 0
    recordings: int = 0
    recording_seconds: float = 0.0
    restored_recordings: int = 0
    in_parts: dict[str, int] = field(default_factory=Counter)


totals = Stats()


def stats() -> Stats:
    """A snapshot of the totals since the process began, or since `reset`."""
    values: dict[str, Any] = {name: dict(v) if isinstance(v, dict) else v for name, v in vars(totals).items()}
    return Stats(**values)


def clear_totals() -> None:
    vars(totals).update(vars(Stats()))


@contextlib.contextmanager
def counted_recording() -> Iterator[None]:
    """The seconds of compiling, and those of any recording inside this one, are counted only once."""
    start, counted = time.perf_counter(), totals.compile_seconds + totals.recording_seconds
    try:
        yield
    finally:
        meanwhile = totals.compile_seconds + totals.recording_seconds - counted
        totals.recordings += 1
        totals.recording_seconds += max(time.perf_counter() - start - meanwhile, 0)


@contextlib.contextmanager
def unchanged_totals() -> Iterator[None]:
    """For work that is not the user's."""
    before = copy.deepcopy(vars(totals))
    try:
        yield
    finally:
        vars(totals).update(before)
