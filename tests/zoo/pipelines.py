"""Pipelines of diffusers, with prompts of changing lengths and pictures of changing sizes.

They are given embedded prompts. Text encoders are among the embedding models.
"""

import functools
import inspect

import diffusers as df
import torch

from zoo import small
from zoo.trial import Case

WIDTH = 32  # Of an embedded token.
SIZES = ((32, 64), (64, 96), (64, 32), (32, 32), (64, 64), (96, 32))
LENGTHS = (5, 9, 7, 12, 6, 11)

BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
UNET = BLOCKS | {"cross_attention_dim": WIDTH, "sample_size": 8}
UNET["down_block_types"] = "DownBlock2D", "CrossAttnDownBlock2D"
UP = {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}
LATENTS = {"in_channels": 4, "out_channels": 4}
FLUX = HEADS | {"num_single_layers": 1, "joint_attention_dim": WIDTH, "in_channels": 16}
FLOW = df.FlowMatchEulerDiscreteScheduler


def autoencoder(kind=df.AutoencoderKL, **settings):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    sizes = {"block_out_channels": (8, 8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    return kind(**blocks, **sizes, latent_channels=4, **settings)


def flow_autoencoder():
    return autoencoder(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)


def video_autoencoder(kind):
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return kind(**sizes, latents_mean=[0.1] * 4, latents_std=[1.5] * 4)


def stable_diffusion(scheduler=df.DDIMScheduler, **settings):
    unet = df.UNet2DConditionModel(**UNET, **UP, **settings)
    return {"unet": unet, "vae": autoencoder(), "scheduler": scheduler()}


def stable_diffusion_xl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    return stable_diffusion(
        df.EulerDiscreteScheduler, **added, projection_class_embeddings_input_dim=WIDTH + 6 * 8
    )


def controlnet():
    control = df.ControlNetModel(**{k: v for k, v in UNET.items() if k != "sample_size"}, **CONDITIONING)
    return stable_diffusion(df.UniPCMultistepScheduler) | {"controlnet": control}


CONDITIONING = {"conditioning_embedding_out_channels": (4, 4, 8)}


def transformer(model, vae=flow_autoencoder, scheduler=FLOW):
    return {"transformer": model, "vae": vae(), "scheduler": scheduler()}


def stable_diffusion_3():
    widths = dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH)
    return transformer(df.SD3Transformer2DModel(**HEADS | {"num_layers": 2}, **LATENTS, **widths))


def flux():
    return transformer(
        df.FluxTransformer2DModel(**FLUX, pooled_projection_dim=WIDTH, axes_dims_rope=(4, 4, 8))
    )


def flux_2():
    model = df.Flux2Transformer2DModel(**FLUX, axes_dims_rope=(4, 4, 4, 4), guidance_embeds=False)
    return transformer(model, functools.partial(autoencoder, df.AutoencoderKLFlux2))


def chroma():
    sizes = {"approximator_hidden_dim": 32, "approximator_layers": 1, "axes_dims_rope": (4, 4, 8)}
    return transformer(df.ChromaTransformer2DModel(**FLUX, **sizes))


def pixart():
    model = df.PixArtTransformer2DModel(
        **HEADS,
        cross_attention_dim=32,
        caption_channels=WIDTH,
        sample_size=64,
        use_additional_conditions=False,
    )
    return transformer(model, autoencoder, df.DPMSolverMultistepScheduler)


def sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
    model = df.SanaTransformer2DModel(**HEADS, **LATENTS, **cross, caption_channels=WIDTH)
    half = {"block_types": ("ResBlock", "EfficientViTBlock"), "block_out_channels": (8, 8)}
    half |= {"layers_per_block": (1, 1), "qkv_multiscales": ((), (5,))}
    halves = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()}
    vae = functools.partial(df.AutoencoderDC, **halves, latent_channels=4, attention_head_dim=4)
    return transformer(model, vae, df.DPMSolverMultistepScheduler)


def aura_flow():
    sizes = {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "caption_projection_dim": 32}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16}
    return transformer(
        df.AuraFlowTransformer2DModel(**sizes, **heads, joint_attention_dim=WIDTH), autoencoder
    )


