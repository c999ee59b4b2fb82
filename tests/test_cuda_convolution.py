"""Fatwood's own convolution on tensor cores, with its epilogues, against float64.

`FATWOOD_CUDA_LIMIT=80` runs the kernel for `mma.sync` on Hopper too.
"""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import fatwood
from support import (
    CALLS_BEFORE_A_GRAPH,
    gpu_architecture,
    graphs_for_short_plans,
    mostly_swept,
    needs_gpu,
    relative_error,
    run_graph,
    trace,
)
from test_tiled import assert_right, draw, launched

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def _needs_tensor_cores():
    if gpu_architecture() < 80:
        pytest.skip("the kernels need sm_80")


def check(function, inputs, launches=1):
    module = trace(function, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert names.count("fw_convolve") == launches, names


def normed(y, vector):
    return functional.batch_norm(y, vector, vector.square() + 1, vector.cos(), vector)


# Each takes the result, a tensor like it, and a vector along its channels.
EPILOGUES = [
    lambda y, like, vector: [y],
    lambda y, like, vector: [normed(y, vector).relu()],
    lambda y, like, vector: [(normed(y, vector) + like).relu()],
    lambda y, like, vector: [y, functional.silu(y) * like],
    lambda y, like, vector: [functional.max_pool2d(normed(y, vector).relu(), 3, 2, 1)],
    lambda y, like, vector: [torch.cat([like, y.tanh()], 1)],
]


@pytest.mark.parametrize("seed", mostly_swept(range(400), *range(4 * len(EPILOGUES))))
def test_random_windows_layouts_and_epilogues(seed):
    chance = random.Random(seed)
    dtype = chance.choice([torch.bfloat16, torch.float16, torch.float16])
    channels = chance.choice([1, 3, 8, 20, 64, 64, 72, 192])
    filters = chance.choice([1, 3, 16, 64, 100, 128, 264])
    taps = chance.choice([1, 2, 3, 3, 5]), chance.choice([2, 3, 3, 7])
    stride = [chance.choice([1, 1, 1, 2, 2, 3, 9]) for _ in taps]
    dilation = [chance.choice([1, 1, 1, 2, 5]) for _ in taps]
    padding = [chance.randint(1, 3), chance.choice([0, 1, 2, 6])]
    sides = [
        n * step + chance.randint(0, chance.choice([4, 30, 90]))
        for n, step in zip(taps, dilation, strict=True)
    ]
    layout = chance.choice([torch.contiguous_format, torch.channels_last])
    image = draw(chance.choice([1, 2, 7]), channels, *sides, dtype=dtype).contiguous(memory_format=layout)
    weights = draw(filters, channels, *taps, dtype=dtype, scale=(channels * taps[0] * taps[1]) ** -0.5)
    weights = weights.contiguous(memory_format=chance.choice([layout, torch.contiguous_format]))
    is_biased = chance.random() < 0.5

    def function(x, w, like, vector):
        y = functional.conv2d(x, w, vector if is_biased else None, stride, padding, dilation)
        return EPILOGUES[seed % len(EPILOGUES)](y, like, vector)

    like = torch.randn_like(functional.conv2d(image, weights, None, stride, padding, dilation))
    check(function, (image, weights, like, draw(filters, dtype=dtype)))


@pytest.mark.parametrize(("channels", "dilation"), [(1, 1), (80, 1), (64, 200)])
def test_a_line_of_pixels(channels, dilation):
    inputs = draw(2, channels, 3000), draw(48, channels, 5, scale=(5 * channels) ** -0.5)
    check(lambda x, w: [functional.conv1d(x, w, None, 2, dilation, dilation).relu()], inputs)


def test_a_stride_and_a_slice_are_read_in_place():
    def function(x, w):
        return [functional.conv2d(x[:, 64:, 1:, 2:], w, stride=2).relu()]

    inputs = draw(3, 21, 30, 128).permute(0, 3, 1, 2), draw(96, 64, 1, 1, scale=0.1)
    module = trace(function, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert names == ["fw_convolve"]


@pytest.mark.parametrize("channels", [3, 20])
def test_an_infinite_pixel_reaches_only_its_own_windows(channels):
    image, weights = draw(1, channels, 40, 40), draw(16, channels, 7, 7)
    image[0, :, 20, 20] = image[0, :, 0, 39] = torch.inf
    module = trace(lambda x, w: [functional.conv2d(x, w, None, 2, 3)], (image, weights))
    [found] = run_graph(module, (image, weights))
    wanted = functional.conv2d(image.cpu().double(), weights.cpu().double(), None, 2, 3)
    assert torch.equal(found.isfinite().cpu(), wanted.isfinite())


@pytest.mark.parametrize(("taps", "padding"), [(3, 1), ((5, 3), (2, 0)), ((1, 3), (3, 2))])
def test_a_doubled_image_is_convolved_by_phases(taps, padding):
    layer = nn.Conv2d(64, 40, taps, padding=padding).to("cuda", torch.float16)

    def function(x, w, b):
        return [functional.conv2d(functional.interpolate(x, scale_factor=2), w, b, 1, padding)]

    check(function, (draw(3, 64, 61, 50, dtype=torch.float16), layer.weight.detach(), layer.bias.detach()), 4)


@pytest.mark.parametrize("shifted", range(3))
def test_a_misaligned_tensor_is_right(shifted):
    def function(x, w, like):
        return [functional.conv2d(x, w, padding=1) + like]

    def last(*shape, skipped=0, scale=1.0):
        return (
            draw(torch.Size(shape).numel() + skipped, scale=scale)[skipped:].view(shape).permute(0, 3, 1, 2)
        )

    shapes = (2, 9, 11, 64), (32, 3, 3, 64), (2, 9, 11, 32)
    module = trace(function, [last(*shape) for shape in shapes])
    inputs = [
        last(*shape, skipped=n == shifted, scale=0.05 if n == 1 else 1) for n, shape in enumerate(shapes)
    ]
    assert_right(run_graph(module, inputs), function, inputs)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.body = nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1))
        self.head = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1))

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.body(x))


