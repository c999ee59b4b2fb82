"""diffusers' methods that keep their tensors in a cache, unless they are being compiled.

A replay could not fill such a cache, so they are recorded without it, as under `torch.compile`.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from fatwood._capture import scope

MEMOIZER = "diffusers.utils.torch_utils"


def stand_ins() -> list[scope.StandIn]:
    members = [(kind, name, vars(kind).get(name)) for kind, name in _places(len(sys.modules))]
    return [(kind, name, _without_cache(member)) for kind, name, member in members if _is_memoized(member)]


@functools.lru_cache(maxsize=1)
def _places(_count_of_modules: int) -> list[tuple[type, str]]:
    return [
        (kind, name)
        for home, module in list(sys.modules.items())
        if home.startswith("diffusers.models.") and "lru_cache_unless_export" in vars(module)
        for kind in list(vars(module).values())
        if isinstance(kind, type) and kind.__module__ == home
        for name, member in vars(kind).items()
        if _is_memoized(member) or getattr(member, "__module__", None) == __name__
    ]


def _is_memoized(member: Any) -> bool:
    return (
        type(member) is types.FunctionType
        and member.__globals__.get("__name__") == MEMOIZER
        and "cached" in member.__code__.co_freevars
    )


@functools.cache
def _without_cache(memoized: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return (memoized.__wrapped__ if scope.thread.is_inlining else memoized)(*args, **kwargs)

    return method
