"""Lets the layers of a dynamic cache grow in place while a loop runs.

Such a layer concatenates its keys with the new ones at each step. For the length of a loop they lie in a
buffer with room to spare. Within a step the layer has views of that, so the model sees what it would in
eager. Static and recurrent layers are written in place anyway.
"""

from typing import Any

import torch
from transformers import cache_utils
from transformers.generation import utils

from fatwood._generation.growing import Growing
from fatwood._integrations.transformers.in_use import IN_USE


def among(kwargs: dict[str, Any]) -> Any:
    """The cache among a model's keywords, or None."""
    return next((kwargs[name] for name in utils.ALL_CACHE_NAMES if name in kwargs), None)


def layers_of(cache: Any) -> list[Any]:
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))


def may_grow(layer: Any) -> bool:
    updates = (cache_utils.DynamicLayer.update, cache_utils.DynamicSlidingWindowLayer.update)
    return (
        getattr(type(layer), "update", None) in updates
        and "update" not in vars(layer)
        and not getattr(layer, "record_past", False)
        and layer.is_initialized
        and layer.keys.dim() == layer.values.dim() == 4
    )


class GrowingLayer:
    def __init__(self, layer: Any, room: int) -> None:
        self.layer, self.is_attached = layer, True
        self.keys, self.values = Growing(layer.keys, 2, room), Growing(layer.values, 2, room)
        slides = type(layer).update is cache_utils.DynamicSlidingWindowLayer.update
        self._window = layer.sliding_window if slides else None
        self._kept = layer.sliding_window - 1 if slides else None
        self._shown: tuple[torch.Tensor, torch.Tensor] | None = None
        self._has_grown = False
        layer.keys = layer.values = IN_USE
        layer.update = self._update

    def begin_step(self) -> None:
        if self.is_attached:
            self._show()

    def _show(self) -> None:
        self._shown = self.layer.keys, self.layer.values = (
            self.keys.view(self._kept),
            self.values.view(self._kept),
        )

    def _is_untouched(self) -> bool:
        return bool(self._shown and self.layer.keys is self._shown[0] and self.layer.values is self._shown[1])

    def _update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = all(
            new.shape[2] == 1 and (new.dtype, new.shape[:2]) == (old.buffer.dtype, old.buffer.shape[:2])
            for new, old in ((keys, self.keys), (values, self.values))
        )
        if self._has_grown or not is_plain or not self._is_untouched():
            self._detach()
            return self.layer.update(keys, values, *args, **kwargs)
        self.keys.append(keys)
        self.values.append(values)
        self._has_grown = True
        if self._window is not None:
            self.layer.cumulative_length += 1
        self._show()
        return self.keys.view(self._window), self.values.view(self._window)

    def end_step(self) -> None:
        """Views would change from step to step, and so none is left in the state."""
        if self.is_attached and not self._is_untouched():
            self._detach()
        elif self.is_attached:
            self.layer.keys = self.layer.values = IN_USE
            self._shown, self._has_grown = None, False

    def _detach(self) -> None:
        """A model that does anything else with the layer has it back, with the keys that it holds."""
        del self.layer.update
        self.is_attached, self._shown = False, None

    def release(self, *, copies: bool) -> None:
        """A view would keep the spare room alive, and `torch.save` would write whatever that holds."""
        if self.is_attached:
            self._show()
            self._detach()
        if copies:
            self.layer.keys, self.layer.values = self.layer.keys.clone(), self.layer.values.clone()


def is_static(layer: Any) -> bool:
    return type(layer) is cache_utils.StaticLayer and isinstance(layer.cumulative_length, torch.Tensor)


def tensors_of(layer: Any) -> list[torch.Tensor]:
    held = [part for value in getattr(layer, "__dict__", {}).values() for part in _parts_of(value)]
    return [part for part in held if isinstance(part, torch.Tensor)]


def _parts_of(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else (value,)


def take_back_last_token(layer: Any) -> None:
    """Of a static layer."""
    position = layer.cumulative_length.sub_(1).reshape(1)
    layer.keys.index_fill_(2, position, 0)
    layer.values.index_fill_(2, position, 0)
