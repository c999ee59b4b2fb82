"""How near an 8B Llama decodes to the GPU's bandwidth: in bfloat16, with a long cache, and in NF4.

A token's time is the difference between a long and a short reply, so that reading the prompt does not count.
The floor is the bytes of the weights and of the cache, at the rate of a copy.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

import fatwood
from jobs import _built
from workloads import _tokens, quantize

SHORT, LONG = 16, 112


def seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def bandwidth() -> float:
    source, target = torch.ones(2, 2**30, dtype=torch.uint8, device="cuda")
    return (
        2
        * source.nbytes
        * 10
        / min(seconds(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(3))
    )


def measure(title: str, model: Any, generate: Callable[..., Any], cached: int, rate: float) -> None:
    config = model.config
    keys = torch.randn(1, config.num_key_value_heads, cached, config.head_dim, device="cuda").bfloat16()
    prompt = _tokens("cuda", 1, cached + 16)

    def reply(tokens: int) -> float:
        cache = hf.DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(keys, keys, layer)
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        mask = torch.ones_like(prompt)
        return seconds(lambda: generate(prompt, attention_mask=mask, past_key_values=cache, **settings))

    times = [(reply(SHORT), reply(LONG)) for _ in range(5)]
    token = (min(long for _, long in times) - min(short for short, _ in times)) / (LONG - SHORT)
    weights = sum(t.nbytes for name, t in model.state_dict().items() if "embed_tokens" not in name)
    floor = (weights + 2 * config.num_hidden_layers * keys.nbytes) / rate
    print(
        f"{title:22} {token * 1e3:6.2f} ms a token, floor {floor * 1e3:.2f} ms, {floor / token:.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["bfloat16", "nf4"])
    config = hf.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=131072,
    )
    rate = bandwidth()
    print(f"A copy moves {rate / 1e12:.2f} TB/s.")
    for name in parser.parse_args().formats:
        model = _built("cuda", torch.bfloat16, lambda: hf.LlamaForCausalLM(config)).eval()
        if name == "nf4":
            model = quantize(model, "cuda")
        generate = fatwood.compile(model.generate)
        measure(name, model, generate, 48, rate)
        if name == "bfloat16":
            measure(f"{name}, 32,000 cached", model, generate, 32_000, rate)


if __name__ == "__main__":
    main()
