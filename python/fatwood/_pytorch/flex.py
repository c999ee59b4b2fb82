"""PyTorch's `flex_attention`: its function, the operator that Dynamo makes of it, and its block masks."""

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fatwood._pytorch.values import hinted

C: Any = torch._C
MODULE = "torch.nn.attention.flex_attention"
WHOLE_SIDE = 1 << 30  # Of the one block of a mask that stands for none.

# The attributes of a `BlockMask` that `read_block_mask` reads.
ATTRIBUTES = (
    *("BLOCK_SIZE", "seq_lengths", "mask_mod"),
    *("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"),
)


class BlockMask(NamedTuple):
    """A list of blocks is how many each row of blocks has, and their indices."""

    function: Callable[..., Any] | None = None
    sides: tuple[int, int] = (WHOLE_SIDE, WHOLE_SIDE)
    partial: Any = None
    full: Any = None

    @property
    def has_blocks(self) -> bool:
        return self.sides != (WHOLE_SIDE, WHOLE_SIDE)


def _block_mask(function: Any, sides: Any, *lists: Any) -> BlockMask:
    return BlockMask(
        function, (int(sides[0]), int(sides[1])), lists[:2], None if lists[2] is None else lists[2:]
    )


def read_block_mask(given: Any, lengths: tuple[int, int]) -> BlockMask | None:
    """None unless PyTorch is sure to accept it for so many queries and keys."""
    module = sys.modules[MODULE]
    if given is None:
        return BlockMask()
    if type(given) is not module.BlockMask or not all(hasattr(given, name) for name in ATTRIBUTES):
        return None
    sides, own_lengths, function, *lists = (getattr(given, name) for name in ATTRIBUTES)
    mask = _block_mask(function, sides, *lists)
    is_sliced = function is getattr(module, "_sliced_mask_mod_error", ...)
    return None if is_sliced or (mask.has_blocks and tuple(own_lengths) != lengths) else mask


def unpack_block_mask(parts: tuple[Any, ...], function: Callable[..., Any]) -> BlockMask:
    """From an operand of the operator. Since 2.6 that starts with the lengths."""
    lists = parts[:4] if isinstance(parts[0], torch.Tensor) else parts[2:6]
    return _block_mask(function, parts[-3:-1], *lists)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) and target.__name__ == "flex_attention"


def is_function(function: types.FunctionType) -> bool:
    """Whether it is `flex_attention`, or only that under `torch.compile`."""
    while str(function.__globals__.get("__name__")).startswith("torch._dynamo."):
        function = vars(function).get("__wrapped__")  # type: ignore[assignment]
        if type(function) is not types.FunctionType:
            return False
    return function.__globals__.get("__name__") == MODULE and function.__qualname__ == "flex_attention"


def auxiliary_result(log_sum: Any, peak: Any) -> Any:
    return sys.modules[MODULE].AuxOutput(lse=log_sum, max_scores=peak)


def follows_autocast() -> bool:
    """Early versions leave the operands as they are."""
    return hasattr(sys.modules["torch._higher_order_ops.flex_attention"], "flex_attention_autocast_cuda")


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = C._DisableAutocast()
    return guard


def laid_out_like(query: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """As eager gives the result: with dense rows, and the other dimensions in the order of the query's."""
    order = [*sorted(range(3), key=lambda dim: hinted(query.stride(dim)), reverse=True), 3]
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def unbatched(value: Any) -> Any:
    """Under `vmap`, the tensor that operators get in a value's place."""
    while isinstance(value, torch.Tensor) and C._functorch.is_batchedtensor(value):
        value = C._functorch.get_unwrapped(value)
    return value
