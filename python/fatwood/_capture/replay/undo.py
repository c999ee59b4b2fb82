"""Lets a call run again as Python although its plan has written to inputs before it raised.

A batch norm updates its statistics, say, and the loss then meets a bad label. Only the Python knows what else
happens before that error, and whether it is caught. So small inputs are copied before the run, and put back.
"""

import torch

from fatwood._capture.record.emptiness import is_indexing
from fatwood._capture.record.tape import Tape

MOST_BYTES = 1 << 20

Copies = list[tuple[torch.UntypedStorage, torch.UntypedStorage]]


def may_raise(tape: Tape) -> bool:
    """Whether it has an operator that may raise for some values: one with an index, or a custom one."""
    return any(
        is_indexing(value) or getattr(value.target, "namespace", "aten") not in ("aten", "prims", "profiler")
        for value in tape.graph.nodes
    )


def can_copy(tensors: list[torch.Tensor]) -> bool:
    """The rest of a larger storage may be another thread's to change."""
    return sum(x.nbytes for x in tensors) <= MOST_BYTES and all(
        x.nbytes >= x.untyped_storage().nbytes() for x in tensors
    )


def copies_of(tensors: list[torch.Tensor]) -> Copies:
    """Empty if they cannot be made."""
    storages = [x.untyped_storage() for x in tensors] if can_copy(tensors) else []
    return [(storage, storage.clone()) for storage in storages]


def put_back(copies: Copies) -> None:
    for storage, copy in copies:
        storage.copy_(copy)
