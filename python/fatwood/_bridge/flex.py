"""`flex_attention` as operators that the compiler knows.

The products of queries and keys are one operator, and the softmax with the mix of values is another. Between
them the user's functions run under `vmap`, as they do in eager, and so become ordinary operators on tensors
as large as the scores. The compiler stores none of those: src/graph/routines/flex_attention.c says how.

Where a gradient is needed, or in float64, the same steps run as ATen's own operators.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fatwood._pytorch import flex
from fatwood._pytorch.values import flatten

# As in flex_attention.h.
BLOCK = 128
HIDDEN, PARTIAL, FULL = 0, 1, 2


class Result(NamedTuple):
    """The last two are in natural units, and are None unless they were asked for."""

    out: Tensor
    log_sum: Tensor | None
    peak: Tensor | None


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _products(query: Tensor, key: Tensor, scale: float) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    return (query.to(wide) @ _for_each_head(key.to(wide), query.shape[1]).mT).mul_(scale)


def _whole_mask(mask: Tensor, blocks: Tensor, sides: tuple[int, int]) -> Tensor:
    rows, columns = (torch.arange(mask.shape[2 + n], device=mask.device) // sides[n] for n in range(2))
    is_full, is_partial = ((blocks == state)[:, :, rows[:, None], columns] for state in (FULL, PARTIAL))
    return is_full | (is_partial & mask)


def _mix(
    query: Tensor,
    _key: Tensor,
    value: Tensor,
    _products: Tensor,
    scores: Tensor,
    mask: Tensor | None,
    blocks: Tensor | None,
    _scale: float,
    has_sums: bool,
) -> Tensor:
    if mask is not None:
        scores = scores.where(
            mask if blocks is None else _whole_mask(mask, blocks, (BLOCK, BLOCK)), -math.inf
        )
    peak = scores.amax(-1, keepdim=True)
    is_blind = peak == -math.inf
    scores = scores.masked_fill(is_blind, 0)  # Or such a row would be NaN, and so would its gradient.
    weights = scores.softmax(-1).to(value.dtype)
    out = (weights @ _for_each_head(value, query.shape[1])).masked_fill(is_blind, 0)
    if not has_sums:
        return out
    log_sum = scores.logsumexp(-1, keepdim=True).masked_fill(is_blind, -math.inf)
    return torch.cat([out.to(scores.dtype), log_sum, peak], -1)


def _fake_products(query: Tensor, key: Tensor, _scale: float) -> Tensor:
    return query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.float32)


def _fake_mix(query: Tensor, _key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    if rest[-1]:
        return query.new_empty((*query.shape[:3], value.shape[3] + 2), dtype=torch.float32)
    return query.new_empty((*query.shape[:3], value.shape[3]))


_library: Any = torch.library.Library("fatwood", "FRAGMENT")


def _define(name: str, parameters: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    _library.define(f"{name}({parameters}) -> Tensor")
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    return getattr(torch.ops.fatwood, name).default


PRODUCTS = _define("attention_products", "Tensor query, Tensor key, float scale", _products, _fake_products)
MIX = _define(
    "flex_attention",
    "Tensor query, Tensor key, Tensor value, Tensor products, Tensor scores, Tensor? mask, Tensor? blocks, "
    "float scale, bool has_sums",
    _mix,
    _fake_mix,
)


class _Lookups(TorchFunctionMode):
    """`table[position]` would turn a position with no dimensions into an int, which `vmap` cannot give."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor | tuple | list):
            table, indices = args[0], flatten(args[1])
            if any(isinstance(n, Tensor) for n in indices) and all(
                isinstance(n, Tensor | int) for n in indices
            ):
                for dim in reversed(range(len(indices))):
                    table = table if isinstance(indices[dim], Tensor) else table.select(dim, indices[dim])
                return torch.ops.aten.index.Tensor(table, [n for n in indices if isinstance(n, Tensor)])
        return func(*args, **(kwargs or {}))


def _at_each_point(function: Callable[..., Any], like: Tensor, *scores: Tensor) -> Tensor:
    for dim in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *[0 if n == dim else None for n in range(4)]))
    with _Lookups():
        result: Tensor = function(*scores, *(torch.arange(size, device=like.device) for size in like.shape))
    return result


def _listed(blocks: tuple[Tensor, Tensor], columns: int) -> Tensor:
    """Whether each block is among the first `counts` indices of its row."""
    counts, indices = blocks
    places, numbers = (torch.arange(size, device=indices.device) for size in (indices.shape[-1], columns))
    return ((places < counts[..., None, None]) & (indices[..., None, :] == numbers[:, None])).any(-1)


def _states(block_mask: flex.BlockMask, shape: torch.Size) -> Tensor:
    """One for each block of the scores."""
    rows, columns = ((shape[2 + n] + side - 1) // side for n, side in enumerate(block_mask.sides))
    states = _listed(block_mask.partial, columns).to(torch.int32)
    if block_mask.full:
        states = states.masked_fill(_listed(block_mask.full, columns), FULL)
    states = states[(None,) * (4 - states.dim())][:, :, :rows]
    if states.shape[1] not in (1, shape[1]):  # Inductor's kernels then go round its heads.
        states = states[:, torch.arange(shape[1], device=states.device) % states.shape[1]]
    return states[: shape[0]].expand(*shape[:2], rows, columns)


def _masking(block_mask: flex.BlockMask, products: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The mask, and the states of its blocks if those have the compiler's size."""
    if not (block_mask.function or block_mask.has_blocks):
        return None, None
    if block_mask.function:
        mask = _at_each_point(block_mask.function, products)
    else:
        mask = products.new_ones((), dtype=torch.bool).expand(products.shape)
    if not block_mask.has_blocks:
        return mask, None
    states = _states(block_mask, products.shape)
    if block_mask.sides == (BLOCK, BLOCK):
        return mask, states
    return _whole_mask(mask, states, block_mask.sides), None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_function: Callable[..., Any],
    block_mask: flex.BlockMask,
    scale: float,
    *,
    has_sums: bool,
) -> Result:
    """The operands have passed the checks of PyTorch's function."""
    device = query.device.type
    if flex.follows_autocast() and torch.is_autocast_enabled(device):
        half = torch.get_autocast_dtype(device)
        query, key, value = (x if x.dtype is torch.float64 else x.to(half) for x in (query, key, value))
    # Each `expand` also notes the symbolic sizes that must be equal.
    key = key.to(query.dtype).expand(query.shape[0], -1, -1, query.shape[3])
    value = value.to(query.dtype).expand(*key.shape[:3], -1)
    width = value.shape[3]
    is_plain = query.dtype is torch.float64 or not isinstance(scale, int | float)
    is_plain |= torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    with flex.without_autocast():
        products = (_products if is_plain else PRODUCTS)(query, key, scale)
        scores = _at_each_point(score_function, products, products).to(products.dtype)
        mix = _mix if is_plain or scores.requires_grad else MIX
        out = mix(query, key, value, products, scores, *_masking(block_mask, products), scale, has_sums)
    sums = (out[..., width].contiguous(), out[..., width + 1].contiguous()) if has_sums else (None, None)
    return Result(flex.laid_out_like(query, out[..., :width].to(query.dtype)), *sums)
