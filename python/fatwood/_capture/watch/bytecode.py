"""What a piece of Python code can read, going by its instructions.

Bytecode touches an attribute or a global only by a name that stands in it. The ways round that are native
calls, which `monitor.py` sees, and an object's own dict, which is flagged here.

    torch.nn.functional.gelu(self.scale)    the chain (torch, nn, functional, gelu), and the name scale
    sys.modules["peft"]                     the chain (sys, modules, Key("peft"))

A chain proves that the modules along it are used for nothing else, so the rest of them needs no guard.
"""

import dis
import functools
import types
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from fatwood._core import id

Instructions = Sequence[dis.Instruction]

PADDING = frozenset(["EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"])
ATTRIBUTE_LOADS = frozenset(["LOAD_ATTR", "LOAD_METHOD"])
ATTRIBUTE_STORES = frozenset(["STORE_ATTR", "DELETE_ATTR"])
WHOLE_LOADS = frozenset(["LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL"])
READERS_OF_VARIABLES = frozenset(["_getframe", "currentframe", "eval", "locals", "vars"])
NAMED = frozenset(dis.hasname)
LOCAL = frozenset([*dis.haslocal, *dis.hasfree])

# `object`'s own forms of these take any name, and no profiler is told of their calls.
RAW_ACCESSORS = frozenset(["__getattribute__", "__setattr__", "__delattr__"])
GETTERS = frozenset(["attrgetter", "methodcaller"])
PARTS_OF_FUNCTIONS = frozenset(
    ["__closure__", "__code__", "__defaults__", "__doc__", "__kwdefaults__", "__name__"]
)


class Key(str):
    """A constant key in a chain."""

    __slots__ = ()


Chain = tuple[str, ...]


@dataclass
class Reads:
    names: set[str] = field(default_factory=set)  # Of attributes. Any constant string may become one.
    globals: set[Chain] = field(default_factory=set)
    imports: set[tuple[int, Chain]] = field(default_factory=set)  # A level, and a chain from a module's name.
    stores: set[str] = field(default_factory=set)  # The attributes and globals that it sets or deletes.
    opens_dicts: bool = False  # Whether it gets hold of the whole dict of an object's attributes.

    # For logs.py: the names on whose values it calls `append` or `next`, and those with which it does
    # anything else.
    appends_to: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    uses_of_variables: set[str] = field(default_factory=set)

    @functools.cached_property
    def reflects(self) -> bool:
        """Whether it may touch attributes that it does not name."""
        return self.opens_dicts or not RAW_ACCESSORS.isdisjoint(self.names)

    @functools.cached_property
    def parts_of_functions(self) -> frozenset[str]:
        return PARTS_OF_FUNCTIONS & self.names

    @functools.cached_property
    def takes_any_name(self) -> bool:
        return any(chain[-1] in GETTERS for chain in self.globals)


# By identity, since the hash of code is worked out anew each time.
_known: dict[int, tuple[Reads, object]] = {}


def reads_of(code: types.CodeType) -> Reads:
    if not (known := _known.get(key := id(code))):
        known = _known[key] = _scan(code), weakref.ref(code, lambda _: _known.pop(key, None))
    return known[0]


def _scan(code: types.CodeType) -> Reads:
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING]
    reads = Reads()
    for n, step in enumerate(steps):
        if step.opcode in NAMED or step.opcode in LOCAL:
            _note_use(reads, steps, n)
        if step.opname == "IMPORT_NAME":
            reads.imports |= {(steps[n - 2].argval, chain) for chain in _imported_chains(steps, n)}
        elif step.opcode in NAMED:
            if step.opname.startswith(("STORE", "DELETE")):
                reads.stores.add(step.argval)
            if "GLOBAL" in step.opname or step.opname.endswith("_NAME"):
                reads.globals.add((step.argval, *_tail(steps, n)))
                continue
            reads.names.add(step.argval)
            reads.opens_dicts |= step.argval == "__dict__" and not (
                _constant_key(steps, n) or steps[n + 1].opname == "CONTAINS_OP"
            )
        elif step.opname == "LOAD_CONST":
            constants = step.argval if type(step.argval) is tuple else [step.argval]
            reads.names.update(texts := [text for text in constants if type(text) is str])
            reads.uses.update(texts)
    if not READERS_OF_VARIABLES.isdisjoint(code.co_names):
        reads.uses_of_variables.update(code.co_freevars)
    return reads


