"""The tiled matmul with a quantized weight, and with a matrix for each group of rows, against float64.

`FATWOOD_CUDA_LIMIT=80` runs the kernels for `mma.sync` on Hopper too.
"""

import random

import bitsandbytes as bnb
import pytest
import torch
from torch.nn import functional

import fatwood
from support import (
    CALLS_BEFORE_A_GRAPH,
    gpu_architecture,
    graphs_for_short_plans,
    mostly_swept,
    needs_gpu,
    run_graph,
    trace,
)
from test_experts import needs_grouped
from test_quantized import BLOCKS, dequantized
from test_tiled import EPILOGUES, assert_right, draw, laid_out, launched, random_side

pytestmark = needs_gpu

HALVES = [torch.bfloat16, torch.float16]
SEEDS = mostly_swept(range(300), *range(2 * len(EPILOGUES)))


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    if gpu_architecture() < 80:
        pytest.skip("the kernels need sm_80")
    monkeypatch.setenv("FATWOOD_DISABLE", "cublas,find_skinny")


def quantized(rows, columns, dtype=torch.bfloat16, **settings):
    return bnb.functional.quantize_4bit(draw(rows, columns, dtype=dtype, scale=columns**-0.5), **settings)


def compiled_once(function, *inputs):
    """The results of a compiled call, and the names of its kernels."""
    run = fatwood.compile(function, strict=True)
    run(*inputs), run(*inputs)
    return launched(lambda: run(*inputs))


def assert_only_own(names, kernel):
    assert kernel in names
    assert all(name.startswith("fw_") and name != "fw_matmul" for name in names), names


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("code", ["nf4", "fp4"])
def test_each_weight_is_rounded_as_bitsandbytes_does(code, is_nested, dtype):
    codes, state = quantized(200, 224, dtype, quant_type=code, compress_statistics=is_nested)

    def both_ways(across, down):
        return bnb.matmul_4bit(across, codes, state).T, down @ bnb.functional.dequantize_4bit(codes, state)

    found, names = compiled_once(both_ways, *(torch.eye(n).to(codes.device, dtype) for n in (224, 200)))
    assert all(torch.equal(ours, dequantized(codes, state)) for ours in found)
    assert names.count("fw_quantized") == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_random_quantized_weights_and_epilogues(seed):
    chance = random.Random(seed)
    multiple, epilogue = list(EPILOGUES.values())[seed % len(EPILOGUES)]
    dtype, is_backward = chance.choice(HALVES), chance.random() < 0.4
    rows = chance.randint(2, 512)
    depth = random_side(chance, 8 if is_backward else 32)
    columns = random_side(chance, max(multiple, 32) if is_backward else multiple)
    settings = {"blocksize": chance.choice(BLOCKS[1:]), "compress_statistics": chance.random() < 0.5}
    shape = (depth, columns) if is_backward else (columns, depth)
    weights = [quantized(*shape, dtype, quant_type=code, **settings) for code in ("nf4", "fp4")]

    def function(x, like, vector):
        def product(weight):
            if x.dtype == torch.float64:
                return x @ (dequantized(*weight) if is_backward else dequantized(*weight).T).double()
            return x @ bnb.functional.dequantize_4bit(*weight) if is_backward else bnb.matmul_4bit(x, *weight)

        return epilogue(product(weights[0]), lambda: product(weights[1]), like, vector)

    x = draw(rows, depth, dtype=dtype, scale=(shape[1] / depth) ** 0.5)
    inputs = x, draw(rows, columns, dtype=dtype), draw(columns, dtype=dtype)
    found, names = compiled_once(function, *inputs)
    assert_right(found, function, inputs)
    assert_only_own(names, "fw_quantized")


def with_bytes(x, codes, scales, residual):
    weight = (codes.to(torch.bfloat16) * scales.to(torch.bfloat16)[:, None]).to(x.dtype)
    return [functional.linear(x, weight) + residual]


def byte_inputs():
    codes = draw(136, 352, scale=80).clamp(-128, 127).to(torch.int8)
    return [draw(150, 352), codes, draw(136, scale=1e-3), draw(150, 136)]


@pytest.mark.parametrize("shifted", [None, *range(4)])
def test_bytes_with_a_scale_for_each_row_at_any_address(shifted):
    inputs = byte_inputs()
    module = trace(with_bytes, inputs)
    if shifted is not None:
        x = inputs[shifted]
        inputs[shifted] = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, with_bytes, inputs)
    assert "fw_quantized" in names


