"""The Python state that a call can reach, as it was before the call.

Every container is taken in whole, with its keys. An attribute or a global is left out only while nothing can
have read it: no code that has run names it, no native call was given its name, and its object has met no code
that reads whole objects. So the state grows while the call runs. Each part is taken in when the code that can
reach it is about to start, which is before anything can have changed it.
"""

import builtins
import collections
import gc
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from fatwood._capture.refusal import Refuse
from fatwood._capture.watch import kinds, libraries, memoized, natives, repeatable
from fatwood._capture.watch.bytecode import RAW_ACCESSORS, Chain, Key, reads_of
from fatwood._capture.watch.kinds import Absent, Kind, structure_of
from fatwood._capture.watch.nodes import (
    CONTAINERS,
    Node,
    attributes_of,
    items_of,
    key_order,
    members_of,
    read_field,
)
from fatwood._capture.watch.origins import is_library, module_of
from fatwood._core import Fetch, id
from fatwood._pytorch import eager

MOST_NODES = 200_000
MOST_IN_A_SHORT_TUPLE = 64  # A longer one that holds only atoms is an atom.

# Python, NumPy and PyTorch look these up in C.
IMPLICIT_NAMES = (
    *(
        "__array__",
        "__array_interface__",
        "__getattr__",
        "__match_args__",
        "__torch_function__",
        "dtype",
        "keys",
    ),
    *eager.MODULE_TABLES,
)
TABLE_TYPES = (dict, collections.OrderedDict, set)
EMPTY = ()  # There is only one, so its identity says nothing.
FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")


