"""Makes steps of the effects that watch/repeatable.py knows, so that a plan has them where the call did.

A seed is an operand of its step. What a draw or a count gives is new at every call, so it is a measure, as in
measures.py. It reaches arithmetic as a tensor with no dimensions, and a list of them reaches an index as a
vector:

    x[random.sample(range(9), 2)]        drawn = step(random.sample, range(9), 2);  index(x, long(drawn))

A guard that fails later puts the generators back. A count cannot go back, so no guard may follow it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import Node as Value

from fatwood._bridge.encoding import Spec
from fatwood._bridge.steps import number_at
from fatwood._capture.record.measures import LARGEST_EXACT_INT
from fatwood._capture.record.numbers import Arithmetic, Measure, present_value
from fatwood._capture.record.operators import aten
from fatwood._capture.record.recorder import Read, Recorder, Way
from fatwood._capture.refusal import Miss
from fatwood._capture.watch import repeatable
from fatwood._capture.watch.interception import Args, Call, Kwargs, giving
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.origins import user_line
from fatwood._pytorch import eager

CPU = torch.device("cpu")
MOST_DRAWN = 256  # At once.
ARITHMETIC = frozenset(
    form.format(name)
    for name in ("add", "sub", "mul", "div", "truediv")
    for form in ("{}", "{}_", "__{}__", "__i{}__", "__r{}__")
)


@dataclass(frozen=True)
class PythonGenerator:
    """Gives it the methods of PyTorch's."""

    generator: random.Random

    def get_state(self) -> Any:
        return self.generator.getstate()

    def set_state(self, state: Any) -> None:
        self.generator.setstate(state)


@dataclass
class Draw:
    """A step that gives the numbers as a vector of float64. It takes the arguments that are numbers."""

    function: Callable[..., Any]
    first: tuple[Any, ...]  # The generator or the count, and the sequence if there is one.
    kwargs: Kwargs
    is_in_place: bool = False

    def run(self, *operands: Any) -> Any:
        if self.function is next:  # Its operands are only what must have been computed by then.
            return next(*self.first)
        if not self.is_in_place:
            return self.function(*self.first, *operands, **self.kwargs)
        self.function(self.first[0], shuffled := list(self.first[1]))
        return shuffled

    def __call__(self, *operands: Any) -> torch.Tensor | None:
        if (drawn := self.run(*operands)) is None:
            return None
        if type(drawn) is int and abs(drawn) > LARGEST_EXACT_INT:
            raise Miss
        return torch.tensor(drawn if type(drawn) is list else [drawn], dtype=torch.float64, device=CPU)


class Rehearsing(Protocol):
    """What a rehearsal does in the place of an effect."""

    arithmetic: Arithmetic

    def operand_of(self, number: Any) -> Any: ...
    def next_drawn(self) -> Any: ...
    def fake_for(self, value: Value) -> torch.Tensor: ...
    def restart(self, generator: torch.Generator) -> None: ...


def _is_small(number: Any) -> bool:
    number = present_value(number)
    return type(number) is float or (type(number) is int and abs(number) < repeatable.LARGEST_INT)


