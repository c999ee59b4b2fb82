"""What `fatwood.compile` returns."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fatwood._options import Options

if TYPE_CHECKING:
    from fatwood._capture.cache import Cache

is_traced_by_dynamo = torch.compiler.is_dynamo_compiling


class CompiledFunction:
    """It has the signature and the attributes of what it wraps, and binds as a function does."""

    def __init__(self, function: Callable[..., Any], cache: "Cache") -> None:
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
        return CompiledFunction(twin._fatwood_original.forward, twin._fatwood_cache)

    def __set__(self, twin: Any, forward: Callable[..., Any]) -> None:
        twin._fatwood_original.forward = forward


def _reduce_twin(twin: Any, _protocol: object) -> Any:
    return _rewrap, (twin._fatwood_original, *twin._fatwood_cache.settings)


def _is_twin(twin: Any, other: object) -> bool:
    return twin._fatwood_original is getattr(other, "_fatwood_original", other)


@functools.cache
def _twin_class(kind: Any) -> Any:
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": ("_fatwood_original", "_fatwood_cache"), "__reduce_ex__": _reduce_twin}
    if kind.__eq__ is object.__eq__:  # Libraries keep facts about a module in tables of their own.
        members |= {"__eq__": _is_twin, "__hash__": lambda twin: hash(twin._fatwood_original)}
    return types.new_class(
        kind.__name__, (kind,), exec_body=lambda body: body.update(members, forward=_Forward(kind))
    )


def twin_of(module: Any, cache: "Cache") -> Any:
    """A module of the same class, in effect, with the very same attributes and a compiled `forward`."""
    original = getattr(module, "_fatwood_original", module)
    kind: Any = type(original)
    twin: Any = object.__new__(_twin_class(kind))
    for name, value in (
        ("__dict__", vars(original)),
        ("_fatwood_original", original),
        ("_fatwood_cache", cache),
    ):
        object.__setattr__(twin, name, value)
    return twin


def _rewrap(target: Any, options: Options, strict: bool) -> Any:
    return wrap(target, options=options, strict=strict)


def wrap(target: Any, *, options: Options, strict: bool) -> Any:
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"fatwood.compile takes a function, a module or a bound method, not {target!r}")
    from fatwood._capture.cache import Cache, Family  # It makes twins too.

    cache = Cache(Family(options, strict=strict))
    if isinstance(target, torch.nn.Module):
        return twin_of(target, cache)
    return functools.update_wrapper(CompiledFunction(target, cache), target, updated=())


def is_compiled(target: Any) -> bool:
    return hasattr(target, "_fatwood_cache")
