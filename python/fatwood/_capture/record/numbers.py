"""The ints and floats that the user's code gets in a rehearsal, in the place of those that may change.

SymPy treats floats as real numbers, which Python does not. So it gets only sums, products, divisions and
extremes of ints. Any other operation becomes a line of a small program, which a replay's guards run with
Python's own arithmetic:

    x[: math.ceil(n * 0.3)]        v0 = mul(s[0], 0.3);  v1 = ceil(v0);  s[1] = v1

To PyTorch, the result is a new symbol. A comparison becomes a line that must come out as it did. Whatever
needs the value itself, such as text, a hash or an index, makes the number a constant: a line says that it is
the same.
"""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy
import torch

from fatwood import _pytorch
from fatwood._capture.record import messages
from fatwood._capture.record.checks import Formula
from fatwood._capture.watch.changes import is_same
from fatwood._capture.watch.origins import module_of, package_of
from fatwood._pytorch.values import LARGEST_INT, SYMBOLIC, hinted

if TYPE_CHECKING:
    from fatwood._capture.watch.monitor import Monitor
    from fatwood._pytorch.fakes import World

Function = Callable[..., Any]
EXACT_IN_SYMPY = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
EXTREMES: dict[Function, Function] = {max: torch.sym_max, min: torch.sym_min}
IDENTITIES_OF_INTS = (int, math.ceil, math.floor, math.trunc, operator.pos, round)
SOURCE = "source"  # The attribute in which each program has its own.


class Source(NamedTuple):
    text: str
    names: dict[str, Any]


