"""Whole jobs at the sizes that people run them: `race.py --suite jobs`.

Each is written as its library's manual would have it, with default settings. Weights are seeded
and random. The CPU sizes suit two cores.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from workloads import Workload, _dtype, _tokens


def _built(device: str, dtype: torch.dtype, build: Callable[[], Any]) -> Any:
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            return build()
    finally:
        torch.set_default_dtype(torch.float32)


def _llama(device: str, dtype: torch.dtype) -> Any:
    """Llama 3.2 1B on CUDA, and SmolLM2 135M on the CPU."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "vocab_size")
    sizes = (2048, 8192, 16, 32, 8, 128256) if device == "cuda" else (576, 1536, 30, 9, 3, 49152)
    config = hf.LlamaConfig(**dict(zip(names, sizes, strict=True)), tie_word_embeddings=True)
    return _built(device, dtype, lambda: hf.LlamaForCausalLM(config))


def _chat(model: Any, device: str, rows: int, static: bool = False) -> Workload:
    """Sample a reply to a prompt. Only a static cache lets Inductor use CUDA graphs."""
    prompt, reply = (64, 128) if device == "cuda" else (32, 24)
    ids = _tokens(device, rows, prompt)
    mask = torch.ones_like(ids)
    for row in range(1, rows):
        mask[row, : row * 5 % prompt] = 0
    settings: dict[str, Any] = {"attention_mask": mask, "pad_token_id": 0, "disable_compile": True}
    settings |= {"min_new_tokens": reply, "max_new_tokens": reply}
    if static:
        settings["past_key_values"] = hf.StaticCache(config=model.config, max_cache_len=prompt + reply)
        with torch.no_grad():
            model(ids, past_key_values=settings["past_key_values"])

    def generate(**options: Any) -> Any:
        if static:
            settings["past_key_values"].reset()
        return model.generate(ids, **settings, **options)

    def logits_of_fixed_tokens() -> torch.Tensor:
        fixed = {"prefix_allowed_tokens_fn": lambda _, so_far: [len(so_far)], "do_sample": False}
        return torch.stack(generate(**fixed, output_logits=True, return_dict_in_generate=True).logits[::8])

    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
    return Workload(model.eval(), lambda: generate(**sampling), warmup_steps=2, check=logits_of_fixed_tokens)


def chat(device: str) -> Workload:
    return _chat(_llama(device, torch.bfloat16), device, rows=1)


def chat_static(device: str) -> Workload:
    return _chat(_llama(device, torch.bfloat16), device, rows=1, static=True)


def chat_batch(device: str) -> Workload:
    return _chat(_llama(device, torch.bfloat16), device, rows=16 if device == "cuda" else 4, static=True)


def chat_experts(device: str) -> Workload:
    large = device == "cuda"
    config = hf.Qwen3MoeConfig(
        hidden_size=2048 if large else 512,
        moe_intermediate_size=768 if large else 256,
        num_hidden_layers=8 if large else 4,
        num_experts=64 if large else 16,
        num_experts_per_tok=8 if large else 4,
        num_attention_heads=16 if large else 8,
        num_key_value_heads=4,
        vocab_size=151936 if large else 32000,
        initializer_range=0.004,  # Small experts, so that a tie in routing hardly moves the logits.
    )
    return _chat(
        _built(device, torch.bfloat16, lambda: hf.Qwen3MoeForCausalLM(config)), device, 1, static=True
    )


def _training(model: Any, device: str, loss_of: Callable[[], torch.Tensor]) -> Workload:
    """Mixed precision on CUDA, clipped gradients and fused AdamW."""
    trained = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.detach()

    return Workload(model, step, training=True)


def pretrain(device: str) -> Workload:
    config = hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    model = _built(device, torch.float32, lambda: hf.GPT2LMHeadModel(config))
    ids = _tokens(device, 16, 1024) if device == "cuda" else _tokens(device, 1, 128)
    return _training(model, device, lambda: model(ids, labels=ids).loss)


def small_train(device: str) -> Workload:
    """A transformer of four narrow layers, whose step in eager waits for the host and not for the GPU."""
    sizes = {"vocab_size": 512, "n_positions": 128, "n_embd": 128, "n_layer": 4, "n_head": 4}
    config = hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **sizes)
    model = _built(device, torch.float32, lambda: hf.GPT2LMHeadModel(config))
    ids = _tokens(device, 8, 128) % config.vocab_size
    return _training(model, device, lambda: model(ids, labels=ids).loss)


def lora(device: str) -> Workload:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(_llama(device, _dtype(device)), adapters)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=1e-3)
    ids = _tokens(device, 4, 1024) if device == "cuda" else _tokens(device, 1, 128)
    return _training(model, device, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss)


def classify(device: str) -> Workload:
    """ResNet-50 from scratch, channels last, with each block's last scale at zero as in the usual recipe."""
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    for name, weight in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            weight.data.zero_()
    model = model.to(device, memory_format=torch.channels_last)
    images = torch.randn(128 if device == "cuda" else 4, 3, 224, 224)
    images = images.to(device, memory_format=torch.channels_last)
    labels = torch.arange(len(images), device=device)
    return _training(model, device, lambda: model(images, labels=labels).loss)


def prefill(device: str) -> Workload:
    model = _llama(device, torch.bfloat16).eval()
    ids = _tokens(device, 4, 2048) if device == "cuda" else _tokens(device, 1, 256)
    return Workload(model, lambda: model(ids, use_cache=False, logits_to_keep=1).logits)


def decode_image(device: str) -> Workload:
    """The decoder of Flux's autoencoder, to 1024x1024 on CUDA."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
    ).decoder.to(device, _dtype(device))
    side = 128 if device == "cuda" else 16
    latents = torch.randn(1, 16, side, side).to(device, _dtype(device))
    return Workload(model.eval(), lambda: model(latents))


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    build.__name__: build
    for build in (
        chat,
        chat_static,
        chat_batch,
        chat_experts,
        pretrain,
        small_train,
        lora,
        classify,
        prefill,
        decode_image,
    )
}
