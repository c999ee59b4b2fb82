"""How a replay makes the call's result, and its changes to the state, out of the outputs of a plan.

It walks the result and the changes, and describes each object in them as an expression of assembly.py: an
output of the plan, a view of one, an object that the guards have found, or a new object made of such parts.
"""

import enum
import functools
import math
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood._autograd.histories import Geometry
from fatwood._autograd.spent import spent
from fatwood._bridge.encoding import Spec
from fatwood._capture.record.assembly import Part, Source, assemble, call, constant, evaluate, tuple_of
from fatwood._capture.record.checks import Formula
from fatwood._capture.record.numbers import Measure, present_value
from fatwood._capture.record.step import Step
from fatwood._capture.record.tape import Tape
from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch import logs
from fatwood._capture.watch.changes import Change, is_same, items_in, make_tuple, set_field, set_items
from fatwood._capture.watch.kinds import Absent, Kind, structure_of
from fatwood._capture.watch.nodes import Node, read_field
from fatwood._capture.watch.state import State
from fatwood._pytorch import autograd, eager
from fatwood._pytorch.values import SYMBOLIC, hinted, span


@dataclass(eq=False)
class View:
    """A result with a gradient that is a view of an input or of an output."""

    tensor: torch.Tensor
    part: Part


def _view(base: torch.Tensor, is_detached: bool, sizes: Any, strides: Any, offset: int) -> torch.Tensor:
    return (base.detach() if is_detached else base).as_strided(sizes, strides, base.storage_offset() + offset)


def _shown(value: Any) -> Any:
    """As the real call has it."""
    return present_value(value) if type(value) is Measure else hinted(value)


def _annotated(tensor: torch.Tensor, attributes: Any) -> torch.Tensor:
    vars(tensor).update(attributes)
    return tensor


def _told(path: str, setter: Any, owner: Any, key: Any, value: Any) -> tuple[Any, ...]:
    return path, owner, key, (*owner, *value) if setter is logs.extend else value


def _make_object(kind: type, base: Any, items: Any, attributes: Any, fields: Any) -> Any:
    made = base.__new__(kind)
    if items:
        set_items(made, None, items)
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    for name, value in fields:
        set_field(made, name, value)
    return made


