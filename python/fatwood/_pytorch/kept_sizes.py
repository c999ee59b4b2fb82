"""Symbolic sizes as plain data, and back as just enough of one for `_bridge/sizes.py`.

PyTorch's own need a `ShapeEnv`, and the first symbol in one makes SymPy import much more of itself.
"""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from fatwood import _pytorch

FUNCTIONS = {
    **{name: getattr(sympy, name) for name in ("Add", "Max", "Min", "Mul", "Pow")},
    **{name: getattr(functions, name) for name in ("CleanDiv", "FloorDiv", "Mod")},
    **{name: getattr(functions, name) for name in ("Max", "Min", "PythonMod") if hasattr(functions, name)},
}


@dataclass
class _Node:
    expr: Any
    hint: int
    lower: int | None


def to_tree(size: torch.SymInt) -> Any:
    """Raises `KeyError` for a function that has no such form."""
    return _tree_of(
        _pytorch.expression(size), _pytorch.simpler_sizes(size) or {}
    ), *_pytorch.example_and_bound(size)


def _tree_of(expression: Any, simpler: dict[Any, Any]) -> Any:
    if expression in simpler:
        return _tree_of(simpler[expression], simpler)
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return "Symbol", expression.name, expression.is_positive, expression.is_nonnegative
    return FUNCTIONS[type(expression).__name__].__name__, *(
        _tree_of(part, simpler) for part in expression.args
    )


def to_size(tree: Any, hint: int, lower: int | None) -> torch.SymInt:
    return torch.SymInt(_Node(_expression_of(tree), hint, lower))  # type: ignore[arg-type]


def _expression_of(tree: Any) -> Any:
    if type(tree) is int:
        return sympy.Integer(tree)
    kind, *parts = tree
    if kind == "Symbol":
        signs = zip(("positive", "nonnegative"), parts[1:], strict=True)
        return sympy.Symbol(parts[0], integer=True, **{sign: True for sign, holds in signs if holds})
    return FUNCTIONS[kind](*map(_expression_of, parts), evaluate=False)
