"""Which of the caller's tensors eager saves for the backward pass, as a joint graph shows it.

The compiler is free to choose what else it saves. But the caller may change these before the backward pass,
through `.data` or by another call, and eager's gradients then follow the change.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.results import is_view
from fatwood._pytorch.values import SYMBOLIC, flatten, hinted


class Kept(NamedTuple):
    """An input that the forward half updates, or a result."""

    node: Node
    output: int | None  # Its position, if it is a result.


class Alias(NamedTuple):
    """What is saved in the place of a tensor. It has the same memory, and `x.data = y` leaves it alone."""

    make: Callable[[torch.Tensor], torch.Tensor]
    output: int | None = None  # The result that it is made from, if that is not the saved tensor.


class Saved:
    def __init__(self, graph: Graph, forward_outputs: int) -> None:
        calls = [node for node in graph.nodes if node.op == "call_function"]
        late = {node for node in calls if _pytorch.is_backward(node)}
        self.readers = {node for node in late if not isinstance(node.meta.get("val"), SYMBOLIC)}
        self.kept: dict[Node, Kept] = {}  # For the operands of the readers that lie in such a tensor.
        self.viewed: set[Node] = set()  # The inputs that eager saves only views of.
        self.volatile = _pytorch.inputs_overwritten_afterwards(
            graph
        )  # The caller may change these meanwhile.
        self._unversioned: set[Node] = set()  # Eager reads these even after a write in place.
        if not late:
            return
        roots: dict[Node, Node] = {}
        for node in graph.nodes:
            roots[node] = roots[base] if (base := _base_of(node)) else node
        unversioned = {roots[node] for node in graph.nodes if node.meta.get("is_unversioned")}
        self._unversioned = {node for node in graph.nodes if roots[node] in unversioned}
        operands = {operand for node in self.readers for operand in node.all_input_nodes} - late
        inputs = {node for node in graph.nodes if node.op == "placeholder" and not _pytorch.is_tangent(node)}
        self.volatile |= inputs - {roots[operand] for operand in operands}

        results = flatten(_pytorch.output_node(graph).args[0])[: max(forward_outputs, 0)]
        places = {
            roots[result]: Kept(result, n)
            for n, result in sorted(filter(lambda pair: _is_dense(pair[1]), enumerate(results)), key=_length)
            if roots[result].op == "call_function"
        }
        for node in calls:
            for written in _written(node) if node not in late else ():
                if (root := roots[written]) in inputs and _is_dense(root):
                    # A recording writes in place. AOTAutograd only copies the new value in at the end.
                    if isinstance(root.meta["val"], Spec):
                        places[root] = Kept(root, None)
                    elif _is_laid_out_alike(new := node.all_input_nodes[-1], root):
                        places[roots[new]] = Kept(root, None)
        for operand in operands:
            kept = places.get(roots[operand])
            example: Any = operand.meta.get("val")
            is_saved = "recompute" not in roots[operand].meta  # A checkpoint saves nothing that it computes.
            if kept and is_saved and is_plain(example) and example.dtype is kept.node.meta["val"].dtype:
                self.kept[operand] = kept
        self.viewed = {roots[x] for x in operands if x.op == "call_function" and is_view(x)} & inputs
        self.viewed = {node for node in self.viewed - operands if is_plain(node.meta.get("val"))}

    def alias_of(self, node: Node, output: int | None = None) -> Alias | None:
        """For an input, or else the result in this position."""
        if node in self._unversioned and is_plain(node.meta.get("val")):
            return Alias(operator.attrgetter("data"))
        return Alias(torch.Tensor.detach, output) if output is not None or node in self.viewed else None


def _written(node: Node) -> list[Node]:
    if node.op != "call_function" or not callable(node.target):
        return []
    positions = _pytorch.describe_operator(node.target).written
    return [
        x for n, arg in enumerate(node.args) if n in positions for x in flatten(arg) if isinstance(x, Node)
    ]


def _base_of(node: Node) -> Node | None:
    """The operand whose memory the node's tensor shares."""
    if node.op != "call_function":
        return None
    if is_view(node):
        return node.all_input_nodes[0]
    return written[0] if len(written := _written(node)) == 1 and is_plain(node.meta.get("val")) else None


def root_of(node: Node) -> Node:
    """The first tensor that has its memory."""
    while base := _base_of(node):
        node = base
    return node


def _length(result: tuple[int, Node]) -> int:
    return math.prod(map(hinted, result[1].meta["val"].shape))


def _layout(node: Node) -> list[tuple[int, int]]:
    example = node.meta["val"]
    pairs = zip(map(hinted, example.stride()), map(hinted, example.shape), strict=True)
    return [(stride, size) for stride, size in pairs if size != 1]


def _is_dense(node: object) -> bool:
    if not (isinstance(node, Node) and is_plain(node.meta.get("val"))):
        return False
    if not all(size and stride for stride, size in _layout(node)):
        return False
    end = 1
    for stride, size in sorted(_layout(node)):
        if stride != end:
            return False
        end *= size
    return True


def _is_laid_out_alike(first: Node, second: Node) -> bool:
    offsets = [node.meta["val"].storage_offset() for node in (first, second)] if _is_dense(first) else [None]
    return all(type(offset) is int and not offset for offset in offsets) and _layout(first) == _layout(second)
