"""Dynamo and AOTAutograd, and what it takes to get round their faults."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

__all__ = ["default_partition"]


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
