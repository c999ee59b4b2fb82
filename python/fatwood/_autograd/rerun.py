"""Takes the gradients that a compiled backward pass cannot, by running the forward pass again in eager.

That needs the inputs as they were. Eager keeps only some of them, so the caller may change the others, and
copies would slow every step. So they are held as they are, and the plan is run on them once more: if it saves
what it saved the first time, then whatever has changed does not bear on the gradients.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fatwood._autograd.histories import Group, Walk
from fatwood._autograd.operators import Operators
from fatwood._bridge.encoding import is_plain
from fatwood._pytorch import autograd, eager, engine

# How far two runs of a plan may be apart, in the norm. Some kernels add in no fixed order.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5}
LOOSEST_TOLERANCE = 1e-2


class CannotRerunError(Exception):
    """Its text follows the word "it"."""


class History:
    """A tensor's place in autograd's graph, without its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.stand_in = autograd.alias(tensor)
        self.stand_in.data = self._nothing = self.stand_in.new_empty(0)

    def given_to(self, values: torch.Tensor) -> torch.Tensor:
        self.stand_in.data = values
        try:
            return autograd.alias(self.stand_in)
        finally:
            self.stand_in.data = self._nothing


@dataclass
class _Elsewhere:
    """An input that hooks on saved tensors have put away."""

    history: History | None
    fetch: Callable[[Sequence[Any]], torch.Tensor | None]  # It is given the saved tensors.


class Holder:
    """Holds the inputs of each call. `activations` are those that are neither parameters nor buffers."""

    def __init__(self, operators: Operators, activations: Sequence[int]) -> None:
        self._operators = operators
        self._activations = [n for n in activations if n not in operators.updated]

    def before(self, inputs: list[Any]) -> "Held":
        held = inputs.copy()
        for n in self._operators.updated:
            held[n] = held[n].clone()
        return Held(held, [generator.get_state() for generator in self._operators.generators])

    def after(self, held: "Held", saved: Sequence[Any]) -> None:
        """The caller may add a result to an activation in place. Holding that object would make a cycle."""
        inputs, hooks = held.inputs, eager.saved_tensor_hooks(True)
        for n in self._activations:
            if hooks:
                inputs[n] = _put_away(inputs[n], saved, *hooks)
            elif not (inputs[n].is_leaf and inputs[n].requires_grad):  # Autograd forbids that for a weight.
                inputs[n] = autograd.alias(inputs[n])


def _is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = is_plain(first) and is_plain(second) and first.device == second.device
    return is_alike and first.dtype is second.dtype and first.is_set_to(second)


def _put_away(tensor: torch.Tensor, saved: Sequence[Any], pack: Any, unpack: Any) -> _Elsewhere:
    history = History(tensor) if tensor.requires_grad else None
    for n, other in enumerate(saved):
        if other is tensor or (type(other) is torch.Tensor and _is_alias(other, tensor)):
            return _Elsewhere(history, lambda tensors: tensors[n])  # noqa: B023
    with torch.no_grad():
        packed = pack(tensor.detach())
    return _Elsewhere(history, lambda _: unpack(packed))


@dataclass(slots=True)
class Held:
    inputs: list[Any]
    generator_states: list[torch.Tensor]


