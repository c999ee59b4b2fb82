"""Records the attention of a decoding step as one operator.

PyTorch takes `scaled_dot_product_attention` apart for the kernel that it picks. On the way it may copy
grouped keys for each head, or pad a mask whose length is not aligned. Fatwood's kernel needs neither,
and a plan should not depend on such a remainder. The real call still runs what PyTorch picks.
"""

from typing import Any

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._pytorch import eager
from fatwood._pytorch.values import hinted

FUNCTION = torch.nn.functional.scaled_dot_product_attention
OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
MOST_QUERIES = 16


def _operands(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [
        _pytorch.argument(OPERATOR, args, kwargs, name) for name in ("query", "key", "value", "attn_mask")
    ]


def stays_whole(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it has a few queries, no dropout and no gradient, and only its mask broadcasts."""
    query, key, value, mask = operands = _operands(args, kwargs)
    tensors = operands if mask is not None else operands[:3]
    if _pytorch.call_draws(OPERATOR, args, kwargs) or not all(map(is_plain, tensors)):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    queries, keys, values = (tuple(map(hinted, tensor.shape)) for tensor in (query, key, value))
    return (
        len(queries) == len(keys) == len(values) == 4
        and all(queries + keys + values)
        and type(query.shape[2]) is int
        and queries[2] <= MOST_QUERIES
        and (keys[0], keys[:3], queries[1] % keys[1]) == (queries[0], values[:3], 0)
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def fake_result(*args: Any, **kwargs: Any) -> Any:
    """It has the layout that PyTorch gives for the present count of keys, and assumes nothing of that."""
    query, key, value, mask = _operands(args, kwargs)
    if type(key.shape[2]) is int:
        return eager.call_parts(OPERATOR, args, kwargs)
    count = hinted(key.shape[2])
    value.expand(*key.shape[:3], -1)  # Each `expand` notes the sizes that must be equal.
    if mask is not None:
        mask.expand(*query.shape[:3], key.shape[2])
        mask = mask.new_empty(*mask.shape[:-1], count)
    key, value = (x.new_empty(*key.shape[:2], count, x.shape[3]) for x in (key, value))
    return eager.call_parts(OPERATOR, (query, key, value, mask, *args[4:]), kwargs)
