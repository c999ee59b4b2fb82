"""The few parts of PyTorch's and Python's own state that go unguarded, and why each may."""

import io
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from fatwood._capture.watch.kinds import Absent, Kind, structure_of
from fatwood._capture.watch.nodes import CONTAINERS, Node
from fatwood._capture.watch.origins import is_library, is_private_to_torch, module_of
from fatwood._core import id
from fatwood._pytorch import eager

OF_IMPORTS = frozenset(
    "__builtins__ __compiled__ __loader__ __package__ __path__ __spec__ __warningregistry__".split()
)

# By the identity of a class or a module. The first only makes sure that no two hooks have one key. `scope.py`
# replaces the second for a while, and adds the other functions for which it does so.
unguarded_members = {(id(RemovableHandle), "next_id"), (id(torch.nn.Module), eager.MODULE_CALL)}

# By its identity, each library's cell whose function `scope.py` replaces for a while, with that function.
unguarded_cells: dict[int, tuple[types.CellType, Any]] = {}

# For a function whose code names something that no guard can check, by its module and its name. Given the
# frame of a call, each gives the only attributes that this call reads, or None if it may read any.
known_branches: dict[tuple[str, str], Callable[[types.FrameType], list[str] | None]] = {}


def is_bookkeeping(namespace: Node, name: str) -> bool:
    if namespace.owner is types.ModuleType:
        module = sys.modules.get(module_of(namespace.before))
        return name in OF_IMPORTS or (id(module), name) in unguarded_members
    if namespace.owner is None:  # A logger notes which levels are on, and those have guards of their own.
        return (
            name == "_cache"
            and namespace.parent is not None
            and issubclass(namespace.parent.type, logging.Logger)
        )
    return (id(namespace.owner), name) in unguarded_members


def owns_namespace(namespace: Node) -> bool:
    if namespace.owner is None:
        function = namespace.parent and namespace.parent.value
        return (
            type(function) is types.FunctionType
            and is_library(function.__globals__)
            and "__wrapped__" not in namespace.before
        )
    return (
        is_library(namespace.before) if namespace.owner is types.ModuleType else owns_class(namespace.owner)
    )


def owns_class(kind: type) -> bool:
    return is_library(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def is_global_generator(value: Any) -> bool:
    return "numpy.random" in sys.modules and value is sys.modules["numpy.random"].rand.__self__


def is_output_stream(value: Any) -> bool:
    """Only a call of a method does anything with one, and that is seen."""
    is_standard = value is sys.stdout or value is sys.stderr
    return is_standard or (isinstance(value, io.IOBase) and (value.closed or not value.readable()))


def is_machinery(namespace: dict[str, Any], name: str, value: Any) -> bool:
    """A library has many attributes, and some would bring in much that cannot be guarded for a name alone."""
    is_vast = value is sys.modules or (isinstance(value, type) and owns_class(value))
    return is_library(namespace) and (is_vast or is_left_to_library(namespace, name, value))


def is_left_to_library(namespace: dict[str, Any], name: str, value: Any) -> bool:
    """PyTorch gains some modules and operators when they are asked for, and its private registries grow."""
    if value is Absent:
        return is_library(namespace) and (
            name in namespace.get(eager.LAZY_MODULES, ()) or module_of(namespace).startswith("torch.ops")
        )
    is_a_registry = structure_of(type(value)).kind in (*CONTAINERS, Kind.OBJECT, Kind.OPAQUE)
    return is_a_registry and is_private_to_torch(module_of(namespace))
