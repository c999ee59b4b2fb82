"""Random operators give eager's numbers, and leave the generator as eager does."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fatwood
from fatwood._pytorch import generators
from support import compiled, needs_gpu, on_each_device, on_each_front_end


def assert_draws_as_eager(run, function, *inputs, calls=3, **closeness):
    outcomes = []
    for each in (function, run):
        torch.manual_seed(2**63 + 5)
        outcomes.append([[each(*inputs) for _ in range(calls)], torch.rand(4, device=inputs[0].device)])
    assert fatwood.stats().runs >= calls - 1
    assert_close(outcomes[1], outcomes[0], **closeness)


def generated_on_a_gpu(x):
    return (
        torch.rand_like(x),
        torch.rand(3, 5, device=x.device),
        torch.empty_like(x).uniform_(-0.3, 7),
        torch.randint(-5, 1000, x.shape, device=x.device),
        torch.randint_like(x, 9, dtype=torch.int32),
        torch.empty_like(x).bernoulli_(0.2),
        F.dropout(x, 0.3),
    )


def normal(x):
    return torch.randn_like(x), torch.empty_like(x).normal_(2, 0.5)


def mixed(x):
    return (
        F.dropout(x, 0.3),
        torch.empty_like(x).exponential_(),
        F.dropout(x.t(), 0.6),
        torch.rand_like(x, dtype=torch.float64),
        F.dropout(x[1:, 1:], 0.1),
        torch.randperm(9, device=x.device),
        torch.empty_like(x.t()).bernoulli_(0.9).sum(),
        torch.randint(2**40, (3,), device=x.device),
    )


def drawn_by_aten():
    return set(fatwood.stats().library_calls) | set(fatwood.stats().fallbacks)


@needs_gpu
@on_each_front_end
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 70_001])
def test_a_gpus_kernels_generate_them(rows, dtype, compile):
    x = torch.ones(rows, 40, dtype=dtype, device="cuda")
    assert_draws_as_eager(compile(generated_on_a_gpu), generated_on_a_gpu, x, calls=6, rtol=0, atol=0)
    # ATen's sine and cosine are the hardware's rough ones.
    assert_draws_as_eager(compile(normal), normal, x, rtol=2 * torch.finfo(dtype).eps, atol=2e-5)
    assert not drawn_by_aten()


@on_each_front_end
@on_each_device
def test_generated_draws_and_atens_take_turns(device, compile):
    assert_draws_as_eager(compile(mixed), mixed, torch.randn(101, 64, device=device))


@on_each_front_end
@on_each_device
def test_dropout_fuses_and_trains_at_changing_sizes(device, compile):
    def block(x):
        return F.dropout(x.sin(), 0.25) + F.dropout(x, 0.5) * x

    def gradient_of(function):
        return lambda x: torch.autograd.grad(function(x).square().sum(), x)

    run = gradient_of(compile(block))
    for rows in (7, 300, 11, 513):
        assert_draws_as_eager(
            run, gradient_of(block), torch.randn(rows, 32, device=device, requires_grad=True)
        )
    assert not drawn_by_aten() or generators.facts_of(torch.device(device)) == generators.UNKNOWN


@on_each_front_end
@on_each_device
def test_a_checkpoint_draws_its_mask_again(device, compile):
    def block(x):
        return F.dropout(checkpoint(lambda x: F.dropout(x.sin(), 0.25).exp(), x, use_reentrant=False))

    def gradient_of(function):
        return lambda x: torch.autograd.grad(function(x).square().sum(), x)

    x = torch.randn(7, 32, device=device, requires_grad=True)
    assert_draws_as_eager(gradient_of(compile(block)), gradient_of(block), x)


@needs_gpu
def test_the_callers_graph_draws_what_eager_would():
    x, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    run = compiled(generated_on_a_gpu)
    run(x), run(x)
    with torch.cuda.graph(graph):
        results = run(x)
    assert_draws_as_eager(lambda _: graph.replay() or [y.clone() for y in results], generated_on_a_gpu, x)


@pytest.mark.parametrize("earlier", [0, 1, 623, 624])
def test_the_twister_is_pytorchs(earlier):
    theirs, ours = torch.Generator().manual_seed(7), torch.Generator().manual_seed(7)
    for generator in (theirs, ours):
        torch.rand(earlier, generator=generator)
    for count in (1, 311, 312, 5000):
        state, bits = ours.get_state(), torch.empty(count, dtype=torch.int64)
        assert fatwood._core.twist(state, bits)
        ours.set_state(state)
        assert torch.equal(bits, torch.empty_like(bits).random_(-(2**63), None, generator=theirs))


@pytest.mark.parametrize("train", [False, True, None])
def test_a_replay_of_dropout_draws_only_if_eager_does(train):
    def function(x):
        return torch.native_dropout(x, 0.5, train)[0] + torch.rand_like(x)

    def results_of(run):
        torch.manual_seed(0)
        return [run(torch.ones(64)) for _ in range(3)], torch.rand(2)

    torch.testing.assert_close(results_of(fatwood.compile(function, strict=True)), results_of(function))
    assert fatwood.stats().runs == 2
