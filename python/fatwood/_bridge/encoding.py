"""How sizes, tensors and arguments are described to the compiler. src/python/trace.c reads them."""

from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import torch

from fatwood import _core

# None, bools, ints, floats, strings and lists stand for themselves. All else is a `_core.Tag` and a number.
Tagged: TypeAlias = tuple[int, int]
Size: TypeAlias = int | Tagged

DTYPES: Final[tuple[torch.dtype, ...]] = tuple(getattr(torch, name) for name in _core.DTYPE_NAMES)
DTYPE_NUMBERS: Final = {dtype: number for number, dtype in enumerate(DTYPES)}
DEVICES: Final = tuple(map(torch.device, _core.DEVICE_NAMES))
DEVICE_NUMBERS: Final = {device: number for number, device in enumerate(DEVICES)}


@dataclass(slots=True)
class Meta:
    """A tensor's type, device and layout."""

    dtype: int
    device: int
    sizes: list[Size]
    strides: list[Size]
    offset: Size = 0
    is_number: bool = False  # It stands for a Python number.
    is_complex: bool = False  # These two are as in pairs.py.
    is_conjugate: bool = False


OPAQUE: Final = Meta(_core.OPAQUE_DTYPE, _core.CPU_DEVICE, [], [])


def number_meta(dtype: torch.dtype) -> Meta:
    return Meta(DTYPE_NUMBERS[dtype], _core.CPU_DEVICE, [], [], is_number=True)


class Spec:
    """What the compiler is told of a plain tensor, without its memory."""

    __slots__ = ("_offset", "_strides", "device", "dtype", "shape")

    def __init__(self, tensor: "torch.Tensor") -> None:
        self.dtype, self.device = tensor.dtype, tensor.device
        self.shape: tuple[Any, ...] = tuple(tensor.shape)
        self._strides: tuple[Any, ...] = tensor.stride()
        self._offset: Any = tensor.storage_offset()

    @classmethod
    def of(cls, dtype: torch.dtype, device: torch.device, length: Any = None) -> "Spec":
        """A flat tensor, or one with no dimensions."""
        spec = cls.__new__(cls)
        spec.dtype, spec.device, spec._offset = dtype, device, 0
        spec.shape, spec._strides = ((), ()) if length is None else ((length,), (1,))
        return spec

    @classmethod
    def with_layout(
        cls, dtype: torch.dtype, device: torch.device, shape: Any, strides: Any, offset: Any
    ) -> "Spec":
        spec = cls.of(dtype, device)
        spec.shape, spec._strides, spec._offset = shape, strides, offset
        return spec

    def split(self, dtype: torch.dtype, count: int) -> "Spec":
        """The same memory, with a last dimension for the `count` parts of each element."""
        spec = Spec.of(dtype, self.device)
        spec.shape, spec._offset = (*self.shape, count), self._offset * count
        spec._strides = (*(stride * count for stride in self._strides), 1)
        return spec

    def stride(self) -> tuple[Any, ...]:
        return self._strides

    def storage_offset(self) -> Any:
        return self._offset

    def move(self, elements: int) -> None:
        self._offset += elements


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose elements are just what its memory holds."""
    return isinstance(value, Spec) or (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPE_NUMBERS
        and value.device in DEVICE_NUMBERS
        and value.layout == torch.strided
        and value.dim() <= _core.MAX_RANK
        and not value.is_neg()
        and not value.is_nested
    )
