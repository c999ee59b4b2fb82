"""Models whose hooks bring each weight to the device, or to its type, just before it is used.

No plan can do that, since the weights are not there when it starts. So such a hook runs as Python, and so
does each `forward` on the way to it. What the hook calls is compiled. Guards look at neither the identity of
a weight nor its address, so nothing is recorded again, and one recording serves all the layers that are
alike.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

Function = Callable[..., Any]
Call = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]  # As `Cache.call`.

REASON = "calls modules whose hooks move their weights"


class Library(Protocol):
    """What one library's hooks do. Each replaces `forward` among a module's attributes."""

    def moves_weights(self, module: torch.nn.Module) -> bool:
        """Whether no recording can hold a call of it."""

    def stand_in_for(self, module: torch.nn.Module) -> Function | None:
        """What takes the module and its arguments, does as its call would, and can be recorded."""

    def around(self, forward: Function, call: Call) -> Function | None:
        """If it is a hook, a function that runs it, and gives to `call` what the hook would have called."""


libraries: dict[str, Library] = {}


def moves_weights(module: torch.nn.Module | None) -> bool:
    if module is None or "forward" not in vars(module):
        return False
    return any(library.moves_weights(module) for library in libraries.values())


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether its weights are moved when it is called by itself, outside any recording."""
    return "forward" in vars(module) and (moves_weights(module) or stand_in_for(module) is not None)


def stand_in_for(module: torch.nn.Module) -> Function | None:
    return next(filter(None, (library.stand_in_for(module) for library in libraries.values())), None)


def around(forward: Function, call: Call) -> Function | None:
    return next(filter(None, (library.around(forward, call) for library in libraries.values())), None)


def first_inside(owner: object) -> torch.nn.Module | None:
    """A part of it whose weights are moved, if it is a module and has one."""
    parts = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    return next((part for part in parts if vars(part) is not vars(owner) and moves_weights(part)), None)


def likeness(module: torch.nn.Module) -> tuple[Any, ...]:
    """Modules that agree in this can mostly share their recordings. It is the guards that decide."""
    settings = [
        (type(part), *(item for item in vars(part).items() if type(item[1]) in (int, float, str)))
        for part in module.modules()
    ]
    return *settings, module.extra_repr(), *(weight.shape for weight in module.parameters())
