"""From a module or an `ExportedProgram` to a flat graph of ATen calls."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.traceback import preserve_node_meta

from fatwood import _core
from fatwood._pytorch import argument, expression, unwrapped_module
from fatwood._pytorch.eager import is_wrapper_class
from fatwood._pytorch.fakes import assuming_little
from fatwood._pytorch.resizing import whole_resizing
from fatwood._pytorch.values import LARGEST_INT

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
SIZE_ASSERTIONS = (torch.ops.aten._assert_scalar.default,)

# Gives one of a program's inputs from the flat ones.
Rebuild = Callable[[Sequence[torch.Tensor]], torch.Tensor]


@dataclass
class FlatProgram:
    """Its placeholders are `symbols`, and then one for each of `names`. Its outputs are dense and its own."""

    module: Any = None
    symbols: list[torch.SymInt] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    weights: list[torch.Tensor | None] = field(default_factory=list)  # None for an input of the user's.
    written: set[int] = field(default_factory=set)
    output_names: list[str] = field(default_factory=list)
    relations: list[Any] = field(default_factory=list)  # Of SymPy, which the sizes must satisfy.


def _multiply_by_codes(layer: Any, state: Any, x: torch.Tensor) -> Any:
    factor = x.to(layer.compute_dtype or x.dtype)
    bias = None if layer.bias is None else layer.bias.to(factor.dtype)
    return sys.modules["bitsandbytes"].matmul_4bit(factor, layer.weight, state, bias=bias).to(x.dtype)


@contextlib.contextmanager
def _plain_parameters(module: torch.nn.Module) -> Iterator[None]:
    """bitsandbytes' subclass of Parameter cannot be made fake, and may keep its bytes in floats."""
    kind: Any = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", ())
    with contextlib.ExitStack() as undo:
        for layer in (part for part in module.modules() if isinstance(part, kind)):
            codes = torch.nn.Parameter(layer.weight.data.view(torch.uint8), requires_grad=False)
            forward = functools.partial(_multiply_by_codes, layer, layer.weight.quant_state)
            undo.callback(setattr, layer, "weight", layer.weight)
            undo.enter_context(mock.patch.object(layer, "forward", forward))
            layer.weight = codes
        yield


def _mark_as_gguf(kind: Any, layer: Any, _args: Any) -> None:
    weight = layer.weight
    weight.quant_type, weight.as_tensor = kind, lambda: weight


@contextlib.contextmanager
def _marked_gguf_weights(module: torch.nn.Module) -> Iterator[None]:
    """A fake tensor lacks what diffusers' subclass of Parameter has, by which its layer decodes it."""
    kind: Any = getattr(sys.modules.get("diffusers.quantizers.gguf.utils"), "GGUFLinear", ())
    with contextlib.ExitStack() as undo:
        for layer in (part for part in module.modules() if isinstance(part, kind)):
            if hasattr(layer.weight, "quant_type"):
                mark = functools.partial(_mark_as_gguf, layer.weight.quant_type)
                undo.enter_context(layer.register_forward_pre_hook(mark))
                undo.callback(setattr, layer, "weight", layer.weight)
                layer.weight = torch.nn.Parameter(layer.weight.as_tensor(), requires_grad=False)
        yield


@contextlib.contextmanager
def _assuming_little() -> Iterator[None]:
    """A fake convolution asks which of ATen's kernels would run, and so assumes bounds on the sizes."""
    plain = vars(torch._C)["_ConvBackend"].Slow2d
    with (
        mock.patch.object(torch._C, "_select_conv_backend", lambda *_, **__: plain),
        whole_resizing(),
        assuming_little(),
    ):
        yield


def program_of(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError("an ExportedProgram has its dynamic shapes already")
        return model
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fatwood.export takes a module or an ExportedProgram, not {type(model).__name__}")
    model = unwrapped_module(model)
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    with torch.no_grad(), _plain_parameters(model), _marked_gguf_weights(model), _assuming_little():
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    vars(program)["_fatwood_parameters"] = list(inspect.signature(model.forward).parameters.values())
    return program


def _paths(spec: Any) -> list[list[str]]:
    """For each leaf of a tree, the keys that lead to it."""
    if spec.is_leaf():
        return [[]]
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    keys = getattr(spec.context, "_fields", spec.context)
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # A dataclass.
    if not isinstance(keys, list | tuple) or len(keys) != len(children):
        keys = range(len(children))
    return [[str(key), *path] for key, child in zip(keys, children, strict=True) for path in _paths(child)]


def _input_names(program: ExportedProgram) -> list[str]:
    known = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    given = vars(program).get("_fatwood_parameters", ())
    known = [p.name for p in given if p.kind <= p.POSITIONAL_OR_KEYWORD] or known
    positional = {str(n): name for n, name in enumerate(known)}
    return [
        ".".join([positional.get(key, f"arg{key}") if side == "0" else key, *rest])
        for side, key, *rest in _paths(program.call_spec.in_spec)
    ]


def _public_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.bfloat16 else dtype  # NumPy has no bfloat16.


def _attend(query: Any, key: Any, value: Any, mask: Any, *settings: Any) -> torch.Tensor:
    dropout, is_causal, scale = settings
    grouping = {} if statically_known_true(query.shape[1] == key.shape[1]) else {"enable_gqa": True}
    result: torch.Tensor = ATTENTION(query, key, value, mask, dropout, is_causal, scale=scale, **grouping)
    return result


_library: Any = torch.library.Library("fatwood", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale) -> Tensor"
)
_library.impl("attention", _attend, "CompositeExplicitAutograd")


