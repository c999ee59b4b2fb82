"""Stands between the user's code and PyTorch in a rehearsal.

The code holds its real tensors, so that every lookup and test of one goes as it did. Each becomes its fake
only as it is handed to PyTorch. Sizes come back as the numbers of `numbers.py`. The few builtins that could
tell a fake or a symbol from the real thing are answered for.
"""

import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fatwood._capture.record import floats
from fatwood._capture.record.effects import Effects
from fatwood._capture.record.numbers import (
    NUMBERS,
    Arithmetic,
    Measure,
    are_unrelated_ints,
    depends_on_data,
    is_number,
    present_value,
)
from fatwood._capture.record.recorder import Recorder
from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch import natives
from fatwood._capture.watch.changes import make_tuple
from fatwood._capture.watch.interception import Args, Call, Handler, Kwargs, caller, giving
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.origins import module_of, package_of
from fatwood._core import id
from fatwood._pytorch import eager, fakes
from fatwood._pytorch import natives as of_torch
from fatwood._pytorch.values import SEQUENCES, SYMBOLIC, flatten

# Each would otherwise ask a number for its value, and so make it a constant.
OF_NUMBERS = (
    int,
    float,
    *(item for item in vars(math).values() if isinstance(item, types.BuiltinFunctionType)),
)
OF_LAYOUTS = (torch.Tensor.is_contiguous, torch.Tensor.stride, torch.Tensor.dim_order)
HOLDERS = (*SEQUENCES, dict, slice)
STAND_INS = (*fakes.KINDS, *NUMBERS)


