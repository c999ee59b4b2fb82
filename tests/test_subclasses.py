"""Subclasses of tensors under `fatwood.compile`: recorded through, or else refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fatwood
from support import on_each_device, replay

F = nn.functional


class Packed(nn.Parameter):
    """As diffusers keeps the weights of a GGUF file."""

    def __new__(cls, data, requires_grad=False):
        return torch.Tensor._make_subclass(cls, data, requires_grad)

    def as_tensor(self):
        return torch.Tensor._make_subclass(torch.Tensor, self, self.requires_grad)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return cls(result) if isinstance(result, torch.Tensor) else result


class Saturating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result.clamp(max=0.5) if func is torch.Tensor.mul else result


class Scaled(torch.Tensor):
    """As torchao keeps a quantized weight."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_function__(cls, func, _types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].codes.to(args[1].dtype)) * args[1].scale
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        plain = [x.codes * x.scale[:, None] if isinstance(x, cls) else x for x in args]
        return func(*plain, **(kwargs or {}))


def scaled(rows=3, dtype=torch.float32):
    return Scaled(torch.randint(-9, 9, (rows, 4), dtype=torch.int8), torch.rand(rows, dtype=dtype))


def assert_settles(function, width, *, trains, device="cpu", **closeness):
    """It needs two recordings for any number of rows, and no fallback."""
    run = fatwood.compile(function, strict=True, fallback=False)
    for rows in (2, 3, 5, 7):
        x = torch.randn(rows, width, device=device, requires_grad=trains)
        results = [run(x), function(x)]
        gradients = [torch.autograd.grad(y.sin().sum(), x) if trains else None for y in results]
        assert_close((results[0], gradients[0]), (results[1], gradients[1]), **closeness)
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 2 * (1 + trains))


@pytest.mark.parametrize("trains", [False, True])
def test_a_class_that_is_put_on_and_taken_off_is_followed(trains):
    weight = Packed(torch.randn(4))
    assert_settles(lambda x: x * (weight * 2).as_tensor(), 4, trains=trains)


@pytest.mark.parametrize("trains", [False, True])
def test_a_class_keeps_its_ways_in_a_rehearsal(trains):
    assert_settles(
        lambda x: torch.Tensor.as_subclass(x.as_subclass(Saturating).mul(2), torch.Tensor), 4, trains=trains
    )


def test_a_write_through_another_class_reaches_the_tensor():
    def function(x):
        y = x + 1
        Packed(y).as_tensor().mul_(2)
        return y

    assert_close(replay(function, x := torch.randn(4)), function(x))


def test_what_a_class_reads_unseen_is_refused():
    class Peeking(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, _types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {})) + args[0].tolist()[0]

    run = fatwood.compile(lambda x: x.neg())
    assert [run(torch.full((2,), n).as_subclass(Peeking)).tolist() for n in (1, 2, 3, 4)] == [[0, 0]] * 4


@pytest.mark.parametrize("trains", [False, True])
def test_a_wrapper_of_tensors_is_recorded_through(trains):
    weight = scaled()
    assert_settles(lambda x: F.linear(x, weight), 4, trains=trains)


def test_a_wrapper_is_read_live_and_its_looks_are_guarded():
    def function(x, weight):
        return F.linear(x.to(weight.dtype), weight) * weight.shape[0]

    run, x, weight = fatwood.compile(function, strict=True), torch.randn(2, 4), scaled()
    run(x, weight)
    weight.scale.mul_(2)
    wider = scaled(5)
    wider.codes, wider.scale = weight.codes, weight.scale
    for each in (weight, scaled(), wider, scaled(dtype=torch.float64)):
        assert_close(run(x, each), function(x, each))
    assert fatwood.stats().runs == 2


def test_a_wrapper_that_reaches_an_operator_runs_as_python():
    run, x, weight = fatwood.compile(lambda x, weight: x * weight), torch.randn(3, 4), scaled()
    for _ in range(3):
        weight.scale.mul_(2)
        assert_close(run(x, weight), x * weight)
    assert "has operators of its own" in next(iter(fatwood.stats().uncompiled))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.int32, torch.float32])
def test_bytes_are_viewed_as_wider_elements(device, dtype):
    every = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(torch.uint8).view(-1, 16)
    actual = replay(lambda x: x[:, 4:].view(dtype).double(), every)
    assert_close(actual, every[:, 4:].view(dtype).double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.sweep
@on_each_device
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_the_gguf_layers_of_diffusers_are_compiled(device, name):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    layer = GGUFLinear(256, 6, compute_dtype=torch.float32)
    codes = torch.randint(40, (6, 256 // block * size), dtype=torch.uint8, device=device)
    layer.weight = GGUFParameter(codes, quant_type=kind)
    scale = float(layer(torch.randn(9, 256, device=device)).std())
    assert_settles(lambda x: layer(x) / scale, 256, trains=True, device=device, rtol=0, atol=2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_the_layers_of_torchao_are_compiled(name):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU()).requires_grad_(False)
    quantization.quantize_(model, getattr(quantization, name)())
    twin = fatwood.compile(model, strict=True)
    for rows in (2, 3, 5, 7):
        assert_close(twin(x := torch.randn(rows, 64)), model(x))
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 2)


def test_a_result_keeps_its_class_and_its_attributes():
    class Tagged(torch.Tensor):
        pass

    def function(x):
        y = (x * 2).as_subclass(Tagged)
        y.unit = "metres"
        return y, y[1:] + 1, y[0]

    run = fatwood.compile(function, strict=True)
    for rows in (2, 2, 3, 4):
        found, expected = run(x := torch.randn(rows, 3)), function(x)
        assert [(type(y), vars(y), y.tolist()) for y in found] == [
            (Tagged, vars(y), y.tolist()) for y in expected
        ]
        assert found[0].data_ptr() == found[2].data_ptr()
    assert (fatwood.stats().recordings, fatwood.stats().runs) == (2, 2)
