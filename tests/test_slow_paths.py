"""The CPU's guard against slow paths, and the cliffs that have been removed instead."""

import sys

import pytest
import torch
from torch.nn import functional

import fatwood
from support import replay, steps_of

# Each takes images, and has a slow path if their rows lie along memory.
GUARDED = {
    "constant_pad_nd": lambda x: functional.pad(x, (1, 2), value=3),
    "reflection_pad2d": lambda x: functional.pad(x, (1, 2, 3, 0), "reflect"),
    "roll": lambda x: x.roll(5, 3),
    "avg_pool2d": lambda x: functional.avg_pool2d(x, 3, 2, 1),
    "max_pool2d_with_indices": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "upsample_bilinear2d": lambda x: functional.interpolate(x, (50, 70), mode="bilinear"),
}
ALWAYS_SLOW = {
    "lgamma": torch.lgamma,
    "cummax": lambda x: x.cummax(-1),
    "cumsum": lambda x: x.cumsum(0),
    "_embedding_bag_forward_only": lambda x: functional.embedding_bag(
        torch.arange(len(x) * 1000).view(-1, 10) % 64, x.reshape(64, -1)[:, :32].contiguous()
    ),
}


def library_calls_of(function, x, **options):
    fatwood.reset()
    run = fatwood.compile(lambda x: function(x + 1), strict=True, **options)
    run(x)
    torch.testing.assert_close(run(x), function(x + 1), atol=1e-4, rtol=1e-4)
    stats = fatwood.stats()
    assert stats.runs == 1
    assert not stats.fallbacks
    return [name.split(".")[1] for name in stats.library_calls]


@pytest.mark.parametrize("name", GUARDED | ALWAYS_SLOW)
@torch.no_grad()
def test_aten_gets_only_a_large_operator_that_would_be_slow(name):
    function, large = (GUARDED | ALWAYS_SLOW)[name], torch.rand(2, 32, 40, 40)
    assert library_calls_of(function, large) == [name]
    assert library_calls_of(function, large, fallback=False) == []
    assert library_calls_of(function, torch.rand(1, 2, 32, 32)) == []
    if name in GUARDED:
        assert library_calls_of(function, large.contiguous(memory_format=torch.channels_last)) == []


@torch.no_grad()
def test_an_exported_model_keeps_the_slow_path(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return GUARDED["avg_pool2d"](x).lgamma()

    x = torch.rand(2, 32, 80, 80)
    fatwood.export(Model(), (x,), tmp_path / "model.fw")
    torch.testing.assert_close(fatwood.load(tmp_path / "model.fw")(x), Model()(x).numpy())
    assert not fatwood.stats().library_calls


def add_to_the_diagonal(x):
    return x.diagonal().add_(1).sum()


def shift_some_rows(x):
    for row in range(3):
        x[row + 1] += x[row] * 2
    x[5, 1:] = x[5, :-1].clone()


def swap_two_columns(x):
    old = x[:, 0].clone()
    x[:, 0] = x[:, 7]
    x[:, 7] = old
    return old.sin()


@pytest.mark.parametrize("write", [add_to_the_diagonal, shift_some_rows, swap_two_columns])
def test_a_write_costs_what_it_writes(write):
    ours = torch.randn(300, 300)
    theirs = ours.clone()
    steps = steps_of(write, ours, fallback=False)
    write(theirs), write(theirs)
    torch.testing.assert_close(ours, theirs)
    assert 0 < sum(step.bytes for step in steps) < ours.nbytes / 8


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes", [(900, 4, 4, 1), (1, 5000, 3, 3), (7, 9, 16, 7), (1, 700, 300, 1), (3, 90, 40, 1)]
)
@torch.no_grad()
def test_tiny_and_thin_matmuls(sizes, dtype, has_bias):
    def program(a, turned, b, bias):
        return [(torch.baddbmm(bias, x, b) if has_bias else x @ b).relu() for x in (a, turned.mT)]

    batch, rows, depth, columns = sizes
    shapes = (batch, rows, depth), (batch, depth, rows), (batch, depth, columns), (columns,)
    operands = [torch.randint(-1, 2, shape).to(dtype) for shape in shapes]
    run = fatwood.compile(program, strict=True, fallback=False)
    run(*operands)
    torch.testing.assert_close(run(*operands), program(*operands), atol=0, rtol=0)
    assert fatwood.stats().runs == 1


def test_a_sum_of_any_length_stores_none_of_its_terms():
    a, b = torch.randn(2, 200003).round()
    assert sum(step.bytes for step in steps_of(lambda a, b: (a * b).sum(), a, b)) < 2.1 * a.nbytes
    assert replay(torch.dot, a, b) == a @ b


def test_a_sparse_sum_into_a_half_type_widens_only_what_it_meets():
    def program(x, places, terms):
        return x.put_(places, terms, accumulate=True)

    x, places = torch.full((300, 300), 256.0).bfloat16(), torch.tensor([5, 5, 5, 5, 80000, 7])
    steps = steps_of(program, x, places, torch.ones(6).bfloat16() * 2, fallback=False)
    assert x.flatten()[[5, 6, 7, 80000]].tolist() == [272, 256, 260, 260]
    assert 0 < sum(step.bytes for step in steps) < x.nbytes / 8


def test_a_concatenation_within_another_is_written_in_place():
    def program(a, b):
        return torch.cat([torch.cat([a, b], 1), torch.cat([b.sin(), a], 1)])

    a, b = torch.randn(200, 300), torch.randn(200, 100)
    torch.testing.assert_close(replay(program, a, b), program(a, b))
    assert sum(step.bytes for step in steps_of(program, a, b)) <= 4 * (a.nbytes + b.nbytes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_long_row_is_sorted_stably_however_close_its_keys_are(dtype):
    x = (torch.randn(3, 700, dtype=torch.float64) * 50).round()
    x[1] = 1 + x[1] * 2**-40  # These differ only past the bits that the radix sort looks at.
    x[1:, 0] = -(2.0**60)
    if dtype.is_floating_point:
        x[2, 1:6] = torch.tensor([torch.nan, torch.inf, -0.0, -torch.inf, torch.nan])

    def program(x):
        return [tuple(x.sort(stable=True, descending=descends)) for descends in (False, True)]

    x = x.to(dtype)
    torch.testing.assert_close(replay(program, x), program(x), atol=0, rtol=0, equal_nan=True)


def test_the_indices_of_triangles_of_any_shape():
    def program(_):
        shapes = [(40, 7, -3), (7, 40, 2), (9, 9, 20), (300, 300, 0), (5, 6, -4), (6, 5, 4)]
        return [make(*shape) for make in (torch.tril_indices, torch.triu_indices) for shape in shapes]

    torch.testing.assert_close(replay(program, torch.ones(1)), program(None))
    assert fatwood.stats().runs == 1


def test_a_triangle_whose_diagonal_is_the_largest_integer():
    x = torch.randn(500, 70)
    run = fatwood.compile(lambda x, k: (x.tril(k), x.triu(k)), strict=True, fallback=False)
    for k in (sys.maxsize, 3, 4, 70, sys.maxsize - 8):  # It is a constant at first, and then a symbol.
        run(x, k)
        runs = fatwood.stats().runs
        torch.testing.assert_close(run(x, k), (x.tril(k), x.triu(k)), atol=0, rtol=0)
        assert fatwood.stats().runs > runs
