"""Checkpoints and `memory_budget`: how much a forward pass saves, and that gradients stay eager's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fatwood
from support import compiled, on_each_device, on_each_front_end
from training import assert_trains_alike

ROWS, WIDTH, DEPTH = 256, 32, 4
ACTIVATION = 4 * ROWS * WIDTH  # In bytes.


def stack(device, depth=DEPTH):
    def block():
        layers = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU()
        return torch.nn.Sequential(*layers, torch.nn.Linear(4 * WIDTH, WIDTH))

    return torch.nn.ModuleList(block() for _ in range(depth)).to(device)


def loss_of(blocks, *, checkpoints=False):
    def residual(block, x):
        return x + block(x)

    def loss(x):
        for block in blocks:
            x = checkpoint(residual, block, x, use_reentrant=False) if checkpoints else residual(block, x)
        return x.square().mean()

    return loss


def saved_activations(function, blocks, x):
    """How many times the size of `x` a compiled call saves. Its gradients must be eager's."""
    weights, sizes = list(blocks.parameters()), {}
    expected = torch.autograd.grad(loss_of(blocks)(x), weights)

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    for hook in (lambda tensor: tensor, pack):
        runs = fatwood.stats().runs
        with torch.autograd.graph.saved_tensors_hooks(hook, lambda tensor: tensor):
            loss = function(x)
        torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, rtol=1e-3, atol=1e-5)
    assert fatwood.stats().runs == runs + 2
    return sum(size for at, size in sizes.items() if at not in [w.data_ptr() for w in weights]) / ACTIVATION


@on_each_device
@on_each_front_end
def test_a_checkpoint_saves_only_its_input(compile, device):
    blocks, x = stack(device), torch.randn(ROWS, WIDTH, device=device)
    assert saved_activations(compile(loss_of(blocks, checkpoints=True)), blocks, x) < DEPTH + 2


@on_each_device
@pytest.mark.parametrize("compile", [compiled, fatwood.compile], ids=["backend", "capture"])
def test_a_budget_is_kept(compile, device):
    blocks, x = stack(device), torch.randn(ROWS, WIDTH, device=device)
    usual = saved_activations(compile(loss_of(blocks)), blocks, x)
    fatwood.reset()
    assert DEPTH <= saved_activations(compile(loss_of(blocks), memory_budget=0.5), blocks, x) <= usual / 2


def test_a_budget_shrinks_the_workspace_of_a_whole_step(capfd, monkeypatch):
    def program(compile):
        blocks, x = stack("cpu", 12), torch.randn(8 * ROWS, WIDTH)
        step = compile(lambda x: (blocks.zero_grad(), loss_of(blocks)(x).backward()))
        for _ in range(3):
            step(x)
        yield [weight.grad for weight in blocks.parameters()]

    monkeypatch.setenv("FATWOOD_DUMP", "1")
    workspaces = []
    for budget in (1, 0.4):
        assert_trains_alike(program, lambda step, budget=budget: fatwood.compile(step, memory_budget=budget))
        workspaces.append(int(capfd.readouterr().err.rpartition("workspace: ")[2].split()[0]))
    assert workspaces[1] < 0.75 * workspaces[0]


@pytest.mark.parametrize("budget", [-0.1, 2, "half", True, float("nan")])
def test_a_budget_must_be_a_share(budget):
    with pytest.raises(ValueError, match="from 0 to 1"):
        fatwood.compile(torch.sin, memory_budget=budget)
