"""A replay as a list of plain entries, for JSON.

An entry is a number, a string or None, or else a list: a word, and the positions of earlier entries. The word
says how a value is made of those. Only the kinds of value in this file can be written, and any other makes
the recording one that is not kept. A file can name no class to build and no function to call but those in
the tables here, ATen's operators and PyTorch's getters of settings.
"""

import dataclasses
import functools
import itertools
import math
import operator
import os
import sys
import types
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.overlaps import Sharing
from fatwood._bridge.steps import Imposed
from fatwood._capture.guard.guards import Check, TensorCheck
from fatwood._capture.kept import NotKeptError, formulas, objects, texts
from fatwood._capture.kept.texts import Public
from fatwood._capture.record import assembly, checks, numbers, results, tape
from fatwood._capture.watch import changes, kinds, nodes
from fatwood._capture.watch.origins import package_of
from fatwood._capture.watch.state import is_atomic
from fatwood._core import Extent, Fetch, Route, Test
from fatwood._options import Options
from fatwood._pytorch import eager

MOST_CONSTANT_BYTES = 1 << 16

SCALARS = frozenset([bool, float, int, str, Public, type(None)])
SEQUENCES: dict[type, str] = {
    tuple: "tuple",
    list: "list",
    immutable_list: "list",
    frozenset: "frozenset",
    torch.Size: "shape",
}
MUTABLE = frozenset(["dict", "list", "node", "tensor"])  # Equal values of these are not one.
RECORDS = (Imposed, Options, Sharing, TensorCheck, checks.Derived, checks.ValueCheck)
ENUMS = (Extent, Fetch, Route, Test)
CALLING = (Fetch.CALL, Fetch.RESULT)
METHODS = (types.BuiltinMethodType, types.MethodType)
TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
PROBING_METHODS = ("get", "isEnabledFor")


def _functions_of(module: Any, names: str) -> list[Any]:
    return [vars(module)[name] for name in names.split()]


# Those that a replay may call,
FUNCTIONS = [
    *(
        abs,
        divmod,
        float,
        frozenset,
        int,
        issubclass,
        max,
        min,
        pow,
        repr,
        round,
        set,
        slice,
        types.MethodType,
    ),
    *(math.ceil, math.floor, math.isfinite, math.log, math.log2, math.sqrt, math.trunc),
    *_functions_of(operator, "add eq floordiv ge getitem gt le lt mod mul ne neg sub truediv"),
    *(torch.Tensor.detach, torch.Tensor.item, torch.Tensor.storage_offset, torch.Tensor.tolist),
    *_functions_of(assembly, "make output_at tuple_of"),
    *_functions_of(results, "_annotated _make_object _view"),
    *_functions_of(changes, "_set_in_class is_same make_tuple set_field set_items set_key"),
    *_functions_of(numbers, "unroll"),
    *_functions_of(tape, "_step"),
    *(texts.digest, nodes.key_order, nodes.members_of, *kinds.READERS.values()),
]
# and other objects that every process has.
KNOWN = [
    *FUNCTIONS,
    *(Exception, Ellipsis, kinds.Absent, os.environ, tape.UNSEEN),
    torch.linalg.LinAlgError,  # type: ignore[attr-defined]
    *(member for kind in ENUMS for member in kind),
    *(vars(type)[name] for name in ("__doc__", "__name__")),
    *(
        vars(types.FunctionType)[name]
        for name in "__closure__ __doc__ __globals__ __name__ __qualname__".split()
    ),
]
KNOWN_PLACES = {id(value): n for n, value in enumerate(KNOWN)}


def encode(value: Any, root: Check) -> list[Any]:
    """The checks give the routes to the objects in it."""
    writer = _Writer(objects.Routes(root))
    position = writer.write(value)
    for found in writer.found:  # It grows meanwhile.
        writer.add("links", writer.find(found), *map(writer.find, objects.links_of(found)))
    writer.add("tuple", position)
    return writer.entries