class _KeepingAttention(Interpreter):
    """PyTorch would take attention apart for the kernel that it picks.

    Where none suits the example, as with a mask that is broadcast along the keys, that is matmuls in float32.
    """

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if target is ATTENTION:
            names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
            operands = [argument(target, args, kwargs, name) for name in names]
            if _is_plain_attention(*operands):
                return torch.ops.fatwood.attention.default(*operands)
        return super().call_function(target, args, kwargs)


def _is_plain_attention(query: Any, key: Any, value: Any, mask: Any, dropout: float, *_: Any) -> bool:
    """Whether it has four dimensions, a constant width and no dropout, and only its mask broadcasts."""
    if dropout or any(x.dim() != 4 for x in (query, key, value)) or type(query.shape[3]) is not int:
        return False
    pairs = [(query.shape[0], key.shape[0]), *zip(key.shape[:3], value.shape[:3], strict=True)]
    return (
        all(statically_known_true(first == second) for first, second in pairs)
        and all(statically_known_true(size > 0) for x in (query, key, value) for size in x.shape)
        and statically_known_true(query.shape[1] % key.shape[1] == 0)
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


class _Flattener:
    def __init__(self, program: ExportedProgram) -> None:
        self.flat = FlatProgram()
        self._program = program
        self._originals = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
        self._mode: Any = detect_fake_mode(self._originals)
        self._examples: list[torch.Tensor] = []
        self._sources: list[int | None] = []  # For each of the program's inputs, unless it is a constant.
        self._shared: dict[Any, int] = {}
        self._wrappers: dict[int, Rebuild] = {}  # By their places among the program's inputs.
        names = iter(_input_names(program))
        for spec, original in zip(program.graph_signature.input_specs, self._originals, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self._sources.append(self._add_input(next(names), original))
                continue
            weight = program.state_dict.get(spec.target or "", program.constants.get(spec.target or ""))
            if is_wrapper_class(type(weight)):
                self._wrappers[len(self._sources)] = self._add_parts(spec.target or "", weight)
                self._sources.append(None)
            else:
                self._sources.append(self._add_weight(spec.target or spec.arg.name, weight))
        self._orders = list(map(self._order_of_copy, self._sources, self._originals))
        self._add_symbols()

    def _order_of_copy(self, source: int | None, original: Any) -> list[int] | None:
        """The order of its dimensions, if the program takes an input in another type or layout."""
        if source is None or self.flat.weights[source] is not None:
            return None
        strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in original.stride()]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return None if original.is_contiguous() and original.dtype is self._examples[source].dtype else order

    def _add_symbols(self) -> None:
        shapes = self._mode.shape_env
        sizes: list[Any] = [size for example in self._examples for size in example.shape]
        varying = [size for size in sizes if isinstance(size, torch.SymInt)]
        symbols = dict.fromkeys(
            symbol for size in varying for symbol in sorted(expression(size).free_symbols, key=str)
        )
        hints = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
        self.flat.symbols = [shapes.create_symintnode(symbol, hint=int(hints[symbol])) for symbol in symbols]

    def _add(self, name: str, weight: torch.Tensor | None, example: torch.Tensor) -> int:
        self.flat.names.append(name)
        self.flat.weights.append(weight)
        self._examples.append(example)
        return len(self._examples) - 1

    def _add_input(self, name: str, original: Any) -> int | None:
        if isinstance(original, torch.SymInt | torch.SymFloat):
            raise _core.UnsupportedError(f"the input {name} is a number that varies: pass it as a tensor")
        if not isinstance(original, torch.Tensor):
            return None
        return self._add(name, None, original.new_empty(original.shape, dtype=_public_dtype(original.dtype)))

    def _add_parts(self, name: str, weight: Any) -> Rebuild:
        """A weight that wraps other tensors, as torchao's do, is made anew from those at each call."""
        if not is_wrapper_class(type(weight)):
            return operator.itemgetter(self._add_weight(name, weight))
        keys, context = weight.__tensor_flatten__()
        parts = {key: self._add_parts(f"{name}.{key}", getattr(weight, key)) for key in keys}
        return lambda tensors: type(weight).__tensor_unflatten__(
            {key: part(tensors) for key, part in parts.items()}, context, weight.shape, weight.stride()
        )

    def _add_weight(self, name: str, weight: Any) -> int:
        if not isinstance(weight, torch.Tensor) or weight.is_meta or weight.layout is not torch.strided:
            raise _core.UnsupportedError(f"{name} is not a plain tensor with values")
        weight = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
        key = weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
        if key not in self._shared:
            with self._mode:
                example = torch.empty_like(
                    torch.empty_strided(
                        weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
                    )
                )
            self._shared[key] = self._add(name, weight.data, example)
        return self._shared[key]

    def _run(self, *given: Any) -> list[torch.Tensor]:
        program, inputs, copies = self._program, [], {}
        tensors = given[len(self.flat.symbols) :]
        for source, original, order in zip(self._sources, self._originals, self._orders, strict=True):
            value = original if source is None else tensors[source]
            if source is not None and order is not None:
                value = copies[source] = torch.empty_permuted(
                    value.shape, order, dtype=original.dtype, device=value.device
                ).copy_(value)
            elif source is not None and self.flat.weights[source] is not None and original.is_complex():
                value = torch.view_as_complex(value)
            inputs.append(value)
        for place, rebuild in self._wrappers.items():
            inputs[place] = rebuild(tensors)
        versions = [tensor._version for tensor in tensors]
        with preserve_node_meta():
            results = _KeepingAttention(program.graph_module).run(*inputs)
        signature, outputs = program.graph_signature, []
        targets = {
            spec.target or spec.arg.name: value
            for spec, value in zip(signature.input_specs, inputs, strict=True)
        }
        paths = iter(_paths(program.call_spec.out_spec))
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind is not OutputKind.USER_OUTPUT:
                targets[spec.target].copy_(result)
                continue
            path = next(paths)
            if isinstance(result, int | float | torch.SymInt):
                result = torch.full((), result, dtype=torch.float64 if isinstance(result, float) else None)  # noqa: PLW2901
            if isinstance(result, torch.Tensor):
                outputs.append(
                    result.new_empty(result.shape, dtype=_public_dtype(result.dtype)).copy_(result)
                )
                self.flat.output_names.append(
                    ".".join(path) if path and not path[0].isdigit() else ".".join(["output", *path])
                )
        for source, copy in copies.items():
            if copy._version > 1:
                tensors[source].copy_(copy)
        self.flat.written = {n for n, tensor in enumerate(tensors) if tensor._version != versions[n]}
        return outputs

    def trace(self, table: dict[Any, Any]) -> GraphModule:
        with self._mode, enable_python_dispatcher(), torch.no_grad(), _assuming_little():
            module: GraphModule = make_fx(self._run, table, _allow_non_fake_inputs=True)(
                *self.flat.symbols, *self._examples
            )
        return module

    def add_relations(self, module: GraphModule) -> None:
        """What the graph asserts of its sizes is taken out of it, and becomes one too."""
        shapes = self._mode.shape_env
        symbols = dict.fromkeys(symbol.node.expr for symbol in self.flat.symbols)
        relations = [guard.expr for guard in shapes.guards]
        relations += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
        for symbol in symbols:
            bounds = self._program.range_constraints.get(symbol) or shapes.var_to_range[symbol]
            # As in PyTorch, a least size of 2 only says that 1 was not traced apart.
            limits = (
                symbol >= bounds.lower if bounds.lower > 2 else None,
                symbol <= bounds.upper if bounds.upper < LARGEST_INT else None,
            )
            relations += [limit for limit in limits if limit is not None]
        for node in list(module.graph.nodes):
            truth = (
                node.args[0].meta.get("val")
                if node.target in SIZE_ASSERTIONS and node.args[0] is not True
                else None
            )
            if isinstance(truth, torch.SymBool) and truth.node.expr.free_symbols <= symbols.keys():
                relations.append(truth.node.expr)
                module.graph.erase_node(node)
        replaced = (relation.xreplace(shapes.replacements) for relation in relations)
        self.flat.relations = [
            r for r in dict.fromkeys(replaced) if r.free_symbols and r.free_symbols <= symbols.keys()
        ]


def flatten(program: ExportedProgram, table: dict[Any, Any]) -> FlatProgram:
    flattener = _Flattener(program)
    flattener.flat.module = flattener.trace(table)
    flattener.add_relations(flattener.flat.module)
    return flattener.flat
