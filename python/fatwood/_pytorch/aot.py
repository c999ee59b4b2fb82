"""Dynamo and AOTAutograd, and what it takes to get round their faults."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert, utils
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor

from fatwood._inspect.journal import Event, Kind
from fatwood._pytorch.resizing import whole_resizing

__all__ = ["FakeTensor", "default_partition"]


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that a function takes one list, which it may empty."""
    vars(function)["_boxed_call"] = True
    return function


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
    """The pass that makes tensors of Python floats has faults.

    In 2.11 it takes any float64 input with no dimensions for such a float, and drops the operators on it. In
    2.8 it fails on a float that is read from a tensor of the graph's own.
    """
    for node in graph.nodes:
        example = node.meta.get("example_value") if node.op == "placeholder" else None
        is_like_a_float = (
            isinstance(example, torch.Tensor) and example.dtype is torch.float64 and not example.dim()
        )
        is_read = node.target == "item" and getattr(node.args[0], "op", None) != "placeholder"
        if is_read or (is_like_a_float and any(user.target != "item" for user in node.users)):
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
) -> tuple[Callable[..., Any], list[int]]:
    """Has AOTAutograd turn Dynamo's graph into functional ATen calls, with any gradients it needs.

    Also tells which inputs the graph may write to.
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
    settings = {
        # Fatwood never writes to a saved tensor, so `retain_graph` need not be refused.
        "donated_buffer": False,
        # A gradient would lose elements in the strides of a result that overlaps itself.
        "guess_tangent_strides_as_outputs": False,
    }
    if inputs_overlap:  # It would replay the views of one input on the base of them all.
        settings["view_replay_for_aliased_outputs"] = False
    with (
        aot_config.patch({key: value for key, value in settings.items() if hasattr(aot_config, key)}),
        whole_resizing(),
        _tensors_kept_from_floats(module.graph),
    ):
        compiled = backend(module, inputs)
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    writes = [given.mutates_data for given in facts.input_info] if facts else [True]
    if len(writes) != len(inputs):  # It has merged inputs that overlap, or added weights.
        return compiled, list(range(len(inputs))) if any(writes) else []
    return compiled, [n for n, is_written in enumerate(writes) if is_written]


def results_in_inputs() -> list[int]:
    """The positions of the results that AOTAutograd has just taken for inputs or views of them."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    kinds = [result.output_type.name for result in facts.output_info] if facts else []
    return [n for n, kind in enumerate(kinds) if kind in ("alias_of_input", "is_input")]


def held_tensors(module: torch.fx.GraphModule) -> list[tuple[Any, str, Any]]:
    """2.4 leaves PyTorch's modules whole in a graph, and AOTAutograd keeps the weights that they have now."""
    parts = list(module.modules())[1:]
    tables = (table for part in parts for table in (part._parameters, part._buffers))
    return [(table, name, tensor) for table in tables for name, tensor in table.items()]


def facts_of_a_saved_tensor() -> dict[str, Any]:
    """Under DDP, Dynamo calls each part of a graph on fake tensors, and wants a fake for each output."""
    context = TracingContext.try_get()
    if not (context and context.fakify_first_call and context.fake_mode):
        return {}
    with context.fake_mode:
        return {"val": torch.empty(0)}


def traced_function() -> str:
    """The name of the function whose graph Dynamo is handing over."""
    code = getattr(getattr(symbolic_convert.tls, "current_tx", None), "f_code", None)
    return str(getattr(code, "co_qualname", None) or getattr(code, "co_name", "a graph"))


def events_of_dynamo() -> Iterator[Event]:
    """Since it was last reset."""
    for broken in utils.graph_break_reasons:
        frame = broken.user_stack[-1] if broken.user_stack else None
        line = f"{frame.filename}:{frame.lineno}" if frame else "an unknown line"
        yield Event(
            Kind.BREAK, frame.name if frame else "a function", f"Dynamo: {_gist(broken.reason)}", line
        )
    for code, failures in utils.guard_failures.items():
        for failure in failures:
            yield Event(
                Kind.RECOMPILE, code.co_name, _gist(failure), f"{code.co_filename}:{code.co_firstlineno}"
            )


def _gist(reason: object) -> str:
    """Dynamo goes on with hints and stacks."""
    lines = [line.strip() for line in str(reason).splitlines() if line.strip()]
    explained = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    return re.sub(r"^\d+/\d+: |\s+# .*", "", (explained or lines or [""])[0])
