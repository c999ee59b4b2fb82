"""Attention over a cache, as in a decoding step: one routine at every length, and no copy of the cache."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fatwood
from fatwood._inspect.explain import report_on
from support import needs_gpu, needs_torch, on_each_device, relative_error, replay

BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}

pytestmark = needs_torch("2.5", "has no enable_gqa")


def attend(query, key, value, mask=None):
    return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def exactly(query, key, value, mask=None):
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    return attend(query.double(), key.double(), value.double(), mask)


def assert_right(*inputs):
    found = replay(attend, *inputs)
    assert fatwood.stats().runs
    assert relative_error(found, exactly(*inputs)) < BOUNDS[found.dtype]


def randn(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


@on_each_device
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    ("heads", "groups", "queries", "keys", "key_width", "width"),
    [
        (8, 2, 1, 5001, 128, 128),
        (3, 3, 1, 201, 64, 64),
        (7, 1, 1, 20_000, 64, 64),
        (16, 1, 1, 900, 128, 128),
        (9, 3, 7, 1500, 80, 80),
        (4, 4, 1, 33, 96, 96),
        (4, 2, 2, 700, 256, 256),
        (2, 2, 1, 1100, 192, 128),
        (2, 1, 3, 300, 512, 512),
        (4, 2, 1, 9000, 6, 7),
    ],
)
def test_any_heads_widths_and_lengths(heads, groups, queries, keys, key_width, width, dtype, device):
    shapes = (1, heads, queries, key_width), (1, groups, keys, key_width), (1, groups, keys, width)
    query, key, value = randn(device, dtype, *shapes)
    assert_right(query * 3, key, value)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_bias", [False, True])
@pytest.mark.parametrize("mask_heads", [1, 8])
def test_a_mask_that_hides_most_of_a_cache(mask_heads, is_bias, dtype, device):
    """Each row has a few keys of its own far out, and one row sees none."""
    inputs = randn(device, dtype, (3, 8, 2, 64), *[(3, 2, 9001, 64)] * 2)
    mask = torch.rand(3, mask_heads, 2, 9001, device=device) < 1e-3
    mask[0, ..., 20:90] = mask[1, -1, 1, -1] = True
    mask[2, 0, 0] = False
    assert_right(*inputs, mask.to(dtype).log() if is_bias else mask)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch", "keys"), [(700, 5), (700, 40), (150, 9000)])
def test_many_sequences_of_different_lengths(batch, keys, dtype, device):
    inputs = randn(device, dtype, (batch, 2, 1, 8), *[(batch, 1, keys, 8)] * 2)
    lengths = torch.randint(1, keys + 1, (batch, 1, 1, 1), device=device)
    assert_right(*inputs, torch.arange(keys, device=device) < lengths)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bias_of_the_lowest_number_hides_nothing_if_every_key_has_it(dtype, device):
    query, key, value = randn(device, dtype, (1, 4, 1, 64), *[(1, 2, 3000, 64)] * 2)
    mask = torch.full((1, 1, 1, 3000), torch.finfo(dtype).min, dtype=dtype, device=device)
    assert_right(query, key, value, mask)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_that_are_not_aligned(dtype, device):
    inputs = randn(device, dtype, (2, 4, 1, 67), *[(2, 2, 2000, 67)] * 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # The others need alignment.
        assert_right(*[x[..., 1:65] for x in inputs])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_not_finite_reaches_only_its_own_results(dtype, device):
    query, key, value = randn(device, dtype, (1, 6, 1, 64), *[(1, 3, 2999, 64)] * 2)
    key[0, 0, 2000, 5], value[0, 1, -1, 7] = math.nan, math.inf
    found, expected = replay(attend, query, key, value), exactly(query, key, value)
    torch.testing.assert_close(found.double(), expected, equal_nan=True, rtol=0, atol=BOUNDS[dtype])


@on_each_device
@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad],
    ids=["inference", "autocast", "grad"],
)
@pytest.mark.parametrize("key_batch", [1, 2])
def test_a_recording_gives_eagers_type_and_layout(key_batch, mode, device):
    """The keys change their length, the mask has few dimensions, and the rest of the call may train."""

    def step(query, key, mask, weight):
        found = scaled_dot_product_attention(query.transpose(1, 2), key, key, attn_mask=mask, scale=0.2)
        return found, found * weight

    run = fatwood.compile(step, verify=True)
    weight = torch.ones((), device=device, requires_grad=True)
    for keys in (*range(13, 20), 19):
        with mode():
            inputs = randn(device, torch.float32, (2, 3, 4, 16), (key_batch, 4, keys, 16), (3, keys))
            found, expected = run(*inputs, weight)[0], step(*inputs, weight)[0]
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert relative_error(found, expected) < BOUNDS[found.dtype]
    # Keys that broadcast are left to PyTorch's parts, which may need a recording for each length.
    assert fatwood.stats().runs >= (5 if key_batch == 2 else 1)


def repeated(x):
    """As `repeat_kv` of transformers does it."""
    return x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)


def growing(query, new, keys, values, mask, n):
    keys[:, :, n : n + 1], values[:, :, n : n + 1] = new * 2, new * 3
    return attend(query, keys[:, :, : n + 1], values[:, :, : n + 1])


def growing_and_padded(query, new, keys, values, mask, n):
    keys[:, :, n : n + 1], values[:, :, n : n + 1] = new * 2, new * 3
    seen = [repeated(x[:, :, : n + 1]) for x in (keys, values)]
    return scaled_dot_product_attention(query, *seen, mask[..., : n + 1])


def static(query, new, keys, values, mask, n):
    position = torch.arange(1, device=query.device) + n
    keys.index_copy_(2, position, new * 2)
    values.index_copy_(2, position, new * 3)
    mask = mask & (torch.arange(keys.shape[2], device=query.device) <= position)
    return scaled_dot_product_attention(query, repeated(keys), repeated(values), mask)


@on_each_device
@pytest.mark.parametrize(("dtype", "earlier_capacity"), [(torch.float32, 6000), (torch.bfloat16, 50)])
@pytest.mark.parametrize("step", [growing, growing_and_padded, static])
def test_one_plan_serves_every_length_and_copies_no_cache(step, earlier_capacity, dtype, device):
    query, new, keys, values = randn(device, dtype, (2, 8, 1, 64), (2, 2, 1, 64), *[(2, 2, 6000, 64)] * 2)
    mask = torch.ones(2, 1, 1, 6000, dtype=torch.bool, device=device)
    mask[1, ..., :3] = False
    run = fatwood.compile(step)
    for n in range(9, 14):
        count = min(earlier_capacity + n, 6000)
        run(
            query, new, keys[:, :, :count].clone(), values[:, :, :count].clone(), mask[..., :count].clone(), n
        )
    before = fatwood.stats()
    lengths = [*range(14, 34), *range(250, 262), *range(2046, 2050), 5998, 20]
    for n in lengths:
        seen = [x[:, :, : n + 1].double() for x in (keys, values)]
        expected = step(query.double(), new.double(), *seen, mask[..., : n + 1], n)
        assert relative_error(run(query, new, keys, values, mask, n), expected) < BOUNDS[dtype]
    after = fatwood.stats()
    assert (after.graphs, after.runs) == (before.graphs, before.runs + len(lengths))
    assert not after.library_calls
    assert not after.fallbacks
    [graph] = report_on("a step", lambda: run(query, new, keys, values, mask, 5000)).graphs
    assert sum(graph.plan.slots.values()) < keys.nbytes / 20
    assert sum(step.bytes for step in graph.plan.steps if "attention" not in step.name) < keys.nbytes / 20


@needs_gpu
def test_split_keys_give_the_same_bits_each_time():
    inputs = randn("cuda", torch.float32, (1, 8, 1, 128), *[(1, 2, 20_000, 128)] * 2)
    run = fatwood.compile(attend)
    run(*inputs)
    results = [run(*inputs) for _ in range(20)]
    assert fatwood.stats().runs == 20
    assert all(torch.equal(result, results[0]) for result in results)
