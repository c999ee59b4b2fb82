"""Tensors that grow in place."""

import torch

from fatwood._pytorch import mark_varying

ROUNDING = 64  # Of a capacity, so that buffers of about one length have the same.


class Growing:
    """A tensor with room to grow along one dimension. To a recording, its length and room are symbols."""

    def __init__(self, tensor: torch.Tensor, dim: int, room: int) -> None:
        self.dim, self.length = dim, tensor.shape[dim]
        sizes = list(tensor.shape)
        sizes[dim] = -(-(self.length + room) // ROUNDING) * ROUNDING
        self.buffer = tensor.new_empty(sizes)
        mark_varying(self.buffer, dim)
        self.view().copy_(tensor)

    def view(self, most: int | None = None) -> torch.Tensor:
        """All of it, or the `most` that came last."""
        count = most if most is not None and self.length >= most else self.length
        return self.buffer.narrow(self.dim, self.length - count, count)

    def append(self, piece: torch.Tensor) -> None:
        count = piece.shape[self.dim]
        self.buffer.narrow(self.dim, self.length, count).copy_(piece)
        self.length += count
