"""Sizes that no polynomial of the inputs' sizes gives, in training: a step of the forward half binds them."""

import math

import pytest
import torch
import torch.nn.functional as F

import fatwood
from support import needs_torch, on_each_device, on_each_front_end


def share(x):
    return x[: math.ceil(x.shape[0] * 0.3)].exp()


def padded(x):
    rows = x.shape[0]
    return F.pad(x, (0, 0, 0, math.ceil(rows / 8) * 8 - rows)).sin()


def split(x):
    cut = math.floor(x.shape[0] * 0.75)
    return x[:cut].tanh(), x[cut:].softmax(0).T


def pooled(x):
    side = round(x.shape[0] ** 0.5)
    return x[:side].cos() @ x[: side + 1].T, x.new_ones(2**side) * x.mean()


@on_each_device
@on_each_front_end
@pytest.mark.parametrize(
    "function",
    [
        share,
        padded,
        split,
        pytest.param(pooled, marks=needs_torch("2.5", "cannot trace the rounding of a root")),
    ],
)
def test_a_size_from_float_arithmetic_in_training(function, compile, device):
    def step(run, x):
        results = run(x)
        results = results if isinstance(results, tuple) else (results,)
        return results, torch.autograd.grad(sum(result.square().sum() for result in results), x)

    run = compile(function)
    for rows in (12, 17, 22, 30, 43):
        x = torch.randn(rows, 3, device=device, requires_grad=True)
        before = fatwood.stats()
        torch.testing.assert_close(step(run, x), step(function, x), rtol=1e-4, atol=1e-4)
    assert fatwood.stats().runs == before.runs + 2
    if torch.__version__ >= "2.5":  # Earlier, Dynamo makes a constant of such a bound.
        assert fatwood.stats().graphs == before.graphs


@on_each_front_end
def test_a_size_from_the_data_in_training(compile):
    def positive(x):
        return x[x > 0].sin()

    run = compile(positive)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (5, 9, 14, 3):
            x = (torch.arange(20.0) - 19.5 + count).requires_grad_()
            runs = fatwood.stats().runs
            found, expected = run(x), positive(x)
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (found, expected)])
    assert fatwood.stats().runs == runs + 2


def test_a_size_that_is_marked_as_dynamic_is_a_symbol_at_once():
    def halves(x):
        return x[: x.shape[0] // 2] * 2

    compiled = fatwood.compile(halves)
    for x in (torch.randn(rows, 3) for rows in (6, 9, 14)):
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), halves(x))
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (1, 2)
