"""A size or a number that has become a symbol still does just what Python's own would."""

import math
import numbers
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fatwood
from support import assert_alike

X = torch.ones(2, dtype=torch.float64)
FLOATS = [0.25, 0.35, 0.5, 1.0, 0.3, 2.5, 3.5, -1.5, 0.0, -0.0, math.inf, 1e308, 0.7, 0.9]
INTS = [4, 6, 9, 10, 30, 100, 7, 0, 1, -3, 2**40, 2**70, 12, 14]

OF_FLOATS = {
    "a cap that may be infinite": lambda t: 1.0 if t == math.inf else t * 2,
    "less than infinity": lambda t: t if t < math.inf else 1.0,
    "floor division": lambda t: t // 0.1,
    "remainder": lambda t: t % 0.1,
    "sums in their order": lambda t: (t + 1e16) - 1e16,
    "a quotient": lambda t: 1 / t,
    "rounding to even": lambda t: round(t) + 2,
    "rounding to a place": lambda t: round(t, 1),
    "a function of math": lambda t: math.cos(t) + math.sqrt(t),
    "a power": lambda t: t**2.5,
    "a sum": lambda t: sum([0.1, t, 0.2, 0.3]),
}
OF_INTS = {
    "a ceiling": lambda n: math.ceil(n * 0.07 * 100),
    "a truncation": lambda n: int(n * 0.29 * 100),
    "a remainder that may have no divisor": lambda n: 2 if n and 7 % n == 0 else 1,
    "division of a negative": lambda n: -(-n // 4) + (3 - n) % 5,
    "a product past 64 bits": lambda n: n * 6364136223846793005 % 1000,
    "bits": lambda n: (n << 3 ^ n) & 0xFF,
    "divmod": lambda n: sum(divmod(n, 4)),
    "its type": lambda n: 2 if type(n) is int and isinstance(n, numbers.Integral) and n > 9 else 1,
    "the type of a comparison": lambda n: 2 if (n > 9) is True else 1,
}


def outcome(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, ValueError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("name", [*OF_FLOATS, *OF_INTS])
def test_arithmetic_is_pythons_and_stays_compiled(name):
    work_out = (OF_FLOATS | OF_INTS)[name]

    def function(x, number):
        found = work_out(number)
        return x * found, found

    run = fatwood.compile(function)
    for number in FLOATS if name in OF_FLOATS else INTS:
        actual, expected = outcome(run, X, number), outcome(function, X, number)
        assert repr(actual) == repr(expected)
    assert fatwood.stats().runs >= 3
    assert not fatwood.stats().uncompiled


OF_VALUES = {
    "str": lambda n: {"9": 5.0}.get(str(n), 1.0),
    "an f-string": lambda n: {"layer 09": 5.0}.get(f"layer {n:02}", 1.0),
    "the text of a shape": lambda n: 5.0 if "9" in str(torch.empty(n).shape) else 1.0,
    "a key": lambda n: {9: 5.0}.get(n, 1.0),
    "an index": lambda n: [*[1.0] * 9, 5.0][n],
    "a method": lambda n: n.bit_length(),
    "NumPy": lambda n: float(np.float32(0.1) * n + np.sqrt(n)),
}


@pytest.mark.parametrize("name", OF_VALUES)
def test_what_needs_the_value_makes_a_constant(name):
    run = fatwood.compile(lambda x, n: x * OF_VALUES[name](n), strict=True)
    for n in (4, 6, 9, 5, 9, 6):
        assert_alike(run(X, n), X * OF_VALUES[name](n))
    assert fatwood.stats().runs >= 2


def test_a_module_is_chosen_by_the_text_of_a_number():
    adapters = nn.ModuleDict({"5": nn.ReLU()})
    run = fatwood.compile(
        lambda x, task: adapters[str(task)](x) if str(task) in adapters else x * 1, strict=True
    )
    assert [run(-X, task)[0].item() for task in [*range(7)] * 2] == [-1, -1, -1, -1, -1, 0, -1] * 2
    assert fatwood.stats().runs == 7


def test_no_guard_divides_by_an_empty_batch():
    run = fatwood.compile(lambda x: [part * 2 for part in x.chunk(2)], strict=True)
    for rows in (4, 6, 0, 8):
        x = torch.randn(rows, 4)
        assert_alike(run(x), [part * 2 for part in x.chunk(2)])
    assert fatwood.stats().runs == 1


@pytest.mark.parametrize("trains", [False, True])
def test_a_float_worked_out_from_a_size_that_depends_on_data(trains):
    def function(x):
        kept = x[x > 0]
        return kept[: math.ceil(kept.shape[0] * 0.3)].exp() * (1 / kept.shape[0])

    run = fatwood.compile(function, strict=True)
    for count in (10, 20, 14, 30):
        x = torch.where(torch.arange(40) < count, torch.rand(40) + 0.1, -1).requires_grad_(trains)
        results = [f(x) for f in (run, function)]
        assert_alike(*([y, *torch.autograd.grad(y.sum(), x)] if trains else y for y in results))
    assert fatwood.stats().runs == 3 * (1 + trains)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, v: x.half().masked_fill(x > 0, v), (-1e2, -1e3, -1e4, -1e9)),
        (lambda x, v: x.to(torch.int8).fill_(v), (2, 3, 4, 200)),
        (lambda x, v: x.long() ** (10 - v), (5, 6, 7, 11)),
    ],
)
def test_a_kernel_refuses_a_symbol_where_it_would_refuse_the_number(function, values):
    run = fatwood.compile(function)
    for value in values[:-1]:
        assert_alike(run(X, value), function(X, value))
    assert fatwood.stats().runs == 1
    assert outcome(run, X, values[-1]) is outcome(function, X, values[-1]) is RuntimeError


