"""Fatwood's own convolution, against float64."""

import copy

import pytest
import torch
from torch import nn

import fatwood
from convolutions import LAYERS
from support import compiled, needs_gpu, on_each_device, relative_error, steps_of


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_with_its_activation_at_changing_sizes(name, freeze, layout):
    model = nn.Sequential(LAYERS[name](), nn.ReLU()).to(memory_format=layout)
    exact, run = copy.deepcopy(model).double(), compiled(model, freeze=freeze)
    for shape in [(2, 48, 20, 23), (3, 48, 9, 8), (5, 48, 11, 17)]:
        x = torch.randn(shape).contiguous(memory_format=layout)
        assert relative_error(run(x), exact(x.double())) < 2e-6
    assert fatwood.stats().runs == 3
    assert not fatwood.stats().library_calls | fatwood.stats().fallbacks


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_at_changing_sizes(name):
    model = nn.Sequential(LAYERS[name](), nn.Tanh())
    exact, run = copy.deepcopy(model).double(), compiled(model, fallback=False)
    for shape in [(2, 48, 20, 23), (3, 48, 9, 8)]:
        x = torch.randn(shape, requires_grad=True)
        found = torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])
        expected = torch.autograd.grad(exact(x.double()).square().sum(), [x, *exact.parameters()])
        assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@torch.no_grad()
def test_a_value_that_is_not_finite_spreads_as_in_eager(bad):
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 30, 30)
    x[1, 5, 7, 8] = bad
    torch.testing.assert_close(compiled(model)(x), model(x), equal_nan=True)


@on_each_device
@pytest.mark.parametrize("channels", [3, 24])
@pytest.mark.parametrize("patch", [(4,), (16, 16), (2, 3), (2, 4, 3)])
@torch.no_grad()
def test_patches_that_do_not_overlap(patch, channels, device):
    dtype, bound = (torch.float32, 2e-6) if device == "cpu" else (torch.bfloat16, 4e-3)
    layer = getattr(nn, f"Conv{len(patch)}d")(channels, 40, patch, patch, device=device, dtype=dtype)
    exact, run = copy.deepcopy(layer).double(), compiled(layer)
    for count in (2, 3, 5):
        x = torch.randn(count, channels, *[count * side + 1 for side in patch], device=device, dtype=dtype)
        assert relative_error(run(x), exact(x.double())) < bound
    assert device == "cpu" or not fatwood.stats().library_calls


@needs_gpu
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize(
    ("pixels", "window"),
    [
        ((5,), {"kernel_size": 4}),
        ((6,), {"kernel_size": 3, "padding": 2, "bias": False}),
        ((4, 7), {"kernel_size": (2, 3), "padding": (0, 1), "stride": 2, "dilation": (1, 2)}),
    ],
)
@torch.no_grad()
def test_a_few_windows_of_each_channel_by_itself_need_no_library(pixels, window, dtype, bound):
    layer = getattr(nn, f"Conv{len(pixels)}d")(70, 70, groups=70, **window, device="cuda", dtype=dtype)
    exact, run = copy.deepcopy(layer).double(), compiled(layer)
    for count in (1, 3, 5):
        x = torch.randn(count, 70, *pixels, device="cuda", dtype=dtype)
        assert relative_error(run(x), exact(x.double())) < bound
    assert fatwood.stats().runs == 3
    assert not fatwood.stats().library_calls | fatwood.stats().fallbacks


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (7, 1), (6, 2)])
def test_the_gradients_of_single_pixels_with_a_stride(channels, groups):
    """oneDNN would corrupt the heap if it were given these channels last."""
    layer, x = nn.Conv2d(channels, 48, 1, stride=2, groups=groups), torch.randn(2, channels, 64, 64)
    exact, run = copy.deepcopy(layer).double(), compiled(layer)
    expected = torch.autograd.grad(exact(x.double()).square().sum(), exact.parameters())
    for _ in range(30):
        found = torch.autograd.grad(run(x).square().sum(), layer.parameters())
        assert max(map(relative_error, found, expected)) < 1e-5


REARRANGED = {
    "transposed": lambda: nn.ConvTranspose2d(8, 6, 4, stride=2, padding=1),
    "transposed, cut unevenly": lambda: nn.ConvTranspose2d(8, 6, (6, 2), (3, 2), (4, 0), (2, 1), groups=2),
    "transposed and dilated": lambda: nn.ConvTranspose2d(8, 5, 3, padding=1, dilation=2),
    "a transposed line": lambda: nn.ConvTranspose1d(8, 3, 16, stride=8, padding=4),
    "a volume": lambda: nn.Conv3d(8, 6, (3, 2, 3), stride=(2, 1, 2), padding=(2, 0, 1), dilation=(2, 1, 1)),
    "a volume in groups": lambda: nn.Conv3d(8, 16, 3, padding=1, groups=4),
    "a transposed volume": lambda: nn.ConvTranspose3d(8, 4, (4, 2, 3), (2, 2, 1), (1, 0, 1)),
}


@on_each_device
@pytest.mark.parametrize("name", REARRANGED)
def test_any_convolution_goes_through_the_routine_for_planes(name, device):
    layer = REARRANGED[name]().to(device)
    exact, run = copy.deepcopy(layer).double(), compiled(layer, fallback=False, dynamic=True)
    for count in (2, 3):
        x = torch.randn(count, 8, *[count + 3 + n for n in range(layer.weight.dim() - 2)], device=device)
        results = [model(x.requires_grad_().to(next(model.parameters()).dtype)) for model in (run, exact)]
        found = torch.autograd.grad(results[0].square().sum(), [x, *layer.parameters()])
        expected = torch.autograd.grad(results[1].square().sum(), [x, *exact.parameters()])
        assert max(map(relative_error, [results[0], *found], [results[1], *expected])) < 1e-5
    with torch.no_grad():
        steps = [step.name for step in steps_of(layer, x.detach(), fallback=False)]
    assert any(step.startswith("fw_convolve") for step in steps) == (device == "cpu")