def test_quantized_siblings_share_a_launch_at_any_number_of_rows():
    weights = [quantized(n, 1024, quant_type="nf4", compress_statistics=True) for n in (1000, 136, 39)]

    def exact(x):
        return [x @ dequantized(*weight).double().T for weight in weights]

    run = fatwood.compile(lambda x: [bnb.matmul_4bit(x, *weight) for weight in weights], strict=True)
    with graphs_for_short_plans():
        for rows in [100] * 2 + [70] * 2 + [9000] * 2 + [130] * CALLS_BEFORE_A_GRAPH + [256, 65]:
            x = draw(rows, 1024)
            assert_right(run(x), exact, [x])
        assert launched(lambda: run(x))[1].count("fw_quantized") == 1


def grouped(x, matrices, ends):
    """In float64 too, and with what Fatwood makes of ends that are out of order."""
    if x.dtype != torch.float64:
        return torch._grouped_mm(x, matrices, ends)
    result, start = x.new_zeros(len(x), matrices.shape[2]), 0
    for matrix, end in zip(matrices, ends.long().clamp(0, len(x)).cummax(0).values.tolist(), strict=True):
        result[start:end], start = x[start:end] @ matrix, end
    return result


def random_ends(chance, groups, rows):
    ends = sorted(chance.randint(0, rows) for _ in range(groups))
    if chance.random() < 0.3:
        for _ in range(groups // 4 + 1):
            ends[chance.randrange(groups)] = chance.choice([-(2**31), -1, 0, rows // 2, rows + 1, 2**31 - 1])
    return ends if max(ends) > 0 else random_ends(chance, groups, rows)


@needs_grouped
@pytest.mark.parametrize("seed", SEEDS)
def test_random_groups_and_epilogues(seed):
    chance = random.Random(seed)
    multiple, epilogue = list(EPILOGUES.values())[seed % len(EPILOGUES)]
    groups = chance.choice([1, 3, 8, 31, 32, 70])
    rows = 2 * groups + random_side(chance)
    depth, columns = (min(random_side(chance, n), 1536) for n in (8, max(multiple, 8)))
    layout = chance.random() < 0.6, chance.choice([0, 8, 40])
    stacks = [laid_out(draw(groups, depth, columns, scale=depth**-0.5), *layout) for _ in "ab"]

    def function(x, first, second, like, vector, ends):
        return epilogue(grouped(x, first, ends), lambda: grouped(x, second, ends), like, vector)

    x = draw(rows, depth)
    ends = torch.full((groups,), rows, dtype=torch.int32, device=x.device)
    inputs = x, *stacks, draw(rows, columns), draw(columns), ends
    module = trace(function, inputs)
    ends.copy_(torch.tensor(random_ends(chance, groups, rows)))
    x[int(ends.max()) :] = torch.nan
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert_only_own(names, "fw_grouped")


@needs_grouped
@pytest.mark.parametrize("dtype", HALVES)
def test_experts_are_two_kernels_of_a_graph_whatever_the_ends(dtype):
    def experts(x, gate_and_up, down, ends):
        gate, up = grouped(x, gate_and_up.mT, ends).chunk(2, -1)
        return [grouped(functional.silu(gate) * up, down.mT, ends)]

    chance = random.Random(0)
    weights = draw(8, 272, 200, dtype=dtype, scale=0.07), draw(8, 200, 136, dtype=dtype, scale=0.07)
    run = fatwood.compile(experts, strict=True)
    with graphs_for_short_plans():
        for rows in [300] * 2 + [500] * 2 + [700] * CALLS_BEFORE_A_GRAPH + [17, 9000]:
            x = draw(rows, 200, dtype=dtype)
            ends = [*sorted(chance.randint(0, rows) for _ in range(7)), rows]
            inputs = x, *weights, torch.tensor(ends, dtype=torch.int32, device=x.device)
            assert_right(run(*inputs), experts, inputs)
        assert launched(lambda: run(*inputs))[1] == ["fw_grouped"] * 2
    assert fatwood.stats().cuda_graph_runs


@needs_grouped
def test_grouped_siblings_may_lie_differently():
    def gated(x, first, second, ends):
        return [grouped(x, first, ends) * grouped(x, second, ends)]

    x = draw(300, 72)
    ends = torch.tensor([10, 170, 300], dtype=torch.int32, device=x.device)
    inputs = x, draw(3, 72, 136, scale=0.1), draw(3, 136, 72, scale=0.1).mT, ends
    assert_right(run_graph(trace(gated, inputs), inputs), gated, inputs)
