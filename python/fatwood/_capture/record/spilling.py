"""Lets a recording go on when its GPU runs out of memory, since its plan may need much less than eager does.

The large tensors that the call has made then move to memory of the host that kernels can address. They stay
the same CUDA tensors, with the same values, so nothing else needs to know: not the rest of the call, if it is
refused, nor a backward pass that comes after it. When the recording ends, all come back but those that
autograd has saved. A later backward pass also puts a gradient there if it has no room for the next one.

Memory can only move together with every tensor that shares it. The tape has them all, since even autograd's
own aliases are made through the recorder, and PyTorch's count of the memory's users confirms it.
"""

import contextlib
import itertools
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
from fatwood._pytorch import autograd, eager, storages
from fatwood._pytorch.values import tensors_in
from fatwood._system import platforms
from fatwood._system.mapped import MappedBlock

FEWEST_BYTES = 1 << 20  # PyTorch keeps anything smaller in a pool of its own.
ROOM_FOR_A_RESULT = 1.25  # Times its size, since the allocator cannot use all that is free.
GPU = "cuda"

Aliases = list[torch.Tensor]

_on_the_host: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def on_the_host(length: int, gpu: torch.device) -> torch.Tensor:
    with torch.cuda.device(gpu):
        return torch.as_tensor(MappedBlock(length), device=gpu)


def _pinned(length: int, gpu: torch.device) -> torch.Tensor | None:
    """That many bytes of the host's, if it can spare them."""
    if sum(memory.nbytes() for memory in _on_the_host) + length > platforms.most_pinned_bytes():
        return None
    try:
        block = on_the_host(length, gpu)
    except MemoryError:
        return None
    _on_the_host.add(block.untyped_storage())
    return block


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain_here = type(tensor) is torch.Tensor and tensor.device.type == GPU and is_plain(tensor)
    return is_plain_here and not (tensor.is_conj() or tensor.is_neg())


def _is_spilled(aliases: Aliases) -> bool:
    return aliases[0].untyped_storage() in _on_the_host


def _spill(movable: list[Aliases]) -> bool:
    """Returns whether that has freed anything."""
    moved = 0
    for aliases in itertools.filterfalse(_is_spilled, movable):
        if (block := _pinned(_length_of(aliases), aliases[0].device)) is not None:
            storages.move(aliases, block)
            moved += len(block)
    if moved:
        journal.log.info("moved %d MiB of a recording to the host", moved >> 20)
    return moved > 0


def _make_room_for_formula(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A hook for a backward pass that no recorder sees. A formula gives about as much as it is given."""
    if len(gradients) != 1 or type(gradient := gradients[0]) is not torch.Tensor or torch.is_grad_enabled():
        return None
    if not _is_ordinary(gradient) or not gradient.is_contiguous() or eager.active_transform():
        return None
    if (
        gradient.nbytes < FEWEST_BYTES
        or storages.room_on(gradient.device) > ROOM_FOR_A_RESULT * gradient.nbytes
    ):
        return None
    if (
        gradient.untyped_storage() in _on_the_host
        or (block := _pinned(gradient.nbytes, gradient.device)) is None
    ):
        return None
    return (block.view(gradient.dtype).view(gradient.shape).copy_(gradient),)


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
                if not _may_run_again(target) or not _spill(self._movable()):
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
                _spill(saved)
                self._watch_backward()
            for aliases in filter(_is_spilled, others):
                with contextlib.suppress(torch.cuda.OutOfMemoryError):
                    back = torch.empty(_length_of(aliases), dtype=torch.uint8, device=aliases[0].device)
                    storages.move(aliases, back)

    def _watch_backward(self) -> None:
        """A hook on a leaf's node or on a compiled call's would be taken for the user's."""
        for node in autograd.nodes_behind(tensor.grad_fn for tensor in self._tape.made_tensors()):
            if autograd.leaf_of(node) is None and not autograd.is_custom(node):
                node.register_prehook(_make_room_for_formula)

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
            if _is_ordinary(tensor) and not self._must_stay(tensor):
                found[_pytorch.storage_identity(tensor)].append(tensor)
        for tensor in filter(is_plain, self.lent):
            found.pop(_pytorch.storage_identity(tensor), None)
        if not found or _is_capturing():
            return []
        large = (aliases for aliases in found.values() if _length_of(aliases) >= FEWEST_BYTES)
        return [aliases for aliases in large if storages.alias_count(aliases[0]) == len(aliases)]
