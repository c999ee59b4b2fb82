"""AOTAutograd, and what it takes to get round its faults."""

import contextlib
import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

from fatwood import _pytorch
from fatwood._pytorch.resizing import whole_resizing
from fatwood._pytorch.values import flatten

__all__ = ["FakeTensor", "FunctionalTensor"]

Boxed = Callable[[list[Any]], Any]

LINALG_CHECK = torch.ops.aten._linalg_check_errors.default

# The kinds of results that are the autograd node's own. Others are made afterwards, as views.
OWN_RESULTS = ("non_alias", "unsafe_view_alias", "custom_function_view")

_keeps_floats = contextvars.ContextVar("keeps_floats", default=False)


def boxed(function: Boxed) -> Boxed:
    """Tells AOTAutograd that a function takes one list, which it may empty."""
    vars(function)["_boxed_call"] = True
    return function


@torch.library.custom_op("fatwood::check_linalg", mutates_args=())
def _check_linalg(info: torch.Tensor, api_name: str, *, is_matrix: bool) -> None:
    LINALG_CHECK(info, api_name, is_matrix=is_matrix)


_check_linalg.register_fake(lambda *_args, **_kwargs: None)

# The same check, which no version of PyTorch takes for dead code.
kept_linalg_check = torch.fx.node.has_side_effect(torch.ops.fatwood.check_linalg.default)


@functools.cache
def _make_tensorifying_optional() -> None:
    """Its only switch is a variable of the environment, which every thread sees and 2.16 reads just once."""

    def unless_kept(tensorify: Callable[..., None], *args: Any) -> None:
        if not _keeps_floats.get():
            tensorify(*args)

    for name in ("graph_compile", "jit_compile_runtime_wrappers"):
        module: Any = sys.modules.get(f"torch._functorch._aot_autograd.{name}")
        if hasattr(module, "tensorify_python_scalars"):
            module.tensorify_python_scalars = functools.partial(unless_kept, module.tensorify_python_scalars)


@contextlib.contextmanager
def _floats_kept_as_numbers() -> Iterator[None]:
    """Leaves out, on this thread, the pass that turns arithmetic on Python's floats into operators.

    That pass computes SymPy's regrouping of the arithmetic. In 2.11 it also takes any float64 input with no
    dimensions for such a float, and drops the operators on it.
    """
    _make_tensorifying_optional()
    token = _keeps_floats.set(True)
    try:
        yield
    finally:
        _keeps_floats.reset(token)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Within it, operators run their real kernels on real tensors."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def capture(
    module: torch.fx.GraphModule,
    inputs: list[Any],
    stages: Any,
    *,
    table: dict[Any, Any],
    inputs_overlap: bool,
) -> tuple[Callable[..., Any], list[int]]:
    """Has AOTAutograd turn Dynamo's graph into functional ATen calls, with any gradients it needs.

    Also tells which inputs the graph may write to.
    """
    backend = aot_autograd(
        fw_compiler=stages.compile_half,
        bw_compiler=stages.compile_half,
        inference_compiler=stages.compile_inference,
        partition_fn=stages.partition,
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
        _floats_kept_as_numbers(),
    ):
        compiled = backend(module, inputs)
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    writes = [given.mutates_data for given in facts.input_info] if facts else [True]
    if len(writes) != len(inputs):  # It has merged inputs that overlap, or added weights.
        return compiled, list(range(len(inputs))) if any(writes) else []
    return compiled, [n for n, is_written in enumerate(writes) if is_written]


def mark_backward_calls(joint: torch.fx.Graph, output_count: int) -> None:
    """2.4 does not say which calls are the backward half's. They follow all that the forward half needs.

    Later versions leave out those of a custom backward function.
    """
    calls = [node for node in joint.nodes if node.op == "call_function"]
    tags = [node.meta.get("partitioner_tag") for node in calls]
    if "is_forward" in tags or any(map(_pytorch.is_backward, calls)):
        start = len(tags) - tags[::-1].index("is_forward") if "is_forward" in tags else len(tags)
        for n, node in enumerate(calls):
            follows = any(_pytorch.is_backward(x) or _pytorch.is_tangent(x) for x in node.all_input_nodes)
            if not tags[n] and (follows or n >= start) and node.target is not torch.ops.aten.copy_.default:
                _pytorch.mark_backward(node)
        return
    writes = [node for node in calls if node.target is torch.ops.aten.copy_.default]
    needed = {
        *flatten(_pytorch.output_node(joint).args[0])[:output_count],
        *(node.args[1] for node in writes),
    }
    for node in itertools.takewhile(lambda node: node not in needed, reversed(calls)):
        if not _pytorch.describe_operator(node.target).has_effects:
            _pytorch.mark_backward(node)


