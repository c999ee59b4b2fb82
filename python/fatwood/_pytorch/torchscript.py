"""TorchScript's interpreter reads attributes and tensors where no recording can see it."""

from collections.abc import Callable
from typing import Any

import torch

C: Any = torch._C

# The native functions that every call of TorchScript goes through. Each takes the script first.
# PyTorch's tools for testing wrap them in Python, whose call of the native one is then an effect.
_CALLS = [vars(kind)["__call__"] for kind in (C.ScriptFunction, C.ScriptMethod)]
ENTRIES = [call.__func__ for call in _CALLS if hasattr(call, "__func__")]


def python_of(script: Any) -> Callable[..., Any] | None:
    """Only what was scripted means what its Python means. What was traced does not."""
    python = getattr(script, "_torchdynamo_inline", None)
    scripted = python and torch.jit._state._try_get_jit_cached_function(python)
    return python if scripted and scripted.qualified_name == script.qualified_name else None