class Rerun:
    """One eager graph of a call. Each result's part of it ends at the results that it was computed from."""

    def __init__(
        self,
        operators: Operators,
        held: Held,
        symbols: Sequence[Any],
        saved: Sequence[Any],
        run_plan: Callable[[list[Any]], Sequence[Any]],
    ) -> None:
        """`saved` has None for each tensor that is gone. `run_plan` gives those that it would save now."""
        self._operators, self._held, self._symbols = operators, held, symbols
        with self._as_in_the_call():
            self._given = [self._fetch(value, saved) for value in held.inputs]
            with torch.no_grad():
                self._saved_again = run_plan(self._fresh(self._given))
        self._results: dict[int, torch.Tensor] = {}
        self._histories: Mapping[int, History] = {}
        self._diverted: dict[int, dict[int, torch.Tensor]] = {}  # For a result, its gradient in each pass.
        self._creates_graph = torch.is_grad_enabled()
        self._is_busy = threading.Lock()  # It is held while the first derivative is taken.
        self._stops: dict[int, torch.Tensor] = {}
        self._inputs: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def _as_in_the_call(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for manager in (engine.outside_batching(), torch.enable_grad()):
                stack.enter_context(manager)
            stack.enter_context(eager.without_autocast())
            stack.enter_context(eager.without_subclasses())
            for generator, state in zip(self._operators.generators, self._held.generator_states, strict=True):
                stack.callback(functools.partial(generator.set_state, generator.get_state()))
                generator.set_state(state)
            yield

    @staticmethod
    def _fetch(value: Any, saved: Sequence[Any]) -> Any:
        if not isinstance(value, _Elsewhere):
            return value
        if (tensor := value.fetch(saved)) is None:
            raise CannotRerunError("has had an input freed by an earlier backward pass")
        return value.history.given_to(tensor) if value.history else tensor

    def _fresh(self, inputs: list[Any]) -> list[Any]:
        return [value.clone() if n in self._operators.written else value for n, value in enumerate(inputs)]

    def check(self, saved: Mapping[int, torch.Tensor]) -> None:
        with engine.outside_batching(), torch.no_grad():
            if not all(_is_alike(tensor, self._saved_again[n]) for n, tensor in saved.items()):
                raise CannotRerunError("has had an input changed since it was called")

    def build(self, differentiable: Sequence[int], histories: Mapping[int, History]) -> None:
        """Where a result has a history, each use of it leads there, as a second derivative must."""
        self._histories = histories
        with self._as_in_the_call(), contextlib.ExitStack() as stack:
            inputs, needed = self._given.copy(), set(differentiable)
            for n, given in enumerate(self._given):
                if not isinstance(given, torch.Tensor):
                    continue
                if given.is_leaf and given.requires_grad != (n in needed):
                    # It may have been frozen or thawed since the call. Eager's graph has the edges of that
                    # time, and yet a formula that has saved the leaf itself sees it as it is now.
                    stack.callback(given.requires_grad_, given.requires_grad)
                    given.requires_grad_(n in needed)
                elif n in needed:  # An alias keeps the hooks of a parameter from running twice.
                    inputs[n] = autograd.alias(given)
                else:
                    inputs[n] = given.detach()
            self._inputs = {n: inputs[n] for n in differentiable}
            self._operators.run(self._fresh(inputs), self._symbols, self)

    def before_result(self, result: int, operand: torch.Tensor) -> torch.Tensor:
        if not self._creates_graph or result not in self._histories:
            return operand
        self._diverted[result] = {}
        target = self._histories[result].stand_in
        relayed: torch.Tensor = _Relay.apply(self._diverted[result], operand, target)
        return relayed

    def after_result(self, result: int, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.grad_fn:
            raise CannotRerunError("has a result whose history its operators do not repeat")
        if result in self._diverted:
            divert = functools.partial(_divert, self._diverted[result], tensor.output_nr, self._is_busy)
            tensor.grad_fn.register_prehook(divert)
        history = self._histories.get(result)
        self._results[result] = tensor
        self._stops[result] = history.given_to(tensor) if history else autograd.alias(tensor)
        return self._stops[result]

    def of_results(self, results: Sequence[int], tangents: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return self._gradients({n: self._stops[n] for n in results}, tangents)

    def of_inputs(self, inputs: Sequence[int], tangents: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """A leaf that has been frozen since the call takes no gradient."""
        return self._gradients({n: self._inputs[n] for n in inputs if self._inputs[n].grad_fn}, tangents)

    def _gradients(
        self, ends: Mapping[int, torch.Tensor], tangents: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        if not ends or not tangents:
            return {}
        outputs = [self._results[n] for n in tangents]
        with self._is_busy:
            found = torch.autograd.grad(
                outputs, [*ends.values()], [*tangents.values()], True, self._creates_graph, allow_unused=True
            )
        return {n: gradient for n, gradient in zip(ends, found, strict=True) if gradient is not None}

    def check_ends(self, group: Group) -> None:
        """A view that was taken of a result before its last write would lead round it."""
        ends = {n: autograd.edge_of(tensor) for n, tensor in self._inputs.items()}
        first_stop = len(self._given)
        ends |= {first_stop + n: autograd.edge_of(tensor) for n, tensor in self._stops.items()}
        edge = autograd.edge_of(self._results[group.results[0]])
        if Walk([edge], ends).nearest({})[edge[0]][1] != group.inputs | group.parents << first_stop:
            raise CannotRerunError("has a result whose history its operators do not repeat")


def _divert(diverted: dict[int, torch.Tensor], position: int, is_busy: Any, gradients: Any) -> Any:
    if is_busy.locked() or gradients[position] is None:
        return None
    diverted[engine.current_pass()] = gradients[position]
    return *gradients[:position], None, *gradients[position + 1 :]


class _Relay(torch.autograd.Function):
    """An operator such as tanh saves its result, and a second derivative comes back through that.

    It must reach the result that the caller has, which may have hooks. So `_divert` takes it from the
    operator, and this node, which lies just before the operator, hands it on.
    """

    @staticmethod
    def forward(ctx: Any, diverted: dict[int, Any], operand: torch.Tensor, _result: torch.Tensor) -> Any:
        ctx.diverted = diverted
        ctx.set_materialize_grads(False)
        return operand.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None, gradient, ctx.diverted.pop(engine.current_pass(), None)


def _is_alike(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, torch.Tensor):
        return True
    if first.shape != second.shape:
        return False
    if torch.equal(first, second):
        return True
    tolerance = TOLERANCES.get(first.dtype, LOOSEST_TOLERANCE)
    if not first.is_floating_point():
        return bool((first != second).sum() <= TOLERANCES[torch.float32] * first.numel())
    first, second = (tensor.double().nan_to_num(0, 0, 0) for tensor in (first, second))
    return bool((first - second).norm() <= tolerance * first.norm())