def cogview_4():
    sizes = {"text_embed_dim": WIDTH, "time_embed_dim": 16, "condition_dim": 8}
    return transformer(df.CogView4Transformer2DModel(**HEADS, **LATENTS, **sizes))


def lumina_2():
    sizes = {"hidden_size": 24, "num_layers": 1, "num_refiner_layers": 1, "multiple_of": 16}
    heads = {"num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (4, 4, 4)}
    return transformer(df.Lumina2Transformer2DModel(**sizes, **heads, in_channels=4, cap_feat_dim=WIDTH))


def qwen_image():
    model = df.QwenImageTransformer2DModel(
        **HEADS, in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(8, 4, 4)
    )
    return transformer(model, functools.partial(video_autoencoder, df.AutoencoderKLQwenImage))


def wan():
    model = df.WanTransformer3DModel(**HEADS, **LATENTS, text_dim=WIDTH, ffn_dim=32, rope_max_seq_len=32)
    return transformer(model, functools.partial(video_autoencoder, df.AutoencoderKLWan))


def ltx():
    model = df.LTXVideoTransformer3DModel(**HEADS, **LATENTS, cross_attention_dim=32, caption_channels=WIDTH)
    half = {
        "block_out_channels": (8, 8),
        "layers_per_block": (1, 1, 1),
        "spatio_temporal_scaling": (True, False),
    }
    halves = half | {f"decoder_{name}": value for name, value in half.items()}
    return transformer(model, functools.partial(df.AutoencoderKLLTXVideo, **halves, latent_channels=4))


def ddpm():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return {"unet": df.UNet2DModel(**BLOCKS, **blocks, sample_size=8), "scheduler": df.DDPMScheduler()}


PARTS = {
    "AuraFlowPipeline": aura_flow,
    "ChromaPipeline": chroma,
    "CogView4Pipeline": cogview_4,
    "DDPMPipeline": ddpm,
    "Flux2KleinPipeline": flux_2,
    "FluxPipeline": flux,
    "LatentConsistencyModelPipeline": functools.partial(
        stable_diffusion, df.LCMScheduler, time_cond_proj_dim=16
    ),
    "LTXPipeline": ltx,
    "Lumina2Pipeline": lumina_2,
    "PixArtSigmaPipeline": pixart,
    "QwenImagePipeline": qwen_image,
    "SanaPipeline": sana,
    "StableDiffusion3Pipeline": stable_diffusion_3,
    "StableDiffusionControlNetPipeline": controlnet,
    "StableDiffusionImg2ImgPipeline": functools.partial(stable_diffusion, df.EulerAncestralDiscreteScheduler),
    "StableDiffusionPipeline": stable_diffusion,
    "StableDiffusionXLPipeline": stable_diffusion_xl,
    "WanPipeline": wan,
}


def build(name):
    kind, parts = getattr(df, name), PARTS[name]()
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            small.scrambled(part)
    absent = {n: None for n, p in inspect.signature(kind).parameters.items() if p.default is p.empty}
    pipeline = kind(**absent | parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, turn, device):
    """Each pipeline is given those of these arguments that it takes."""
    (height, width), length = SIZES[turn], LENGTHS[turn]
    arguments = {"height": height, "width": width, "num_frames": 5}
    if hasattr(pipeline, "unet"):
        arguments["image"] = torch.rand(1, 3, height, width)
    for prefix in ("", "negative_"):
        mask = torch.ones(1, length, dtype=torch.bool)
        arguments[f"{prefix}prompt_embeds"] = torch.randn(1, length, WIDTH)
        arguments[f"{prefix}pooled_prompt_embeds"] = torch.randn(1, WIDTH)
        arguments |= {f"{prefix}prompt_attention_mask": mask, f"{prefix}prompt_embeds_mask": mask}
    arguments = {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}
    arguments |= {"negative_prompt": None, "use_resolution_binning": False, "batch_size": 2 + turn}
    arguments |= {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(turn)}
    taken = inspect.signature(pipeline.__call__).parameters
    pictures = pipeline(**{name: x for name, x in arguments.items() if name in taken}, output_type="np")[0]
    return torch.from_numpy(pictures)


CASES = {name: Case(functools.partial(build, name), draw) for name in PARTS}
