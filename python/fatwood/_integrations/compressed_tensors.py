"""Keeps the weights of a GPTQ or AWQ checkpoint packed.

compressed-tensors has no kernels. A hook of its own expands every weight of a model at the first call. Here
each packed layer gets a class that unpacks its weight on the way, which the compiler recognizes, and the
hook goes. A layer only gets that if it gives the very matrix that the library does.
"""

import re
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fatwood._capture import scope

HOOK = "ct_decompress_hook"
WRITING = re.compile(
    r"[a-z]\w*_|__set(item)?__|__i(add|sub|mul|truediv)__"
)  # The methods that work in place.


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


def _weight_of(layer: Any, bits: int) -> Tensor:
    return unpacked(layer.weight_packed, layer.weight_scale, getattr(layer, "weight_zero_point", None), bits)


class _ReadOnly(Tensor):
    """A copy of a packed weight. A write to it, as in merging an adapter, would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if WRITING.fullmatch(func.__name__) and isinstance(args[0], cls):
            raise RuntimeError("a packed weight cannot be written to: load the model with dequantize=True")
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        keeps_class = func.__name__ in ("__get__", "__getitem__", "detach") or not isinstance(result, cls)
        return result if keeps_class else result.as_subclass(Tensor)


class PackedLinear(torch.nn.Linear):
    """Its `weight` is unpacked for whoever asks, as PEFT does for the type and the device."""

    bits: int

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and hasattr(self, "weight_packed"):
            return _weight_of(self, self.bits).as_subclass(_ReadOnly)
        return super().__getattr__(name)

    def forward(self, input: Tensor) -> Tensor:
        weight = _weight_of(self, self.bits) if hasattr(self, "weight_packed") else self.weight
        return torch.nn.functional.linear(input, weight, self.bias)


def _take_over(layer: Any) -> None:
    """The library's `forward` is an attribute, and may lie inside a hook of Accelerate."""
    layer.__class__, layer.bits = PackedLinear, layer.quantization_scheme.weights.num_bits
    if hasattr(layer, scope.HOOKED_FORWARD):
        setattr(layer, scope.HOOKED_FORWARD, MethodType(PackedLinear.forward, layer))
    else:
        vars(layer).pop("forward", None)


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

    layers: list[Any] = [
        x for x in model.modules() if getattr(x, "quantization_status", None) == "compressed"
    ]
    if any(weight.is_meta for layer in layers for weight in layer.parameters()):
        return
    with torch.no_grad():
        stays = [_can_stay_packed(layer) for layer in layers]
    if not any(stays):
        return
    for layer, is_kept in zip(layers, stays, strict=True):
        if is_kept:
            _take_over(layer)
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
