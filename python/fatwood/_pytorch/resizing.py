"""Resizing as one operator with symbolic sizes, while PyTorch's Python dispatcher is on."""

import collections
import contextlib
import contextvars
import functools
import threading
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

_is_whole = contextvars.ContextVar("is_whole", default=False)
_installing = threading.Lock()


def _resize_whole(whole: OpOverload, image: torch.Tensor, size: Any, *rest: Any) -> Any:
    *options, scales = rest
    return whole(image, upsample_compute_output_size(image.shape, size, scales), *options, *(scales or ()))


def _gradient_of_resizing(gradient: torch.Tensor, _size: Any, image_size: Any, *_rest: Any) -> torch.Tensor:
    """A meta function that takes symbolic sizes, as ATen's own do not."""
    return gradient.new_empty(image_size)


class _Kernels(collections.UserDict[Any, Any]):
    """An operator's Python kernels: the usual ones, or others for a thread that is keeping resizing whole."""

    def __init__(self, usual: dict[Any, Any], whole: dict[Any, Any]) -> None:
        self._tables = usual, whole

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._tables[_is_whole.get()]

    def copy(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(self.data)


class _NoCache(dict[Any, Any]):
    """The kernel that one thread has found may not be another's."""

    def __setitem__(self, _key: Any, _kernel: Any) -> None:
        pass

    def __delitem__(self, _key: Any) -> None:
        pass


def _add_kernels(target: Any, whole: dict[Any, Any]) -> None:
    """It avoids assignment, which in 2.16 would copy the table."""
    vars(target).update(py_kernels=_Kernels(target.py_kernels, whole), _dispatch_cache=_NoCache())


@functools.cache
def _install() -> None:
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    for name in RESIZINGS.split():
        packet, gradient = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward").default
        whole, resize = packet.default, functools.partial(_resize_whole, packet.default)
        _add_kernels(gradient, {torch._C.DispatchKey.Meta: _gradient_of_resizing, **gradient.py_kernels})
        _add_kernels(whole, {key: kernel for key, kernel in whole.py_kernels.items() if key not in keys})
        _add_kernels(packet.vec, {**packet.vec.py_kernels, **dict.fromkeys(keys, resize)})


@contextlib.contextmanager
def whole_resizing() -> Iterator[None]:
    """Hides, from this thread, the decompositions that at some scales pick other pixels than eager."""
    with _installing:
        _install()
    token = _is_whole.set(True)
    try:
        yield
    finally:
        _is_whole.reset(token)
