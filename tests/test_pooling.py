"""Max pooling keeps one byte for each window, from which a GPU gathers its gradient."""

import random

import pytest
import torch
from torch.nn import functional

from support import mostly_swept, on_each_device, run_graph, trace


@on_each_device
@pytest.mark.parametrize("seed", mostly_swept(range(200), *range(12)))
def test_indices_and_gradients_with_ties(seed, device):
    chance = random.Random(seed)
    rank = chance.choice([2, 2, 2, 3])
    kernel = [chance.randint(1, 4) for _ in range(rank)]
    stride = [chance.randint(1, 4) for _ in kernel]
    padding = [chance.randint(0, side // 2) for side in kernel]
    dilation, ceil_mode = chance.choice([1, 1, 1, 2]), chance.random() < 0.5
    pool = functional.max_pool2d if rank == 2 else functional.max_pool3d
    x = torch.randint(4, (2, 8, *(chance.randint(8, 13) for _ in kernel)), device=device).float()
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else x
    x = x.masked_fill(x == 0, -torch.inf)
    x = (x if seed % 3 else x.masked_fill(x == 3, torch.nan)).requires_grad_()

    def function(x):
        y, indices = pool(x, kernel, stride, padding, dilation, ceil_mode, return_indices=True)
        tangent = torch.arange(y.numel(), dtype=y.dtype, device=device).view(y.shape)
        return [y, indices, *torch.autograd.grad(y, x, tangent)]

    expected = function(x.contiguous())
    torch.testing.assert_close(run_graph(trace(function, [x]), [x]), expected, rtol=0, atol=0, equal_nan=True)
