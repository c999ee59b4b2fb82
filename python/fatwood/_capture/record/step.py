"""What makes a call a training step: it uses `.grad`, or runs a backward pass of its own.

Autograd's engine runs such a pass for real, and its operators go on the tape like any others, so a replay
needs no autograd. That is right only if the pass stays within the call and ends at plain leaves.

The `.grad` of a tensor joins the state when it is first used. Tensors are never copied for a rehearsal, whose
gradients go to their fakes, so changes to `.grad` are kept apart from other changes.
"""

from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.tape import Tape
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.changes import Change, set_field
from fatwood._capture.watch.kinds import Kind
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.state import State
from fatwood._pytorch import autograd, eager, engine
from fatwood._pytorch.values import tensors_in

MOST_PASSES = 64  # A call with more is a whole loop of training, which a recording would unroll.


class Step:
    def __init__(self, state: State, inputs: Inputs, tape: Tape, refuse: Refuse) -> None:
        self.is_under_way = False
        self.uses_grad = False  # Or else its passes only give derivatives to the call, as in a force field.
        self.passes = 0
        self.leaves: set[Node] = set()  # The inputs that a pass has reached.
        self.cleared: set[Node] = set()  # Those whose `.grad` was set to None before any operator ran.
        # In a rehearsal, whether a tensor is a fake. No other may get a gradient.
        self.is_fake: Callable[[torch.Tensor], bool] | None = None
        self._state, self._inputs, self._tape, self._refuse = state, inputs, tape, refuse
        self._freed: set[Any] = set()  # The nodes of autograd's graph that have lost their saved tensors.

    def note_gradient(self, tensor: torch.Tensor) -> None:
        """Its `.grad` is about to be read or set."""
        self.is_under_way = self.uses_grad = True
        if self.is_fake:
            if not self.is_fake(tensor):
                self._refuse("uses `.grad` in a way that a rehearsal cannot follow")
        elif node := self._inputs.touch(tensor):
            with eager.without_function_modes():
                if not tensor.is_leaf:
                    self._refuse(f"uses `.grad` of {node.path}, which is not a leaf")
                elif (gradient := self._state.add_gradient(node)) is not None:
                    self._inputs.touch(gradient)

    def note_clearing(self, tensor: torch.Tensor) -> None:
        if not self._tape.has_calls and (node := self._inputs.touch(tensor)):
            self.cleared.add(node)

    def note_pass(self, request: engine.Request) -> None:
        """The engine is about to run it."""
        self.is_under_way = True
        self.passes += 1
        if self.passes > MOST_PASSES:
            self._refuse(f"runs more than {MOST_PASSES} backward passes")
        if torch.is_anomaly_enabled() or (request.creates_graph and request.accumulates):
            self._refuse("runs a backward pass that detects anomalies, or gives `.grad` a history")
        with eager.without_function_modes():
            tensors = [node for node in self._state.nodes if node.kind is Kind.TENSOR]
            earlier = {node.value.grad_fn for node in tensors} - {None}
            nodes = list(autograd.nodes_behind(request.first_nodes, earlier))
            ends = earlier.intersection(nodes)
            reached = [node for node in tensors if node.value.grad_fn in ends]
            if reached and not self._stops_at(reached, request):
                self._refuse(f"runs a backward pass through {reached[0].path}, which it has not made")
                return
            nodes = [node for node in nodes if node not in ends]
            for node in nodes:
                if (leaf := autograd.leaf_of(node)) is not None:
                    self._note_leaf(leaf, node, accumulates=request.accumulates)
            if not request.keeps_graph:
                wanted = tensors_in(request.wanted)
                running = autograd.nodes_before(nodes, wanted) if request.wanted else nodes
                self._freed.update(filter(autograd.saves_tensors, running))

    def _stops_at(self, reached: list[Node], request: engine.Request) -> bool:
        """Whether the pass has no need to go behind these inputs, whatever histories they may have later.

        Nothing that the call has made lies there, and no tensor lies behind itself.
        """
        wanted = tensors_in(request.wanted)
        if request.accumulates or not wanted or len(wanted) < len(request.wanted):
            return False
        given = {self._state.by_identity.get(id(tensor)) for tensor in wanted} - {None}
        if not given:
            return True
        node, *others = reached
        if others or given != {node} or autograd.has_hooks(node.value):
            return False
        self._state.add_reading(node, autograd.has_hooks)
        return True

    def _note_leaf(self, leaf: torch.Tensor, accumulator: Any, *, accumulates: bool) -> None:
        if accumulates:
            self.note_gradient(leaf)
        if self.is_fake:
            return
        if node := self._inputs.touch(leaf):
            self.leaves.add(node)
            if not autograd.is_plain_leaf(leaf) or autograd.has_python_hooks(accumulator):
                self._refuse(f"runs a backward pass to {node.path}, which has a hook or a `grad_dtype`")
        elif not self._tape.value_of(leaf):
            self._refuse("runs a backward pass to a tensor that it got from nowhere that can be guarded")

    def has_spent(self, tensor: torch.Tensor) -> bool:
        """Whether another backward pass from it would raise, since a part of its graph is freed."""
        return bool(self._freed) and any(
            node in self._freed for node in autograd.nodes_behind([tensor.grad_fn])
        )

    def changes(self, gradient_of: Callable[[Node], Any] = lambda node: node.value.grad) -> list[Change]:
        pairs = ((node, old.value, gradient_of(node)) for node, old in self._state.gradients.items())
        return [Change(node, set_field, "grad", old, new) for node, old, new in pairs if new is not old]

    def release(self) -> None:
        """Autograd's graph holds the user's weights."""
        self._freed.clear()
