"""Puts the operators of a real call on a tape.

It is a dispatch mode, so it sees each ATen call, runs it, and adds a node for it, noting which results are
views and which operands were written. Where Python reads a tensor's value, it adds a step that guards that
value.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.steps import Imposed
from fatwood._capture.record import attention, operators
from fatwood._capture.record.checks import Formula, SizeCheck, ValueCheck
from fatwood._capture.record.floats import Floats
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.operator_log import OperatorLog
from fatwood._capture.record.operators import Role, aten
from fatwood._capture.record.scalars import Scalars, may_count
from fatwood._capture.record.spilling import Spilling
from fatwood._capture.record.step import Step
from fatwood._capture.record.tape import Tape, example_of, is_custom
from fatwood._capture.record.unseen import UnseenReads, UnseenWrites
from fatwood._capture.refusal import Refuse, UnreplayableError
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.origins import user_line
from fatwood._core import Route
from fatwood._pytorch import eager
from fatwood._pytorch.values import flatten, mapped, tensors_in
from fatwood._run.compiler import MAX_OPERATORS

if TYPE_CHECKING:
    from fatwood._pytorch.fakes import World

MOST_READS = 32
NO_SCOPE = contextlib.nullcontext()

Kwargs = dict[str, Any]


class Way(enum.Enum):
    """How a replay gets a value that Python has read."""

    FIXED = enum.auto()  # It is as it was, or a guard in the plan fails.
    EARLY = enum.auto()  # scalars.py
    MEASURED = enum.auto()  # measures.py
    DRAWN = enum.auto()  # effects.py


@dataclass
class Read:
    line: str
    value: Any
    is_checked: bool
    way: Way = Way.FIXED


class Recorder(eager.DispatchMode):
    def __init__(self, inputs: Inputs, monitor: Monitor, refuse: Refuse) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self.log = OperatorLog(self.tape)
        self.unseen_reads, self.unseen_writes = UnseenReads(self.tape), UnseenWrites(self.tape, refuse)
        self.spilling = Spilling(self.tape, self.unseen_writes.is_watching)
        self.step = Step(monitor.state, inputs, self.tape, refuse)
        self.scalars, self.floats = Scalars(self.tape), Floats(self.tape)
        self.is_on, self.is_logging = True, False
        self.most_operators = MAX_OPERATORS
        self.operator_count = 0  # Of all that it has seen, recorded or not.
        self.reads: list[Read] = []
        self.data_sizes: list[list[Any]] = []  # The results of each operator that may size them by data.
        self.has_data_sizes = False
        self.next_args: Any = (
            None  # Those that the next function gets in the place of its own. See effects.py.
        )
        self.only_hands_on = False  # Whether the function now running could be given markers.
        self.lifts_tensors = False  # Whether the Python data now being made a tensor holds tensors.
        self._inputs, self._monitor, self._refuse = inputs, monitor, refuse
        self._world: World | None = None  # While it is set, operators run on fake tensors.
        self._spare_world: World | None = None  # For the decompositions of a real call.
        self._depth = 0  # It is positive while the parts of an operator run.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None) -> Any:
        self.operator_count += 1
        if not self.is_on:
            return func(*args, **(kwargs or {}))
        self._monitor.look_away()
        kwargs = kwargs or {}
        is_logged = self.is_logging and not self._depth
        self._depth += 1
        try:
            if (role := operators.role_of(func)) is Role.IGNORED:
                return func(*args, **(kwargs or {}))
            if is_logged:
                self.log.before(func, tensors_in([*args, *kwargs.values()]), sys._getframe(1))
            with eager.without_function_modes():
                result = self._record(role, func, args, kwargs)
                if is_logged:
                    self.log.after(func, args, kwargs, result, self.formula)
                return result
        except Exception as error:
            if not self._world:  # The caller may catch it and go another way.
                self._refuse(f"meets an error in {func} ({type(error).__name__})", is_transient=True)
            raise
        finally:
            self._depth -= 1
            self._monitor.look_again()

    def formula(self, number: Any) -> Formula:
        """How a symbolic number follows from the symbols. A real call has none."""
        raise NotImplementedError

    @property
    def is_idle(self) -> bool:
        return not self._depth and not self.tape.open_passes  # The engine would put the modes back.

    def finish(self) -> None:
        """Comes after the real call."""
        with eager.outside_modes():
            self.unseen_writes.finish()

    def scope_of(self, _function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        """What one of PyTorch's functions runs in."""
        return NO_SCOPE

    def read_value(self, read: Callable[..., Any], args: Any, kwargs: Kwargs) -> Any:
        """Python may branch on the result, so a replay must find the same."""
        operands = [self._value_of(tensor) for tensor in tensors_in([*args, *kwargs.values()])]
        self.operator_count += 1
        self.unseen_reads.note(tensors_in(args))
        with eager.outside_modes():
            result = self._answer(read, args, kwargs)
        if None in operands:
            self._refuse("reads a tensor that it got from nowhere that can be guarded")
            return result
        is_checked = any(value and self.tape.root_of(value) in self.tape.varying for value in operands)
        self.reads.append(Read(user_line(), result, is_checked))
        if is_checked:
            result = self._guard_read(functools.partial(read, **kwargs), mapped(self._operand, args), result)
        if sum(read.is_checked for read in self.reads) > MOST_READS:
            self._refuse(f"reads the values of tensors more than {MOST_READS} times")
        return result

    def _guard_read(self, read: Callable[..., Any], operands: Any, result: Any) -> Any:
        """Returns what Python gets."""
        self.note_guard(self.tape.add_step(ValueCheck(read, result), operands, None, is_guard=True))
        return result

    def note_layout(self, _tensor: torch.Tensor) -> None:
        """Python has asked about its strides."""

    def wants_symbol_for_next_read(self) -> bool:
        return False

    def way_to_read(self, tensor: torch.Tensor, *, is_truth: bool) -> Way:
        """For its item, or for whether that is true."""
        if not self.step.is_under_way:
            return Way.EARLY if self.scalars.has_counted(tensor) else Way.FIXED
        if not (value := self._value_of(tensor)) or not is_plain(tensor):
            return Way.FIXED
        if not tensor.requires_grad and self.scalars.term_of(tensor) is not None:
            return Way.EARLY
        is_float = not is_truth and not tensor.dim() and tensor.is_floating_point()
        return Way.MEASURED if is_float and self.tape.root_of(value) in self.tape.varying else Way.FIXED

    def read_item(self, tensor: torch.Tensor, way: Way) -> Any:
        """Nothing guards it, so only a rehearsal can make a replay of this call."""
        self.reads.append(Read(user_line(), self._item(tensor, way), is_checked=False, way=way))
        return self.reads[-1].value

    def _item(self, tensor: torch.Tensor, _way: Way) -> Any:
        with eager.outside_modes():
            return tensor.item()

    def _answer(self, read: Callable[..., Any], args: Any, kwargs: Kwargs) -> Any:
        if self._world:
            raise NotImplementedError("a decomposition reads a value")
        return read(*args, **kwargs)

    def note_guard(self, _guard: Value) -> None:
        if self.tape.has_effects:
            self._refuse(
                "depends on a value that may change, after a count or a custom operator has had an effect"
            )

    def _value_of(self, tensor: torch.Tensor) -> Value | None:
        value = self.tape.value_of(tensor)
        if value is None and (node := self._inputs.touch(tensor)):
            value = self.tape.add_input(node, tensor)
        return value

    def _operand(self, value: Any) -> Any:
        return self.tape.value_of(value) if isinstance(value, torch.Tensor) else value

    def _run(self, target: Any, args: Any, kwargs: Kwargs) -> Any:
        if not (world := self._world):
            return self.spilling.run(target, args, kwargs)
        return world.run(
            target, args, kwargs, attention.fake_result if target is attention.OPERATOR else None
        )

    def _record(self, role: Role, target: Any, args: Any, kwargs: Kwargs) -> Any:
        if role is Role.REFUSED:
            self._refuse(f"calls {target}", is_transient=True)
            return target(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        stays_whole = target is attention.OPERATOR and attention.stays_whole(args, kwargs)
        if not stays_whole and eager.is_composite(target, tensors[0].device.type if tensors else "cpu"):
            with self:
                return eager.call_parts(target, args, kwargs)
        if role is Role.READS_VALUE:
            if self.only_hands_on and target is eager.ITEM:  # As `alpha=lr` does.
                way = self.way_to_read(args[0], is_truth=False)
                if way is not Way.FIXED and args[0].is_floating_point():
                    item = self.read_item(args[0], way)
                    return self.floats.mark(item) if self._world else item
            return self.read_value(target, args, kwargs)
        if role is Role.LIFTS:
            return self._lift(args[0])
        known = [self._value_of(tensor) is not None for tensor in tensors]
        written = tensors_in(operators.written_arguments(target, args, kwargs))
        if not all(known):
            if any(known) or written:
                self._refuse("uses a tensor that it got from nowhere that can be guarded", is_transient=True)
            return target(*args, **kwargs)
        if len(self.tape.graph.nodes) > self.most_operators:
            self._refuse(f"calls more than {self.most_operators} operators")
        if role is Role.CHANGES_VIEW:
            return self._change_view(target, args, kwargs)
        if self._world:
            return self._call(target, args, kwargs, tensors, written)
        self.unseen_writes.before(target, tensors, written)
        result = self._call(target, args, kwargs, tensors, written)
        self.unseen_writes.after(target, result)
        if not _pytorch.describe_operator(target).is_view:
            self.unseen_reads.note(tensors, result)
        return result

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.lifts_tensors:
            self._refuse("makes a tensor of a list that holds tensors")
        elif not tensor.untyped_storage().resizable():
            self._refuse("makes a tensor that shares the memory of an array")
        self.tape.add_constant(tensor)
        if self.step.is_under_way:
            self.scalars.note_constant(tensor)
        return tensor

    def _change_view(self, target: Any, args: Any, kwargs: Kwargs) -> Any:
        before = self._operand(args[0])
        source = self.tape.input_that_is(before)
        if source and (args[0].requires_grad or target not in operators.REARRANGING_IN_PLACE):
            self._refuse(f"changes the view of a tensor that it was given, with {target}")
        target(*args, **kwargs)
        if source and not self._world:
            dims = args[1:]
            self._inputs[source].view_changes.append(lambda tensor: target(tensor, *dims, **kwargs))
            self._inputs[source].last_view = Spec(args[0])
        view = self.tape.add(aten.as_strided.default, (before, [], []), {}, example_of(args[0]))
        view.meta.update(must_share_memory=True, is_window=True, is_an_input=bool(source))
        if any(isinstance(x, torch.SymInt) for x in flatten([*args, *kwargs.values()])):
            self.tape.varying.add(view)  # Its node does not have those among its operands.
        self.tape.bind(args[0], view, self.tape.root_of(before))
        return args[0]

    def _call(
        self, target: Any, args: Any, kwargs: Kwargs, tensors: Sequence[Any], written: Sequence[Any]
    ) -> Any:
        tape = self.tape
        counts = self.step.is_under_way or may_count(written)
        terms = self.scalars.before(target, args, kwargs, self.floats.original) if counts else []
        result = self._run(target, args, kwargs)
        is_draw = _pytorch.call_draws(target, args, kwargs)
        size_check = None
        if operators.may_size_by_data(target, args, kwargs):
            size_check = SizeCheck(target)
            result = self._size_by_data(size_check, result)
        elif not is_draw and self._decompose(target, args, kwargs, result):
            return result
        operands, named = mapped(self._operand, (args, kwargs))
        if self.floats.marked:
            operands, named = self._with_floats(target, (operands, named), [*written, *tensors_in(result)])
        value = tape.add(target, operands, named, example_of(result))
        described = _pytorch.describe_operator(target)
        if is_draw:
            tape.varying.add(value)
            self._note_draw(
                value, kwargs.get("generator") or eager.generator_of(tensors_in(result)[0].device)
            )
        if is_custom(target) and not operators.is_lowered(target):
            tape.custom_devices.update(tensor.device for tensor in [*tensors, *tensors_in(result)])
        if _pytorch.has_outside_effects(target):
            tape.has_effects = True
            if not described.has_effects:  # The compiler would drop it, or merge it with its like.
                tape.impose(value, Imposed(Route.FALLBACK, target))
        if size_check and (size_check.constants or size_check.symbols):
            self.note_guard(value)
            tape.impose(value, Imposed(Route.FALLBACK, size_check, is_guard=True))
        for tensor in written:
            self._note_write(tensor, value)
        if described.is_view:
            self._note_view(
                target, value, operands[0], result, _pytorch.argument(target, args, kwargs, "storage_offset")
            )
        else:
            self._note_results(target, value, result, tensors, written)
        if written or terms:
            self.scalars.after(written or tensors_in(result), terms)
        return result

    def _with_floats(self, target: Any, arguments: Any, results: list[torch.Tensor]) -> Any:
        self.log.operators.obstacle = "gives an operator a number that changes"
        if not results:
            self._refuse(f"gives {target} a number that changes, and no tensor")
        return mapped(lambda value: self.floats.operand(value, results[0].device), arguments)

    def _note_view(self, target: Any, view: Value, base: Value, result: Any, offset: Any) -> None:
        root = self.tape.root_of(base)
        self.tape.note_view(view, root)
        self.tape.bind(result, view, root)
        if target is aten.as_strided.default and offset is not None and (source := self.tape.source_of(root)):
            self._inputs[source].needs_offset = True

    def _note_results(self, target: Any, value: Value, result: Any, tensors: Any, written: Any) -> None:
        fresh = mapped(lambda item: None if any(item is tensor for tensor in written) else item, result)
        self.tape.bind(fresh, value)
        if target is aten.mkldnn_rnn_layer_backward.default:  # Its workspace is only made in grad mode.
            self._refuse("takes the gradient of oneDNN's LSTM")
        elif not operators.is_lowered(target):
            memory_of = self._world.memory_of if self._world else _pytorch.storage_identity
            memories = [memory_of(t) for t in [*tensors_in(fresh), *tensors] if t.layout == torch.strided]
            if any(memories.count(memory) > 1 for memory in memories[: len(tensors_in(fresh))]):
                self._refuse(f"calls {target}, whose result shares memory with another tensor")

    def _note_write(self, tensor: torch.Tensor, writer: Value) -> None:
        value = self._operand(tensor)
        spec, source = value.meta["val"], self.tape.source_of(value)
        if isinstance(spec, Spec) and spec.shape != tensor.shape:
            self._refuse(f"lets {writer.target} resize a tensor")
        if source and (self.tape.is_backward or not is_plain(tensor)):
            self._refuse(f"writes to {source.path} in a way that cannot be compiled")
        self.tape.note_write(value, writer)
        if "_foreach_" in (name := _pytorch.describe_operator(writer.target).name) and "_amp_" not in name:
            eager.mark_written([tensor])  # Under a dispatch mode, these fail to raise the version.

    def _note_draw(self, _draw: Value, generator: torch.Generator) -> None:
        self.tape.add_generator(generator)

    def _size_by_data(self, check: SizeCheck, result: Any) -> Any:
        results = flatten(example_of(result))
        self.data_sizes.append(results)
        self.has_data_sizes |= getattr(check.target, "namespace", None) == "aten"
        for n, tensor in enumerate(flatten(result)):
            if isinstance(tensor, torch.Tensor):
                check.constants |= {(n, dim): size for dim, size in enumerate(tensor.shape)}
        return result

    def _decompose(self, target: Any, args: Any, kwargs: Kwargs, result: Any) -> bool:
        """Records PyTorch's own account of a rare operator. The caller keeps the result of the whole one."""
        if self.floats.marked or not (decomposition := operators.decomposition_of(target)):
            return False
        from fatwood._pytorch import fakes

        world, length = self._world, len(self.tape.graph.nodes)
        self._world = self._spare_world = world or self._spare_world or fakes.World()
        try:
            with self, fakes.quietly():
                parts = decomposition(*args, **kwargs)
        except UnreplayableError:
            raise
        except Exception:
            parts = NotImplemented
        finally:
            self._world = world
        if parts is NotImplemented:
            self.tape.rewind(length)
            return False
        for whole, part in zip(flatten(result), flatten(parts), strict=False):
            if isinstance(whole, torch.Tensor) and part is not None and not self.tape.value_of(whole):
                self._adopt(whole, part)
        return True

    def _adopt(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        """The result has the whole operator's layout. One that only serves its gradient may be absent."""
        result = self.tape.add(aten.empty_like.default, (self._operand(part),), {}, example_of(whole))
        if whole.shape == part.shape:
            self.tape.add(aten.copy_.default, (result, self._operand(part)), {}, result.meta["val"])
        if whole.shape == part.shape or not whole.numel():
            self.tape.bind(whole, result)
