"""Notices a call that may depend on an accident of its process: an address, or the order of a set.

No guard sees the order of a set that the call makes, and it need not, since that order stays the same within
a process. But the recording of such a call must not be kept for another.
"""

import dis
import functools
import types
from typing import Any

from fatwood._capture.watch import natives
from fatwood._capture.watch.bytecode import PADDING
from fatwood._capture.watch.interception import Args, Interception, Kwargs
from fatwood._capture.watch.origins import is_private_to_torch, module_of
from fatwood._capture.watch.state import State

LOOKUPS = frozenset(["BINARY_SUBSCR", "DELETE_SUBSCR", "STORE_SUBSCR"])
# These go through a set without its iterator.
READERS = ((set, "pop"), (dict, "fromkeys"))


class Accidents:
    def __init__(self, interception: Interception) -> None:
        self.addresses: set[int] = set()  # Those that have served as keys.
        self._has_one = self._sorts = False
        interception.add(set.__iter__, self._on_iteration)

    def _on_iteration(self, _native: Any, args: Args, _kwargs: Kwargs) -> None:
        self._has_one |= len(args[0]) > 1

    def note_native(self, native: Any) -> None:
        """The call may use it."""
        if (name := getattr(native, "__name__", None)) not in ("fromkeys", "pop", "sort", "sorted"):
            return
        self._has_one |= (natives.definer_of(native), name) in READERS
        self._sorts |= name in ("sort", "sorted") and natives.name_of(native)[0] == "builtins"

    def note_identity(self, native: Any, args: Args, frame: types.FrameType) -> None:
        """The frame calls `id` or `hash`. PyTorch's private modules only do so for their own tables."""
        if frame.f_code.co_name != "__hash__" and not is_private_to_torch(module_of(frame.f_globals)):
            self._has_one |= native is not id or not _makes_a_key(frame.f_code, frame.f_lasti)
            self.addresses.update(map(id, args))

    def may_matter(self, state: State) -> bool:
        classes = {node.value if isinstance(node.value, type) else node.type for node in state.nodes}
        has_own_sets = any(issubclass(kind, set | frozenset) for kind in classes - {set, frozenset})
        is_unseen = state.has_native_code or has_own_sets or "__iter__" in state.names or not _sees_all()
        return self._has_one or is_unseen or (self._sorts and bool(self.addresses))


@functools.lru_cache(maxsize=256)
def _makes_a_key(code: types.CodeType, offset: int) -> bool:
    """Whether the call at this place is that in `table[id(x)]`, `table.get(id(x))` or `id(x) in table`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING]
    n = next((n for n, step in enumerate(steps) if step.offset >= offset and "CALL" in step.opname), 0)
    if (
        n < 3
        or len(steps) < n + 3
        or steps[n - 2].argval != "id"
        or not steps[n - 1].opname.startswith("LOAD")
    ):
        return False
    first, second = steps[n + 1 : n + 3]
    is_got = steps[n - 3].argval == "get" and first.opname.startswith("CALL") and first.arg == 1
    return (
        is_got
        or first.opname in LOOKUPS
        or (first.opname.startswith("LOAD") and second.opname == "CONTAINS_OP")
    )


@functools.cache
def _sees_all() -> bool:
    """From Python 3.13 on, a list takes the members of a set without its iterator."""
    interception, seen, members = Interception(lambda _: True), [], {1, 2}
    interception.add(set.__iter__, lambda _, args, __: seen.append(args[0] is members))
    with interception.active():
        copies = list(members), tuple(members), [*members]
    return seen.count(True) == len(copies)
