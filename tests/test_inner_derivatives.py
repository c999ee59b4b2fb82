"""Derivatives that a function takes itself, as physics-informed models and force fields do."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

import fatwood
from support import on_each_device

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def network(device="cpu"):
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1)).to(device)


def burgers(model, points):
    u = model(points)
    (slopes,) = grad(u, points, torch.ones_like(u), create_graph=True)
    (curvatures,) = grad(slopes[:, 0].sum(), points, create_graph=True)
    return u, slopes[:, 1] + u[:, 0] * slopes[:, 0] - 0.01 * curvatures[:, 0]


# Each has what the function does with its argument, and what the caller does before.
WAYS = {
    "given_a_leaf": (lambda x: x, torch.Tensor.requires_grad_),
    "given_a_result": (lambda x: x, lambda x: x.requires_grad_().sin()),
    "thaws_its_argument": (torch.Tensor.requires_grad_, lambda x: x),
    "makes_a_leaf": (lambda x: x.detach().requires_grad_(), lambda x: x),
    "makes_a_result": (lambda x: x * 2, lambda x: x.requires_grad_().sin()),
}


@on_each_device
@pytest.mark.parametrize("name", WAYS)
def test_a_residual_is_trained_by_plans(name, device):
    model, (inside, outside) = network(device), WAYS[name]

    def residual(points):
        return burgers(model, inside(points))

    run = fatwood.compile(residual, strict=True)
    for rows in (5, 5, 7, 9):
        points, seen, runs = torch.randn(rows, 2, device=device), [], fatwood.stats().runs
        for function in (run, residual):
            model.zero_grad()
            u, error = function(outside(given := points.clone()))
            (error.square().mean() + u.square().mean()).backward()
            seen.append([u, error, given.grad, [weight.grad for weight in model.parameters()]])
        assert_close(*seen, **CLOSE)
    stats = fatwood.stats()
    assert (stats.runs - runs, stats.recordings, stats.uncompiled, stats.fallbacks) == (2, 2, {}, {})


def test_the_caller_may_take_one_more_derivative():
    model = network()
    run = fatwood.compile(lambda x: burgers(model, x))
    for _ in range(3):
        x, seen = torch.randn(5, 2, requires_grad=True), []
        for u, error in (run(x), burgers(model, x)):
            (slope,) = grad(error.square().sum() + u.sum(), x, create_graph=True)
            seen.append([slope, grad(slope.square().sum(), [x, model[0].weight])])
        assert_close(*seen, **CLOSE)
    assert fatwood.stats().runs


def test_a_force_field_gives_an_energy_whose_graph_is_spent():
    model = network().requires_grad_(False)

    def field(positions):
        energy = model(positions := positions.detach().requires_grad_()).sum()
        return energy, -grad(energy, positions)[0]

    run = fatwood.compile(field, strict=True)
    for _ in range(2):
        assert_close(found := run(x := torch.randn(5, 2)), field(x), **CLOSE)
    assert fatwood.stats().runs == 1
    with pytest.raises(RuntimeError, match="a second time"):
        found[0].backward()


def test_a_hook_on_the_argument_is_not_skipped():
    def slope(x):
        return grad(x.sin().sum(), x, create_graph=True)[0]

    run = fatwood.compile(slope)
    for is_hooked in (False, False, True):
        x = torch.randn(4, requires_grad=True).exp()
        if is_hooked:
            x.register_hook(lambda gradient: gradient * 2)
        assert_close(run(x), slope(x))
    assert fatwood.stats().runs == 1


def test_an_argument_may_lie_behind_another():
    def slope(x, y):
        return grad((x * y).sum(), x, create_graph=True)[0]

    run = fatwood.compile(slope)
    for is_behind in (False, False, True):
        x, other = (torch.randn(4, requires_grad=True).exp() for _ in range(2))
        y = (x if is_behind else other).sin()
        assert_close(run(x, y), slope(x, y))
