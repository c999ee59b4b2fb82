"""Fatwood's own attention kernels, against float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fatwood
from support import on_each_device, relative_error

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def operands(device, dtype, queries, keys, width, groups=4):
    shapes = [(2, queries, 4, width), (2, keys, groups, width), (2, keys, groups, width)]
    return [torch.randn(shape, device=device).to(dtype).transpose(1, 2) for shape in shapes]


@on_each_device
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 7, 64), (1, 700, 128), (5, 80, 32), (16, 16, 8)])
@pytest.mark.parametrize("hiding", ["nothing", "causal", "mask", "bias"])
def test_a_few_queries(hiding, queries, keys, width, dtype, device):
    inputs = operands(device, dtype, queries, keys, width)
    masks = {"mask": torch.rand(2, 1, queries, keys) < 0.7, "bias": torch.randn(4, queries, keys).to(dtype)}
    masks["mask"][..., 0] = True
    mask = masks[hiding].to(device) if hiding in masks else None
    is_causal = hiding == "causal"

    def attend(query, key, value, mask):
        return scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)

    run = fatwood.compile(attend, strict=True, fallback=False)
    run(*inputs, mask)
    expected = attend(*[x.double() for x in inputs], mask.double() if hiding == "bias" else mask)
    assert relative_error(run(*inputs, mask), expected) < BOUNDS[dtype]
    assert fatwood.stats().runs == 1
