"""Further models, whose profiles have guided the compiler: `race.py --suite others`."""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers

from steps import batch, graph_training, inference, placed, training
from workloads import Workload, import_geometric


def vit(device: str) -> Workload:
    model = transformers.ViTModel(
        transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    )
    return inference(model, device, pixel_values=torch.randn(batch(device, 32, 2), 3, 224, 224))


def convnext(device: str) -> Workload:
    model = transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.1))
    return inference(model, device, pixel_values=torch.randn(batch(device, 32), 3, 224, 224))


def mobilenet(device: str) -> Workload:
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(initializer_range=0.15))
    return inference(model, device, pixel_values=torch.randn(batch(device, 32, 4), 3, 224, 224))


def llama(device: str) -> Workload:
    config = transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    return inference(
        transformers.LlamaModel(config), device, input_ids=torch.randint(0, 30000, (batch(device, 8), 256))
    )


def t5_encoder(device: str) -> Workload:
    model = transformers.T5EncoderModel(transformers.T5Config())
    return inference(model, device, input_ids=torch.randint(0, 30000, (batch(device, 8), 512)))


def vae_decoder(device: str) -> Workload:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model = placed(AutoencoderKL(block_out_channels=(64, 128, 256), **blocks).decoder, device).eval()
    side = batch(device, 128, 32)
    latents = placed(torch.randn(1, 4, side, side), device)
    return Workload(model, lambda: model(latents))


def distilbert_train(device: str) -> Workload:
    config = transformers.DistilBertConfig(n_layers=4, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model = transformers.DistilBertForSequenceClassification(config)
    ids = torch.randint(1, 30000, (batch(device, 32, 2), 128), device=device)
    return training(model, lambda: model(ids, labels=ids[:, 0] % 2).loss, device)


def resnet18_train(device: str) -> Workload:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    images = torch.randn(batch(device, 64, 8), 3, 128, 128, device=device)
    labels = torch.arange(len(images), device=device) % 10
    return training(model, lambda: model(images, labels=labels).loss, device)


def gat_train(device: str) -> Workload:
    return graph_training(import_geometric().nn.GAT(64, 128, 2, 16, heads=4, add_self_loops=False), device)


def gin_train(device: str) -> Workload:
    return graph_training(import_geometric().nn.GIN(64, 128, 3, 16), device)


def deit_train(device: str) -> Workload:
    config = transformers.DeiTConfig(
        hidden_size=384, num_hidden_layers=4, num_attention_heads=6, intermediate_size=1536, num_labels=10
    )
    model = transformers.DeiTForImageClassification(config)
    images = torch.randn(batch(device, 64, 2), 3, 224, 224, device=device)
    labels = torch.arange(len(images), device=device) % 10
    return training(model, lambda: model(images, labels=labels).loss, device)


def edge_cnn_train(device: str) -> Workload:
    return graph_training(import_geometric().nn.EdgeCNN(64, 64, 2, 16), device)


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    build.__name__: build
    for build in (
        vit,
        convnext,
        mobilenet,
        llama,
        t5_encoder,
        vae_decoder,
        distilbert_train,
        resnet18_train,
        gat_train,
        gin_train,
        deit_train,
        edge_cnn_train,
    )
}
