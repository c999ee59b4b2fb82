"""Watches AOTAutograd trace Dynamo's graph, and corrects each operator on the spot.

AOTAutograd interprets the graph's nodes, more than once, so the corrections go into the nodes' targets.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fatwood import _pytorch
from fatwood._dynamo import layouts
from fatwood._pytorch import aot, eager
from fatwood._pytorch.values import SYMBOLIC, flatten


class _Corrections(eager.DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aot.LINALG_CHECK and type(args[0]) is aot.FunctionalTensor:
            func = aot.kept_linalg_check
        return layouts.as_in_eager(func, args, kwargs or {}, func(*args, **(kwargs or {})))


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return getattr(owner, name)(*args, **kwargs)
    except (RuntimeError, ValueError):
        if name != "view":
            raise
    # Dynamo has allowed the view with other strides, and has perhaps skipped a branch that copies first.
    return owner.reshape(*args, **kwargs)


def _corrected(module: GraphModule, node: Node) -> Callable[..., Any]:
    call: Any = node.target
    if node.op != "call_function":
        call = (
            functools.partial(_call_method, call) if node.op == "call_method" else module.get_submodule(call)
        )

    def corrected(*args: Any, **kwargs: Any) -> Any:
        with _Corrections():  # type: ignore[no-untyped-call]
            return call(*args, **kwargs)

    return corrected


def _calls_operators(node: Node) -> bool:
    """Not a node that changes a setting, nor one that traces a graph of its own under other modes."""
    example = node.meta.get("example_value")
    is_call = node.op.startswith("call_") and not aot.is_higher_order(node.target)
    return is_call and example is not None and not isinstance(example, SYMBOLIC)


@contextlib.contextmanager
def corrected(module: GraphModule, see: Callable[[Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """The module's code stays as it is, and so does its graph afterwards. `see` gets inputs and results."""
    graphs = _pytorch.graph_modules(module)
    calls = [
        (part, node, node.op, node.target)
        for part in graphs
        for node in part.graph.nodes
        if _calls_operators(node)
    ]
    for part, node, _, _ in calls:
        node.op, node.target = "call_function", _corrected(part, node)

    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]

    def show(*values: Any) -> None:
        see(values[: len(inputs)], values[len(inputs) :])

    output = _pytorch.output_node(module.graph)
    with module.graph.inserting_before(output):
        shown = module.graph.call_function(show, (*inputs, *flatten(output.args[0])))
    try:
        yield
    finally:
        module.graph.erase_node(shown)
        for _, node, op, target in calls:
            node.op, node.target = op, target
