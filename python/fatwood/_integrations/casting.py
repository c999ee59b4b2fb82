"""diffusers' casting by layer, as operators that a recording can hold.

Its hook widens a layer's weights in place, and narrows them again after the call. A cast of each weight as it
is read gives the same results, and the model stays one plan. This file is watched like the user's code, so
what it reads gets guards.
"""

from typing import Any

import torch

from fatwood._capture.scope import plain_module_call


class _Widened:
    """Stands for a layer in its own methods."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._layer, self._dtype = layer, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return value.to(self._dtype) if isinstance(value, torch.Tensor) else value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._layer).forward(self, *args, **kwargs)


def call_with_casts(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    (hook,) = layer._diffusers_hook.hooks.values()
    hook.storage_dtype  # noqa: B018  # The weights would end in that type.
    return plain_module_call(_Widened(layer, hook.compute_dtype), *args, **kwargs)
