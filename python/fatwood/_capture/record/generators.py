"""Lets a recording draw from whichever generator a call brings, as a server makes one for each request.

The steps that draw then take theirs from the call, and the guards check only its device.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fatwood._bridge.steps import Given, Private
from fatwood._capture.record.tape import Tape
from fatwood._capture.record.trace import Trace
from fatwood._capture.watch.kinds import Kind
from fatwood._capture.watch.natives import owner_of
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.state import State
from fatwood._pytorch import eager

DEVICE_OF = operator.attrgetter("device")


def free_generators(state: State, trace: Trace, probes: Iterable[eager.Probe]) -> list[Node]:
    """Gives those that may now be others. A backward pass may need a generator later, so it keeps its own."""
    if trace.gradients or trace.step:
        return []
    asked = {id(owner_of(getattr(call, "func", call))) for call, _ in probes}  # Such as for its seed.
    defaults = set(map(eager.identity_of, eager.default_generators()))
    nodes = [
        node
        for node in state.nodes
        if node.type is torch.Generator and node not in state.constants and id(node.value) not in asked
        if eager.identity_of(node.value) not in defaults
    ]
    _replace(trace.tape, {eager.identity_of(node.value): Given(n) for n, node in enumerate(nodes)})
    for node in nodes:
        node.kind = Kind.OBJECT
        state.add_reading(node, DEVICE_OF)
    return nodes


def make_private(tape: Tape) -> None:
    """One that the call makes is seeded before each use, so each thread can keep its own."""
    _replace(tape, {eager.identity_of(x): Private(x.device) for x in tape.own_generators})


def _replace(tape: Tape, places: Mapping[int, Given | Private]) -> None:
    def replaced(value: Any) -> Any:
        return places.get(eager.identity_of(value), value) if isinstance(value, torch.Generator) else value

    for value in tape.graph.nodes if places else ():
        value.args, value.kwargs = map_aggregate((value.args, value.kwargs), replaced)
    tape.generators = [x for x in tape.generators if replaced(x) is x]
