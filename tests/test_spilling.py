"""A recording that runs out of a GPU's memory moves its tensors to the host, and goes on."""

import weakref
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy

import fatwood
from fatwood._capture.record import spilling
from fatwood._pytorch import storages
from support import gpu_limited_to, needs_gpu
from training import assert_trains_alike, batches, network, state_of

shortages = []


@torch.library.custom_op("spilling::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    if shortages and shortages.pop():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")
    return x.clone()


hungry.register_fake(torch.empty_like)
hungry.register_autograd(lambda _, gradient: hungry(gradient))


@pytest.fixture
def host(monkeypatch):
    """The CPU plays the GPU. This gives the blocks that play the host's memory, as far as they are alive."""
    blocks = []

    def on_the_host(length, _device):
        block = torch.empty(length, dtype=torch.uint8)
        blocks.append(weakref.ref(block.untyped_storage()))
        return block

    monkeypatch.setattr(spilling, "GPU", "cpu")
    monkeypatch.setattr(spilling, "FEWEST_BYTES", 64)
    monkeypatch.setattr(spilling, "on_the_host", on_the_host)
    monkeypatch.setattr(storages, "room_on", lambda _: 1 << 30)
    shortages.clear()
    alive = mock.Mock(side_effect=lambda: {block().data_ptr() for block in blocks if block() is not None})
    alive.ever = blocks
    return alive


def test_what_autograd_saves_stays_on_the_host_until_the_backward_pass(host):
    def program(compile):
        model = network(dropout=0.2)

        @compile
        def forward(x):
            hidden = model[:4](x).tanh()
            kept = x + 1
            row = kept[0]
            logits = model[4](hungry(hidden))
            row.zero_()  # They must still share their memory.
            return logits, kept

        for n, (x, labels) in enumerate(batches(3)):
            is_short = compile is fatwood.compile and n == 0
            shortages[:] = [is_short]
            logits, kept = forward(x)
            assert bool(host()) == is_short and kept.data_ptr() not in host()
            cross_entropy(logits, labels).backward()
            assert not host()
            yield logits, kept, [weight.grad.clone() for weight in model.parameters()]

    assert_trains_alike(program, fatwood.compile, runs=4)
    assert not fatwood.stats().uncompiled


@pytest.mark.parametrize("prints", [False, True])
def test_a_step_that_is_short_in_its_backward_pass_leaves_nothing_on_the_host(host, prints):
    def program(compile):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, labels):
            optimizer.zero_grad()
            cross_entropy(model[1:](hungry(model[0](x))), labels).backward()
            if prints:
                print(end="")
            optimizer.step()

        for n, batch in enumerate(batches(5)):
            shortages[:] = [compile is fatwood.compile and n < 2 - prints, False]
            step(*batch)
            assert not host()
            yield state_of(optimizer)

    assert_trains_alike(program, fatwood.compile)
    assert host.ever and (prints or not fatwood.stats().uncompiled)


def test_autograd_still_notices_a_write_to_what_has_moved(host):
    def forward(x):
        saved = x.exp()
        result = hungry(saved * 2)
        saved.add_(1)
        return result

    shortages.append(True)
    result = fatwood.compile(forward)(torch.randn(64, requires_grad=True))
    assert host()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_room_is_made_for_a_backward_pass_that_comes_later(host, monkeypatch):
    x = torch.randn(64, requires_grad=True)
    for room, is_spilled in ((4 * x.nbytes, False), (2 * x.nbytes, True)):
        monkeypatch.setattr(storages, "room_on", lambda _, room=room: room)
        result = fatwood.compile(lambda x: x.exp().sin())(x)
        assert bool(host()) == is_spilled
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x.exp().cos() * x.exp())


def test_a_later_backward_pass_with_no_room_reads_its_gradients_from_the_host(host, monkeypatch):
    monkeypatch.setattr(storages, "room_on", lambda _: 0)
    x, seen = torch.randn(64, requires_grad=True), []
    result = fatwood.compile(lambda x: x.exp().sin())(x)
    result.grad_fn.register_hook(lambda _, given: seen.append(given[0].data_ptr() in host()))
    result.backward(torch.ones(64))
    assert seen == [True] and not host()
    torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_everything_comes_back(host, mode):
    x = torch.randn(64)
    shortages.append(True)
    with mode():
        doubled, result = fatwood.compile(lambda x: (y := x * 2, hungry(x) + y))(x)
    assert host.ever and not host() and doubled.is_inference() == (mode is torch.inference_mode)
    torch.testing.assert_close((doubled, result), (2 * x, 3 * x))


def test_a_shortage_that_stays_is_raised(host):
    shortages.extend([True, True])
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fatwood.compile(lambda x: (x * 2, hungry(x)))(torch.randn(64))
    assert host.ever


@needs_gpu
@pytest.mark.parametrize("is_whole", [False, True])
def test_training_starts_in_memory_that_is_too_little_for_eager(is_whole):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.dropout(super().forward(x).sin().cos().tanh().exp().sin(), 0.1)

    def program(compile):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(Layer(256, 256) for _ in range(8))).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(1 << 15, 256, device="cuda")
        forward = model if is_whole else compile(model)

        def step(x):
            optimizer.zero_grad()
            loss = forward(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = compile(step) if is_whole else step
        return [step(x) for _ in range(5)], state_of(optimizer)

    expected = program(lambda function: function)
    with gpu_limited_to(torch.cuda.memory_allocated() + (1100 << 20)):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            program(lambda function: function)
        actual = program(fatwood.compile)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert fatwood.stats().runs >= 3 and not fatwood.stats().uncompiled


def test_the_first_call_of_a_step_that_takes_no_tensors_has_its_model_recorded():
    """Only a recording can move tensors to the host."""
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @fatwood.compile
    def step():
        model(x).sum().backward()
        optimizer.step()

    step()
    assert fatwood.stats().recordings >= 1
