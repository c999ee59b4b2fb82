"""How each class of object is guarded."""

import abc
import collections
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import logging
import operator
import pathlib
import re
import struct
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from fatwood._capture.watch.origins import package_of

MOST_ARRAY_BYTES = 1 << 16
WORD = struct.calcsize("P")


class Absent:
    """Stands for an attribute or a key that is not there."""


class Kind(enum.Enum):
    ATOM = enum.auto()  # Immutable, and compared by value.
    FIXED = enum.auto()  # Compared by identity, and taken not to change.
    TENSOR = enum.auto()
    TUPLE = enum.auto()
    LIST = enum.auto()
    DICT = enum.auto()
    OBJECT = enum.auto()  # All its state is in its attributes, or in what a reader gives.
    FUNCTION = enum.auto()
    MODULE = enum.auto()
    CLASS = enum.auto()
    NAMESPACE = enum.auto()  # The attributes of something, of which only those that code names matter.
    OPAQUE = enum.auto()  # It has state that cannot be seen.


ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, frozenset, numpy.generic, numpy.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath, re.Pattern),
    *(decimal.Decimal, datetime.date, datetime.timedelta),
)
FIXED = (
    *(enum.Enum, logging.Logger, dataclasses.Field, numpy.ufunc, types.CodeType, types.EllipsisType),
    *(types.NotImplementedType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(type(threading.Lock()), type(threading.RLock()), type(vars(collections.namedtuple("A", "b"))["b"])),
    *(type(vars(abc.ABC)["_abc_impl"]), struct.Struct),
)
MEMOIZED = type(functools.cache(abs))

# The classes written in C whose instances can be walked, and built again.
BASES: dict[type, Kind] = {
    object: Kind.OBJECT,
    types.SimpleNamespace: Kind.OBJECT,
    tuple: Kind.TUPLE,
    list: Kind.LIST,
    dict: Kind.DICT,
    collections.OrderedDict: Kind.DICT,
    collections.defaultdict: Kind.DICT,
}

# The state of other classes written in C: in attributes,
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    threading.local: ("__dict__",),
}
NATIVE_FIELDS = {"compiled_method": FIELDS[types.MethodType], "compiled_cell": FIELDS[types.CellType]}


def _array_contents(array: Any) -> object:
    is_readable = array.nbytes <= MOST_ARRAY_BYTES and not array.dtype.hasobject
    return (array.dtype, array.shape, array.tobytes()) if is_readable else iter(())


# or in what a function makes of them.
READERS: dict[type, Callable[[Any], object]] = {
    set: frozenset,
    bytearray: bytes,
    collections.deque: tuple,
    types.MappingProxyType: lambda mapping: tuple(mapping.items()),
    contextvars.ContextVar: operator.methodcaller("get", Absent),
    weakref.ref: operator.methodcaller("__call__"),
    numpy.ndarray: _array_contents,
}


@dataclasses.dataclass(frozen=True)
class Anatomy:
    kind: Kind
    base: type | None = None  # Of `BASES`, if an instance can be built again.
    fields: tuple[str, ...] = ()
    reader: Callable[[Any], object] | None = None
    has_dict: bool = False


def _slots(kind: type) -> tuple[str, ...]:
    members = (item for owner in kind.__mro__ if "__slots__" in vars(owner) for item in vars(owner).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _own_bytes(kind: type) -> int:
    return kind.__basicsize__ - WORD * ((kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0))


def is_native_function(kind: type) -> bool:
    """Whether Nuitka, Cython or the like made it, so that it runs without frames and names."""
    return kind is not types.FunctionType and isinstance(getattr(kind, "__globals__", None), FIXED)


def _dissect(kind: type) -> Anatomy:
    package = package_of(kind.__module__)
    has_dict = bool(kind.__dictoffset__)
    if issubclass(kind, torch.Tensor):
        return Anatomy(Kind.TENSOR, has_dict=True)
    if package == "fatwood":
        return Anatomy(Kind.OBJECT, fields=("__wrapped__",))
    if issubclass(kind, (*FIXED, MEMOIZED)) or kind is object or package in ("typing", "typing_extensions"):
        return Anatomy(Kind.FIXED)
    for group, found in ((ATOMS, Kind.ATOM), (types.ModuleType, Kind.MODULE), (type, Kind.CLASS)):
        if issubclass(kind, group):
            return Anatomy(found)
    if issubclass(kind, types.FunctionType | types.BuiltinFunctionType) or is_native_function(kind):
        return Anatomy(Kind.FUNCTION)
    for owner in kind.__mro__:
        if fields := FIELDS.get(owner) or NATIVE_FIELDS.get(owner.__name__):
            return Anatomy(Kind.OBJECT, fields=fields)
        if owner in READERS:
            return Anatomy(Kind.OBJECT, reader=READERS[owner])
    base = next(owner for owner in kind.__mro__ if owner in BASES)
    slots = _slots(kind)
    is_hidden = base is not tuple and _own_bytes(kind) > _own_bytes(base) + WORD * len(slots)
    is_machinery = is_hidden or hasattr(kind, "__enter__") or kind.__module__.startswith("torch._")
    if (package == "torch" and is_machinery and base is object) or (
        package == "numpy" and "__call__" in dir(kind)
    ):
        return Anatomy(Kind.FIXED)
    return Anatomy(Kind.OPAQUE) if is_hidden else Anatomy(BASES[base], base, slots, None, has_dict)


anatomy_of: Callable[[type], Anatomy] = functools.lru_cache(maxsize=4096)(_dissect)
