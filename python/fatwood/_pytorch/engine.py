"""What autograd's engine is doing, for code that it calls."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Edge = tuple[str, int, int]  # A node's name and number, and which of its results.

C: Any = torch._C
ENGINE: Any = torch.autograd.Variable._execution_engine

running_node = C._current_autograd_node
current_pass: Callable[[], int] = C._current_graph_task_id
will_run: Callable[[Any], bool] = C._will_engine_execute_node
after_pass: Callable[[Callable[[], object]], None] = ENGINE.queue_callback


@dataclass
class BackwardPass:
    roots: list[torch.Tensor]
    wanted: list[Edge]  # Its `inputs`, if it was given any.


@dataclass
class Request:
    """What the engine is asked to do."""

    first_nodes: list[Any]
    creates_graph: bool
    accumulates: bool  # Into `.grad`.
    keeps_graph: bool  # Or else each node that runs drops what it has saved.
    wanted: Sequence[
        Any
    ]  # Tensors or `GradientEdge`s. If there are any, only the nodes on the way to them run.


def read_request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """From the arguments of `run_backward`."""
    names = "tensors grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad".split()
    given = dict(zip(names, args, strict=False)) | kwargs
    with C.DisableTorchFunction():
        nodes = [_first_node(root) for root in given["tensors"]]
    accumulates = bool(given.get("accumulate_grad"))
    return Request(nodes, given["create_graph"], accumulates, given["keep_graph"], given.get("inputs") or ())


def _first_node(root: Any) -> Any:
    if isinstance(root, torch.Tensor) and root.is_leaf and root.requires_grad:
        with torch.enable_grad():
            return root.view_as(root).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """The engine has threads of its own for a GPU's nodes, which no profile hook would see."""
    before = C._is_multithreading_enabled()
    C._set_multithreading_enabled(False)
    try:
        yield
    finally:
        C._set_multithreading_enabled(before)


def backward_passes() -> list[BackwardPass]:
    """Those under way. Every thread is searched, since the engine has its own for a GPU's nodes."""
    passes = []
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                roots, given = frame.f_locals["t_outputs"], frame.f_locals["args"]
                tensors = [root for root in roots if isinstance(root, torch.Tensor)]
                passes.append(BackwardPass(tensors, [edge for x in given[3] or () if (edge := edge_of(x))]))
            frame = frame.f_back  # noqa: PLW2901
    return passes


def edge(node: Any, result: int) -> Edge:
    """It keeps no node alive."""
    return node.name(), node._sequence_nr(), result


def edge_of(value: Any) -> Edge | None:
    """Of a tensor or a `GradientEdge`. A leaf has none."""
    node = value.grad_fn if isinstance(value, torch.Tensor) else value.node
    return None if node is None else edge(node, value.output_nr)


def hook_table(tensor: torch.Tensor) -> dict[int, Any]:
    """Of a tensor that has a hook. Later hooks go in it too, and stay there when the tensor is freed."""
    return tensor._backward_hooks  # type: ignore[return-value]


def has_tangent(value: Any) -> bool:
    """For forward-mode differentiation."""
    return (
        isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def outside_batching() -> Iterator[None]:
    """A batched backward pass forbids random operators, even on tensors that are not batched."""
    keys = C.DispatchKeySet(C._dispatch_key_parse("VmapMode"))
    layers = [C._functorch.pop_dynamic_layer_stack() for _ in C._functorch.get_interpreter_stack() or ()]
    try:
        with C._ExcludeDispatchKeyGuard(keys):
            yield
    finally:
        for layer in reversed(layers):
            C._functorch.push_dynamic_layer_stack(layer)


def run_engine(outputs: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor]) -> None:
    """Accumulates into the leaves, since a reentrant checkpoint allows nothing else, and on this thread."""
    with on_this_thread():
        ENGINE.run_backward(
            tuple(outputs), tuple(tangents), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def wants_gradient(node: Any) -> bool:
    """Whether this pass needs what goes to that node."""
    try:
        return node is not None and will_run(node)
    except RuntimeError:  # It will not say so of a leaf whose gradient `autograd.grad` returns.
        return True


def keeps_graph() -> bool:
    """Whether the caller is known to have asked to retain the graph."""
    return bool(getattr(C._autograd, "_get_current_graph_task_keep_graph", bool)())


def release_saved_tensors(node: Any) -> bool:
    """Unless the caller asked to retain the graph. Returns whether they are gone."""
    node.maybe_clear_saved_tensors()
    if hasattr(C._autograd, "_get_current_graph_task_keep_graph"):
        return not keeps_graph()
    try:
        node._raw_saved_tensors  # noqa: B018
    except RuntimeError:
        return True
    return False