class Results:
    def __init__(
        self,
        state: State,
        tape: Tape,
        step: Step,
        result: Any,
        changes: list[Change],
        rehearsal: "tuple[Results, Callable[[Any], Formula]] | None" = None,
        copies: Mapping[int, torch.Tensor] | None = None,
        fake_of: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> None:
        """A rehearsal gives the results of the real call, and a way to work out symbolic numbers.

        `copies` has, by their identity, tensors to give in the place of others. `fake_of` is as in
        subclasses.py.
        """
        self._copies, self._fake_of = copies or {}, fake_of
        real, formula = rehearsal or (None, None)
        self.attribute_names: set[str] = real.attribute_names if real else set()
        self.outputs: list[Value] = []
        # One for each output but the measures, until the caller takes them.
        self.tensors: list[torch.Tensor] = []
        self.views: list[View] = []
        self.kept: dict[Node, None] = {}
        self.fingerprint: list[Any] = []  # Two runs that agree on it ended alike.
        self.strides: list[Any] = []
        self._state, self._tape, self._step, self._formula = state, tape, step, formula
        self._parts: dict[int, tuple[Any, Part | None]] = {}
        self._memories: set[Value] = set()
        self._measures: list[tuple[Value, Part]] = []
        self._symbols = Part(Source.SYMBOLS)
        self._group: dict[int, list[tuple[torch.Tensor, Part]]] = defaultdict(list)
        self._paths = [change.path for change in changes]
        self._roots = [*map(self._change, changes), self._part(result)]
        self._number_outputs()
        self._geometries = {view: view.part.operands[2:] for view in self.views}
        self._taken_views = 0
        self._chain_views()
        tape.note_versions()
        self._parts.clear()
        self._group.clear()

    def _change(self, change: Change) -> Part:
        if change.setter is None:
            raise UnreplayableError(f"changes {change.path}", is_transient=True)
        length = len(self.fingerprint)
        self.fingerprint.append(change.path)
        try:
            new = self._part(change.new)
        except UnreplayableError as error:
            raise UnreplayableError(f"{error}, for {change.path}", is_transient=error.is_transient) from None
        part = call(change.setter, self._kept(change.node), constant(change.key), new)
        if is_same(_shown(change.old), _shown(change.new)):
            del self.fingerprint[length:]
        return part

    def _kept(self, node: Node) -> Part:
        self.kept[node] = None
        return Part(Source.KEPT, node)

    def _part(self, value: Any) -> Part:
        value = self._copies.get(id(value), value)
        structure = structure_of(type(value))
        if isinstance(value, SYMBOLIC) or structure.kind is Kind.ATOM:
            self.fingerprint.append(repr(_shown(value)))
            return self._number(value)
        if structure.kind is Kind.TUPLE and id(value) not in self._state.by_identity:
            self.fingerprint.append((type(value), len(value)))
            items = map(self._part, items_in(value))
            return (
                call(tuple_of, *items)
                if type(value) is tuple
                else call(make_tuple, constant(type(value)), *items)
            )
        if id(value) not in self._parts:
            self._parts[id(value)] = value, None
            self._parts[id(value)] = value, self._object(value)
        if not (part := self._parts[id(value)][1]):
            raise UnreplayableError(f"makes a {type(value).__name__} that holds itself")
        return part

    def _number(self, value: Any) -> Part:
        if type(value) is Measure:
            self._measures.append((value.place, output := Part(Source.OUTPUT)))
            return call(value.__class__, call(torch.Tensor.item, output))
        if self._formula and isinstance(value, SYMBOLIC):
            return call(self._formula(value), self._symbols)
        return constant(value)

    def _object(self, value: Any) -> Part:
        kind, structure = type(value), structure_of(type(value))
        made = self._tape.value_of(value) if structure.kind is Kind.TENSOR else None
        node = self._tape.input_that_is(made) if made else None
        if node := node or (None if made else self._state.by_identity.get(id(value))):
            self.fingerprint.append(node.path)
            return self._kept(node)
        if structure.kind is Kind.TENSOR and (plain := self._without_class(value)) is not None:
            self.fingerprint.append(kind)
            part = self._tensor(plain, self._tape.value_of(plain))
            return self._with_attributes(call(eager.recast, part, constant(kind)), value)
        if structure.kind is Kind.TENSOR:
            return self._with_attributes(self._tensor(value, made), value)
        self.fingerprint.append(kind)
        if structure.kind in (Kind.CLASS, Kind.MODULE) or isinstance(value, enum.Enum | types.EllipsisType):
            return constant(value)
        if kind in (set, frozenset):
            return call(kind, self._part(tuple(value)))
        if kind in (slice, types.MethodType):
            return call(kind, *(self._part(getattr(value, name)) for name in structure.fields))
        if structure.base is None:
            raise UnreplayableError(f"makes a {kind.__name__} that outlives the call", is_transient=True)
        items = items_in(value) if structure.kind in (Kind.LIST, Kind.DICT) else ()
        attributes = tuple(object.__getattribute__(value, "__dict__").items()) if structure.has_dict else ()
        fields = tuple(
            (name, held) for name in structure.fields if (held := read_field(value, name)) is not Absent
        )
        contents = map(self._part, (items, attributes, fields))
        return call(_make_object, constant(kind), constant(structure.base), *contents)

    def _without_class(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """If its class only names plain memory. With a history, that name would be a node too."""
        kind = type(tensor)
        if (
            kind is torch.Tensor
            or not eager.has_function_override(kind)
            or not eager.is_traceable_class(kind)
        ):
            return None
        inner = self._fake_of(tensor)
        if inner.requires_grad or hasattr(kind, "__slots__") or not (value := self._tape.value_of(inner)):
            return None
        if inner is tensor:
            self._tape.bind(inner := eager.recast(tensor, torch.Tensor), value)
        return inner

    def _tensor(self, tensor: torch.Tensor, value: Value | None) -> Part:
        if value is None:
            raise UnreplayableError(
                "gives a tensor that it got from nowhere that can be guarded", is_transient=True
            )
        if not self._formula and type(tensor) is not torch.Tensor:
            raise UnreplayableError(
                f"makes a {type(tensor).__name__} that outlives the call", is_transient=True
            )
        if tensor.requires_grad and (self._step.uses_grad or self._step.has_spent(tensor)):
            return self._spent(tensor, value)
        if self._step.uses_grad and tensor.grad is not None:
            raise UnreplayableError("makes a tensor that has a `.grad` and outlives the call")
        if tensor.is_nested:
            raise UnreplayableError("gives a nested tensor")
        self.fingerprint.append((tuple(map(hinted, tensor.shape)), tensor.dtype, tensor.requires_grad))
        if isinstance(spec := value.meta["val"], Spec):
            steps = zip(spec.shape, spec.stride(), strict=True)
            self.strides.append([hinted(stride) for size, stride in steps if hinted(size) > 1])
        if source := self._tape.source_of(value):
            whole = self._tape.root_of(value).meta["val"]
            if not isinstance(spec, Spec) or not isinstance(whole, Spec) or spec.dtype != whole.dtype:
                raise UnreplayableError(f"gives a view of {source.path} as another type")
            if tensor.requires_grad and not _is_plain_view(tensor, source.value):
                raise UnreplayableError(f"gives a view of {source.path} that has a gradient of its own")
            part = self._view_of(self._kept(source), whole, tensor)
            self.views += [View(tensor, part)] * tensor.requires_grad
            return part
        if tensor.requires_grad and tensor.is_leaf and autograd.has_hooks_of_a_leaf(tensor):
            raise UnreplayableError(
                "makes a tensor that collects gradients, and has a hook", is_transient=True
            )
        part = Part(Source.OUTPUT)
        base = eager.base_of(tensor) if tensor.requires_grad else None
        self._group[id(tensor if base is None else base)].append((tensor, part))
        is_repeated = (root := self._tape.root_of(value)) in self._memories and not tensor.requires_grad
        self._memories.add(root)
        return call(torch.Tensor.detach, part) if is_repeated else part  # Never one object for two.

    def _spent(self, tensor: torch.Tensor, value: Value) -> Part:
        if not self._step.has_spent(tensor):
            raise UnreplayableError("uses `.grad` or runs a backward pass, and gives a result that needs one")
        self._tape.bind(detached := tensor.detach(), value)
        return call(spent, self._tensor(detached, value))

    def _with_attributes(self, part: Part, tensor: torch.Tensor) -> Part:
        if not self._formula:  # A fake tensor has more.
            self.attribute_names.update(vars(tensor))
        attributes = tuple(item for item in vars(tensor).items() if item[0] in self.attribute_names)
        return call(_annotated, part, self._part(attributes)) if attributes else part

    def _view_of(self, base: Part, whole: Any, view: torch.Tensor) -> Part:
        geometry = [call(tuple_of, *map(self._number, numbers)) for numbers in (view.shape, view.stride())]
        offset = self._number(view.storage_offset() - whole.storage_offset())
        return call(_view, base, constant(not view.requires_grad), *geometry, offset)

    def _chain_views(self) -> None:
        """A view that was taken of another is made of that one, so that its gradient passes there."""
        by_edge = {autograd.edge_of(view.tensor): view for view in self.views}
        for view in self.views:
            edge = autograd.edge_of(view.tensor)
            while hasattr(edge[0], "next_functions") and len(edges := autograd.edges_from(edge[0])) == 1:
                edge = edges[0] or (None, 0)
                if base := by_edge.get(edge):
                    sizes, strides = (list(map(hinted, x)) for x in (base.tensor.shape, base.tensor.stride()))
                    if 0 < span(sizes, strides) < math.prod(sizes):  # `as_strided` would spread its gradient.
                        raise UnreplayableError("gives a view of a result that overlaps itself")
                    view.part.operands = (base.part, constant(False), *self._geometry_in(view, base))
                    break

    def _geometry_in(self, view: View, base: View | None) -> tuple[Part, Part, Part]:
        sizes, strides, offset = self._geometries[view]
        return sizes, strides, call(operator.sub, offset, self._geometries[base][2]) if base else offset

    def take_view(self, view: View, base: View | None) -> Geometry:
        """The caller will make it, as a view of another if it has a base, and give it after the outputs."""
        vars(view.part).update(vars(Part(Source.OUTPUT, len(self.outputs) + self._taken_views)))
        self._taken_views += 1
        return functools.partial(evaluate, call(tuple_of, *self._geometry_in(view, base)))

    def _number_outputs(self) -> None:
        """Autograd must know that some results share memory, so those are made views outside the plan."""
        for members in self._group.values():
            tensor, output = members[0]
            if len(members) > 1:
                base = eager.base_of(tensor)
                tensor, output = tensor if base is None else base, Part(Source.OUTPUT)
                if tensor.requires_grad and tensor.is_leaf:
                    raise UnreplayableError("gives a view of a tensor that it has made to collect gradients")
                for member, part in members:
                    same = call(lambda whole: whole, output)
                    vars(part).update(
                        vars(same if member is tensor else self._view_of(output, tensor, member))
                    )
                    if member is not tensor:
                        if not _is_plain_view(member, tensor):
                            raise UnreplayableError("gives a view of a result that has a gradient of its own")
                        self.views.append(View(member, part))
            value = self._tape.value_of(tensor)
            assert value
            output.detail = len(self.outputs)
            self.outputs.append(value)
            self.tensors.append(tensor)
        for value, output in self._measures:
            output.detail = len(self.outputs)
            self.outputs.append(value)

    def build(self, registers: Mapping[Node, int], register_count: int) -> Callable[..., Any]:
        """A function of the registers, the outputs of the plan, and the symbols."""
        return self._assemble(self._roots, registers, register_count)

    def build_preview(self, registers: Mapping[Node, int], register_count: int) -> Callable[..., Any]:
        """Likewise, but it only gives the path, owner, key and value of each change, and then the result."""
        *changes, result = self._roots
        told = [
            call(_told, constant(path), constant(change.detail), *change.operands)
            for path, change in zip(self._paths, changes, strict=True)
        ]
        return self._assemble([call(tuple_of, *told, result)], registers, register_count)

    def _assemble(
        self, roots: list[Part], registers: Mapping[Node, int], register_count: int
    ) -> Callable[..., Any]:
        return assemble(roots, registers, register_count, len(self.outputs) + self._taken_views)


def _is_plain_view(view: torch.Tensor, given: torch.Tensor) -> bool:
    """A view is made outside the plan, which would lose a custom gradient on the way."""
    step = view.grad_fn
    while step is not None and step is not given.grad_fn and step.next_functions:
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            return False
        step = step.next_functions[0][0]
    return given.requires_grad and eager.base_of(view) is not None
