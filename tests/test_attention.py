"""Fatwood's own attention kernels, against float64."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fatwood
from fatwood._dynamo import stages
from support import compiled, needs_torch, on_each_device, on_each_front_end, relative_error, replay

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


@on_each_front_end
@pytest.mark.parametrize("hiding", ["nothing", "causal", "mask", "bias"])
@needs_torch("2.5", "has no enable_gqa")
def test_training_on_the_cpu_calls_no_library(hiding, compile):
    inputs = [x.requires_grad_() for x in operands("cpu", torch.float32, 110, 110, 24, groups=2)]
    mask = {"mask": torch.rand(2, 1, 110, 110) < 0.7, "bias": torch.randn(4, 110, 110)}.get(hiding)

    def attend(query, key, value):
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=hiding == "causal", enable_gqa=True
        )

    run = compile(attend)
    for _ in range(2):
        found, expected = (torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (run, attend))
    assert max(map(relative_error, found, expected)) < 1e-5
    assert fatwood.stats().runs >= 2
    assert not fatwood.stats().library_calls


WRITTEN_OUT = {
    "plain": lambda scores, mask: scores,
    "scaled": lambda scores, mask: scores / 4,
    "biased": lambda scores, mask: 0.3 * scores + mask.float().log(),
    "filled": lambda scores, mask: (scores * 0.3).masked_fill(mask == 0, -torch.inf),
    "chosen": lambda scores, mask: torch.where(mask, scores / 3, -1e9),
}


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize("scoring", WRITTEN_OUT)
def test_attention_that_is_written_out_builds_no_scores(scoring, batch, monkeypatch, capfd):
    """A row that sees no key is NaN as in eager, and so is one that sees a NaN, but not one that hides it."""
    query, key, value = torch.randn(3, *batch, 50, 8).unbind()
    mask = torch.ones(50, 50, dtype=torch.bool).tril(-1)
    if scoring in ("filled", "chosen"):
        key[..., 40, 0] = torch.nan

    def attend(query, key, value, mask):
        return WRITTEN_OUT[scoring](query @ key.transpose(-1, -2), mask).softmax(-1) @ value

    monkeypatch.setenv("FATWOOD_DUMP", "1")
    found = replay(attend, query, key, value, mask)
    torch.testing.assert_close(found, attend(query, key, value, mask), equal_nan=True, atol=2e-5, rtol=1e-4)
    steps = [line for line in capfd.readouterr().err.splitlines() if line.startswith("step ")]
    assert sum(" attention " in step for step in steps) == 1
    assert not any(" matmul " in step for step in steps)


def test_weights_that_are_also_returned_are_kept():
    def attend(x):
        weights = (x @ x.T).softmax(-1)
        return weights @ x, weights

    x = torch.randn(20, 8)
    torch.testing.assert_close(replay(attend, x), attend(x))


def lower_triangle(x):
    positions = torch.arange(x.shape[2], device=x.device)
    return positions[:, None] >= positions


def written_over(x):
    mask = lower_triangle(x)
    mask[-1, 0] = False
    return mask


# Each with whether a mask is still needed.
MADE_MASKS = {
    "everything": (lambda x: lower_triangle(x) | True, False),
    "causal": (lambda x: lower_triangle(x).expand(2, 1, -1, -1), False),
    "causal bias": (lambda x: lower_triangle(x).to(x).log(), False),
    "rows": (lambda x: (x[:, :1, :, :1] > -0.5).expand(-1, -1, -1, x.shape[2]), False),
    "window": (lambda x: lower_triangle(x).triu(-5), True),
    "written over": (written_over, True),
    "causal for one head": (lambda x: torch.stack([lower_triangle(x), *[lower_triangle(x).T] * 3]), True),
    "from data": (lambda x: lower_triangle(x) | (x[0, 0, :, 0] > 1), True),
}


@on_each_device
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", MADE_MASKS)
@needs_torch("2.5", "gives NaN for a row that sees no key")
def test_a_mask_that_the_graph_makes_is_dropped_if_it_says_nothing_new(name, trains, device, monkeypatch):
    make_mask, is_needed = MADE_MASKS[name]
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    inputs = [x.contiguous().requires_grad_(trains) for x in operands(device, dtype, 64, 64, 32)]

    def attend(query, key, value):
        return scaled_dot_product_attention(query, key, value, make_mask(query))

    compiling = mock.Mock(wraps=stages.compile_verified)
    monkeypatch.setattr(stages, "compile_verified", compiling)
    found, expected = [compiled(attend)(*inputs)], [attend(*inputs)]
    assert found[0].stride() == expected[0].stride()
    for results in (found, expected) if trains else ():
        results.extend(torch.autograd.grad(results[0].square().sum(), inputs))
    assert max(map(relative_error, found, expected)) < BOUNDS[dtype]
    calls = [node for node in compiling.call_args.args[0].graph.nodes if "_attention" in str(node.target)]
    is_needed |= name == "rows" and not expected[0].is_contiguous()  # Some kernel has taken it after all.
    if not is_needed:
        assert len(calls) == 1 + trains
    for call in calls[:1]:
        assert len(call.all_input_nodes) == 3 + is_needed
