"""Tensors with no memory, whose sizes may be symbolic."""

import contextlib
import functools
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.backends.opt_einsum
from torch._decomp import meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fatwood._pytorch import version_of
from fatwood._pytorch.makers import MAKERS, SymbolicMakers
from fatwood._pytorch.resizing import whole_resizing
from fatwood._pytorch.symbols import SymbolTable
from fatwood._pytorch.values import SYMBOLIC, flatten, hinted, mapped, span, tensors_in

C: Any = torch._C
aten = torch.ops.aten
_make_wrapper: Any = torch.Tensor._make_wrapper_subclass

# These are told apart by their values. A call with any other kind of argument is never taken for another.
PLAIN_ARGUMENTS = (bool, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
# The layouts of the results of these follow the kernel that PyTorch picks, which goes by those settings.
STEERED = frozenset(
    [aten.convolution.default, aten.convolution_backward.default, aten.scaled_dot_product_attention.default]
)
STEERING = [
    getattr(C, f"_get_{name}_enabled")
    for name in ("cudnn", "mkldnn", "cudnn_sdp", "flash_sdp", "math_sdp", "mem_efficient_sdp")
]

# These reach matmul, which takes symbols in 2.16, but not in 2.11 and before.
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
    * (torch.__version__ < "2.16")
)
STFTS = (torch.stft, torch.Tensor.stft)


class Layout:
    """All that decides what an operator gives for a tensor. A world has one object for each."""

    __slots__ = ("bits", "device", "dtype", "example", "offset", "sizes", "strides", "world")

    def __init__(self, world: "World", like: Any, sizes: Any, strides: Any, offset: Any) -> None:
        self.world, self.dtype, self.device = world, like.dtype, like.device
        self.sizes, self.strides, self.offset = sizes, strides, offset
        self.example: Any = None  # A `FakeTensor` that has it.
        self.bits: list[Callable[[torch.Tensor, bool], None]] = []  # They mark it as conjugated or negated.

    def new_tensor(self, *, is_inference: bool) -> "Fake":
        if is_inference != torch.is_inference_mode_enabled():
            with torch.inference_mode(is_inference):
                return self.new_tensor(is_inference=is_inference)
        tensor: Fake = _make_wrapper(
            Fake, self.sizes, self.strides, self.offset, dtype=self.dtype, device=self.device
        )
        tensor.fake_layout, tensor.fake_twin, tensor.fake_memory = self, None, object()
        for set_bit in self.bits:
            set_bit(tensor, True)
        return tensor


class Fake(torch.Tensor):
    """It has its real device, so unlike PyTorch's `FakeTensor` it runs no Python to tell that."""

    __slots__ = ("fake_layout", "fake_memory", "fake_twin")
    fake_layout: Layout
    fake_memory: object  # Tensors that would share memory have the same object.
    fake_twin: tuple[FakeTensor, int] | None  # It stands for this version of it before a meta function.

    __torch_function__ = C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        fake = next(x for x in tensors_in([*args, *(kwargs or {}).values()]) if type(x) is Fake)
        return fake.fake_layout.world.run(func, args, kwargs or {})


@dataclass(slots=True)
class _Described:
    """A tensor that an operator has given."""

    layout: Any  # None if it is an operand itself.
    operand: int | None  # The one whose memory it has.


