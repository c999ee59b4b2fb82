"""Runs a recorded call again on fake tensors, to learn its gradients or how it depends on its sizes.

It runs on a private copy of the state as it was before the call. Python must take the very same way as in the
real call, which has shown that there is nothing else that it would do twice.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node as Value
from torch.fx.node import map_arg

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec
from fatwood._capture.record import masks, operators
from fatwood._capture.record.backward import record_backward
from fatwood._capture.record.checks import Derived, Formula, SizeCheck, ValueRead
from fatwood._capture.record.counts import Counts
from fatwood._capture.record.effects import Effects
from fatwood._capture.record.escapes import Escapes
from fatwood._capture.record.inputs import Input, Inputs
from fatwood._capture.record.isolation import Body, Isolation, Loan, is_only_thread
from fatwood._capture.record.masks import Masks
from fatwood._capture.record.measures import Measures
from fatwood._capture.record.numbers import Arithmetic, is_number, present_value
from fatwood._capture.record.recorder import MOST_READS, NO_SCOPE, Kwargs, Read, Recorder, Way
from fatwood._capture.record.recurrence import find_unrolling, has_varying_guards
from fatwood._capture.record.results import Results
from fatwood._capture.record.scalars import Scalars, Term
from fatwood._capture.record.substitution import Substitution
from fatwood._capture.record.symbols import Symbols
from fatwood._capture.record.tape import UNSEEN
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import Refuse, UnreplayableError
from fatwood._capture.watch import logs
from fatwood._capture.watch.bytecode import reads_of
from fatwood._capture.watch.changes import Change, find_changes, is_same
from fatwood._capture.watch.late_reads import places_read
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.nodes import Node
from fatwood._core import Extent
from fatwood._pytorch import eager, fakes
from fatwood._pytorch.values import LARGEST_INT, SYMBOLIC, dense_strides, flatten, hinted, mapped, tensors_in


class Rehearser(Recorder):
    """Takes whatever depends on data from the real call."""

    substitution: Substitution

    def __init__(
        self, real: Recorder, symbols: Symbols, inputs: Inputs, monitor: Monitor, refuse: Refuse
    ) -> None:
        super().__init__(inputs, monitor, refuse)
        self.symbols = symbols
        self.is_logging = not real.step.uses_grad  # No result of a training step has a backward pass.
        self._world = self.world = fakes.World()
        self._real = real
        self.scalars, self.step.is_fake = Scalars(self.tape, real.scalars), fakes.is_fake
        # Of the inputs that are read early, each with its place.
        self._items: dict[Any, tuple[Any, int]] = {}
        self.arithmetic = Arithmetic(self.world, monitor, self.new_symbol)
        self._measures = self.arithmetic.measures = Measures(
            self.tape, self.floats, self.arithmetic, self._note_check
        )
        self.checks: list[Read] = []  # The guards on measures.
        self._draws: dict[tuple[Any, ...], Value] = {}
        self._numbers: dict[Any, Value] = {}
        self._data_sizes: dict[Any, Any] = {}
        self.counts = Counts(self.world, self.tape, symbols.counts)
        self._masks = Masks(self)

    def new_symbol(self, hint: int | float, stage: int) -> Any:
        """One of the first stage is an input of the plan. A step of the plan reads any other."""
        symbol = self.world.new_symbol(hint, stage)
        if stage:
            self._operand(symbol)
        else:
            self.symbols.hints.append(hint)
            self.tape.symbols.append(self.tape.placeholder("symbol", symbol))
        return symbol

    def formula(self, number: Any) -> Formula:
        return self.arithmetic.formula(number)

    def scope_of(self, function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        return (fakes.keeping_symbols(function) if self.world.symbols else None) or NO_SCOPE

    def _value_of(self, tensor: torch.Tensor) -> Value | None:
        if id(tensor) in self.substitution.fakes:
            self._refuse("hands a tensor to PyTorch in a way that a rehearsal cannot follow")
        return super()._value_of(tensor)

    def _run(self, target: Any, args: Any, kwargs: Kwargs) -> Any:
        if operators.only_writes(target) and not _has_symbols(tensors_in(args)):
            return None  # Its fake could only check the sizes, as the real call has done.
        result = super()._run(target, args, kwargs)
        for scalar in (
            _pytorch.argument(target, args, kwargs, name) for name in _pytorch.scalar_parameters(target)
        ):
            if isinstance(scalar, torch.SymInt | torch.SymFloat):
                for dtype in {tensor.dtype for tensor in tensors_in([*args, result])}:
                    _keep_in_range(scalar, dtype)
        return result

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return super()._operand(value)
        if (expression := _pytorch.expression(value)) not in self._numbers:
            if not expression.free_symbols:
                return hinted(value)
            # The compiler can then build it of its parts, and so too any stride that follows from it.
            for count in self.counts.parts_of(expression):
                self._operand(count)
            is_backward, self.tape.is_backward = self.tape.is_backward, False
            self._numbers[expression] = self.tape.add_step(Derived(self.formula(value)), (), value)
            self.tape.is_backward = is_backward
        return self._numbers[expression]

    def _answer(self, read: Callable[..., Any], args: Any, kwargs: Kwargs) -> Any:
        if len(self.reads) == len(self._real.reads) or self.tape.is_backward:
            self._refuse("reads the values of a tensor in its backward pass")
        return self._next_read(Way.FIXED)

    def _next_read(self, way: Way) -> Any:
        reads = self._real.reads[len(self.reads) : len(self.reads) + 1]
        if [read.way for read in reads] != [way]:
            self._refuse("reads other values when its tensors are fake")
        return reads[0].value

    def note_layout(self, tensor: torch.Tensor) -> None:
        self.counts.note_layout(tensor)

    def wants_symbol_for_next_read(self) -> bool:
        return len(self.reads) in self.counts.wishes.reads

    def _guard_read(self, read: Callable[..., Any], operands: Any, result: Any) -> Any:
        if (position := len(self.reads) - 1) not in self.counts.wishes.reads:
            return super()._guard_read(read, operands, result)
        check = ValueRead(read)
        self.note_guard(self.tape.add_step(check, operands, None, is_guard=True))
        counts = iter(self.counts.read(position, check, flatten(result)))
        return mapped(lambda _: next(counts), result)

    def new_fake(self, like: Any, sizes: Any, strides: Any) -> torch.Tensor:
        return self.world.tensor(like, sizes, strides)

    def value_for(self, tensor: torch.Tensor) -> Value:
        value: Value = self._operand(tensor)
        return value

    def _call(
        self, target: Any, args: Any, kwargs: Kwargs, tensors: Sequence[Any], written: Sequence[Any]
    ) -> Any:
        is_selecting = target in masks.SELECTING and operators.may_size_by_data(target, args, kwargs)
        if is_selecting or target in masks.PUTS:
            is_real = is_selecting and not self.tape.is_backward
            examples = self._real.data_sizes[len(self.data_sizes)] if is_real else [None]
            if (result := self._masks.take_apart(target, args, kwargs, examples[0])) is not None:
                self.data_sizes += [examples] * is_selecting
                return result
        return super()._call(target, args, kwargs, tensors, written)

    def next_drawn(self) -> Any:
        return self._next_read(Way.DRAWN)

    def operand_of(self, number: Any) -> Any:
        return self._operand(self.arithmetic.plain(number))

    def fake_for(self, value: Value) -> torch.Tensor:
        spec = value.meta["val"]
        self.tape.bind(fake := self.world.tensor(spec, spec.shape, spec.stride()), value)
        return fake

    def restart(self, generator: torch.Generator) -> None:
        """It has been seeded, so `_note_draw` must take no later draw for an earlier one."""
        self.substitution.private_generator(generator).manual_seed(len(self.tape.graph.nodes))

    def _note_check(self, guard: Value, expected: Any) -> None:
        self.note_guard(guard)
        self.checks.append(Read(guard.meta["source"], expected, is_checked=True))
        if len(self.checks) > MOST_READS:
            self._refuse(f"reads the values of tensors more than {MOST_READS} times")

    def _item(self, tensor: torch.Tensor, way: Way) -> Any:
        if way is Way.MEASURED:
            return self._measures.read(self._operand(tensor), self._next_read(way))
        self.log.operators.obstacle = "reads a counter"
        number = self._evaluated(self.scalars.term_of(tensor))
        if not is_same(present_value(number), self._next_read(way)):
            self._refuse("reads a value that does not follow from its inputs as it seems to")
        return number

    def _evaluated(self, term: Any) -> Any:
        if type(term) is Term:
            return self.arithmetic.apply(term.function, *map(self._evaluated, term.operands))
        if type(term) is not Node:
            return term
        # Each weight has a count of its own. Those that are equal now are one symbol, and must stay equal.
        value = self.scalars.first_value(term)
        if (key := (re.split(r"[.\[]", term.path)[-1], repr(value))) not in self._items:
            _, place = self._items[key] = self.arithmetic.free_number(value)
            self.symbols.hints[place] = value
        number, self.symbols.items[term] = self._items[key]
        return number

    def _note_draw(self, draw: Value, generator: torch.Generator) -> None:
        """A real number tells where the generator stands. A checkpoint takes it back to an earlier draw."""
        super()._note_draw(draw, generator)
        private = self.substitution.private_generator(generator)
        mark = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=private)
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
            elif not isinstance(self._data_sizes.get(name), torch.SymInt):
                self._data_sizes[name] = self.counts.add(check, (position, dim), example.shape[dim])
            sizes[dim] = self._data_sizes[name]
        return self.world.tensor(fake, sizes, dense_strides(sizes, example.stride() if example else None))


def _has_symbols(tensors: list[torch.Tensor]) -> bool:
    return any(type(size) is not int for tensor in tensors for size in tensor.shape)


def _keep_in_range(scalar: Any, dtype: torch.dtype) -> None:
    """A kernel refuses a number that its type cannot hold, and some refuse a negative one for integers.

    So the guards keep a symbol on the side of those limits where it is, or make it a constant.
    """
    if dtype is not torch.bool and not dtype.is_complex and dtype is not torch.float64:
        limit = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
        lowest = -limit if dtype.is_floating_point or (dtype.is_signed and scalar < 0) else 0
        is_limited = isinstance(scalar, torch.SymFloat) or limit < LARGEST_INT
        if is_limited and not (bool(scalar >= lowest) and bool(scalar <= limit)):
            (float if isinstance(scalar, torch.SymFloat) else int)(scalar)


def _swap_state(generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    before = generator.get_state()
    generator.set_state(state)
    return before


def _in_real_layouts(recorder: Rehearser, fake: Results, real: Results) -> dict[int, torch.Tensor]:
    """Meta functions and kernels may disagree on channels-last.

    A result that has its memory to itself, or that is the whole of it, is copied. The other results in that
    memory become views of the copy.
    """
    sharers: dict[Value, list[tuple[Value, torch.Tensor, torch.Tensor]]] = {}
    for result in zip(fake.outputs, fake.tensors, real.tensors, strict=False):
        sharers.setdefault(recorder.tape.root_of(result[0]), []).append(result)
    copies: dict[int, torch.Tensor] = {}
    with recorder:
        for root, results in sharers.items():
            whole, tensor, model = next((result for result in results if result[0] is root), results[0])
            is_whole = whole is root or len(results) == 1
            if is_whole and tuple(map(hinted, tensor.stride())) != model.stride():
                strides = dense_strides(list(tensor.shape), model.stride())
                copy = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                copies |= {id(old): _view_again(value, whole, copy) for value, old, _ in results}
    return copies


def _view_again(view: Value, whole: Value, copy: torch.Tensor) -> Any:
    """Takes the same view of `copy` that it is of `whole`."""
    if view is whole:
        return copy
    target: Any = view.target
    if any(name == "stride" for name, _ in _pytorch.describe_operator(target).parameters or ()):
        raise UnreplayableError("gives a view by strides of a tensor that is laid out another way when fake")
    base: Any = view.args[0]
    args, kwargs = map_arg((view.args[1:], view.kwargs), lambda number: number.meta["val"])
    return target(_view_again(base, whole, copy), *args, **kwargs)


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


def _table_maker(arithmetic: Arithmetic, tables: dict[torch.device, list[Any]]) -> Formula:
    work_out, devices = arithmetic.tables(tables.values()), list(tables)
    return lambda symbols: [
        torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
        for values, device in zip(work_out(symbols), devices, strict=True)
    ]


def _holds_a_fake(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(is_number(item) or fakes.is_fake(item) for item in flatten(value))


class Rehearsal:
    def __init__(
        self,
        monitor: Monitor,
        inputs: Inputs,
        refuse: Refuse,
        real: Trace,
        recorder: Recorder,
        *,
        repeats: bool,
    ) -> None:
        self._repeats = repeats
        self._monitor, self._state, self._inputs, self._refuse = monitor, monitor.state, inputs, refuse
        self._real, self._real_recorder = real, recorder
        self._pinned: set[Body] = set()
        self._forward_codes = 0  # How many of those that the monitor has seen ran before the backward pass.

    def run(self, wanted: Symbols) -> Trace:
        """An attempt may show that less of the state can be copied than it seemed. Then another follows."""
        isolation = Isolation(self._state, self._pinned)
        while True:
            shared = [change for change in self._real.changes if not isolation.allows(change)]
            if (shared or not all(map(isolation.is_private, wanted.numbers))) and is_only_thread():
                loan = Loan(self._state, self._real.changes)
                return self._attempt(loan, wanted.restricted(loan.is_private))
            if shared:
                reason = f"changes {shared[0].path}, which other threads can see and a rehearsal cannot copy"
                raise UnreplayableError(reason, is_transient=True)
            known = len(self._state.nodes), len(self._state.entered), len(self._pinned)
            try:
                trace = self._attempt(isolation, wanted.restricted(isolation.is_private))
            finally:
                self._take_back_leaks()
            # The copies are gone, so these are the bodies that ran with real globals.
            self._pinned |= self._monitor.bodies() & isolation.private_bodies
            if known == (len(self._state.nodes), len(self._state.entered), len(self._pinned)):
                return trace
            earlier, isolation = isolation, Isolation(self._state, self._pinned)
            if isolation.agrees_with(earlier):
                return trace

    def _attempt(self, isolation: Isolation | Loan, symbols: Symbols) -> Trace:
        monitor = self._monitor
        hints, symbols.hints = symbols.hints, []
        recorder = Rehearser(self._real_recorder, symbols, self._inputs, monitor, self._refuse)
        arithmetic = recorder.arithmetic
        values = [recorder.new_symbol(hint, 0) for hint in hints]
        leaves = self._fakes_of_inputs(recorder, values)
        pairs = ((node.value, fake) for node, fake in leaves.items())
        substitution = recorder.substitution = Substitution(monitor, arithmetic, recorder, pairs)
        numbers = {node: arithmetic.number(values[n]) for node, n in symbols.numbers.items()}

        def watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with substitution:
                return monitor.call(function, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.callback(substitution.release)
            stack.callback(recorder.world.show_hints)
            stack.callback(recorder.step.release)
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(fakes.quietly())
            stack.enter_context(fakes.assuming_little())
            if eager.saved_tensor_hooks(True):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
            stack.enter_context(isolation.copied(numbers))
            stack.enter_context(monitor.watching())
            self._forward_codes = sys.maxsize
            trace = self._forward(recorder, symbols, watched)
            self._forward_codes = len(monitor.seen)
            if any(tensor.requires_grad for tensor in trace.results.tensors):
                if not eager.leads_only_to(trace.results.tensors, fakes.is_fake):
                    raise UnreplayableError(
                        "hands a tensor to autograd in a way that a rehearsal cannot follow"
                    )
                of_forward = monitor.bodies()  # A checkpoint runs these again, and needs the same state.
                record_backward(recorder, recorder.world, trace, leaves, watched)
                trace.late_reads = places_read(self._state, monitor.bodies() - of_forward)
                if _differences(find_changes(self._state), trace.changes):
                    raise UnreplayableError("changes the state in its backward pass")
        self._share_assumptions(recorder, arithmetic, trace)
        return trace

    def _fakes_of_inputs(self, recorder: Rehearser, values: list[Any]) -> dict[Node, torch.Tensor]:
        """Of those that the rehearsal could otherwise change, or whose sizes are symbols."""
        real, gradients, symbols = self._real.tape, self._state.gradients, recorder.symbols
        of_gradients = {*gradients, *gradients.values()}
        leaves = {}
        for node, held in self._inputs.items():
            is_input = held.requires_grad or real.inputs.get(node) in real.written or node in symbols.rules
            is_input |= held.is_thawed or bool(held.view_changes)
            if is_input or node in of_gradients:
                leaves[node] = _stand_in(recorder.world, node, held, symbols, values)
                if is_input or node in real.inputs:  # A gradient that is only dropped is no input.
                    recorder.tape.add_input(node, leaves[node])
        for node, gradient in gradients.items():
            leaves[node].grad = leaves.get(gradient)
        return leaves

    def _take_back_leaks(self) -> None:
        """A backward pass, or Python that has gone another way, may have changed something that is shared.

        So may another thread, whose change must stay.
        """
        leaks = _differences(find_changes(self._state), self._real.changes)
        stores = {
            name
            for code, _ in list(self._monitor.seen.values())[self._forward_codes :]
            for name in reads_of(code).stores
        }
        for leak in leaks:
            is_ours = (
                leak.key in stores
                or leak.node in self._monitor.calls.writing_lines
                or _holds_a_fake(leak.new)
            )
            if leak.setter and (is_ours or is_only_thread()):
                real = (c.new for c in self._real.changes if (c.node, c.key) == (leak.node, leak.key))
                leak.setter(leak.node.value, leak.key, next(real, leak.old))
        if leaks:
            raise UnreplayableError(
                f"changes {leaks[0].path} in its backward pass, or another thread does", is_transient=True
            )

    def _forward(self, recorder: Rehearser, symbols: Symbols, watched: Callable[..., Any]) -> Trace:
        state = self._state
        escapes = Escapes(recorder, self._inputs, self._monitor, self._refuse, self._real.fingerprint)
        escapes.modes.append(substitution := recorder.substitution)
        substitution.effects = Effects(recorder, self._monitor, recorder)
        escapes.new_classes.fake_of, escapes.new_classes.pair = substitution.fake_of, substitution.pair
        with recorder, escapes:
            result = watched(state.function.value, *state.args.value, **state.kwargs.value)
        changes = find_changes(state)
        real, step = self._real, recorder.step
        appends = logs.changes(substitution.appended)
        made = (
            changes
            + appends
            + step.changes(lambda node: substitution.real_of(substitution.fakes[id(node.value)].grad))
        )
        describe = functools.partial(
            Results,
            state,
            recorder.tape,
            step,
            result,
            made,
            (real.results, recorder.formula),
            fake_of=substitution.fake_of,
        )
        results = describe()
        if (
            symbols.hints
            and results.strides != real.results.strides
            and results.fingerprint == real.results.fingerprint
        ):
            results = describe(_in_real_layouts(recorder, results, real.results))
        has_other_strides = bool(symbols.hints) and results.strides != real.results.strides
        if (
            escapes.fingerprint != real.fingerprint
            or results.fingerprint != real.results.fingerprint
            or has_other_strides
        ):
            raise UnreplayableError("ends another way when its tensors are fake")
        return Trace(
            recorder.tape,
            results,
            changes,
            escapes.fingerprint,
            real.warnings,
            symbols,
            step=real.step,
            checks=recorder.checks,
            appends=appends,
        )

    def _share_assumptions(self, recorder: Rehearser, arithmetic: Arithmetic, trace: Trace) -> None:
        """Each is checked as soon as all its symbols have values."""
        recorder.counts.widen()
        world, relations = recorder.world, recorder.world.assumptions()
        programs = [
            arithmetic.program(
                stage, [relation for relation in relations if world.stage_of(relation) == stage]
            )
            for stage in range(1 + len(recorder.counts.checks))
        ]
        recorder.counts.confirm(programs[1:], list(trace.symbols.hints))
        trace.symbol_count, trace.free_reads = len(world.symbols), recorder.counts.free_reads()
        if recorder.floats.tables:
            trace.tables = _table_maker(arithmetic, recorder.floats.tables)
        if trace.symbols.hints:
            trace.holds = programs[0]
            if not trace.holds(list(trace.symbols.hints)):
                raise UnreplayableError("has sizes whose relations cannot be checked")
        if self._repeats:
            try:
                trace.unrolling = find_unrolling(trace, arithmetic, world, relations)
                trace.has_varying_guards = has_varying_guards(trace)
            except UnreplayableError as error:
                trace.obstacle = str(error) + (f" ({error.line})" if error.line else "")


def _differences(changes: list[Change], expected: list[Change]) -> list[Change]:
    news = {(change.node, change.key): change.new for change in expected}
    return [c for c in changes if (c.node, c.key) not in news or not is_same(c.new, news[c.node, c.key])]
