"""Runs a recorded call again on fake tensors, to learn its gradients or how it depends on its sizes.

The state is put back as it was before the call, and afterwards as the call left it. Python must take the very
same way as in the real call, which has shown that there is nothing else that it would do twice.
"""

import builtins
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._capture.record.backward import record_backward
from fatwood._capture.record.checks import Derived, Formula, SizeCheck
from fatwood._capture.record.escapes import Escapes
from fatwood._capture.record.inputs import Input, Inputs
from fatwood._capture.record.recorder import Kwargs, Recorder
from fatwood._capture.record.results import Results
from fatwood._capture.record.symbols import Extent, Symbols
from fatwood._capture.record.tape import UNSEEN
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import Refuse, UnreplayableError
from fatwood._capture.watch.changes import Change, find_changes, rewound
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.state import Node, State
from fatwood._encoding import Spec
from fatwood._pytorch import eager, fakes
from fatwood._values import SYMBOLIC, dense_strides, flatten, hinted, mapped

PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Rehearser(Recorder):
    """Takes whatever depends on data from the real call."""

    def __init__(
        self, real: Recorder, world: fakes.World, inputs: Inputs, monitor: Monitor, refuse: Refuse
    ) -> None:
        super().__init__(inputs, monitor, refuse)
        self.size_checks: dict[int, SizeCheck] = {}  # For each symbol that only a run gives a value.
        self.generator_states: list[tuple[torch.Generator, torch.Tensor]] = []
        self._world = self.world = world
        self._real = real
        self._draws: dict[tuple[Any, ...], Value] = {}
        self._numbers: dict[Any, Value] = {}
        self._data_sizes: dict[Any, Any] = {}

    def formula(self, number: Any) -> Formula:
        return self.world.formula([_pytorch.expression(number)])

    def scope_of(self, function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        return fakes.keeping_symbols(function) if self.world.symbols else super().scope_of(function)

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return super()._operand(value)
        if not (expression := _pytorch.expression(value)).free_symbols:
            return hinted(value)
        if expression not in self._numbers:
            is_backward, self.tape.is_backward = self.tape.is_backward, False
            self._numbers[expression] = self.tape.add_step(Derived(self.formula(value)), (), value)
            self.tape.is_backward = is_backward
        return self._numbers[expression]

    def _answer(self, read: Callable[..., Any], args: Any, kwargs: Kwargs) -> Any:
        if len(self.reads) == len(self._real.reads) or self.tape.is_backward:
            self._refuse("reads the values of a tensor in its backward pass")
        return self._real.reads[len(self.reads)].value

    def _note_draw(self, draw: Value, generator: torch.Generator) -> None:
        """A real number tells where the generator stands. A checkpoint takes it back to an earlier draw."""
        if not any(generator is known for known in self.tape.generators):
            self.generator_states.append((generator, generator.get_state()))
        super()._note_draw(draw, generator)
        mark = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
        first = self._draws.setdefault((generator.device, int(mark)), draw)
        if first is draw:
            return
        with self.tape.graph.inserting_before(first):
            is_backward, self.tape.is_backward = self.tape.is_backward, False
            then = self.tape.add_step(generator.get_state, (), UNSEEN)
            self.tape.is_backward = is_backward
        with self.tape.graph.inserting_before(draw):
            now = self.tape.add_step(lambda state: _swap_state(generator, state), (then,), UNSEEN)
        self.tape.add_step(lambda state: _swap_state(generator, state), (now,), UNSEEN)

    def _size_by_data(self, check: SizeCheck, result: Any) -> Any:
        is_forward = not self.tape.is_backward
        examples = (
            self._real.data_sizes[len(self.data_sizes)] if is_forward else [None] * len(flatten(result))
        )
        self.data_sizes.append(examples)
        sized = (
            self._resized(check, n, *pair)
            for n, pair in enumerate(zip(flatten(result), examples, strict=True))
        )
        return mapped(lambda _: next(sized), result)

    def _resized(self, check: SizeCheck, position: int, fake: Any, example: Any) -> Any:
        if not isinstance(fake, torch.Tensor) or None not in map(hinted, fake.shape):
            return fake
        sizes: list[Any] = list(fake.shape)
        for dim, size in enumerate(sizes):
            if hinted(size) is not None:
                continue
            name = _pytorch.expression(size)
            if not isinstance(example, Spec):
                if name not in self._data_sizes:
                    self._refuse("has sizes in its backward pass that depend on data")
            elif example.shape[dim] < 2:
                self._data_sizes[name] = check.constants[position, dim] = example.shape[dim]
            elif not isinstance(self._data_sizes.get(name), torch.SymInt):
                check.symbols[position, dim] = len(self.world.symbols)
                self.size_checks[len(self.world.symbols)] = check
                self._data_sizes[name] = self.world.new_symbol(example.shape[dim])
            sizes[dim] = self._data_sizes[name]
        return self.world.tensor(fake, sizes, dense_strides(sizes, example.stride() if example else None))


def _swap_state(generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    before = generator.get_state()
    generator.set_state(state)
    return before


def _in_real_layouts(recorder: Rehearser, fake: Results, real: Results) -> dict[int, torch.Tensor]:
    """Meta functions and kernels may disagree on channels-last. A result with its own memory is copied."""
    roots = [recorder.tape.root_of(value) for value in fake.outputs]
    copies = {}
    with recorder:
        for tensor, root, model in zip(fake.tensors, roots, real.tensors, strict=False):
            if roots.count(root) == 1 and tuple(map(hinted, tensor.stride())) != model.stride():
                strides = dense_strides(list(tensor.shape), model.stride())
                copies[id(tensor)] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return copies


def _stand_in(
    world: fakes.World, node: Node, held: Input, symbols: Symbols, values: list[Any]
) -> torch.Tensor:
    spec, rank = held.spec, len(held.spec.shape)
    rules = symbols.rules_of(node, spec)
    sizes = [values[number] if kind is Extent.SYMBOL else number for kind, number in rules[:rank]]
    strides = list(spec.stride())
    ends: dict[int, Any] = {}
    for dim in sorted(range(rank), key=lambda dim: (spec.stride()[dim], spec.shape[dim] == 1)):
        kind, number = rules[rank + dim]
        if kind is not Extent.CONSTANT:
            strides[dim] = values[number] if kind is Extent.SYMBOL else ends.get(strides[dim], strides[dim])
        if spec.shape[dim] > 1:
            ends[spec.shape[dim] * spec.stride()[dim]] = sizes[dim] * strides[dim]
    fake = world.tensor(spec, sizes, strides, spec.storage_offset() * held.needs_offset)
    vars(fake).update(vars(node.value))
    return fake.requires_grad_(held.requires_grad)


@contextlib.contextmanager
def _disguised(monitor: Monitor, real_types: dict[int, type]) -> Iterator[None]:
    """To the user's `isinstance`, each fake value is what it stands for."""

    def isinstance_(value: Any, kinds: Any) -> bool:
        if type(value) in PLAIN_TYPES:
            return issubclass(PLAIN_TYPES[type(value)], kinds)
        if fakes.is_fake(value):
            return issubclass(real_types.get(id(value), torch.Tensor), kinds)
        return builtins.isinstance(value, kinds)

    namespaces = [namespace for namespace in monitor.namespaces.values() if "isinstance" not in namespace]
    for namespace in namespaces:
        namespace["isinstance"] = isinstance_
    try:
        yield
    finally:
        for namespace in namespaces:
            del namespace["isinstance"]


class Rehearsal:
    def __init__(self, state: State, inputs: Inputs, monitor: Monitor, refuse: Refuse, real: Trace) -> None:
        self._state, self._inputs, self._monitor, self._refuse, self._real = (
            state,
            inputs,
            monitor,
            refuse,
            real,
        )

    def run(self, symbols: Symbols, real_recorder: Recorder, real_changes: list[Change]) -> Trace:
        world = fakes.World()
        recorder = Rehearser(real_recorder, world, self._inputs, self._monitor, self._refuse)
        values = [world.new_symbol(hint) for hint in symbols.hints]
        recorder.tape.symbols = [recorder.tape.placeholder("symbol", value) for value in values]
        replaced: dict[Node, Any] = {node: values[number] for node, number in symbols.numbers.items()}
        real_types = {}
        for node, held in self._inputs.items():
            is_written = self._real.tape.inputs.get(node) in self._real.tape.written
            if held.requires_grad or is_written or node in symbols.rules:
                fake = replaced[node] = _stand_in(world, node, held, symbols, values)
                recorder.tape.add_input(node, fake)
                real_types[id(fake)] = type(node.value)
        with contextlib.ExitStack() as stack:
            stack.callback(
                lambda: [generator.set_state(state) for generator, state in recorder.generator_states]
            )
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(fakes.quietly())
            stack.enter_context(fakes.plain_division())
            if eager.saved_tensor_hooks(True):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
            stack.enter_context(rewound(self._state, real_changes, replaced))
            stack.enter_context(_disguised(self._monitor, real_types))
            stack.enter_context(self._monitor.watching())
            trace = self._forward(recorder, symbols)
            if any(tensor.requires_grad for tensor in trace.results.tensors):
                leaves = {node: fake for node, fake in replaced.items() if isinstance(fake, torch.Tensor)}
                record_backward(recorder, world, trace, leaves, self._monitor.call)
                if len(find_changes(self._state)) != len(trace.changes):
                    raise UnreplayableError("changes the state in its backward pass")
        self._share_assumptions(recorder, trace)
        return trace

    def _forward(self, recorder: Rehearser, symbols: Symbols) -> Trace:
        state = self._state
        escapes = Escapes(recorder, self._inputs, self._monitor, self._refuse, self._real.outline)
        with recorder, escapes:
            result = self._monitor.call(state.function.value, *state.args.value, **state.kwargs.value)
        changes = find_changes(state)
        results = Results(state, recorder.tape, result, changes, (self._real.results, recorder.formula))
        real = self._real
        if (
            symbols.hints
            and results.strides != real.results.strides
            and results.outline == real.results.outline
        ):
            copies = _in_real_layouts(recorder, results, real.results)
            results = Results(state, recorder.tape, result, changes, (real.results, recorder.formula), copies)
        has_other_strides = bool(symbols.hints) and results.strides != real.results.strides
        if escapes.outline != real.outline or results.outline != real.results.outline or has_other_strides:
            raise UnreplayableError("ends another way when its tensors are fake")
        return Trace(recorder.tape, results, changes, escapes.outline, symbols)

    def _share_assumptions(self, recorder: Rehearser, trace: Trace) -> None:
        """Each is checked as soon as all its symbols have values."""
        world = recorder.world
        numbers = {symbol: n for n, symbol in enumerate(world.symbols)}
        relations: dict[int, list[Any]] = {}
        for relation in world.assumptions():
            check = recorder.size_checks.get(max(map(numbers.__getitem__, relation.free_symbols), default=-1))
            relations.setdefault(id(check), []).append(relation)
        for check in recorder.size_checks.values():
            check.holds = world.formula(relations[id(check)])
        trace.symbol_count = len(world.symbols)
        if id(None) in relations:
            trace.holds = world.formula(relations[id(None)])
            if not trace.holds(trace.symbols.hints):
                raise UnreplayableError("has sizes whose relations cannot be checked")
