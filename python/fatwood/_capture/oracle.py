"""With `verify=True`, a call whose guards hold runs its Python too, and the replay is held to what that does.

The replay goes first, on scratch copies of the tensors that it writes, and only tells which changes it would
make. Then the Python runs for real, and its results are the ones that the caller gets. A difference means
that the call depends on something that no guard checks, or that the plan is wrong for these inputs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._capture.recording import Recording
from fatwood._capture.replay.replay import Replay
from fatwood._capture.watch.changes import Change, is_same, items_in, present_value
from fatwood._capture.watch.kinds import Kind, structure_of
from fatwood._capture.watch.nodes import attributes_of, read_field
from fatwood._core import VerificationError
from fatwood._pytorch import autograd, eager
from fatwood._verify.compare import difference
from fatwood._verify.reference import JITTER_SEEDS
from fatwood._verify.scratch import scratch_inputs

Tensor = torch.Tensor


class Run(NamedTuple):
    """What ATen computes from the replay's graph."""

    values: list[Any]  # Of each output, and then of each input.
    gradients: dict[int, Any]  # By the input's position.


class Oracle:
    def __init__(self, replay: Replay, registers: list[Any]) -> None:
        """Runs the replay, and leaves no trace. It raises whatever that would."""
        assert replay.preview
        self._replay, self._pairs = replay, list[tuple[Tensor, Tensor]]()
        self._inputs, self._symbols = replay.split(registers)
        self._has_hooks = eager.saved_tensor_hooks(True) is not None
        with contextlib.ExitStack() as stack:
            if replay.differentiable:
                stack.enter_context(torch.enable_grad())
            if self._has_hooks:  # A checkpoint counts what is saved.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
            with scratch_inputs(self._inputs, replay.written) as before:
                self._before = before
            with scratch_inputs(self._inputs, replay.written, replay.generators) as self._copies:
                self._outputs = replay.outputs(self._copies, self._symbols)
                self._states = [generator.get_state() for generator in replay.generators]
            given = self._copies + registers[len(self._copies) :]
            *self._changes, self._result = replay.preview(given, self._outputs, self._symbols)
        self._states_before = [generator.get_state() for generator in replay.generators]
        self._met: set[tuple[int, int]] = set()
        self._runs: dict[int | None, Run] = {}  # By the seed of their jitter, if any.

    def check(self, recording: Recording, result: Any) -> None:
        """The Python has just given this result, under this recording."""
        with eager.without_subclasses():
            if fault := next(self._faults(recording, result), None):
                raise VerificationError(f"The replay of {recording.title} differs from its Python: {fault}.")

    def _faults(self, recording: Recording, result: Any) -> Iterator[str]:
        if recording.refusal:
            yield f"this time {recording.refusal}"
        yield from self._compare("the result", self._result, result)
        yield from self._compare_changes(recording.changes())
        for copied, real in zip(self._copies, self._inputs, strict=True):
            if copied is not real:
                yield from self._compare_values("a tensor that it writes to", copied, real)
        for generator, state in zip(self._replay.generators, self._states, strict=True):
            now = generator.get_state()
            if not (torch.equal(now, state) if isinstance(state, Tensor) else now == state):
                yield "it draws other random numbers"
        yield from self._compare_gradients()

    def _compare_changes(self, changes: list[Change]) -> Iterator[str]:
        real_of = dict(zip(map(id, self._copies), self._inputs, strict=True))
        made = {
            (id(real_of.get(id(owner), owner)), key): (path, real_of.get(id(owner), owner), new)
            for path, owner, key, new in self._changes
        }
        for change in changes:
            if (id(change.node.value), change.key) not in made:
                yield f"it would not change {change.path}"
        for (_, key), (path, owner, new) in made.items():
            yield from self._compare(path, new, present_value(owner, key))

    def _compare(self, path: str, ours: Any, theirs: Any) -> Iterator[str]:
        if ours is theirs or (id(ours), id(theirs)) in self._met:
            return
        structure = structure_of(type(theirs))
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            self._met.add((id(ours), id(theirs)))
            if not any(
                ours is copied and theirs is real
                for copied, real in zip(self._copies, self._inputs, strict=True)
            ):
                self._pairs.append((ours, theirs))
                if ours.requires_grad != theirs.requires_grad:
                    yield f"{path} has requires_grad={ours.requires_grad}"
                yield from self._compare_values(path, ours, theirs)
        elif type(ours) is not type(theirs):
            yield f"{path} is of the class {type(ours).__name__}, not {type(theirs).__name__}"
        elif structure.kind in (Kind.ATOM, Kind.SET) and not (
            is_same(ours, theirs) or (structure.kind is Kind.SET and ours == theirs)
        ):
            yield f"{path} is {ours!r}, not {theirs!r}"
        elif structure.kind is not Kind.ATOM:
            our_parts, their_parts = _parts_of(ours), _parts_of(theirs)
            if our_parts.keys() != their_parts.keys():
                yield f"{path} has the parts {list(our_parts)}, not {list(their_parts)}"
            for name, part in our_parts.items():
                yield from self._compare(path + name, part, their_parts[name])

    def _compare_values(self, path: str, ours: Tensor, theirs: Tensor) -> Iterator[str]:
        how = self._difference(ours.detach(), theirs.detach(), lambda run: self._value_of(ours, run))
        if how:
            yield f"for {path}, {how}"

    def _value_of(self, tensor: Tensor, run: Run) -> Any:
        """That of the output or input whose memory it has."""
        memory = _pytorch.storage_identity(tensor)
        known = zip([*self._outputs[: self._replay.output_count], *self._copies], run.values, strict=True)
        found = (value for x, value in known if is_plain(x) and _pytorch.storage_identity(x) == memory)
        return next(found, None)

    def _difference(self, ours: Any, theirs: Any, choose: Callable[[Run], Any]) -> str | None:
        how = difference(ours, theirs, None)
        for seed in JITTER_SEEDS:
            if not how:
                break
            plain, jittered = choose(self._run(None)), choose(self._run(seed))
            how = difference(ours, theirs, _moved_alike(theirs, plain, jittered))
        return how

    def _compare_gradients(self) -> Iterator[str]:
        """Only where asking for them runs no hook of the user's, and nothing outside the call."""
        pairs = [
            (ours, theirs) for ours, theirs in self._pairs if theirs.grad_fn and theirs.is_floating_point()
        ]
        wanted = {
            n: given
            for n, given in enumerate(self._inputs)
            if n in self._replay.differentiable and self._copies[n] is given
        }
        if inner := {n: x for n, x in wanted.items() if not x.is_leaf}:
            wanted = inner if len(inner) == 1 else {}
        if not pairs or not wanted or self._has_hooks or any(map(autograd.has_hooks, wanted.values())):
            return
        noise = torch.Generator("cpu").manual_seed(0)
        tangents = [torch.randn(x.shape, generator=noise, device="cpu").to(x) for x, _ in pairs]
        gradients = functools.partial(
            torch.autograd.grad, inputs=list(wanted.values()), grad_outputs=tangents, allow_unused=True
        )
        try:
            expected = gradients([theirs for _, theirs in pairs], retain_graph=True)
        except RuntimeError:  # A reentrant checkpoint allows only `backward`.
            return
        for n, actual, theirs in zip(wanted, gradients([ours for ours, _ in pairs]), expected, strict=True):
            if (actual is None) != (theirs is None):
                yield "one of its inputs gets a gradient from only one of them"
            elif how := self._difference(actual, theirs, functools.partial(_gradient_of, n)):
                yield f"for the gradient of one of its inputs, {how}"

    def _run(self, seed: int | None) -> Run:
        if seed not in self._runs:
            replay, count = self._replay, self._replay.output_count
            with _generators_set(replay.generators, self._states_before):
                outputs, inputs = replay.reference(self._before, self._symbols, seed)
            gradients = dict(zip(replay.differentiable, outputs[count:], strict=True))
            self._runs[seed] = Run(outputs[:count] + inputs, gradients)
        return self._runs[seed]