def _note_use(reads: Reads, steps: Instructions, n: int) -> None:
    step, following = steps[n], steps[n + 1]
    is_a_call = following.opname == "LOAD_METHOD" or (
        following.opname == "LOAD_ATTR" and "|self" in following.argrepr
    )
    is_an_append = is_a_call and following.argval in ("append", "extend")
    if step.opname in WHOLE_LOADS and (is_an_append or _is_given_to_next(steps, n)):
        reads.appends_to.add(step.argval)
    elif step.opcode in NAMED:
        reads.uses.add(step.argval)
    else:
        reads.uses_of_variables.update(step.argval if type(step.argval) is tuple else [step.argval])


def _is_given_to_next(steps: Instructions, n: int) -> bool:
    """As in `next(self.name)`."""
    if steps[n + 1].opname not in ("CALL", "CALL_FUNCTION") or steps[n + 1].arg != 1:
        return False
    while steps[n].opname == "LOAD_ATTR" and not steps[n].is_jump_target:
        n -= 1
    is_simple = steps[n].opname.startswith(("LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"))
    return is_simple and (steps[n - 1].opname, steps[n - 1].argval) == ("LOAD_GLOBAL", "next")


def _tail(steps: Instructions, start: int) -> Chain:
    """What is done to the value that a step loads, as far as that is certain."""
    chain: list[str] = []
    n = start
    while steps[start].opname.startswith("LOAD"):
        if key := _constant_key(steps, n):
            return *chain, key
        n += 1
        is_tested = steps[n].opname == "CONTAINS_OP" and not steps[start].is_jump_target
        if is_tested and (key := _text(steps[start - 1])):
            return *chain, key
        if steps[n].opname not in ATTRIBUTE_LOADS | ATTRIBUTE_STORES:
            break
        chain.append(steps[n].argval)
        if steps[n].opname in ATTRIBUTE_STORES:
            break
    return tuple(chain)


def _text(step: dis.Instruction) -> Key | None:
    return Key(step.argval) if step.opname == "LOAD_CONST" and type(step.argval) is str else None


def _constant_key(steps: Instructions, n: int) -> Key | None:
    """The key, if the value that a step gives goes only into `value["key"]` or `value.get("key", ...)`."""
    rest = steps[n + 1 : n + 5]
    if len(rest) >= 2 and (rest[1].opname == "BINARY_SUBSCR" or rest[1].argrepr == "[]"):
        return _text(rest[0])
    if len(rest) >= 3 and rest[0].opname in ATTRIBUTE_LOADS and rest[0].argval == "get":
        has_default = rest[2].opname in ("LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL")
        call = rest[-1] if has_default else rest[2]
        if call.opname in ("CALL", "CALL_METHOD") and call.arg == 1 + has_default:
            return _text(rest[1])
    return None


def _imported_chains(steps: Instructions, n: int) -> list[Chain]:
    """An import binds variables, and each use of one continues the chain."""
    module, names = steps[n].argval, steps[n - 1].argval
    chains: list[Chain] = []
    head: Chain = (module,) if names else (module.partition(".")[0],)
    path = head
    for step in steps[n + 1 :]:
        if step.opname == "IMPORT_FROM":
            path = (*(head if names else path), step.argval)
        elif step.opname.startswith("STORE"):
            variable = step.argval[0] if type(step.argval) is tuple else step.argval
            is_local = step.opname.startswith("STORE_FAST")
            chains += [(*path, *tail) for tail in (_uses_of(steps, variable) if is_local else [()])]
            if not names or path[-1] == names[-1]:
                return chains
    return [head]


def _uses_of(steps: Instructions, variable: str) -> list[Chain]:
    """Later Pythons join two loads, or a store and a load, in one instruction."""
    uses: list[Chain] = []
    for n, step in enumerate(steps):
        if step.opcode in LOCAL and "LOAD" in step.opname:
            *earlier, last = step.argval if type(step.argval) is tuple else [step.argval]
            uses += [()] * (variable in earlier and step.opname.startswith("LOAD"))
            uses += [_tail(steps, n)] * (variable == last)
    return uses
