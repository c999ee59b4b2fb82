"""Symbolic sizes, and what the code that has run has assumed of them.

PyTorch asks a size's node about every sum, product and comparison, and SymPy takes up to milliseconds to
answer. A model has only a few dozen different sizes, however many layers it has. So there is one node for
each expression, and it remembers its answers. What has been assumed once stays assumed.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fatwood._pytorch.values import LARGEST_INT, shown_values

try:
    from torch.utils._sympy.printers import PythonPrinter
except ImportError:  # Before 2.6, the plain text of an expression is Python.
    from sympy.printing.str import StrPrinter as PythonPrinter  # type: ignore[no-redef]

# The methods of a node that give another node,
ARITHMETIC = """
    add and_ eq floordiv ge gt int_floordiv le lt mod mul ne neg or_ sub sym_and sym_max sym_min sym_not
    sym_or wrap_bool wrap_int
""".split()
# and those that give a value, and may assume it. Their arguments only say which line has asked.
QUESTIONS = """
    bool_ expect_true guard_bool guard_int guard_or_false guard_or_true guard_size_oblivious is_bool
    is_constant is_float is_int is_nested_int is_symbolic
""".split()
PLAIN_NODES: set[type] = {SymNode}  # Not those of nested tensors, nor this file's.


class _Node(SymNode):
    table: "SymbolTable"
    answers: dict[Any, Any]

    def maybe_as_int(self) -> int | None:
        """The answer changes when a symbol turns out to be a constant."""
        if (key := len(self.table.shapes.replacements)) not in self.answers:
            self.answers[key] = super().maybe_as_int()
        answer: int | None = self.answers[key]
        return answer


def _remembered_arithmetic(name: str) -> Callable[..., Any]:
    def method(self: _Node, *others: Any) -> Any:
        if (node := self.answers.get(key := (name, others))) is None:
            node = self.answers[key] = self.table.shared(getattr(SymNode, name)(self, *others))
        return node

    return method


def _remembered_question(name: str) -> Callable[..., Any]:
    def method(self: _Node, *place: Any) -> Any:
        if (answer := self.answers.get(name)) is None:
            answer = getattr(SymNode, name)(self, *place)
            if not self.table.shapes._suppress_guards_tls():  # Or else nothing has been assumed.
                self.answers[name] = answer
        return answer

    return method


for _names, _remembered in ((ARITHMETIC, _remembered_arithmetic), (QUESTIONS, _remembered_question)):
    for _name in filter(functools.partial(hasattr, SymNode), _names):
        setattr(_Node, _name, _remembered(_name))


class _Shapes(ShapeEnv):
    def _get_user_frame(self) -> None:
        """It is only for messages, and the search for it imports all of AOTAutograd."""


class SymbolTable:
    def __init__(self) -> None:
        self.shapes = _Shapes(duck_shape=False)
        # Each one's place in a list of their values, and its stage.
        self.symbols: dict[Any, tuple[int, int]] = {}
        self._nodes: dict[Any, _Node] = {}
        self._further: list[Any] = []  # The assumptions that PyTorch knows nothing of.
        self._texts: dict[Any, str] = {}

    def shared(self, node: Any) -> Any:
        """The one node for its expression. Floats, and sizes that depend on data, are left as they are."""
        if type(node) not in PLAIN_NODES or node.pytype is float or node.hint is None:
            return node
        if (key := (node._expr, node.pytype, node.constant)) not in self._nodes:
            node.__class__ = _Node
            node.table, node.answers = self, {}
            self._nodes[key] = node
        return self._nodes[key]

    def new_symbol(self, hint: int | float, stage: int) -> Any:
        """An int is taken to be at least 2. Those of stages after 0 are counted from the end of the list."""
        source = ConstantSource(f"symbol{len(self.symbols)}")
        value: Any
        if isinstance(hint, float):
            symbol = self.shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self.shapes.create_symfloatnode(symbol, hint=hint)
        else:
            symbol = self.shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self.shapes.create_symintnode(symbol, hint=hint)
            value = torch.SymInt(self.shared(value.node))
        alike = sum(bool(other) == bool(stage) for _, other in self.symbols.values())
        self.symbols[symbol] = (-1 - alike if stage else alike), stage
        return value

    def show_as(self, symbol: Any, value: int) -> None:
        """Until `show_hints`, `hinted` gives this for the symbol. PyTorch goes on by the symbol's hint."""
        shown_values.setdefault(id(self.shapes), {})[symbol.node.expr] = sympy.Integer(value)

    def show_hints(self) -> None:
        shown_values.pop(id(self.shapes), None)

    def allow_zero(self, symbol: Any) -> None:
        """Drops the bound that every symbol starts with, unless a greater one has been assumed since."""
        if (bounds := self.shapes.var_to_range[symbol]).lower == 2:
            self.shapes.var_to_range[symbol] = type(bounds)(0, bounds.upper)

    def assume_at_most(self, small: Any, large: Any) -> None:
        self._further.append(sympy.Le(small, large, evaluate=False))

    def place_of(self, symbol: Any) -> int:
        return self.symbols[symbol.node.expr][0]

    def stage_of(self, expression: Any) -> int:
        return max((self.symbols[symbol][1] for symbol in expression.free_symbols), default=0)

    def node_of(self, number: Any) -> Any:
        """What a SymInt or a SymFloat holds, for a constant too."""
        if type(number) in (int, float):
            node = SymNode(sympy.sympify(number), self.shapes, type(number), number, constant=number)
            return self.shared(node)
        return number.node

    def assumptions(self) -> list[Any]:
        """SymPy relations over the symbols."""
        shapes = self.shapes
        found = [*self._further, *(guard.expr for guard in shapes.guards)]
        found += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
        found += [sympy.Eq(old, new, evaluate=False) for old, new in shapes.replacements.items()]
        for symbol in self.symbols:
            bounds = shapes.var_to_range[symbol]
            for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
                if (bound.is_Integer or bound.is_Float) and abs(bound) < LARGEST_INT:
                    found.append(relation(symbol, bound, evaluate=False))
            if symbol.is_integer:  # A plan has 64 bits for it, and for sums of it.
                found.append(sympy.Lt(symbol, LARGEST_INT, evaluate=False))
        return [relation for relation in dict.fromkeys(found) if relation.free_symbols <= set(self.symbols)]

    def text_of(self, expression: Any) -> str:
        """As Python, in which `s` is the list of the symbols' values and `functions` are the globals."""
        if expression not in self._texts:
            self._texts[expression] = str(_Printer(self.symbols).doprint(expression))
        return self._texts[expression]

    @staticmethod
    def functions() -> dict[str, Any]:
        return {"ToFloat": float, **symbolic_shapes.SYMPY_INTERP}  # Torch 2.4 leaves it out.


def is_sum_of_products(size: Any) -> bool:
    """With no negative factor. It is then not negative, and no bound has helped to simplify it."""
    size = sympy.expand(size)
    terms = sympy.Add.make_args(size)
    return bool(size.is_polynomial()) and all(term.as_coeff_Mul()[0] >= 0 for term in terms)


class _Printer(PythonPrinter):
    def __init__(self, symbols: Mapping[Any, tuple[int, int]]) -> None:
        super().__init__()
        self._symbols = symbols

    def _print_Symbol(self, expr: Any) -> str:
        return f"s[{self._symbols[expr][0]}]"