def assert_matches(found, model, x):
    assert relative_error(torch.as_tensor(found).cuda(), copy.deepcopy(model).double()(x.double())) < 2e-3


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"mode": "max-autotune"}], ids=str)
@torch.no_grad()
def test_a_network_needs_no_library_at_any_size(options):
    model = Network().to("cuda", torch.float16).eval()
    run = fatwood.compile(model.forward, strict=True, **options)
    sizes = [(4, 224, 200)] * 2 + [(3, 250, 310)] * 2 + [(5, 192, 201)] * 2 * CALLS_BEFORE_A_GRAPH
    with graphs_for_short_plans():
        for batch, height, width in sizes:
            x = draw(batch, 3, height, width, dtype=torch.float16)
            assert_matches(run(x), model, x)
        names = launched(lambda: run(x))[1]
    assert "fw_convolve" in names
    assert all(name.startswith(("fw_", "Memcpy")) for name in names), names  # A copy brings the checksums.


@torch.no_grad()
def test_an_exported_network_uses_the_kernel(tmp_path):
    model = Network().to("cuda", torch.float16).eval()
    x = draw(4, 3, 224, 200, dtype=torch.float16)
    fatwood.export(model, (x,), tmp_path / "model.fw")
    loaded = fatwood.load(tmp_path / "model.fw", device="cuda")
    found, names = launched(lambda: loaded(x.cpu()))
    assert_matches(found, model, x)
    assert names.count("fw_convolve") == 6


@pytest.mark.parametrize("shape", [(2, 64, 300, 257), (1, 32, 1024, 1024)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_variance_in_stages_bears_a_large_mean(shape, layout):
    def function(x):
        return [functional.group_norm(x, 8), x.var((0, 2, 3))]

    x = draw(*shape, dtype=torch.float32) + 1000 + torch.linspace(0, 3, shape[2], device="cuda")[:, None]
    x = x.contiguous(memory_format=layout)
    standard, variance = run_graph(trace(function, [x]), [x])
    wanted = function(x.double())
    assert relative_error(standard, wanted[0]) < 1e-3
    assert relative_error(variance, wanted[1]) < 1e-4


def test_a_variance_in_stages_bears_a_side_that_shrinks_below_a_run():
    run = fatwood.compile(lambda x: x.var((2, 3)), strict=True)
    for sides in [(520, 640)] * 2 + [(600, 704)] * 2 + [(200, 48)] * 2:
        x = draw(1, 128, *sides, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
        assert relative_error(run(x), x.double().var((2, 3))) < 1e-5


def test_a_long_squared_distance_keeps_its_infinity():
    def function(x, centre):
        return [(x - centre).square().sum(-1)]

    inputs = draw(4, 1 << 16, dtype=torch.float32), draw(4, 1, dtype=torch.float32)
    inputs[0][1, 77] = torch.inf
    torch.testing.assert_close(
        run_graph(trace(function, inputs), inputs)[0], function(*inputs)[0], rtol=1e-5, atol=0
    )
