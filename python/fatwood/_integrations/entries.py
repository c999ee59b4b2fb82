"""The methods that diffusers marks as further ways into a model, such as `encode` and `decode`.

Each is wrapped in a function that first lets an offloading hook move the weights. That wrapper stays Python.
"""

import functools
import sys
import types
from typing import Any

MARKER = "diffusers.utils.accelerate_utils"


def cells() -> list[types.CellType]:
    """Those in which the wrappers hold the methods."""
    return _cells(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _cells(_count_of_modules: int) -> list[types.CellType]:
    return [
        member.__closure__[0]
        for home, module in list(sys.modules.items())
        if home.startswith("diffusers.models.")
        for kind in list(vars(module).values())
        if isinstance(kind, type) and kind.__module__ == home
        for member in vars(kind).values()
        if _is_marked(member)
    ]


def _is_marked(member: Any) -> bool:
    return (
        type(member) is types.FunctionType
        and member.__globals__.get("__name__") == MARKER
        and member.__code__.co_freevars == ("method",)
    )
