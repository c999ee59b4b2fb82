"""Where the outputs of a captured run lie, so that each replay can give new ones of the same kind."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood import _pytorch

ALIGNMENT = 512

Geometry = tuple[Any, Any, int]  # Sizes, strides and an offset.


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


@dataclass
class Home:
    """The memory that some outputs share."""

    dtype: torch.dtype
    length: int
    outputs: dict[int, Geometry] = field(default_factory=dict)
    start: int = 0  # In the block, if it is saved.

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


class Homes:
    """Learned from the outputs of one run. What is only saved for the backward half lies in one block."""

    def __init__(self, inputs: list[Any], outputs: list[Any], first_saved: int, device: torch.device) -> None:
        self.own: list[Home] = []
        self.saved: list[Home] = []
        self.block_bytes = 0
        self._passed: dict[int, int] = {}  # The outputs that are inputs.
        self._device = device
        self._template = [None if isinstance(output, torch.Tensor) else output for output in outputs]
        # Where one tensor is several inputs, nothing tells which of them an output is.
        given = {id(tensor): n for n, tensor in enumerate(inputs) if isinstance(tensor, torch.Tensor)}
        memories = {_pytorch.storage_identity(inputs[n]) for n in given.values()}
        homes: dict[int, Home] = {}
        self.is_known = len(given) == sum(isinstance(tensor, torch.Tensor) for tensor in inputs)
        for n, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                continue
            if id(output) in given:
                self._passed[n] = given[id(output)]
            elif (memory := _pytorch.storage_identity(output)) in memories or output.device != device:
                self.is_known = False
            else:
                if memory not in homes:
                    homes[memory] = Home(output.dtype, whole_storage(output).numel())
                    (self.own if n < first_saved else self.saved).append(homes[memory])
                homes[memory].outputs[n] = tuple(output.shape), output.stride(), int(output.storage_offset())
        self._saved_types = {home.dtype for home in self.saved}
        for home in self.saved:
            home.start = self.block_bytes // home.dtype.itemsize
            self.block_bytes += -(-home.nbytes // ALIGNMENT) * ALIGNMENT

    def allocate(self, home: Home) -> torch.Tensor:
        return torch.empty(home.length, dtype=home.dtype, device=self._device)

    def allocate_bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def in_block(self, block: torch.Tensor) -> list[torch.Tensor]:
        """The memory of each saved home."""
        return [block.view(home.dtype)[home.start : home.start + home.length] for home in self.saved]

    def outputs(
        self, inputs: list[Any], memories: list[torch.Tensor], block: torch.Tensor | None
    ) -> list[Any]:
        outputs = self._template.copy()
        for n, position in self._passed.items():
            outputs[n] = inputs[position]
        for home, memory in zip(self.own, memories, strict=True):
            for n, geometry in home.outputs.items():
                outputs[n] = memory.as_strided(*geometry).data  # Autograd must not take it for a view.
        if block is not None:
            typed = {dtype: block.view(dtype) for dtype in self._saved_types}
            for home in self.saved:
                for n, (sizes, strides, offset) in home.outputs.items():
                    outputs[n] = typed[home.dtype].as_strided(sizes, strides, home.start + offset)
        return outputs
