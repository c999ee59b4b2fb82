"""`freeze=True`."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fatwood
from support import on_each_device, on_each_front_end


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 50)
        self.down, self.up = nn.Parameter(torch.randn(4, 40)), nn.Parameter(torch.randn(50, 4))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        weight = self.layer.weight + (self.up @ self.down).tanh()
        return nn.functional.linear(x, weight, self.layer.bias) * self.count, self.up * 2


def check(run, model, x):
    found = run(x)
    model.count -= 1
    torch.testing.assert_close(found, model(x), atol=1e-4, rtol=1e-4)
    found[1].zero_()  # A result is the caller's, though it depends on weights alone.


@on_each_device
@on_each_front_end
@torch.no_grad()
def test_modules_that_are_alike_keep_their_own_weights(compile, device):
    models = [Folding().to(device) for _ in range(2)]
    runs = [compile(model, freeze=True) for model in models]
    for rows in (7, 7, 7, 9, 1, 12, 12):
        for run, model in zip(runs, models, strict=True):
            check(run, model, torch.randn(rows, 40, device=device))
    assert fatwood.stats().runs > 4


@on_each_front_end
@torch.no_grad()
def test_weights_are_folded_once_and_again_when_they_are_loaded(compile):
    model, x = Folding(), torch.randn(7, 40)
    run = compile(model, freeze=True)
    for _ in range(3):
        check(run, model, x)
    model.load_state_dict(Folding().state_dict())
    check(run, model, x)
    model.down.data.zero_()
    with pytest.raises(AssertionError):
        check(run, model, x)


@on_each_front_end
def test_training_reads_its_weights_live(compile):
    model, x = nn.Linear(8, 8), torch.randn(7, 8)
    run = compile(model, freeze=True)
    for _ in range(3):
        run(x).sum().backward()
        model.weight.data.mul_(2)
        torch.testing.assert_close(run(x), model(x))


@torch.no_grad()
def test_folded_weights_do_not_keep_a_model_alive():
    run = fatwood.compile(lambda x, weight: x @ weight.exp(), freeze=True)
    weight = nn.Parameter(torch.randn(8, 8))
    for _ in range(3):
        run(torch.randn(5, 8), weight)
    watcher = weakref.ref(weight)
    del weight
    gc.collect()
    assert watcher() is None
