"""Sizes that no polynomial of the inputs' sizes gives, in training: a step of the forward half binds them."""

import math

import pytest
import torch
import torch.nn.functional as F

import fatwood
from fatwood._pytorch import fakes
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


def assert_settles_in_two_recordings(function, shapes):
    compiled = fatwood.compile(function, strict=True)
    for x in map(torch.randn, shapes):
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, len(shapes) - 2)


def test_either_of_two_sizes_may_be_the_greater():
    def squared(x):
        height, width = x.shape
        side = max(height, width, 0)
        return F.pad(x, (0, side - width + 1, 0, side - height + 1)) * min(height // 2, width // 2)

    assert_settles_in_two_recordings(squared, [(4, 6), (5, 9), (8, 3), (7, 7), (2, 5)])


def test_a_result_that_is_dense_only_by_its_guards_takes_a_gradient_of_any_layout():
    def canvas(x):
        height, width = x.shape
        square = x.new_zeros(max(height, width), max(height, width))
        square[:height, :width] = x
        return square.softmax(0)

    compiled = fatwood.compile(canvas, strict=True)
    for shape in (6, 9), (11, 8), (8, 8), (2, 6):
        x = torch.randn(shape, requires_grad=True)
        tangent = torch.randn(max(shape), max(shape)).T
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda y: y.t().contiguous().t()):
            results = compiled(x), canvas(x)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, tangent) for y in results))
    assert fatwood.stats().runs >= 2


def test_a_view_assumes_nothing_of_which_size_divides_which():
    def turned(x):
        return x.exp().view(x.shape[1], x.shape[0]) + 1

    assert_settles_in_two_recordings(turned, [(2, 6), (3, 9), (8, 3), (5, 7), (6, 2)])


def test_results_that_share_memory_get_eagers_layout_and_still_share_it(monkeypatch):
    def halves(x):
        whole = F.conv2d(x, torch.ones(4, 2, 1, 1))
        return whole.chunk(2, 1)[1], whole, whole[:, :, x.shape[2] // 2]

    def channels_last(*args):
        return usual(*args).contiguous(memory_format=torch.channels_last)

    usual = fakes.OWN_METAS["aten.convolution.default"]
    monkeypatch.setitem(fakes.OWN_METAS, "aten.convolution.default", channels_last)
    compiled = fatwood.compile(halves, strict=True)
    for size in (4, 6), (6, 9), (9, 5):
        found, expected = compiled(x := torch.randn(2, 2, *size)), halves(x)
        for results in (found, expected):
            results[1].add_(1)
        torch.testing.assert_close(found, expected, check_stride=True)
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 1)
