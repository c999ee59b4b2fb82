"""`freeze=True`."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fatwood
from fatwood._run import frozen
from support import on_each_device, on_each_front_end


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 50)
        self.down, self.up = nn.Parameter(torch.randn(4, 40)), nn.Parameter(torch.randn(50, 4))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        weight = self.layer.weight + (self.up @ self.down.tanh()).tanh()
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


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


CHANGES = [
    lambda weight: weight.mul_(2),
    fused_step,
    lambda weight: weight.data.neg_(),
    lambda weight: weight.data[2, 3:4].add_(1),
    lambda weight: weight.data.copy_(weight.flip(0)),
    lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    lambda weight: weight.detach().numpy().fill(0.25) if weight.is_cpu else weight.zero_(),
]
if torch.__version__ >= "2.8":  # Earlier, Dynamo holds a weak reference that forbids it.
    CHANGES.append(lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(torch.randn_like(weight))))


@pytest.fixture
def folds():
    with mock.patch.object(frozen, "_Folded", wraps=frozen._Folded) as folded:
        yield folded


@on_each_device
@on_each_front_end
@torch.no_grad()
def test_weights_are_folded_once_and_again_after_any_write(compile, device, folds):
    model, x = Folding().to(device), torch.randn(7, 40, device=device)
    run = compile(model, freeze=True)
    for _ in range(4):
        check(run, model, x)
    for count, change in enumerate(CHANGES, 1):
        assert folds.call_count == count
        change(model.down)
        for _ in range(2):
            check(run, model, x)


@on_each_device
@on_each_front_end
@torch.inference_mode()
def test_weights_that_have_no_version_are_folded_again(compile, device):
    model, x = nn.Linear(40, 50).to(device), torch.randn(7, 40, device=device)
    run = compile(lambda x: x @ model.weight.tanh().T, freeze=True)
    for _ in range(4):
        torch.testing.assert_close(run(x), x @ model.weight.tanh().T, atol=1e-4, rtol=1e-4)
        model.load_state_dict(nn.Linear(40, 50).state_dict())
    assert fatwood.stats().runs >= 3


def test_a_large_weight_is_read_a_part_at_a_time():
    weights = [torch.ones(3), torch.randn(1031, 1023)]
    flat = weights[1].view(-1)

    def answers_after(change):
        sample = frozen.HostSample(weights)
        change()
        return [sample.has_changed() for _ in range(251)]

    assert not any(answers_after(lambda: None))
    assert all(answers_after(weights[0][2].neg_))
    for start in (0, 5, 123457, len(flat) - 4096):
        assert all(answers_after(flat[start : start + 4096].neg_))
        assert 0 < sum(answers_after(flat[start + 4095].neg_)) < 3


@on_each_device
def test_a_sample_for_a_gpu_sees_a_small_weight_whole_and_a_large_one_thinly(device):
    small, large = torch.randn(9, 100, device=device), torch.randn(512, 512, device=device)
    for change in (small[4, 5].neg_, lambda: large[7:9].mul_(1.5)):
        sample = frozen.DeviceSample([small, large])
        assert not sample.has_changed()
        change()
        assert sample.has_changed()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_a_sample_for_a_gpu_comes_to_every_element(device, dtype, monkeypatch):
    monkeypatch.setattr(frozen, "GPU_PIECE_BYTES", 2**16 * dtype.itemsize)
    weights = [torch.ones(count, dtype=dtype, device=device) for count in (3, 0, 2**17 + 5)]
    for index in (1, 2**16 + 2, 2**17 + 4):
        sample = frozen.DeviceSample(weights)
        assert not any(sample.has_changed() for _ in range(7))
        weights[2][index] = 2
        assert any(sample.has_changed() for _ in range(5))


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
    watcher = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert watcher() is None
