"""transformers' `generate` inside a function that `fatwood.compile` runs by module."""

import pytest
import torch
import transformers

import fatwood
from architectures import DECODER
from support import on_each_device

MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4)
    ),
    "sliding": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**DECODER, sliding_window=12)
    ),
}
WAYS = {
    "greedy": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "sampling": {"do_sample": True, "top_k": 20},
    "beams": {"num_beams": 3},
}


@on_each_device
@pytest.mark.parametrize("is_padded", [False, True], ids=["one", "padded"])
@pytest.mark.parametrize(
    ("kind", "way"), [*(("gpt2", way) for way in WAYS), ("sliding", "greedy"), ("sliding", "static")]
)
def test_generation_gives_eagers_tokens_from_few_graphs(kind, way, is_padded, device):
    model = MODELS[kind]().to(device).eval()
    for weight in model.parameters():
        weight.data *= 1 + 4 * (weight.dim() > 1)  # Or one token would repeat.
    count = 200 if (kind, is_padded) == ("gpt2", False) else 40

    def generate():
        torch.manual_seed(0)
        prompts = torch.randint(3, 90, (1 + is_padded, 6), device=device)
        prompts[1:, :2] = 0
        settings = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0, "eos_token_id": 1}
        return model.generate(prompts, attention_mask=prompts > 0, use_cache=True, **settings, **WAYS[way])

    assert torch.equal(fatwood.compile(generate)(), generate())
    stats = fatwood.stats()
    assert stats.uncompiled == {}
    assert stats.graphs <= 4
    assert stats.runs >= count - 8
