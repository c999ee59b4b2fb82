"""Puts objects in the places of some of Python's own, for as long as a call is watched."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

StandIns = dict[tuple[types.ModuleType, str], Any]


def _swap(before: StandIns, after: StandIns) -> None:
    """What the program has put there meanwhile stays."""
    for (module, name), value in before.items():
        if vars(module)[name] is value:
            vars(module)[name] = after[module, name]


@contextlib.contextmanager
def in_place(stand_ins: StandIns) -> Iterator[None]:
    """They step aside while this thread imports a module, which might keep them for good, as Dynamo does."""
    loader = sys.modules["_frozen_importlib"], "_find_and_load"
    thread, is_active = threading.get_ident(), True

    def load(*args: Any) -> Any:
        if threading.get_ident() != thread:
            return originals[loader](*args)
        _swap(stand_ins, originals)
        try:
            return originals[loader](*args)
        finally:
            if is_active:
                _swap(originals, stand_ins)

    stand_ins = stand_ins | {loader: load}
    originals = {(module, name): vars(module)[name] for module, name in stand_ins}
    _swap(originals, stand_ins)
    try:
        yield
    finally:
        is_active = False
        _swap(stand_ins, originals)
