"""Memory on a GPU for the small tensors that a forward half saves.

PyTorch's allocator puts small tensors somewhere else at each step, and a CUDA graph has the addresses of a
product's operands built in. In one block they move together, between a few places that recur.

To make and free hundreds of tensors still takes the host milliseconds. So a program that has many keeps them,
and its next run writes to the very same ones, if nothing else holds any of them by then.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import DEVICES, DTYPES
from fatwood._pytorch import eager, storages
from fatwood._run.host import Dims, new_tensor

SMALL_BYTES = 1 << 20
ALIGNMENT = 512
FEWEST_KEPT = 64

Result = TypeVar("Result")


class _Block:
    """It has the room that the run before it needed, and what does not fit lies apart."""

    def __init__(self, room: int) -> None:
        self.needed, self.device = 0, 0
        self.tensors: dict[int, torch.Tensor] = {}  # By their positions among the saved ones.
        self._room = room
        self._whole: dict[int | None, torch.Tensor] = {}  # The memory, and a view of it in each type.

    def allocate(self, position: int, sizes: Dims, strides: Dims, dtype: int, device: int) -> torch.Tensor:
        """Every tensor that a run makes is dense."""
        itemsize, start = DTYPES[dtype].itemsize, self.needed
        length = math.prod(sizes) * itemsize
        self.device = self.device or device
        is_small = device != 0 and device == self.device and 0 < length <= SMALL_BYTES
        self.needed += -(-length // ALIGNMENT) * ALIGNMENT if is_small else 0
        if not is_small or self.needed > self._room:
            return new_tensor(sizes, strides, dtype, device)
        if not self._whole:
            self._whole[None] = torch.empty(self._room, dtype=torch.uint8, device=DEVICES[device])
        if (typed := self._whole.get(dtype)) is None:
            typed = self._whole[dtype] = self._whole[None].view(DTYPES[dtype])
        self.tensors[position] = typed.as_strided(sizes, strides, start // itemsize)
        return self.tensors[position]

    def by_position(self) -> list[torch.Tensor | None]:
        return list(map(self.tensors.get, range(max(self.tensors) + 1)))

    def is_idle(self) -> bool:
        """Whether nothing else holds any of its tensors, or has made an alias of one."""
        is_unshared = storages.alias_count(self._whole[None]) == len(self._whole) + len(self.tensors)
        return is_unshared and storages.are_held_once(self.tensors.values())


def _setting_of(block: _Block) -> object:
    """Memory may be used again only on its own stream. None if it must not be kept at all.

    A hook may pass a tensor to another stream, and a graph of the user's would write to it at any time.
    """
    if eager.saved_tensor_hooks(True) or torch.cuda.is_current_stream_capturing():
        return None
    return _pytorch.current_stream_address(block.device - 1), torch.is_inference_mode_enabled()


class SavedBlocks:
    """Those of one program."""

    def __init__(self) -> None:
        self._room = 0
        self._kept: list[tuple[_Block, object]] = []  # At most one, which a thread takes out to use it.

    def serve(
        self, run: Callable[[Callable[..., torch.Tensor], list[torch.Tensor | None]], Result]
    ) -> Result:
        """The run is given `allocate_saved` and `ready`, as the extension takes them."""
        block = _Block(self._room)
        for kept, setting in self._take():
            if setting == _setting_of(kept) and kept.is_idle():
                result = run(block.allocate, kept.by_position())
                if not block.needed:  # Otherwise the sizes have changed.
                    self._kept[:] = [(kept, setting)]
                return result
        result = run(block.allocate, [])
        is_steady, self._room = block.needed == self._room, block.needed
        if is_steady and len(block.tensors) >= FEWEST_KEPT and (setting := _setting_of(block)):
            self._kept[:] = [(block, setting)]
        return result

    def _take(self) -> list[tuple[_Block, object]]:
        try:
            return [self._kept.pop()]
        except IndexError:
            return []
