"""Mixtures of experts: grouped matmuls, matmuls with gathered weights, and the routing around them."""

import pytest
import torch
import transformers as hf
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import fatwood
from fatwood._inspect.explain import report_on
from generators import assert_generates_as_eager, assert_ran_in_the_loop, build, prompts
from support import (
    CALLS_BEFORE_A_GRAPH,
    assert_matches_eager,
    needs_gpu,
    needs_torch,
    on_each_device,
    relative_error,
    replay,
)

GROUPED = "aten._grouped_mm.default"
needs_grouped = needs_torch("2.10", "has no grouped matmul for every device")


def grouped(x, weights, ends):
    return torch._grouped_mm(x, weights, ends)


def operands(ends, rows, device, dtype=torch.bfloat16):
    x, weights = torch.randn(rows, 64), torch.randn(len(ends), 96, 64) / 8
    return x.to(device, dtype), weights.to(device, dtype).mT, torch.tensor(ends, device=device).int()


def steps_of(run, *inputs):
    """The names of the steps of each plan that ran."""
    graphs = report_on("a call", lambda: run(*inputs)).graphs
    return [{step.name for step in graph.plan.steps} for graph in graphs]


@needs_grouped
@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("ends", [[1], [0, 0, 2, 2, 3, 3], [40, 41, 41, 100]])
def test_a_grouped_matmul_matches_eager(ends, is_transposed, dtype, device):
    x, weights, offsets = operands(ends, ends[-1], device, dtype)
    weights = weights if is_transposed else weights.contiguous()
    actual, expected = replay(grouped, x, weights, offsets), grouped(x, weights, offsets)
    assert fatwood.stats().runs == 1
    torch.testing.assert_close(actual, expected, check_stride=True)


@needs_grouped
@on_each_device
def test_no_offsets_lead_outside_the_weights(device):
    run = fatwood.compile(grouped, strict=True, fallback=False)
    x, weights, offsets = operands([2, 3, 6], 6, device)
    for _ in range(2):
        run(x, weights, offsets)
    whole = torch.stack([*(x @ weights), x.new_zeros(6, 96)])
    for ends, groups in [
        ([1, 1, 4], [0, 2, 2, 2, 3, 3]),
        ([0, 0, 0], [3] * 6),
        ([-5, 2**31 - 1, 3], [1] * 6),
        ([4, 2, 5], [0, 0, 0, 0, 2, 3]),
    ]:
        actual = run(x, weights, offsets.new_tensor(ends))
        torch.testing.assert_close(actual, whole[groups, range(6)])
    assert fatwood.stats().runs == 5


@needs_grouped
@on_each_device
def test_only_many_rows_go_to_the_library(device):
    run = fatwood.compile(grouped, strict=True)
    for rows in (100, 120, 3, 200, 4):
        inputs = operands([1, 1, 2, rows], rows, device, torch.float32)
        for _ in range(3):
            torch.testing.assert_close(run(*inputs), grouped(*inputs))
        [steps] = steps_of(run, *inputs)
        assert (GROUPED in steps) == (rows > 4)
    assert not fatwood.stats().fallbacks


@needs_grouped
@needs_gpu
def test_the_librarys_grouped_matmul_runs_between_graphs():
    def surrounded(x, weights, ends):
        for _ in range(4):
            x = (x @ weights[0, :, :64]).tanh()
        return grouped(x, weights, ends)

    run = fatwood.compile(surrounded, strict=True)
    x, weights, offsets = operands([0] * 4, 100, "cuda", torch.float32)
    for n in range(3 * CALLS_BEFORE_A_GRAPH):
        offsets.copy_(torch.tensor([n, 30, 50 + n, 100]))
        assert relative_error(run(x, weights, offsets), surrounded(x, weights, offsets)) < 1e-5
    assert fatwood.stats().library_calls == {GROUPED: 1}
    assert fatwood.stats().cuda_graph_runs


