"""Notices native code that writes or reads a tensor's memory without calling an operator.

ATen does both: `ctc_loss` copies a list into a new tensor, and `tensor_split` reads its indices in place. A
replay would find that tensor unfilled, and those indices fixed.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._capture.record.tape import Tape
from fatwood._capture.refusal import Refuse
from fatwood._pytorch.storages import bytes_of
from fatwood._pytorch.values import tensors_in

ALLOCATORS = frozenset("empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split())
PATTERN = 0xA5  # A small number in each floating type.


class UnseenWrites:
    """Fills new memory with a pattern, which must be whole until a recorded operator writes there.

    To read such memory is no fault by itself: `baddbmm` with `beta=0` is often given it.
    """

    def __init__(self, tape: Tape, refuse: Refuse) -> None:
        self._tape, self._refuse = tape, refuse
        self._unwritten: dict[Value, weakref.ref[torch.UntypedStorage]] = {}  # By root.

    def before(self, target: Any, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        if not self._unwritten or _pytorch.describe_operator(target).is_view:
            return
        for tensor in tensors:
            if (value := self._tape.value_of(tensor)) and (
                root := self._tape.root_of(value)
            ) in self._unwritten:
                self._check(root)
                if any(tensor is other for other in written):
                    del self._unwritten[root]

    def after(self, target: Any, result: Any) -> None:
        is_new = target.namespace == "aten" and target.overloadpacket.__name__ in ALLOCATORS
        if is_new and is_plain(result) and result.numel() and (value := self._tape.value_of(result)):
            bytes_of(result.untyped_storage()).fill_(PATTERN)
            self._unwritten[value] = weakref.ref(result.untyped_storage())

    def is_watching(self, tensor: torch.Tensor) -> bool:
        value = self._tape.value_of(tensor)
        return value is not None and self._tape.root_of(value) in self._unwritten

    def finish(self) -> None:
        """What is still alive may be a result."""
        for root in self._unwritten:
            self._check(root)

    def _check(self, root: Value) -> None:
        if (memory := self._unwritten[root]()) is not None and bool(bytes_of(memory).ne(PATTERN).any()):
            self._refuse("uses a tensor that native code has filled unseen")


class UnseenReads:
    """Keeps account, for one of PyTorch's functions, of the integers in the CPU's memory that it had.

    Those are lengths and indices. One that it neither gave to an operator nor returned, it has read itself.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._made: set[Value] = set()
        self._used: set[Value] = set()

    def begin(self) -> None:
        self._made.clear()
        self._used.clear()

    def note(self, operands: Sequence[torch.Tensor], result: Any = None) -> None:
        """For an operator that is no view."""
        self._used.update(self._roots(operands))
        if isinstance(result, torch.Tensor) and _holds_lengths(result):
            self._made.update(self._roots([result]))

    def has_found_one(self, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> bool:
        given = [x for x in tensors_in(operands) if _holds_lengths(x) and not any(x is y for y in results)]
        if not all(map(self._tape.value_of, given)):
            return True
        unaccounted = {*self._made, *self._roots(given)} - self._used - set(self._roots(results))
        return not unaccounted.isdisjoint(self._tape.varying)

    def _roots(self, tensors: Sequence[torch.Tensor]) -> list[Value]:
        return [self._tape.root_of(value) for value in map(self._tape.value_of, tensors) if value]


def _holds_lengths(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.is_cpu and tensor.numel() > 0
