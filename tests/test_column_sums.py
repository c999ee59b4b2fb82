"""Sums down the columns in the epilogue of a matmul or a convolution, and the training of convolutions."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import fatwood
from support import (
    CALLS_BEFORE_A_GRAPH,
    mostly_swept,
    needs_gpu,
    needs_hopper,
    relative_error,
    run_graph,
    trace,
)
from test_tiled import draw, launched

pytestmark = [needs_gpu, needs_hopper("only Hopper's kernel sums down the columns")]


def masked_sums(y, like):
    masked = torch.where(like > 0, y, 0)
    return [masked, masked.sum(0), (masked * like).sum(0)]


# Each takes the product and a tensor like it, in float32 or wider, with the columns last.
REDUCTIONS = [
    lambda y, like: [y.sum(0)],
    lambda y, like: [y.amax(0), (y * like).sum(0)],
    lambda y, like: [*torch.var_mean(y + 100, 0)],
    masked_sums,
]


def check(product, reduction, inputs, name):
    def function(x, w, like):
        y = product(x, w)
        wide = torch.promote_types(y.dtype, torch.float32)
        return [y, *(value.to(wide) for value in reduction(y.to(wide), like.to(wide)))]

    module = trace(function, inputs)
    (y, *found), names = launched(lambda: run_graph(module, inputs))
    assert relative_error(y, product(*(x.double() for x in inputs[:2]))) < 5e-3
    for ours, exact in zip(found, reduction(y.double(), inputs[2].double()), strict=True):
        assert relative_error(ours, exact) < 1e-4
    assert name in names
    assert all(map(torch.equal, found, run_graph(module, inputs)[1:]))


@pytest.mark.parametrize("seed", mostly_swept(range(200), *range(16)))
def test_after_a_matmul(seed, monkeypatch):
    monkeypatch.setenv("FATWOOD_DISABLE", "cublas")
    chance = random.Random(seed)
    dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32])
    rows, depth = 64 * chance.randint(16, chance.choice([40, 900])), 8 * chance.randint(1, 60)
    columns = chance.randint(4, 70) * chance.choice([8, 8, 9, 10])
    inputs = (
        draw(rows, depth, dtype=dtype),
        draw(columns, depth, dtype=dtype, scale=depth**-0.5),
        draw(rows, columns, dtype=dtype),
    )
    check(functional.linear, REDUCTIONS[seed % len(REDUCTIONS)], inputs, "fw_matmul")


@pytest.mark.parametrize("seed", mostly_swept(range(100), *range(8)))
def test_after_a_convolution(seed):
    chance = random.Random(seed)
    side, channels, filters = chance.choice([7, 14, 30]), 8 * chance.randint(1, 20), 8 * chance.randint(4, 40)
    image = draw(64, channels, side, side).to(memory_format=torch.channels_last)
    inputs = image, draw(filters, channels, 3, 3, scale=0.1), draw(64 * side * side, filters)

    def product(x, w):
        return functional.conv2d(x, w, padding=1).permute(0, 2, 3, 1).flatten(0, 2)

    check(product, REDUCTIONS[seed % len(REDUCTIONS)], inputs, "fw_convolve")


@pytest.mark.parametrize("seed", mostly_swept(range(200), *range(16)))
def test_each_gradient_of_a_convolution(seed):
    chance = random.Random(seed)
    taps = chance.choice([1, 1, 2, 3, 3, 4])
    stride, padding = chance.choice([1, 1, 2, taps, taps + 1]), chance.choice([0, 0, taps // 2])
    channels, filters = 16 * chance.randint(1, 8), 16 * chance.randint(1, 8)
    layout = chance.choice([torch.channels_last, torch.contiguous_format])
    image = draw(5, channels, chance.randint(5, 30), chance.randint(5, 30)).to(memory_format=layout)
    inputs = [
        x.requires_grad_() for x in (image, draw(filters, channels, taps, taps, scale=0.1), draw(filters))
    ]
    tangent = torch.randn_like(functional.conv2d(*inputs, stride, padding))

    def gradients(*tensors):
        result = functional.conv2d(*tensors, stride, padding)
        return list(torch.autograd.grad(result, tensors, tangent.to(result.dtype)))

    found = run_graph(trace(gradients, inputs), inputs, library=True)
    for pair in zip(found, gradients(*(x.double() for x in inputs)), strict=True):
        assert relative_error(*pair) < 5e-3


def normed(channels, filters, taps, stride=1):
    return nn.Sequential(
        nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(filters)
    )


class Bottleneck(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.path = nn.Sequential(
            normed(channels, 64, 1), nn.ReLU(), normed(64, 64, 3, stride), nn.ReLU(), normed(64, filters, 1)
        )
        self.shortcut = nn.Identity() if channels == filters else normed(channels, filters, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_residual_network_is_as_exact_as_in_eager(is_whole):
    torch.manual_seed(0)
    stem = normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = Bottleneck(64, 128, 1), Bottleneck(128, 128, 1), Bottleneck(128, 256, 2)
    network = nn.Sequential(*stem, *blocks).to("cuda", memory_format=torch.channels_last)
    images, aim = draw(16, 3, 112, 112).float(), draw(16, 256, 14, 14).float()

    def trained(dtype, compile):
        model = copy.deepcopy(network).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        forward = model if is_whole else compile(model.forward)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
                result = forward(x)
            (result * aim).sum().backward()
            optimizer.step()

        run = compile(step) if is_whole else step
        for _ in range(2 * CALLS_BEFORE_A_GRAPH):
            run(images.to(dtype))
        names = launched(lambda: run(images.to(dtype)))[1]
        gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        return gradients, torch.cat([x.flatten() for x in model.buffers() if x.ndim]), names

    *exact, _ = trained(torch.float64, lambda f: f)
    *eager, _ = trained(torch.float32, lambda f: f)
    *found, names = trained(torch.float32, lambda f: fatwood.compile(f, strict=True))
    for ours, theirs, wanted in zip(found, eager, exact, strict=True):
        assert relative_error(ours, wanted) < 1.2 * relative_error(theirs, wanted)
    assert not fatwood.stats().fallbacks
    assert fatwood.stats().cuda_graph_runs
    assert names.count("fw_convolve") == 7  # Five layers, and two of their images' gradients.
