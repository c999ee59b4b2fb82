"""Every use of PyTorch's private names, and every difference between its versions."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

__all__ = ["default_partition"]

# These share memory with their first argument, although their schemas do not say so.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}

# Operators outside Core ATen's table whose decompositions are sound, and end in lowered operators.
RARE_OPERATORS = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _euclidean_dist
    _weight_norm_interface aminmax batch_norm_backward col2im cudnn_batch_norm cudnn_batch_norm_backward dist
    glu grid_sampler_2d im2col log_sigmoid_forward multi_margin_loss multilabel_margin_loss_forward
    narrow_copy norm permute_copy renorm tril_indices triu_indices unbind_copy view_copy xlogy
"""


def current_stream_address(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


@dataclass(frozen=True)
class Operator:
    """What the schema of a call's target says. Anything but an ATen-style operator has only a name."""

    name: str
    parameters: tuple[tuple[str, Any], ...] | None = None  # Each one's name and default.
    written: frozenset[int] = frozenset()
    returned: tuple[int | None, ...] = ()  # For each result, the written argument that it is.
    is_view: bool = False
    has_effects: bool = True


@functools.cache
def describe_operator(target: Callable[..., Any]) -> Operator:
    if not isinstance(target, OpOverload):
        return Operator(getattr(target, "__name__", str(target)))
    schema = target._schema
    aliases = {
        position: argument.alias_info.before_set
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    }
    returned = tuple(
        next(
            (
                n
                for n, names in aliases.items()
                if result.alias_info and result.alias_info.before_set == names
            ),
            None,
        )
        for result in schema.returns
    )
    shares_memory = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return Operator(
        name=str(target),
        parameters=tuple((argument.name, argument.default_value) for argument in schema.arguments),
        written=frozenset(aliases),
        returned=returned,
        is_view=target.namespace == "aten"
        and (shares_memory or target.overloadpacket.__name__ in UNDECLARED_VIEWS),
        has_effects=not schema.returns or bool(aliases) or torch.Tag.nondeterministic_seeded in target.tags,
    )


def decompositions(lowered: frozenset[str]) -> dict[Any, Any]:
    """PyTorch's decompositions, for the operators that Fatwood does not lower itself."""
    rare = [getattr(torch.ops.aten, name) for name in RARE_OPERATORS.split() if hasattr(torch.ops.aten, name)]
    table = {**get_decompositions(rare), **dict(core_aten_decompositions().items())}
    return {
        target: function
        for target, function in table.items()
        if isinstance(target, OpOverload)
        and str(target).removeprefix("aten.") not in lowered
        and not describe_operator(target).is_view
    }


def expression(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Its SymPy expression."""
    return value.node.expr


def example_and_bound(value: Any) -> tuple[int | None, int | None]:
    """Its value when traced, and the least that guards allow. A data-dependent size has neither."""
    if value.node.hint is None:
        return None, None
    lower = value.node.shape_env.bound_sympy(value.node.expr).lower
    return int(value.node.hint), int(lower) if lower.is_Integer and abs(lower) < 2**62 else None


def is_tangent(placeholder: torch.fx.Node) -> bool:
    is_backward_state = type(placeholder.meta.get("val")).__name__ == "BackwardState"
    return "tangents" in str(placeholder.target) or is_backward_state


def inputs_overwritten_afterwards(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd to copy in."""
    outputs = next(iter(reversed(graph.nodes))).meta.get("desc") or []
    written = [output.mutated_input for output in outputs if hasattr(output, "mutated_input")]
    return {node for node in graph.nodes if node.op == "placeholder" and node.meta.get("desc") in written}


def is_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else bool(precision == "tf32")


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that a function takes one list, which it may empty."""
    vars(function)["_boxed_call"] = True
    return function


RESIZINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""


def _resize_whole(whole: OpOverload, image: torch.Tensor, size: Any, *rest: Any) -> Any:
    *options, scales = rest
    return whole(image, upsample_compute_output_size(image.shape, size, scales), *options, *(scales or ()))


def _gradient_of_resizing(gradient: torch.Tensor, _size: Any, image_size: Any, *_rest: Any) -> torch.Tensor:
    """A meta function that takes symbolic sizes, as ATen's own do not."""
    return gradient.new_empty(image_size)


@contextlib.contextmanager
def _whole_resizing() -> Iterator[None]:
    """Hides the decompositions forced on resizing, which at some scales pick other pixels than eager."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    names = RESIZINGS.split()
    packets = [getattr(torch.ops.aten, name) for name in names]
    gradients = [getattr(torch.ops.aten, f"{name}_backward").default for name in names]
    targets = [*gradients, *(target for packet in packets for target in (packet.default, packet.vec))]
    kept = {target: dict(target.py_kernels) for target in targets}
    for packet, gradient in zip(packets, gradients, strict=True):
        gradient.py_kernels.setdefault(torch._C.DispatchKey.Meta, _gradient_of_resizing)
        for key in keys:
            packet.default.py_kernels.pop(key, None)
            packet.vec.py_kernels[key] = functools.partial(_resize_whole, packet.default)
    try:
        for target in kept:
            target._dispatch_cache.clear()
        yield
    finally:
        for target, kernels in kept.items():
            target.py_kernels = kernels
            target._dispatch_cache.clear()


def _keep_channels_last_in_padding(module: torch.fx.GraphModule) -> None:
    """Eager's CPU kernels for reflection and replication keep it. Older meta functions do not."""
    for node in list(module.graph.nodes):
        if node.target not in (torch.nn.functional.pad, torch._C._nn.pad) or not node.args:
            continue
        source, padded = node.args[0].meta.get("example_value"), node.meta.get("example_value")
        settings = dict(zip(("pad", "mode"), node.args[1:], strict=False)) | node.kwargs
        if source is None or padded is None or settings.get("mode") not in ("reflect", "replicate"):
            continue
        layout = suggest_memory_format(source)
        if (
            source.is_cpu
            and len(settings["pad"]) == 2 * source.dim() - 4
            and suggest_memory_format(padded) != layout
        ):
            with module.graph.inserting_after(node):
                copy = module.graph.call_method("contiguous", (node,), {"memory_format": layout})
            node.replace_all_uses_with(copy)
            copy.args = (node,)
            module.recompile()


def _tensors_kept_from_floats(graph: torch.fx.Graph) -> contextlib.AbstractContextManager[Any]:
    """2.11 takes any float64 input with no dimensions for a Python float, and drops the operators on it."""
    for node in graph.nodes:
        example = node.meta.get("example_value") if node.op == "placeholder" else None
        is_like_a_float = (
            isinstance(example, torch.Tensor) and example.dtype is torch.float64 and not example.dim()
        )
        if is_like_a_float and any(user.target != "item" for user in node.users):
            return mock.patch.dict(os.environ, TENSORIFY_PYTHON_SCALARS="0")
    return contextlib.nullcontext()


def capture(
    module: torch.fx.GraphModule,
    inputs: list[Any],
    *,
    compile_inference: Callable[..., Any],
    partition: Callable[..., Any],
    compile_half: Callable[..., Any],
    table: dict[Any, Any],
    inputs_overlap: bool,
) -> tuple[Callable[..., Any], bool]:
    """Has AOTAutograd turn Dynamo's graph into functional ATen calls, with any gradients it needs.

    Also tells whether the graph writes to an input.
    """
    _keep_channels_last_in_padding(module)
    backend = aot_autograd(
        fw_compiler=compile_half,
        bw_compiler=compile_half,
        inference_compiler=compile_inference,
        partition_fn=partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )
    # Fatwood never writes to a saved tensor, so `retain_graph` need not be refused.
    settings = {"donated_buffer": False}
    if inputs_overlap:  # It would replay the views of one input on the base of them all.
        settings["view_replay_for_aliased_outputs"] = False
    with (
        aot_config.patch({key: value for key, value in settings.items() if hasattr(aot_config, key)}),
        _whole_resizing(),
        _tensors_kept_from_floats(module.graph),
    ):
        compiled = backend(module, inputs)
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    return compiled, facts is None or any(given.mutates_data for given in facts.input_info)


storage_identity: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_address"]