def test_a_derived_zero_keeps_its_sign():
    run = fatwood.compile(lambda x: (x * 2, x.shape[0] % -0.5), strict=True)
    assert [repr(run(torch.ones(rows))[1]) for rows in (12, 4, 5)] == ["-0.0"] * 3
    assert fatwood.stats().runs == 1


def asserting(x):
    torch._assert(x.dim() == 1 or x.dim() == 2, f"got {x.shape[-1:]} and {len(x):>{3}}")
    return x * 2


def asserting_with_a_use(x):
    torch._assert(True, f"got {(text := f'{len(x)}')}")
    return x * len(text)


def catching(x):
    try:
        torch._assert(x.dim() == 2, f"got {len(x)}")
    except AssertionError as error:
        return x * len(str(error))


@pytest.mark.parametrize("function", [asserting, asserting_with_a_use, catching])
def test_only_the_message_of_an_assertion_that_holds_leaves_a_size_free(function):
    run = fatwood.compile(function, strict=True)
    for length in (2, 3, 10, 100):
        torch.testing.assert_close(run(x := torch.randn(length)), function(x))
    assert fatwood.stats().runs == (2 if function is asserting and sys.version_info >= (3, 11) else 0)


@torch.library.custom_op("numbers::lamps", mutates_args=())
def lamps(places: torch.Tensor) -> torch.Tensor:
    return places < LIT[0]


lamps.register_fake(lambda places: places > 0)
LIT = [0]


def first(n):
    mask = torch.zeros(8, dtype=torch.bool)
    mask[:n] = True
    return mask


OF_CONSTANTS = {
    "an item of a schedule": lambda x, n: x * torch.linspace(0, 1, 9)[n].item(),
    "a branch on a filled mask": lambda x, n: x if first(n)[3] else -x,
    "a piece": lambda x, n: x * float(torch.ones(9).split([n, 9 - n])[0].sum()),
    "the count of a filled mask": lambda x, n: x[first(n)],
    "an item at a count": lambda x, n: x * int(torch.arange(9)[len(x[x < n])]),
    "lengths that ATen reads": lambda x, n: x.tensor_split(torch.arange(9)[n : n + 1])[0],
    "a custom operator's mask": lambda x, _: x[lamps(torch.arange(8))],
}


@pytest.mark.parametrize("name", OF_CONSTANTS)
def test_what_a_symbol_or_a_custom_operator_takes_from_a_constant_is_no_constant(name):
    run, x = fatwood.compile(OF_CONSTANTS[name]), torch.arange(8.0)
    for n in (2, 3, 4, 3, 4):
        LIT[0] = n
        torch.testing.assert_close(run(x, n), OF_CONSTANTS[name](x, n))
    assert fatwood.stats().runs >= 1
