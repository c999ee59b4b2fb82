"""LoRA's small product as one more step of the large matmul, against float64."""

import random

import pytest
import torch
from torch.nn import functional

import fatwood
from support import (
    CALLS_BEFORE_A_GRAPH,
    mostly_swept,
    needs_gpu,
    needs_hopper,
    relative_error,
    run_graph,
    trace,
)
from test_tiled import assert_right, draw, laid_out, launched, random_side

pytestmark = [needs_gpu, needs_hopper("only Hopper's kernel takes a second product")]

EPILOGUES = [lambda y, like: [y], lambda y, like: [y + like], lambda y, like: [y, functional.silu(like) * y]]


@pytest.mark.parametrize("seed", mostly_swept(range(200), *range(24)))
def test_random_shapes_layouts_and_ranks_are_one_kernel(seed, monkeypatch):
    monkeypatch.setenv("FATWOOD_DISABLE", "cublas,find_skinny,decompose_matvec")
    chance = random.Random(seed)
    dtype, scale = chance.choice([torch.bfloat16, torch.float16]), chance.choice([1, 0.5, -1.7])
    rows, columns, rank = random_side(chance), random_side(chance, 8), chance.choice([8, 16, 24, 64])
    depth, is_biased = rank + random_side(chance, 8), chance.random() < 0.5
    shapes = (rows, depth), (depth, columns), (rows, rank), (rank, columns)
    operands = [
        laid_out(draw(*shape, dtype=dtype, scale=shape[0] ** -0.5 if n % 2 else 1), chance.random() < 0.5, 8)
        for n, shape in enumerate(shapes)
    ]

    def function(x, weight, narrow, widening, like, bias):
        base = torch.addmm(bias, x, weight) if is_biased else x @ weight
        return EPILOGUES[seed % len(EPILOGUES)](base + narrow @ widening * scale, like)

    inputs = *operands, draw(rows, columns, dtype=dtype), draw(columns, dtype=dtype)
    module = trace(function, inputs)
    found, names = launched(lambda: run_graph(module, inputs))
    assert_right(found, function, inputs)
    assert names == ["fw_matmul"]


def test_the_library_takes_a_call_whose_small_operand_is_misaligned():
    def function(x, weight, bias, narrow, widening):
        return [(functional.linear(x, weight, bias) + narrow @ widening * 0.5).relu()]

    run = fatwood.compile(function, strict=True)
    large = draw(256, 512), draw(384, 512, scale=0.05), draw(384)
    for offset in [0] * CALLS_BEFORE_A_GRAPH + [1, 1, 0]:
        inputs = *large, draw(256, 16), draw(16 * 384 + 1, scale=0.25)[offset:][: 16 * 384].view(16, 384)
        assert_right(run(*inputs), function, inputs)
    assert fatwood.stats().runs >= CALLS_BEFORE_A_GRAPH


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_model_with_adapters_gets_eagers_gradients_from_graphs(is_whole):
    import peft
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=30001, num_hidden_layers=2, **sizes)
    base = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, adapters)
    compiled = model if is_whole else fatwood.compile(model, strict=True)

    def step(ids, model=compiled):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def gradients():
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])

    run, ids = (
        fatwood.compile(step, strict=True) if is_whole else step,
        torch.randint(30001, (4, 512), device="cuda"),
    )
    seen = [(run(ids), gradients()) for _ in range(3 * CALLS_BEFORE_A_GRAPH)]
    loss = step(ids, model)
    for ours, our_gradients in seen:
        assert relative_error(ours, loss) < 1e-3
        assert relative_error(our_gradients, gradients()) < 3e-2
    assert fatwood.stats().cuda_graph_runs
