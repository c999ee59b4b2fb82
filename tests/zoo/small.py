"""Makes any model of transformers small, by the names of the settings in its default configuration."""

import re

import torch
import transformers

LAYERS, WINDOW = 2, 24

# The first pattern that matches the whole name of a setting gives the greatest value that it may have.
SIZES = {
    r".*vocab.*(size|input|base)|.*_group_vocab": 128,
    r"(hidden|embedding|.*_embedding)_size|d_model|n_embd|(emb|embedding|word_embed_proj)_dim": 32,
    r"(out|attention|cross_attention|downsample)_hidden_size": 32,
    r"adapter_(in|out)_dim|hidden_size_global|lru_width": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 48,
    r"qk_head_dim|mamba_(d_head|headdim)": 16,
    r".*head_?dim|.*head_size|d_head|dim_head|d_kv|kv_channels|rotary_dim": 8,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r".*heads|n_head": 4,
    r"(num|n)_(.*_)?(layers?|blocks)|(en|de)coder_layers|depth|num_layers_per_stack": LAYERS,
    r".*experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group|num_expert_group": 2,
    r"attn_layer_period|index_(compression|block_size|topk_blocks|num_.*_tokens)": 2,
    r"attn_layer_offset|topk_group|n_shared_experts|n_groups|first_k_dense_replace|num_dense_layers": 1,
    r".*(num|routed|local)_experts|zero_expert_num": 4,
    r"index_topk|indexer_budget": 20,
    r".*rank|.*state_size|mamba_d_state|hidden_size_per_layer_input|router_hidden_size|.*_embed_dim": 8,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention": WINDOW,
    r"(mamba_)?chunk_size": 16,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 512,
}
# Some models have no default for these, and cannot do without.
REQUIRED = "head_dim num_key_value_heads n_routed_experts n_shared_experts num_experts_per_tok".split()
TOKENS = {"pad": 0, "eos": 1, "bos": 2, "decoder_start": 2}
PER_LAYER = r".*layer.*|.*_types|.*_pattern|.*_list"  # Lists that may have an entry for each layer.


def settings_for(default):
    """The arguments of a configuration that is like `default`, but small."""
    settings = {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = settings_for(value) | {"model_type": value.model_type}
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = TOKENS.get(name.partition("_token_")[0], 127)
        elif type(value) is int or (value is None and name in REQUIRED):
            most = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
            if most and (value is None or most < value):
                settings[name] = most
    if "kv_lora_rank" in settings:  # Latent attention has keys for each head.
        settings |= {name: 4 for name in settings if name.endswith("key_value_heads")}
    return settings | _one_layer_of_each_kind(default)


def _one_layer_of_each_kind(default):
    count = vars(default).get("num_hidden_layers")
    lists = {
        name: value
        for name, value in vars(default).items()
        if isinstance(value, list | tuple) and len(value) == count and re.fullmatch(PER_LAYER, name)
    }
    if not lists:
        return {}
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({*map(kinds.index, kinds), *range(min(LAYERS, count))})
    for layer in kept[::-1]:  # A layer goes if others show all that it does.
        others = [n for n in kept if n != layer]
        if len(others) >= LAYERS and all(any(v[n] == v[layer] for n in others) for v in lists.values()):
            kept = others
    return {name: [value[n] for n in kept] for name, value in lists.items()} | {
        "num_hidden_layers": len(kept)
    }


def merged(settings, changes):
    """A change to `...` leaves that setting to its default."""
    result = dict(settings)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if is_nested else value
    return {name: value for name, value in result.items() if value is not ...}


def configuration(kind, changes=None):
    return kind(**merged(settings_for(kind()), changes or {}))


@torch.no_grad()
def scrambled(model):
    """New weights are so small, and so many are zero, that a fault in a layer would hardly show."""
    for weight in model.parameters():
        if weight.dim() > 1:
            inputs = weight.shape[-1] if weight.dim() < 4 else weight[0].numel()
            weight.normal_(std=max(inputs, 8) ** -0.5)
        elif weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.eval()