class State:
    def __init__(
        self,
        refuse: Refuse,
        meet_native: Callable[[Any], None],
        note_context: Callable[[type], None],
        stand_in_for: Callable[[types.FunctionType], bool],
        meet_counter: Callable[[Node], None],
    ) -> None:
        """`meet_native` gets each native callable in reach, since any might be called unseen.

        `stand_in_for` gets each Python function, and says whether something else will run in its place.
        """
        self.nodes: list[Node] = []
        self.by_identity: dict[int, Node] = {}
        self.constants: dict[Node, None] = {}  # The roots that are the same objects at every call.
        self.identified: dict[Node, None] = {}  # The call has used their addresses.
        self.gradients: dict[Node, Node] = {}  # For each tensor whose `.grad` is used, what that was.
        self.memoized: dict[int, Any] = {}  # Wrappers made by `lru_cache`, by the identity of their code.
        self.misses: dict[int, int] = {}  # How many each has had.
        self.names: set[str] = set(IMPLICIT_NAMES)
        self.computed_names: set[str] = set(IMPLICIT_NAMES)  # Those that have come from no bytecode.
        self.exposed: set[Node] = set()  # The namespaces of which every attribute is taken.
        self.logs: set[Node] = set()  # The lists whose items have no guards, as logs.py explains.
        self.special_methods: dict[int, types.CodeType] = {}  # Their code, by its identity.
        self.stores: set[str] = set()  # The names that the user's code may have set.
        self.followed: set[Node] = set()  # The namespaces of which any attribute with such a name is taken.
        self.entered: dict[tuple[int, Node], types.CodeType] = {}  # By its identity and its globals.
        self.has_native_code = self._is_all_exposed = False
        self._refuse, self._meet_native, self._note_context = refuse, meet_native, note_context
        self._stand_in_for, self._meet_counter = stand_in_for, meet_counter
        self._unopened: collections.deque[Node] = collections.deque()
        self._waiting: dict[Any, list[Node]] = collections.defaultdict(
            list
        )  # For a name, or for code to run.
        self._methods_met: dict[tuple[int, int], type] = {}
        self._entered_codes: set[int] = set()
        self._classes: set[int] = set()
        self._forgotten: list[Node] = []

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = (
            self._node(args, None, "args", Kind.TUPLE),
            self._node(kwargs, None, "kwargs"),
        )
        self.args.is_argument = self.kwargs.is_argument = True
        self._drain()
        self.function = self._node(function, None, "function")
        self._drain()

    def release(self) -> None:
        """Nodes refer to each other. Neither they nor the user's tensors may wait for the collector."""
        for node in (*self.nodes, *self._forgotten):
            node.value = node.type = node.before = node.owner = None
            node.edges.clear()
        vars(self).clear()

    def learn(self, names: Iterable[str]) -> None:
        self._learn(names)
        self._drain()

    def learn_unseen(self, names: list[str]) -> None:
        """Native code will look these up, on objects that nothing tells."""
        if "__dict__" in names:
            self._expose_all()
        self.learn(names)

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Takes in what some code can reach, before it first runs."""
        own, reads = self._module_namespace(namespace), reads_of(code)
        self.entered[id(code), own] = code
        self._entered_codes.add(id(code))
        for function in self._waiting.pop(id(code), ()):
            self._open_body(function)
        is_the_users = not is_library(namespace)
        for chain in reads.globals:
            is_own = own.kind is Kind.NAMESPACE and chain[0] in own.before
            if is_own or is_the_users:
                self._take_chain(own, chain, is_of_library=not is_the_users)
            if not is_own and (is_the_users or chain[0] in vars(builtins)):
                self._take_chain(self._module_namespace(vars(builtins)), chain)
        self.stores.update(reads.stores if is_the_users else ())
        self._follow(reads.names)
        self._drain()

    def add_special_methods(self, code: types.CodeType, first_argument: Any) -> None:
        """Python calls these without any code naming them. They are taken before this code runs as one."""
        for kind in (type(first_argument), *[first_argument] * isinstance(first_argument, type)):
            if (key := (id(code), id(kind))) not in self._methods_met:
                self._methods_met[key] = kind
                for owner in filter(kinds.is_mutable_class, kind.__mro__):
                    namespace = self.by_identity.get(id(members_of_class(owner)))
                    for name, value in namespace.before.items() if namespace else ():
                        if namespace and name.startswith("__") and _code_of_method(value) is code:
                            self._take(namespace, name)
                self._drain()

    def add_import(self, chain: Chain) -> None:
        """It starts with the name of a module, which may not exist."""
        self._take_chain(self._table(sys.modules, "sys.modules"), chain)
        self._drain()

    def add_attribute_of(self, module: types.ModuleType, name: str) -> None:
        self._take_chain(self._module_namespace(vars(module)), (name,))
        self._drain()

    def add_constant(self, value: Any, name: str) -> None:
        self._constant(value, name)
        self._drain()

    def add_gradient(self, tensor: Node) -> Any:
        """Returns it as it was before the call."""
        if tensor not in self.gradients:
            self.gradients[tensor] = self._link(tensor, Fetch.ATTRIBUTE, "grad", tensor.value.grad)
            self._drain()
        return self.gradients[tensor].value

    def add_reading(self, node: Node, reader: Callable[[Any], Any]) -> None:
        """What this gives for the object must stay the same."""
        if (Fetch.CALL, reader) not in node.edges:
            self._link(node, Fetch.CALL, reader, reader(node.value))
            self._drain()

    def expose(self, value: Any) -> None:
        """Code that cannot be seen into is about to read all the attributes of an object."""
        if isinstance(value, type):
            self._constant(value, value.__qualname__)
        if node := self.by_identity.get(id(value)):
            if (
                node.kind is Kind.FUNCTION
                and (Fetch.DICT, None) not in node.edges
                and hasattr(value, "__dict__")
            ):
                self._open_attributes(node)
            namespace = node.edges.get((Fetch.DICT, None))
            if node.kind is Kind.MODULE and not is_library(vars(value)):
                namespace = self._module_namespace(vars(value))
            elif node.kind is Kind.CLASS:
                namespace = self._class_namespace(value) if kinds.is_mutable_class(value) else None
            if namespace:
                self._take_all(namespace)
            self._drain()

    def expose_function(self, value: Any, names: Collection[str]) -> None:
        """Code is about to read what a function or a class is made of, although it may never run."""
        if isinstance(value, type) and "__name__" in names and not libraries.owns_class(value):
            self._constant(value, value.__qualname__)
            self._link_fields(self.by_identity[id(value)], ["__name__"])
        function = value.__func__ if isinstance(value, types.MethodType) else value
        if type(function) is types.FunctionType and (node := self.by_identity.get(id(function))):
            self._link_fields(node, (name for name in names if not is_library(function.__globals__)))
            self._drain()

    def identify(self, value: Any) -> bool:
        """Returns whether it is part of the state."""
        if node := self.by_identity.get(id(value)):
            self.identified[node] = None
        return node is not None

    def guard_caches(self) -> None:
        """Comes after the call. No hit in an `lru_cache` can be seen, so each entry must stay."""
        for wrapper in self.memoized.values():
            if not is_library(getattr(wrapper.__wrapped__, "__globals__", {})):
                table = self._table(memoized.cache_of(wrapper), f"the cache of {wrapper.__qualname__}")
                for key, entry in list(table.value.items()):
                    table.edges[Fetch.KEY, key] = Node(entry, Kind.FIXED, table, None)
                    for part in memoized.parts_of_key(key):
                        if node := self.by_identity.get(id(part)):
                            self.constants[node] = None

    def settle_libraries(self) -> None:
        """Comes after the call. What a library sets up for itself at its first use is no change."""
        for node in [
            node for node in self.nodes if node.kind is Kind.NAMESPACE and libraries.owns_namespace(node)
        ]:
            for name, value in list(node.value.items()):
                if node.before.get(name) is None and value is not None and name not in self.stores:
                    node.before[name] = value
                    if node.edges.pop((Fetch.KEY, name), None) or (
                        node in self.followed and name in self.names
                    ):
                        self._take(node, name)
        self._drain()

    def forget_items(self, logs: set[Node]) -> None:
        """Comes after the call. It drops whatever can be reached only through these lists."""
        self.logs = logs
        if not logs:
            return
        for log in logs:
            log.before = tuple(item.value for item in log.edges.values())
            log.edges.clear()
        reached, pending = set(), [self.args, self.kwargs, self.function, *self.constants]
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += node.edges.values()
        self._forgotten = [node for node in self.nodes if node not in reached]
        self.nodes = [node for node in self.nodes if node in reached]
        self.by_identity = {key: node for key, node in self.by_identity.items() if node in reached}

    # The graph.

    def _node(self, value: Any, parent: Node | None, key: Any, kind: Kind | None = None) -> Node:
        if known := self.by_identity.get(id(value)):
            return known
        kind = kind or (Kind.ATOM if _is_long_tuple_of_atoms(value) else structure_of(type(value)).kind)
        node = Node(value, kind, parent, key)
        self.nodes.append(node)
        if kind is Kind.NAMESPACE:
            node.before = dict(value)
        elif kind not in (Kind.ATOM, Kind.TABLE, Kind.MODULE):
            self._unopened.append(node)
        if kind is not Kind.ATOM and value is not EMPTY:
            self.by_identity[id(value)] = node
        if issubclass(node.type, natives.WITH_CONTEXT):
            self._note_context(node.type)
        return node

    def _link(self, parent: Node, fetch: Fetch, key: Any, value: Any, kind: Kind | None = None) -> Node:
        """Any code may do anything with the child, unless its kind is given."""
        child = parent.edges[fetch, key] = self._node(value, parent, key, kind)
        if kind is None:
            self._hand_over(child)
        return child

    def _hand_over(self, node: Node) -> None:
        if node.value is sys.modules:
            self._refuse("looks up a module by a name that it computes")
        elif node.kind is Kind.NAMESPACE:
            self._take_all(node)
        elif node.kind is Kind.MODULE:
            self._add_class(type(node.value))
            self._follow_names(self._module_namespace(vars(node.value)))

    def _constant(self, value: Any, name: str) -> None:
        if structure_of(type(value)).kind is not Kind.ATOM:
            self.constants[node := self._node(value, None, name)] = None
            self._hand_over(node)

    def _link_fields(self, node: Node, names: Iterable[str]) -> None:
        for name in names:
            if (Fetch.ATTRIBUTE, name) not in node.edges:
                self._link(node, Fetch.ATTRIBUTE, name, read_field(node.value, name))

    def _drain(self) -> None:
        while self._unopened:
            node = self._unopened.popleft()
            if node.type in TABLE_TYPES and not node.value and node.is_module_table:
                node.before = ()  # More than half of a model's objects are such.
                self._add_class(node.type)
                continue
            size = _length_of(node.value) if node.kind in CONTAINERS else 0
            if len(self.nodes) + size > MOST_NODES:
                self._refuse(f"can reach more than {MOST_NODES} objects, through {node.path}")
                self._unopened.clear()
            elif node.value is not sys.modules:
                self._open(node)

    # Each kind of object.

    def _open(self, node: Node) -> None:
        value, structure = node.value, structure_of(type(node.value))
        if node.kind is Kind.OPAQUE and not libraries.is_output_stream(value):
            self._refuse(f"uses {node.path}, whose state cannot be seen (a {type(value).__name__})")
        elif type(value) is itertools.count:
            self._meet_counter(node)
        elif node.kind is Kind.FUNCTION:
            self._open_function(node)
        elif node.kind is Kind.CLASS:
            self._add_class(value)
        elif type(value) is types.MethodType and libraries.is_global_generator(value.__self__):
            self._link_fields(node, ["__func__"])  # The monitor looks at that generator itself.
        elif id(value) in libraries.unguarded_cells:
            self.constants[node] = None
            self._constant(libraries.unguarded_cells[id(value)][1], node.path)
        elif isinstance(value, kinds.MEMOIZED):
            self._open_memoized(value)
            self._open_attributes(node)
        elif isinstance(value, types.WrapperDescriptorType):
            if (
                value.__name__ in RAW_ACCESSORS and value.__name__ != node.key
            ):  # No code that calls it shows that.
                self._expose_all()
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._learn(names_in_getter(value))
        else:
            self._open_items(node)
            self._link_fields(node, structure.fields)
            if structure.reader:
                self._link(node, Fetch.CALL, structure.reader, structure.reader(value))
            if structure.has_dict and not node.is_module_table:
                self._open_attributes(node)
            if node.kind is not Kind.FIXED or structure.has_dict or structure.fields:
                self._add_class(type(value))

    def _open_items(self, node: Node) -> None:
        value = node.value
        if node.kind is Kind.DICT:
            entries = list(dict.items(value))
            node.before = [key for key, _ in entries]
            for position, (key, item) in enumerate(entries):
                if not is_atomic(key):
                    self._link(node, Fetch.ENTRY_KEY, position, key)
                self._link(node, Fetch.ENTRY, position, item)
            if isinstance(value, collections.OrderedDict) and len(entries) > 1:
                self._link(node, Fetch.CALL, key_order, key_order(value))
        elif node.kind is Kind.SET:
            node.before = members_of(value)
            if node.before:
                self._link(node, Fetch.CALL, members_of, node.before)
        elif node.kind in (Kind.TUPLE, Kind.LIST):
            for position, item in enumerate(items_of(value)):
                self._link(node, Fetch.INDEX, position, item)
            if node.key == "__match_args__":
                self._learn(value)

    def _open_attributes(self, node: Node) -> None:
        namespace = self._link(node, Fetch.DICT, None, attributes_of(node.value), Kind.NAMESPACE)
        if self._is_all_exposed or isinstance(
            node.value, types.SimpleNamespace
        ):  # C compares and prints one.
            self._take_all(namespace)
        else:
            self._follow_names(namespace)

    def _open_function(self, node: Node) -> None:
        function = node.value
        if type(function) is types.FunctionType:
            self._open_python_function(node)
        elif isinstance(function, natives.BUILTINS) or is_library(function.__globals__):
            self._meet_native(function)
            if natives.owner_of(function) is not None:  # Each lookup of a method makes a new object.
                # The object of a refused method is idle.
                is_refused = natives.behavior_of(function) is natives.Behavior.EFFECT
                is_refused &= not repeatable.is_method(function, natives.owner_of(function))
                self._link_fields(node, ["__qualname__"] + ["__self__"] * (not is_refused))
        else:
            self._open_native_function(node)

    def _open_python_function(self, node: Node) -> None:
        function, code = node.value, node.value.__code__
        if self._stand_in_for(function):
            self.identified[node] = None
            return
        is_the_users = not is_library(function.__globals__)
        may_be_new = code.co_flags & inspect.CO_NESTED or code.co_name == "<lambda>"
        if may_be_new and not _is_a_definition(node):  # Then the next call's need only be like it.
            self._link_fields(node, ("__code__", "__name__"))
            node.edges[Fetch.ATTRIBUTE, "__globals__"] = self._module_namespace(function.__globals__)
        if is_the_users or vars(function):
            self._open_attributes(node)
        if id(code) in self._entered_codes:
            self._open_body(node)
        else:
            self._waiting[id(code)].append(node)

    def _open_body(self, node: Node) -> None:
        function = node.value
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if (
            is_known_by_parts(node)
            or not is_library(function.__globals__)
            or not all(map(is_atomic, defaults))
        ):
            self._link_fields(node, FUNCTION_FIELDS)
        if function.__closure__:
            self._link_fields(node, ["__closure__"])

    def _open_native_function(self, node: Node) -> None:
        """Native code shows no names, so it may read anything of its module, and any attribute."""
        self.has_native_code = True
        self._expose_all()
        self._link_fields(node, ("__qualname__", "__closure__", *FUNCTION_FIELDS))
        own = self._module_namespace(node.value.__globals__)
        if not self._take_all(own):
            return
        for value in own.before.values():
            if isinstance(value, types.ModuleType) and not is_library(vars(value)):
                self._take_data(self._module_namespace(vars(value)))
            elif isinstance(value, type) and not libraries.owns_class(value):
                self._take_data(self._class_namespace(value))

    def _expose_all(self) -> None:
        if not self._is_all_exposed:
            self._is_all_exposed = True
            for known in [other for other in self.followed if other.owner is None]:
                self._take_all(known)

    def _open_memoized(self, wrapper: Any) -> None:
        function = wrapper.__wrapped__
        if type(function) is not types.FunctionType or wrapper.cache_parameters()["maxsize"] == 0:
            self._constant(function, str(getattr(function, "__qualname__", "a memoized function")))
            return
        self.memoized[id(function.__code__)] = wrapper
        self.misses[id(function.__code__)] = wrapper.cache_info().misses
        if not is_library(function.__globals__):
            for result in memoized.results_in_cache(wrapper):
                self._constant(result, f"{wrapper.__qualname__}()")

    def _add_class(self, kind: type) -> None:
        if id(kind) in self._classes:
            return
        self._classes.add(id(kind))
        for owner in kind.__mro__:
            if kinds.is_native_class(owner):
                self._meet_native(owner)
            if kinds.is_mutable_class(owner):
                self._open_class(self._class_namespace(owner))
        self._add_class(type(kind))

    def _open_class(self, namespace: Node) -> None:
        if any(kinds.is_native_function(type(value)) for value in namespace.before.values()):
            self._take_all(namespace)
        for name, value in namespace.before.items():  # Those written in Python are taken when they run.
            if name.startswith("__") and callable(value) and not _code_of_method(value):
                self._take(namespace, name)
            elif name.startswith("__") and (code := _code_of_method(value)):
                self.special_methods[id(code)] = code
        self._follow_names(namespace)

    # Namespaces.

    def _class_namespace(self, owner: type) -> Node:
        return self._constant_namespace(members_of_class(owner), owner.__qualname__, owner)

    def _module_namespace(self, namespace: dict[str, Any]) -> Node:
        return self._constant_namespace(namespace, module_of(namespace), types.ModuleType)

    def _constant_namespace(self, namespace: dict[str, Any], name: str, owner: Any) -> Node:
        if not (node := self.by_identity.get(id(namespace))):
            node = self._node(namespace, None, name, Kind.NAMESPACE)
            node.owner = owner
        self.constants[node] = None
        return node

    def _table(self, table: dict[Any, Any], name: str) -> Node:
        self.constants[node := self._node(table, None, name, Kind.TABLE)] = None
        return node

    def _learn(self, names: Iterable[str]) -> None:
        self.computed_names.update(names := set(names))
        self._follow(names)

    def _follow(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for node in self._waiting.pop(name, ()):
                self._take(node, name)

    def _take(self, namespace: Node, name: Any) -> None:
        child = namespace.edges.get((Fetch.KEY, name))
        if child is None and not libraries.is_bookkeeping(namespace, name):
            self._link(namespace, Fetch.KEY, name, namespace.before[name])
        elif child and child.kind is Kind.MODULE:  # A chain may only have passed through it so far.
            self._hand_over(child)

    def _take_all(self, namespace: Node) -> bool:
        """Returns whether that was anything new."""
        count = len(namespace.edges)
        self.exposed.add(namespace)
        for name in namespace.before if namespace.kind is Kind.NAMESPACE else ():
            self._take(namespace, name)
        return len(namespace.edges) > count

    def _take_data(self, namespace: Node) -> None:
        for name, value in namespace.before.items():
            is_code = isinstance(value, types.ModuleType | type | types.FunctionType)
            if not is_code and not name.startswith("_"):
                self._take(namespace, name)

    def _follow_names(self, namespace: Node) -> None:
        if namespace in self.followed or namespace.kind is not Kind.NAMESPACE:
            return
        self.followed.add(namespace)
        for name, value in namespace.before.items():
            if namespace.owner is not types.ModuleType or not libraries.is_machinery(
                namespace.before, name, value
            ):
                self._take(namespace, name) if name in self.names else self._waiting[name].append(namespace)

    def _take_chain(self, holder: Node, chain: Chain, *, is_of_library: bool = False) -> None:
        """The holder is a module's globals, or `sys.modules`."""
        name, *rest = chain
        if holder.kind is Kind.DICT:  # It is taken in whole.
            return
        value = (holder.value if holder.kind is Kind.TABLE else holder.before).get(name, Absent)
        if libraries.is_bookkeeping(holder, name) or (
            holder.kind is Kind.NAMESPACE and libraries.is_left_to_library(holder.before, name, value)
        ):
            return
        if value is sys.modules and rest and type(rest[0]) is Key:
            self._take_chain(self._table(sys.modules, "sys.modules"), (str(rest[0]),))
        elif value is sys.modules and (rest[:1] == ["get"] or is_of_library):  # `calls.py` sees the former.
            return
        elif isinstance(value, types.ModuleType) and rest:
            module = self._link(holder, Fetch.KEY, name, value, Kind.MODULE)
            self._take_chain(self._module_namespace(vars(value)), tuple(rest), is_of_library=is_of_library)
            if rest[0] not in vars(value) and (type(value) is not types.ModuleType or rest[0] == "__dict__"):
                self._hand_over(module)  # A method of its class gets it.
        elif (child := holder.edges.get((Fetch.KEY, name))) is None:
            self._link(holder, Fetch.KEY, name, value)
        elif child.kind is Kind.MODULE:
            self._hand_over(child)


