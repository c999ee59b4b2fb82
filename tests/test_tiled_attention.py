"""Attention with many queries on a GPU's tensor cores, at random shapes, against float64.

`FATWOOD_CUDA_LIMIT=80` runs the kernel for older GPUs on a Hopper.
"""

import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fatwood
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from support import gpu_architecture, needs_gpu, needs_hopper, needs_torch, relative_error, replay

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
BOUNDS = {torch.bfloat16: 1e-2, torch.float16: 2e-3}
WIDTHS = [(64, 64), (128, 128), (80, 80), (96, 96), (256, 256), (192, 128), (8, 24), (40, 72), (32, 200)]
WIDE = [(512, 512), (320, 320), (64, 264), (392, 40)]
HIDINGS = ["nothing", "causal", "mask", "window", "padding", "bias", "lowest"]

pytestmark = [needs_gpu, needs_torch("2.5", "has no enable_gqa")]


@pytest.fixture(autouse=True)
def _tensor_cores():
    if gpu_architecture() < 80:
        pytest.skip("the kernel needs sm_80")


on_hopper = needs_hopper("only the kernel for sm_90 takes FP8, and heads wider than 256")


def scattered(draw, dtype, *shape):
    """Rows in any order, with gaps that hold NaN, from any address."""
    order = [*draw.sample(range(3), 3), 3]
    gaps = [draw.choice([0, 3]) for _ in range(3)] + [draw.choice([0, 0, 8, 3])]
    sizes = [shape[dim] + gaps[dim] for dim in order]
    start = draw.choice([0, 0, 0, 8, 1])
    memory = torch.full((start + math.prod(sizes),), math.nan, dtype=dtype, device="cuda")[start:]
    whole = memory.view(sizes).permute([order.index(dim) for dim in range(4)])
    return whole[tuple(map(slice, shape))].normal_()


def mask_of(hiding, dtype, batch, heads, queries, keys):
    distances = torch.arange(queries, device="cuda")[:, None] - torch.arange(keys, device="cuda")
    window = distances.abs() < 200
    return {
        "mask": torch.rand(batch, heads, queries, keys, device="cuda") < 0.5,
        "window": window,
        "padding": distances[:1] > -torch.randint(keys + 1, (batch, 1, 1, 1), device="cuda"),
        "bias": torch.randn(heads, queries, keys, device="cuda").masked_fill(~window, -math.inf).to(dtype),
        "lowest": (distances < 0).to(dtype) * torch.finfo(dtype).min,
    }.get(hiding)


def exactly(query, key, value, mask, is_causal):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.double() @ key.mT / math.sqrt(query.shape[3])
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        scores = scores + (mask.log() if mask.dtype is torch.bool else mask)
    return scores.softmax(-1).nan_to_num() @ value


def own_attention(query, key, value, mask, is_causal, **options):
    """PyTorch's kernels refuse some layouts, so this is the operator before it has picked one."""
    graph = torch.fx.Graph()
    inputs = [x for x in (query, key, value, mask) if x is not None]
    nodes = [graph.placeholder(f"x{n}") for n in range(len(inputs))]
    call = graph.call_function(OPERATOR, tuple(nodes), {"is_causal": is_causal})
    for node, example in zip(
        [*nodes, call], [*inputs, query.new_empty(*query.shape[:3], value.shape[3])], strict=True
    ):
        node.meta["val"] = example
    graph.output([call])
    program = compile_graph(torch.fx.GraphModule({}, graph), Options(fallback=False, **options))
    return program.forward(inputs)[0]


def check_random_shape(seed, key_width, width, capfd, monkeypatch):
    draw = random.Random(seed)
    dtype, hiding = draw.choice(list(BOUNDS)), HIDINGS[seed % len(HIDINGS)]
    batch, groups = draw.randint(1, 3), draw.choice([1, 2, 7])
    heads = groups * draw.choice([1, 3])
    queries, keys = draw.choice([17, 128, 129, 700, 1111]), draw.choice([1, 77, 256, 640, 1001, 4500])
    query = scattered(draw, dtype, batch, heads, queries, key_width).mul_(2)
    key = scattered(draw, dtype, draw.choice([1, batch]), groups, keys, key_width).expand(batch, -1, -1, -1)
    value = scattered(draw, dtype, batch, groups, keys, width)
    inputs = query, key, value, mask_of(hiding, dtype, batch, heads, queries, keys), hiding == "causal"
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    found = own_attention(*inputs)
    assert ": flex_attention [" in capfd.readouterr().err
    assert relative_error(found, exactly(*inputs)) < BOUNDS[dtype]


@pytest.mark.parametrize("seed", range(42))
def test_random_shapes(seed, capfd, monkeypatch):
    check_random_shape(seed, *WIDTHS[seed % len(WIDTHS)], capfd, monkeypatch)


@on_hopper
@pytest.mark.parametrize("seed", range(16))
def test_wide_heads(seed, capfd, monkeypatch):
    check_random_shape(seed, *WIDE[seed % len(WIDE)], capfd, monkeypatch)


@on_hopper
@pytest.mark.parametrize("is_causal", [False, True])
def test_wide_heads_with_more_tasks_than_blocks_take_the_kernel_by_default(is_causal, capfd, monkeypatch):
    inputs = torch.randn(3, 1, 17, 1100, 512, device="cuda").bfloat16()
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    run = fatwood.compile(lambda *x: scaled_dot_product_attention(*x, is_causal=is_causal), strict=True)
    run(*inputs)
    found = run(*inputs)
    assert ": flex_attention [" in capfd.readouterr().err
    assert relative_error(found, exactly(*inputs, None, is_causal)) < BOUNDS[torch.bfloat16]


