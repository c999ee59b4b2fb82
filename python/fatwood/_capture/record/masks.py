"""Takes the operators on masks apart, in a rehearsal: `nonzero`, `masked_select`, and indexing with a mask.

Generated code counts the mask and lists its places, and the host only reads the count. What follows is then
an ordinary gather or scatter, which fuses. A mask is listed once, however many tensors it selects from, and
in the backward pass too.
"""

from operator import eq
from typing import Any, Protocol

import torch
from torch.fx import Node as Value

from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.steps import Imposed
from fatwood._capture.record.checks import SizeCheck, ValueRead
from fatwood._capture.record.counts import Counts
from fatwood._capture.record.operators import aten
from fatwood._capture.record.tape import Tape
from fatwood._core import Route
from fatwood._pytorch import eager
from fatwood._pytorch.values import dense_strides, hinted

Tensor = torch.Tensor

# ATen lists a longer one quicker. It needs no running sum in memory, and shares the work among threads.
LONGEST_OWN = 4096

PUTS = (aten.index_put.default, aten.index_put_.default, eager.PUT_IN_PLACE)
SELECTING = (aten.index.Tensor, aten.masked_select.default, aten.nonzero.default)


class Rehearsing(Protocol):
    tape: Tape
    counts: Counts

    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: Any) -> Any: ...
    def new_fake(self, like: Any, sizes: Any, strides: Any) -> Tensor: ...
    def value_for(self, tensor: Tensor) -> Value: ...
    def note_guard(self, guard: Value) -> None: ...


class Masks:
    def __init__(self, recorder: Rehearsing) -> None:
        self._recorder, self._tape = recorder, recorder.tape
        self._places: dict[tuple[Value, int], list[Tensor]] = {}  # By the mask, and the writes to it so far.
        self._unclaimed: Tensor | None = None  # The table that ATen has just listed.

    def take_apart(self, target: Any, args: Any, kwargs: dict[str, Any], example: Any) -> Tensor | None:
        """`example` is the real call's result, if there is one. None leaves the operator to ATen."""
        shape = example.shape if isinstance(example, Spec) else None
        with self._recorder:
            if target is aten.nonzero.default:
                return self._nonzero(args[0], example)
            if target is aten.masked_select.default:
                is_whole = args[0].dim() == args[1].dim() and _fits(args[1], args[0], 0)
                places = self._places_in(args[1], shape and shape[0]) if is_whole else None
                return aten.index.Tensor(args[0], places) if places else None
            tensor, indices, *rest = args
            given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
            if len(given) != 1 or given[0][1].dtype is not torch.bool or not is_plain(tensor):
                return None
            dim, mask = given[0]
            if target in PUTS and all(type(size) is int and size == 1 for size in rest[0].shape):
                return None  # One value needs no places.
            places = self._places_in(mask, shape and shape[dim]) if _fits(mask, tensor, dim) else None
            return target(tensor, [*indices[:dim], *places], *rest, **kwargs) if places else None

    def _places_in(self, mask: Tensor, count: Any) -> list[Tensor] | None:
        """The indices along each dimension. Without the real call's count, the mask must be a known one."""
        value = self._recorder.value_for(mask)
        root = self._tape.root_of(value)
        key = value, sum(root in roots for roots in self._tape.writes.values())
        if key not in self._places and type(count) is int and is_plain(mask) and mask.dim():
            is_own = hinted(mask.numel()) <= LONGEST_OWN or not self._recorder.counts.wishes.may_use_library
            self._places[key] = (self._listed if is_own else self._listed_by_aten)(mask, count)
        return self._places.get(key)

    def _listed(self, mask: Tensor, count: int) -> list[Tensor]:
        """Each element goes to its rank among the chosen ones, from 1 on, and any other to the slot 0."""
        flags = (mask != 0).reshape(-1)
        slots = flags.cumsum(0) * flags
        everything = torch.arange(flags.shape[0], device=mask.device)
        listed = everything.new_zeros(flags.shape[0] + 1).scatter(0, slots, everything)
        length = self._count_of(flags, count)
        flat, places = listed.index_select(0, torch.arange(length, device=mask.device) + 1), []
        for size in mask.shape[:0:-1]:
            places.append(flat.remainder(size))
            flat = flat.div(size, rounding_mode="trunc")
        return [flat, *reversed(places)]

    def _count_of(self, flags: Tensor, count: int) -> Any:
        """A mask that is made of constants has the real call's count at every run."""
        if (total := self._recorder.value_for(flags.sum())) not in self._tape.varying:
            return count
        check = ValueRead(Tensor.item)
        self._recorder.note_guard(self._tape.add_step(check, (total,), None, is_guard=True))
        return self._recorder.counts.add(check, (0, 0), count)

    def _listed_by_aten(self, mask: Tensor, count: int) -> list[Tensor]:
        check = SizeCheck(aten.nonzero.default)
        length = self._recorder.counts.add(check, (0, 0), count)
        like = Spec.of(torch.int64, mask.device)
        table = self._recorder.new_fake(like, [length, mask.dim()], [1, torch.sym_max(length, 1)])
        value = self._tape.add(aten.nonzero.default, (self._recorder.value_for(mask),), {}, Spec(table))
        self._tape.impose(value, Imposed(Route.LIBRARY, check, is_guard=True))
        self._recorder.note_guard(value)
        self._tape.bind(table, value)
        self._unclaimed = table
        return list(table.clone().unbind(1))  # The caller may get the table, and write to it.

    def _nonzero(self, mask: Tensor, example: Any) -> Tensor | None:
        """With eager's strides, as far as the real call shows them."""
        self._unclaimed = None
        if not (places := self._places_in(mask, example.shape[0] if isinstance(example, Spec) else None)):
            return None
        sizes = [places[0].shape[0], len(places)]
        like = example.stride() if isinstance(example, Spec) and example.shape[0] > 1 else (1, 2)
        if self._unclaimed is not None and like[0] == 1 and like[1] > 1:
            return self._unclaimed
        table = places[0].new_empty_strided(sizes, dense_strides(sizes, like))
        return table.copy_(torch.stack(places, 1))


def _fits(mask: Tensor, tensor: Tensor, dim: int) -> bool:
    """Eager raises unless it does, so with symbols this becomes an assumption."""
    sizes = tensor.shape[dim : dim + mask.dim()]
    return (
        mask.device == tensor.device
        and len(sizes) == mask.dim()
        and all(map(bool, map(eq, sizes, mask.shape)))
    )
