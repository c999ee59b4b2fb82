"""Keeps the weights of a GPTQ or AWQ checkpoint packed.

compressed-tensors has no kernels. A hook of its own expands every weight of a model at the first call. Here
each packed layer gets a `forward` that unpacks its weight on the way, which the compiler recognizes, and the
hook goes. A layer only gets that if it gives the very matrix that the library does.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fatwood._capture import scope

HOOK = "ct_decompress_hook"


def _fields(words: Tensor, bits: int) -> Tensor:
    """The signed numbers in each word, lowest first, along a new last dimension."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)) - (1 << (bits - 1))


def unpacked(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """The codes are packed along the rows of the weight, and the zeros down its columns."""
    rows, groups = scales.shape
    values = _fields(codes, bits).view(rows, groups, -1).to(scales.dtype)
    if zeros is not None:
        values = values - _fields(zeros, bits).transpose(1, 2).reshape(rows, groups, 1).to(scales.dtype)
    return (values * scales.unsqueeze(-1)).view(rows, -1)


def _weight_of(layer: Any, bits: int) -> Any:
    if not hasattr(layer, "weight_packed"):  # It has been expanded since.
        return layer.weight
    return unpacked(layer.weight_packed, layer.weight_scale, getattr(layer, "weight_zero_point", None), bits)


def _forward(layer: Any, bits: int, input: Tensor) -> Tensor:
    return torch.nn.functional.linear(input, _weight_of(layer, bits), layer.bias)


def _can_stay_packed(layer: Any) -> bool:
    from compressed_tensors.compressors import PackedQuantizationCompressor

    scheme = layer.quantization_scheme
    if type(layer) is not torch.nn.Linear or scheme.input_activations or scheme.output_activations:
        return False
    if scheme.format != "pack-quantized" or scheme.weights.num_bits not in (4, 8):
        return False
    theirs = PackedQuantizationCompressor.decompress(dict(layer.named_parameters()), scheme)["weight"]
    try:
        return torch.equal(_weight_of(layer, scheme.weights.num_bits), theirs)
    except (RuntimeError, ValueError):  # Its sizes leave a word partly empty, or its scales lie otherwise.
        return False


def _keep_packed(model: torch.nn.Module) -> None:
    from compressed_tensors.compressors import decompress_module

    layers: list[Any] = [x for x in model.modules() if getattr(x, "quantization_status", None) == "compressed"]
    if any(weight.is_meta for layer in layers for weight in layer.parameters()):
        return
    with torch.no_grad():
        stays = [_can_stay_packed(layer) for layer in layers]
    if not any(stays):
        return
    for layer, is_kept in zip(layers, stays, strict=True):
        if is_kept:
            forward = functools.partial(_forward, layer, layer.quantization_scheme.weights.num_bits)
            setattr(layer, scope.HOOKED_FORWARD if hasattr(layer, scope.HOOKED_FORWARD) else "forward", forward)
        else:
            decompress_module(layer)
    vars(model).pop(HOOK).remove()


def _modules_in(target: Any) -> Iterator[torch.nn.Module]:
    owner = getattr(target, "__self__", target)
    for part in vars(owner).values() if scope.is_a_pipeline(owner) else [owner]:
        if isinstance(part, torch.nn.Module):
            yield from part.modules()


def prepare(target: Any) -> None:
    """For what `fatwood.compile` is given. A program that has not imported the library has no use for it."""
    if "compressed_tensors" in sys.modules:
        for module in _modules_in(target):
            if HOOK in vars(module):
                _keep_packed(module)
