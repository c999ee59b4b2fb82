"""Describes an FX graph of ATen calls to the compiler.

`Tracer` walks the nodes in order, and tells the extension of each input, view and call, with the sizes and
strides that eager gave its results. The extension lowers each call as it arrives. For one that it leaves to
PyTorch, the tracer keeps a `HostStep`, which the plan calls back by its number.
"""

import functools
import math
import operator
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICE_NUMBERS, DTYPE_NUMBERS, OPAQUE, Meta, Spec, is_plain, number_meta
from fatwood._bridge.pairs import Pairs, may_be_pairs, pairs_of
from fatwood._bridge.saved import Alias, Kept, Saved, root_of
from fatwood._bridge.sizes import Sizes, UnknownSizeError, in_binding_order, origin_of
from fatwood._bridge.steps import HostStep, Imposed, Symbolic, Traced, number_at
from fatwood._bridge.unpacking import FROM_E4M3, LITERAL, literal_of, read_as_bytes
from fatwood._core import Route, Tag
from fatwood._options import Options
from fatwood._pytorch import generators
from fatwood._pytorch.eager import CONVERSION
from fatwood._pytorch.values import SYMBOLIC, flatten

NUMBER_DTYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
FRAME = re.compile(r'File "(.*)", line (\d+).*\n(?:\s+(?!File ")(.*))?')
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# Tracing has already checked these.
IGNORED = ("aten._assert_tensor_metadata.", "aten.sym_constrain_range")
PACKED_OPERANDS = {
    "bitsandbytes.gemm_4bit.default": 1,
    "bitsandbytes.gemv_4bit.default": 1,
    "bitsandbytes.dequantize_4bit.default": 0,
}
# These share no work between their results, so each is a call of its own, and may have another form. The
# number is that of the argument which says what results are wanted.
MASKED_RESULTS = {"aten.convolution_backward.default": 10}
# For most types and GPUs these read their offsets on the host, which no CUDA graph can do.
WAITING = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
# PyTorch may free a plan of cuFFT while a CUDA graph still uses its tables.
PLANNED = "aten._fft_"
# The forms of these that work in place return nothing. Their lowerings give each tensor that they write.
ON_LISTS = ("aten._amp_foreach_", "aten._foreach_", "aten._fused_ada", "aten._fused_sgd")
WITH_A_TENSOR_OF_FACTORS = ("_foreach_addcdiv_.Tensor", "_foreach_addcmul_.Tensor")
FILLING = tuple(
    f"aten.{name}_."
    for name in "bernoulli cauchy exponential geometric log_normal normal random uniform".split()
)
IMPOSED_FALLBACK = "it has no lowering, or its sizes depend on data"
# Calls of these are left to the host, and are not counted as fallbacks.
BOOKKEEPING = ("aten._assert_", "aten._local_scalar_dense.", "aten.sym_", "profiler.")


@functools.lru_cache(maxsize=4096)
def source_line(stack_trace: str) -> str:
    """The innermost line of the stack that is not PyTorch's own."""
    frames = FRAME.findall(stack_trace)
    own = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    return "{}:{}: {}".format(*own[-1]) if own else "an unknown line"


def source_of(node: Node) -> str:
    return node.meta.get("source") or source_line(node.meta.get("stack_trace") or "")


