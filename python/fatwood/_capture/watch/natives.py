"""The table of native functions. A recording cannot see into one, so any that is not listed is an effect."""

import decimal
import enum
import os
import types
from collections.abc import Callable
from typing import Any

import numpy

from fatwood._capture.watch.origins import package_of
from fatwood._pytorch import natives as of_torch


class Behavior(enum.Enum):
    PURE = enum.auto()  # It depends on its arguments alone, and changes nothing else.
    SETTING = enum.auto()  # It reads a setting, so its result becomes a guard.
    SWITCH = enum.auto()  # It changes a setting that only steers which operators run. It must be put back.
    EFFECT = enum.auto()


# Each function and class of these is pure, and so is each method of those classes, but for `IMPURE`.
PURE_MODULES = frozenset(
    """
    _abc _bisect _blake2 _codecs _collections _contextvars _functools _hashlib _heapq _json _md5 _operator
    _sha1 _sha2 _sha256 _sre _statistics _string _struct _typing _weakref array binascii builtins cmath
    collections datetime decimal functools itertools math numpy operator re types typing unicodedata weakref
    zlib
    """.split()
)
IMPURE = frozenset(
    """
    _abc._abc_register builtins.__subclasses__ builtins.breakpoint builtins.exec
    builtins.globals builtins.input builtins.print datetime.astimezone datetime.fromtimestamp datetime.now
    datetime.timestamp datetime.today datetime.utcnow decimal.getcontext decimal.localcontext
    decimal.setcontext functools.cache_clear functools.cache_info numpy.datetime64 numpy.dump numpy.fromfile
    numpy.tofile numpy._load_from_filelike
    """.split()
)
PURE = frozenset(
    f"""
    _thread.RLock _thread._local _thread.allocate_lock _thread.lock _warnings._acquire_lock
    _warnings._filters_mutated _warnings._release_lock _warnings.warn {os.name}.fspath sys.audit
    sys.getsizeof sys.intern sys.is_finalizing
    """.split()
)
SETTINGS = frozenset(
    [
        "_thread.get_ident",
        "_thread.get_native_id",
        f"{os.name}.getpid",
        "sys.exc_info",
        "sys.exception",
        "sys.getrecursionlimit",
    ]
)

BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType)


def _decimal_context() -> tuple[Any, ...]:
    context = decimal.getcontext()
    return (
        context.prec,
        context.rounding,
        context.Emin,
        context.Emax,
        context.clamp,
        tuple(context.traps.values()),
    )


# Arithmetic on these classes reads a setting, with no call that could be seen.
CONTEXTS: dict[type, Callable[[], object]] = {
    decimal.Decimal: _decimal_context,
    **dict.fromkeys((numpy.generic, numpy.ndarray, numpy.ufunc), numpy.geterr),
}
WITH_CONTEXT = tuple(CONTEXTS)


def owner_of(native: Any) -> Any:
    """The object that it is a method of, or None. pybind11 binds its functions to records of its own."""
    owner = getattr(native, "__self__", None)
    is_record = "pybind11" in type(owner).__name__ or type(owner).__name__ == "PyCapsule"
    return (
        None if isinstance(owner, types.ModuleType) or (is_record and not isinstance(owner, type)) else owner
    )


def definer_of(native: Any) -> type | None:
    """The class written in C that a method comes from."""
    if (owner := owner_of(native)) is None:
        return getattr(native, "__objclass__", None)
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    found = (vars(kind).get(native.__name__) for kind in kinds)
    return next((getattr(item, "__objclass__", None) for item in found if isinstance(item, BUILTINS)), None)


def name_of(native: Any) -> tuple[str, str]:
    """Its module and its own name."""
    definer = None if isinstance(native, type) else definer_of(native)
    module = definer.__module__ if definer else getattr(native, "__module__", None)
    if module is None:  # A static method knows only the name of its class.
        module = "torch" if of_torch.is_static_method(native) else "builtins"
    return module, native.__name__


def behavior_of(native: Any) -> Behavior:
    """Of a function, a method or a class."""
    module, name = name_of(native)
    package = package_of(module)
    if package == "torch":
        return Behavior.PURE if isinstance(native, type) else _behavior_in_torch(native, module, name)
    if f"{package}.{name}" in SETTINGS:
        return Behavior.SETTING
    is_listed = package in PURE_MODULES and not module.startswith("numpy.random")
    is_pure = f"{package}.{name}" in PURE or (is_listed and f"{package}.{name}" not in IMPURE)
    return Behavior.PURE if is_pure else Behavior.EFFECT


def _behavior_in_torch(native: Any, module: str, name: str) -> Behavior:
    if of_torch.is_pure(native, module, definer_of(native)):
        return Behavior.PURE
    if name in of_torch.SWITCHES:
        return Behavior.SWITCH
    return Behavior.SETTING if of_torch.GETTER.match(name) else Behavior.EFFECT
