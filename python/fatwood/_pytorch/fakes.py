"""Tensors with no memory, whose sizes may be symbolic."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._decomp import meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional
from torch.utils._pytree import tree_map, tree_map_only

from fatwood._pytorch.resizing import whole_resizing
from fatwood._values import hinted, span

try:
    from torch.utils._sympy.printers import PythonPrinter
except ImportError:  # Before 2.6, the plain text of an expression is Python.
    from sympy.printing.str import StrPrinter as PythonPrinter  # type: ignore[no-redef]

# These reach matmul, which in 2.11 and before takes no symbols.
PRODUCTS = frozenset(
    [
        functional.linear,
        functional.multi_head_attention_forward,
        functional.scaled_dot_product_attention,
        torch.linalg.matmul,
        torch.matmul,
        torch.Tensor.matmul,
        torch.Tensor.__matmul__,
        torch.Tensor.__rmatmul__,
    ]
)


class World:
    """Fake tensors, their symbols, and what the code that ran has assumed of those."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes)
        self.symbols: list[Any] = []

    def new_symbol(self, hint: int | float) -> Any:
        """An int is taken to be at least 2."""
        source = ConstantSource(f"symbol{len(self.symbols)}")
        value: Any
        if isinstance(hint, float):
            symbol = self._shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self._shapes.create_symfloatnode(symbol, hint=hint)
        else:
            symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self._shapes.create_symintnode(symbol, hint=hint)
        self.symbols.append(symbol)
        return value

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._mode, enable_python_dispatcher():
            yield

    def tensor(
        self, like: Any, sizes: Sequence[Any], strides: Sequence[Any], offset: int = 0
    ) -> torch.Tensor:
        with self.active():
            tensor = torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
            if offset:
                memory = tensor.new_empty(torch.sym_max(span(sizes, strides), 0) + offset)
                tensor = memory.as_strided(sizes, strides, offset).detach()
        return tensor

    def fake_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or is_fake(value):
            return value
        return self.tensor(value, value.shape, value.stride(), int(value.storage_offset()))

    def run(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Some meta functions refuse what their kernels take. Real zeros then show what the kernel gives."""
        try:
            with self.active():
                is_symbolic_convolution = self.symbols and target is torch.ops.aten.convolution.default
                return (_convolution if is_symbolic_convolution else target)(*args, **kwargs)
        except RuntimeError:
            is_pure = not target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
            if self.symbols or target.namespace != "aten" or target.is_view or not is_pure:
                raise
        args, kwargs = tree_map_only(torch.Tensor, _zeros_like, (args, kwargs))
        return tree_map(self.fake_of, target(*args, **kwargs))

    def assumptions(self) -> list[Any]:
        """SymPy relations over the symbols."""
        shapes = self._shapes
        found = [guard.expr for guard in shapes.guards]
        found += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
        found += [sympy.Eq(old, new, evaluate=False) for old, new in shapes.replacements.items()]
        for symbol in self.symbols:
            bounds = shapes.var_to_range[symbol]
            for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
                if (bound.is_Integer or bound.is_Float) and abs(bound) < 2**62:
                    found.append(relation(symbol, bound, evaluate=False))
        return [relation for relation in dict.fromkeys(found) if relation.free_symbols <= set(self.symbols)]

    def formula(self, expressions: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """A function of the symbols' values. Several expressions are relations that must all hold."""
        printer = _Printer({symbol: n for n, symbol in enumerate(self.symbols)})
        text = " and ".join(f"({printer.doprint(expression)})" for expression in expressions) or "True"
        function: Callable[[Sequence[Any]], Any] = eval(
            f"lambda s: {text}", dict(symbolic_shapes.SYMPY_INTERP)
        )
        return function


@functools.cache
def shared_world() -> World:
    """For tensors with no symbols."""
    return World()


def _convolution(image: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's own fake asks which kernel would run, and so assumes bounds on the sizes."""
    result = meta_table[torch.ops.aten.convolution.default](image, weight, *rest)
    is_last = torch.channels_last in (suggest_memory_format(image), suggest_memory_format(weight))
    return torch.empty_like(result, memory_format=torch.channels_last if is_last else torch.contiguous_format)


def plain_division() -> contextlib.AbstractContextManager[Any]:
    """In 2.11, the size of a pooling's result needlessly depends on whether a remainder is zero."""
    return mock.patch.object(vars(torch)["_meta_registrations"], "div_rtn", operator.floordiv, create=True)


def _ordering_products_by_hints() -> contextlib.AbstractContextManager[Any]:
    """Where opt_einsum is installed, einsum asks it for an order. Any order is right for any sizes."""
    library = torch.backends.opt_einsum.get_opt_einsum()
    find_order = library.contract_path

    def by_hints(equation: str, *operands: torch.Tensor, **options: Any) -> Any:
        return find_order(equation, *(tuple(map(hinted, x.shape)) for x in operands), shapes=True, **options)

    return mock.patch.object(library, "contract_path", by_hints)


@contextlib.contextmanager
def keeping_symbols(function: Callable[..., Any]) -> Iterator[None]:
    """Runs PyTorch's Python account of a function whose C++ would turn symbols into constants."""
    with contextlib.ExitStack() as stack:
        if function is functional.interpolate:
            stack.enter_context(whole_resizing())
        if function is torch.einsum and torch.backends.opt_einsum.is_available():
            stack.enter_context(_ordering_products_by_hints())
        if function is functional.interpolate or function in PRODUCTS:
            stack.enter_context(enable_python_dispatcher())
        yield


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    zeros = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return zeros


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


class _Printer(PythonPrinter):
    def __init__(self, numbers: Mapping[Any, int]) -> None:
        super().__init__()
        self._numbers = numbers

    def _print_Symbol(self, expr: Any) -> str:
        return f"s[{self._numbers[expr]}]"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed attempt with fake tensors is no error, but PyTorch logs it as one."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
