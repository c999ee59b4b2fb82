"""`precision="int8"`. tests/c/test_format_loops.c holds each instruction set to the same rounding."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

import fatwood
from support import mostly_swept, needs_gpu, on_each_front_end, relative_error
from test_formats import DTYPES, FORMATS, ROWS, decoder
from weights import with_gguf_weights

UNROUNDED = ["groups", "float8_rows", "float8_whole", "float8_blocks"]
CASES = [f"{name}-{dtype}" for name in FORMATS if name not in UNROUNDED for dtype in DTYPES]


def rounded(x):
    stretches = x.detach().float().unflatten(-1, (-1, 32))
    peak = stretches.abs().amax(-1, keepdim=True)
    return ((stretches * torch.div(peak.new_tensor(127), peak)).round() * (peak / 127)).flatten(-2).double()


def in_int8(function, *inputs):
    """The result of the second call, which is the compiled one."""
    run = fatwood.compile(function, strict=True, fallback=False, precision="int8")
    run(*inputs)
    runs = fatwood.stats().runs
    result = run(*inputs)
    assert fatwood.stats().runs > runs
    return result


@pytest.mark.parametrize(
    "case", mostly_swept(CASES, "unrounded_Q4_K-f32", "Q5_0-f16", "awq4-bf16", "gptq8-f32", "bytes-f32")
)
def test_the_result_is_that_of_the_rounded_rows(case):
    decode = decoder(case, "cpu")
    weight = decode()
    is_exact = weight.dtype == torch.float32 and case[0] != "Q"  # diffusers rounds to float16.
    for rows in (1, 203):
        x = torch.randn(rows, weight.shape[1], dtype=weight.dtype)
        y = in_int8(lambda x: functional.linear(x, decode()).relu(), x)
        limit = 1e-6 if is_exact else max(torch.finfo(weight.dtype).eps, 1e-3)
        assert relative_error(y, (rounded(x) @ weight.double().T).relu()) < limit
        assert 1e-3 < relative_error(y, (x.double() @ weight.double().T).relu()) < 0.015


def test_a_row_does_not_depend_on_the_others():
    decode, x = decoder("unrounded_Q6_K-f32", "cpu"), torch.randn(7, 768)
    together, alone = (in_int8(lambda x: x @ decode().T, part) for part in (x, x[5:6]))
    assert torch.equal(together[5:6], alone)


def test_what_is_not_finite_makes_its_row_nan():
    decode, x = decoder("unrounded_Q8_0-f32", "cpu"), torch.randn(5, 320)
    x[0, 5], x[1, 319], x[2, 40], x[3] = torch.inf, torch.nan, -torch.inf, 0
    y = in_int8(lambda x: x @ decode().T, x)
    assert y[:3].isnan().all()
    assert not y[3].any()
    assert y[4].isfinite().all()


@pytest.mark.parametrize("name", ["groups", "float8_rows"])
def test_other_weights_are_multiplied_as_usual(name):
    decode, x = decoder(f"{name}-f32", "cpu"), torch.randn(3, 320)
    assert relative_error(in_int8(lambda x: x @ decode().T, x), x.double() @ decode().double().T) < 1e-6


@on_each_front_end
def test_gradients_pass_straight_through_the_rounding(compile):
    decode = decoder("unrounded_Q4_0-f32", "cpu")
    weight = decode().double()
    run = compile(lambda x, z: (x @ decode().T, z @ decode()), precision="int8")
    inputs = [torch.randn(9, width, requires_grad=True) for width in (320, ROWS)]
    tangents = [torch.randn(9, width) for width in (ROWS, 320)]
    for _ in range(2):
        results = run(*inputs)
        gradients = torch.autograd.grad(results, inputs, tangents)
    assert relative_error(results[0], rounded(inputs[0]) @ weight.T) < 1e-6
    assert relative_error(results[1], inputs[1].double() @ weight) < 1e-6
    assert relative_error(gradients[0], tangents[0].double() @ weight) < 1e-6
    assert relative_error(gradients[1], tangents[1].double() @ weight.T) < 1e-6


@needs_gpu
@pytest.mark.parametrize("rows", [1, 100])
def test_a_gpu_rounds_nothing(rows):
    decode, x = decoder("Q4_0-f16", "cuda"), torch.randn(rows, 320, dtype=torch.float16, device="cuda")
    run = fatwood.compile(lambda x: x @ decode().T, strict=True, fallback=False)
    run(x)
    assert torch.equal(in_int8(lambda x: x @ decode().T, x), run(x))


def test_an_exported_model_keeps_its_precision(tmp_path):
    model = with_gguf_weights(torch.nn.Sequential(torch.nn.Linear(64, 40)), "Q8_0", torch.float32, "cpu")
    x, path = torch.randn(3, 64), tmp_path / "model.fw"
    for precision, rows in ((None, x), ("int8", rounded(x).float())):
        fatwood.export(model, (x,), path, precision=precision)
        assert relative_error(torch.from_numpy(fatwood.load(path)(x)), model(rows)) < 5e-4
    with torch.no_grad():
        assert_close(torch.from_numpy(fatwood.load(path)(x)), in_int8(model, x))
    with pytest.raises(ValueError, match="None or 'int8', not 'fp8'"):
        fatwood.export(model, (x,), path, precision="fp8")


def test_an_exported_generator_does_too(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)).eval()
    with_gguf_weights(model, "Q4_0", torch.float32, "cpu")
    fatwood.export_generator(model, path := tmp_path / "text.fw", max_length=16, precision="int8")
    assert path.read_bytes().count(b" int8 format q4_0") == 8
    with torch.no_grad():
        likeliest = in_int8(model, torch.tensor([[3, 1, 4]])).logits[0, -1].argmax()
    assert fatwood.load(path).generate([3, 1, 4], 4)[0] == likeliest
