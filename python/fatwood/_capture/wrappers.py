"""What `fatwood.compile` returns: a wrapped function, or a proxy that shares a module's attributes.

Pickles name `_rewrap` and this file, so neither may move.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture import scope
from fatwood._capture.cache import Cache, CacheGroup
from fatwood._options import Options

PROXY_SLOTS = ("_fatwood_original", "_fatwood_cache")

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
        namespace = getattr(self.__wrapped__, "__globals__", {})
        if (
            isinstance(self.__wrapped__, types.FunctionType)
            and namespace.get(self.__wrapped__.__qualname__) is self
        ):
            return self.__wrapped__.__qualname__
        return _rewrap, (self.__wrapped__, *self._fatwood_cache.settings)


class _Forward:
    """Takes precedence over a `forward` among the attributes, which a proxy shares with its original."""

    def __init__(self, kind: Any) -> None:
        self.__wrapped__ = kind.forward

    def __get__(self, proxy: Any, _owner: type | None = None) -> Any:
        if proxy is None:
            return self.__wrapped__
        _follow_class(proxy)
        return CompiledFunction(proxy._fatwood_original.forward, proxy._fatwood_cache)

    def __set__(self, proxy: Any, forward: Callable[..., Any]) -> None:
        proxy._fatwood_original.forward = forward


class _Generate:
    """A library's decoding loop is compiled as a whole. Any other method runs on the proxy, as Python."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, proxy: Any, _owner: type | None = None) -> Any:
        if proxy is None:
            return self._kind.generate
        method = proxy._fatwood_original.generate
        if scope.starts_a_loop(method):
            return CompiledFunction(method, proxy._fatwood_cache)
        return super(type(proxy), proxy).generate  # type: ignore[misc]


class _Proxy(torch.nn.Module):
    """The last base of every proxy's class. All are then laid out alike, so a proxy can change its class."""

    __slots__ = PROXY_SLOTS


def _follow_class(proxy: Any) -> bool:
    """Lazy modules and parametrizations change a module's class. Returns whether that had happened."""
    kind = type(proxy._fatwood_original)
    is_stale = type(proxy).__bases__[0] is not kind and type(proxy).__bases__ != (_Proxy,)
    if is_stale:
        vars(object)["__class__"].__set__(proxy, _proxy_class(kind))
    return is_stale


def _set_class(proxy: Any, kind: type) -> None:
    proxy._fatwood_original.__class__ = kind
    _follow_class(proxy)


def _missing_attribute(proxy: Any, name: str) -> Any:
    if name not in PROXY_SLOTS and _follow_class(proxy):
        return getattr(proxy, name)
    return super(type(proxy), proxy).__getattr__(name)


def _reduce_proxy(proxy: Any, _protocol: object) -> Any:
    return _rewrap, (proxy._fatwood_original, *proxy._fatwood_cache.settings)


def _is_proxy_of(proxy: Any, other: object) -> bool:
    return proxy._fatwood_original is getattr(other, "_fatwood_original", other)


# By the identity of the original's class, which may hold the module and so must be free to die.
_proxy_classes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _proxy_class(kind: Any) -> Any:
    if known := _proxy_classes.get(id(kind)):
        return known
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": _reduce_proxy, "__getattr__": _missing_attribute, "forward": _Forward(kind)}
    members["__class__"] = property(lambda proxy: type(proxy._fatwood_original), _set_class)
    if hasattr(kind, "generate"):
        members["generate"] = _Generate(kind)
    if kind.__eq__ is object.__eq__:  # Libraries keep facts about a module in tables of their own.
        members |= {"__eq__": _is_proxy_of, "__hash__": lambda proxy: hash(proxy._fatwood_original)}
    has_slots = kind.__basicsize__ > torch.nn.Module.__basicsize__  # Only one base may bring any.
    members["__slots__"] = PROXY_SLOTS if has_slots else ()
    bases = (kind,) if has_slots else (_Proxy,) if kind is torch.nn.Module else (kind, _Proxy)
    made = _proxy_classes[id(kind)] = types.new_class(
        kind.__name__, bases, exec_body=lambda body: body.update(members)
    )
    return made


def proxy_of(module: Any, cache: Cache) -> Any:
    """A module of the same class, in effect, with the very same attributes and a compiled `forward`."""
    original = getattr(module, "_fatwood_original", module)
    proxy: Any = object.__new__(_proxy_class(type(original)))
    for name, value in zip(("__dict__", *PROXY_SLOTS), (vars(original), original, cache), strict=True):
        object.__setattr__(proxy, name, value)
    return proxy


def _rewrap(target: Any, options: Options, strict: bool) -> Any:
    return wrap(target, options=options, strict=strict)


def wrap(target: Any, *, options: Options, strict: bool) -> Any:
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"fatwood.compile takes a function, a module or a bound method, not {target!r}")
    cache = Cache(CacheGroup(options, proxy_of, strict=strict))
    if isinstance(target, torch.nn.Module):
        return proxy_of(target, cache)
    return functools.update_wrapper(CompiledFunction(target, cache), target, updated=())


def is_compiled(target: Any) -> bool:
    return hasattr(target, "_fatwood_cache")
