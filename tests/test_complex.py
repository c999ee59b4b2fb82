"""Complex arithmetic as pairs of reals, and Fourier transforms as matmuls or steps of the library."""

import platform

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fatwood
from support import assert_matches_eager, compiled, mostly_swept, on_each_device, on_each_front_end, replay

real, complex_of = torch.view_as_real, torch.view_as_complex


def rotate(x, table):
    return (
        real(complex_of(x.float().unflatten(-1, (-1, 2))) * table[: x.shape[0], None]).flatten(-2).type_as(x)
    )


def table_on(device):
    return torch.polar(torch.ones(32, 4, device=device), torch.randn(32, 4, device=device))


def with_gradients(function, *inputs):
    result = function(*inputs)
    tangent = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
    tangent = tangent * (1 + 2j) if result.is_complex() else tangent
    return result, torch.autograd.grad(
        result, [x for x in inputs if x.requires_grad], tangent.to(result.dtype)
    )


@on_each_device
@on_each_front_end
def test_a_rotary_embedding_is_compiled_whole_at_any_length(device, compile):
    run, table = compile(rotate, fallback=False), table_on(device)
    for length in (5, 7, 9, 16):
        x = torch.randn(length, 3, 8, device=device, requires_grad=True)
        table *= 1j
        assert_close(with_gradients(run, x, table), with_gradients(rotate, x, table))
    assert fatwood.stats().runs >= 4
    assert (fatwood.stats().graphs <= 4, fatwood.stats().uncompiled) == (True, {})


FORMULAS = {
    "arithmetic": lambda z, w: (z * w - 2j) / (w.conj() + 3) + torch.add(1 - z, w, alpha=0.5j),
    "numbers": lambda z, w: torch.exp(1j * z.real) * (1 + 2j) + w / (2 - 1j) + w.sum() * 2j,
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()) + torch.complex(w.imag, z.real),
    "functions": lambda z, w: z.exp() * w.reciprocal() - z.square() + torch.conj_physical(-w),
    "with reals": lambda z, w: z.real * w + z.imag.double() - (w / 2).to(torch.complex128),
    "joining": lambda z, w: torch.cat([z, w.real[None], torch.stack([w, w.conj()])]).flip(0).roll(1, 1),
    "sums": lambda z, w: z.sum(0) * z.mean() + z.mean(-1, keepdim=True) + w.repeat(3, 1),
    "picking": lambda z, w: (
        z[torch.arange(2, device=z.device)][1, 1:] * w.index_select(0, w.real.argmax())[0]
    ),
    "choosing": lambda z, w: nn.functional.pad(
        torch.where(z.real > 0, z, w).masked_fill(w.imag > 0, 1j), (1, 0)
    ),
    "writing": lambda z, w: z.clone().mul_(w).t()[1:].add_(1j) + torch.zeros_like(w[1:, None]).copy_(w[0]),
}


@on_each_device
@pytest.mark.parametrize("name", mostly_swept(FORMULAS, "arithmetic", "numbers", "polar", "joining"))
def test_results_and_gradients_are_eagers(device, name):
    run = fatwood.compile(FORMULAS[name], strict=True, fallback=False)
    for _ in range(2):
        z = torch.randn(4, 3, dtype=torch.complex64, device=device).t().requires_grad_()
        w = torch.randn(4, dtype=torch.complex64, device=device, requires_grad=True)
        expected = with_gradients(FORMULAS[name], z, w)
        assert_close(actual := with_gradients(run, z, w), expected, rtol=1e-5, atol=1e-5)
    assert actual[0].stride() == expected[0].stride()
    assert fatwood.stats().runs == 2


@pytest.mark.parametrize("name", mostly_swept(FORMULAS))
def test_the_backend_has_them_too(name):
    inputs = torch.randn(3, 4, dtype=torch.complex128), torch.randn(4, dtype=torch.complex128)
    assert_matches_eager(FORMULAS[name], *inputs)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 takes pairs apart with shuffles")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_of_long_rows_is_one_kernel_at_any_size(dtype):
    x = torch.randn(32, 16, 128).to(dtype)
    table = torch.polar(torch.ones(32, 64), torch.randn(32, 64))
    run = fatwood.compile(lambda x, table: rotate(x, complex_of(table)), strict=True)
    for _ in range(2):
        assert_close(run(x, real(table)), rotate(x, table))
    assert (fatwood.stats().runs, fatwood.stats().kernels, fatwood.stats().library_calls) == (1, 1, {})


def test_the_cpu_leaves_much_complex_work_to_atens_quicker_kernels():
    run, table = fatwood.compile(rotate), table_on("cpu")
    for _ in range(2):
        x = torch.randn(32, 160, 8, requires_grad=True)
        assert_close(with_gradients(run, x, table), with_gradients(rotate, x, table))
    assert ("aten.mul.Tensor" in fatwood.stats().library_calls, fatwood.stats().fallbacks) == (True, {})


def test_zero_and_huge_operands_are_eagers():
    def function(z):
        return (2 + 1j) / z[1:], z.abs(), z.sgn(), z == 0, z[:2].exp()

    z = torch.tensor([0, 1e30, 3e30 - 4e30j, 1e-30j])
    assert_close(replay(function, z), function(z), rtol=1e-6, atol=0)


def test_an_unused_complex_result_has_no_gradient():
    def function(z):
        return z * z, z.abs()

    run, z = fatwood.compile(function, strict=True), torch.randn(3, dtype=torch.complex64, requires_grad=True)
    for _ in range(2):
        assert_close(*(torch.autograd.grad(each(z)[1].sum(), z) for each in (run, function)))
    assert fatwood.stats().runs == 2


