"""Whether a rehearsed call can be repeated with no Python in between, and how its symbols then move on.

It can if it leaves the state as its own guards want it. So it may write to tensors, and it may set ints that
are symbols, such as a position. Only the relations among the symbols then need checking for the next call,
and the values that it reads from tensors.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec
from fatwood._capture.record.checks import SizeCheck
from fatwood._capture.record.numbers import Arithmetic, Int, depends_on_data
from fatwood._capture.record.tape import Tape
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import UnreplayableError
from fatwood._core import Extent, Fetch
from fatwood._pytorch.values import flatten

if TYPE_CHECKING:
    from fatwood._pytorch.fakes import World

# Takes the symbols and a count. It gives their values in that many calls in a row, or in as many as hold.
Unrolling = Callable[[list[int], int], list[int]]


def find_unrolling(trace: Trace, arithmetic: Arithmetic, world: "World", relations: list[Any]) -> Unrolling:
    """Raises `UnreplayableError` if there is none."""
    tape, symbols = trace.tape, trace.symbols
    if tape.has_effects or tape.has_seeds or any(isinstance(x, torch.Generator) for x in tape.generators):
        raise UnreplayableError("uses a generator of PyTorch's, or calls an operator with effects")
    for value in tape.graph.nodes if trace.symbol_count > len(symbols.hints) else ():
        if _depends_on_a_count(value, world):
            raise UnreplayableError("has a size that depends on data", line=value.meta.get("source"))
    sizes = _symbols_of_sizes(trace)
    if not all(type(hint) is int for hint in symbols.hints):
        raise UnreplayableError("uses a float that changes from call to call")
    for change in trace.appends:
        raise UnreplayableError(f"appends to {change.path}")
    if symbols.items:
        raise UnreplayableError("reads a counter from a tensor")
    changed: set[Any] = set()
    successors: dict[int, Int] = {}
    for change in trace.changes:
        node = change.node.edges.get((Fetch.KEY, change.key))
        symbol = symbols.numbers.get(node) if node else None
        if symbol is None or symbol in sizes or type(change.new) is not Int or depends_on_data(change.new):
            raise UnreplayableError(f"changes {change.path}")
        if not arithmetic.are_alike(successors.setdefault(symbol, change.new), change.new):
            raise UnreplayableError(f"changes {change.path} unlike another int that was equal to it")
        changed.add(node)
    for node, symbol in symbols.numbers.items():
        if symbol in successors and node not in changed:
            raise UnreplayableError(f"changes an int that was equal to {node.path}")
    return arithmetic.unrolling([x for x in relations if not world.stage_of(x)], successors)


def _symbols_of_sizes(trace: Trace) -> set[int]:
    return {n for rules in trace.symbols.rules.values() for kind, n in rules if kind is Extent.SYMBOL}


def _depends_on_a_count(value: Value, world: "World") -> bool:
    """A loop lays out its memory beforehand, so a count may be read only to be compared."""
    check = value.meta["imposed"].call if "imposed" in value.meta else None
    gives_a_size = type(check) is SizeCheck and bool(check.symbols)
    return gives_a_size or any(map(world.stage_of, _symbols_in(value.meta.get("val"))))


def has_varying_guards(trace: Trace) -> bool:
    """A value that comes from what no repetition changes needs only one check, unless it is a count.

    That may have been compared with a symbol that does change.
    """
    tape = trace.tape
    fixed = set().union(*(_symbols_in(tape.symbols[n].meta["val"]) for n in _symbols_of_sizes(trace)))
    guards: list[Value] = [v for v in tape.graph.nodes if "imposed" in v.meta and v.meta["imposed"].is_guard]
    return trace.symbol_count > len(trace.symbols.hints) or any(
        (tape.is_input(value) and value in tape.written) or _symbols_in(value.meta.get("val")) - fixed
        for guard in guards
        for value in _sources_of(tape, guard)
    )


def _sources_of(tape: Tape, guard: Value) -> Iterator[Value]:
    pending = [guard]
    seen = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            yield value
            pending += value.all_input_nodes
            pending += [writer for writer, roots in tape.writes.items() if value in roots]


def _symbols_in(example: Any) -> set[Any]:
    numbers = [
        number
        for item in flatten(example)
        for number in (
            (*item.shape, *item.stride(), item.storage_offset()) if isinstance(item, Spec) else (item,)
        )
    ]
    return set().union(*(_pytorch.expression(n).free_symbols for n in numbers if isinstance(n, torch.SymInt)))