@needs_grouped
def test_the_gradients_of_a_grouped_matmul_match_eager():
    x, weights, offsets = operands([1, 1, 2, 4], 4, "cpu", torch.float32)
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    run = fatwood.compile(grouped, strict=True)
    for _ in range(3):
        actual, expected = (
            torch.autograd.grad(f(x, weights, offsets).square().sum(), leaves) for f in (run, grouped)
        )
        torch.testing.assert_close(actual, expected)
    assert fatwood.stats().runs == 4


@on_each_device
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("rows", [3, 20])
def test_gathered_weights_are_not_copied(rows, side, device, largest_buffer):
    def gated(x, weights, ids):
        product = weights[ids] @ x[..., None] if side == "left" else x[:, None] @ weights[ids].mT
        gate, up = (product.flatten(1) + 1).chunk(2, dim=1)
        return gate.sigmoid() * up

    x, weights = torch.randn(rows, 256, device=device), torch.randn(5, 64, 256, device=device) / 16
    assert_matches_eager(gated, x, weights, torch.randint(-5, 5, (rows,), device=device), fallback=True)
    assert not fatwood.stats().library_calls
    assert largest_buffer() < weights[0].nbytes


def block_of(family, implementation, device):
    sizes = {"hidden_size": 64, "num_experts_per_tok": 4, "experts_implementation": implementation}
    if family == "qwen":
        config = hf.Qwen3MoeConfig(moe_intermediate_size=48, num_experts=24, norm_topk_prob=True, **sizes)
        block = Qwen3MoeSparseMoeBlock(config)
    else:
        block = MixtralSparseMoeBlock(hf.MixtralConfig(intermediate_size=48, num_local_experts=8, **sizes))
    for weight in block.requires_grad_(False).parameters():
        weight.normal_(std=0.125)
    return block.to(device).eval()


on_each_implementation = pytest.mark.parametrize(
    "implementation", [pytest.param("grouped_mm", marks=needs_grouped), "batched_mm"]
)


@on_each_device
@on_each_implementation
@pytest.mark.parametrize("family", ["qwen", "mixtral"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_block_of_experts_needs_no_step_of_aten(tokens, family, implementation, device):
    block = block_of(family, implementation, device)
    run = fatwood.compile(block, strict=True, fallback=False)
    for _ in range(4):
        x = torch.randn(1, tokens, 64, device=device)
        assert relative_error(run(x), block(x)) < 1e-5
    assert fatwood.stats().runs == 3


@on_each_device
@on_each_implementation
def test_the_decoding_loop_routes_with_no_step_of_aten(implementation, device):
    model = build("mixtral", device, experts_implementation=implementation)
    arguments = prompts(device) | {
        "min_new_tokens": 12,
        "max_new_tokens": 12,
        "do_sample": True,
        "top_p": 0.9,
    }
    generate = fatwood.compile(model).generate
    assert_generates_as_eager(generate, model.generate, device, **arguments)
    assert_ran_in_the_loop(8)
    [step] = [
        names for names in steps_of(lambda: generate(**arguments)) if {"fw_cutoff", "fw_argsort"} <= names
    ]
    assert not [name for name in step if name.startswith(("aten.", "transformers."))]


@on_each_device
@on_each_implementation
def test_a_block_of_experts_is_exported(implementation, device, tmp_path):
    block = block_of("qwen", implementation, "cpu")
    shapes = [{1: torch.export.Dim.AUTO}]
    fatwood.export(block, (torch.randn(1, 3, 64),), tmp_path / "model.fw", dynamic_shapes=shapes)
    x = torch.randn(1, 9, 64)
    found = fatwood.load(tmp_path / "model.fw", device=device)(x.numpy())
    assert relative_error(torch.from_numpy(found), block(x)) < 1e-5


@on_each_device
@pytest.mark.parametrize("shape", [(1, 8), (16, 64), (2, 257), (3, 1000), (40, 200)])
def test_short_sorts_are_stable(shape, device):
    x = torch.randint(0, 9, shape, device=device).float()
    x[:, 3] = torch.nan
    assert_matches_eager(lambda x: [x.argsort(stable=True), x.argsort(stable=True, descending=True)], x)