def test_one_plan_takes_any_lengths():
    def attend(query, key):
        return scaled_dot_product_attention(query, key, key, is_causal=True)

    run = fatwood.compile(attend, strict=True, fallback=False)
    for length in (100, 100, 200, 200, 257, 1000, 31, 640):
        query, key = torch.randn(2, 2, length, 6, 64, device="cuda").bfloat16().transpose(2, 3)
        runs = fatwood.stats().runs
        assert relative_error(run(query, key), exactly(query, key, key, None, True)) < BOUNDS[torch.bfloat16]
    assert fatwood.stats().runs > runs


def test_a_nan_spoils_only_the_rows_that_see_it():
    query, key, value = torch.randn(3, 1, 2, 300, 64, device="cuda").half()
    key[0, 0, 200, 5] = math.nan
    found = replay(lambda *x: scaled_dot_product_attention(*x, is_causal=True), query, key, value)
    assert found[0, 0, 200:].isnan().all()
    assert found[0, 0, :200].isfinite().all()
    assert found[0, 1].isfinite().all()


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("hiding", ["bias", "mask"])
@pytest.mark.parametrize(("keys", "width"), [(8, 64), (200, 128), (1096, 64), (1096, 128), (712, 256)])
def test_a_mask_of_whole_runs_of_keys(keys, width, hiding, shift):
    """Hopper then deals the keys out in another order. A shifted mask is still loaded one by one."""
    draw = random.Random(keys + width)
    query, key, value = (scattered(draw, torch.float16, 2, 3, n, width) for n in (300, keys, keys))
    mask = mask_of(hiding, torch.float16, 2, 3, 300, keys)
    mask = mask.new_empty(mask.numel() + shift)[shift:].view_as(mask).copy_(mask)
    inputs = query, key, value, mask, False
    assert relative_error(own_attention(*inputs), exactly(*inputs)) < BOUNDS[torch.float16]


def test_the_result_is_written_straight_into_a_concatenation(capfd, monkeypatch):
    def function(query, other):
        mixed = scaled_dot_product_attention(query, query, query, is_causal=True)
        return torch.cat([other.tanh(), mixed.transpose(1, 2).flatten(2)], 2)

    query = torch.randn(2, 6, 700, 64, device="cuda").bfloat16()
    other = torch.randn(2, 700, 4096, device="cuda").bfloat16()
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    found = replay(function, query, other)
    assert capfd.readouterr().err.count("\nstep ") == 2
    assert relative_error(found, function(query.double(), other.double())) < BOUNDS[torch.bfloat16]


# Each of the queries, keys, values and weights is rounded by about 3%.
FP8_ERRORS = 0.02, 0.07


@on_hopper
@pytest.mark.parametrize("seed", range(20))
def test_fp8_at_random_shapes(seed):
    draw = random.Random(seed)
    dtype, hiding = draw.choice(list(BOUNDS)), HIDINGS[seed % 5]
    key_width, width = [(128, 128), (64, 64), (80, 80), (8, 24), (40, 120), (96, 64)][seed % 6]
    batch, groups = draw.randint(1, 3), draw.choice([1, 2, 7])
    heads = groups * draw.choice([1, 3])
    queries, keys = draw.choice([1024, 1111, 2049]), draw.choice([1024, 1153, 4500])
    query = scattered(draw, dtype, batch, heads, queries, key_width)
    key = scattered(draw, dtype, draw.choice([1, batch]), groups, keys, key_width).expand(batch, -1, -1, -1)
    value = scattered(draw, dtype, batch, groups, keys, width)
    inputs = query, key, value, mask_of(hiding, dtype, batch, heads, queries, keys), hiding == "causal"
    error = relative_error(own_attention(*inputs, precision="fp8"), exactly(*inputs))
    assert FP8_ERRORS[0] < error < FP8_ERRORS[1]


@on_hopper
def test_fp8_takes_tiles_of_any_magnitudes():
    query, key, value = torch.randn(3, 1, 4, 2048, 128, device="cuda").bfloat16()
    query[:, 0] *= 2**20
    key[:, 0] *= 2**-20
    key[:, 1, 256:512] = 0
    value[:, 2, 128:1500] = 0  # Their keys still count in the totals.
    value[:, 3, 640:] *= 2**30
    inputs = query, key, value, None, True
    found, exact = own_attention(*inputs, precision="fp8"), exactly(*inputs)
    for parts in zip(found.reshape(-1, 128, 128), exact.reshape(-1, 128, 128), strict=True):
        assert relative_error(*parts) < FP8_ERRORS[1]


@on_hopper
def test_fp8_loses_nothing_of_a_long_mix():
    query, key, value = (torch.randn(1, 1, n, 128, device="cuda").half() for n in (1024, 50000, 50000))
    inputs = query, key, value + 3, None, False
    assert relative_error(own_attention(*inputs, precision="fp8"), exactly(*inputs)) < 5e-3


@on_hopper
def test_fp8_keeps_a_nan_to_the_rows_that_see_it():
    query, key, value = torch.randn(3, 1, 2, 1100, 64, device="cuda").half()
    key[0, 0, 200, 5] = query[0, 1, 7, 0] = math.nan
    found = own_attention(query, key, value, None, True, precision="fp8")
    expected = torch.zeros_like(found, dtype=torch.bool)
    expected[0, 0, 200:] = expected[0, 1, 7] = True
    assert torch.equal(found.isnan(), expected)