class Effects:
    def __init__(self, recorder: Recorder, monitor: Monitor, rehearsing: Rehearsing | None = None) -> None:
        self._recorder, self._tape, self._state = recorder, recorder.tape, monitor.state
        self._rehearsing = rehearsing
        self.has_drawn = False
        monitor.calls.on_repeatable = self._on_call

    def _on_call(self, function: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """A checkpoint would have the effect again in the backward pass."""
        if not self._recorder.is_on or self._tape.is_backward or eager.is_in_a_checkpoint() or not args:
            return None
        with eager.outside_modes():
            if function.__name__ == "manual_seed":
                call = self._seed(function, args) if not kwargs else None
            elif function is next:
                self._tape.has_effects = True
                call = self._draw(Draw(next, args, {}), ())
            else:
                call = self._draw_from_python(function, args, kwargs)
        if call:
            self._recorder.log.operators.obstacle = "seeds a generator, or draws a number outside PyTorch"
        return call

    def _operands(self, numbers: Args) -> list[Any]:
        return [self._rehearsing.operand_of(number) if self._rehearsing else number for number in numbers]

    def _seed(self, function: Any, args: Args) -> Call | None:
        *owners, seed = args
        if type(present_value(seed)) is not int or not -(1 << 63) <= present_value(seed) < 1 << 63:
            return None
        tape, generators = self._tape, owners or eager.default_generators()
        for generator in generators:
            is_known = id(generator) in self._state.by_identity or generator in eager.default_generators()
            if is_known or generator in tape.generators:
                tape.add_generator(generator)
            elif generator not in tape.own_generators:
                tape.own_generators.append(generator)
            if self._rehearsing:
                self._rehearsing.restart(generator)
        tape.has_seeds = True
        tape.add_step(lambda *given: function(*given) and None, (*owners, *self._operands((seed,))), None)
        return giving(generators[0] if self._rehearsing else function(*args))

    def _draw_from_python(self, function: Any, args: Args, kwargs: Kwargs) -> Call | None:
        generator, *numbers = args
        is_known = id(generator) in self._state.by_identity
        if (
            type(generator) is not random.Random
            or not is_known
            or not (numbers or function.__name__ != "seed")
        ):
            return None
        first: list[Any] = [generator]
        if function.__name__ in repeatable.OF_SEQUENCES:
            items = numbers.pop(0) if numbers else None
            is_shuffled = function.__name__ == "shuffle"
            if type(items) not in ((list,) if is_shuffled else (list, tuple, range)) or not items:
                return None
            if (
                is_shuffled and id(items) in self._state.by_identity
            ):  # No guard on its order would hold twice.
                return None
            sample = (items[0], items[-1]) if type(items) is range else items
            if not all(map(_is_small, sample)) or len({item.__class__ for item in sample}) > 1:
                return None
            first.append(items if type(items) is range else tuple(map(self._constant, items)))
            numbers = list(map(self._constant, numbers))  # It may be how many to draw.
        if not all(map(_is_small, [*numbers, *kwargs.values()])):
            return None
        named = {name: self._constant(value) for name, value in kwargs.items()}
        draw = Draw(function, tuple(first), named, is_in_place=function.__name__ == "shuffle")
        if len(first) > 1 and max([len(first[1]) * draw.is_in_place, *numbers, *named.values()]) > MOST_DRAWN:
            return None
        if PythonGenerator(generator) not in self._tape.generators:
            self._tape.generators.append(PythonGenerator(generator))
        call = self._draw(draw, tuple(numbers))
        return (args[1].__setitem__, (slice(None), call[0](*call[1])), {}) if draw.is_in_place else call

    def _constant(self, number: Any) -> Any:
        return self._rehearsing.arithmetic.constant(number) if self._rehearsing else number

    def _draw(self, draw: Draw, numbers: Args) -> Call:
        """The real call only notes what it has drawn, since its replay is made from a rehearsal."""
        rehearsing, self.has_drawn = self._rehearsing, True
        drawn = rehearsing.next_drawn() if rehearsing else draw.run(*numbers)
        values = drawn if type(drawn) is list else [] if drawn is None else [drawn]
        kept = drawn.copy() if type(drawn) is list else drawn
        self._recorder.reads.append(Read(user_line(), kept, is_checked=False, way=Way.DRAWN))
        if not rehearsing:
            return giving(drawn)
        example = None if drawn is None else Spec.of(torch.float64, CPU, len(values))
        operands = self._computed_so_far() if draw.function is next else self._operands(numbers)
        step, measures = self._tape.add_step(draw, operands, example), []
        for n, value in enumerate(values):
            (element := Spec.of(torch.float64, CPU)).move(n)
            view = self._tape.add(aten.select.int, (step, 0, n), {}, element)
            place = self._tape.add(aten.clone.default, (view,), {}, Spec.of(torch.float64, CPU))
            measures.append(Measure(rehearsing.arithmetic, value, place))
        return giving(measures if type(drawn) is list else measures[0] if measures else None)

    def _computed_so_far(self) -> list[Value]:
        """Fusion would put off their work, and so an error that eager raises before it takes the count."""
        tape = self._tape
        made = dict.fromkeys(filter(None, map(tape.value_of, tape.made_tensors())))
        return [*made, *(value for value in tape.inputs.values() if value in tape.written)]

    def with_tensors(self, function: Any, args: Args, kwargs: Kwargs) -> Args | None:
        """In a rehearsal, the arguments with tensors for their measures, if that changes no result."""
        if len(args) != 2 or kwargs or not isinstance(args[0], torch.Tensor):
            return None
        tensor, operand = args
        if function is torch.Tensor.__getitem__:
            indices = operand if type(operand) is tuple else (operand,)
            if not any(map(_is_a_drawn_index, indices)):
                return None
            indices = tuple(self._vector(x, tensor.device) if _is_a_drawn_index(x) else x for x in indices)
            return tensor, indices
        is_pytorchs = getattr(function, "__module__", None) in (None, "torch", "torch._tensor")
        if type(operand) is not Measure or not is_pytorchs or function.__name__ not in ARITHMETIC:
            return None
        if operand.place.meta["val"].device != CPU:  # Only there is it to any device what a number is.
            return None
        if not tensor.is_floating_point() and (operand.__class__ is float or tensor.dtype is not torch.int64):
            return None
        if not tensor.dim() and tensor.dtype.itemsize < 4:  # Eager gives the number more precision than that.
            return None
        if not tensor.is_floating_point() or not tensor.dim():
            return tensor, self._tensor(operand.place, tensor.dtype)
        fake = self._tensor(operand.place, torch.float64)
        # On the tape it is a number, which unlike a tensor is not rounded to a half type first.
        self._tape.bind(fake, self._tape.add(number_at, (operand.place, 0), {}, None))
        return tensor, fake

    def _vector(self, numbers: list[Any], device: torch.device) -> torch.Tensor:
        options: Kwargs = {"dtype": torch.float64, "device": CPU}
        places = [
            number.place
            if type(number) is Measure
            else self._tape.add(aten.full.default, ([], self._constant(number)), options, Spec.of(**options))
            for number in numbers
        ]
        vector = self._tape.add(aten.stack.default, (places,), {}, Spec.of(torch.float64, CPU, len(places)))
        return self._tensor(vector, torch.int64, device)

    def _tensor(self, place: Value, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        assert self._rehearsing
        spec = place.meta["val"]
        options: Kwargs = {"dtype": dtype, "device": device or spec.device}
        example = Spec.of(dtype, options["device"], *spec.shape)
        return self._rehearsing.fake_for(self._tape.add(eager.CONVERSION, (place,), options, example))


def _is_a_drawn_index(index: Any) -> bool:
    return (
        type(index) is list
        and all(item.__class__ is int for item in index)
        and any(type(item) is Measure for item in index)
    )
