"""Lets a state-space model read a prompt of any length with one recording.

In eager such a model loops over the positions in Python. Told that it is being compiled, it calls PyTorch's
`associative_scan` instead, and Fatwood has a routine for that kind of scan.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._bridge import linear_scan
from fatwood._capture import scope
from fatwood._integrations.transformers.helpers import QUESTION, is_compiling

SCAN = "associative_scan"


def stand_ins() -> list[scope.StandIn]:
    if not (modules := _modules_that_scan(len(sys.modules))) or not (home := _pytorch.home_of_scans()):
        return []
    found: list[scope.StandIn] = [(module, QUESTION, _may_scan) for module in modules]
    scan = getattr(home, SCAN)
    return found + [(home, SCAN, _scanning(scan))] * (not hasattr(scan, "_is_a_stand_in"))


@functools.lru_cache(maxsize=1)
def _modules_that_scan(_count_of_modules: int) -> list[types.ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("transformers.models.") and QUESTION in getattr(module, "__dict__", ())
        if any(map(_offers_a_scan, list(vars(module).values())))
    ]


def _offers_a_scan(value: Any) -> bool:
    """Such a model's configuration has a switch for it."""
    return isinstance(value, type) and f"use_{SCAN}" in vars(value)


def _may_scan() -> bool:
    """The routine has no gradient."""
    return is_compiling() and not (scope.thread.is_inlining and torch.is_grad_enabled())


@functools.cache
def _scanning(original: Callable[..., Any]) -> Callable[..., Any]:
    def scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, *args: Any, **kwargs: Any) -> Any:
        found = linear_scan.scan(combine_fn, xs, dim) if scope.thread.is_inlining and not reverse else None
        return found or original(combine_fn, xs, dim, reverse, *args, **kwargs)

    vars(scan)["_is_a_stand_in"] = True
    return scan
