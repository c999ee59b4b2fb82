"""Takes `next(batches)` out of a function that starts with it, so that the rest can be recorded.

No guard can see the state of an iterator, and its code may do anything. But a function whose first action is
to take an item does just what its caller would do by taking that item and passing it in. So the iterator runs
as Python at every call, and the item is an argument like any other.

The rest is the same code, in which the instructions that load the iterator load a stand-in. It has the same
length, so jumps and line numbers hold. If anything else reaches the iterator, a recording is refused.
"""

import dis
import functools
import inspect
import itertools
import threading
import types
import weakref
from dataclasses import dataclass
from typing import Any

Kwargs = dict[str, Any]
Call = tuple["functools.partial[Any]", tuple[Any, ...], Kwargs]

PADDING = frozenset(["COPY_FREE_VARS", "MAKE_CELL", "NOP", "PRECALL", "PUSH_NULL", "RESUME"])
LOADS = frozenset(["LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL"])
READERS_OF_LOCALS = frozenset(["eval", "exec", "locals", "super", "vars"])
MOST_CONSTANTS = 256  # That one instruction can name.


class _Taken(threading.local):
    """The stand-in. It gives the item that has been taken, once."""

    def __next__(self) -> Any:
        return vars(self).pop("item")


_taken = _Taken()


def resume(rest: types.FunctionType, item: Any, /, *args: Any, **kwargs: Any) -> Any:
    vars(_taken)["item"] = item
    return rest(*args, **kwargs)


@dataclass
class _Prologue:
    variable: str
    is_global: bool
    attributes: list[str]  # They lead from it to the iterator.
    is_only_use: bool
    rest: types.CodeType


_known: "weakref.WeakKeyDictionary[types.CodeType, _Prologue | None]" = weakref.WeakKeyDictionary()


def _find(code: types.CodeType) -> _Prologue | None:
    bytecode = dis.Bytecode(code)
    steps = [step for step in bytecode if step.opname not in PADDING]
    if len(steps) < 4 or (steps[0].opname, steps[0].argval) != ("LOAD_GLOBAL", "next"):
        return None
    load, attributes = steps[1], [*itertools.takewhile(lambda step: step.opname == "LOAD_ATTR", steps[2:])]
    call, *later = steps[2 + len(attributes) :]
    if load.opname not in LOADS or call.opname not in ("CALL", "CALL_FUNCTION") or call.arg != 1:
        return None
    may_repeat = any(step.is_jump_target for step in bytecode if step.offset <= call.offset)
    may_catch = any(entry.start <= call.offset for entry in getattr(bytecode, "exception_entries", ()))
    if may_repeat or may_catch or len(code.co_consts) >= MOST_CONSTANTS:
        return None
    end = next(step.offset for step in bytecode if step.offset > (load, *attributes)[-1].offset)
    stand_in = bytes([dis.opmap["LOAD_CONST"], len(code.co_consts)])
    padding = bytes([dis.opmap["NOP"], 0]) * ((end - load.offset) // 2 - 1)
    rest = code.replace(
        co_code=code.co_code[: load.offset] + stand_in + padding + code.co_code[end:],
        co_consts=(*code.co_consts, _taken),
        co_flags=code.co_flags | inspect.CO_NESTED,  # Guards then expect a new function at each call.
    )
    named = (step.argval if type(step.argval) is tuple else [step.argval] for step in later)
    is_only_use = READERS_OF_LOCALS.isdisjoint(code.co_names) and not any(load.argval in x for x in named)
    return _Prologue(
        load.argval, load.opname == "LOAD_GLOBAL", [step.argval for step in attributes], is_only_use, rest
    )


def run(function: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Call | None:
    """Takes the item, and gives the call that remains. None if the function has no such start."""
    if type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if type(function) is not types.FunctionType:
        return None
    code, namespace = function.__code__, function.__globals__
    prologue = _known[code] if code in _known else _known.setdefault(code, _find(code))
    if not prologue or "next" in namespace:
        return None
    name, cells = prologue.variable, dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    positional = code.co_varnames[: min(code.co_argcount, len(args))]
    if prologue.is_global and name in namespace:
        value = namespace[name]
    elif not prologue.is_global and name in positional:
        value = args[place := positional.index(name)]
        args = (*args[:place], None, *args[place + 1 :]) if prologue.is_only_use else args
    elif not prologue.is_global and name in cells and cells[name] != types.CellType():
        value = cells[name].cell_contents
        cells[name] = types.CellType(None) if prologue.is_only_use else cells[name]
    else:
        return None
    rest = types.FunctionType(prologue.rest, namespace, None, function.__defaults__, (*cells.values(),))
    rest.__qualname__, rest.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    item = next(functools.reduce(getattr, prologue.attributes, value))
    return functools.partial(resume, rest), (item, *args), kwargs
