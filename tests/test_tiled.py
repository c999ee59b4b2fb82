"""Fatwood's own matmul on tensor cores, with its epilogues, against float64.

`FATWOOD_CUDA_LIMIT=80` runs the kernel for `mma.sync` on Hopper too.
"""

import random

import pytest
import torch
from torch.nn import functional

import fatwood
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from support import (
    CALLS_BEFORE_A_GRAPH,
    gpu_architecture,
    graphs_for_short_plans,
    mostly_swept,
    needs_gpu,
    relative_error,
    run_graph,
    trace,
)

pytestmark = needs_gpu

# Of each element, as a share of its size and the typical one. Float32 is rounded to TF32.
BOUNDS = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 4e-3}


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    if gpu_architecture() < 80:
        pytest.skip("the kernels need sm_80")
    monkeypatch.setenv("FATWOOD_DISABLE", "cublas,find_skinny,decompose_matvec")
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def launched(run):
    """The result, and the names of the kernels that made it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = run()
        torch.cuda.synchronize()
    return result, [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def assert_right(found, function, inputs):
    wanted = function(*(x.double() for x in inputs))
    for ours, exact in zip(found, wanted, strict=True):
        assert ours.shape == exact.shape
        scale = exact.abs() + exact.square().mean().sqrt()
        assert ((ours - exact).abs() / scale).max() < BOUNDS[inputs[0].dtype]


def draw(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).to(dtype)


def laid_out(matrix, transposed, padding):
    """The same values, in lines that start at multiples of 16 bytes. What lies between them is NaN."""
    lines = matrix.mT if transposed else matrix
    length = lines.shape[-1]
    room = lines.new_full((*lines.shape[:-1], (length + 7) // 8 * 8 + padding), torch.nan)
    lines = room[..., :length].copy_(lines)
    return lines.mT if transposed else lines


def rotated(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def rotated_pairs(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * angles.cos() + torch.stack([-odd, even], -1).flatten(-2) * angles.sin()


def by_heads(function, width):
    def epilogue(y, _other, like, _vector):
        heads = y.unflatten(-1, (-1, width)).transpose(-2, -3)
        return [function(heads, like[..., None, :, :width].contiguous())]

    return epilogue


def normed(heads, angles):
    return rotated_pairs(functional.rms_norm(heads, heads.shape[-1:], eps=0.01), angles)


# Each takes the product, a function that gives a second one of the same left operand, a tensor like the
# product and a vector along its columns. The number must divide the columns.
EPILOGUES = {
    "none": (1, lambda y, other, like, vector: [y]),
    "gelu": (1, lambda y, other, like, vector: [functional.gelu(y, approximate="tanh")]),
    "relu": (1, lambda y, other, like, vector: [y.relu()]),
    "residual": (1, lambda y, other, like, vector: [like + vector * y]),
    "kept": (8, lambda y, other, like, vector: [y, functional.gelu(y) * like]),
    "widened": (4, lambda y, other, like, vector: [y.to(torch.promote_types(y.dtype, torch.float32)) + like]),
    "gated": (8, lambda y, other, like, vector: [functional.silu(y) * other()]),
    "gated_and_kept": (1, lambda y, other, like, vector: [z := other(), y.tanh() * z]),
    "halves": (32, lambda y, other, like, vector: [functional.gelu(y.chunk(2, -1)[1]) * y.chunk(2, -1)[0]]),
    "rotation": (64, by_heads(lambda x, angles: rotated(x, angles), 64)),
    "norm": (128, by_heads(normed, 128)),
    "sums": (32, lambda y, other, like, vector: [z := y + like, z.unflatten(-1, (-1, 32)).square().sum(-1)]),
}


def random_side(chance, multiple=1):
    longest = chance.choice([40, 300, 1500, 5000])
    return max(chance.randint(2, longest) // multiple, 1) * multiple


@pytest.mark.parametrize("seed", mostly_swept(range(400), *range(4 * len(EPILOGUES))))
def test_random_shapes_layouts_and_epilogues(seed):
    chance = random.Random(seed)
    multiple, epilogue = list(EPILOGUES.values())[seed % len(EPILOGUES)]
    dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    batch = chance.choice([(), (), (), (3,)])
    rows, depth = random_side(chance), random_side(chance)
    columns = random_side(chance, multiple * chance.choice([1, 8] if multiple == 1 else [1]))
    layouts = [(chance.random() < 0.4, chance.choice([0, 8, 40])) for _ in range(2)]
    left = laid_out(draw(*batch, rows, depth, dtype=dtype), *layouts[0])
    rights = [
        laid_out(draw(*batch, depth, columns, dtype=dtype, scale=depth**-0.5), *layouts[1]) for _ in "ab"
    ]
    is_biased = not batch and chance.random() < 0.5

    def function(x, first, second, like, vector):
        def product(right):
            return torch.addmm(vector, x, right) if is_biased else x @ right

        return epilogue(product(first), lambda: product(second), like, vector)

    inputs = left, *rights, draw(*batch, rows, columns, dtype=dtype), draw(columns, dtype=dtype)
    module = trace(function, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert "fw_matmul" in names
    assert all(name.startswith("fw_") for name in names), names


def block(x, gate, up, down):
    return [
        x + functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)
    ]


def block_inputs(rows, width=512, hidden=1408, dtype=torch.bfloat16):
    sizes = (hidden, width), (hidden, width), (width, hidden)
    return draw(rows, width, dtype=dtype), *(
        draw(*size, dtype=dtype, scale=size[1] ** -0.5) for size in sizes
    )


def test_a_gated_block_is_two_kernels_at_any_number_of_rows():
    run = fatwood.compile(block, strict=True)
    weights = block_inputs(1)[1:]
    with graphs_for_short_plans():
        for rows in [1500] * 2 + [2000] * 2 + [3001] * CALLS_BEFORE_A_GRAPH + [17, 40000, 1025]:
            inputs = draw(rows, 512), *weights
            assert_right(run(*inputs), block, inputs)
        assert launched(lambda: run(*inputs))[1] == ["fw_matmul"] * 2


@pytest.mark.parametrize("shifted", [None, 2, 3])
def test_independent_matmuls_run_side_by_side(shifted, capfd, monkeypatch):
    """Those that join the deep one end before it. A misaligned weight hands one to the library."""
    if gpu_architecture() != 90:
        pytest.skip("only the kernel for sm_90 joins another")

    def function(x, deep, *weights):
        for _ in range(3):
            slow = functional.linear(deep, deep[:512] / 128).relu()
            first, second = (functional.linear(x, weight).relu() for weight in weights)
            x = functional.linear(first - second, weights[0])
            deep = deep + slow.mean(1, keepdim=True) / 8
        return [x, deep]

    inputs = [draw(3000, 1024), draw(1100, 16384), *draw(2, 1024, 1024, scale=1 / 32)]
    module = trace(function, inputs)
    if shifted:
        x = inputs[shifted]
        inputs[shifted] = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    run = compile_graph(module, Options()).forward
    assert "joins the step before" in capfd.readouterr().err
    results = [run(list(inputs)) for _ in range(4 * CALLS_BEFORE_A_GRAPH)]
    for pair in zip(results[0], function(*(x.double() for x in inputs)), strict=True):
        assert relative_error(*pair) < 2e-2
    assert all(all(map(torch.equal, found, results[0])) for found in results)


def test_siblings_of_any_widths_share_a_launch():
    def project(x, *tensors):
        return [functional.linear(x, *pair) for pair in zip(tensors[:3], tensors[3:], strict=True)]

    widths = (1000, 136, 39)
    inputs = draw(77, 328), *(draw(n, 328, scale=0.05) for n in widths), *(draw(n) for n in widths)
    module = trace(project, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, project, inputs)
    assert names == ["fw_matmul"]


def test_a_right_operand_may_be_shared_by_the_batch():
    def function(x, w):
        return [torch.bmm(x, w.expand(5, -1, -1)).relu()]

    inputs = draw(5, 200, 72), draw(72, 136)
    module = trace(function, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert names == ["fw_matmul"]


@pytest.mark.parametrize("shifted", range(4))
def test_a_misaligned_tensor_is_left_to_the_library(shifted):
    inputs = list(block_inputs(300))
    module = trace(block, inputs)
    x = inputs[shifted]
    inputs[shifted] = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert_right(run_graph(module, inputs), block, inputs)


def test_tf32_ends_when_it_is_turned_off():
    run = fatwood.compile(block, strict=True)
    inputs = block_inputs(300, dtype=torch.float32)
    exact = block(*(x.double() for x in inputs))[0]
    with graphs_for_short_plans():
        for allowed in (True, False, True):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            for _ in range(CALLS_BEFORE_A_GRAPH):
                assert (relative_error(run(*inputs)[0], exact) > 1e-5) == allowed


def test_fp8_has_its_scales_in_the_epilogue():
    if gpu_architecture() < 89:
        pytest.skip("FP8 needs sm_89")
    run = fatwood.compile(block, strict=True, precision="fp8")
    inputs = block_inputs(1100, width=528)
    run(*inputs), run(*inputs)
    found, names = launched(lambda: run(*inputs))
    assert relative_error(found[0], block(*(x.double() for x in inputs))[0]) < 0.05
    assert names[-1] == "fw_matmul"
    assert all(name.startswith("fw_") for name in names)


def test_every_timed_way_is_right_in_a_graph(monkeypatch):
    monkeypatch.delenv("FATWOOD_DISABLE")
    run = fatwood.compile(block, strict=True, mode="max-autotune")
    with graphs_for_short_plans():
        for _ in range(2 * CALLS_BEFORE_A_GRAPH):
            inputs = block_inputs(700)
            assert_right(run(*inputs), block, inputs)
    assert fatwood.stats().cuda_graph_runs


def test_gradients_have_every_layout():
    inputs = [x.requires_grad_() for x in block_inputs(1000)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    wanted = torch.autograd.grad(block(*exact)[0].square().sum(), exact)
    run = fatwood.compile(block, strict=True)
    for _ in range(3):
        found = torch.autograd.grad(run(*inputs)[0].float().square().sum(), inputs)
    for pair in zip(found, wanted, strict=True):
        assert relative_error(*pair) < 1e-2


def test_results_are_repeatable_when_the_depth_is_split():
    inputs = draw(128, 8192), draw(8192, 256)
    module = trace(lambda x, w: [x @ w], inputs)
    first, *others = (run_graph(module, inputs)[0] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "activation",
    [functional.silu, torch.sigmoid, lambda x: 1 + x.tanh(), lambda x: x.tanh() * x],
    ids=["silu", "sigmoid", "tanh_beside_one", "tanh_in_full"],
)
def test_the_cheap_activations_of_an_epilogue_are_right_to_their_last_bit(activation, dtype):
    def function(x, identity):
        return [activation((x @ identity).float()).to(dtype)]

    sizes = torch.logspace(-4, 4, 512, device="cuda")[:, None]
    inputs = draw(512, 64, dtype=dtype).sign() * sizes.to(dtype), torch.eye(64, device="cuda", dtype=dtype)
    module = trace(function, inputs)
    (found,), names = launched(lambda: run_graph(module, inputs))
    assert names == ["fw_matmul"]
    exact = activation(inputs[0].double())
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=3e-7)
