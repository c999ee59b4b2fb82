"""The weights of GGUF, torchao and compressed-tensors as operands of matmul."""

import pytest
import torch
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor
from torch.nn import functional
from torch.testing import assert_close

import fatwood
from support import mostly_swept, on_each_device, on_each_front_end, relative_error, replay
from weights import FACTORS, gguf_weight

GGUF = [name for name in FACTORS if name != "IQ4_NL"]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
ROWS = 72


def integers(*shape, dtype, device):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, device=device).to(dtype)


def scales(*shape, dtype, device):
    return (torch.randn(shape, device=device) / 500).to(dtype)


def of_gguf(name):
    def make(columns, dtype, device):
        weight = gguf_weight(name, ROWS, columns, device)
        return lambda: dequantize_gguf_tensor(weight).to(dtype)

    return make


def of_transformers(name):
    """It rounds nothing on the way, as llama.cpp does not."""

    def make(columns, dtype, device):
        pytest.importorskip("transformers", minversion="5.27")
        from transformers.integrations.gguf import dequant

        weight = gguf_weight(name, ROWS, columns, device)
        blocks, kind = weight.as_tensor(), int(weight.quant_type)
        return lambda: dequant.dequantize(blocks, kind).view(ROWS, columns).to(dtype)

    return make


def of_torchao_groups(columns, dtype, device):
    from torchao.quantization import dequantize_affine

    codes, zeros = (integers(ROWS, n, dtype=torch.int8, device=device) for n in (columns, columns // 16))
    scale = scales(ROWS, columns // 16, dtype=dtype, device=device)
    return lambda: dequantize_affine(codes, (1, 16), scale, zeros, torch.int8, output_dtype=dtype)


def of_bytes(columns, dtype, device):
    codes = integers(ROWS, columns, dtype=torch.int8, device=device)
    return lambda: codes.to(dtype)


def of_float8(down, across):
    def make(columns, dtype, device):
        from torchao.quantization.quant_primitives import _dequantize_affine_float8

        codes = integers(ROWS, columns, dtype=torch.uint8, device=device)
        codes = torch.where(codes & 127 == 127, 0, codes).view(torch.float8_e4m3fn)
        scale = scales(down or ROWS, across, dtype=torch.float32, device=device)
        return lambda: _dequantize_affine_float8(codes, scale, dtype)

    return make


def of_packed(bits, group, is_symmetric):
    def make(columns, dtype, device):
        from fatwood._integrations.compressed_tensors import unpacked

        groups = columns // (group or columns)
        codes = integers(ROWS, columns * bits // 32, dtype=torch.int32, device=device)
        zeros = (
            None if is_symmetric else integers(ROWS * bits // 32, groups, dtype=torch.int32, device=device)
        )
        scale = scales(ROWS, groups, dtype=dtype, device=device)
        return lambda: unpacked(codes, scale, zeros, bits)

    return make


FORMATS = {name: of_gguf(name) for name in GGUF} | {
    **{f"unrounded_{name}": of_transformers(name) for name in ("Q4_0", "Q8_0", "Q4_K", "Q6_K")},
    "groups": of_torchao_groups,
    "bytes": of_bytes,
    "float8_rows": of_float8(None, 1),
    "float8_whole": of_float8(1, 1),
    "float8_blocks": of_float8(3, 2),
    "gptq4": of_packed(4, 32, True),
    "awq4": of_packed(4, 32, False),
    "gptq8": of_packed(8, None, True),
    "awq8": of_packed(8, 32, False),
}
CASES = [f"{name}-{dtype}" for name in FORMATS for dtype in DTYPES]
QUICK = [f"{name}-{list(DTYPES)[n % 3]}" for n, name in enumerate(FORMATS)]


def decoder(case, device):
    """The library's own code for a random weight. Its rows end inside a step of most kernels."""
    name, dtype = case.split("-")
    return FORMATS[name](768 if name.endswith("K") else 320, DTYPES[dtype], device)


def assert_exact(multiply, weight, counts):
    """Each row of an input picks one line of the weight, so a result is that line as it was decoded."""
    picks = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    products = fatwood.stats().quantized_products
    for count in counts:
        run = fatwood.compile(lambda x: multiply(x), strict=True, fallback=False)
        parts = [torch.arange(start, start + count) % len(weight) for start in range(0, len(weight), count)]
        run(picks[parts[0]])
        actual = torch.cat([run(picks[part]) for part in parts])
        assert_close(actual, weight[torch.cat(parts)], rtol=0, atol=0)
    assert fatwood.stats().quantized_products == products + len(counts)


@on_each_device
@pytest.mark.parametrize("case", mostly_swept(CASES, *QUICK))
def test_each_element_is_the_librarys(device, case):
    decode = decoder(case, device)
    counts = (7, 200) if device == "cpu" else (2, 7, 100, 800)
    assert_exact(lambda x: functional.linear(x, decode()), decode().T, counts)
    assert_exact(lambda x: x @ decode(), decode(), counts[1:] if device == "cpu" else counts[2:])


@on_each_device
@pytest.mark.parametrize("case", mostly_swept(CASES, "Q5_K-f32", "unrounded_Q4_K-f32", "awq4-bf16"))
def test_products_and_gradients_are_close_to_float64(device, case):
    decode = decoder(case, device)
    weight = decode()
    bias = torch.randn(ROWS, dtype=weight.dtype, device=device) * weight.std()
    run = fatwood.compile(lambda x: functional.linear(x, decode(), bias), strict=True, fallback=False)
    counts = (1, 1, 3, 2, 5, 40, 100, 600)
    for rows in counts:
        x = torch.randn(rows, weight.shape[1], dtype=weight.dtype, device=device, requires_grad=True)
        tangent = torch.randn(rows, ROWS, dtype=weight.dtype, device=device)
        y = run(x)
        limit = max(torch.finfo(weight.dtype).eps, 1e-6)
        assert relative_error(y, x.double() @ weight.double().T + bias) < limit
        assert (
            relative_error(torch.autograd.grad(y, x, tangent)[0], tangent.double() @ weight.double()) < limit
        )
    assert fatwood.stats().runs == 2 * (len(counts) - 2)


def test_an_infinite_input_gives_infinities():
    decode = decoder("unrounded_Q4_0-f32", "cpu")
    x = torch.randn(2, 320)
    x[0, 5] = torch.inf
    assert_close(replay(lambda x: x @ decode().T, x), x @ decode().T, equal_nan=True)


def with_one_row_doubled(weight):
    weight[ROWS - 2] *= 2
    return weight


LOOKALIKES = {
    "clamped": lambda weight: weight.clamp(max=1e4),
    "one row": with_one_row_doubled,
    "one element": lambda weight: weight.flatten().index_fill(0, torch.tensor(12345), 0).view_as(weight),
    "rolled": lambda weight: weight.roll(1, 0),
    "rounded": lambda weight: weight.bfloat16().float(),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_resembles_a_format_is_computed_as_written(name):
    decode, x = decoder("unrounded_Q4_0-f32", "cpu"), torch.randn(3, 320)
    assert_close(replay(lambda x: x @ LOOKALIKES[name](decode()).T, x), x @ LOOKALIKES[name](decode()).T)
    assert not fatwood.stats().quantized_products


@on_each_device
def test_a_format_that_is_not_in_the_table_is_generated_code(device):
    decode, x = of_gguf("IQ4_NL")(320, torch.float32, device), torch.randn(3, 320, device=device)
    assert_close(replay(lambda x: x @ decode().T, x), x @ decode().T)


@on_each_device
@on_each_front_end
def test_codes_are_read_live_and_at_any_address(device, compile):
    def multiply(x, blocks):
        nibbles = blocks[:, None, 2:] >> torch.tensor([0, 4], dtype=torch.uint8, device=device)[:, None]
        scale = blocks[:, :2].clone().view(torch.float16)
        return x @ (scale * ((nibbles & 15).flatten(1).to(torch.int8) - 8)).view(ROWS, 64).float().T

    run, x = compile(multiply), torch.randn(3, 64, device=device)
    memory = torch.empty(ROWS * 36 + 8, dtype=torch.uint8, device=device)
    for start in (0, 0, 0, 2, 5):
        blocks = memory[start : start + ROWS * 36].view(-1, 18)
        blocks.copy_(gguf_weight("Q4_0", ROWS, 64, device).as_tensor().view(-1, 18))
        assert_close(run(x, blocks), multiply(x, blocks))
    assert fatwood.stats().quantized_products
    assert fatwood.stats().runs >= 4
