"""Whose code is whose."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

# Their code is taken to behave alike at every call, but for what `watch.py` and the ambient guards look for.
TRUSTED = sys.stdlib_module_names | {"fatwood", "numpy", "sympy", "torch", "typing_extensions"}


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_trusted(module_name: object) -> bool:
    return package_of(module_name) in TRUSTED


def is_guarded(module_name: object) -> bool:
    """Whether a change to its globals or classes must be noticed. People do patch PyTorch's layers."""
    return not is_trusted(module_name) or str(module_name).startswith("torch.nn.")


def module_of(namespace: Mapping[str, Any]) -> object:
    return namespace.get("__name__")


def user_line() -> str:
    """The innermost running line that is not a trusted library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_trusted(module_of(frame.f_globals)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
