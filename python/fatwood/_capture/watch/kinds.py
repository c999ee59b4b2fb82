"""How each class of object is guarded."""

import abc
import collections
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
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

from fatwood._capture.watch.origins import is_private_to_torch, package_of
from fatwood._core import id

MOST_ARRAY_BYTES = 1 << 16
WORD = struct.calcsize("P")
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # Flags of a class.


class Absent:
    """Stands for an attribute or a key that is not there."""


class Kind(enum.Enum):
    ATOM = enum.auto()  # Immutable, and compared by value.
    FIXED = enum.auto()  # Compared by identity.
    TENSOR = enum.auto()
    TUPLE = enum.auto()
    LIST = enum.auto()
    DICT = enum.auto()
    SET = enum.auto()
    OBJECT = enum.auto()  # All its state is in its attributes, or in what a reader gives.
    FUNCTION = enum.auto()
    MODULE = enum.auto()
    CLASS = enum.auto()
    NAMESPACE = enum.auto()  # The dict of an object's attributes, or of a module's or a class's.
    TABLE = enum.auto()  # A cache of Python's own. It may grow, and only some entries are guarded.
    OPAQUE = enum.auto()  # It has state that cannot be seen.


# Equal values of these may still differ, as in the sign of a zero, so their texts are compared.
COMPARED_BY_REPR = (complex, range, numpy.inexact, decimal.Decimal, datetime.date)
ATOMS = (
    *(
        type(None),
        bool,
        int,
        float,
        str,
        bytes,
        numpy.generic,
        numpy.dtype,
        datetime.timedelta,
        *COMPARED_BY_REPR,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath, re.Pattern),
)
# The class of pybind11's methods. No module names it, and a sample may have been replaced with a function.
INSTANCE_METHOD = next(kind for kind in object.__subclasses__() if kind.__name__ == "instancemethod")
FIXED = (
    *(dataclasses.Field, numpy.ufunc, types.CodeType, types.EllipsisType, types.NotImplementedType),
    *(types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(type(threading.Lock()), type(threading.RLock()), type(vars(collections.namedtuple("A", "b"))["b"])),
    *(type(vars(abc.ABC)["_abc_impl"]), struct.Struct, INSTANCE_METHOD),
)
FUNCTIONS = (
    *(types.FunctionType, types.BuiltinFunctionType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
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
    types.MethodWrapperType: ("__name__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    threading.local: ("__dict__",),
    collections.deque: ("maxlen",),
}
NATIVE_FIELDS = {"compiled_method": FIELDS[types.MethodType], "compiled_cell": FIELDS[types.CellType]}


def _array_contents(array: Any) -> object:
    is_readable = array.nbytes <= MOST_ARRAY_BYTES and not array.dtype.hasobject
    return (array.dtype, array.shape, array.strides, array.tobytes()) if is_readable else iter(())


def _mapping_contents(mapping: Any) -> object:
    return tuple(mapping.items())


# or in what a function makes of them.
READERS: dict[type, Callable[[Any], object]] = {
    bytearray: bytes,
    collections.deque: tuple,
    types.MappingProxyType: _mapping_contents,
    contextvars.ContextVar: operator.methodcaller("get", Absent),
    weakref.ref: weakref.ref.__call__,
    numpy.ndarray: _array_contents,
}

# If a native class has no special methods but these, only a call of a method can reach its state.
HARMLESS = frozenset(
    """
    __dict__ __doc__ __enter__ __exit__ __getattribute__ __init__ __module__ __new__ __repr__ __weakref__
    """.split()
)


@dataclasses.dataclass(frozen=True)
class Structure:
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


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE


def is_native_class(kind: type) -> bool:
    """Whether calling it runs native code other than `object`'s."""
    return isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) and kind is not object


def is_native_function(kind: type) -> bool:
    """Whether Nuitka, Cython or the like made it, so that it runs without frames and names."""
    return kind is not types.FunctionType and isinstance(getattr(kind, "__globals__", None), FIXED)


def _has_only_methods(kind: type) -> bool:
    natives = [vars(owner) for owner in kind.__mro__ if is_native_class(owner)]
    return bool(natives) and all(
        name in HARMLESS or (isinstance(member, types.MethodDescriptorType) and not name.startswith("__"))
        for members in natives
        for name, member in members.items()
    )


def _find_structure(kind: type) -> Structure:
    package = package_of(kind.__module__)
    has_dict, slots = bool(kind.__dictoffset__), _slots(kind)
    if issubclass(kind, torch.Tensor):
        return Structure(Kind.TENSOR, has_dict=True)
    if package == "fatwood":  # Only a wrapper has state of the user's.
        is_wrapper = hasattr(kind, "__get__")
        return (
            Structure(Kind.OBJECT, object, (*slots, "__wrapped__"), None, True)
            if is_wrapper
            else Structure(Kind.FIXED)
        )
    if issubclass(kind, enum.Enum):
        return Structure(Kind.FIXED, has_dict=True)
    if issubclass(kind, logging.Logger):
        return Structure(Kind.FIXED, has_dict=True)
    if kind is itertools.count:  # A plan can repeat `next` of one, and any other use is refused.
        return Structure(Kind.FIXED)
    if issubclass(kind, (*FIXED, MEMOIZED)) or kind is object or package in ("typing", "typing_extensions"):
        return Structure(Kind.FIXED)
    if issubclass(kind, numpy.void):  # It is a view of an array.
        return Structure(Kind.OBJECT, reader=_array_contents)
    if issubclass(kind, ATOMS):
        if not is_mutable_class(kind) or package in ("pathlib", "torch"):
            return Structure(Kind.ATOM)
        plain: Any = next(base for base in kind.__mro__ if base in ATOMS)
        return Structure(Kind.OBJECT, None, slots, plain.__repr__, has_dict)
    for group, found in ((types.ModuleType, Kind.MODULE), (type, Kind.CLASS)):
        if issubclass(kind, group):
            return Structure(found)
    if issubclass(kind, FUNCTIONS) or is_native_function(kind):
        return Structure(Kind.FUNCTION)
    if issubclass(kind, set | frozenset):
        return Structure(Kind.SET, fields=slots, has_dict=has_dict)
    for owner in kind.__mro__:
        fields = FIELDS.get(owner) or NATIVE_FIELDS.get(owner.__name__, ())
        if fields or owner in READERS:
            has_dict = (
                has_dict
                and "__dict__" not in fields
                and (is_mutable_class(kind) or kind is functools.partial)
            )
            return Structure(Kind.OBJECT, None, fields + slots, READERS.get(owner), has_dict)
    base = next(owner for owner in kind.__mro__ if owner in BASES)
    is_hidden = base is not tuple and _own_bytes(kind) > _own_bytes(base) + WORD * len(slots)
    # PyTorch makes classes for the user's modules too, as `fully_shard` does.
    is_private = is_private_to_torch(kind.__module__) and not issubclass(kind, torch.nn.Module)
    is_machinery = package == "torch" and base is object and (is_hidden or is_private)
    if is_machinery or (package == "numpy" and "__call__" in dir(kind)):
        return Structure(Kind.FIXED)
    if is_hidden:
        return Structure(Kind.FIXED if _has_only_methods(kind) else Kind.OPAQUE, has_dict=has_dict)
    factory = ("default_factory",) if base is collections.defaultdict else ()
    return Structure(BASES[base], base, slots + factory, None, has_dict)


# By the identity of the class, which must be free to die: a parametrized module's class holds the module.
_structures: dict[int, tuple[Structure, object]] = {}


def structure_of(kind: type) -> Structure:
    if not (known := _structures.get(key := id(kind))):
        known = _structures[key] = (
            _find_structure(kind),
            weakref.ref(kind, lambda _: _structures.pop(key, None)),
        )
    return known[0]