def _converted(convert: Callable[[Any], Any], value: Any) -> Any:
    """A container in which nothing changes stays the object that it is."""
    if isinstance(value, SEQUENCES):
        items = [_converted(convert, item) if isinstance(item, HOLDERS) else convert(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return items if isinstance(value, list) else make_tuple(type(value), *items)
    if type(value) is dict:
        return {key: _converted(convert, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(convert(value.start), convert(value.stop), convert(value.step))
    return convert(value)


def _with_items_for_bounds(index: Any, item_of: Callable[[Any], Any]) -> Any:
    if type(index) is slice:
        return slice(item_of(index.start), item_of(index.stop), index.step)
    return tuple(_with_items_for_bounds(part, item_of) for part in index) if type(index) is tuple else index


class Substitution(TorchFunctionMode):
    def __init__(
        self, monitor: Monitor, arithmetic: Arithmetic, recorder: Recorder, pairs: Iterable[tuple[Any, Any]]
    ) -> None:
        """Each pair is a real tensor and its fake."""
        super().__init__()
        self._monitor, self._arithmetic, self._recorder = monitor, arithmetic, recorder
        self.effects: Effects | None = None
        self._step, self._floats, self._scalars = recorder.step, recorder.floats, recorder.scalars
        self.appended: dict[Node, list[Any]] = {log: [] for log in monitor.state.logs}
        self.fakes: dict[int, torch.Tensor] = {}
        self._reals: dict[int, torch.Tensor] = {}
        for real, fake in pairs:
            self.pair(real, fake)
        self._sample = torch.empty(0, device="cpu")
        self._generators: dict[int, torch.Generator] = {}
        monitor.calls.start_rehearsal(self._handler_of)
        add = monitor.calls.interception.add
        add(isinstance, self._on_isinstance, STAND_INS)
        add(type, self._on_type, STAND_INS)
        add(len, _on_length, (*fakes.KINDS, torch.Tensor))
        add(AssertionError, self._on_failed_assertion)
        add(sum, lambda _, args, kwargs: (self._sum, args, kwargs))
        add(max, self._on_choice)
        add(min, self._on_choice)
        for function in OF_NUMBERS:
            add(function, self._on_function_of_numbers)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if eager.awaits_a_subclass(types):
            return NotImplemented  # A fake in its place would have none of its class's ways.
        if (func is torch.sym_min or func is torch.sym_max) and any(map(depends_on_data, args)):
            return self._arithmetic.apply(func, *args)  # SymPy would take a count to be positive.
        if func is torch.Tensor.__getitem__ and self._recorder.wants_symbol_for_next_read():
            indexing = args[0], _with_items_for_bounds(args[1], self._item_of)
            self._recorder.next_args = self._convert(self._inward, indexing)
        if tensors := self._with_tensors(func, args, kwargs or {}):
            self._recorder.next_args = self._convert(self._inward, tensors)
            args = self._convert(lambda x: present_value(x) if type(x) is Measure else x, args)
        given = args, self._with_marked_momentum(kwargs) if func is floats.BATCH_NORM else kwargs or {}
        args, kwargs = self._convert(
            self._inward, self._marked(func, given) if self._step.is_under_way else given
        )
        result = func(*args, **kwargs)
        if func in OF_LAYOUTS and result is not True:  # What is contiguous stays so with fewer rows.
            with eager.without_function_modes():
                self._monitor.unwatched(self._recorder.note_layout, args[0])
        if self._floats.unseen:
            raise UnreplayableError(f"gives {func.__name__} a number that changes, and no operator gets it")
        self._floats.marked.clear()
        return self._convert(self._outward, result)

    def _item_of(self, value: Any) -> Any:
        """PyTorch would make a constant of the int that it reads from a tensor."""
        if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
            return value
        return self._arithmetic.number(self.fake_of(value).item())

    def _with_tensors(self, function: Any, args: Args, kwargs: Kwargs) -> Args | None:
        if not self.effects or not self.effects.has_drawn:
            return None
        self._monitor.look_away()
        try:
            with eager.outside_modes():
                return self.effects.with_tensors(function, args, kwargs)
        finally:
            self._monitor.look_again()

    def _with_marked_momentum(self, kwargs: Kwargs) -> Kwargs:
        def marked(number: Any) -> Any:
            return self._floats.mark(number) if self._arithmetic.suits_a_table(number, math.inf) else number

        return kwargs | {"momentum": self._convert(marked, kwargs["momentum"])}

    def _marked(self, function: Any, given: Any) -> Any:
        """The arguments, with markers for the floats that can be read from a table."""
        operands = flatten([*given[0], *given[1].values()])
        if not any(map(is_number, operands)):
            return given
        self._monitor.look_away()
        try:
            with eager.without_function_modes():
                if (largest := floats.largest_for(function, operands)) is None:
                    return given
            suits = self._arithmetic.suits_a_table
            return _converted(lambda x: self._floats.mark(x) if suits(x, largest) else x, given)
        finally:
            self._monitor.look_again()

    def pair(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        self.fakes[id(real)], self._reals[id(fake)] = fake, real

    def fake_of(self, value: Any) -> Any:
        return self.fakes.get(id(value), value)

    def real_of(self, value: Any) -> Any:
        return self._reals.get(id(value), value)

    def release(self) -> None:
        """The user's tensors must not wait for the collector."""
        self.fakes.clear()
        self._reals.clear()
        self.appended.clear()

    def private_generator(self, generator: torch.Generator) -> torch.Generator:
        """Other threads may be drawing from the real one."""
        if (key := eager.identity_of(generator)) not in self._generators:
            self._generators[key] = torch.Generator(generator.device)
            self._generators[key].set_state(generator.get_state())
        return self._generators[key]

    def _convert(self, convert: Callable[[Any], Any], value: Any) -> Any:
        return self._monitor.unwatched(_converted, convert, value)

    def _inward(self, value: Any) -> Any:
        return self._arithmetic.plain(value) if type(value) in NUMBERS else self.fakes.get(id(value), value)

    def _outward(self, value: Any) -> Any:
        is_symbolic = isinstance(value, SYMBOLIC)
        return self._arithmetic.number(value) if is_symbolic else self._reals.get(id(value), value)

    def _handler_of(self, method: Any) -> Handler | None:
        definer = natives.definer_of(method)
        if of_torch.applies_a_custom_function(method, definer):
            return self._on_apply
        if definer is list and self._log_of(method):
            return self._on_append
        is_of_a_state = definer is torch.Generator and method.__name__ in ("get_state", "set_state")
        return self._on_generator if is_of_a_state else None

    def _log_of(self, method: Any) -> Node | None:
        node = self._monitor.state.by_identity.get(id(method.__self__))
        return node if node in self.appended else None

    def _on_append(self, method: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """Nothing reads a log, so it needs no copy, even where other threads can see it."""
        if not (log := self._log_of(method)):
            return None
        if self._recorder.tape.is_backward:
            raise UnreplayableError("changes the state in its backward pass")
        return getattr(self.appended[log], method.__name__), args, kwargs

    def _on_failed_assertion(self, *_call: Any) -> None:
        if self._arithmetic.has_stale_messages:
            raise UnreplayableError("catches an assertion whose message has a size in it")

    def _on_apply(self, apply: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """Autograd follows only the tensors that are arguments themselves."""
        if self.fakes.keys().isdisjoint(map(id, (*args, *kwargs.values()))):
            return None
        return apply, tuple(map(self.fake_of, args)), {name: self.fake_of(x) for name, x in kwargs.items()}

    def _on_generator(self, method: Any, args: Args, kwargs: Kwargs) -> Call | None:
        if any(method.__self__ is private for private in self._generators.values()):
            return None
        with eager.outside_modes():
            return giving(getattr(self.private_generator(method.__self__), method.__name__)(*args, **kwargs))

    def _real_of(self, value: Any) -> Any:
        """Something of the type that the real call had here."""
        if is_number(value):
            return value._value
        return self._reals.get(id(value), self._sample) if fakes.is_fake(value) else value

    def _on_isinstance(self, native: Any, args: Args, kwargs: Kwargs) -> Call | None:
        if len(args) != 2 or (real := self._real_of(args[0])) is args[0] or _is_torchs(caller()):
            return None
        return native, (real, args[1]), kwargs

    def _on_type(self, _native: Any, args: Args, _kwargs: Kwargs) -> Call | None:
        if len(args) != 1 or (real := self._real_of(args[0])) is args[0] or _is_torchs(caller()):
            return None
        return giving(type(real))

    def _on_function_of_numbers(self, function: Any, args: Args, kwargs: Kwargs) -> Call | None:
        is_of_a_tensor = len(args) == 1 and isinstance(args[0], torch.Tensor)
        if function is int and is_of_a_tensor and self._recorder.wants_symbol_for_next_read():
            return lambda tensor: self._arithmetic.apply(int, tensor.item()), args, kwargs
        if function is float and len(args) == 1 and self._is_a_counter(args[0]):
            return lambda tensor: self._arithmetic.apply(float, tensor.item()), args, kwargs
        if kwargs or not any(map(is_number, args)) or _is_torchs(caller()):
            return None
        return self._arithmetic.apply, (function, *args), {}

    def _is_a_counter(self, value: Any) -> bool:
        with eager.without_function_modes():
            return isinstance(value, torch.Tensor) and self._scalars.has_counted(self.fake_of(value))

    def _on_choice(self, function: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """Which is the larger may change without a new recording: of floats in a training step, and of sizes
        that have nothing to do with each other, such as a height and a width.
        """
        are_floats = len(args) == 2 and not kwargs and all(value.__class__ is float for value in args)
        if (self._step.is_under_way and are_floats and any(map(is_number, args))) or (
            not kwargs and are_unrelated_ints(args)
        ):
            return self._arithmetic.apply, (function, *args), {}
        self._monitor.calls.on_higher_order(function, args, kwargs)
        return None

    def _sum(self, terms: Iterable[Any], /, start: Any = 0) -> Any:
        """From Python 3.12 on, a sum of floats is more exact than adding them in turn."""
        numbers: list[Any] = []
        rest = itertools.chain([start], terms)
        for term in rest:
            if not isinstance(term, int | float):  # A generator must go on in step with the additions.
                return sum(rest, self._sum_of_numbers(numbers) + term if numbers else term)
            numbers.append(term)
        return self._sum_of_numbers(numbers)

    def _sum_of_numbers(self, terms: list[Any]) -> Any:
        is_inexact = any(isinstance(term, float) for term in terms) and any(map(is_number, terms))
        return self._arithmetic.apply(_sum_of, *terms) if is_inexact else _sum_of(*terms)


def _on_length(_native: Any, args: Args, kwargs: Kwargs) -> Call:
    """Python would make a constant of the size."""
    return torch.Tensor.__len__, args, kwargs


def _sum_of(start: Any, *terms: Any) -> Any:
    return sum(terms, start)


def _is_torchs(frame: types.FrameType) -> bool:
    """It knows about symbols and fakes, and must be told the truth."""
    module = module_of(frame.f_globals)
    return package_of(module) == "torch" and not f"{module}.".startswith(of_torch.CLIENTS)
