"""Real architectures in small configurations. Each builder gives a module and its keyword arguments."""

import functools

import torch

from workloads import import_geometric

TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "use_cache": False}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
SEQ2SEQ = {
    "vocab_size": 96,
    "d_model": 32,
    "use_cache": False,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}


def tokens():
    return torch.randint(3, 90, (2, 12))


def padded_text():
    return {"input_ids": tokens(), "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()}


def labelled_text():
    return padded_text() | {"labels": tokens()}


def transformer(kind, settings, make_inputs):
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**settings)), make_inputs()


def vision(name, side=64, **settings):
    import timm

    return timm.create_model(name, num_classes=10, **settings), {"x": torch.randn(2, 3, side, side)}


def diffuser(kind, settings, make_inputs):
    import diffusers

    return getattr(diffusers, kind)(**settings), make_inputs()


def graph_network(kind, **settings):
    model = getattr(import_geometric().nn, kind)(12, 16, num_layers=2, out_channels=5, **settings)
    return model, {"x": torch.randn(40, 12), "edge_index": torch.randint(0, 40, (2, 150))}


def speech():
    return {"input_features": torch.randn(2, 8, 40), "labels": tokens()}


def noisy_image():
    return {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 700])}


def flux_inputs():
    return {
        "hidden_states": torch.randn(1, 16, 4),
        "encoder_hidden_states": torch.randn(1, 6, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.zeros(6, 3),
    }


UNET = {
    "in_channels": 4,
    "out_channels": 4,
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 8,
}
TRANSFORMERS = {
    "bert": ("BertForMaskedLM", TEXT, labelled_text),
    "deberta": (
        "DebertaV2Model",
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        padded_text,
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False},
        labelled_text,
    ),
    "llama": ("LlamaForCausalLM", DECODER, labelled_text),
    "qwen3": ("Qwen3ForCausalLM", DECODER, labelled_text),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 4}, labelled_text),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT | {"use_cache": False}, labelled_text),
    "bloom": (
        "BloomForCausalLM",
        {"vocab_size": 96, "hidden_size": 32, "n_head": 4, "use_cache": False},
        labelled_text,
    ),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}, labelled_text),
    "t5": (
        "T5ForConditionalGeneration",
        SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
        labelled_text,
    ),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ, labelled_text),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20},
        speech,
    ),
    "wav2vec2": (
        "Wav2Vec2Model",
        TEXT
        | {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8},
        lambda: {"input_values": torch.randn(2, 200)},
    ),
    "mamba": (
        "MambaForCausalLM",
        {"vocab_size": 96, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1, "use_cache": False},
        labelled_text,
    ),
    "vit": (
        "ViTModel",
        TEXT | {"image_size": 16, "patch_size": 4},
        lambda: {"pixel_values": torch.randn(2, 3, 16, 16)},
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16},
        lambda: {"pixel_values": torch.randn(2, 3, 64, 64)},
    ),
}
DIFFUSERS = {
    "unet": (
        "UNet2DModel",
        UNET
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        noisy_image,
    ),
    "autoencoder": (
        "AutoencoderKL",
        UNET | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
        lambda: {"sample": torch.randn(2, 4, 8, 8)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {
            "in_channels": 4,
            "num_layers": 1,
            "num_single_layers": 1,
            "attention_head_dim": 16,
            "num_attention_heads": 2,
        }
        | {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
        flux_inputs,
    ),
}

ARCHITECTURES = {
    **{name: functools.partial(transformer, *recipe) for name, recipe in TRANSFORMERS.items()},
    **{name: functools.partial(diffuser, *recipe) for name, recipe in DIFFUSERS.items()},
    "resnet": functools.partial(vision, "test_resnet"),
    "efficientnet": functools.partial(vision, "test_efficientnet"),
    "convnext": functools.partial(vision, "test_convnext"),
    "nfnet": functools.partial(vision, "test_nfnet"),
    "mixer": functools.partial(vision, "mixer_s16_224", img_size=64),
    "swin": functools.partial(
        vision,
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 4),
    ),
    "densenet": functools.partial(vision, "densenet121", growth_rate=4, block_config=(2, 2)),
    "graph_sage": functools.partial(graph_network, "GraphSAGE"),
    "gcn": functools.partial(graph_network, "GCN"),
    "gat": functools.partial(graph_network, "GAT", heads=2),
    "gin": functools.partial(graph_network, "GIN"),
    "edge_cnn": functools.partial(graph_network, "EdgeCNN"),
}
