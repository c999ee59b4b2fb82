"""A formula that ignores its gradient, as an auxiliary loss does, counts just when eager would run it."""

import pytest
import torch

import fatwood
from support import on_each_front_end


class Auxiliary(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, _loss):
        return x * 2

    @staticmethod
    def backward(_ctx, gradient):
        return gradient * 2, torch.ones(2)


class Blocking(Auxiliary):
    @staticmethod
    def backward(_ctx, gradient):
        return gradient * 2, None


def behind_every_result(x, weight):
    hidden = Auxiliary.apply(x, weight * weight)
    return hidden.sin(), hidden * weight


FUNCTIONS = {
    "round": lambda x, weight: (weight.round() * x, weight * 2),
    "alone": lambda x, weight: (Auxiliary.apply(x, weight), weight * 2),
    "beside its gradient": lambda x, weight: (Auxiliary.apply(x * weight, weight), weight * 2),
    "none": lambda x, weight: (Blocking.apply(x, weight), weight * 2),
    "behind every result": behind_every_result,
    "a router": lambda x, weight: behind_every_result(x * weight, weight),
}


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@on_each_front_end
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_choice_of_results_gives_eagers_gradients(name, compile):
    def gradients_of(function, used):
        inputs = [torch.full((2,), n + 0.75, requires_grad=True) for n in range(2)]
        results = function(*inputs)
        sum(results[n].sum() for n in used).backward()
        return [x.grad for x in inputs]

    run = compile(FUNCTIONS[name])
    for used in ([0, 1], [0], [1], [0, 1]):
        torch.testing.assert_close(gradients_of(run, used), gradients_of(FUNCTIONS[name], used))
    if name == "a router":
        assert fatwood.stats().runs >= 6
        assert not fatwood.stats().uncompiled
