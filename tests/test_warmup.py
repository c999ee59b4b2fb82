"""A recording does once what it need do only once."""

from unittest import mock

import torch
from torch.testing import assert_close

import fatwood
from fatwood._pytorch import fakes


def meta_calls(depth):
    blocks = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(depth))
    model = torch.nn.Sequential(*blocks)
    compiled = fatwood.compile(model)
    with mock.patch.object(
        fakes.World, "_call_meta", autospec=True, side_effect=fakes.World._call_meta
    ) as meta:
        for rows in (3, 5, 7):
            x = torch.randn(rows, 8)
            assert_close(
                *(torch.autograd.grad(run(x).sum(), model[0][0].weight) for run in (compiled, model))
            )
    return meta.call_count


def test_a_repeated_block_reaches_no_meta_function():
    assert meta_calls(3) == meta_calls(9) > 0
    assert fatwood.stats().runs == 4


def test_an_answer_that_no_guard_has_noted_is_not_remembered():
    world = fakes.World()
    size = world.new_symbol(9, 0)
    with world.shapes.suppress_guards():
        assert size % 4 == 1
    with mock.patch.object(world.shapes, "evaluate_expr", wraps=world.shapes.evaluate_expr) as ask:
        assert all(size % 4 == 1 for _ in range(3))
    assert ask.call_count == 1


def test_masks_of_one_layout_have_counts_of_their_own():
    def select(x):
        return x[x > 0] * 2, x[x > 1] * 3

    compiled = fatwood.compile(select)
    for x in torch.randn(5, 200):
        assert_close(compiled(x), select(x))
    assert fatwood.stats().runs and not fatwood.stats().uncompiled