class World(SymbolTable):
    """Fake tensors and their symbols.

    PyTorch's meta functions are slow, so each is called once for operands of one layout. The later blocks
    of a model then find all their results here. Whatever that call has assumed of the symbols still holds.
    """

    def __init__(self) -> None:
        super().__init__()
        self._mode = FakeTensorMode(shape_env=self.shapes)
        self._layouts: dict[Any, Layout] = {}
        self._results: dict[Any, Any] = {}

    def tensor(self, like: Any, sizes: Sequence[Any], strides: Sequence[Any], offset: int = 0) -> Fake:
        layout = self._layout(like, sizes, strides, offset)
        return layout.new_tensor(is_inference=torch.is_inference_mode_enabled())

    def run(self, target: Any, args: Any, kwargs: dict[str, Any], meta: Any = None) -> Any:
        """The operands may be real. `meta` takes the place of the operator's own meta function."""
        tensors: list[Any] = []
        key = [target, torch.get_default_dtype(), *kwargs]
        self._add_to_key(key, (*args, *kwargs.values()), tensors)
        if target in STEERED:
            key += [getter() for getter in STEERING]
        if (known := self._results.get(tuple(key), key)) is not key:
            return _made(known, tensors)
        return self._run_meta(target, args, kwargs, meta, tuple(key), tensors)

    @staticmethod
    def memory_of(tensor: torch.Tensor) -> object:
        return tensor.fake_memory if type(tensor) is Fake else C._storage_address(tensor)

    def _add_to_key(self, key: list[Any], values: Sequence[Any], tensors: list[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind is Fake:
                key.append(value.fake_layout)
                tensors.append(value)
            elif kind is int or value is None:
                key.append(value)
            elif isinstance(value, (list, tuple)):
                key += list, len(value)
                self._add_to_key(key, value, tensors)
            elif isinstance(value, torch.Tensor):
                key.append(object() if kind is FakeTensor else self._layout_of_real(value))
                tensors.append(value)
            elif isinstance(value, SYMBOLIC):
                key.append(self.shared(value.node))
            else:
                key += kind, (value if isinstance(value, PLAIN_ARGUMENTS) else object())

    def _layout_of_real(self, tensor: torch.Tensor) -> Layout:
        key = tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._layouts.get(key) or self._layouts.setdefault(key, Layout(self, tensor, *key[2:]))

    def _layout(self, like: Any, sizes: Any, strides: Any, offset: Any, *more: Any) -> Layout:
        numbers: list[Any] = [
            n if type(n) is int else self.shared(n.node) for n in (offset, *sizes, *strides, *more)
        ]
        if (key := (like.dtype, like.device, len(sizes), *numbers)) not in self._layouts:
            offset, *rest = (n if type(n) is int else torch.SymInt(n) for n in numbers)
            rank = len(sizes)
            self._layouts[key] = Layout(self, like, rest[:rank], rest[rank : 2 * rank], offset)
        return self._layouts[key]

    def _layout_of_result(self, fake: FakeTensor) -> Layout | None:
        """None for what only a `FakeTensor` can be, such as a tensor whose sizes depend on data."""
        if fake.layout != torch.strided or fake.is_nested or fake.is_quantized or fake._is_zerotensor():
            return None
        sizes, strides, offset = fake.shape, fake.stride(), fake.storage_offset()
        if None in map(hinted, (*sizes, *strides, offset)):
            return None
        bits = {C._set_conj: fake.is_conj(), C._set_neg: fake.is_neg()}
        # `as_strided` may reach all of the memory.
        layout = self._layout(
            fake, sizes, strides, offset, fake.untyped_storage().nbytes(), *map(int, bits.values())
        )
        if layout.example is None:
            layout.example, layout.bits = fake, [set_bit for set_bit, is_set in bits.items() if is_set]
        return layout

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with self._mode, enable_python_dispatcher():
            yield

    def _new_twin(self, layout: Layout) -> Any:
        sizes, strides, offset = layout.sizes, layout.strides, layout.offset
        with self._active():
            if layout.example is not None:
                return layout.example.detach()
            tensor = torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)
            if offset:
                memory = tensor.new_empty(torch.sym_max(span(sizes, strides), 0) + offset)
                tensor = memory.as_strided(sizes, strides, offset).detach()
        return tensor

    def _twin_of(self, tensor: Any) -> Any:
        """It lasts, since PyTorch notes on a mask how many elements are true."""
        if type(tensor) is not Fake:
            return tensor if type(tensor) is FakeTensor else self._new_twin(self._layout_of_real(tensor))
        if not tensor.fake_twin or tensor.fake_twin[1] != version_of(tensor):
            tensor.fake_twin = self._new_twin(tensor.fake_layout), version_of(tensor)
        return tensor.fake_twin[0]

    def _run_meta(
        self, target: Any, args: Any, kwargs: dict[str, Any], meta: Any, key: Any, tensors: list[Any]
    ) -> Any:
        changes_view = torch.Tag.inplace_view in target.tags and type(args[0]) is Fake
        twins = list(map(self._twin_of, tensors))
        if changes_view:  # The twin that it had may be a layout's example.
            twins[0] = self._new_twin(args[0].fake_layout)
        pending = iter(twins)
        args, kwargs = mapped(lambda x: next(pending) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        result = self._call_meta(target, args, kwargs, meta)
        if changes_view:
            self._change_view(tensors[0], twins[0])
            return tensors[0]
        known = mapped(lambda item: self._described(item, twins), result)
        if all(item is None or type(item) is _Described for item in flatten(known)):
            self._results[key] = known
        made = _made(known, tensors)
        for tensor, twin in zip(flatten(made), flatten(result), strict=True):
            if type(tensor) is Fake and not tensor.fake_twin:
                tensor.fake_twin = twin, version_of(tensor)
        return made

    def _described(self, item: Any, operands: list[Any]) -> Any:
        if type(item) is not FakeTensor:
            return item
        if (same := next((n for n, x in enumerate(operands) if x is item), None)) is not None:
            return _Described(None, same)
        if not (layout := self._layout_of_result(item)):
            return item
        memories = [x.layout == torch.strided and C._storage_address(x) for x in operands]
        memory = C._storage_address(item)
        return _Described(layout, memories.index(memory) if memory in memories else None)

    def _change_view(self, tensor: Fake, twin: FakeTensor) -> None:
        layout = self._layout_of_result(twin)
        assert layout
        with C._DisableTorchDispatch():
            tensor.data = layout.new_tensor(is_inference=tensor.is_inference())
        tensor.fake_layout, tensor.fake_twin = layout, None

    def _call_meta(self, target: Any, args: Any, kwargs: dict[str, Any], meta: Any) -> Any:
        """Some meta functions refuse what their kernels take. Real zeros then show what the kernel gives."""
        try:
            with self._active():
                own = OWN_METAS.get(str(target)) if self.symbols else None
                return (own or meta or target)(*args, **kwargs)
        except RuntimeError:
            is_pure = not target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
            if self.symbols or target.namespace != "aten" or target.is_view or not is_pure:
                raise
        args, kwargs = tree_map_only(torch.Tensor, _zeros_like, (args, kwargs))
        return tree_map_only(torch.Tensor, self._twin_of, target(*args, **kwargs))


def _made(known: Any, operands: list[Any]) -> Any:
    if type(known) is not _Described:
        return type(known)(_made(item, operands) for item in known) if type(known) in (list, tuple) else known
    if known.operand is None:
        return known.layout.new_tensor(is_inference=torch.is_inference_mode_enabled())
    base = operands[known.operand]
    if known.layout is None:
        return base
    view = known.layout.new_tensor(is_inference=base.is_inference())
    view.fake_memory = World.memory_of(base)
    return view


class _Thread(threading.local):
    """What is changed in PyTorch for fakes stays, and acts only in a thread that asks for it."""

    is_quiet = assumes_little = False


_thread = _Thread()


def _convolution(image: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's own fake asks which kernel would run, and so assumes bounds on the sizes."""
    result = meta_table[torch.ops.aten.convolution.default](image, weight, *rest)
    is_last = torch.channels_last in (suggest_memory_format(image), suggest_memory_format(weight))
    return torch.empty_like(result, memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _grouped_mm(rows: torch.Tensor, weights: torch.Tensor, *rest: Any, **named: Any) -> Any:
    """In 2.11, PyTorch's own takes only bfloat16, though its kernel takes more. It pads a row to 16 bytes."""
    is_of_experts = (rows.dim(), weights.dim()) == (2, 3) and not named and all(x is None for x in rest[1:])
    if is_of_experts and weights.shape[2] * rows.element_size() % 16 == 0:
        return rows.new_empty(rows.shape[0], weights.shape[2])
    return aten._grouped_mm.default(rows, weights, *rest, **named)


def _drawn(
    usual_dtype: torch.dtype | None, *args: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    """PyTorch's own take no symbols together with a generator. The sizes are the last argument."""
    return torch.empty(args[-1], dtype=dtype or usual_dtype, device=device or "cpu")


def _by_layers(target: Any, *args: Any, **named: Any) -> Any:
    """PyTorch's own fakes compare no sizes, so nothing would keep a plan within the source."""
    tensor, dim, index, source = args[:4]
    if tensor.dim() and source.dim():
        wanted = list(tensor.shape)
        wanted[dim] = index.numel()
        if not all(bool(a == b) for a, b in zip(source.shape, wanted, strict=True)):
            raise RuntimeError(f"the source of {target} has other sizes than its tensor and its index")
    return target(*args, **named)


def _view(tensor: torch.Tensor, sizes: Sequence[Any]) -> Any:
    """PyTorch's own pairs the old sizes with the new, and so assumes which divide which.

    A contiguous tensor may have any sizes with the same product.
    """
    is_known = symbolic_shapes.statically_known_true
    if all(is_known(size >= 1) for size in sizes) and is_known(math.prod(sizes) == tensor.numel()):
        steps = zip(tensor.shape, tensor.stride(), _contiguous_strides(tensor.shape), strict=True)
        strides = [(stride, wanted) for size, stride, wanted in steps if not is_known(size == 1)]
        strides += [(stride, 1) for stride in tensor.stride()[-1:]]  # Eager reads it even if its size is 1.
        if all(hinted(a) == hinted(b) for a, b in strides) and all(bool(a == b) for a, b in strides):
            return tensor.as_strided(sizes, _contiguous_strides(sizes))
    return aten.view.default(tensor, sizes)


def _contiguous_strides(sizes: Sequence[Any]) -> list[Any]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


# For tensors with symbols.
OWN_METAS: dict[str, Callable[..., Any]] = {
    "aten.convolution.default": _convolution,
    "aten.view.default": _view,
    "aten._grouped_mm.default": _grouped_mm,
    **{
        f"aten.{name}.default": functools.partial(_by_layers, getattr(aten, name).default)
        for name in ("index_add", "index_add_", "index_reduce", "index_reduce_")
    },
    **dict.fromkeys(["aten.rand.generator", "aten.randn.generator"], functools.partial(_drawn, None)),
    **dict.fromkeys(
        ["aten.randint.generator", "aten.randint.low_generator", "aten.randperm.generator"],
        functools.partial(_drawn, torch.int64),
    ),
}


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


def keeping_symbols(function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any] | None:
    """Runs PyTorch's Python account of a function whose C++ would turn symbols into constants."""
    if function in MAKERS:
        return SymbolicMakers()
    if function is functional.interpolate or function in STFTS:
        return _accounting_in_python(whole_resizing() if function not in STFTS else _SymbolicStft())
    return enable_python_dispatcher() if function in PRODUCTS else None


@contextlib.contextmanager
def _accounting_in_python(scope: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with scope, enable_python_dispatcher():
        yield


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    zeros = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return zeros


KINDS = (Fake, FakeTensor)


def is_fake(value: object) -> bool:
    return type(value) in KINDS