def encode(value: Any, *, is_written: bool = False) -> Any:
    if isinstance(value, Traced):
        return (Tag.WRITTEN_TENSOR if is_written else Tag.TENSOR, value.number)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, Symbolic):
        return value.size
    if isinstance(value, list | tuple | dict):
        return [
            encode(item, is_written=is_written)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
    if isinstance(value, torch.dtype):
        return (Tag.DTYPE, DTYPE_NUMBERS.get(value, _core.OPAQUE_DTYPE))
    return (Tag.OTHER, 0)


def _nest_like(example: Any, leaves: Iterator[Any]) -> Any:
    return (
        [_nest_like(item, leaves) for item in example] if isinstance(example, list | tuple) else next(leaves)
    )


def _has_ordered_items(node: Node, described: _pytorch.Operator) -> bool:
    """Whether an operator on lists writes, at one position, memory that it also uses at another."""
    written: dict[Node, int] = {}
    used: list[tuple[Node, int]] = []
    args: list[Any] = [*node.args, *node.kwargs.values()]
    for place, arg in enumerate(args):
        is_list = isinstance(arg, list | tuple)
        items = [
            (root_of(x), n) for n, x in (enumerate(arg) if is_list else [(-1, arg)]) if isinstance(x, Node)
        ]
        used += items
        written.update(items if is_list and place in described.written else ())
    return any(written.get(root, n) != n for root, n in used)


def _unused_results(node: Node, example: Any) -> set[int]:
    """The positions in a flat tuple of results, after the first, that nothing reads."""
    if not isinstance(example, list | tuple) or len(flatten(example)) != len(example):
        return set()
    if any(user.target is not operator.getitem for user in node.users):
        return set()
    used = {user.args[1] for user in node.users if user.users}
    return {position for position in range(1, len(example)) if position not in used}


class Routing(NamedTuple):
    """Why a call is a step of the host."""

    route: Route
    operator: str
    reason: str
    source: str


class HasGraph(Protocol):
    """A graph, and the attributes that its nodes get."""

    @property
    def graph(self) -> Graph: ...


class Tracer:
    def __init__(
        self, module: HasGraph, options: Options, forward_outputs: int = -1, *, is_exported: bool = False
    ) -> None:
        """An exported graph will run without PyTorch's settings and generators."""
        default_float = DTYPE_NUMBERS[torch.get_default_dtype()]
        # In the step of a loop, ATen's sorts would take most of the time of routing tokens to experts.
        stable_ties = options.repeats or not options.fallback
        self.session = _core.session(
            options.fallback,
            _pytorch.allows_tf32() and not is_exported,
            default_float,
            stable_ties,
            options.precision == "int8",
        )
        self.lock = threading.Lock()  # For compiling in the session, which works without the GIL.
        self.sizes = Sizes(self.session, allows_one=is_exported)
        self.constants: list[torch.Tensor] = []  # The inputs after the graph's own.
        self.steps: list[_core.Step] = []
        self.routes: list[Routing] = []  # For each step.
        self.outputs: list[Any] = []
        # The positions of the outputs that come as pairs, and whether each is a conjugate.
        self.complex_outputs: list[tuple[int, bool]] = []
        # The outputs of a backward half or of a loop miss the Python that views them as complex.
        self._gives_pairs = forward_outputs < 0 and not is_exported and not options.repeats
        self._module, self._is_exported = module, is_exported
        self.options = options
        self.uncapturable: set[int] = set()  # The steps that no CUDA graph can hold.
        self.aliases: dict[int, Alias] = {}  # For the inputs that are saved as aliases, by number.
        self._saved = Saved(module.graph, forward_outputs)
        self._input_count = 0
        self._input_numbers: dict[Node, int] = {}
        self._kept: dict[Node, Traced] = {}
        self._values: dict[Node, Any] = {}
        self._has_pairs = may_be_pairs(module.graph, forward_outputs)
        self._bytes = read_as_bytes(module.graph)
        for node in module.graph.nodes:
            if node.op == "placeholder" and not _pytorch.is_tangent(node):
                self.sizes.bind_lone_symbols(node.meta.get("val"))
        for node in in_binding_order(module.graph):
            self._values[node] = getattr(self, f"_trace_{node.op}")(node)
        # They would keep the nodes alive.
        del self._values, self._kept, self._input_numbers, self._saved, self._bytes

    def _input(self, example: Any, *roles: bool) -> Any:
        """The roles are whether it is a tangent, and whether the caller may overwrite it after the run."""
        self._input_count += 1
        if isinstance(example, torch.SymInt | int) and not isinstance(example, bool):
            size = self.sizes.bind(example, is_extent=False)
            _core.input(self.session, size, *roles)
            return size if isinstance(size, int) else Symbolic(size)
        if not is_plain(example):
            return Traced(_core.input(self.session, OPAQUE, *roles), is_opaque=True)
        origin = origin_of(example)
        return Traced(
            _core.input(self.session, self.sizes.meta(example, origin, binds=True), *roles), origin=origin
        )

    def _trace_placeholder(self, node: Node) -> Any:
        self._input_numbers[node] = self._input_count
        if alias := self._saved.alias_of(node):
            self.aliases[self._input_count] = alias
        example = self._bytes.get(node, node.meta.get("val"))
        value = self._input(example, _pytorch.is_tangent(node), node in self._saved.volatile)
        return self._spelled_out(node, node.meta.get("constant")) or value

    def _spelled_out(self, node: Node, constant: torch.Tensor | None) -> Any:
        if constant is None or not (values := literal_of(constant)):
            return None
        described = _pytorch.describe_operator(LITERAL)
        return self._call(node, LITERAL, {0: values}, constant, described, is_bookkeeping=False)

    def _backward_operand(self, node: Node) -> Any:
        """One that lies in memory which the caller can reach is read from there."""
        value, kept = self._values[node], self._saved.kept.get(node)
        if not kept or not isinstance(value, Traced) or value.is_opaque:
            return value
        try:
            meta = self.sizes.meta(node.meta["val"], value.origin, binds=False)
            number = _core.view(self.session, self._kept_tensor(kept, value.origin).number, meta, True)
        except UnknownSizeError:
            return value
        return value if number is None else Traced(number, origin=value.origin)

    def _kept_tensor(self, kept: Kept, origin: Any) -> Traced:
        if kept.node not in self._kept:
            meta = self.sizes.meta(kept.node.meta["val"], origin, binds=False)
            number = self._input_numbers[kept.node] if kept.output is None else kept.output
            self._kept[kept.node] = Traced(_core.kept(self.session, meta, kept.output is not None, number))
            if alias := self._saved.alias_of(*kept):
                self.aliases[self._input_count] = alias
            self._input_count += 1
        return self._kept[kept.node]

    def _trace_get_attr(self, node: Node) -> Any:
        value = operator.attrgetter(str(node.target))(self._module)
        if not isinstance(value, torch.Tensor):
            return value
        if all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users) and (
            literal := self._spelled_out(node, value)
        ):
            return literal
        self.constants.append(value)
        return self._input(value, False, False)

    def _trace_output(self, node: Node) -> None:
        for value in flatten(map_arg(node.args[0], self._values.__getitem__)):
            self.outputs.append(encode(self._as_output(node, value)))

    def _as_output(self, node: Node, value: Any) -> Any:
        """The compiler gives back tensors, ints and None. Any other value is made by a step."""
        if isinstance(value, Traced) and value.is_complex and self._gives_pairs:
            self.complex_outputs.append((len(self.outputs), value.is_conjugate))
        elif isinstance(value, Traced) and value.is_complex:
            return self._copy_complex(node, value, object())
        is_direct = not value.is_number if isinstance(value, Traced) else isinstance(value, Symbolic | None)
        if is_direct or type(value) is int:
            return value
        return self._call(
            node, lambda x: x, {0: value}, object(), _pytorch.Operator("output"), is_bookkeeping=True
        )

    def _pairs_of(self, example: Any) -> Pairs | None:
        return pairs_of(example) if self._has_pairs else None

    def _copy_complex(self, node: Node, value: Traced, example: Any) -> Any:
        """From an opaque tensor to pairs, or back."""
        if self._is_exported:
            raise _core.UnsupportedError("a complex input or output must be given as pairs of real numbers")
        described = _pytorch.Operator("aten.clone.default")
        return self._call(node, _complex_copy, {0: value}, example, described, is_bookkeeping=True)

    def _trace_call_function(self, node: Node) -> Any:
        for operand in node.all_input_nodes:
            value = self._values[operand]
            if isinstance(value, Traced) and value.is_opaque and self._pairs_of(operand.meta.get("val")):
                self._values[operand] = self._copy_complex(node, value, operand.meta["val"])
        value_of = self._backward_operand if node in self._saved.readers else self._values.__getitem__
        given: Any = map_arg((node.args, node.kwargs), value_of)
        args, kwargs = given
        target, example = node.target, self._bytes.get(node, node.meta.get("val"))
        if target is CONVERSION and node.args[0] in self._bytes:
            target, kwargs = FROM_E4M3, {}
        assert callable(target)
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if target is number_at:
            return self._number_at(args[0], node.all_input_nodes[0].meta["val"], args[1])
        described = _pytorch.describe_operator(target)
        if described.name.startswith(IGNORED):
            return None
        if isinstance(example, SYMBOLIC) and (known := self._known_number(example)) is not None:
            return known
        if described.name == "aten._conj.default" and isinstance(args[0], complex):
            return args[0].conjugate()  # As in the gradient of `z * 1j`.
        if described.is_view and (views := self._views(described.name, args[0], example)) is not None:
            return views
        is_python = described.parameters is None and isinstance(example, (*SYMBOLIC, int, float))
        if described.is_view and node.meta.get("must_share_memory"):
            raise _core.UnsupportedError(f"it relies on the memory that {described.name} shares")
        if described.is_view:
            target = _unshared(target, has_pairs=self._has_pairs)
        slots: dict[int | str, Any] = dict(enumerate(args)) | kwargs
        if (position := PACKED_OPERANDS.get(described.name)) is not None:
            slots[position] = self._as_bytes(node, slots[position], node.args[position])
        if MASKED_RESULTS.get(described.name) in slots and "imposed" not in node.meta:
            return self._call_for_each_result(node, target, slots, example, described)
        if example is None and described.name.startswith(ON_LISTS) and _has_ordered_items(node, described):
            return self._call_for_each_item(node, target, slots, described)
        return self._call(
            node,
            target,
            slots,
            example,
            described,
            is_bookkeeping=is_python or described.name.startswith(BOOKKEEPING),
        )

    def _call_for_each_result(
        self,
        node: Node,
        target: Callable[..., Any],
        slots: dict[int | str, Any],
        examples: Any,
        described: _pytorch.Operator,
    ) -> list[Any]:
        """The last comes first, so that a bias's gradient and an image's are next to what they fuse with."""
        position, unused = MASKED_RESULTS[described.name], _unused_results(node, examples)
        results: list[Any] = [None] * len(examples)
        for n in reversed(range(len(examples))):
            if slots[position][n] and examples[n] is not None and n not in unused:
                mask = [other == n for other in range(len(examples))]
                alone = [example if wanted else None for example, wanted in zip(examples, mask, strict=True)]
                results[n] = self._call(
                    node, target, slots | {position: mask}, alone, described, is_bookkeeping=False
                )[n]
        return results

    def _call_for_each_item(
        self,
        node: Node,
        target: Callable[..., Any],
        slots: dict[int | str, Any],
        described: _pytorch.Operator,
    ) -> None:
        if described.name.endswith(WITH_A_TENSOR_OF_FACTORS):
            raise _core.UnsupportedError(f"it gives {described.name} tensors that share memory")
        lists = {key: value for key, value in slots.items() if isinstance(value, list | tuple) and value}
        for n in range(len(slots[0])):
            items = {key: [value[n]] for key, value in lists.items()}
            self._call(node, target, slots | items, None, described, is_bookkeeping=False)

    def _number_at(self, table: Traced, example: Spec, position: int) -> Traced:
        meta = Meta(DTYPE_NUMBERS[example.dtype], DEVICE_NUMBERS[example.device], [], [], position, True)
        number = _core.view(self.session, table.number, meta, False)
        assert number is not None
        return Traced(number, is_number=True)

    def _as_bytes(self, node: Node, codes: Any, source: Any) -> Any:
        """bitsandbytes may keep its codes in a tensor of floats, whose bits no conversion must touch."""
        example = source.meta["val"]
        if not is_plain(example) or example.dtype is torch.uint8:
            return codes
        count = math.prod(example.shape) * example.dtype.itemsize
        flat = Spec.of(torch.uint8, example.device, count)
        return self._call(node, _bytes_of, {0: codes}, flat, _pytorch.Operator("bytes"), is_bookkeeping=True)

    def _known_number(self, example: Any) -> Any:
        if not isinstance(example, torch.SymInt):
            return None
        try:
            size = self.sizes.convert(example)
        except UnknownSizeError:
            return None
        return size if isinstance(size, int) else Symbolic(size)

    def _views(self, name: str, base: Traced, example: Any) -> Any:
        """None unless every result is just a window on the memory of the base."""
        tensors = flatten(example)
        are_known = all(is_plain(tensor) or self._pairs_of(tensor) for tensor in tensors)
        if base.is_opaque or name == "aten.view.dtype" or not are_known:
            return None
        try:
            metas = [self._meta(tensor, base.origin, binds=False) for tensor in tensors]
        except UnknownSizeError:
            return None
        numbers = [_core.view(self.session, base.number, meta, "as_strided" in name) for meta in metas]
        pairs = zip(numbers, metas, strict=True)
        views = [_traced(number, meta, base.origin) for number, meta in pairs if number is not None]
        return _nest_like(example, iter(views)) if len(views) == len(metas) else None

    def _meta(self, example: Any, origin: Any, *, binds: bool) -> Meta:
        pairs: Any = self._pairs_of(example)
        meta = self.sizes.meta(pairs.reals if pairs else example, origin, binds=binds)
        if pairs:
            meta.is_complex, meta.is_conjugate = True, pairs.is_conjugate
        return meta

    def _describe_result(self, example: Any) -> tuple[Any, Any]:
        """What the compiler is told of a result, and its value, which may still lack its tensor's number."""
        if isinstance(example, torch.SymInt):
            size = self.sizes.bind(example, is_extent=False)
            return size, size if isinstance(size, int) else Symbolic(size)
        if example is None or isinstance(example, int | float):
            return None, example
        if type(example) in NUMBER_DTYPES:
            return number_meta(NUMBER_DTYPES[type(example)]), Traced(-1, is_number=True)
        pairs: Any = self._pairs_of(example)
        if not is_plain(example) and not pairs:
            return OPAQUE, Traced(-1, is_opaque=True)
        origin = origin_of(pairs.reals if pairs else example)
        return (meta := self._meta(example, origin, binds=True)), _traced(-1, meta, origin)

    def _generator_facts(self, examples: list[Any]) -> generators.Facts | None:
        if self._is_exported:
            return None
        return (
            generators.facts_of(examples[0].device)
            if examples and is_plain(examples[0])
            else generators.UNKNOWN
        )

    def _call(
        self,
        node: Node,
        target: Callable[..., Any],
        slots: dict[int | str, Any],
        example: Any,
        described: _pytorch.Operator,
        *,
        is_bookkeeping: bool,
    ) -> Any:
        keys: list[int | str] = list(slots)
        values = list(slots.values())
        if described.parameters is not None:
            keys = [n if n in slots else name for n, (name, _) in enumerate(described.parameters)]
            values = [
                slots.get(key, default) for key, (_, default) in zip(keys, described.parameters, strict=True)
            ]
        args = [encode(value, is_written=n in described.written) for n, value in enumerate(values)]

        examples = flatten(example) if example is not None else []
        unused = _unused_results(node, example)
        results = [
            (None, None) if n in unused else self._describe_result(item) for n, item in enumerate(examples)
        ]
        for n, position in enumerate(described.returned):
            if position is not None and n < len(results) and isinstance(values[position], Traced):
                results[n] = encode(values[position]), values[position]
        if example is None and described.name.startswith(ON_LISTS):
            results = [(encode(x), x) for n in sorted(described.written) for x in flatten(values[n])]

        has_effects = described.has_effects and not (is_bookkeeping and described.parameters is None)
        draws = _pytorch.call_draws(target, values, {})
        # ATen's own may be one form among others, and a custom operator often writes a little of a large
        # cache.
        in_place = bool(described.written) and not draws and not described.name.startswith("aten.")
        source = source_of(node)
        imposed: Imposed | None = node.meta.get("imposed") if target is node.target else None
        if imposed and imposed.route is Route.FALLBACK and not self.options.fallback:
            raise _core.UnsupportedError(
                f"{described.name} would fall back to ATen. It is called at {source}"
            )
        lowered = _core.call(
            self.session,
            name=described.name,
            source=source,
            step=len(self.steps),
            args=args,
            results=[told for told, _ in results],
            has_effects=has_effects or bool(imposed),
            checkpoint=_pytorch.checkpoint_of(node),
            is_backward=_pytorch.is_in_a_pass(node),
            is_guard=bool(imposed and imposed.is_guard),
            is_hosts=is_bookkeeping or bool(imposed),
            writes_in_place=in_place,
            generator=self._generator_facts(examples) if draws and not imposed else None,
        )
        route = Route.LIBRARY if target is _complex_copy else lowered.route
        if imposed:
            route, target = imposed.route, imposed.call
        for (_, value), number in zip(results, lowered.tensors, strict=True):
            if isinstance(value, Traced):
                value.number = number
        if route != Route.NATIVE:
            dtypes = {
                n: NUMBER_DTYPES[type(item)] for n, item in enumerate(examples) if type(item) in NUMBER_DTYPES
            }
            ordered = {key: slots[key] for key in keys if key in slots}
            written = [keys[n] for n in described.written]
            dropped, reason = lowered.dropped_arg, lowered.reason
            is_library = route == Route.LIBRARY
            traced = [value for _, value in results]
            step = HostStep(
                target, ordered | ({keys[dropped]: None} if dropped else {}), written, dtypes, traced
            )
            step.writes_in_place = in_place and lowered.route != Route.LIBRARY
            step.is_of_the_library = is_library and not imposed
            step.only_fills = described.name.startswith(FILLING)
            self._add_step(
                step,
                Routing(Route(route), described.name, reason or IMPOSED_FALLBACK, source),
                is_capturable=(
                    is_library
                    and not draws
                    and not (imposed and imposed.is_guard)
                    and not described.name.startswith((*WAITING, PLANNED))
                )
                or target is _bytes_of,
            )
            if is_library and reason:  # The target may still want Fatwood's own form, which has declined.
                step = HostStep(target, ordered, written, dtypes, traced)
                self._add_step(
                    step, Routing(Route.FALLBACK, described.name, reason, source), is_capturable=False
                )
        return None if example is None else _nest_like(example, (value for _, value in results))

    def _add_step(self, step: HostStep, route: Routing, *, is_capturable: bool) -> None:
        if not is_capturable:
            self.uncapturable.add(len(self.steps))
        self.steps.append(step)
        self.routes.append(route)


def _traced(number: int, meta: Meta, origin: Any) -> Traced:
    return Traced(number, origin=origin, is_complex=meta.is_complex, is_conjugate=meta.is_conjugate)


def _unshared(view: Callable[..., Any], *, has_pairs: bool) -> Callable[..., Any]:
    """The compiler takes the results of a step to have memory of their own."""

    def copy(*args: Any, **kwargs: Any) -> Any:
        views = flatten(view(*args, **kwargs))
        return [x.clone() if is_plain(x) or (has_pairs and pairs_of(x)) else x for x in views]

    return copy


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.reshape(-1).view(torch.uint8)


def _complex_copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A tangent may be absent."""
    return None if tensor is None else tensor.clone()
