"""How values are described to the compiler. The numbers match the enumerations of src/aten/trace.h."""

from enum import IntEnum
from typing import Any, Final, TypeAlias

import torch

from fatwood import _core

# None, bools, ints, floats, strings and lists stand for themselves. All else is a kind and a number.
Tagged: TypeAlias = tuple[int, int]
SIZE, DTYPE, TENSOR, OTHER, WRITTEN_TENSOR = 3, 6, 7, 9, 10

Size: TypeAlias = int | Tagged

# The type, the device, the sizes, the strides, the offset, and whether it stands for a Python number.
Meta: TypeAlias = tuple[int, int, list[Size], list[Size], Size, bool]

DTYPES: Final = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
DTYPE_NUMBERS: Final = {dtype: number for number, dtype in enumerate(DTYPES)}
DEVICES: Final = (torch.device("cpu"), *(torch.device("cuda", index) for index in range(64)))
DEVICE_NUMBERS: Final = {device: number for number, device in enumerate(DEVICES)}

OPAQUE: Final[Meta] = (len(DTYPES), 0, [], [], 0, False)
UNBOUNDED: Final = -(2**63)


class Route(IntEnum):
    NATIVE = 0
    HOST = 1
    LIBRARY = 2
    FALLBACK = 3


def number_meta(dtype: torch.dtype) -> Meta:
    return (DTYPE_NUMBERS[dtype], 0, [], [], 0, True)


class Spec:
    """What the compiler is told of a plain tensor, without its memory."""

    __slots__ = ("_offset", "_strides", "device", "dtype", "shape")

    def __init__(self, tensor: "torch.Tensor") -> None:
        self.dtype, self.device = tensor.dtype, tensor.device
        self.shape: tuple[Any, ...] = tuple(tensor.shape)
        self._strides: tuple[Any, ...] = tensor.stride()
        self._offset: Any = tensor.storage_offset()

    @classmethod
    def of(cls, dtype: torch.dtype, device: torch.device, length: Any) -> "Spec":
        """A flat tensor."""
        spec = cls.__new__(cls)
        spec.dtype, spec.device, spec.shape, spec._strides, spec._offset = dtype, device, (length,), (1,), 0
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
