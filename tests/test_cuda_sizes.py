"""On a GPU: the block of saved tensors, variants and early guards, as sizes change."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fatwood
from support import graphs_for_short_plans, layers, needs_gpu, relative_error

pytestmark = [needs_gpu]


def assert_near(found, expected):
    assert max(map(relative_error, found, expected)) < 2e-3


def test_a_saved_result_has_memory_of_its_own():
    run = fatwood.compile(layers())
    for _ in range(5):
        y = run(torch.randn(4, 64, device="cuda"))
        assert (y._is_view(), y.storage_offset(), y.untyped_storage().nbytes()) == (False, 0, y.nbytes)
        y.mul_(2)
    assert fatwood.stats().runs >= 4


@pytest.mark.parametrize("how", ["plain", "checkpoint", "save_on_cpu"])
def test_the_block_serves_sizes_that_grow_and_shrink(how):
    model = layers()
    run = fatwood.compile(model)

    def gradients(function, x):
        if how == "save_on_cpu":
            with torch.autograd.graph.save_on_cpu():
                y = function(x)
        else:
            y = checkpoint(function, x, use_reentrant=False) if how == "checkpoint" else function(x)
        return torch.autograd.grad(y.square().sum(), list(model.parameters()))

    for rows in [4, 5, 6, 7] + [300, 300, 3, 3, 5000, 3] * 4:
        x = torch.randn(rows, 64, device="cuda")
        assert_near(gradients(run, x), gradients(model, x))
    assert fatwood.stats().runs > 40


def test_variants_take_turns_in_graphs():
    def f(x):
        return (x.sin().cumsum(1) * 0.01).cos().cumsum(1).mean(0)

    with graphs_for_short_plans():
        run = fatwood.compile(f)
        for length in [10, 11, 12, 13] + [20, 5000, 4096, 4097] * 6:
            x = torch.randn(3, length, device="cuda", requires_grad=True)
            assert_near(*([y, *torch.autograd.grad(y.sum(), x)] for y in (run(x), f(x))))
    assert fatwood.stats().cuda_graph_runs


def attend(x):
    x = x.unflatten(1, (-1, 64)).transpose(0, 1)[None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.125) * 2


@pytest.mark.parametrize(
    "function",
    [attend, lambda x: x.sort(0).values * 2, lambda x: x.cumsum(0) * 2],
    ids=["attention", "sort", "scan"],
)
@torch.no_grad()
def test_past_the_last_variant_the_first_program_is_right_for_any_size(function):
    run = fatwood.compile(function)
    for length in range(5, 9):
        run(torch.randn(length, 128, device="cuda"))
    before = fatwood.stats()
    with mock.patch("fatwood._core.MOST_VARIANTS", 0):
        for length in (17, 300, 4500):
            x = torch.randn(length, 128, device="cuda")
            assert_near([run(x)], [function(x)])
    assert (fatwood.stats().graphs, fatwood.stats().runs) == (before.graphs, before.runs + 3)


def test_an_early_guard_with_a_write_a_variant_and_a_gradient():
    def f(x, count):
        count.add_(1)
        y = x * 2 if count.sum() > 0 else x * 3
        return y.cumsum(1).sin()

    run = fatwood.compile(f)
    for length, start in [(10, 0), (11, 0), (12, 0), (13, 0), (5000, 0), (14, -9), (5000, -9), (15, 0)]:
        x, found = (torch.randn(3, length, device="cuda") / 100).requires_grad_(), []
        for function in (run, f):
            count = torch.full((2,), start + 2.0, device="cuda")
            y = function(x, count)
            found.append([y, count, *torch.autograd.grad(y.sum(), x)])
        assert_near(*found)
    assert fatwood.stats().runs
