"""PyTorch's symbolic sizes, as expressions of the compiler.

PyTorch holds a size as a SymPy expression. This builds the same expression in the extension's algebra, part
by part. An input's size that cannot be built from known symbols becomes a new symbol, which each run reads
from that input.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICE_NUMBERS, DTYPE_NUMBERS, Meta, Size, Spec

HINT_FOR_UNKNOWN = 64
FOLDS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}
DIVISIONS = {"FloorDiv": "div", "CleanDiv": "div", "Mod": "mod", "PythonMod": "mod"}


class UnknownSizeError(Exception):
    """A size has a symbol that nothing has bound, or a function that the compiler lacks."""


class Sizes:
    def __init__(self, session: "_core.Session", *, allows_one: bool = False) -> None:
        """With `allows_one`, a size that varies may be 1, for which PyTorch would otherwise trace anew."""
        self._allows_one = allows_one
        self._session = session
        self._known: dict[Any, Size] = {}
        self._simpler: dict[Any, Any] | None = None  # What the guards say of divisions and the like.
        self.examples: list[torch.SymInt] = []  # One for each symbol.

    def convert(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        if self._simpler is None:
            self._simpler = _pytorch.simpler_sizes(value)
        return self.of_expression(_pytorch.expression(value))

    def bind(self, value: int | torch.SymInt, *, is_extent: bool) -> Size:
        """As `convert`, but what cannot be expressed becomes a symbol, read where it next appears."""
        try:
            return self.convert(value)
        except UnknownSizeError:
            assert isinstance(value, torch.SymInt)
        hint, lower = _pytorch.example_and_bound(value)
        lower = _core.UNBOUNDED if lower is None else lower
        lower = max(lower, 0) if is_extent else lower
        lower = 1 if self._allows_one and lower == 2 else lower
        symbol = _core.symbol(self._session, lower, HINT_FOR_UNKNOWN if hint is None else hint)
        self._known[_pytorch.expression(value)] = symbol
        self.examples.append(value)
        return symbol

    def bind_lone_symbols(self, value: Any) -> None:
        """Inputs go through this first, since one may have the size `2 * s0` before another has `s0`."""
        is_tensor = isinstance(value, Spec) or (isinstance(value, torch.Tensor) and not value.is_nested)
        for size in value.shape if is_tensor else [value]:
            if isinstance(size, torch.SymInt) and _pytorch.expression(size).is_Symbol:
                self.bind(size, is_extent=is_tensor)

    def meta(self, tensor: torch.Tensor, origin: Any, *, binds: bool) -> Meta:
        """`origin` is the symbolic offset, if any, that the tensor's storage is taken to start at."""
        size = functools.partial(self.bind, is_extent=True) if binds else self.convert
        offset = tensor.storage_offset()
        return Meta(
            DTYPE_NUMBERS[tensor.dtype],
            DEVICE_NUMBERS[tensor.device],
            [n if type(n) is int else size(n) for n in tensor.shape],
            [n if type(n) is int else size(n) for n in tensor.stride()],
            self.convert(offset) if origin is None else self._distance(origin, _expression(offset)),
        )

    def _distance(self, start: Any, end: Any) -> Size:
        return 0 if start == end else self.of_expression(end - start)  # SymPy's first sum imports much.

    def of_expression(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            self._known[expression] = self._build(expression)
        return self._known[expression]

    def _build(self, expression: Any) -> Size:
        if self._simpler and expression in self._simpler:
            return self.of_expression(self._simpler[expression])
        kind, operands = type(expression).__name__, expression.args
        if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
            operator, operands = "mul", [operands[0]] * int(operands[1])
        elif kind in DIVISIONS and operands[1].is_nonnegative:
            operator = DIVISIONS[kind]
        elif kind in FOLDS:
            operator = FOLDS[kind]
        else:
            raise UnknownSizeError(str(expression))
        apply = functools.partial(_core.arithmetic, self._session, operator)
        return functools.reduce(apply, [self.of_expression(operand) for operand in operands])


def in_binding_order(graph: Graph) -> list[Node]:
    """Its nodes, with the tangents moved to just before the first use of any.

    A symbol is read from the first value that has it, and the forward half cannot read a tangent.
    """
    tangents = [node for node in graph.nodes if node.op == "placeholder" and _pytorch.is_tangent(node)]
    users = {user for tangent in tangents for user in tangent.users}
    rest = [node for node in graph.nodes if node.op != "placeholder" or not _pytorch.is_tangent(node)]
    first = next(n for n, node in enumerate(rest) if node in users or node.op == "output")
    return rest[:first] + tangents + rest[first:]


def _expression(value: int | torch.SymInt) -> Any:
    return value if isinstance(value, int) else _pytorch.expression(value)


def origin_of(tensor: torch.Tensor) -> Any:
    """A symbolic offset matters to nothing but the views of the same tensor, so those count from it."""
    offset = tensor.storage_offset()
    return None if isinstance(offset, int) else _pytorch.expression(offset)