def _gradient_of(position: int, run: Run) -> Any:
    return run.gradients[position]


def _moved_alike(tensor: Tensor, plain: Any, jittered: Any) -> Any:
    """The tensor, as far from where it is as jitter has moved another."""
    if not (is_plain(plain) and is_plain(jittered)):
        return tensor
    if plain.shape == jittered.shape == tensor.shape:
        is_float = tensor.is_floating_point()
        return (
            tensor + (jittered - plain).nan_to_num(0, 0, 0)
            if is_float
            else torch.where(plain == jittered, tensor, jittered)
        )
    if not tensor.is_floating_point() or plain.shape != jittered.shape:
        return tensor
    return tensor + (jittered - plain).nan_to_num(0, 0, 0).abs().max()


@contextlib.contextmanager
def _generators_set(generators: list[torch.Generator], states: list[Tensor]) -> Iterator[None]:
    with scratch_inputs([], [], generators):
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        yield


def _parts_of(value: Any) -> dict[str, Any]:
    structure = structure_of(type(value))
    parts = {f".{name}": read_field(value, name) for name in structure.fields}
    if structure.kind in (Kind.TUPLE, Kind.LIST, Kind.DICT):
        parts |= {f"[{n}]": item for n, item in enumerate(items_in(value))}
    if structure.has_dict:
        parts |= {f".{name}": held for name, held in attributes_of(value).items()}
    return parts
