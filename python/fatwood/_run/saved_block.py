"""Memory on a GPU for the small tensors that a forward half saves.

PyTorch's allocator puts small tensors somewhere else at each step, and a CUDA graph has the addresses of a
product's operands built in. In one block they move together, between a few places that recur.
"""

import math

import torch

from fatwood._bridge.encoding import DEVICES, DTYPES
from fatwood._run.host import Dims, new_tensor

SMALL_BYTES = 1 << 20
ALIGNMENT = 512


class SavedBlock:
    """For one run. It has the room that the run before it needed, and what does not fit lies apart."""

    def __init__(self, room: int) -> None:
        self.needed = 0
        self._room, self._device = room, 0
        self._typed: dict[int, torch.Tensor] = {}

    def allocate(self, sizes: Dims, strides: Dims, dtype: int, device: int) -> torch.Tensor:
        """Every tensor that a run makes is dense."""
        itemsize, start = DTYPES[dtype].itemsize, self.needed
        length = math.prod(sizes) * itemsize
        self._device = self._device or device
        if not device or device != self._device or not 0 < length <= SMALL_BYTES:
            return new_tensor(sizes, strides, dtype, device)
        self.needed += -(-length // ALIGNMENT) * ALIGNMENT
        if self.needed > self._room:
            return new_tensor(sizes, strides, dtype, device)
        if (typed := self._typed.get(dtype)) is None:
            block = next(iter(self._typed.values()), None)
            if block is None:
                block = torch.empty(self._room, dtype=torch.uint8, device=DEVICES[device])
            typed = self._typed[dtype] = block.view(DTYPES[dtype])
        return typed.as_strided(sizes, strides, start // itemsize)
