"""The ways in which tracing loses track of what a write to one tensor does to other tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._bridge.overlaps import Sharing, overlapping, sharing_of
from fatwood._bridge.results import is_view
from fatwood._pytorch import aot
from fatwood._pytorch.values import byte_range, flatten


def _bytes_of(tensor: torch.Tensor) -> range:
    return byte_range(tensor, int(tensor.storage_offset()) * tensor.element_size(), tensor.element_size())


class _Rule(NamedTuple):
    position: int
    element_bytes: int
    sharing: Sharing


class Overlaps:
    """Which inputs share memory. Dynamo has no guard on that."""

    def __init__(self, examples: Sequence[Any]) -> None:
        kinds = (torch.Tensor, torch.nn.Parameter, aot.FakeTensor)  # Under DDP, the examples are fakes.
        tensors = {n: value for n, value in enumerate(examples) if type(value) in kinds and is_plain(value)}
        self._element_bytes = {n: tensor.element_size() for n, tensor in tensors.items()}
        sharers: dict[int, list[int]] = {}  # Tracing only knows of what shares a storage.
        for n, tensor in tensors.items():
            sharers.setdefault(_pytorch.storage_identity(tensor), []).append(n)
        self._groups: list[dict[int, int]] = []
        for positions in sharers.values():
            spans = {n: _bytes_of(tensors[n]) for n in positions if len(positions) > 1}
            self._groups += overlapping(spans)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def guard(self, written: Sequence[int]) -> Callable[[tuple[Any, ...]], bool]:
        """A function that tells whether writes to these inputs would reach the same others as when traced."""
        sharing = sharing_of(self._element_bytes, self._groups, set(written))
        rules = _core.overlap_rules([_Rule(n, size, sharing[n]) for n, size in self._element_bytes.items()])
        first = next(iter(sharing), 0)
        return lambda inputs: type(inputs[first]) is aot.FakeTensor or _core.overlaps_hold(inputs, rules)


def _tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    examples: list[Any] = [node.meta.get("example_value") for node in nodes]
    return list(filter(is_plain, examples))


def _inputs(graph: Graph) -> list[torch.Tensor]:
    return _tensors(node for node in graph.nodes if node.op == "placeholder")


def _storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    return set(map(_pytorch.storage_identity, tensors))


def replaces_memory(traced: GraphModule) -> bool:
    """Of Dynamo's graph: whether it gives a tensor other memory, as an assignment to `.data` does.

    A plan could only write the new value to the old memory, which other tensors may share.
    """
    parts = _pytorch.graph_modules(traced)
    targets = (node.target for part in parts for node in part.graph.nodes if node.op.startswith("call_"))
    names = {getattr(target, "__name__", str(target)).partition(".")[0] for target in targets}
    return not names.isdisjoint(("set_", "shallow_copy_data_", "resize_storage_bytes_"))


def returns_a_symbolic_view_of_an_input(graph: Graph) -> bool:
    """Of Dynamo's graph. If a written input overlaps another, AOTAutograd rebuilds that view wrongly."""
    inputs, results = _inputs(graph), _tensors(_pytorch.output_node(graph).all_input_nodes)
    is_symbolic = any(isinstance(size, torch.SymInt) for tensor in inputs for size in tensor.shape)
    return is_symbolic and not _storages(inputs).isdisjoint(_storages(results))


def takes_a_copy_for_a_view(graph: Graph) -> bool:
    """Of Dynamo's graph. AOTAutograd may make a written input dense, so that `contiguous` is a view."""
    results, positions = flatten(_pytorch.output_node(graph).args[0]), aot.results_in_inputs()
    views = _tensors(result for n, result in enumerate(results) if n in positions)
    return not _storages(views) <= _storages(_inputs(graph))


def return_views_of_inputs_themselves(graph: Graph, output_count: int) -> None:
    """A result that is a view of a written input is traced as a view of the input's new value.

    AOTAutograd then applies that view's strides and offset to the input, whose own may differ.
    """
    output = _pytorch.output_node(graph)
    writes = [node for node in graph.nodes if node.target is torch.ops.aten.copy_.default]
    inputs = {node.args[1]: node.args[0] for node in writes if node.args[0].op == "placeholder"}

    def on_input(node: Any) -> Any:
        if not isinstance(node, Node) or node in inputs:
            return inputs.get(node) if isinstance(node, Node) else None
        if not is_view(node) or "as_strided" in str(node.target) or (base := on_input(node.args[0])) is None:
            return None
        with graph.inserting_before(output):
            copy = graph.node_copy(node, lambda arg: base if arg is node.args[0] else arg)
        examples: Any = map_arg((copy.args, copy.kwargs), lambda arg: arg.meta["val"])
        assert callable(node.target)
        try:
            copy.meta["val"] = node.target(*examples[0], **examples[1])
        except (RuntimeError, ValueError):  # In eager it is a copy, which `takes_a_copy_for_a_view` finds.
            graph.erase_node(copy)
            return None
        return copy

    if inputs:
        results = list(output.args[0])
        count = len(results) if output_count < 0 else output_count
        output.args = (tuple([on_input(result) or result for result in results[:count]] + results[count:]),)
