"""What is new at each call and needs no new recording: a request's generator, and a counter in a tensor."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fatwood
from support import on_each_device


def seeded(seed, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def noisy(x, first, second):
    return x + torch.randn(x.shape, generator=first, device=x.device) * torch.empty_like(x).uniform_(
        generator=second
    )


@on_each_device
def test_each_call_draws_from_the_generators_that_it_brings(device):
    run, x = fatwood.compile(noisy, strict=True), torch.randn(5, device=device)
    for seed in range(4):
        ours, theirs = ([seeded(seed, device), seeded(seed + 9, device)] for _ in range(2))
        assert_close(run(x, *ours), noisy(x, *theirs))
        assert_close([each.get_state() for each in ours], [each.get_state() for each in theirs])
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (1, 3)
    assert_close(run(x, *[seeded(1, device)] * 2), noisy(x, *[seeded(1, device)] * 2))


def test_the_default_generator_may_be_one_of_them():
    def function(x, generator):
        return torch.rand(3) + x * torch.rand(3, generator=generator) - 2 * torch.rand(3)

    run, x = fatwood.compile(function, strict=True), torch.randn(3)
    run(x, seeded(0))
    assert_close(run(x, torch.manual_seed(1)), function(x, torch.manual_seed(1)))


def test_a_generator_that_is_asked_for_its_seed_is_not_taken_for_another():
    run = fatwood.compile(lambda x, generator: x * generator.initial_seed())
    assert [int(run(torch.ones(()), seeded(seed))) for seed in (3, 4, 5)] == [3, 4, 5]


def test_a_generator_is_taken_back_when_a_guard_in_the_plan_fails():
    def function(x, generator):
        y = x + torch.rand(3, generator=generator)
        return y * 2 if y.sum() > 0 else y

    run = fatwood.compile(function, strict=True)
    for shift in (9.0, 9.0, -9.0, 9.0):
        assert_close(run(x := torch.full((3,), shift), seeded(1)), function(x, seeded(1)))


@on_each_device
@pytest.mark.parametrize("trains", [False, True])
def test_batch_norm_with_a_cumulative_average_has_one_plan(device, trains):
    ours = nn.BatchNorm2d(3, momentum=None).to(device).requires_grad_(trains)
    theirs, run = copy.deepcopy(ours), fatwood.compile(ours, strict=True, fallback=False)
    for n in range(5):
        x = torch.randn(4, 3, 2, 2, device=device) + n
        results = [run(x), theirs(x)]
        for result in results if trains else ():
            result.sin().sum().backward()
        assert_close((results[0], ours.weight.grad), (results[1], theirs.weight.grad), rtol=1e-4, atol=1e-4)
        assert_close(ours.state_dict(), theirs.state_dict())
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (1, 4 * (1 + trains))


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x * math.sqrt(float(self.calls)) if self.calls.item() < 6 else -x


def test_a_counter_is_followed_through_arithmetic_and_branches():
    ours, theirs, x = Warming(), Warming(), torch.randn(3)
    run = fatwood.compile(ours, strict=True)
    for n in range(12):
        for model in (ours, theirs) if n == 9 else ():
            model.calls.fill_(2)
        assert_close(run(x), theirs(x))
    assert fatwood.stats().recordings == 2


def test_a_counter_that_is_overwritten_has_no_formula():
    def function(x, count):
        count.add_(1).copy_(x.sum().long())
        return x * count.item()

    run = fatwood.compile(function)
    assert [float(run(torch.full((1,), n), torch.tensor(0))) for n in (2.0, 2.0, 3.0)] == [4, 4, 9]