def decode(entries: list[Any], call: Any) -> Any:
    reader = _Reader()
    makers = {name.removeprefix("make_"): getattr(reader, name) for name in dir(reader) if "make_" in name}
    values = [call]
    value_at = values.__getitem__
    for entry in entries[1:]:
        if type(entry) is list:
            values.append(makers[entry[0]](*map(value_at, entry[1:])))
        else:  # Guards compare the keys of dicts by their identity first.
            values.append(sys.intern(entry) if type(entry) is str else entry)
    return values[-1][0]


class _Writer:
    """Its methods give the position of an entry."""

    def __init__(self, routes: objects.Routes) -> None:
        self.entries: list[Any] = [None]  # This one stands for the call.
        self.found: list[Any] = []
        self._routes = routes
        self._by_value: dict[Any, int] = {}
        self._by_identity: dict[int, tuple[int, Any]] = {}
        self._numbers: dict[Any, int] = {}  # Thousands of checks have the same.
        self._places = {id(objects.CALL): 0}  # Of what routes lead to.

    def add(self, *entry: Any) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def write(self, value: Any) -> int:
        if (kind := type(value)) in SCALARS:
            if not (position := self._by_value.get(key := (kind, repr(value) if kind is float else value))):
                if kind is str and not texts.SHORT_NAME.fullmatch(value):
                    raise NotKeptError("needs a string of the program's")
                position = self._by_value[key] = len(self.entries)
                self.entries.append(value)
            return position
        identity = id(value.node if kind is torch.SymInt else value)
        if not (known := self._by_identity.get(identity)):
            known = self._by_identity[identity] = self._write_new(value), value
        return known[0]

    def find(self, value: Any) -> int:
        """For an object that matters by its identity, or for what a check fetches."""
        if id(value) in KNOWN_PLACES or (id(value) not in self._places and is_atomic(value)):
            return self.write(value)
        if id(value) not in self._places:
            step, start, key = self._routes.of(value)
            position = self.add("step", self.write(step), self.find(start), self.write(_as_name(key)))
            if type(value) is not Check:
                position = self.add(
                    "object", position, self.write(texts.digest(objects.description_of(value)))
                )
                self.found.append(value)
            self._places[id(value)] = position
        return self._places[id(value)]

    def _write_new(self, value: Any) -> int:
        if type(value) is Check:
            return self._write_check(value)
        if type(value) in METHODS and value.__name__ in PROBING_METHODS:
            return self.add("method", self.find(value.__self__), self.write(value.__name__))
        if not (parts := _parts_of(value)):
            if is_atomic(value):
                raise NotKeptError(f"relies on a {type(value).__name__}")
            return self.find(value)
        entry = parts[0], *map(self.write, parts[1:])
        if parts[0] in MUTABLE:
            return self.add(*entry)
        return self._by_value.get(entry) or self._by_value.setdefault(entry, self.add(*entry))

    def _write_check(self, check: Check, parent: Check | None = None) -> int:
        write, is_text = self.write, check.test is Test.EQUALITY and texts.holds_text(check.expected)
        if is_text and not self._routes.has(check):  # Then each call is held to the digest.
            inner = Check(Fetch.CALL, texts.digest, check.name, Test.EQUALITY, None)
            children = [self._check_entry(inner, write(inner.key), self._digest(check.expected), [])]
            return self._check_entry(
                dataclasses.replace(check, test=Test.NOTHING), self._key(check, parent), write(None), children
            )
        if is_text:
            expected = self.add("text", self.find(check), self._digest(check.expected))
        else:
            expected = (self.find if check.test is Test.IDENTITY else write)(check.expected)
        children = [
            self._write_check(child, check) for child in check.children and objects.without_accidents(check)
        ]
        return self._check_entry(check, self._key(check, parent), expected, children)

    def _check_entry(self, check: Check, key: int, expected: int, children: list[int]) -> int:
        numbers = check.fetch, check.test, check.position, check.number, check.kept, check.is_unique
        shared = self._numbers.get(numbers) or self._numbers.setdefault(numbers, self.write(numbers))
        keys = check.keys and tuple(map(_as_name, check.keys))
        rest = map(self.write, (texts.label(check.name), keys, check.tensor))
        return self.add("check", shared, key, expected, *rest, *children)

    def _key(self, check: Check, parent: Check | None) -> int:
        if check.fetch is Fetch.CONSTANT or not parent:
            return self.find(check.key)
        if check.fetch is Fetch.RESULT:  # The name of a variable of the environment is no secret.
            return self.write((check.key[0], tuple(map(_as_name, check.key[1]))))
        if check.fetch is Fetch.ENTRY and parent.fetch is not Fetch.DICT and not _is_a_short_name(check.key):
            owner = self.find(parent.key if parent.fetch is Fetch.CONSTANT else parent)
            found = self.add("step", self.write("ENTRY_KEY"), owner, self.write(check.position))
            return self.add("text", found, self._digest(check.key))
        return self.write(check.key if parent.name.startswith("the cache of") else _as_name(check.key))

    def _digest(self, value: Any) -> int:
        if not (digest := texts.digest(value)):
            raise NotKeptError("compares strings together with objects")
        return self.write(digest)


