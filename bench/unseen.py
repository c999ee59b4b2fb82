"""Ten models that show whether the gains are general: `race.py --suite unseen`. Four of them train.

Do not tune on them. One whose profile leads to a change moves to others.py, and a new one takes its place.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers

from steps import batch, graph_training, inference, training
from workloads import Workload, import_geometric


def swin(device: str) -> Workload:
    model = transformers.SwinModel(transformers.SwinConfig(depths=[2, 2, 2, 2]))
    return inference(model, device, pixel_values=torch.randn(batch(device, 32), 3, 224, 224))


def regnet(device: str) -> Workload:
    model = transformers.RegNetModel(transformers.RegNetConfig(depths=[1, 3, 6, 1]))
    return inference(model, device, pixel_values=torch.randn(batch(device, 32), 3, 224, 224))


def gemma(device: str) -> Workload:
    config = transformers.GemmaConfig(
        vocab_size=32000,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=128,
        use_cache=False,
    )
    ids = torch.randint(1, 32000, (batch(device, 8), 256))
    return inference(transformers.GemmaModel(config), device, input_ids=ids)


def bart(device: str) -> Workload:
    sizes = {"layers": 3, "attention_heads": 12, "ffn_dim": 3072}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.BartModel(transformers.BartConfig(d_model=768, use_cache=False, **halves))
    ids = torch.randint(3, 50000, (batch(device, 8), 256))
    return inference(model, device, input_ids=ids, decoder_input_ids=ids[:, :64].clone())


def dit(device: str) -> Workload:
    from diffusers import DiTTransformer2DModel

    count = batch(device, 16)
    return inference(
        DiTTransformer2DModel(num_attention_heads=12, attention_head_dim=64, num_layers=4),
        device,
        hidden_states=torch.randn(count, 4, 32, 32),
        timestep=torch.full((count,), 500),
        class_labels=torch.arange(count),
    )


def unet(device: str) -> Workload:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(128, 256),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=512,
        attention_head_dim=4,
    )
    count, side = batch(device, 4), batch(device, 64, 32)
    return inference(
        model,
        device,
        sample=torch.randn(count, 4, side, side),
        timestep=torch.full((count,), 500),
        encoder_hidden_states=torch.randn(count, 77, 512),
    )


def pythia_train(device: str) -> Workload:
    config = transformers.GPTNeoXConfig(
        hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048, use_cache=False
    )
    model = transformers.GPTNeoXForCausalLM(config)
    ids = torch.randint(1, 50000, (batch(device, 16), 256), device=device)
    return training(model, lambda: model(ids, labels=ids).loss, device)


def segformer_train(device: str) -> Workload:
    config = transformers.SegformerConfig(drop_path_rate=0.0, num_labels=10)
    model = transformers.SegformerForImageClassification(config)
    images = torch.randn(batch(device, 64, 2), 3, 224, 224, device=device)
    labels = torch.arange(len(images), device=device) % 10
    return training(model, lambda: model(images, labels=labels).loss, device)


def gcn_train(device: str) -> Workload:
    return graph_training(import_geometric().nn.GCN(64, 128, 3, 16, add_self_loops=False), device)


def gatv2_train(device: str) -> Workload:
    model = import_geometric().nn.GAT(64, 64, 2, 16, v2=True, heads=2, add_self_loops=False)
    return graph_training(model, device)


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    build.__name__: build
    for build in (swin, regnet, gemma, bart, dit, unet, pythia_train, segformer_train, gcn_train, gatv2_train)
}
