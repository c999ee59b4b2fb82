"""Each class that `AutoModelForCausalLM` can give, with prompts of changing lengths."""

import functools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from zoo import small
from zoo.trial import Case

LENGTHS, NEW_TOKENS = (5, 9, 7, 12, 6, 11), 5

# What the general rule gets wrong.
SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
GEMMA_3N = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": SLIDING_AND_FULL * 2}
GEMMA_3N |= {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
ZAMBA = {"attention_hidden_size": ..., "attention_head_dim": ..., "kv_channels": ..., "mamba_headdim": ...}
ZAMBA |= {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
EXCEPTIONS = {
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "BigBirdForCausalLM": {"attention_type": "original_full"},  # Its other kind is not causal.
    "BltForCausalLM": {"num_hidden_layers": 2},
    "CohereCompassForCausalLM": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        }
    },
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekV4ForCausalLM": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3}
    },
    "DoryForCausalLM": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": ...},
    "Gemma3nForCausalLM": GEMMA_3N,
    "Gemma3nForConditionalGeneration": {
        "text_config": GEMMA_3N,
        "vision_config": {"architecture": "test_convnext"},
    },
    "GraniteMoeHybridForCausalLM": {"layer_types": ["linear_attention", "full_attention"]},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]]},
    "HrmTextForCausalLM": {"num_hidden_layers": 1, "num_layers_per_stack": ..., "H_cycles": 1, "L_cycles": 2},
    "Kolibri1_1ForCausalLM": {
        "kv_source_layers": ...,
        "index_layers": ...,
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
    },
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "Llama4ForCausalLM": {
        "moe_layers": [1],
        "no_rope_layers": [1, 0],
        "layer_types": ...,
        "num_hidden_layers": 2,
    },
    "Mamba2ForCausalLM": {"head_dim": 16},
    "MusicgenForCausalLM": {"decoder_start_token_id": 2},
    "MusicgenMelodyForCausalLM": {"decoder_start_token_id": 2},
    "Qwen4ExpForCausalLM": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 20, "indexer_compress_ratio": 2},
    "RecurrentGemmaForCausalLM": {"block_types": ["recurrent", "attention"]},
    "ReformerModelWithLMHead": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 32]}
    | {"attn_layers": ["local", "local"], "num_hidden_layers": 2},
    "xLSTMForCausalLM": {"hidden_size": 128, "embedding_dim": 128},
    "XmodForCausalLM": {"default_language": "en_XX"},
    "ZambaForCausalLM": ZAMBA,
    "Zamba2ForCausalLM": ZAMBA,
}


def build(name):
    if name.endswith("AssistantForCausalLM"):
        raise ValueError("it only drafts tokens for another model")
    kind = getattr(transformers, name)
    config = small.configuration(kind.config_class, EXCEPTIONS.get(name))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return small.scrambled(kind(config))


def generate(model, turn, device):
    tokens = torch.randint(3, 90, (getattr(model.config, "num_codebooks", 1), LENGTHS[turn])).to(device)
    result = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        num_return_sequences=1,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return result.sequences, result.logits


CASES = {
    name: Case(functools.partial(build, name), generate)
    for name in sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()), key=str.lower)
}
