"""The backward pass reads the caller's tensors as eager's does, whatever has happened to them meanwhile."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fatwood
from fatwood import _pytorch
from fatwood._bridge.encoding import DTYPE_NUMBERS
from fatwood._run import host, saved_block
from fatwood._run.program import Program
from support import needs_gpu, needs_torch, on_each_front_end

pytestmark = needs_torch("2.5", "does not show what eager saves")


def sample(*shape):
    return torch.randn(shape, requires_grad=True)


def swapped_weight(compile, rows):
    layer, x = nn.Linear(3, 3), sample(rows, 3)
    scale = nn.Parameter(torch.randn(3))  # Eager saves this one itself, and a view of the other.
    run = compile(lambda x: layer(x) * scale)
    while True:
        old = layer.weight.data, scale.data
        layer.weight.data, scale.data = old[0].sign(), old[1].sign()
        y = run(x)
        layer.weight.data, scale.data = old
        yield grad(y.sum(), x)


def updated_codebook(compile, rows):
    codes, x = torch.randn(3, 3), sample(rows, 3)

    def step(x):
        codes.data.mul_(0.9).add_(x.detach()[:3], alpha=0.1)
        return F.linear(x, codes).square().sum()

    run = compile(step)
    while True:
        yield grad(run(x) + run(x * 2), x), codes.clone()


def buffer_that_copies_an_activation(compile, rows):
    last, x = torch.zeros(rows), sample(rows)

    def step(x):
        hidden = x.exp()
        last.copy_(hidden.detach())
        return hidden.sin().sum()

    run = compile(step)
    while True:
        yield grad(run(x) + run(x * 2), x), last.clone()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        scale.mul_(0.9).add_(x.mean(0))
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.scale * gradient, None


def buffer_on_a_context(compile, rows):
    scale, x = torch.ones(3), sample(rows, 3)
    run = compile(lambda x: Scaled.apply(x.sin(), scale).cos().sum())
    while True:
        yield grad(run(x) + run(x * 2), x), scale.clone()


def clamped_results(compile, rows):
    x = sample(rows, 2)
    run = compile(lambda x: (x.softmax(0), (x * 2).sigmoid().T.unsqueeze(0), x.sin()))
    while True:
        results = run(x)
        for result in results:
            result.data.clamp_(0.3, 0.6)
        yield grad(sum(result.log().sum() for result in results), x)


def overwritten_result_of_a_checkpoint(compile, rows):
    x = sample(rows)
    run = compile(lambda x: checkpoint(torch.sigmoid, x, use_reentrant=False))
    while True:
        yield grad(run(x).mul_(2).sum(), x)


def repeated_eigenvalues(compile, rows):
    x, run = torch.eye(rows, requires_grad=True), compile(lambda x: tuple(torch.linalg.eigh(x)))
    while True:
        yield grad(run(x)[0].sum(), x)


@on_each_front_end
@pytest.mark.filterwarnings("ignore:Fatwood runs")
@pytest.mark.parametrize(
    "program",
    [
        swapped_weight,
        updated_codebook,
        buffer_that_copies_an_activation,
        buffer_on_a_context,
        clamped_results,
        overwritten_result_of_a_checkpoint,
        repeated_eigenvalues,
    ],
)
def test_gradients_are_eagers(compile, program):
    found = []
    for wrap in (compile, lambda function: function):
        torch.manual_seed(0)
        steps = program(wrap, 4)
        found.append([next(steps) for _ in range(3)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert fatwood.stats().runs >= 4


@on_each_front_end
def test_a_write_to_a_saved_result_raises(compile):
    run, x = compile(lambda x: (x * 2).sigmoid()), sample(4)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(x).add_(1).sum().backward()
    assert fatwood.stats().runs >= 2


@on_each_front_end
def test_a_saved_result_is_not_allocated_as_a_saved_tensor(compile, monkeypatch):
    """On a GPU it would be a view of their block, which it would keep alive, and could not be written to."""
    saved = []

    def allocate_saved(_position, *layout):
        saved.append(host.new_tensor(*layout))
        return saved[-1]

    def launch(program, inputs):
        return program._run(inputs, 0, None, allocate_saved, program.first_saved)[0]

    monkeypatch.setattr(Program, "_launch", launch)
    weight = sample(8, 8)
    run = compile(lambda x: ((x @ weight).sin() @ weight).tanh())
    results = [run(sample(4, 8)) for _ in range(3)]
    assert saved
    assert {x.data_ptr() for x in results}.isdisjoint(x.data_ptr() for x in saved)


def test_a_run_writes_to_the_saved_tensors_that_are_ready_if_they_fit(monkeypatch):
    ready, asked = [], []

    def allocate_saved(position, *layout):
        asked.append(position)
        ready.extend([None] * (position + 1 - len(ready)))
        ready[position] = host.new_tensor(*layout)
        return ready[position]

    def launch(program, inputs):
        allocate = allocate_saved if program.first_saved >= 0 else None
        return program._run(inputs, 0, None, allocate, max(program.first_saved, 0), ready.copy())[0]

    monkeypatch.setattr(Program, "_launch", launch)
    weight, counts = (sample(8, 8) / 3).detach().requires_grad_(), []  # Sums then stay near 1.

    def function(x):
        return ((x @ weight).sin() @ weight).sin()

    run = fatwood.compile(function)
    for rows in (3, 4, 4, 4, 5):
        x = sample(rows, 8)
        torch.testing.assert_close(*(grad(f(x).sum(), (x, weight)) for f in (run, function)))
        counts.append(len(asked))
    assert 0 < counts[2] == counts[3] < counts[4]


@pytest.mark.parametrize("holder", ["none", "reference", "alias", "autograd", "hooks", "stream", "sizes"])
def test_a_block_of_saved_tensors_is_used_again_only_if_nothing_holds_it(holder, monkeypatch):
    monkeypatch.setattr(saved_block, "DEVICES", [torch.device("cpu")] * 2)  # It plays a GPU.
    monkeypatch.setattr(saved_block, "new_tensor", lambda sizes, *_: torch.empty(sizes))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(_pytorch, "current_stream_address", lambda _: 0)
    blocks, dtype = saved_block.SavedBlocks(), DTYPE_NUMBERS[torch.float32]

    def run(length=4):
        def as_the_extension_does(allocate, ready):
            fitting = [x for x in ready if len(x) == length]
            return fitting or [allocate(n, (length,), (1,), dtype, 1) for n in range(saved_block.FEWEST_KEPT)]

        return blocks.serve(as_the_extension_does)

    run()
    last = run()[-1]
    last.is_marked = True
    holds = {"reference": lambda x: x, "alias": torch.detach, "autograd": lambda x: x * sample(4)}
    _held = holds.get(holder, id)(last)
    del last
    monkeypatch.setattr(_pytorch, "current_stream_address", lambda _: int(holder == "stream"))
    with torch.autograd.graph.save_on_cpu() if holder == "hooks" else contextlib.nullcontext():
        again = run(5 if holder == "sizes" else 4)[-1]
    assert hasattr(again, "is_marked") == (holder == "none") and len(again) == 4 + (holder == "sizes")


@needs_gpu
@on_each_front_end
def test_calls_whose_backward_passes_wait_keep_their_saved_tensors(compile):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(70))).cuda()
    for layer in model:
        nn.init.orthogonal_(layer[0].weight, 1.2)
    run, weights = compile(model), list(model.parameters())
    for count in (1, 1, 1, 1, 1, 2, 1, 3, 1):
        inputs = torch.randn(count, 4, 8, device="cuda").unbind()
        actual, expected = (grad(sum(f(x.clone()).sum() for x in inputs), weights) for f in (run, model))
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
    assert fatwood.stats().runs >= 22
