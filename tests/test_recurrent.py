"""LSTM, GRU and RNN: one plan for any length, forward, backward and exported."""

import copy
import functools

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import fatwood
from support import CALLS_BEFORE_A_GRAPH, mostly_swept, needs_gpu, on_each_device, relative_error

LAYERS = {
    "lstm": functools.partial(nn.LSTM, 5, 7),
    "gru": functools.partial(nn.GRU, 5, 7, bidirectional=True, batch_first=True),
    "tanh": functools.partial(nn.RNN, 5, 7, bias=False),
    "relu": functools.partial(nn.RNN, 5, 7, nonlinearity="relu"),
    "deep": functools.partial(nn.LSTM, 5, 7, num_layers=2, bidirectional=True, batch_first=True),
}


@pytest.fixture(autouse=True)
def _exact_reference():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def flat(result):
    output, state = result
    return [output, *state] if isinstance(state, tuple) else [output, state]


def state_for(layer, x):
    shape = layer.num_layers * (1 + layer.bidirectional), x.shape[not layer.batch_first], layer.hidden_size
    parts = [x.new_empty(shape).normal_().requires_grad_(x.requires_grad) for _ in range(2)]
    return tuple(parts) if isinstance(layer, nn.LSTM) else parts[0]


def with_gradients(layer, x, state):
    results = flat(layer(x, state))
    if not torch.is_grad_enabled():
        return results
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, [*flat((x, state)), *layer.parameters()])]


def compare(layer, twin, *sizes):
    x = torch.randn(*sizes, layer.input_size, device=layer.weight_hh_l0.device, requires_grad=True)
    state = state_for(layer, x)
    actual = with_gradients(twin, x, state)
    wide = tree_map(lambda t: t.detach().cpu().double().requires_grad_(), (x, state))
    exact = with_gradients(copy.deepcopy(layer).cpu().double(), *wide)
    assert_close([t.cpu().double() for t in actual], exact, rtol=1e-4, atol=1e-4)
    assert_close(actual[0], layer(x, state)[0], rtol=1e-4, atol=1e-5, check_stride=min(sizes) > 1)


@on_each_device
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", mostly_swept(LAYERS, "lstm"))
def test_any_length_and_batch_has_one_plan(device, name, trains):
    layer = LAYERS[name]().to(device)
    twin = fatwood.compile(layer, strict=True, fallback=False)
    with torch.set_grad_enabled(trains):
        for sizes in ((3, 2), (4, 5), (9, 2), (2, 11), (30, 17)):
            compare(layer, twin, *sizes)
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 3 * (1 + trains))


@on_each_device
@pytest.mark.parametrize(
    ("name", "length", "batch", "units"),
    [
        ("GRU", 2, 20, 70),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in (("LSTM", 3, 1, 200), ("RNN", 3, 200, 130), ("LSTM", 1, 3, 1), ("GRU", 2, 50, 400))
        ),
    ],
)
def test_the_work_is_shared_out_at_any_size(device, name, length, batch, units):
    layer = getattr(nn, name)(3, units).to(device)
    twin = fatwood.compile(layer, strict=True, fallback=False)
    for _ in range(2):
        compare(layer, twin, length, batch)
    assert fatwood.stats().runs == 2


@on_each_device
@pytest.mark.parametrize("name", ["lstm", "relu"])
def test_extreme_inputs_give_what_eager_gives(device, name):
    layer = LAYERS[name]().to(device).requires_grad_(False)
    twin = fatwood.compile(layer, strict=True, fallback=False)
    x = torch.randn(3, 4, 5, device=device) * torch.tensor([[1e-6], [1e3], [1], [1]], device=device)
    x[1, 2, 0] = torch.nan
    twin(x)
    assert_close(
        twin(x), copy.deepcopy(layer).cpu()(x.cpu()), equal_nan=True, check_device=False, rtol=1e-4, atol=1e-5
    )


@on_each_device
def test_a_half_type_is_as_near_as_eager(device):
    layer, x = LAYERS["lstm"]().to(device, torch.bfloat16), torch.randn(20, 3, 5, device=device).bfloat16()
    twin = fatwood.compile(layer, strict=True, fallback=False)
    with torch.no_grad():
        twin(x)
        actual, exact = twin(x)[0], copy.deepcopy(layer).double()(x.double())[0]
        assert actual.dtype is torch.bfloat16
        assert relative_error(actual, exact) < 1.5 * relative_error(layer(x)[0], exact)