def turn_in_place(x):
    complex_of(x).mul_(1j)
    return x.sum()


def write_to_conjugate(x):
    z = complex_of(x * 2)
    z.conj().add_(1j)
    return real(z)


def share_a_result(x):
    z = complex_of(x) * 2
    return z, z.imag


def fall_back(x):
    z = complex_of(x * 2)
    z[1:].cumsum_(0)
    return real(z.conj().sqrt() + z.conj() @ z)


@pytest.mark.parametrize("compile", mostly_swept([compiled, fatwood.compile], fatwood.compile))
@pytest.mark.parametrize("function", [turn_in_place, write_to_conjugate, fall_back])
def test_writes_and_steps_of_aten_see_the_same_memory(compile, function):
    run = compile(function)
    for _ in range(3):
        ours = torch.randn(4, 2)
        theirs = ours.clone()
        assert_close((run(ours), ours), (function(theirs), theirs))


def test_a_complex_input_is_written_and_results_share_as_in_eager():
    double, share = fatwood.compile(lambda z: z.real.mul_(2).sum()), fatwood.compile(share_a_result)
    z = torch.ones(2, dtype=torch.complex64)
    for _ in range(3):
        double(z)
        whole, part = share(torch.ones(4, 2))
        part.zero_()
        assert whole.tolist() == [2] * 4
    assert z.tolist() == [8, 8]


def spectrogram(x, window):
    return torch.stft(x, len(window), 4, window=window, return_complex=True).abs().log1p()


def filtered(x, window):
    return torch.fft.irfft(torch.fft.rfft(x) * window[1]).tanh()


@on_each_device
@pytest.mark.parametrize("trains", mostly_swept([False, True], False))
@pytest.mark.parametrize("function", mostly_swept([spectrogram, filtered], spectrogram))
def test_a_fourier_transform_is_one_step_among_compiled_ones(device, function, trains):
    run, window = fatwood.compile(function, strict=True), torch.hann_window(36, device=device)
    for length in (40, 40, 52, 64, 80):
        x = torch.randn(2, length, device=device, requires_grad=trains)
        results = [with_gradients(f, x, window) if trains else f(x, window) for f in (run, function)]
        assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (fatwood.stats().fallbacks, "aten._fft_r2c.default" in fatwood.stats().library_calls) == ({}, True)
    assert fatwood.stats().recordings == 2


SHORT_TRANSFORMS = [
    lambda x: torch.fft.rfft2(x, norm="ortho"),
    lambda x: torch.fft.irfftn(torch.complex(x, x.cos()), s=(4, 7), dim=(2, 0)),
    lambda x: torch.fft.ifft(torch.complex(x, x * x).conj(), dim=1, norm="forward"),
    lambda x: torch.fft.hfft(x, 8),
]


@on_each_device
def test_a_short_fourier_transform_needs_no_library(device):
    def transforms(x):
        return [transform(x) for transform in SHORT_TRANSFORMS]

    x = torch.randn(5, 3, 6, device=device, dtype=torch.float64)
    assert_close(replay(transforms, x), transforms(x), check_stride=True)
    assert (fatwood.stats().runs, fatwood.stats().library_calls) == (1, {})


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"verify": True}])
@torch.no_grad()
def test_a_complex_result_is_the_same_from_every_variant(options):
    def program(x):
        return (complex_of(x) * 2j).conj(), x.sum(1)

    run = fatwood.compile(program, strict=True, **options)
    for length in (4, 4, 6, 7, 40000, 9):
        x = torch.randn(length, 2)
        assert_close(result := run(x), program(x))
        assert result[0].is_conj()
    assert fatwood.stats().runs >= 4


def test_the_oracle_follows_complex_tensors():
    run, x = fatwood.compile(spectrogram, strict=True, verify=True), torch.randn(2, 40)
    window = torch.hann_window(16)
    assert_close([run(x, window) for _ in range(3)], [spectrogram(x, window)] * 3)
    assert fatwood.stats().runs


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("table", table_on("cpu"))

    def forward(self, x):
        return rotate(self.project(x), self.table)


@on_each_device
def test_a_model_with_a_complex_table_is_exported(device, tmp_path):
    model, length = Rotary().requires_grad_(False), torch.export.Dim("length", max=31)
    fatwood.export(model, (torch.randn(5, 3, 8),), tmp_path / "model.fw", dynamic_shapes=[{0: length}])
    x = torch.randn(11, 3, 8)
    assert_close(torch.from_numpy(fatwood.load(tmp_path / "model.fw", device=device)(x.numpy())), model(x))


def test_a_complex_port_is_refused_in_words(tmp_path):
    with pytest.raises(fatwood.UnsupportedError, match="pairs of real numbers"):
        fatwood.export(nn.Identity(), (torch.ones(2, dtype=torch.complex64),), tmp_path / "model.fw")


@pytest.mark.sweep
def test_a_mixture_of_experts_with_complex_rotary_embeddings_is_exported(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 16}
    counts = {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_local_experts": 4,
    }
    config = transformers.Llama4TextConfig(vocab_size=99, use_cache=False, **sizes, **counts)
    model, tokens = transformers.Llama4ForCausalLM(config).eval(), torch.randint(99, (1, 9))
    sizes = [{1: torch.export.Dim("length", max=64)}]
    fatwood.export(model, (tokens[:, :5].clone(),), tmp_path / "model.fw", dynamic_shapes=sizes)
    assert_close(torch.from_numpy(fatwood.load(tmp_path / "model.fw")(tokens.numpy())), model(tokens).logits)
