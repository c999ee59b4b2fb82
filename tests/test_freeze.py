"""`freeze=True`."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fatwood
from fatwood._run import frozen
from support import compiled, needs_gpu, on_each_device, on_each_front_end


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


def swap(first, second):
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


SMALL_CHANGES = [
    lambda data: data[0, 0].add_(1),
    lambda data: data[-1, -1].add_(1),
    lambda data: data[517, 333].add_(1),
    lambda data: data[7, 8:10].neg_(),
    lambda data: swap(data[3], data[900]),
    lambda data: swap(data[:, 1], data[:, 2]),
]
LAYOUTS = {"rows": lambda w: w, "columns": lambda w: w.T, "gaps": lambda w: w[:, ::2]}


@on_each_device
@on_each_front_end
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, layout) for layout in LAYOUTS]
    + [(dtype, "rows") for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.int64)],
    ids=str,
)
@torch.no_grad()
def test_any_uncounted_write_to_a_large_weight_shows_at_the_next_call(compile, device, dtype, layout, folds):
    values = torch.randint(1, 100, (1031, 1023), device=device).to(dtype)
    weight = nn.Parameter(LAYOUTS[layout](values), requires_grad=False)
    x = torch.ones_like(weight)
    run = compile(lambda x: x + weight * 2, freeze=True)
    for _ in range(4):
        run(x)
    for count, change in enumerate(SMALL_CHANGES, 2):
        change(weight.data)
        assert torch.equal(run(x), x + weight * 2)
        assert folds.call_count == count


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, torch.int32), (torch.float64, torch.int64)], ids=str
)
@torch.no_grad()
def test_flipping_the_same_bit_of_two_elements_shows(device, dtype, bits, folds):
    weight = nn.Parameter(torch.zeros(64, dtype=dtype, device=device))
    x = torch.ones_like(weight)
    run = fatwood.compile(lambda x: x + weight.abs(), freeze=True)
    for _ in range(4):
        run(x)
    for bit in range(8 * dtype.itemsize):
        weight.data.view(bits)[:2] ^= torch.ones((), dtype=bits) << bit
        run(x)
        assert folds.call_count == 2 + bit


@on_each_device
@torch.no_grad()
def test_the_checksums_of_many_weights_share_their_kernels(device, folds):
    weights = [nn.Parameter(torch.randn(400, 400, device=device) / 20) for _ in range(40)]

    def function(x):
        for weight in weights:
            x = x @ weight.sin()
        return x

    run, x, kernels = (
        fatwood.compile(function, freeze=True),
        weights[0].detach().clone(),
        fatwood.stats().kernels,
    )
    for _ in range(4):
        run(x)
    assert fatwood.stats().kernels - kernels < 15
    for count, position in enumerate([0, 17, 39], 2):
        weights[position].data[5, 5] += 1
        run(x)
        assert folds.call_count == count


@on_each_front_end
@torch.no_grad()
def test_a_merged_weight_is_kept_and_a_larger_value_is_not(compile, folds):
    weight, up, down = (nn.Parameter(torch.randn(shape)) for shape in [(64, 64), (64, 2), (2, 64)])
    x = torch.randn(7, 64)
    for function, elements in [
        (lambda x: x @ (weight + 2 * (up @ down)), [64 * 64]),
        (lambda x: x @ (up.tanh() @ down), [64 * 2]),
        (lambda x: (x @ (weight + (product := up @ down)), product[:7].double() * x), [64 * 64]),
    ]:
        run = compile(function, freeze=True)
        for _ in range(4):
            torch.testing.assert_close(run(x), function(x), atol=1e-4, rtol=1e-4)
        assert [value.numel() for value in folds.call_args.args[0]] == elements


@on_each_front_end
@torch.no_grad()
def test_a_weight_that_slides_along_a_buffer_leaves_no_values_behind(compile, folds):
    buffer, x = torch.randn(200), torch.randn(100)
    run, watchers = compile(lambda weight, x: weight.sin() * x, freeze=True), []
    for start in range(20):
        weight = nn.Parameter(buffer[start : start + 100])
        torch.testing.assert_close(run(weight, x), weight.sin() * x)
        watchers += [weakref.ref(call.args[0][0]) for call in folds.call_args_list]
        folds.reset_mock()
    gc.collect()
    assert len(watchers) > 15
    assert sum(watcher() is not None for watcher in watchers) == 1


@on_each_front_end
@torch.no_grad()
def test_weights_are_folded_again_when_denormals_are_flushed(compile):
    weight, x = nn.Parameter(torch.full((2,), 1e-30)), torch.ones(2)
    run = compile(lambda x: (weight * 1e-10 > 0) * x, freeze=True)
    for _ in range(3):
        assert run(x).tolist() == [1, 1]
    assert torch.set_flush_denormal(True)
    try:
        assert run(x).tolist() == [0, 0]
    finally:
        torch.set_flush_denormal(False)
    assert fatwood.stats().runs >= 3


@needs_gpu
@torch.no_grad()
def test_a_users_cuda_graph_follows_the_weights():
    weight, x = nn.Parameter(torch.randn(40, 50, device="cuda")), torch.randn(7, 40, device="cuda")
    run = compiled(lambda x: x @ weight.tanh(), freeze=True)
    for _ in range(3):
        run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(x)
    weight.neg_()
    graph.replay()
    torch.testing.assert_close(result, x @ weight.tanh(), atol=1e-4, rtol=1e-4)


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
