"""Writes down a rehearsed call's operators as autograd sees them, so that eager can run them again.

Autograd gives a tensor its history after the operator has returned, and a custom function's outputs theirs
after many operators. So tensors wait in a list until the next operator that runs in grad mode, and are looked
at then. The formula of a custom function is what runs between the hooks of its node in the backward pass.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node as Value
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from fatwood import _pytorch
from fatwood._autograd.linearity import is_linear
from fatwood._autograd.operators import Call, Custom, Number, Operators, Slot
from fatwood._capture.record import operators
from fatwood._capture.record.checks import Formula
from fatwood._capture.record.tape import Tape
from fatwood._core import id
from fatwood._pytorch import autograd, eager, engine
from fatwood._pytorch.autograd import Edge
from fatwood._pytorch.values import SYMBOLIC, flatten, hinted, mapped, tensors_in

OPAQUE_FUNCTION = "has a custom autograd.Function that cannot be repeated, such as a reentrant checkpoint"
FIRST_INNER_SLOT = 1 << 32  # The inputs have the slots below it.


class OperatorLog:
    def __init__(self, tape: Tape) -> None:
        self.operators = Operators()
        self.hook_operands: set[Value] = set()  # What Python has used in the backward pass, outside formulas.
        self.draws_in_backward = False  # A checkpoint that draws the same again does not count.
        self.read_unsaved: set[Value] = set()  # The roots that custom formulas read and have not saved.
        self.custom_gradients: list[tuple[Any, Value]] = []  # Each with the node that gave it.
        self._saved_by_open: set[Value] | None = None  # Roots too, if they are known.
        self._tape = tape
        self._slots: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._slot_count = FIRST_INNER_SLOT
        self._input_slots: dict[Value, int] = {}
        self._inputs_read: set[int] = set()
        self._waiting: list[torch.Tensor] = []
        self._edges: dict[
            Edge, tuple[int, int]
        ] = {}  # The slot, and the number of steps before its first use.
        self._with_history: set[int] = set()  # Of the slots.
        self._customs: dict[Any, Custom] = {}
        self._open: Custom | None = None  # The one whose formula is running.
        self._pass: int | None = None
        self._last_forward_slot = 0
        self._numbers: dict[Any, Number] = {}

    def _slot_of(self, tensor: torch.Tensor) -> int | None:
        held, slot = self._slots.get(id(tensor), (None, None))
        if held and held() is tensor:
            return slot
        if (value := self._tape.value_of(tensor)) is None or not self._tape.is_input(value):
            return None
        if len(self._input_slots) < len(self._tape.inputs):
            first = len(self._tape.symbols)
            self._input_slots = {given: n for n, given in enumerate(self._tape.inputs.values(), first)}
        return self._input_slots[value]

    def _new_slot(self, tensor: torch.Tensor) -> int:
        self._slot_count += 1
        self._slots[id(tensor)] = weakref.ref(tensor), self._slot_count
        return self._slot_count

    def before(self, target: Any, tensors: list[torch.Tensor], caller: types.FrameType) -> None:
        """An operator is about to run on these tensors."""
        if not self._tape.is_backward:
            self._waiting += tensors
            if torch.is_grad_enabled():
                # Autograd may have to work out the history of a view.
                with enable_reentrant_dispatch(), eager.without_function_modes():
                    later = self._perhaps_locked(target, tensors)
                    self._waiting = [tensor for tensor in self._waiting if id(tensor) not in later]
                    self._note_histories()
                    self._waiting += later.values()
        elif self._open and engine.current_pass() != self._pass:
            self.operators.obstacle = OPAQUE_FUNCTION
        elif self._open:  # It may have put a buffer on its `ctx`, where no version is checked.
            for value in filter(None, map(self._tape.value_of, tensors)):
                if self._tape.source_of(value) and self._tape.root_of(value) in self._tape.written:
                    value.meta["is_unversioned"] = True
        elif caller.f_code is not engine.run_engine.__code__:
            self.hook_operands.update(filter(None, map(self._tape.value_of, tensors)))

    def _roots(self, tensors: list[torch.Tensor]) -> set[Value]:
        return {self._tape.root_of(value) for value in map(self._tape.value_of, tensors) if value}

    def _perhaps_locked(self, target: Any, operands: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """After a write, autograd takes a view again to find its history, and locks the view meanwhile.

        This operator may be part of that. To ask for that view's history would then never return.
        """
        if not _pytorch.describe_operator(target).is_view or target is operators.aten.detach.default:
            return {}
        tape = self._tape
        roots = {tape.root_of(value) for value in map(tape.value_of, operands) if value} & tape.written
        views = (tensor for tensor in self._waiting if eager.base_of(tensor) is not None)
        stale = {id(x): x for x in views if (value := tape.value_of(x)) and tape.root_of(value) in roots}
        return {key: x for key, x in stale.items() if not any(x is operand for operand in operands)}

    def after(
        self, target: Any, args: Any, kwargs: dict[str, Any], result: Any, formula: Callable[[Any], Formula]
    ) -> None:
        if self._tape.is_backward and not torch.is_grad_enabled():
            self.draws_in_backward |= bool(_pytorch.call_draws(target, args, kwargs))
            if self._open and self._saved_by_open is not None and engine.current_pass() == self._pass:
                self.read_unsaved |= self._roots(tensors_in([*args, *kwargs.values()])) - self._saved_by_open
        if self._tape.is_backward and (not self._open or torch.is_grad_enabled()):
            return  # In grad mode, it is a checkpoint that runs its forward pass again.
        results = flatten(result)
        written = tensors_in(operators.written_arguments(target, args, kwargs))
        if not written and not tensors_in(results):
            return
        if target is operators.aten.lift_fresh.default:
            call = Call(result.clone().clone, (), {}, [], is_zero=bool(self._open) and _is_zero(args[0]))
        elif found := self._operands((args, kwargs), formula):
            call = Call(target, found[0], found[1], [], torch.is_grad_enabled())
        else:
            for tensor in written:
                self._slots.pop(id(tensor), None)
            return
        if self._open and _pytorch.call_draws(target, args, kwargs):
            return  # A checkpoint has set the generator back for it.
        call.results = [
            self._new_slot(x) if isinstance(x, torch.Tensor) and not any(x is w for w in written) else None
            for x in results
        ]
        if self._open:
            self._open.calls.append(call)
            if autograd.is_inside_custom_function():
                self.operators.obstacle_to_second_derivative = (
                    "has one autograd.Function inside another's backward"
                )
            return
        self.operators.steps.append(call)
        self._waiting += tensors_in(results)
        only_written = set(map(self._slot_of, written))
        if (
            any(call.results) and "batch_norm" not in _pytorch.describe_operator(target).name
        ):  # Its results ignore its statistics.
            only_written = set()
        self._inputs_read.update(set(call.reads) - only_written)

    def _operands(self, given: Any, formula: Callable[[Any], Formula]) -> Any:
        """None if a tensor is not known."""
        unknown = []

        def operand(value: Any) -> Any:
            if isinstance(value, SYMBOLIC):
                if (expression := _pytorch.expression(value)) not in self._numbers:
                    if not expression.free_symbols:
                        return hinted(value)
                    self._numbers[expression] = Number(formula(value))
                return self._numbers[expression]
            if not isinstance(value, torch.Tensor):
                return value
            if (slot := self._find(value)) is None:
                return unknown.append(value)
            return Slot(slot)

        found = mapped(operand, given)
        return None if unknown else found

    def _find(self, tensor: torch.Tensor) -> int | None:
        """Autograd unpacks a saved tensor as a new object, which only its history identifies."""
        if (self._open or self._tape.open_passes) and tensor.requires_grad and eager.base_of(tensor) is None:
            slot, _ = self._edges.get(autograd.edge_of(tensor), (self._slot_of(tensor), 0))
            return slot
        return self._slot_of(tensor)

    def _note_histories(self) -> None:
        steps = self.operators.steps
        waiting, self._waiting = self._waiting, []
        new: dict[Any, dict[int, int]] = {}  # The outputs of each custom function.
        edges: dict[Edge, int] = {}
        for tensor in waiting:
            if (slot := self._slot_of(tensor)) is None:
                continue
            if not tensor.requires_grad:
                if slot in self._with_history:
                    self._with_history.remove(slot)
                    steps.append(Call(torch.Tensor.detach, (Slot(slot),), {}, [slot]))
                continue
            self._with_history.add(slot)
            with contextlib.suppress(RuntimeError):  # Autograd denies some views a history.
                if (edge := autograd.edge_of(tensor)) not in self._edges:
                    # A view that autograd has taken again shares its history with the copy, which is newer.
                    edges[edge] = min(slot, edges.get(edge, slot))
        for edge, slot in edges.items():
            self._edges[edge] = slot, len(steps)
            if autograd.is_custom(edge[0]) and edge[0] not in self._customs:
                new.setdefault(edge[0], {})[edge[1]] = slot
        for node, outputs in new.items():
            sources = autograd.edges_from(node)
            if all(edge is None or edge in self._edges for edge in sources):
                self._customs[node] = Custom([edge and self._edges[edge][0] for edge in sources], outputs)
                steps.append(self._customs[node])
                self._edges |= {(node, number): (slot, len(steps)) for number, slot in outputs.items()}

    def end_forward(self, results: Mapping[int, torch.Tensor], nodes: Iterable[Any]) -> None:
        """`nodes` are those of autograd's graph."""
        tape, found = self._tape, self.operators
        self._waiting += results.values()
        self._note_histories()
        for n, result in results.items():
            if (edge := autograd.edge_of(result)) in self._edges:
                found.results[n] = self._edges[edge]
                if autograd.may_save_its_result(edge[0]):
                    found.self_saving.add(n)
            else:
                found.obstacle = "has a result whose history its operators do not repeat"
        inputs = enumerate(tape.inputs.values(), len(tape.symbols))
        found.written = {n for n, value in inputs if value in tape.written}
        found.updated = found.written & self._inputs_read
        found.generators = list(tape.generators)
        for node in filter(autograd.is_custom, nodes):
            if node not in self._customs:
                found.obstacle = OPAQUE_FUNCTION
                continue
            if autograd.asks_for_grad_mode(node):
                found.obstacle_to_second_derivative = "has a custom backward that depends on grad mode"
            saved = autograd.peek_at_saved(node)
            roots = None if saved is None else self._roots(saved)
            node.register_prehook(functools.partial(self._begin_formula, self._customs[node], roots))
            node.register_hook(self._end_formula)

    def _begin_formula(self, custom: Custom, saved: set[Value] | None, tangents: Any) -> None:
        self._open, self._saved_by_open = custom, saved
        custom.tangents = {n: self._new_slot(x) for n, x in enumerate(tangents) if x is not None}
        self._pass = engine.current_pass()

    def _end_formula(self, gradients: Any, _tangents: Any) -> None:
        custom = self._open
        assert custom
        custom.gradients = [None if x is None else self._find(x) for x in gradients]
        values = filter(None, map(self._tape.value_of, tensors_in(gradients)))
        self.custom_gradients += [(engine.running_node(), value) for value in values]
        custom.drop_unused_calls()
        is_known = [x is None for x in gradients] == [slot is None for slot in custom.gradients]
        is_known &= max(custom.saved, default=0) <= self._last_forward_slot
        if not is_known or not custom.tangents.keys() <= custom.outputs.keys():
            self.operators.obstacle = OPAQUE_FUNCTION
        if not is_linear(custom) and not self.operators.obstacle_to_second_derivative:
            self.operators.obstacle_to_second_derivative = "has a custom backward that may not be linear"
        if any(slot in custom.saved for n, slot in custom.outputs.items() if n not in custom.tangents):
            self.operators.obstacle_to_second_derivative = "has a custom function that saves an unused output"
        self._open = None

    @contextlib.contextmanager
    def watching_backward(self) -> Iterator[None]:
        self._last_forward_slot = self._slot_count
        try:
            with _GradModeChanges(self._on_grad_mode) if self._customs else contextlib.nullcontext():
                yield
        finally:
            self._edges.clear()
            self._customs.clear()

    def _on_grad_mode(self) -> None:
        if self._open:
            self.operators.obstacle_to_second_derivative = "has a custom backward that is not differentiable"


def _is_zero(constant: torch.Tensor) -> bool:
    return type(constant) is torch.Tensor and constant.is_cpu and not constant.dim() and not constant.tolist()


class _GradModeChanges(TorchFunctionMode):
    """A backward pass is recorded with grad mode off, so its operators cannot show what turns it off."""

    def __init__(self, tell: Callable[[], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is autograd.set_grad_enabled:
            self._tell()
        return func(*args, **(kwargs or {}))