def _as_name(key: Any) -> Any:
    return Public(key) if type(key) is str else key


def _is_a_short_name(key: Any) -> bool:
    """Also true of a key with no string in it."""
    return bool(texts.SHORT_NAME.fullmatch(key)) if type(key) is str else not texts.holds_text(key)


def _parts_of(value: Any) -> tuple[Any, ...] | None:
    """A word and its operands. None for an object that must be found."""
    kind = type(value)
    if id(value) in KNOWN_PLACES:
        return "known", KNOWN_PLACES[id(value)], kind.__name__
    if kind in SEQUENCES:
        return SEQUENCES[kind], *value
    if kind is dict or kind is immutable_dict:
        return "dict", *itertools.chain.from_iterable(value.items())
    if kind is torch.fx.Node:
        meta = {name: _as_name(part) for name, part in value.meta.items()}
        return "node", value.op, value.name, value.target, value.args, value.kwargs, meta
    if kind is torch.fx.Graph:
        return "graph", *value.nodes
    if kind is Spec:
        return "spec", value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
    if kind in RECORDS:
        return "record", RECORDS.index(kind), *(getattr(value, x.name) for x in dataclasses.fields(kind))
    if kind is torch.SymInt:
        from fatwood._pytorch import kept_sizes

        return "size", *kept_sizes.to_tree(value)
    if kind in TORCH_CONSTANTS:
        return "constant", str(value).removeprefix("torch.")
    if kind is torch.device:
        return "device", Public(value)
    if (
        kind is torch.Tensor
        and is_plain(value)
        and value.is_contiguous()
        and value.nbytes <= MOST_CONSTANT_BYTES
    ):
        contents = bytes(value.cpu().view(-1).view(torch.uint8).tolist()) if value.numel() else b""
        return "tensor", value.dtype, value.device, value.shape, value.stride(), Public(contents.hex())
    if eager.is_operator(value):
        if value.namespace not in ("aten", "prims"):  # Another process may give its name another meaning.
            raise NotKeptError(f"calls {value}")
        return "operator", *map(Public, str(value).split("."))
    if kind is functools.partial:
        return "partial", value.func, value.args, value.keywords
    if kind is operator.itemgetter:
        return "getter", *(x if type(x) is int else (x.start, x.stop) for x in value.__reduce__()[1])
    if kind is types.FunctionType and (source := getattr(value, numbers.SOURCE, None)):
        return "formula", formulas.to_tree(source.text), source.names
    return None


