"""Tells the user's code from that of PyTorch, of what PyTorch needs, and of the standard library."""

import functools
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from fatwood._core import id

PACKAGES = frozenset(["fatwood", "numpy", "sympy", "torch", "typing_extensions"])
# These parts of Fatwood are the step of a decoding loop or stand in for a hook, and are watched like the
# user's code.
RECORDED = (
    "fatwood._generation.",
    "fatwood._integrations.casting",
    "fatwood._integrations.compressed_tensors",
    *(f"fatwood._integrations.transformers.{name}" for name in ("caches", "processors", "states", "steps")),
)
# A portable Python for Windows keeps its library in an archive, but for `os` and a few others.
STANDARD_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for module in (os, functools) if (path := vars(module).get("__file__"))
)


def package_of(module_name: object) -> str:
    return _package_of(module_name) if isinstance(module_name, str) else ""


@functools.cache
def _package_of(module_name: str) -> str:
    return module_name if module_name.startswith(RECORDED) else module_name.partition(".")[0]


def module_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__"))


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of PyTorch, of what it needs, or of the standard library.

    A project may well have a `code` or a `wave` of its own, so a standard name is not enough.
    """
    package = package_of(namespace.get("__name__"))
    if package not in sys.stdlib_module_names:
        return package in PACKAGES
    origin = getattr(namespace.get("__spec__"), "origin", None)
    return origin in ("built-in", "frozen") or str(origin).startswith(STANDARD_FOLDERS)


def is_private_to_torch(module_name: object) -> bool:
    """Such a module has registries and caches that grow with every import, and no settings but flags."""
    return package_of(module_name) == "torch" and "._" in str(module_name)


def user_line() -> str:
    """The innermost running line that is not a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (id(namespace := frame.f_globals) in _libraries or _is_a_new_library(namespace)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


_libraries: dict[int, Mapping[str, Any]] = {}  # The globals of those that `user_line` has passed.


def _is_a_new_library(namespace: Mapping[str, Any]) -> bool:
    if (is_one := is_library(namespace)) and "__spec__" in namespace:
        _libraries[id(namespace)] = namespace
    return is_one
