"""Runs a FluxPipeline with its transformer and its VAE compiled, and compares the images with eager's.

The components are small and random, so nothing is downloaded. For the real model, replace `small_pipeline()`
by `FluxPipeline.from_pretrained(...)`: the two lines that compile stay the same.
"""

import sys

import diffusers
import peft
import torch

import fatwood

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def small_pipeline() -> diffusers.FluxPipeline:
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=48,
        pooled_projection_dim=24,
        axes_dims_rope=(8, 12, 12),
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(32, 64),
        shift_factor=0.1,
    )
    transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae.eval(), None, None, None, None, transformer.eval()
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE)


def main() -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    pipeline = small_pipeline()
    prompt = {
        "prompt_embeds": torch.randn(1, 12, 48, device=DEVICE),
        "pooled_prompt_embeds": torch.randn(1, 24, device=DEVICE),
    }
    plain = pipeline.transformer, pipeline.vae.decoder
    compiled = fatwood.compile(pipeline.transformer), fatwood.compile(pipeline.vae.decoder)

    def draw(parts: tuple[torch.nn.Module, ...], height: int, width: int) -> torch.Tensor:
        pipeline.transformer, pipeline.vae.decoder = parts
        settings = {"height": height, "width": width, "num_inference_steps": 3, "output_type": "pt"}
        return pipeline(**prompt, **settings, generator=torch.Generator().manual_seed(0)).images

    def compare(label: str, height: int, width: int) -> bool:
        before = fatwood.stats().graphs
        draw(compiled, height, width)
        error = float((draw(compiled, height, width) - draw(plain, height, width)).abs().max())
        print(f"{label}: {fatwood.stats().graphs - before} graphs compiled, largest difference {error:.1e}")
        return error < 1e-3

    results = [compare(f"{h}x{w}", h, w) for h, w in ((32, 32), (48, 40), (64, 24), (56, 56))]
    adapter = peft.get_peft_model_state_dict(plain[0])
    peft.set_peft_model_state_dict(
        plain[0], {name: torch.randn_like(weight) / 8 for name, weight in adapter.items()}
    )
    results.append(compare("other LoRA weights", 56, 56))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
