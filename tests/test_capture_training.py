"""Gradients through `fatwood.compile`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fatwood
from support import on_each_device


def assert_trains_like_eager(model, step, *, steps=3, **closeness):
    """`step` takes the model and gives a loss. Gradients accumulate over the steps."""
    seen = []
    for run in (fatwood.compile(copy.deepcopy(model), strict=True), model):
        torch.manual_seed(1)
        losses = []
        for _ in range(steps):
            losses.append(step(run))
            losses[-1].backward()
        seen.append([losses, [p.grad for p in run.parameters()], list(run.buffers()), torch.rand(1)])
    assert_close(*seen, **closeness)
    assert fatwood.stats().runs >= 2


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0]).clamp(-0.1, 0.1)  # Not the derivative.


class Block(nn.Module):
    def __init__(self, wrap=None):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.3), nn.Tanh(), nn.Linear(32, 4))
        self.wrap = wrap or (lambda inner, x: inner(x))

    def forward(self, x):
        return self.wrap(self.inner, self.wrap(self.inner, x))


def squared(device="cpu"):
    return lambda run: run(torch.randn(6, 4, device=device).requires_grad_()).float().square().mean()


@on_each_device
def test_a_custom_function_keeps_its_own_gradient(device):
    assert_trains_like_eager(Block(lambda inner, x: Cube.apply(inner(x))).to(device), squared(device))


@on_each_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(device, is_reentrant):
    model = Block(lambda inner, x: checkpoint(inner, x, use_reentrant=is_reentrant))
    assert_trains_like_eager(model.to(device), squared(device))


def test_a_checkpoint_saves_memory():
    def saved_bytes(wrap):
        run, x, sizes = fatwood.compile(Block(wrap).eval()), torch.randn(512, 4), []
        run(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            run(x)
        return sum(sizes)

    assert saved_bytes(lambda inner, x: checkpoint(inner, x, use_reentrant=False)) < saved_bytes(None) / 4


@on_each_device
def test_autocast_with_a_warm_cache(device):
    def step(run):
        with torch.autocast(device, torch.bfloat16):
            return squared(device)(run) + squared(device)(run)

    assert_trains_like_eager(Block().to(device), step, rtol=3e-2, atol=3e-2)


@on_each_device
def test_batch_norm_updates_its_statistics_once_a_call(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    assert_trains_like_eager(model.to(device), squared(device), rtol=1e-4, atol=1e-4)


def test_sizes_may_change_between_steps():
    def step(run):
        return run(torch.randn(int(torch.randint(2, 50, ())), 4)).square().mean()

    assert_trains_like_eager(Block(), step, steps=12)
    assert fatwood.stats().graphs == 2


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x)
        return self.first(hidden), (self.second(hidden) * 0).sqrt()  # Its slope is infinite.


def test_a_result_that_goes_unused_gives_no_gradient():
    assert_trains_like_eager(Heads(), lambda run: run(torch.randn(3, 4))[0].sum())


def test_an_input_that_comes_from_an_earlier_call():
    assert_trains_like_eager(Block(), lambda run: run(run(run(torch.randn(3, 4)))).sum())


def test_a_hook_on_a_weight_runs_once_a_step():
    layer, seen = nn.Linear(4, 2), []
    layer.weight.register_hook(lambda gradient: seen.append(1) or gradient * 2)
    run = fatwood.compile(layer, strict=True)
    for _ in range(3):
        run(torch.ones(1, 4)).sum().backward()
    assert len(seen) == 3
    assert_close(layer.weight.grad, torch.full((2, 4), 6.0))


def test_a_write_to_one_result_reaches_the_gradient_of_its_view():
    class Viewed(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * 2
            return y, y[0]

    def step(run):
        whole, row = run(torch.randn(3, 4))
        row.mul_(5)
        return whole.square().sum()

    assert_trains_like_eager(Viewed(4, 4), step)


def test_a_retained_graph_runs_twice_and_a_freed_one_does_not():
    run, x = fatwood.compile(lambda x: x.sin().exp()), torch.randn(5, requires_grad=True)
    run(x)
    loss = run(x).sum()
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
