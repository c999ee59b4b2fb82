"""Models to export. Each gives the module, a function from sizes to its inputs, and its dynamic shapes."""

import torch
import transformers
from torch.export import Dim

from workloads import import_geometric

BATCH, LENGTH = Dim("batch", max=64), Dim("length", max=500)
SMALL_GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 1000}
SMALL_BERT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 192}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(0, 1000, (batch, length)), "attention_mask": mask}


def language(model):
    model.config.use_cache = False
    return model, text, dict.fromkeys(("input_ids", "attention_mask"), {0: BATCH, 1: LENGTH})  # noqa: RUF024


def gpt2(pretrained):
    kind = transformers.GPT2LMHeadModel
    return language(
        kind.from_pretrained("openai-community/gpt2")
        if pretrained
        else kind(transformers.GPT2Config(**SMALL_GPT2))
    )


def bert(pretrained):
    kind = transformers.BertModel
    return language(
        kind.from_pretrained("google-bert/bert-base-uncased")
        if pretrained
        else kind(transformers.BertConfig(**SMALL_BERT))
    )


def resnet(pretrained):
    kind = transformers.ResNetForImageClassification
    small = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = kind.from_pretrained("microsoft/resnet-50") if pretrained else kind(small)
    shapes = {"pixel_values": {0: BATCH, 2: Dim.AUTO, 3: Dim.AUTO}}
    return (
        model,
        lambda batch, size: {"pixel_values": torch.randn(batch, 3, 64 + size, 90 + 2 * size)},
        shapes,
    )


def graphsage(_pretrained):
    model = import_geometric().nn.GraphSAGE(10, 32, num_layers=2, out_channels=5)

    def graph(batch, size):
        return {"x": torch.randn(size + 20, 10), "edge_index": torch.randint(0, size + 20, (2, 50 * batch))}

    return model, graph, {"x": {0: Dim("nodes")}, "edge_index": {1: Dim("edges")}}


def flux(pretrained):
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        num_layers=1 + pretrained,
        num_single_layers=1 + 3 * pretrained,
        num_attention_heads=1 + 3 * pretrained,
    )

    def inputs(batch, size):
        return {
            "hidden_states": torch.randn(1, 4 * size, 64),
            "encoder_hidden_states": torch.randn(1, 3 + batch, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.rand(4 * size, 3) * 30,
            "txt_ids": torch.zeros(3 + batch, 3),
        }

    shapes = {
        "hidden_states": {1: LENGTH},
        "encoder_hidden_states": {1: BATCH},
        "img_ids": {0: LENGTH},
        "txt_ids": {0: BATCH},
    }
    return model, inputs, dict.fromkeys(inputs(1, 1)) | shapes


def merged_lora(pretrained):
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return language(peft.get_peft_model(gpt2(pretrained)[0], settings).merge_and_unload())


def nf4(pretrained):
    import bitsandbytes

    model = bert(pretrained)[0]
    for parent in list(model.encoder.modules()):
        for name, dense in list(parent.named_children()):
            if isinstance(dense, torch.nn.Linear):
                packed = bitsandbytes.nn.Linear4bit(
                    dense.in_features, dense.out_features, compute_dtype=torch.float32, quant_type="nf4"
                )
                packed.weight.data, packed.bias = dense.weight.data, dense.bias
                # With AVX-512, bitsandbytes is no reference if it repacks, which rounds to bfloat16, or if a
                # block spans rows, where it takes wrong scales.
                assert dense.in_features % 64 == 0
                packed.support_avx512bf16_for_cpu = False
                setattr(parent, name, packed.to("cpu"))
    return language(model)


MODELS = {build.__name__: build for build in (gpt2, bert, resnet, graphsage, flux, merged_lora, nf4)}
