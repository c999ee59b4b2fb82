"""Inputs that share memory with one that is written become views of a single flat input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec
from fatwood._bridge.overlaps import Sharing, overlapping, sharing_of, with_writes
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.tape import Tape
from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch.nodes import Node


@dataclass
class Layout:
    sharing: dict[Node, Sharing]
    values: list[Value]  # The inputs of the program.

    # Makes those from the tensors of the tape's inputs, unless they are the same.
    gather: Callable[[list[Any]], list[Any]] | None


def overlapping_groups(inputs: Inputs, written: set[Node]) -> list[dict[Node, int]]:
    return with_writes(overlapping({node: held.span for node, held in inputs.items()}), written)


def lay_out(inputs: Inputs, tape: Tape) -> Layout:
    written = {node for node, value in tape.inputs.items() if value in tape.written}
    groups = overlapping_groups(inputs, written)
    sharing = sharing_of(inputs, groups, written)
    if not groups:
        return Layout(sharing, list(tape.inputs.values()), None)
    for node in (node for group in groups for node in group if node not in tape.inputs):
        tape.add_input(node, node.value)
    positions = {node: n for n, node in enumerate(tape.inputs)}
    alone = [node for node in tape.inputs if not any(node in group for group in groups)]
    values = [tape.inputs[node] for node in alone]
    spans = []
    for group in groups:
        lowest = next(iter(group))
        first = inputs[lowest]
        tensors = [node.value for node in group]
        if len({(x.dtype, _pytorch.storage_identity(x), x.requires_grad) for x in tensors}) > 1:
            raise UnreplayableError(
                f"writes to memory that {lowest.path} shares with a tensor of another kind"
            )
        count = (max(inputs[node].span.stop for node in group) - first.address) // first.element_bytes
        whole = Spec.of(first.spec.dtype, first.spec.device, count)
        values.append(
            tape.merge_inputs({node: place // first.element_bytes for node, place in group.items()}, whole)
        )
        spans.append((positions[lowest], count))
    kept = [positions[node] for node in alone]
    return Layout(
        sharing, values, lambda given: [given[n] for n in kept] + [_span(given[n], c) for n, c in spans]
    )


def _span(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor.detach().as_strided((count,), (1,))
