"""Lets a recording go on when its GPU runs out of memory, since its plan may need much less than eager does.

The large tensors that the call has made then move to memory of the host that kernels can address. They stay
the same CUDA tensors, with the same values, so nothing else needs to know: not the rest of the call, if it is
refused, nor a backward pass that comes after it. When the recording ends, all come back but those that
autograd has saved.

Memory can only move together with every tensor that shares it. The tape has them all, since even autograd's
own aliases are made through the recorder, and PyTorch's count of the memory's users confirms it.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._capture.record import operators
from fatwood._capture.record.tape import Tape
from fatwood._diagnostics import journal
from fatwood._pytorch import eager, storages
from fatwood._pytorch.values import tensors_in
from fatwood._system import platforms
from fatwood._system.mapped import MappedBlock

FEWEST_BYTES = 1 << 20  # PyTorch keeps anything smaller in a pool of its own.
GPU = "cuda"

Aliases = list[torch.Tensor]


def on_the_host(length: int, gpu: torch.device) -> torch.Tensor:
    with torch.cuda.device(gpu):
        return torch.as_tensor(MappedBlock(length), device=gpu)


def _length_of(aliases: Aliases) -> int:
    return aliases[0].untyped_storage().nbytes()


def _may_run_again(target: Any) -> bool:
    """ATen's kernels allocate before they write, but one for lists may have done some of its tensors."""
    if target.namespace == "aten":
        return not operators.only_writes(target)
    return not _pytorch.describe_operator(target).written and not _pytorch.has_outside_effects(target)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _generator_of(target: Any, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """If it draws from one. It may do so before it runs out of memory for its own use."""
    if not _pytorch.call_draws(target, args, kwargs) or _is_capturing():
        return None
    gpus = [tensor.device for tensor in tensors_in(args) if tensor.device.type == GPU]
    return (kwargs.get("generator") or eager.generator_of(gpus[0])) if gpus else None


class Spilling:
    def __init__(self, tape: Tape, must_stay: Callable[[torch.Tensor], bool]) -> None:
        self._tape, self._must_stay = tape, must_stay
        self._spilled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_run_out = False
        self.lent: list[torch.Tensor] = []  # To an extension, which may have taken their addresses by now.

    def run(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator, and once more if it was short of memory and room can be made."""
        generator = _generator_of(target, args, kwargs)
        positions = [(generator, generator.get_state())] if generator else []
        try:
            return target(*args, **kwargs)
        except torch.cuda.OutOfMemoryError:
            with eager.outside_modes():
                if not _may_run_again(target) or not self._spill(self._movable()):
                    raise
        self._has_run_out = True
        for generator, position in positions:
            generator.set_state(position)
        return target(*args, **kwargs)

    def finish(self, inputs: Iterable[torch.Tensor]) -> None:
        """Comes when operators stop passing through the recorder. A backward pass may yet need room."""
        with eager.outside_modes():
            if not (movable := self._movable()):
                return
            leaves = [tensor for tensor in inputs if tensor.requires_grad and tensor.is_leaf]
            gradients = {id(leaf.grad) for leaf in leaves}
            saved: list[Aliases] = []
            others: list[Aliases] = []
            for aliases in movable:
                is_saved = gradients.isdisjoint(map(id, aliases)) and storages.are_held_natively(aliases)
                (saved if is_saved else others).append(aliases)
            if saved and (self._has_run_out or self._lacks_room_for_backward(saved, leaves)):
                self._spill(saved)
            for aliases in filter(self._is_spilled, others):
                with contextlib.suppress(torch.cuda.OutOfMemoryError):
                    back = torch.empty(_length_of(aliases), dtype=torch.uint8, device=aliases[0].device)
                    storages.move(aliases, back)

    @staticmethod
    def _lacks_room_for_backward(saved: list[Aliases], leaves: list[torch.Tensor]) -> bool:
        """A formula takes one gradient and gives another, and the leaves keep theirs."""
        largest = max(saved, key=_length_of)
        gpu = largest[0].device
        needed = 2 * _length_of(largest) + sum(leaf.nbytes for leaf in leaves if leaf.device == gpu)
        return storages.room_on(gpu) < needed

    def _movable(self) -> list[Aliases]:
        """The large stretches of a GPU's memory that the call has made, each with its tensors."""
        found: dict[Any, Aliases] = defaultdict(list)
        for tensor in self._tape.made_tensors():
            is_ordinary = type(tensor) is torch.Tensor and tensor.device.type == GPU and is_plain(tensor)
            if is_ordinary and not (tensor.is_conj() or tensor.is_neg() or self._must_stay(tensor)):
                found[_pytorch.storage_identity(tensor)].append(tensor)
        for tensor in filter(is_plain, self.lent):
            found.pop(_pytorch.storage_identity(tensor), None)
        if not found or _is_capturing():
            return []
        large = (aliases for aliases in found.values() if _length_of(aliases) >= FEWEST_BYTES)
        return [aliases for aliases in large if storages.alias_count(aliases[0]) == len(aliases)]

    def _is_spilled(self, aliases: Aliases) -> bool:
        return aliases[0].untyped_storage() in self._spilled

    def _spill(self, movable: list[Aliases]) -> bool:
        """Returns whether that has freed anything."""
        before = pinned = sum(memory.nbytes() for memory in self._spilled)
        for aliases in movable:
            length = _length_of(aliases)
            if not self._is_spilled(aliases) and pinned + length <= platforms.most_pinned_bytes():
                with contextlib.suppress(MemoryError):
                    storages.move(aliases, on_the_host(length, aliases[0].device))
                    self._spilled.add(aliases[0].untyped_storage())
                    pinned += length
        if pinned > before:
            journal.log.info("moved %d MiB of a recording to the host", (pinned - before) >> 20)
        return pinned > before