def test_dropout_between_layers_draws_what_eager_draws():
    layer, x = nn.GRU(5, 7, num_layers=2, dropout=0.5).requires_grad_(False), torch.randn(4, 3, 5)
    twin = fatwood.compile(layer, strict=True)
    results = []
    for function in (layer, twin, twin):
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(results[1:], results[:1] * 2)
    assert fatwood.stats().runs == 1


def test_a_second_derivative_is_eagers():
    layer, x = LAYERS["lstm"](), torch.randn(4, 3, 5, requires_grad=True)
    twin = fatwood.compile(layer)

    def penalty(function):
        (slope,) = torch.autograd.grad(function(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    twin(x)
    for _ in range(2):
        assert_close(penalty(twin), penalty(layer))


@pytest.mark.sweep
def test_the_layers_that_are_left_to_pytorch_are_right():
    x = torch.randn(4, 3, 5)
    packed = nn.utils.rnn.pack_padded_sequence(x, [4, 2, 1])
    for layer, given in ((nn.GRU(5, 7).double(), x.double()), (nn.GRU(5, 7), packed)):
        twin = fatwood.compile(layer.requires_grad_(False))
        assert_close([twin(given)[1], twin(given)[1]], [layer(given)[1]] * 2)


@pytest.mark.sweep
@on_each_device
def test_a_whole_training_step_has_one_plan(device):
    layers = [LAYERS["lstm"]().to(device)]
    layers.append(copy.deepcopy(layers[0]))
    layers[1].flatten_parameters()

    def step(layer, optimizer, x):
        optimizer.zero_grad()
        layer(x)[0].square().mean().backward()
        optimizer.step()

    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.5) for layer in layers]
    run, x = fatwood.compile(step, strict=True, fallback=False), torch.randn(6, 3, 5, device=device)
    for _ in range(4):
        run(layers[0], optimizers[0], x)
        step(layers[1], optimizers[1], x)
    assert_close(layers[0].state_dict(), layers[1].state_dict())
    assert fatwood.stats().runs >= 2


@needs_gpu
def test_the_loop_is_replayed_from_a_cuda_graph():
    layer = LAYERS["deep"]().cuda()
    twin = fatwood.compile(layer, strict=True)
    for _ in range(2 * CALLS_BEFORE_A_GRAPH):
        compare(layer, twin, 4, 12)
    assert fatwood.stats().cuda_graph_runs


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(LAYERS, "lstm"))
def test_an_exported_layer_takes_any_length(device, name, tmp_path):
    layer = LAYERS[name]().requires_grad_(False)
    sizes = [{0: torch.export.Dim("first"), 1: torch.export.Dim("second")}]
    fatwood.export(layer, (torch.randn(4, 3, 5),), tmp_path / "layer.fw", dynamic_shapes=sizes)
    run = fatwood.load(tmp_path / "layer.fw", device=device)
    for x in (torch.randn(1, 1, 5), torch.randn(13, 10, 5)):
        assert_close([torch.from_numpy(result) for result in run(x.numpy())], flat(layer(x)))


@pytest.mark.sweep
def test_a_program_that_pytorch_has_exported_has_the_loop_too(tmp_path):
    layer, x = LAYERS["lstm"]().requires_grad_(False), torch.randn(4, 3, 5)
    fatwood.export(torch.export.export(layer, (x,)), None, tmp_path / "layer.fw")
    assert_close(torch.from_numpy(fatwood.load(tmp_path / "layer.fw")(x.numpy())[0]), layer(x)[0])


@pytest.mark.parametrize("name", mostly_swept(LAYERS, "gru", "lstm"))
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_layer_in_a_checkpoint(name, is_inside):
    layer, x = LAYERS[name](), torch.randn(3, 2, 5, requires_grad=True)
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    inside, compiled = fatwood.compile(lambda x: checkpoint(layer, x)), fatwood.compile(layer)
    for _ in range(2):
        result = inside(x) if is_inside else checkpoint(compiled, x)
        assert_close(torch.autograd.grad(result[0].sum(), x), torch.autograd.grad(layer(x)[0].sum(), x))
    assert fatwood.stats().runs or isinstance(layer, nn.LSTM)
