"""Tensors that grow in place."""

import torch

ROUNDING = 64  # Of a capacity, so that requests of about one length share a recording.


class Growing:
    """A tensor with room to grow along one dimension. To a recording, `length` is a symbol."""

    def __init__(self, tensor: torch.Tensor, dim: int, room: int) -> None:
        self.dim, self.length = dim, tensor.shape[dim]
        sizes = list(tensor.shape)
        sizes[dim] = -(-(self.length + room) // ROUNDING) * ROUNDING
        self.buffer = tensor.new_empty(sizes)
        self.view().copy_(tensor)

    def view(self, most: int | None = None) -> torch.Tensor:
        """All of it, or the `most` that came last."""
        count = most if most is not None and self.length >= most else self.length
        return self.buffer.narrow(self.dim, self.length - count, count)

    def append(self, piece: torch.Tensor) -> None:
        count = piece.shape[self.dim]
        self.buffer.narrow(self.dim, self.length, count).copy_(piece)
        self.length += count
