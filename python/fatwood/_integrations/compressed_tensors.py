"""Keeps the weights of a GPTQ or AWQ checkpoint packed."""

import torch
from torch import Tensor


def _fields(words: Tensor, bits: int) -> Tensor:
    """The signed numbers in each word, lowest first, along a new last dimension."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)) - (1 << (bits - 1))


def unpacked(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    rows, groups = scales.shape
    values = _fields(codes, bits).view(rows, groups, -1).to(scales.dtype)
    if zeros is not None:
        values = values - _fields(zeros, bits).transpose(1, 2).reshape(rows, groups, 1).to(scales.dtype)
    return (values * scales.unsqueeze(-1)).view(rows, -1)
