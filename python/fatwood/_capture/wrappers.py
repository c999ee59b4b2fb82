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
from fatwood._capture.watch.origins import package_of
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


class CompiledMethod(CompiledFunction):
    """A scheduler takes the `__func__` of an optimizer's step and binds it again. That must stay compiled."""

    __slots__ = ()

    @property
    def __func__(self) -> Callable[..., Any]:
        function, cache = self.__wrapped__.__func__, self._fatwood_cache  # type: ignore[attr-defined]

        @functools.wraps(function)
        def unbound(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return CompiledFunction(types.MethodType(function, owner), cache)(*args, **kwargs)

        return unbound


class _Forward:
    """Takes precedence over a `forward` among the attributes, which a proxy shares with its original."""

    def __init__(self, kind: Any) -> None:
        self.__wrapped__ = kind.forward

    def __get__(self, proxy: Any, _owner: type | None = None) -> Any:
        if proxy is None:
            return self.__wrapped__
        _follow_class(proxy)
        forward = proxy._fatwood_original.forward
        if scope.thread.may_compile and scope.has_moving_hook(proxy):
            return functools.update_wrapper(functools.partial(forward.func, proxy), forward)
        return CompiledFunction(forward, proxy._fatwood_cache)

    def __set__(self, proxy: Any, forward: Callable[..., Any]) -> None:
        proxy._fatwood_original.forward = _unwrapped(proxy, forward)


class _HookedForward:
    """What Accelerate's hook calls once it has moved the weights."""

    def __get__(self, proxy: Any, _owner: type | None = None) -> Any:
        forward = getattr(getattr(proxy, "_fatwood_original", None), scope.HOOKED_FORWARD)
        return CompiledFunction(forward, proxy._fatwood_cache)

    def __set__(self, proxy: Any, forward: Callable[..., Any]) -> None:
        setattr(proxy._fatwood_original, scope.HOOKED_FORWARD, _unwrapped(proxy, forward))

    def __delete__(self, proxy: Any) -> None:
        delattr(proxy._fatwood_original, scope.HOOKED_FORWARD)


def _unwrapped(proxy: Any, forward: Any) -> Any:
    """Libraries put back the `forward` that they have read, and its wrappers must not pile up."""
    is_own = type(forward) is CompiledFunction and forward._fatwood_cache is proxy._fatwood_cache
    return forward.__wrapped__ if is_own else forward


def _entry(name: str, function: types.FunctionType) -> Callable[..., Any]:
    """A method that runs as Python, with each module that it calls compiled.

    It is not recorded whole, since it may as well be a loop, or load weights, as be a second `forward`.
    """

    @functools.wraps(function)
    def enter(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced_by_dynamo() or not is_compiled(proxy):
            return function(proxy, *args, **kwargs)
        method = getattr(super(type(proxy), proxy), name)
        return proxy._fatwood_cache.call_by_module(method, args, kwargs)

    return enter


def _entries(kind: type) -> dict[str, Any]:
    """For the public methods that a class adds to PyTorch's."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {
        name: _entry(name, member)
        for name, member in members.items()
        if type(member) is types.FunctionType and package_of(member.__module__) != "torch"
        if not name.startswith("_") and not hasattr(torch.nn.Module, name)
    }


class _Generate:
    """A library's decoding loop is compiled as a whole. Any other `generate` is an ordinary entry."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, proxy: Any, _owner: type | None = None) -> Any:
        if proxy is None:
            return self._kind.generate
        method = proxy._fatwood_original.generate
        if scope.starts_a_loop(method):
            return CompiledFunction(method, proxy._fatwood_cache)
        return _as_entry(proxy, super(type(proxy), proxy).generate)  # type: ignore[misc]


def _as_entry(proxy: Any, found: Any) -> Any:
    """For a method that is only found when it is asked for, as PEFT's models find those of their base."""
    if type(found) is not types.MethodType or not isinstance(found.__self__, torch.nn.Module):
        return found

    @functools.wraps(found.__func__)
    def enter(_module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return proxy._fatwood_cache.call_by_module(found, args, kwargs)

    return types.MethodType(enter, found.__self__) if scope.thread.may_compile else found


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
    found = super(type(proxy), proxy).__getattr__(name)
    return found if name.startswith("_") or is_traced_by_dynamo() else _as_entry(proxy, found)


def _reduce_proxy(proxy: Any, _protocol: object) -> Any:
    return _rewrap, (proxy._fatwood_original, *proxy._fatwood_cache.settings)


def _is_proxy_of(proxy: Any, other: object) -> bool:
    return proxy._fatwood_original is getattr(other, "_fatwood_original", other)


# By the identity of the original's class, which may hold the module and so must be free to die.
_proxy_classes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _members_for_module(kind: Any) -> dict[str, Any]:
    members = _entries(kind) | {"__getattr__": _missing_attribute, "forward": _Forward(kind)}
    members[scope.HOOKED_FORWARD] = _HookedForward()
    return members | {"generate": _Generate(kind)} if hasattr(kind, "generate") else members


def _proxy_class(kind: Any) -> Any:
    if known := _proxy_classes.get(id(kind)):
        return known
    is_module = issubclass(kind, torch.nn.Module)
    members: dict[str, Any] = (
        _members_for_module(kind) if is_module else {"__call__": _entry("__call__", kind.__call__)}
    )
    members |= {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = _reduce_proxy
    members["__class__"] = property(lambda proxy: type(proxy._fatwood_original), _set_class)
    if kind.__eq__ is object.__eq__:  # Libraries keep facts about a module in tables of their own.
        members |= {"__eq__": _is_proxy_of, "__hash__": lambda proxy: hash(proxy._fatwood_original)}
    # Only one base may bring slots.
    has_slots = not is_module or kind.__basicsize__ > torch.nn.Module.__basicsize__
    members["__slots__"] = PROXY_SLOTS if has_slots else ()
    bases = (kind,) if has_slots else (_Proxy,) if kind is torch.nn.Module else (kind, _Proxy)
    made = _proxy_classes[id(kind)] = types.new_class(
        kind.__name__, bases, exec_body=lambda body: body.update(members)
    )
    return made


def proxy_of(module: Any, cache: Cache) -> Any:
    """A module or a pipeline of the same class, in effect, with the very same attributes, but compiled."""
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
    if isinstance(target, torch.nn.Module) or scope.is_a_pipeline(target):
        return proxy_of(target, cache)
    kind = CompiledMethod if type(target) is types.MethodType else CompiledFunction
    return functools.update_wrapper(kind(target, cache), target, updated=())


def is_compiled(target: Any) -> bool:
    return hasattr(target, "_fatwood_cache")
