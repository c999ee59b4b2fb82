"""Makes symbolic ints and floats give Python's results.

Dynamo's graph keeps Python's arithmetic, and a plan does the part that has floats in Python. But each number
also has a SymPy expression, which regroups floats and takes them to be finite. Dynamo guards on those
expressions, and merges the nodes whose expressions are equal. Where that could change a result, the frame
is traced again with constants in place of the symbols.
"""

import math
import operator
import sys
from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood import _pytorch
from fatwood._pytorch import dynamo
from fatwood._pytorch.values import LARGEST_INT, SYMBOLIC, hinted

SUMS = (operator.add, operator.sub, operator.iadd, operator.isub)
PRODUCTS = (operator.mul, operator.imul)
GROWING = (*PRODUCTS, operator.pow, operator.ipow, operator.lshift, operator.ilshift)
QUOTIENTS = (operator.floordiv, operator.ifloordiv)
REMAINDERS = (operator.mod, operator.imod)  # Those of floats cannot be traced at all.


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _expression(node: Node) -> Any:
    return _pytorch.expression(_value(node))


def _literals(node: Node) -> list[float]:
    return [abs(operand) for operand in node.args if isinstance(operand, int | float)]


def _is_power_of_two(operand: Any) -> bool:
    """Scaling by one rounds nothing."""
    return isinstance(operand, int | float) and math.frexp(operand)[0] == 0.5


def _is_misdivided(node: Node) -> bool:
    """Tracing takes `//` for the floor of a rounded quotient: 1.0 // 0.1 is then 10, where Python has 9."""
    if not isinstance(_value(node), torch.SymFloat):
        return False
    return node.target in REMAINDERS or (node.target in QUOTIENTS and not _is_power_of_two(node.args[1]))


def _is_regrouped(node: Node) -> bool:
    """Whether SymPy has made anything of a sum or a product of floats but that one operation."""
    if not isinstance(_value(node), torch.SymFloat) or node.target not in SUMS + PRODUCTS:
        return False
    expression, literals = _expression(node), _literals(node)
    if node.target in PRODUCTS and any(map(_is_power_of_two, literals)):
        return False
    is_alike = expression.is_Mul if node.target in PRODUCTS else expression.is_Add
    kept = [abs(float(operand)) for operand in expression.args if operand.is_Number]
    return not (is_alike and len(expression.args) == 2 and all(literal in kept for literal in literals))


def _misled_by_floats(live: list[Node], dropped: list[Node]) -> list[Node]:
    """The nodes whose expressions differ from Python's arithmetic, and have decided something."""

    def signature(node: Node) -> tuple[Any, ...]:
        return node.target, tuple(_literals(node)), _expression(node)

    repeated = set(map(signature, live))
    decided = [_expression(node) for node in dropped if signature(node) not in repeated]
    decided += dynamo.assumptions()
    return [
        node
        for node in live + dropped
        if _is_misdivided(node)
        or (_is_regrouped(node) and any(expression.has(_expression(node)) for expression in decided))
    ]


def _is_within(value: Any, bound: float) -> bool:
    """Asking adds a guard, so a value beyond the bound gets a graph of its own."""
    return hinted(value) is None or (-bound < hinted(value) < bound and bool(-bound < value < bound))


def unfaithful_symbols(graph: Graph) -> set[Any]:
    """Those that must be constants for Dynamo's graph to be the user's program. The others get guards."""
    live = [node for node in graph.nodes if isinstance(_value(node), SYMBOLIC)]
    dropped = [node for node in dynamo.dropped_nodes() if isinstance(_value(node), SYMBOLIC)]
    suspects = [value for value in dynamo.float_symbols() if not _is_within(value, sys.float_info.max)]
    suspects += [
        _value(node)
        for node in live
        if node.target in GROWING
        and isinstance(_value(node), torch.SymInt)
        and not _is_within(_value(node), LARGEST_INT)
    ]
    if _misled_by_floats(live, dropped):  # An expression may have lost the symbols that it came from.
        suspects += [_value(node) for node in live + dropped if isinstance(_value(node), torch.SymFloat)]
    known = (value for value in suspects if hinted(value) is not None)
    return {symbol for value in known for symbol in _pytorch.expression(value).free_symbols}
