"""Keeps in place what a cache holds beside its keys and values, so that a step replaces no tensor."""

from collections import Counter
from typing import Any

import torch
from transformers import cache_utils

from fatwood import _pytorch
from fatwood._generation.growing import Growing
from fatwood._integrations.transformers import caches
from fatwood._integrations.transformers.in_use import IN_USE

UPDATE = "update_compressed_states"


class Carried:
    """The tensors of a list or a dict, each of which a step may replace by another like it.

    Each has a buffer. A step is given a copy of that, so that the model may keep or overwrite what it has
    read, and what it leaves is copied back. The compiler drops the copies that nothing needs.
    """

    def __init__(self, holder: Any, keys: list[Any]) -> None:
        self._holder, self._buffers = holder, {key: holder[key].clone() for key in keys}
        for key, buffer in self._buffers.items():
            holder[key] = buffer

    def begin_step(self) -> None:
        for key, buffer in self._buffers.items():
            self._holder[key] = buffer.clone()

    def end_step(self) -> None:
        found = _tensors_by_key(self._holder)
        for key, buffer in list(self._buffers.items()):
            new = found.get(key)
            is_alike = new is not None and _description(new) == _description(buffer)
            if is_alike and sum(other is new for other in found.values()) == 1:
                self._holder[key] = buffer.copy_(found[key])
            else:
                del self._buffers[key]

    def written(self) -> list[torch.Tensor]:
        return list(self._buffers.values())

    def release(self, *, copies: bool) -> None:
        """The holder has the buffers already."""


class CompressedStates:
    """Those of sparse attention, with one entry for each group of tokens.

    transformers pads them with zeros whenever a group begins. Here they lie in buffers whose room holds
    zeros, and its method finds a view that is long enough.
    """

    def __init__(self, layer: Any, room: int) -> None:
        self._layer, self._buffers, self._lengths = layer, {}, {}
        for name, states in layer.compressed_states.items():
            self._buffers[name] = buffer = Growing(states, 1, room + 1).buffer
            buffer[:, states.shape[1] :] = 0
            # An int that only some steps change would take a recording for each kind of step.
            self._lengths[name] = torch.full((), states.shape[1], device=states.device)
            layer.compressed_states[name] = IN_USE
        setattr(layer, UPDATE, self._update)

    def _update(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        layer, shown = self._layer, None
        if name in self._buffers:
            groups = (attention_mask.shape[1] + group_size - 2) // group_size  # The mask has one more column.
            shown = layer.compressed_states[name] = self._buffers[name].narrow(1, 0, groups)
            self._lengths[name].fill_(groups)
        result = getattr(type(layer), UPDATE)(
            layer, states, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        if layer.compressed_states[name] is shown:
            layer.compressed_states[name] = IN_USE
        else:  # The layer has made a tensor of its own, and may keep it.
            self._buffers.pop(name, None)
        return result

    def begin_step(self) -> None:
        """Only an update shows the states."""

    end_step = begin_step

    def written(self) -> list[torch.Tensor]:
        return [*self._buffers.values(), *self._lengths.values()]

    def release(self, *, copies: bool) -> None:
        delattr(self._layer, UPDATE)
        for name, buffer in self._buffers.items():
            states = buffer[:, : int(self._lengths[name])]
            self._layer.compressed_states[name] = states.clone() if copies else states


State = Carried | CompressedStates


def of_cache(cache: Any, room: int, *, is_watched: bool) -> list[State]:
    """It `is_watched` if there is a streamer that could keep one of its tensors, or replace one."""
    compressed = [layer for layer in caches.layers_of(cache) if _is_compressed(layer)]
    found: list[State] = [CompressedStates(layer, room) for layer in compressed]
    if is_watched:
        return found
    holders = [value for value in getattr(cache, "__dict__", {}).values() if type(value) in (list, dict)]
    holders += [layer.compression_tails for layer in compressed]
    if not any(map(_tensors_by_key, holders)):
        return found
    everything = [x for owner in (cache, *caches.layers_of(cache)) for x in caches.tensors_of(owner)]
    sharers = Counter(map(_pytorch.storage_identity, everything))
    for holder in holders:
        tensors = _tensors_by_key(holder)
        if keys := [key for key, x in tensors.items() if sharers[_pytorch.storage_identity(x)] == 1]:
            found.append(Carried(holder, keys))
    return found


def _is_compressed(layer: Any) -> bool:
    update = getattr(getattr(cache_utils, "DynamicCompressedLayer", None), UPDATE, None)
    return (
        update is not None
        and getattr(type(layer), UPDATE, None) is update
        and UPDATE not in vars(layer)
        and not layer.record_past
    )


def _tensors_by_key(holder: Any) -> dict[Any, torch.Tensor]:
    items = holder.items() if type(holder) is dict else enumerate(holder)
    return {key: value for key, value in items if isinstance(value, torch.Tensor)}


def _description(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
