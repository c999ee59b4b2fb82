"""Resizing as one operator with symbolic sizes, while PyTorch's Python dispatcher is on."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload

RESIZINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""


def _resize_whole(whole: OpOverload, image: torch.Tensor, size: Any, *rest: Any) -> Any:
    *options, scales = rest
    return whole(image, upsample_compute_output_size(image.shape, size, scales), *options, *(scales or ()))


def _gradient_of_resizing(gradient: torch.Tensor, _size: Any, image_size: Any, *_rest: Any) -> torch.Tensor:
    """A meta function that takes symbolic sizes, as ATen's own do not."""
    return gradient.new_empty(image_size)


@contextlib.contextmanager
def whole_resizing() -> Iterator[None]:
    """Hides the decompositions forced on resizing, which at some scales pick other pixels than eager."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    names = RESIZINGS.split()
    packets = [getattr(torch.ops.aten, name) for name in names]
    gradients = [getattr(torch.ops.aten, f"{name}_backward").default for name in names]
    targets = [*gradients, *(target for packet in packets for target in (packet.default, packet.vec))]
    kept = {target: dict(target.py_kernels) for target in targets}
    for packet, gradient in zip(packets, gradients, strict=True):
        gradient.py_kernels.setdefault(torch._C.DispatchKey.Meta, _gradient_of_resizing)
        for key in keys:
            packet.default.py_kernels.pop(key, None)
            packet.vec.py_kernels[key] = functools.partial(_resize_whole, packet.default)
    try:
        for target in kept:
            target._dispatch_cache.clear()
        yield
    finally:
        for target, kernels in kept.items():
            target.py_kernels = kernels
            target._dispatch_cache.clear()
