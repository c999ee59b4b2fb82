"""Adds "fatwood" to the closed list of backends that Accelerate, and so transformers' `Trainer`, accepts."""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

ENUM_MODULE = "accelerate.utils.dataclasses"
NAME = "FATWOOD"


def _extend(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends and NAME not in backends.__members__:
        member = str.__new__(backends, NAME)
        member._name_ = member._value_ = NAME
        type.__setattr__(backends, NAME, member)
        backends._member_map_[NAME] = backends._value2member_map_[NAME] = member


class _Finder:
    """Importing Accelerate would import PyTorch, so this waits until the user does."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == ENUM_MODULE else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
            return spec
        return None


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _extend(module)


def register() -> None:
    if ENUM_MODULE in sys.modules:
        _extend(sys.modules[ENUM_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
