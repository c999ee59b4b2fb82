"""Keeps Python's collector of cycles from slowing a recording down, unless another thread could tell.

A recording makes hundreds of thousands of objects, and frees nearly all at its end. Meanwhile they would set
off full collections, each of which visits every object of PyTorch and of the model's libraries.
"""

import contextlib
import gc
from collections.abc import Iterator

from fatwood._system.threads import other_threads

NEVER = 1 << 30


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """In a rehearsal, the finalizers that it runs would also pass for the rehearsed code."""
    pauses = gc.isenabled() and not other_threads()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


@contextlib.contextmanager
def only_young() -> Iterator[None]:
    """For the user's real call, whose own cycles may hold tensors. It may set thresholds of its own."""
    before = gc.get_threshold()
    changed = before if other_threads() else (before[0], NEVER, *before[2:])
    gc.set_threshold(*changed)
    try:
        yield
    finally:
        if gc.get_threshold() == changed:
            gc.set_threshold(*before)
