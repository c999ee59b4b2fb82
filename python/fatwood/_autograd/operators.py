"""The operators of a forward pass as autograd saw them, and how they run again under eager autograd.

A compiled graph will not do for this: it has rare operators taken apart, and knows nothing of grad modes or
of custom `autograd.Function`s. Tensors are kept in numbered slots, of which the inputs have the first.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fatwood._pytorch.values import flatten, mapped

Slots = dict[int, Any]


@dataclass(frozen=True, slots=True)
class Slot:
    number: int


@dataclass(frozen=True, slots=True)
class Number:
    """It depends on the symbols."""

    formula: Callable[[Sequence[Any]], Any]


@dataclass(slots=True)
class Call:
    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[int | None]
    has_grad: bool = False  # Whether grad mode was on.
    is_zero: bool = False  # Whether it is known to make a constant that is 0.

    @property
    def reads(self) -> list[int]:
        return [x.number for x in flatten([self.args, [*self.kwargs.values()]]) if isinstance(x, Slot)]

    inputs = reads

    def makes(self, slot: int) -> bool:
        """Whether it gives that tensor a history. One that works in place writes its first operand."""
        return self.has_grad and (slot in self.results or (self.results == [None] and self.reads[0] == slot))

    def run(self, slots: Slots, symbols: Sequence[Any]) -> None:
        def fill(x: Any) -> Any:
            return (
                slots[x.number] if isinstance(x, Slot) else x.formula(symbols) if isinstance(x, Number) else x
            )

        args, kwargs = mapped(fill, (self.args, self.kwargs))
        for slot, result in zip(self.results, flatten(self.target(*args, **kwargs)), strict=False):
            if slot is not None:
                slots[slot] = result


@dataclass
class Custom:
    """Gives the outputs of a custom function, which the calls before it have made, their backward formula."""

    inputs: list[int | None]
    outputs: dict[int, int]  # The slots, by the number of the output.
    tangents: dict[int, int] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    gradients: list[int | None] = field(default_factory=list)  # One for each input.

    def makes(self, slot: int) -> bool:
        return slot in self.outputs.values()

    def drop_unused_calls(self) -> None:
        used, kept = set(self.gradients), []
        for call in reversed(self.calls):
            if None in call.results or not used.isdisjoint(
                call.results
            ):  # None is an operand that it writes.
                used.update(call.reads)
                kept.append(call)
        self.calls = kept[::-1]

    @property
    def saved(self) -> list[int]:
        """The slots of the forward pass that the formula reads."""
        made = {None, *self.tangents.values(), *(slot for call in self.calls for slot in call.results)}
        read = [*(slot for call in self.calls for slot in call.reads), *self.gradients]
        return [slot for slot in dict.fromkeys(read) if slot is not None and slot not in made]

    @property
    def reads(self) -> list[int]:
        return [*self.saved, *self.outputs.values(), *(slot for slot in self.inputs if slot is not None)]

    def run(self, slots: Slots, symbols: Sequence[Any]) -> None:
        inputs = [None if slot is None else slots[slot] for slot in self.inputs]
        outputs = _CustomFunction.apply(self, slots, symbols, *inputs)
        slots.update(zip(self.outputs.values(), outputs, strict=True))


class _CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, custom: Custom, slots: Slots, symbols: Sequence[Any], *_inputs: Any) -> Any:
        outputs = {slot: slots[slot].detach() for slot in custom.outputs.values()}
        ctx.custom, ctx.symbols = custom, symbols
        ctx.save_for_backward(*[outputs.get(slot, slots[slot]) for slot in custom.saved])
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor) -> Any:
        custom: Custom = ctx.custom
        slots = dict(zip(custom.saved, ctx.saved_tensors, strict=True))
        for number, tangent in zip(custom.outputs, tangents, strict=True):
            if number in custom.tangents:
                slots[custom.tangents[number]] = tangent.contiguous()
        for call in custom.calls:
            call.run(slots, ctx.symbols)
        return None, None, None, *[None if slot is None else slots[slot] for slot in custom.gradients]


class Visitor(Protocol):
    """Each method gives a tensor to use in the place of the one that it is given."""

    def before_result(self, result: int, operand: torch.Tensor) -> torch.Tensor:
        """For an operand of a step that saves this result."""

    def after_result(self, result: int, tensor: torch.Tensor) -> torch.Tensor: ...


@dataclass
class Operators:
    steps: list[Call | Custom] = field(default_factory=list)

    # For each result, its slot, and how many steps have run when it has its history and has not been used.
    results: dict[int, tuple[int, int]] = field(default_factory=dict)
    self_saving: set[int] = field(default_factory=set)  # The results that their own steps save.
    written: set[int] = field(default_factory=set)  # Of the inputs,
    updated: set[int] = field(default_factory=set)  # and those of them whose old values bear on the results.
    unchecked: set[int] = field(default_factory=set)  # Inputs that a formula reads and nothing has saved.
    generators: list[torch.Generator] = field(default_factory=list)

    # What the function does that running these again would not repeat, or not in a second derivative.
    obstacle: str | None = None
    obstacle_to_second_derivative: str | None = None

    def run(self, inputs: Iterable[Any], symbols: Sequence[Any], visitor: Visitor) -> None:
        slots = dict(enumerate(inputs))
        last_reads = {slot: n for n, step in enumerate(self.steps) for slot in step.reads}
        kept = {slot for slot, _ in self.results.values()}
        finished: dict[int, list[int]] = {}  # By step.
        saved: dict[int, list[int]] = {}
        for result, (slot, count) in self.results.items():
            finished.setdefault(count - 1, []).append(result)
            if result in self.self_saving:
                maker = next((n for n in reversed(range(count)) if self.steps[n].makes(slot)), -1)
                saved.setdefault(maker, []).append(result)
        for n, step in enumerate(self.steps):
            replaced: Slots = {}
            for result in saved.get(n, ()):
                slot = next(slot for slot in step.inputs if slot is not None and slots[slot].requires_grad)
                if not step.makes(slot):
                    replaced.setdefault(slot, slots[slot])
                slots[slot] = visitor.before_result(result, slots[slot])
            with torch.set_grad_enabled(not isinstance(step, Call) or step.has_grad):
                step.run(slots, symbols)
            slots |= replaced
            for result in finished.get(n, ()):
                slot, _ = self.results[result]
                slots[slot] = visitor.after_result(result, slots[slot])
            for slot in set(step.reads) - kept:
                if last_reads[slot] == n:
                    del slots[slot]
