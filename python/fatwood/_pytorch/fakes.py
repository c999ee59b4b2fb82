"""Tensors with no memory, whose sizes may be symbolic."""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch.backends.opt_einsum
from torch._decomp import meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from fatwood._pytorch.resizing import whole_resizing
from fatwood._pytorch.values import LARGEST_INT, hinted, span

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
STFTS = (torch.stft, torch.Tensor.stft)


class World:
    """Fake tensors, their symbols, and what the code that ran has assumed of those."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes)
        self.symbols: dict[
            Any, tuple[int, int]
        ] = {}  # Each one's place in a list of their values, and its stage.

    def new_symbol(self, hint: int | float, stage: int) -> Any:
        """An int is taken to be at least 2. Those of stages after 0 are counted from the end of the list."""
        source = ConstantSource(f"symbol{len(self.symbols)}")
        value: Any
        if isinstance(hint, float):
            symbol = self._shapes.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self._shapes.create_symfloatnode(symbol, hint=hint)
        else:
            symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            value = self._shapes.create_symintnode(symbol, hint=hint)
        alike = sum(bool(other) == bool(stage) for _, other in self.symbols.values())
        self.symbols[symbol] = (-1 - alike if stage else alike), stage
        return value

    def place_of(self, symbol: Any) -> int:
        return self.symbols[symbol.node.expr][0]

    def stage_of(self, expression: Any) -> int:
        return max((self.symbols[symbol][1] for symbol in expression.free_symbols), default=0)

    def node_of(self, number: Any) -> Any:
        """What a SymInt or a SymFloat holds, for a constant too."""
        if type(number) in (int, float):
            return SymNode(sympy.sympify(number), self._shapes, type(number), number, constant=number)
        return number.node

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
                if (bound.is_Integer or bound.is_Float) and abs(bound) < LARGEST_INT:
                    found.append(relation(symbol, bound, evaluate=False))
            if symbol.is_integer:  # A plan has 64 bits for it, and for sums of it.
                found.append(sympy.Lt(symbol, LARGEST_INT, evaluate=False))
        return [relation for relation in dict.fromkeys(found) if relation.free_symbols <= set(self.symbols)]

    def text_of(self, expression: Any) -> str:
        """As Python, in which `s` is the list of the symbols' values and `functions` are the globals."""
        return str(_Printer(self.symbols).doprint(expression))

    @staticmethod
    def functions() -> dict[str, Any]:
        return {"ToFloat": float, **symbolic_shapes.SYMPY_INTERP}  # Torch 2.4 leaves it out.

    def formula(self, expression: Any) -> Callable[[Sequence[Any]], Any]:
        function: Callable[[Sequence[Any]], Any] = eval(
            f"lambda s: {self.text_of(expression)}", self.functions()
        )
        return function


class _Thread(threading.local):
    """What is changed in PyTorch for fakes stays, and acts only in a thread that asks for it."""

    is_quiet = assumes_little = False

    @functools.cached_property
    def world(self) -> World:
        return World()


_thread = _Thread()


def shared_world() -> World:
    """For tensors with no symbols."""
    return _thread.world


def _convolution(image: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's own fake asks which kernel would run, and so assumes bounds on the sizes."""
    result = meta_table[torch.ops.aten.convolution.default](image, weight, *rest)
    is_last = torch.channels_last in (suggest_memory_format(image), suggest_memory_format(weight))
    return torch.empty_like(result, memory_format=torch.channels_last if is_last else torch.contiguous_format)


@contextlib.contextmanager
def _asking_for(name: str) -> Iterator[None]:
    before = getattr(_thread, name)
    setattr(_thread, name, True)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def quietly() -> contextlib.AbstractContextManager[None]:
    """A failed attempt with fake tensors is no error, but PyTorch logs it as one."""
    return _asking_for("is_quiet")


def assuming_little() -> contextlib.AbstractContextManager[None]:
    """Keeps PyTorch from assuming things of symbolic sizes that it need not."""
    return _asking_for("assumes_little")


def _use_to_assume_little(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """The replacement takes the original first."""
    original = getattr(module, name)

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if _thread.assumes_little else original(*args, **kwargs)

    setattr(module, name, choose)


def _order_by_hints(find_order: Any, equation: str, *operands: Any, **options: Any) -> Any:
    """Where opt_einsum is installed, einsum asks it for an order. Any order is right for any sizes."""
    return find_order(equation, *(tuple(map(hinted, x.shape)) for x in operands), shapes=True, **options)


def _prepare_pytorch() -> None:
    for name in (
        "torch._subclasses.fake_tensor",
        symbolic_shapes.__name__,
        "torch.fx.experimental.recording",
    ):
        logging.getLogger(name).addFilter(lambda _: not _thread.is_quiet)
    if hasattr(metas := vars(torch)["_meta_registrations"], "div_rtn"):
        # In 2.11, the size of a pooling's result needlessly depends on whether a remainder is zero.
        _use_to_assume_little(metas, "div_rtn", lambda _, a, b: a // b)
    if torch.backends.opt_einsum.is_available():
        _use_to_assume_little(torch.backends.opt_einsum.get_opt_einsum(), "contract_path", _order_by_hints)


_prepare_pytorch()


class _SymbolicStft(TorchFunctionMode):
    """Only the overload that also pads has an account in Python."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in STFTS:
            return func(*args, **(kwargs or {}))
        given = inspect.signature(func).bind(*args, **(kwargs or {}))
        given.apply_defaults()
        return torch.ops.aten.stft.center(*given.args)


@contextlib.contextmanager
def keeping_symbols(function: Callable[..., Any]) -> Iterator[None]:
    """Runs PyTorch's Python account of a function whose C++ would turn symbols into constants."""
    with contextlib.ExitStack() as stack:
        if function is functional.interpolate:
            stack.enter_context(whole_resizing())
        if function in STFTS:
            stack.enter_context(_SymbolicStft())
        if function is functional.interpolate or function in PRODUCTS or function in STFTS:
            stack.enter_context(enable_python_dispatcher())
        yield


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    zeros = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return zeros


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


class _Printer(PythonPrinter):
    def __init__(self, symbols: Mapping[Any, tuple[int, int]]) -> None:
        super().__init__()
        self._symbols = symbols

    def _print_Symbol(self, expr: Any) -> str:
        return f"s[{self._symbols[expr][0]}]"
