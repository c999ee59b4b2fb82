"""Who holds a tensor and its memory, and how that memory is exchanged for other memory."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

C: Any = torch._C


def bytes_of(memory: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def alias_count(tensor: torch.Tensor) -> int:
    """How many tensors have its memory. The object that stands for the memory counts as a user too."""
    memory = tensor.untyped_storage()
    return int(C._storage_Use_Count(memory._cdata)) - 1


def are_held_once(tensors: Collection[torch.Tensor]) -> bool:
    """Whether neither Python nor C++ refers to any of them, but for the one container that has them."""
    once = sum(map(sys.getrefcount, [object()]))
    counts = sum(map(sys.getrefcount, tensors)), sum(map(C.TensorBase._use_count, tensors))
    return counts == (once * len(tensors), len(tensors))


def are_held_natively(aliases: Sequence[torch.Tensor]) -> bool:
    """Whether C++ holds any of them, as autograd does what it saves. A view's hold on its base is none."""
    for tensor in aliases:
        tensor._fix_weakref()  # type: ignore[attr-defined]  # Or its Python object may not count.
    holders = sum(tensor._use_count() - 1 for tensor in aliases)
    return bool(holders > sum(tensor._is_view() for tensor in aliases))


def move(aliases: Sequence[torch.Tensor], destination: torch.Tensor) -> None:
    """Into a tensor of bytes. Their values, versions and places in autograd's graph stay as they are."""
    memory = destination.copy_(bytes_of(aliases[0].untyped_storage())).untyped_storage()
    for tensor in aliases:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            tensor.data = moved.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def room_on(gpu: torch.device) -> int:
    """How many more bytes of tensors it could hold, within any limit that is set for this process."""
    free, total = torch.cuda.mem_get_info(gpu)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(gpu)
    usable = min(free + torch.cuda.memory_reserved(gpu), int(fraction * total))
    return usable - torch.cuda.memory_allocated(gpu)
