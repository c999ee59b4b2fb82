"""Matmuls of a few rows on a GPU, with the norm before them and the work after them, against float64."""

import re

import bitsandbytes as bnb
import pytest
import torch
from torch.nn import functional

import fatwood
from support import (
    CALLS_BEFORE_A_GRAPH,
    compiled,
    gpu_architecture,
    graphs_for_short_plans,
    needs_gpu,
    relative_error,
    replay,
)

pytestmark = needs_gpu
BOUNDS = {torch.bfloat16: 8e-3, torch.float16: 1e-3}
DEVICE = "cuda"


@pytest.fixture
def steps(capfd, monkeypatch):
    """A function that gives the kinds of the steps that have been planned since it was last called."""
    if gpu_architecture() < 80:
        pytest.skip("the kernel needs sm_80")
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    return lambda: re.findall(r"^step \d+: (\w+)", capfd.readouterr().err, re.M)


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def weight(columns, depth, dtype=torch.bfloat16):
    return draw(columns, depth, dtype=dtype) / depth**0.5


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)).to(x.dtype)


def assert_exact(found, function, *inputs):
    """Row by row, so that one wrong row is not lost among many."""
    wanted = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    for ours, exact in zip(found, wanted, strict=True):
        assert ours.shape == exact.shape
        for pair in zip(ours.flatten(0, -2), exact.flatten(0, -2), strict=True):
            assert relative_error(*pair) < BOUNDS[ours.dtype]


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    ("rows", "depth"), [(1, 32), (1, 4256), (2, 2048), (3, 96), (8, 896), (9, 2080), (16, 4096), (31, 416)]
)
def test_siblings_of_any_widths_share_a_launch(rows, depth, dtype, steps):
    def project(x, *tensors):
        return [functional.linear(x, *pair) for pair in zip(tensors[:3], tensors[3:], strict=True)]

    widths = (4301, 16, 39)
    inputs = draw(rows, depth, dtype=dtype), *(weight(n, depth, dtype) for n in widths)
    inputs += tuple(draw(n, dtype=dtype) for n in widths)
    assert_exact(replay(project, *inputs), project, *inputs)
    assert steps() == ["skinny"]


def block(x, gain, gate, up, down):
    normed = rms_norm(x, gain)
    hidden = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
    return [hidden, x + functional.linear(hidden, down)]


@pytest.mark.parametrize(
    ("rows", "depth", "hidden"),
    [(1, 896, 4864), (2, 160, 96), (5, 2048, 544), (16, 1056, 4352), (32, 224, 2016)],
)
def test_a_gated_block_is_two_kernels(rows, depth, hidden, steps):
    x = draw(rows, 1, depth) * torch.logspace(-2, 1, rows, device=DEVICE).bfloat16().view(-1, 1, 1)
    inputs = x, draw(depth), weight(hidden, depth), weight(hidden, depth), weight(depth, hidden)
    found = replay(block, *inputs)
    assert steps() == ["skinny", "skinny"]
    for ours, eager, exact in zip(found, block(*inputs), block(*(x.double() for x in inputs)), strict=True):
        for row in range(rows):
            assert relative_error(ours[row], exact[row]) < 1.5 * relative_error(eager[row], exact[row])


NORMS = {
    "builtin": (lambda x, gain: functional.rms_norm(x, x.shape[-1:], gain, 0.01), True),
    "written": (rms_norm, True),
    "of_columns": (lambda x, gain: gain * (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.01)), False),
    "of_a_sum": (lambda x, gain: gain * (x * torch.rsqrt(x.pow(2).sum(1, keepdim=True) + 0.01)), False),
    "gain_of_rows": (lambda x, gain: rms_norm(x, gain[:, None]), False),
    "transposed": (lambda x, gain: rms_norm(x, gain).T.contiguous(), False),
}


@pytest.mark.parametrize("name", NORMS)
def test_only_an_rms_norm_goes_into_the_matmul(name, steps):
    norm, is_fused = NORMS[name]

    def project(x, gain, w):
        return [functional.linear(norm(x, gain), w)]

    inputs = draw(32, 32), draw(32), weight(200, 32)
    assert_exact(replay(project, *inputs), project, *inputs)
    assert (steps() == ["skinny"]) == is_fused