class Number:
    """`stage` counts the operators that must have run before its value is known, since it depends on data."""

    __array_priority__ = 100  # NumPy then leaves an operation with one to it.

    def __init__(
        self, arithmetic: "Arithmetic", value: Any, text: str, stage: int, plain: Any = None
    ) -> None:
        self._arithmetic, self._value, self._text, self._stage, self._plain = (
            arithmetic,
            value,
            text,
            stage,
            plain,
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `match` go by this too."""
        return type(self._value)

    @property
    def node(self) -> Any:
        """Where PyTorch looks for the symbol."""
        return self._arithmetic.node_of(self)

    def __hash__(self) -> int:
        if package_of(module_of(sys._getframe(1).f_globals)) == "einops":
            raise TypeError("unhashable type")  # This is how it knows a symbol, and goes round its cache.
        return hash(self._arithmetic.constant(self))

    def __bool__(self) -> bool:
        return bool(self._arithmetic.apply(operator.ne, self, 0))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.array(self._arithmetic.constant(self), *args, **kwargs)

    def __copy__(self) -> "Number":
        return self

    def __deepcopy__(self, _memo: object) -> "Number":
        return self


class Int(Number, torch.SymInt):  # type: ignore[override]
    pass


class Float(Number, torch.SymFloat):  # type: ignore[override]
    pass


class Measure(Number, torch.SymFloat):  # type: ignore[override]
    """One that only the plan's run shows. measures.py works with these."""

    def __init__(self, arithmetic: "Arithmetic", value: int | float, place: torch.fx.Node) -> None:
        super().__init__(arithmetic, value, "", 0)
        self.place = place


def _operation(function: Function, *, is_reflected: bool = False) -> Function:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        return self._arithmetic.apply(function, *((*others, self) if is_reflected else (self, *others)))

    return method


def _of_the_value(name: str) -> property:
    return property(lambda self: getattr(self._arithmetic.constant(self), name))


def _text_of_the_value(name: str) -> property:
    return property(lambda self: getattr(self._arithmetic.as_text(self, sys._getframe(1)), name))


def _add_methods() -> None:
    for name in "add sub mul truediv floordiv mod pow lshift rshift and or xor divmod".split():
        function: Any = {"pow": pow, "divmod": divmod}.get(name) or getattr(operator, f"__{name}__")
        setattr(Number, f"__{name}__", _operation(function))
        setattr(Number, f"__r{name}__", _operation(function, is_reflected=True))
    for function in (*COMPARISONS, operator.neg, operator.pos, operator.invert, abs, round):
        setattr(Number, f"__{function.__name__}__", _operation(function))
    for function in (math.ceil, math.floor, math.trunc):
        setattr(Number, f"__{function.__name__}__", _operation(function))
    for kind, plain in ((Int, int), (Float, float), (Measure, int), (Measure, float)):
        for name in dir(plain):
            if not name.startswith("_") or name[2:-2] in "float index int".split():
                setattr(kind, name, _of_the_value(name))
        for name in ("__format__", "__repr__", "__str__"):
            setattr(kind, name, _text_of_the_value(name))


_add_methods()
NUMBERS = (Int, Float, Measure)


def is_number(value: Any) -> bool:
    return type(value) in NUMBERS


def depends_on_data(value: Any) -> bool:
    return is_number(value) and value._stage > 0


def are_unrelated_ints(values: Sequence[Any]) -> bool:
    """Whether all are ints, at least two of them follow from symbols, and no two from the same."""
    if not all(
        (type(x) is int and abs(x) < LARGEST_INT) or (type(x) is Int and _has_a_symbol(x) and not x._stage)
        for x in values
    ):
        return False
    symbols = [_pytorch.expression(x._plain).free_symbols for x in values if type(x) is Int]
    return sum(map(bool, symbols)) > 1 and sum(map(len, symbols)) == len(set().union(*symbols))


def present_value(value: Any) -> Any:
    """What the real call had here. Nothing guards it."""
    return value._value if is_number(value) else value


class LateArithmetic(Protocol):
    def constant(self, measure: Measure) -> Any: ...
    def apply(self, function: Function, operands: tuple[Any, ...]) -> Any: ...


class Arithmetic:
    measures: LateArithmetic
    has_stale_messages = False

    def __init__(self, world: "World", monitor: "Monitor", new_symbol: Callable[[Any, int], Any]) -> None:
        """`new_symbol` takes a value and its stage."""
        self._world, self._unwatched, self._new_symbol = world, monitor.unwatched, new_symbol
        self._places: dict[Any, tuple[str, int] | None] = {}  # The text and the stage of each expression.
        self._formulas: dict[Any, Formula] = {}
        self._applied: dict[Any, Any] = {}  # The results of operations on ints.
        self._lines: dict[str, int] = {}  # With the stage of each.
        self._results: dict[str, Any] = {}  # By the text of the call.
        self._names: dict[str, Any] = {"same": is_same}  # No value of the user's is ever made into text.
        self._name_of: dict[Any, str] = {}

    def number(self, value: Any) -> Any:
        """What the user's code gets for something that PyTorch gives."""
        if is_number(value) or not isinstance(value, SYMBOLIC) or hinted(value) is None:
            return value
        expression = _pytorch.expression(value)
        if isinstance(value, torch.SymBool):
            return bool(value)
        if expression not in self._places and expression.free_symbols:
            self._places[expression] = (
                f"({self._world.text_of(expression)})",
                self._world.stage_of(expression),
            )
        if not (place := self._places.setdefault(expression, None)):
            return hinted(value)
        return (Int if isinstance(value, torch.SymInt) else Float)(self, hinted(value), *place, value)

    def free_number(self, value: int | float) -> tuple[Number, int]:
        """One that may have any value of its type, and its place among the symbols."""
        place = self._world.place_of(self._new_symbol(1.0, 0))
        return (Int if type(value) is int else Float)(self, value, f"s[{place}]", 0), place

    def suits_a_table(self, number: Any, largest: float) -> bool:
        """Whether it is a float of at most this size, which the guards work out, or else a measure."""
        if type(number) is not Float or number._stage:
            return type(number) is Measure
        return bool(self._derive(operator.le, self._derive(abs, number), largest))

    def tables(self, tables: Iterable[Sequence[Number]]) -> Formula:
        """Takes the symbols' values, and gives a list of values for each list of numbers."""
        lists = "".join(f"[{', '.join(number._text for number in table)}], " for table in tables)
        return self._function("s", [*self._checks(0, []), f"return [{lists}]"])

    def plain(self, number: Any) -> Any:
        """What PyTorch gets for it: a symbol, or a constant if code may treat the value specially."""
        if not is_number(number) or type(number) is Measure:
            return self.constant(number)
        value = number._value
        if type(value) is float:
            if not value or not math.isfinite(value):
                return self.constant(number)
            self._derive(math.isfinite, number)
        elif number._plain is None and not 2 <= abs(value) < LARGEST_INT:
            return self.constant(number)
        if number._plain is None:
            sign = -1 if type(value) is int and value < 0 else 1
            symbol = self._new_symbol(sign * value, number._stage)
            self._line(
                f"{self._world.text_of(_pytorch.expression(symbol))} = {sign} * {number._text}", number
            )
            number._plain = symbol if sign > 0 else -symbol
        return number._plain

    def node_of(self, number: Number) -> Any:
        return self._world.node_of(self._unwatched(self.plain, number))

    def constant(self, number: Any) -> Any:
        if not is_number(number):
            return number
        if type(number) is Measure:
            return self._unwatched(self.measures.constant, number)
        self._unwatched(self._require, number._text, number._value, number)
        if type(number._plain) is torch.SymInt:
            self._unwatched(int, number._plain)
        return number._value

    def as_text(self, number: Number, frame: types.FrameType) -> Any:
        """The value for that frame to format. A message that is never raised need not be right."""
        if not self._unwatched(messages.is_making_one, frame):
            return self.constant(number)
        self.has_stale_messages = True
        return number._value

    def apply(self, function: Function, *operands: Any) -> Any:
        if all(type(operand) is Int or type(operand) is int for operand in operands):
            return self._unwatched(self._apply_to_ints, function, operands)
        operands = tuple(self._unwatched(self.number, operand) for operand in operands)
        if any(type(operand) is Measure for operand in operands):
            return self._unwatched(self.measures.apply, function, operands)
        if all(is_number(operand) or type(operand) in (bool, int, float, type(None)) for operand in operands):
            return self._unwatched(self._apply, function, operands)
        if function in (operator.eq, operator.ne) and any(
            type(other) in (str, tuple, list) for other in operands
        ):
            return function is operator.ne
        return function(*map(self.constant, operands))

    def program(self, stage: int, relations: Sequence[Any]) -> Formula:
        """Takes the symbols' values, fills in the derived ones, and says if all is as it was recorded."""
        return self._function("s", [*self._checks(stage, relations), "return True"])

    def unrolling(self, relations: Sequence[Any], successors: Mapping[int, Number]) -> Function:
        """As recurrence.py describes it. `successors` has the next value of each symbol that changes."""
        places = "".join(f"s[{n}], " for n in successors)
        values = "".join(f"{number._text}, " for number in successors.values())
        body = [*self._checks(0, relations), "table += s", f"({places}) = ({values})"]
        fill = self._function(
            "s, count, table", ["for _ in range(count):", *(f"    {line}" for line in body)]
        )
        return functools.partial(unroll, fill)

    def formula(self, number: Any) -> Formula:
        """How a symbolic number follows from the symbols."""
        expression = _pytorch.expression(number)
        if is_number(number) and not expression.free_symbols:  # SymPy has no negative zero.
            return self._defined("def formula(s): return c0", {"c0": number.real})
        if expression not in self._formulas:
            self._formulas[expression] = self._defined(
                f"def formula(s): return {self._world.text_of(expression)}", {}
            )
        return self._formulas[expression]

    @staticmethod
    def are_alike(first: Number, second: Number) -> bool:
        """Whether they are computed in the same way."""
        return first._text == second._text

    def _checks(self, stage: int, relations: Sequence[Any]) -> list[str]:
        lines = [line for line, needed in self._lines.items() if needed <= stage]
        return lines + [f"if not ({self._world.text_of(relation)}): return False" for relation in relations]

    def _function(self, parameters: str, lines: list[str]) -> Function:
        body = "".join(f"        {line}\n" for line in lines)
        # An error means that the user's code would raise it, or that a division came before its guard.
        text = f"def formula({parameters}):\n    try:\n{body}    except Exception:\n        return False"
        return self._defined(text, dict(self._names))

    def _defined(self, text: str, names: dict[str, Any]) -> Function:
        namespace = self._world.functions() | names
        exec(text, namespace)
        function: Function = namespace.pop("formula")
        setattr(function, SOURCE, Source(text, names))
        return function

    def _apply_to_ints(self, function: Function, operands: tuple[Any, ...]) -> Any:
        """Each block of a model does the same arithmetic, and the lines that it needs are there by now."""
        key = function, *[x if type(x) is int else (x._text, x._plain is None) for x in operands]
        if key not in self._applied:
            self._applied[key] = self._apply(function, operands)
        return self._applied[key]

    def _apply(self, function: Function, operands: tuple[Any, ...]) -> Any:
        values = [operand._value if is_number(operand) else operand for operand in operands]
        are_ints = all(type(value) is int for value in values)
        if are_ints and len(values) == 1 and function in IDENTITIES_OF_INTS:
            return operands[0]
        if are_ints and function is divmod:
            return self._apply(operator.floordiv, operands), self._apply(operator.mod, operands)
        if are_ints and function in EXACT_IN_SYMPY and self._suits_sympy(function, operands, values):
            result = self.number(function(*map(self.plain, operands)))
            if function is operator.mul and is_number(result):
                self._line(f"if not {-LARGEST_INT} < {result._text} < {LARGEST_INT}: return False", result)
            return result
        if function in EXTREMES and are_unrelated_ints(operands):
            return self.number(functools.reduce(EXTREMES[function], map(self.plain, operands)))
        if are_ints and function in COMPARISONS and all(map(_has_a_symbol, operands)):
            bool(function(*map(self.plain, operands)))  # PyTorch can make use of knowing it.
        return self._derive(function, *operands)

    def _suits_sympy(self, function: Function, operands: tuple[Any, ...], values: list[int]) -> bool:
        """Its rules for division take for granted that nothing is negative."""
        pairs = zip(operands, values, strict=True)
        if not all(
            abs(value) < LARGEST_INT and (_has_a_symbol(operand) or abs(value) >= 2)
            for operand, value in pairs
        ):
            return False
        if function not in (operator.floordiv, operator.mod):
            return bool(abs(function(*values)) < LARGEST_INT)
        if depends_on_data(operands[1]):  # It may be 0, and SymPy may cancel it.
            self._derive(operator.ne, operands[1], 0)
        plains = [self.plain(operand) for operand in operands]
        return bool(plains[0] >= 0) and bool(plains[1] > 0)

    def _derive(self, function: Function, *operands: Any) -> Any:
        texts = [operand._text if is_number(operand) else self._name(operand) for operand in operands]
        call = f"{self._name(function)}({', '.join(texts)})"
        if call not in self._results:
            try:
                value = function(*(operand._value if is_number(operand) else operand for operand in operands))
            except (ArithmeticError, TypeError, ValueError):  # The user's code may catch it.
                return function(*map(self.constant, operands))
            self._results[call] = self._result(call, value, operands)
        return self._results[call]

    def _result(self, call: str, value: Any, operands: Sequence[Any]) -> Any:
        if type(value) is tuple:
            return tuple(self._result(f"{call}[{n}]", item, operands) for n, item in enumerate(value))
        if type(value) not in (int, float) or not any(map(is_number, operands)):
            self._require(call, value, *operands)
            return value
        name = f"v{len(self._lines)}"
        stage = self._line(
            f"if type({name} := {call}) is not {type(value).__name__}: return False", *operands
        )
        return (Int if type(value) is int else Float)(self, value, name, stage)

    def _require(self, text: str, value: Any, *operands: Any) -> None:
        name = self._name(value)
        tests = {bool: f"{text} is {name}", int: f"(type({text}) is int and {text} == {name})"}
        test = tests.get(type(value), f"same({text}, {name})")
        self._line(f"if not {test}: return False", *operands)

    def _line(self, line: str, *operands: Any) -> int:
        return self._lines.setdefault(line, max((x._stage for x in operands if is_number(x)), default=0))

    def _name(self, value: Any) -> str:
        name = self._name_of.setdefault(value if callable(value) else repr(value), f"c{len(self._name_of)}")
        self._names[name] = value
        return name


def unroll(fill: Function, symbols: list[int], count: int) -> list[int]:
    table: list[int] = []
    fill(symbols, count, table)
    return table


def _has_a_symbol(operand: Any) -> bool:
    """Also true of an operand that is not one of this module's numbers."""
    return not is_number(operand) or operand._plain is not None
