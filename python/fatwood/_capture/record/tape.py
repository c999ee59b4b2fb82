"""The graph of one run, and which tensor is which of its nodes.

The graph is an FX graph of ATen calls. The tape also tracks which nodes share memory and which of that memory
is written, so that a replay knows what it does to its inputs.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.pairs import pairs_of
from fatwood._bridge.steps import Imposed
from fatwood._bridge.unpacking import float8_of
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.origins import user_line
from fatwood._core import Route, id
from fatwood._pytorch import eager

UNSEEN = object()  # The example of a value that only steps look into.


def example_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [example_of(item) for item in value]
    if isinstance(value, torch.Tensor):
        return Spec(value) if is_plain(value) else pairs_of(value) or float8_of(value) or UNSEEN
    return value


def is_custom(target: Any) -> bool:
    """Such an operator may read more than its operands, and may raise for any reason."""
    return getattr(target, "namespace", "aten") not in ("aten", "prims", "profiler")


class Tape:
    """A value's root is the value that brought its memory."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.is_backward = False
        self.open_passes = 0  # The backward passes of a training step that are running.
        self.symbols: list[Value] = []
        self.inputs: dict[Node, Value] = {}
        self.constants: dict[Value, torch.Tensor] = {}
        self.tables: list[Value] = []  # Of floats.py.
        self.tangents: list[Value] = []
        self.written: set[Value] = set()  # Roots.
        self.writes: dict[Value, list[Value]] = {}  # For each call that writes, the roots.
        self.versioned: set[Node] = set()  # The inputs whose versions the call has raised.
        # The roots whose elements may differ from run to run, or of which a view may show other ones.
        self.varying: set[Value] = set()
        self.generators: list[Any] = []  # A run that fails puts their states back. Some are Python's.
        self.own_generators: list[torch.Generator] = []  # Those that the call has made, and then seeded.
        self.has_seeds = False
        self.custom_devices: set[torch.device] = set()  # Where a custom operator runs. It may draw unseen.
        self.has_calls = self.has_guards = False
        self.has_effects = False  # Of a custom operator, or on a count.
        self._versions: dict[Node, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._checkpoints: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._counts = {"call": 0, "part": 0}  # Of the nodes with each name.
        self._roots: dict[Value, Value] = {}
        self._views: dict[Value, list[Value]] = {}
        self._sources: dict[Value, Node] = {}
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        held, value = self._values.get(id(tensor), (None, None))
        return value if held and held() is tensor else None

    def root_of(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def is_input(self, value: Value) -> bool:
        return value in self._sources

    def input_that_is(self, value: Value) -> Node | None:
        """The input whose very object it is, although an operator may have changed its view in place."""
        return self.source_of(value) if self.is_input(value) or value.meta.get("is_an_input") else None

    def source_of(self, value: Value) -> Node | None:
        """The input whose memory it is."""
        return self._sources.get(self.root_of(value))

    def bind(self, result: Any, value: Value, root: Value | None = None) -> None:
        if isinstance(result, list | tuple):
            for position, item in enumerate(result):
                if isinstance(item, torch.Tensor | list | tuple):
                    part = self._append("part", operator.getitem, (value, position), {})
                    part.meta["val"] = value.meta["val"][position]
                    if value in self.varying:
                        self.varying.add(part)
                    self.bind(item, part, root)
        elif isinstance(result, torch.Tensor):
            self._values[id(result)] = weakref.ref(result), value
            if root:
                self._roots[value] = root
                if value in self.varying:  # As `table[n]` is for a symbol, although the table is constant.
                    self.varying.add(root)

    def placeholder(self, name: str, example: Any) -> Value:
        value = self.graph.placeholder(name)
        value.meta["val"] = example
        return value

    def add_input(self, node: Node, tensor: torch.Tensor) -> Value:
        value = self.inputs[node] = self.placeholder("given", example_of(tensor))
        self._sources[value] = node
        self._versions[node] = weakref.ref(tensor), _pytorch.version_of(tensor)
        self.varying.add(value)
        self.bind(tensor, value)
        return value

    def add_generator(self, generator: torch.Generator) -> None:
        known = [x for x in (*self.generators, *self.own_generators) if isinstance(x, torch.Generator)]
        if eager.identity_of(generator) not in map(eager.identity_of, known):
            self.generators.append(generator)

    def add_table(self) -> Value:
        self.tables.append(self.placeholder("floats", None))
        self.varying.add(self.tables[-1])
        return self.tables[-1]

    def add_tangent(self, tensor: torch.Tensor) -> None:
        self.tangents.append(self.placeholder("tangents", example_of(tensor)))
        self.varying.add(self.tangents[-1])
        self.bind(tensor, self.tangents[-1])

    def add_constant(self, tensor: torch.Tensor) -> None:
        constant = self.placeholder("constant", example_of(copy := tensor.clone()))
        self.constants[constant] = constant.meta["constant"] = copy
        self.bind(tensor, self.add(torch.ops.aten.clone.default, (constant,), {}, example_of(tensor)))

    def add(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any], example: Any) -> Value:
        value = self._append("call", target, tuple(args), kwargs)
        self.has_calls = True
        value.meta.update(val=example, source=user_line())
        if self.is_backward:
            _pytorch.mark_backward(value)
        elif self.open_passes:
            value.meta["is_in_a_pass"] = True
        elif checkpoint := eager.open_checkpoint():
            value.meta["checkpoint"] = self._checkpoints.setdefault(checkpoint, 1 + len(self.graph.nodes))
        if is_custom(target) or not self.varying.isdisjoint(map(self.root_of, value.all_input_nodes)):
            self.varying.add(value)
        return value

    def _append(self, name: str, target: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Value:
        count = self._counts[name]
        self._counts[name] += 1
        return _pytorch.append_node(
            self.graph, "call_function", f"{name}_{count}" if count else name, target, args, kwargs
        )

    def add_step(self, call: Callable[..., Any], args: Any, example: Any, *, is_guard: bool = False) -> Value:
        value = self.add(_step, args, {}, example)
        self.impose(value, Imposed(Route.HOST, call, is_guard))
        return value

    def impose(self, value: Value, imposed: Imposed) -> None:
        value.meta["imposed"] = imposed
        self.varying.add(value)
        self.has_guards |= imposed.is_guard

    def note_view(self, view: Value, root: Value) -> None:
        self._views.setdefault(root, []).append(view)

    def note_write(self, written: Value, writer: Value) -> None:
        root = self.root_of(written)
        self.written.add(root)
        self.writes.setdefault(writer, []).append(root)
        if writer in self.varying:
            self.varying.add(root)
        for view in self._views.pop(root, ()):
            view.meta["must_share_memory"] = True

    def note_versions(self) -> None:
        """Batch norm and writes through `.data` raise no version. An inference tensor cannot tell."""
        for node, (held, version) in self._versions.items():
            if self.inputs[node] in self.written:
                tensor = held()
                if tensor is None or tensor.is_inference() or _pytorch.version_of(tensor) != version:
                    self.versioned.add(node)

    def rewind(self, length: int) -> None:
        """Drops the calls after the first `length` nodes."""
        for value in reversed(list(self.graph.nodes)[length:]):
            if value.op != "placeholder":
                self.graph.erase_node(value)

    def made_tensors(self) -> list[torch.Tensor]:
        """Those that are still alive, and have memory that is no input's."""
        made = (held() for held, value in self._values.values() if self.root_of(value) not in self._sources)
        return [tensor for tensor in made if tensor is not None]

    def leaked_tensors(self, shown: list[Value]) -> list[Value]:
        """The tensors that are still alive, although their memory is neither an input's nor a result's."""
        allowed = {*map(self.root_of, shown), *self._sources}
        alive = (value for held, value in self._values.values() if held() is not None)
        return [value for value in alive if self.root_of(value) not in allowed]

    def merge_inputs(self, members: dict[Node, int], span: Spec) -> Value:
        """Makes inputs that overlap views of one flat input, in which they start at these elements."""
        whole = self.placeholder("merged", span)
        shifts = {}
        for node, start in members.items():
            old = self.inputs[node]
            shifts[old] = start - old.meta["val"].storage_offset()
            old.op, old.target, old.args = "call_function", torch.ops.aten.alias.default, (whole,)
            old.meta["is_window"] = True  # Only its example says which part of its operand it is.
        for value in self.graph.nodes:
            if self.root_of(value) in shifts and isinstance(spec := value.meta["val"], Spec):
                spec.move(shifts[self.root_of(value)])
        return whole

    def finish(self, inputs: list[Value], outputs: list[Value | None]) -> None:
        """The program takes the symbols, these inputs, the constants, the tables and the tangents."""
        for value in reversed([*self.symbols, *inputs, *self.constants, *self.tables, *self.tangents]):
            if (first := next(iter(self.graph.nodes))) is not value:
                first.prepend(value)
        self.graph.output(outputs)
        self._values.clear()


def _step(*_args: Any) -> None:
    """The target of a node that is only what is imposed on it."""
