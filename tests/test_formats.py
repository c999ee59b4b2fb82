"""The weights of GGUF, torchao and compressed-tensors as operands of matmul."""

import pytest
import torch
from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor
from torch.nn import functional
from torch.testing import assert_close

import fatwood
from support import mostly_swept, needs_gpu, on_each_device, relative_error, replay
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
        library = pytest.importorskip("transformers.integrations.gguf.dequant")
        weight = gguf_weight(name, ROWS, columns, device)
        blocks, kind = weight.as_tensor(), int(weight.quant_type)
        return lambda: library.dequantize(blocks, kind).view(ROWS, columns).to(dtype)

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
        zeros = None if is_symmetric else integers(ROWS * bits // 32, groups, dtype=torch.int32, device=device)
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
    """The library's own code for a random weight. No row is a whole number of any kernel's steps, if it can be."""
    name, dtype = case.split("-")
    return FORMATS[name](768 if name.endswith("K") else 320, DTYPES[dtype], device)


def assert_exact(multiply, weight, counts):
    """Each row of an input picks one line of the weight, so a result has its elements as they were decoded."""
    picks = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    products = fatwood.stats().quantized_products
    for count in counts:
        run = fatwood.compile(lambda x: multiply(x), strict=True, fallback=False)  # noqa: PLW0108
        parts = [torch.arange(start, start + count) % len(weight) for start in range(0, len(weight), count)]
        run(picks[parts[0]])
        actual = torch.cat([run(picks[part]) for part in parts])
        assert_close(actual, weight[torch.cat(parts)], rtol=0, atol=0)
    assert fatwood.stats().quantized_products == products + len(counts)


@on_each_device
@pytest.mark.parametrize("case", mostly_swept(CASES, *QUICK))
def test_each_element_is_the_librarys(device, case):
    decode = decoder(case, device)
    counts = (7, 200) if device == "cpu" else (2, 7, 200, 800)
    assert_exact(lambda x: functional.linear(x, decode()), decode().T, counts)
    assert_exact(lambda x: x @ decode(), decode(), counts[1:] if device == "cpu" else counts[2:])
