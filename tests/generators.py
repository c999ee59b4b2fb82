"""Small language models with each kind of cache, the settings of `generate`, and a comparison with eager."""

import torch
import transformers as hf

import fatwood
from architectures import DECODER, EXPERTS, SEQ2SEQ, TEXT

TOKENS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1, "use_cache": True}
T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
HYBRID = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 12}),
    "gemma2": ("Gemma2ForCausalLM", DECODER | HYBRID),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "opt": ("OPTForCausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("BloomForCausalLM", {"vocab_size": 96, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}),
    "mamba": (
        "MambaForCausalLM",
        {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    ),
    "lfm2": ("Lfm2ForCausalLM", DECODER | {"layer_types": ["conv", "full_attention"]}),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"forced_eos_token_id": None}),
}
SAMPLING = {"do_sample": True, "top_k": 0}
SETTINGS = {
    "greedy": {},
    "sampling": SAMPLING,
    "temperature": SAMPLING | {"temperature": 0.7},
    "top_k": SAMPLING | {"top_k": 9},
    "top_p": SAMPLING | {"top_p": 0.8},
    "min_p": SAMPLING | {"min_p": 0.1},
    "penalty": {"repetition_penalty": 1.7},
    "least_length": SAMPLING | {"min_new_tokens": 9, "eos_token_id": list(range(1, 60))},
    "suppressed": {"suppress_tokens": list(range(30, 80)), "begin_suppress_tokens": list(range(3, 30))},
    "several_ends": SAMPLING | {"eos_token_id": list(range(1, 16))},
    "outputs": {"return_dict_in_generate": True, "output_scores": True, "output_logits": True},
}
SETTINGS["all"] = {key: value for settings in SETTINGS.values() for key, value in settings.items()} | {
    "top_k": 20,
    "output_hidden_states": True,
}


def build(name, device="cpu", **changes):
    kind = getattr(hf, MODELS[name][0])
    model = kind(kind.config_class(**MODELS[name][1] | TOKENS | changes)).to(device).eval()
    for weight in model.parameters():
        weight.data *= 1 + 4 * (weight.dim() > 1 and name != "t5")  # Or one token would repeat.
    return model


def prompts(device, rows=1, length=6):
    """Each row after the first is padded."""
    ids = torch.randint(3, 90, (rows, length), generator=torch.Generator().manual_seed(length)).to(device)
    ids[1:, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def contents(value):
    """A result of `generate`, with its cache as plain containers."""
    if isinstance(value, hf.Cache | hf.cache_utils.CacheLayerMixin) or "Layer" in type(value).__name__:
        return type(value).__name__, contents(vars(value))
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    return [contents(item) for item in value] if isinstance(value, list | tuple) else value


def assert_close(actual, expected):
    if isinstance(expected, torch.Tensor):
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        tolerance = {"rtol": 1e-4, "atol": 1e-4 * scale} if expected.is_floating_point() else {}
        torch.testing.assert_close(actual, expected, **tolerance)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_close([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == expected


def seeded(generate, device, seed=0, **arguments):
    """The result, and the state in which the generator ends."""
    torch.manual_seed(seed)
    result = generate(**arguments)
    return contents(result), torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def assert_generates_as_eager(compiled, plain, device, seeds=3, **arguments):
    for seed in range(seeds):
        assert_close(seeded(compiled, device, seed, **arguments), seeded(plain, device, seed, **arguments))


def assert_ran_in_the_loop(steps):
    stats = fatwood.stats()
    assert stats.uncompiled == {}, stats.uncompiled
    assert stats.loop_runs >= steps