class _Reader:
    """Each word has a method."""

    def __init__(self) -> None:
        self._graph = torch.fx.Graph()
        self._found: set[int] = set()

    def _require_own(self, *values: Any) -> None:
        """An object of the program's may be checked, or be part of a result, but is never called."""
        _require(self._found.isdisjoint(map(id, values)))

    @staticmethod
    def make_step(step: str, start: Any, key: Any) -> Any:
        return objects.STEPS[step](start, key)

    def make_object(self, value: Any, description: str) -> Any:
        if (
            texts.digest(objects.description_of(value)) != description
            or id(value) in self._found
            or id(value) in KNOWN_PLACES
        ):
            raise NotKeptError(f"has used another {type(value).__name__}")
        self._found.add(id(value))
        return value

    @staticmethod
    def make_text(value: Any, digest: str) -> Any:
        if texts.digest(value) != digest:
            raise NotKeptError("has met another string")
        return value

    @staticmethod
    def make_links(value: Any, *links: Any) -> None:
        if list(map(id, links)) != list(map(id, objects.links_of(value))):
            raise NotKeptError(f"has used a {objects.description_of(value)} with other parts")

    def make_check(
        self, numbers: Any, key: Any, expected: Any, name: str, keys: Any, tensor: Any, *children: Check
    ) -> Check:
        fetch, test, position, number, kept, is_unique = numbers
        if fetch in CALLING:
            function = key[0] if fetch is Fetch.RESULT else key
            is_pytorchs = (
                type(function) is types.BuiltinFunctionType and package_of(function.__module__) == "torch"
            )
            self._require_own(None if is_pytorchs else function)
        return Check(
            fetch, key, name, test, expected, keys, position, number, kept, is_unique, tensor, list(children)
        )

    @staticmethod
    def make_method(owner: Any, name: str) -> Any:
        _require(name in PROBING_METHODS)
        return getattr(owner, name)

    @staticmethod
    def make_known(place: int, kind: str) -> Any:
        """The program may have replaced a builtin before this module was imported."""
        _require(type(KNOWN[place]).__name__ == kind)
        return KNOWN[place]

    make_device = staticmethod(torch.device)
    make_tuple = staticmethod(assembly.tuple_of)
    make_spec = staticmethod(Spec.with_layout)

    @staticmethod
    def make_list(*items: Any) -> list[Any]:
        return list(items)

    @staticmethod
    def make_frozenset(*members: Any) -> frozenset[Any]:
        return frozenset(members)

    @staticmethod
    def make_shape(*sizes: int) -> torch.Size:
        return torch.Size(sizes)

    @staticmethod
    def make_dict(*parts: Any) -> dict[Any, Any]:
        return dict(zip(parts[::2], parts[1::2], strict=True))

    def make_node(self, op: str, name: str, target: Any, args: Any, kwargs: Any, meta: Any) -> torch.fx.Node:
        self._require_own(target)
        node = _pytorch.append_node(self._graph, op, name, target, args, kwargs)
        node.meta = meta
        return node

    def make_graph(self, *nodes: torch.fx.Node) -> torch.fx.Graph:
        _require(list(nodes) == list(self._graph.nodes))
        return self._graph

    def make_record(self, kind: int, *fields: Any) -> Any:
        self._require_own(*fields)
        return RECORDS[kind](*fields)

    @staticmethod
    def make_size(*parts: Any) -> torch.SymInt:
        from fatwood._pytorch import kept_sizes

        return kept_sizes.to_size(*parts)

    @staticmethod
    def make_constant(name: str) -> Any:
        _require(type(found := vars(torch)[name]) in TORCH_CONSTANTS)
        return found

    @staticmethod
    def make_tensor(
        dtype: torch.dtype, device: torch.device, shape: Any, strides: Any, contents: str
    ) -> torch.Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if contents:
            tensor.copy_(torch.frombuffer(bytearray.fromhex(contents), dtype=dtype).view(shape))
        return tensor

    @staticmethod
    def make_operator(*names: str) -> Any:
        _require(eager.is_operator(found := functools.reduce(getattr, names, torch.ops)))
        return found

    def make_partial(self, function: Any, args: Any, keywords: Any) -> Any:
        self._require_own(function, *(step[1] for step in (args[1] if function is assembly.make else ())))
        return functools.partial(function, *args, **keywords)

    @staticmethod
    def make_getter(*items: Any) -> Any:
        return operator.itemgetter(*(item if type(item) is int else slice(*item) for item in items))

    def make_formula(self, tree: Any, names: dict[str, Any]) -> Any:
        self._require_own(*names.values())
        return formulas.to_function(tree, names)


def _require(holds: bool) -> None:
    if not holds:
        raise NotKeptError("is not what Fatwood writes")