def may_hide_writes(traced: torch.fx.GraphModule) -> bool:
    """Of Dynamo's graph: whether it may write to a tensor that eager then reads with no check of its version.

    AOTAutograd raises the version of every written input, and its own graph does not show how it was written.
    """
    parts = _pytorch.graph_modules(traced)
    names = {str(node.target) for part in parts for node in part.graph.nodes if node.op != "placeholder"}
    return any(cause in name for name in names for cause in ("_get_data_attr", "autograd_function_apply"))


def mark_unversioned(joint: torch.fx.Graph, *, hides_writes: bool) -> None:
    """Marks what eager's backward pass may read whatever its version. Batch norm raises none."""
    hides_writes = hides_writes or any("batch_norm" in str(node.target) for node in joint.nodes)
    for node in joint.nodes:
        if node.meta.get("saved_tensor_with_no_vc_check"):
            node.meta["is_unversioned"] = True
        if hides_writes and node.target is torch.ops.aten.copy_.default:
            node.args[0].meta["is_unversioned"] = True


def results_in_inputs() -> list[int]:
    """The positions of the results that AOTAutograd has just taken for inputs or views of them."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    kinds = [result.output_type.name for result in facts.output_info] if facts else []
    return [n for n, kind in enumerate(kinds) if kind in ("alias_of_input", "is_input")]


def has_only_own_results() -> bool:
    """Whether gradients enter the graph that has just been captured only through new, plain results."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    return (
        facts is not None
        and not any(x.requires_grad and (x.mutates_data or x.mutates_metadata) for x in facts.input_info)
        and all(x.output_type.name in OWN_RESULTS for x in facts.output_info if x.requires_grad)
        and not any(hasattr(x.raw_type, "__tensor_flatten__") for x in facts.output_info)
    )


def facts_of_a_saved_tensor() -> dict[str, Any]:
    """Under DDP, Dynamo calls each part of a graph on fake tensors, and wants a fake for each output."""
    context = TracingContext.try_get()
    if not (context and context.fakify_first_call and context.fake_mode):
        return {}
    with context.fake_mode:
        return {"val": torch.empty(0)}


def node_being_built() -> Any:
    """For a forward program: the autograd node that AOTAutograd is running it for."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "forward" or frame.f_code.co_varnames[:1] != ("ctx",):
        frame = frame.f_back
    return frame.f_locals["ctx"]


def allow_retained_graphs(node: Any) -> None:
    """The setting `donated_buffer` is read again by each backward pass, long after `capture` has ended."""
    node._forward_cls.metadata.bw_donated_idxs = []


def tangent_sources(node: Any) -> list[int]:
    """For each tangent of the joint graph, which of the node's gradients it is, or is a part of."""
    facts = node._forward_cls.metadata
    written = [facts.input_info[n] for n in facts.mutated_inp_runtime_indices]
    has_tangent = [given.mutates_data and given.requires_grad for given in written]
    has_tangent += [
        result.output_type.name in OWN_RESULTS
        and issubclass(result.raw_type, torch.Tensor)
        and getattr(result, "requires_grad_for_backward", result.requires_grad)
        for result in facts.output_info
    ]
    has_tangent += [True] * facts.num_intermediate_bases
    positions = [n for n, has_one in enumerate(has_tangent) if has_one]
    parts = [getattr(tangent, "arg_count", 1) for tangent in facts.subclass_tangent_meta]
    return [n for n, count in zip(positions, parts, strict=False) for _ in range(count)]


def parts_of_subclass_gradients(node: Any) -> list[int]:
    """The positions of the backward program's results that AOTAutograd wraps in a subclass of tensors."""
    gradients = getattr(node._forward_cls.maybe_subclass_metadata, "grad_input_metas", None) or ()
    wrapped = (gradient for gradient in gradients if hasattr(gradient, "flat_tensor_start_idx"))
    return [gradient.flat_tensor_start_idx + n for gradient in wrapped for n in range(gradient.arg_count)]


def innermost(tensor: Any) -> Any:
    """The first plain tensor that a subclass wraps."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)