def is_atomic(value: Any) -> bool:
    return all(map(is_atomic, value)) if type(value) is tuple else structure_of(type(value)).kind is Kind.ATOM


def is_known_by_parts(function: Node) -> bool:
    """Whether another function with the same code and variables would do as well."""
    return any((Fetch.ATTRIBUTE, name) in function.edges for name in ("__globals__", "__qualname__"))


def names_in_getter(getter: Any) -> list[str]:
    """Of an `attrgetter` or a `methodcaller`."""
    maker, given = getter.__reduce__()
    paths = [path for path in (*getattr(maker, "args", ()), *given) if type(path) is str]
    return [name for path in paths for name in path.split(".")]


def _is_a_definition(function: Node) -> bool:
    """Whether it is part of a class, or of a decorated function of a module."""
    root, is_decorated = function, False
    while root.parent:
        is_decorated = root.kind is Kind.FUNCTION and hasattr(root.value, "__wrapped__")
        root = root.parent
    return is_decorated if root.owner is types.ModuleType else root.owner is not None


def members_of_class(kind: type) -> dict[str, Any]:
    """The dict itself, of which `vars` gives only a view."""
    members: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return members


def _code_of_method(member: Any) -> types.CodeType | None:
    function = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    return function.__code__ if type(function) is types.FunctionType else None


def _is_long_tuple_of_atoms(value: Any) -> bool:
    return type(value) is tuple and len(value) > MOST_IN_A_SHORT_TUPLE and is_atomic(value)


def _length_of(container: Any) -> int:
    return next(kind for kind in (dict, list, tuple, set, frozenset) if isinstance(container, kind)).__len__(
        container
    )
