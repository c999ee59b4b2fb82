"""What `fatwood.compile` returns. Pickles name `_rewrap` and this file, so neither may move."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture.cache import Cache, Family
from fatwood._options import Options

TWIN_SLOTS = ("_fatwood_original", "_fatwood_cache")

is_traced_by_dynamo = torch.compiler.is_dynamo_compiling


class CompiledFunction:
    """It has the signature and the attributes of what it wraps, and binds as a function does."""

    __slots__ = ("__dict__", "__weakref__", "_fatwood_cache")

    def __init__(self, function: Callable[..., Any], cache: Cache) -> None:
        self.__wrapped__, self._fatwood_cache = function, cache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced_by_dynamo():
            return self.__wrapped__(*args, **kwargs)
        return self._fatwood_cache.call(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        binds = instance is not None and not hasattr(self.__wrapped__, "__self__")
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, _protocol: object) -> Any:
        """A decorated function is found by its name. A copy of anything else starts with no recordings."""
        home = getattr(self.__wrapped__, "__globals__", {})
        if (
            isinstance(self.__wrapped__, types.FunctionType)
            and home.get(self.__wrapped__.__qualname__) is self
        ):
            return self.__wrapped__.__qualname__
        return _rewrap, (self.__wrapped__, *self._fatwood_cache.settings)


class _Forward:
    """Takes precedence over a `forward` among the attributes, which a twin shares with its original."""

    def __init__(self, kind: Any) -> None:
        self.__wrapped__ = kind.forward

    def __get__(self, twin: Any, _owner: type | None = None) -> Any:
        if twin is None:
            return self.__wrapped__
        _follow_class(twin)
        return CompiledFunction(twin._fatwood_original.forward, twin._fatwood_cache)

    def __set__(self, twin: Any, forward: Callable[..., Any]) -> None:
        twin._fatwood_original.forward = forward


class _Twin(torch.nn.Module):
    """The last base of every twin's class. All are then laid out alike, so a twin can change its class."""

    __slots__ = TWIN_SLOTS


def _follow_class(twin: Any) -> bool:
    """Lazy modules and parametrizations change a module's class. Returns whether that had happened."""
    kind = type(twin._fatwood_original)
    is_stale = type(twin).__bases__[0] is not kind and type(twin).__bases__ != (_Twin,)
    if is_stale:
        vars(object)["__class__"].__set__(twin, _twin_class(kind))
    return is_stale


def _set_class(twin: Any, kind: type) -> None:
    twin._fatwood_original.__class__ = kind
    _follow_class(twin)


def _missing_attribute(twin: Any, name: str) -> Any:
    if name not in TWIN_SLOTS and _follow_class(twin):
        return getattr(twin, name)
    return super(type(twin), twin).__getattr__(name)


def _reduce_twin(twin: Any, _protocol: object) -> Any:
    return _rewrap, (twin._fatwood_original, *twin._fatwood_cache.settings)


def _is_twin(twin: Any, other: object) -> bool:
    return twin._fatwood_original is getattr(other, "_fatwood_original", other)


# By the identity of the original's class, which may hold the module and so must be free to die.
_twin_classes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _twin_class(kind: Any) -> Any:
    if known := _twin_classes.get(id(kind)):
        return known
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": _reduce_twin, "__getattr__": _missing_attribute, "forward": _Forward(kind)}
    members["__class__"] = property(lambda twin: type(twin._fatwood_original), _set_class)
    if kind.__eq__ is object.__eq__:  # Libraries keep facts about a module in tables of their own.
        members |= {"__eq__": _is_twin, "__hash__": lambda twin: hash(twin._fatwood_original)}
    has_slots = kind.__basicsize__ > torch.nn.Module.__basicsize__  # Only one base may bring any.
    members["__slots__"] = TWIN_SLOTS if has_slots else ()
    bases = (kind,) if has_slots else (_Twin,) if kind is torch.nn.Module else (kind, _Twin)
    made = _twin_classes[id(kind)] = types.new_class(
        kind.__name__, bases, exec_body=lambda body: body.update(members)
    )
    return made


def twin_of(module: Any, cache: Cache) -> Any:
    """A module of the same class, in effect, with the very same attributes and a compiled `forward`."""
    original = getattr(module, "_fatwood_original", module)
    twin: Any = object.__new__(_twin_class(type(original)))
    for name, value in zip(("__dict__", *TWIN_SLOTS), (vars(original), original, cache), strict=True):
        object.__setattr__(twin, name, value)
    return twin


def _rewrap(target: Any, options: Options, strict: bool) -> Any:
    return wrap(target, options=options, strict=strict)


def wrap(target: Any, *, options: Options, strict: bool) -> Any:
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"fatwood.compile takes a function, a module or a bound method, not {target!r}")
    cache = Cache(Family(options, twin_of, strict=strict))
    if isinstance(target, torch.nn.Module):
        return twin_of(target, cache)
    return functools.update_wrapper(CompiledFunction(target, cache), target, updated=())


def is_compiled(target: Any) -> bool:
    return hasattr(target, "_fatwood_cache")
