"""A custom operator that writes to a tensor gets that very tensor, wherever nothing needs its old values."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fatwood
from support import compiled, needs_torch, on_each_device

WITH_VIEWS = [needs_torch("2.6", "hides such an operator without its views"), pytest.mark.sweep]

addresses = []


@torch.library.custom_op("mutating::store", mutates_args=["cache"])
def store(cache: torch.Tensor, row: torch.Tensor, place: int) -> None:
    addresses.append(cache.data_ptr())
    cache[place] += row


@torch.library.custom_op("mutating::attend", mutates_args=["keys", "values"])
def attend(keys: torch.Tensor, values: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    addresses.append(keys.data_ptr())
    keys[0] += row
    values[0] = keys[0] * 2
    return (keys * values).sum(0)


attend.register_fake(lambda keys, _values, row: torch.empty_like(row))


def once(cache, x):
    store(cache[0], x.sin(), 1)
    return cache.sum(1)


def twice(cache, x):
    store(cache[0], x, 1)
    between = cache[0].amax(0)
    store(cache[0], between, 2)
    return between


def between_writes(cache, x):
    cache[1, 0] = x
    store(cache[0], x, 1)
    cache[1, 1] = x * 2
    store(cache[0], x, 2)
    cache[0, 0] = x


def old_value_is_needed(cache, x):
    old = cache.clone()
    store(cache[0], x, 1)
    return old * cache


def a_copy_is_written(cache, x):
    new, spare = cache.clone(), cache.clone()
    store(new[0], x, 1)
    return new, spare, attend(spare[0], cache[1].clone(), x)


def before_a_guard(cache, x):
    store(cache[0], x, 1)
    return x + 1 if x.sum() > 0 else x - 1


def equal_buffers(_cache, x):
    first, second = x.new_zeros(3, 4), x.new_zeros(3, 4)
    return attend(first, second, x), first, x.new_zeros(3, 4)


IN_PLACE = {
    "once": once,
    "twice": twice,
    "between_writes": between_writes,
    "two_views": lambda cache, x: attend(cache[0], cache[1], attend(cache[0], cache[1], x).tanh()),
    "one_view_twice": lambda cache, x: attend(cache[0], cache[0], x),
}
ON_COPIES = {f.__name__: f for f in (old_value_is_needed, a_copy_is_written, before_a_guard, equal_buffers)}


@on_each_device
@pytest.mark.parametrize("compile", [fatwood.compile, pytest.param(compiled, marks=WITH_VIEWS)])
@pytest.mark.parametrize("name", [*IN_PLACE, *ON_COPIES])
def test_it_writes_as_in_eager(name, compile, device):
    function = (IN_PLACE | ON_COPIES)[name]
    run = compile(function)
    for n, rows in enumerate((3, 3, 5, 6, 6, 6, 6, 6, 6, 6, 6)):
        given = torch.randn(2, rows, 4, device=device), torch.rand(4, device=device) * (-1) ** (n // 3)
        expected, runs = function(*(theirs := copy.deepcopy(given))), fatwood.stats().runs
        addresses.clear()
        assert_close((run(*given), given), (expected, theirs))
    assert fatwood.stats().runs > runs and not fatwood.stats().uncompiled
    assert name not in IN_PLACE or set(addresses) == {given[0].data_ptr()}


def test_it_fills_a_result_where_that_lies():
    def filled(x):
        store(out := x.cos(), x[0], 1)
        return out

    run, x = fatwood.compile(filled, strict=True), torch.randn(3, 4)
    assert_close(run(x), found := run(x))
    assert (fatwood.stats().runs, addresses[-1]) == (1, found.data_ptr())


def test_the_backward_pass_gets_the_value_from_before_the_write():
    def function(weight, cache):
        loss = (weight * cache.cos()).sin().sum()
        store(cache, weight.detach()[0], 1)
        return loss

    run, weight = fatwood.compile(function, strict=True), torch.randn(3, 4, requires_grad=True)
    for _ in range(3):
        caches = [(cache := torch.randn(3, 4)), cache.clone()]
        found = [
            torch.autograd.grad(f(weight, c), weight) for f, c in zip((run, function), caches, strict=True)
        ]
        assert_close((found[0], caches[0]), (found[1], caches[1]))
    assert fatwood.stats().runs == 4


@torch.library.custom_op("mutating::triple", mutates_args=["x"])
def triple(x: torch.Tensor, same: torch.Tensor) -> None:
    x.mul_(2).add_(same / 2)


@pytest.mark.parametrize("compile", [fatwood.compile, pytest.param(compiled, marks=WITH_VIEWS)])
def test_it_reads_what_it_has_written_through_another_operand(compile):
    run = compile(lambda x: triple(y := x + 1, y) or y)
    assert [run(torch.ones(1)).item() for _ in range(2)] == [6, 6]
    assert fatwood.stats().runs


@pytest.mark.parametrize("compile", [fatwood.compile, compiled])
@pytest.mark.filterwarnings("ignore:Fatwood runs this graph through ATen")
def test_it_reads_what_it_has_written_through_a_view(compile):
    run = compile(lambda x: triple((y := x + 1)[1:], y[1:2]) or y)
    assert [run(torch.ones(2)).tolist() for _ in range(2)] == [[2, 6], [2, 6]]
    assert bool(fatwood.stats().uncompiled) == (compile is compiled)