EPILOGUES = {
    "several_results": lambda y, other: [y, y.float().exp(), (y > other).int()],
    "strided_operand": lambda y, other: [y * other.mT.contiguous().mT + other[:, :1].flip(2)],
    "positions": lambda y, other: [y.tril() + torch.arange(40, device=y.device)],
    "transposed_result": lambda y, other: [(y + other).permute(2, 0, 1).contiguous()],
    "piece": lambda y, other: [torch.cat([y.relu(), other], 2)],
    "dropout": lambda y, other: [functional.dropout(y, 0.5) + other],
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_whatever_follows_the_product_is_right(name, steps):
    def layer(x, w, other):
        return EPILOGUES[name](functional.linear(x, w), other)

    # These products are whole numbers that every order of summing gets exactly.
    inputs = draw(3, 4, 64).round(), draw(40, 64).mul(0.4).round(), draw(3, 4, 40)
    run = fatwood.compile(layer, strict=True, fallback=False)
    run(*inputs)
    torch.manual_seed(1)
    found = run(*inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(found, layer(*inputs), rtol=1.6e-2, atol=3e-2)
    assert "skinny" in steps()


def test_a_row_that_is_not_finite_spoils_no_other(steps):
    for rows in (2, 7):
        x, w = draw(rows, 160), weight(40, 160)
        x[0, 3], w[5, 150] = torch.nan, torch.inf
        found = replay(functional.linear, x, w)
        torch.testing.assert_close(
            found, functional.linear(x.double(), w.double()).bfloat16(), equal_nan=True
        )
    assert set(steps()) == {"skinny"}


@pytest.mark.parametrize("shifted", range(3))
def test_tensors_that_are_not_aligned(shifted, steps):
    def project(x, gain, w):
        return [functional.linear(rms_norm(x, gain), w)]

    inputs = [draw(3, 96), draw(96), weight(50, 96)]
    inputs[shifted] = functional.pad(inputs[shifted].flatten(), (1, 0))[1:].view_as(inputs[shifted])
    with graphs_for_short_plans():
        run = fatwood.compile(project, strict=True, fallback=False)
        for _ in range(CALLS_BEFORE_A_GRAPH + 1):
            assert_exact(run(*inputs), project, *inputs)
    assert steps() == ["skinny"]


def test_strided_operands(steps):
    def project(x, w):
        return [
            functional.linear(x[:, ::2], w[8:72]),
            functional.linear(x[:, :64], w[:, 64:]),
            x[:, :128] @ w,
        ]

    inputs = draw(5, 256), weight(128, 128)
    assert_exact(replay(project, *inputs), project, *inputs)
    assert steps().count("skinny") == 1


def test_the_kernel_follows_a_symbolic_count_of_rows(steps):
    def layer(x, gain, w):
        return [x + functional.linear(rms_norm(x, gain), w).tanh()]

    run, gain, w = compiled(layer, dynamic=True, fallback=False), draw(192), weight(192, 192)
    torch._dynamo.mark_static(w)
    for rows, kind in [(5, "skinny"), (2, None), (17, None), (32, None), (33, "matmul"), (9, None)]:
        x = draw(rows, 192)
        assert_exact(run(x, gain, w), layer, x, gain, w)
        assert [step for step in steps() if step != "kernel"] == ([kind] if kind else [])


def test_an_epilogue_may_gather_update_an_input_and_raise(steps):
    def update(state, x, w, table, places):
        state.add_(functional.linear(x, w) * table[places])

    state, *inputs = (
        draw(4, 72),
        draw(4, 64),
        weight(72, 64),
        draw(9, 72),
        torch.tensor([8, 0, 3, 3]).to(DEVICE),
    )
    exact = state.double()
    run = fatwood.compile(update, strict=True, fallback=False)
    for _ in range(3):
        run(state, *inputs)
        update(exact, *(x.double() for x in inputs[:3]), inputs[3])
    assert relative_error(state, exact) < BOUNDS[torch.bfloat16]
    assert "skinny" in steps()
    inputs[3][1] = 9
    with pytest.raises(IndexError):
        run(state, *inputs)
        torch.cuda.synchronize()
        run(state, *inputs)


@pytest.mark.parametrize("rows", [1, 2, 6, 16, 50])
@pytest.mark.parametrize(
    ("depth", "hidden", "size", "is_nested"), [(896, 4864, 64, True), (160, 96, 128, False)]
)
def test_a_gated_block_in_four_bits_is_two_matmuls(rows, depth, hidden, size, is_nested, steps):
    settings = {"quant_type": "nf4", "blocksize": size, "compress_statistics": is_nested}
    shapes = [(hidden, depth), (hidden, depth), (depth, hidden)]
    weights = [bnb.functional.quantize_4bit(weight(*shape), **settings) for shape in shapes]

    def quantized_block(x, gain):
        gate, up, down = (lambda x, w=w: bnb.matmul_4bit(x, w[0].t(), w[1]) for w in weights)
        normed = rms_norm(x, gain)
        return [down(functional.silu(gate(normed)) * up(normed)) + x]

    x, gain = draw(rows, depth), draw(depth)
    dense = [bnb.functional.dequantize_4bit(*w) for w in weights]
    assert_exact(replay(quantized_block, x, gain), lambda *given: block(*given)[1:], x, gain, *dense)
    assert steps() in (["skinny"] * 2, ["kernel"] + ["skinny"] * 2)  # One may write the table of codes.


@pytest.mark.parametrize(("rows", "depth"), [(1, 96), (2, 1088), (12, 640)])
def test_bytes_with_a_scale_for_each_row(rows, depth, steps):
    def linear(x, codes, scales):
        return [functional.linear(x, codes.to(x.dtype) * scales[:, None])]

    codes = torch.randint(-128, 128, (70, depth), dtype=torch.int8, device=DEVICE)
    inputs = draw(rows, depth), codes, draw(70)
    assert_exact(replay(linear, *inputs), linear, *inputs)
    assert "skinny" in steps()


def test_a_table_that_the_kernel_before_has_just_written_is_seen(steps):
    codes, state = bnb.functional.quantize_4bit(weight(64, 256), quant_type="nf4")

    def multiply(x, seeds):
        return torch.ops.bitsandbytes.gemv_4bit(x, codes, (64, 256), state.absmax, seeds.mean(1), 64)

    nibbles = torch.stack([codes >> 4, codes & 15], -1).view(-1, 64).long()
    run = fatwood.compile(multiply, strict=True, fallback=False)
    run(draw(1, 256), torch.randn(16, 4096, device=DEVICE))
    for _ in range(2 * CALLS_BEFORE_A_GRAPH):
        x, seeds = draw(1, 256), torch.randn(16, 1, device=DEVICE) + torch.randn(16, 4096, device=DEVICE)
        dense = (seeds.mean(1)[nibbles] * state.absmax[:, None]).view(64, 256)
        assert relative_error(run(x, seeds), x.double() @ dense.double().T) < BOUNDS[torch.bfloat16]
    assert "skinny" in steps()


def test_a_write_to_a_cache_joins_the_kernel_before_it(steps):
    def project(x, w, v, keys, values, place):
        keys.index_copy_(1, place, x[:, :128].view(2, 1, 64))
        queries, new = functional.linear(x, w).view(8, 1, 64), functional.linear(x, v).view(2, 1, 64)
        rotated = queries.flip(2) * x[:, :64]
        values.index_copy_(1, place, new.flip(2))
        return [rotated, new]

    x, w, v, keys, values = draw(1, 256), weight(512, 256), weight(128, 256), draw(2, 9, 64), draw(2, 9, 64)
    wanted = values.clone()
    run = fatwood.compile(project, strict=True, fallback=False)
    for place in range(4):
        rotated, new = run(x.normal_(), w, v, keys, values, torch.tensor([place], device=DEVICE))
        wanted[:, place] = new.flip(2)[:, 0]
    torch.testing.assert_close(values, wanted, rtol=0, atol=0)
    assert (
        relative_error(rotated, (x.double() @ w.double().T).view(8, 1, 64).flip(2) * x[:, :64])
        < BOUNDS[x.dtype]
    )
    assert steps()[-2:] == ["skinny", "kernel"]
